// Drafts and the settings of new conversations. They are in localStorage, whose writes are done
// at once, so a reload just after a key press loses nothing.

import { VERSION, areSettings } from "./chat.js";
import { dismiss, notify } from "./notices.js";

const unsaved = new Map();
const keyOf = (name) => `triolet.${VERSION}.${name}`;

function read(name) {
  try {
    return unsaved.get(name) ?? localStorage.getItem(keyOf(name)) ?? "";
  } catch {
    return "";
  }
}

function write(name, text) {
  try {
    if (text) localStorage.setItem(keyOf(name), text);
    else localStorage.removeItem(keyOf(name));
    unsaved.delete(name);
  } catch {
    unsaved.set(name, text);
  }
  if (![...unsaved.values()].some(Boolean)) dismiss("local");
  else if (text && unsaved.has(name)) notify("local", "This browser did not save what you typed. A reload will lose it.");
}

export const readDraft = (id) => read(`draft.${id}`);
export const writeDraft = (id, text) => write(`draft.${id}`, text);
export const writeSettings = (settings) => write("settings", JSON.stringify(settings));

export function readSettings() {
  try {
    const settings = JSON.parse(read("settings"));
    return areSettings(settings) ? settings : {};
  } catch {
    return {};
  }
}
