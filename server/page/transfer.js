// Export and import: a JSON file of the records as they are stored.

import { VERSION, newId, problemOf } from "./chat.js";
import { notify } from "./notices.js";
import { causeOf, forEachRecord, load, save, unwrittenChats } from "./store.js";

const FORMAT = "triolet-chats";

/** Everything, including what could not be saved and what cannot be opened. */
export async function exportAll() {
  const texts = new Map(), add = (record) => texts.set(record.id, JSON.stringify(record));
  await forEachRecord(add).catch((error) =>
    notify("transfer", `Only this tab's conversations were exported: ${causeOf(error)}.`));
  unwrittenChats().forEach(add);
  const records = [...texts.values()].flatMap((text, index) => [index ? ",\n" : "\n", text]);
  const file = new Blob([`{"format":"${FORMAT}","version":${VERSION},"chats":[`, ...records, "\n]}\n"]);
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${FORMAT}.json` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Adds to what is there. A conversation that differs from the one with its id becomes a copy. */
export async function importFile(file) {
  const { format, version, chats } = await file.text().then(JSON.parse).catch(() => null) ?? {};
  if (format === FORMAT && version > VERSION) return notify("transfer", `${file.name} was exported by a newer release.`);
  if (format !== FORMAT || !Array.isArray(chats)) return notify("transfer", `${file.name} is not an export of this page.`);
  const counts = new Map([["imported", 0]]), count = (outcome) => counts.set(outcome, (counts.get(outcome) ?? 0) + 1);
  const contentOf = (chat) => JSON.stringify({ ...chat, revision: 0 });
  for (const chat of chats) {
    const problem = problemOf(chat), present = !problem && await load(chat.id);
    if (problem) count(`left out as ${problem}`);
    else if (present && contentOf(present) === contentOf(chat)) count("already here");
    else {
      await save(present ? { ...chat, id: newId(), title: `${chat.title} (copy)` } : chat);
      count("imported");
    }
  }
  const outcomes = [...counts].map(([outcome, number]) => `${number} ${outcome}`);
  notify("transfer", `Conversations: ${outcomes.join(", ")}.`, { alarm: chats.some(problemOf) });
}
