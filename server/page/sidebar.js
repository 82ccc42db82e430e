// The list of conversations: search, rename, delete and restore.

import { titleOf } from "./chat.js";
import { $, button, isComposing, onAction, render, tree } from "./dom.js";
import { readDraft, writeDraft } from "./local.js";
import { dismiss, notify } from "./notices.js";
import { erase, summaries } from "./store.js";
import { exportAll, importFile } from "./transfer.js";

let currentId, renaming = null;

const nameOf = ({ id, title }) => title || titleOf(readDraft(id)) || "New chat";

function row(summary) {
  const { id, problem, deleted } = summary, name = nameOf(summary);
  let parts;
  if (problem) parts = [tree("span", { title: "It is left as it is, and Export all includes it." }, [`Cannot open: ${problem}`])];
  else if (deleted) parts = [tree("span", {}, [name]), button(`Restore ${name}`, "restore", { icon: "again", id })];
  else if (id === renaming) parts = [tree("input", { id: "title", value: name, "aria-label": "Title", maxlength: 200 })];
  else {
    parts = [
      tree("a", { href: `#${id}`, title: name, "aria-current": id === currentId && "page" }, [name]),
      button(`Rename ${name}`, "rename", { icon: "pencil", id }),
      button(`Delete ${name}`, "remove", { icon: "bin", id }),
    ];
  }
  return tree("li", {}, parts);
}

export function drawSidebar(id = currentId) {
  currentId = id;
  const words = $("search").value.toLowerCase().split(/\s+/);
  const found = [...summaries.values()].filter(({ text }) => words.every((word) => text.includes(word)));
  found.sort((a, b) => b.updated - a.updated);
  const isDeleted = ({ deleted, problem }) => deleted && !problem;
  const kept = found.filter((each) => !isDeleted(each)), deleted = found.filter(isDeleted);
  render($("list"), [
    tree("ul", {}, kept.map(row)),
    !kept.length && tree("p", {}, [$("search").value ? "Nothing matches." : "No conversations yet."]),
    deleted.length && tree("details", {}, [
      tree("summary", {}, [`Deleted (${deleted.length})`]),
      tree("ul", {}, deleted.map(row)),
      button("Erase these for good", "erase", { ids: deleted.map((each) => each.id).join(" ") }),
    ]),
  ]);
}

/** `change(id, fields)` sets fields of a conversation, and saves it. */
export function startSidebar(change) {
  async function restore({ id }) {
    dismiss("deleted");
    await change(id, { deleted: null });
    location.hash = id;
  }
  function finishRenaming(title) {
    const id = renaming;
    renaming = null;
    if (id && title) change(id, { title });
    // Not at once: removing the field while it loses the focus is an error.
    setTimeout(() => {
      drawSidebar();
      if (document.activeElement === document.body) $("list").querySelector(`a[href="#${id}"]`)?.focus();
    });
  }
  onAction($("list"), {
    restore,
    rename({ id }) {
      renaming = id;
      drawSidebar();
      $("title").select();
    },
    remove({ id }) {
      notify("deleted", `Deleted “${nameOf(summaries.get(id))}”.`, { alarm: false, offer: ["Undo", () => restore({ id })] });
      change(id, { deleted: Date.now() }).then(() => $("list").querySelector("summary")?.focus());
    },
    async erase({ ids }) {
      if (!confirm("Erase the deleted conversations? This cannot be undone.")) return;
      dismiss("deleted");
      for (const id of ids.split(" ")) {
        await erase(id, (stored) => stored.deleted);
        if (!summaries.has(id)) writeDraft(id, "");
      }
    },
  });
  $("list").addEventListener("focusout", ({ target }) => target.id === "title" && finishRenaming(target.value.trim()));
  $("list").addEventListener("click", ({ target }) => target.matches("a") && $("chats").hidePopover());
  $("list").onkeydown = (event) => {
    if (event.target.id !== "title" || isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    finishRenaming(event.key === "Enter" && event.target.value.trim());
  };
  $("search").oninput = () => drawSidebar();
  $("export").onclick = exportAll;
  $("import").onclick = () => $("import-file").click();
  $("import-file").onchange = async ({ target }) => {
    if (target.files.length) await importFile(target.files[0]);
    target.value = "";
    $("chats").hidePopover();
  };
}
