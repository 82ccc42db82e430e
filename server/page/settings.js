// The dialog of settings. An empty control is absent from them, so the server's default applies.

import { $ } from "./dom.js";

const controls = [...$("controls").elements].filter((control) => control.name);

export function drawSettings(settings) {
  const count = controls.filter(({ name }) => name in settings).length;
  $("show-settings").classList.toggle("changed", count > 0);
  $("show-settings").title = count ? `Settings: ${count} changed` : "Settings";
}

/** `current()` gives the settings, which are changed in place before `onChange()`. */
export function startSettings(current, onChange) {
  $("show-settings").onclick = () => {
    for (const control of controls) control.value = current()[control.name] ?? "";
    $("settings").showModal();
  };
  $("controls").oninput = ({ target: { name, type, value, validity } }) => {
    if (!validity.valid || !value.trim()) delete current()[name];
    else current()[name] = type === "number" ? Number(value) : value;
    onChange();
  };
  $("controls").onreset = () => {
    for (const { name } of controls) delete current()[name];
    onChange();
  };
  $("settings").oncancel = (event) => {
    if (!$("controls").reportValidity()) event.preventDefault();
  };
}
