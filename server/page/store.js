// Conversations in IndexedDB. A write never replaces a record that this tab has not seen: one that
// another tab changed, that a newer release wrote, or that is damaged. It makes a copy instead.

import { newId, problemOf } from "./chat.js";
import { notify } from "./notices.js";

/** For the list: each conversation's title, times and text, or why it cannot be opened. */
export const summaries = new Map();
/** "change" follows every write, and "elsewhere" another tab's, with the id as its detail. */
export const events = new EventTarget();
/** Why each conversation that the browser refused to store was refused. */
export const failures = new Map();

const unwritten = new Map(); // conversation -> its latest write, until that has succeeded
const tabs = new BroadcastChannel("triolet");
const tell = (type, detail) => events.dispatchEvent(new CustomEvent(type, { detail }));
let database = null;

function connect() {
  return database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("triolet", 1);
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      request.result.onversionchange = request.result.onclose = () => {
        request.result.close();
        database = null;
      };
      resolve(request.result);
    };
  });
}

/** Runs `work` in a transaction, and gives its request's result once that has committed. */
async function transact(mode, work) {
  const transaction = (await connect()).transaction("chats", mode), request = work(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error ?? new Error("the write was abandoned"));
  });
}

export function causeOf(error) {
  if (error.name === "QuotaExceededError") return "the browser's storage is full";
  return error.name === "VersionError" ? "the storage belongs to a newer release" : "the browser's storage is unavailable";
}

function summarize(record) {
  const { id, title, updated, deleted, messages } = record, problem = problemOf(record);
  const text = problem ? "" : [title, ...messages.map(({ content }) => content)].join("\n").toLowerCase();
  summaries.set(id, { id, title: typeof title === "string" ? title : "", updated: Number(updated) || 0, deleted, text, problem });
}

/** Reads one record at a time, so that not all their images are in memory at once. */
export function forEachRecord(visit) {
  return transact("readonly", (chats) => Object.assign(chats.openCursor(), {
    onsuccess({ target: { result: cursor } }) {
      if (cursor) visit(cursor.value);
      cursor?.continue();
    },
  }));
}

export const readSummaries = () => forEachRecord(summarize);
export const unwrittenChats = () => [...unwritten.keys()];

/** The record, which may have a problem, or undefined. */
export async function load(id) {
  const held = () => unwrittenChats().find((chat) => chat.id === id);
  const stored = held() ?? await transact("readonly", (chats) => chats.get(id)).catch(() => undefined);
  return held() ?? stored;
}

async function write(chat) {
  let record;
  await transact("readwrite", (chats) => Object.assign(chats.get(chat.id), {
    onsuccess({ target: { result: stored } }) {
      record = { ...chat, revision: chat.revision + 1 };
      if (stored && (problemOf(stored) || stored.revision !== chat.revision)) {
        Object.assign(record, { id: newId(), title: `${chat.title} (copy)` });
      }
      chats.put(record);
    },
  }));
  const { id } = chat;
  chat.revision = record.revision;
  if (record.id !== id) {
    Object.assign(chat, { id: record.id, title: record.title });
    notify("copy", "This conversation was changed elsewhere, so yours goes on as a copy.", { alarm: false });
    await refresh(id);
  }
  tabs.postMessage(chat.id);
}

/** Never fails: a conversation that cannot be written stays in memory, and in `failures`. */
export function save(chat) {
  const writing = Promise.resolve(unwritten.get(chat)).then(() => write(chat)).then(() => {
    if (unwritten.get(chat) === writing) unwritten.delete(chat);
    failures.delete(chat);
  }, (error) => failures.set(chat, causeOf(error))).then(() => {
    summarize(chat);
    tell("change");
  });
  unwritten.set(chat, writing);
  return writing;
}

/** Removes a conversation for good, if `isUnwanted` still holds for what is stored. */
export async function erase(id, isUnwanted) {
  for (const chat of unwrittenChats().filter((each) => each.id === id)) {
    await unwritten.get(chat);
    unwritten.delete(chat);
    failures.delete(chat);
  }
  await transact("readwrite", (chats) => Object.assign(chats.get(id), {
    onsuccess({ target: { result: stored } }) {
      if (stored && !problemOf(stored) && isUnwanted(stored)) chats.delete(id);
    },
  })).catch(() => {}); // if it is still there, it is listed again below
  tabs.postMessage(id);
  await refresh(id);
  await Promise.all([...failures.keys()].map(save)); // there may be room now
}

async function refresh(id) {
  const record = await load(id);
  if (record) summarize(record);
  else summaries.delete(id);
  tell("change");
}

tabs.onmessage = ({ data: id }) => refresh(id).then(() => tell("elsewhere", id));
