// The message box: its keys, its draft and what is attached to it.

import { isImage, readImage, readText, thumbnails } from "./attachments.js";
import { $, isComposing, onAction, render } from "./dom.js";
import { readDraft, writeDraft } from "./local.js";
import { dismiss, notify } from "./notices.js";
import { save, summaries } from "./store.js";

const box = $("prompt"), MAX_NAMED = 3; // files that a notice names
let chat, isBusy = false, reading = Promise.resolve();

/** Enter sends, but not on a touch screen, whose keyboard has no other way to start a line. */
export function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return false;
  return event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
}

function resize() {
  if (CSS.supports("field-sizing", "content")) return;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function setText(text) {
  box.value = text;
  resize();
}

function keepDraft() {
  writeDraft(chat.id, box.value);
  if (!summaries.has(chat.id)) save(chat); // so that the list leads back to the draft
  resize();
}

export function drawComposer(shown, busy) {
  if (shown.id !== chat?.id && shown !== chat) setText(readDraft(shown.id));
  [chat, isBusy] = [shown, busy];
  box.disabled = false;
  if (document.activeElement === $(busy ? "send" : "stop")) box.focus();
  $("send").hidden = busy;
  $("stop").hidden = !busy;
  render($("attached"), thumbnails(chat.attached, true));
}

/** `refused` collects why files of one selection were not attached. */
async function attach(target, file, refused) {
  try {
    if (isImage(file)) {
      const image = await readImage(file);
      target.attached.push(image);
    } else {
      const text = await readText(file), draft = readDraft(target.id);
      writeDraft(target.id, draft ? `${draft}\n\n${text}` : text);
      if (target === chat) setText(readDraft(chat.id));
    }
    await save(target);
  } catch (error) {
    const more = refused.push(`${file.name} was not attached: ${error.message}.`) - MAX_NAMED;
    const rest = more > 0 ? ` Nor ${more > 1 ? "were" : "was"} ${more} more.` : "";
    notify("attach", refused.slice(0, MAX_NAMED).join(" ") + rest);
  }
}

function attachAll(files) {
  const target = chat, refused = [];
  dismiss("attach");
  for (const file of files) reading = reading.then(() => attach(target, file, refused));
  box.focus();
}

/** `ask(text, images)` resolves once the question is saved. Until then the draft is kept. */
export function startComposer(ask) {
  $("ask").onsubmit = async (event) => {
    event.preventDefault();
    const target = chat;
    await reading;
    const text = box.value, id = chat?.id; // the id changes if it is saved as a copy
    if (!chat || target !== chat || isBusy || !(text.trim() || chat.attached.length)) return;
    setText("");
    await ask(text, chat.attached.splice(0));
    if (readDraft(id) === text) writeDraft(id, id === chat.id ? box.value : "");
  };
  box.oninput = keepDraft;
  box.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    $("ask").requestSubmit();
  };
  box.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    attachAll(files);
  };
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attachAll(event.dataTransfer.files);
  };
  $("attach").onclick = () => $("files").click();
  $("files").onchange = ({ target }) => {
    attachAll(target.files);
    target.value = "";
  };
  onAction($("attached"), {
    removeImage({ index }) {
      chat.attached.splice(index, 1);
      save(chat);
      box.focus();
    },
  });
  addEventListener("storage", ({ key }) => {
    if (chat && key?.endsWith(`.${chat.id}`)) setText(readDraft(chat.id));
  });
}
