// Copies text, also over plain HTTP, where browsers have no navigator.clipboard.

import { $ } from "./dom.js";
import { notify } from "./notices.js";

function copyByCommand(text) {
  const focused = document.activeElement;
  const field = Object.assign(document.createElement("textarea"), { value: text, className: "unseen", readOnly: true });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    if (!copyByCommand(text)) return notify("clipboard", "The browser refused to copy. Select the text instead.");
  }
  $("spoken").textContent = "Copied.";
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), 1500);
}
