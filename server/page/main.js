// Starts the page, and holds which conversation is open and which are being answered.

import { onKey } from "./api.js";
import { addQuestion, addReply, newChat, problemOf, showVersion } from "./chat.js";
import { drawComposer, startComposer } from "./composer.js";
import { $, isComposing } from "./dom.js";
import { watchEngine } from "./engine.js";
import { readDraft, readSettings, writeDraft, writeSettings } from "./local.js";
import { chosenModel, drawModels, refreshModels } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { generate } from "./reply.js";
import { drawSettings, startSettings } from "./settings.js";
import { drawSidebar, startSidebar } from "./sidebar.js";
import * as store from "./store.js";
import { cancelEdit, drawTranscript, endingOf, follow, startTranscript } from "./transcript.js";
import { exportAll } from "./transfer.js";

const SAVE_EVERY_MS = 1000;
const stoppers = new Map(); // conversation -> the AbortController of its reply
let chat = newChat(readSettings()), shownId = null;

function draw() {
  if (shownId === null) return;
  if (shownId !== chat.id) { // it was saved as a copy
    writeDraft(shownId = chat.id, $("prompt").value);
    history.replaceState(null, "", `#${chat.id}`);
  }
  document.title = chat.title ? `${chat.title} · Triolet` : "Triolet";
  drawComposer(chat, stoppers.has(chat));
  drawTranscript(chat, stoppers.has(chat));
  drawSidebar(chat.id);
  drawModels(chat.settings.model);
  drawSettings(chat.settings);
}

/** Calls `work` soon, and for at most a fifth of the time, however often it is asked for. */
function paced(work) {
  let timer = null, spentMs = 0;
  return () => timer ??= setTimeout(() => {
    const start = performance.now();
    timer = null;
    work();
    spentMs = performance.now() - start;
  }, Math.max(30, 4 * spentMs));
}

const drawSoon = paced(draw), drawReplySoon = paced(() => drawTranscript(chat, stoppers.has(chat)));

function show(next) {
  const left = chat, isBlank = ({ id, title, messages, attached }) => !(title || messages.length || attached.length || readDraft(id));
  if (left.id !== next.id && store.summaries.has(left.id) && isBlank(left)) store.erase(left.id, isBlank);
  [chat, shownId] = [next, next.id];
  history.replaceState(null, "", `#${chat.id}`);
  draw();
}

/** There is one object for each conversation in use, so that no change is made to a stale one. */
const find = async (id) => [chat, ...stoppers.keys()].find((each) => each.id === id) ?? store.load(id);

async function openAddressed() {
  const { hash } = location, id = /^#([\w-]+)$/.exec(hash)?.[1], found = id && await find(id);
  if (hash !== location.hash) return;
  const problem = found && problemOf(found);
  if (problem) notify("open", `That conversation cannot be opened: it is ${problem}. It is left as it is.`);
  show(found && !problem ? found : newChat(readSettings(), problem ? undefined : id));
  if ($("unlock").hidden && !matchMedia("(pointer: coarse)").matches) $("prompt").focus();
}

/** Starts a reply to the message at `question`. It resolves once that much is saved. */
function answer(question, beginning) {
  const target = chat, stopper = new AbortController();
  addReply(target, question, beginning);
  const reply = target.messages[target.leaf];
  let savedAt = performance.now();
  stoppers.set(target, stopper);
  $("spoken").textContent = "";
  draw();
  follow();
  generate(target, stopper.signal, () => {
    if (target === chat) drawReplySoon();
    if (performance.now() - savedAt < SAVE_EVERY_MS) return;
    savedAt = Infinity;
    store.save(target).then(() => savedAt = performance.now());
  }).then(() => {
    if (reply.end === "error") stopper.abort(); // the server may still be generating
    store.save(target);
    stoppers.delete(target);
    draw();
    if (target === chat) $("spoken").textContent = `${$("log").querySelector("section:last-child .markdown.content").innerText} ${endingOf(reply)}`;
  });
  return store.save(target);
}

const ask = (text, images, parent = chat.leaf) => answer(addQuestion(chat, parent, text, images));

function answerAgain(index, beginning) {
  answer(chat.messages[index].parent, beginning);
  $("prompt").focus();
}

function stop() {
  stoppers.get(chat).abort();
  $("prompt").focus();
}

function keepSettings() {
  writeSettings(chat.settings);
  if (store.summaries.has(chat.id)) store.save(chat);
  draw();
}

async function updateModels() {
  try {
    await refreshModels();
    dismiss("models");
  } catch (error) { // a missing key and a missing server are shown elsewhere
    if (error.status && error.status !== 401) notify("models", error.message);
  }
  draw();
}

store.events.addEventListener("change", () => {
  const [cause] = store.failures.values();
  if (cause) notify("storage", `Not saved: ${cause}. Export before you leave.`, { offer: ["Export", exportAll] });
  else dismiss("storage");
  drawSoon(); // an import writes thousands of conversations, in this tab or in another
});
store.events.addEventListener("elsewhere", async ({ detail: id }) => {
  const stored = id === chat.id && await store.load(id);
  if (stored && id === chat.id && !stoppers.has(chat) && !problemOf(stored)) show(stored);
});

startComposer(ask);
startSettings(() => chat.settings, keepSettings);
startTranscript({
  ask,
  retry: (index) => answerAgain(index),
  resume: (index) => answerAgain(index, chat.messages[index]),
  showVersion(index) {
    showVersion(chat, index);
    store.save(chat);
    draw();
  },
});
startSidebar(async (id, fields) => {
  const target = await find(id);
  if (!target || problemOf(target)) return;
  const saved = store.save(Object.assign(target, fields));
  if (fields.deleted) stoppers.get(target)?.abort();
  if (fields.deleted && target === chat) show(newChat(readSettings()));
  await saved;
  draw();
});
onKey(updateModels);

$("new").onclick = () => {
  history.pushState(null, "", "#");
  show(newChat(readSettings()));
  $("prompt").focus();
};
$("stop").onclick = stop;
$("model").onchange = ({ target }) => {
  chat.settings.model = target.value;
  keepSettings();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || isComposing(event)) return;
  if (document.querySelector(":popover-open, dialog[open]")) return; // the browser closes it
  if (stoppers.has(chat)) stop();
  else cancelEdit();
};
addEventListener("hashchange", openAddressed);
addEventListener("beforeunload", (event) => store.failures.size && event.preventDefault());
// A drawer that stayed open would cover the column that it has become.
for (const width of ["50rem", "72rem"]) {
  matchMedia(`(min-width: ${width})`).onchange = () => document.querySelector(":popover-open")?.hidePopover();
}

await openAddressed();
watchEngine(() => {
  const card = chosenModel(chat.settings.model);
  return card?.parent ?? card?.id;
}, updateModels, () => stoppers.size);
await store.readSummaries().catch((error) => notify("storage", `Conversations will not be saved: ${store.causeOf(error)}.`));
draw();
