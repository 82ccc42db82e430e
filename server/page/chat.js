// A conversation. This object is also what is stored: docs/page.md describes it, and every later
// release must open it whole. Its messages form a tree, so a retry or an edit loses nothing.

export const VERSION = 1;
const ENDS = ["stop", "length", "stopped", "error", "unfinished"];

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");

export function newChat(settings, id = newId()) {
  return {
    version: VERSION, id, revision: 0, title: "", updated: Date.now(), deleted: null,
    settings: { ...settings }, attached: [], messages: [], leaf: null,
  };
}

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isIndex = (value, end) => value === null || (Number.isInteger(value) && value >= 0 && value < end);
const areImages = (value) => Array.isArray(value) && value.every((url) => isText(url) && url.startsWith("data:image/"));
export const areSettings = (value) => isObject(value) && Object.values(value).every((each) => isText(each) || Number.isFinite(each));

function isMessage(message, index, messages) {
  if (!isObject(message) || !isText(message.content) || !isIndex(message.parent, index)) return false;
  const followsQuestion = messages[message.parent]?.role === "user";
  if (message.role === "user") return !followsQuestion && areImages(message.images);
  return message.role === "assistant" && followsQuestion && ENDS.includes(message.end)
    && [message.reasoning, message.model, message.error].every(isText)
    && isObject(message.figures) && Object.values(message.figures).every(Number.isFinite);
}

function areMessages(messages) {
  if (!Array.isArray(messages) || !messages.every(isMessage)) return false;
  const parents = new Set(messages.map(({ parent }) => parent));
  return messages.every(({ role }, index) => role !== "user" || parents.has(index));
}

/** Why a stored record cannot be opened, or null if it can. */
export function problemOf(record) {
  if (record?.version > VERSION) return "saved by a newer release";
  const isWhole = record?.version === VERSION && isText(record.id) && /^[\w-]+$/.test(record.id) && isText(record.title)
    && Number.isInteger(record.revision) && Number.isFinite(record.updated)
    && areSettings(record.settings) && areImages(record.attached)
    && areMessages(record.messages)
    && isIndex(record.leaf, record.messages.length)
    && (record.leaf === null ? !record.messages.length : record.messages[record.leaf].role === "assistant");
  return isWhole ? null : "damaged";
}

/** The questions and replies that lead to the reply at `index`, each with its own index. */
export function turnsOf({ messages, leaf }, index = leaf) {
  const turns = [];
  while (index !== null) {
    const reply = messages[index], question = messages[reply.parent];
    turns.push({ question, reply, index });
    index = question.parent;
  }
  return turns.reverse();
}

/** Whether the model got as far as answering. Other turns are marked, and left out of requests. */
export const isAnswered = (reply) => Boolean(reply.content || reply.reasoning) || ["stop", "length"].includes(reply.end);

export function addQuestion(chat, parent, content, images) {
  chat.title ||= titleOf(content) || "Image";
  return chat.messages.push({ role: "user", parent, content, images }) - 1;
}

export const titleOf = (text) => [...text.trim().slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");

/** Starts a reply to the question at `parent`, in the place of one that came to nothing. */
export function addReply(chat, parent, { content = "", reasoning = "" } = {}) {
  const { messages } = chat;
  const empty = messages.findIndex((message, index) =>
    message.parent === parent && !isAnswered(message) && !messages.some((other) => other.parent === index));
  chat.leaf = empty < 0 ? messages.length : empty;
  messages[chat.leaf] = { role: "assistant", parent, content, reasoning, model: "", end: "unfinished", error: "", figures: {} };
  Object.assign(chat, { updated: Date.now(), deleted: null });
}

/** The indexes of the messages under each parent, the oldest first. */
export function versionsOf({ messages }) {
  const versions = new Map();
  messages.forEach(({ parent }, index) => {
    if (!versions.has(parent)) versions.set(parent, []);
    versions.get(parent).push(index);
  });
  return versions;
}

/** Shows the message at `index`, and the latest of what followed it. */
export function showVersion(chat, index) {
  const versions = versionsOf(chat);
  while (versions.has(index)) index = versions.get(index).at(-1);
  chat.leaf = index;
}
