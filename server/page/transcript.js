// Draws a conversation, and handles the buttons beside its messages.

import { thumbnails } from "./attachments.js";
import { isAnswered, turnsOf, versionsOf } from "./chat.js";
import { copy } from "./clipboard.js";
import { isSendKey } from "./composer.js";
import { $, button, onAction, render, tree } from "./dom.js";
import { markdown } from "./markdown.js";
import { chosenModel } from "./models.js";

const scroller = $("scroller"), parsed = { content: new WeakMap(), reasoning: new WeakMap() };
let chat, isBusy, editing = null, isFollowing = true, lastTop = 0;

const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

function formatted(reply, field, growing) {
  let last = parsed[field].get(reply);
  if (last?.text !== reply[field] || last.growing !== growing) {
    parsed[field].set(reply, last = { text: reply[field], growing, trees: markdown(reply[field], growing) });
  }
  return tree("div", { class: `markdown ${field}` }, last.trees);
}

function chooser(siblings, index) {
  const at = siblings.indexOf(index);
  const step = (label, icon, to) => button(label, "showVersion", { icon, index: to, disabled: isBusy || to === undefined });
  return siblings.length > 1 && tree("span", { class: "versions" }, [
    step("Previous version", "left", siblings[at - 1]), `${at + 1}/${siblings.length}`, step("Next version", "right", siblings[at + 1]),
  ]);
}

function editor({ content }) {
  return tree("div", { key: "editor", class: "editor" }, [
    tree("div", { class: "images" }, thumbnails(editing.images, true)),
    tree("textarea", { id: "edited", "aria-label": "Edited text", rows: 3 }, [content]),
    tree("div", { class: "buttons" }, [button("Cancel", "cancelEdit"), button("Send again", "finishEdit", { disabled: isBusy })]),
  ]);
}

function questionOf(question, index, versions, isUnsent) {
  if (editing?.index === index) return editor(question);
  return tree("article", { class: isUnsent ? "user unsent" : "user", "aria-label": "You" }, [
    tree("div", { class: "images" }, thumbnails(question.images, false)),
    question.content && tree("div", { class: "content", dir: "auto" }, [question.content]),
    tree("div", { class: "tools" }, [
      chooser(versions.get(question.parent), index),
      button("Copy the question", "copyMessage", { icon: "copy", index }),
      button("Edit", "edit", { icon: "pencil", index, disabled: isBusy }),
    ]),
  ]);
}

function figuresOf({ model, figures: { completionTokens, tokensPerSecond, firstTokenSeconds, promptTokens, cachedTokens } }) {
  const parts = [
    completionTokens && count(completionTokens, "token"),
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    firstTokenSeconds && `first in ${firstTokenSeconds.toFixed(2)} s`,
    promptTokens && `prompt ${promptTokens.toLocaleString()}, ${(cachedTokens ?? 0).toLocaleString()} cached`,
    completionTokens && model !== chosenModel(chat.settings.model)?.id && model,
  ];
  return tree("span", { class: "figures" }, parts.filter(Boolean).map((part) => tree("span", {}, [`${part} `])));
}

const fillsContext = ({ end, figures }) => end === "length" && figures.promptTokens + figures.completionTokens >= figures.contextTokens;

/** What to say of how a reply ended. It is empty if that was well. */
export function endingOf(reply) {
  if (fillsContext(reply)) return "The context is full. Your next message will leave out the oldest turns.";
  const ending = { length: "The reply reached its length limit.", stopped: "Stopped.", unfinished: "Unfinished." }[reply.end] ?? reply.error;
  return isAnswered(reply) ? ending : `${ending} The message is unsent: the model will not see it unless you retry.`;
}

function replyOf({ reply, index }, versions, growing, earlierTurns) {
  const skipped = reply.figures.skippedTurns, ending = !growing && endingOf(reply);
  const canContinue = reply.content && ending && index === chat.leaf && !(fillsContext(reply) && skipped === earlierTurns);
  return tree("article", { class: growing ? "assistant growing" : "assistant", "aria-label": "The model", "aria-busy": String(growing) }, [
    skipped > 0 && tree("p", { class: "note skipped" }, [`To fit the context, the model was not shown the first ${skipped > 1 ? count(skipped, "turn") : "turn"}.`]),
    reply.reasoning.trim() && tree("details", {}, [
      tree("summary", {}, [growing && !reply.content ? "Reasoning…" : "Reasoning"]),
      formatted(reply, "reasoning", growing && !reply.content),
    ]),
    formatted(reply, "content", growing),
    ending && tree("p", { class: reply.error ? "note ending error" : "note ending" }, [
      tree("span", {}, [ending]),
      canContinue && button("Continue", "resume", { index }),
      !isAnswered(reply) && button("Retry", "retry", { index, disabled: isBusy }),
    ]),
    tree("div", { class: "tools" }, [
      chooser(versions.get(reply.parent), index),
      !growing && reply.content && button("Copy the reply", "copyMessage", { icon: "copy", index }),
      !growing && isAnswered(reply) && button("Retry", "retry", { icon: "again", index, disabled: isBusy }),
      figuresOf(reply),
    ]),
  ]);
}

const WELCOME = tree("div", { key: "welcome", class: "welcome" }, [
  tree("h2", {}, ["Start a conversation"]),
  tree("p", {}, ["It is saved in this browser, and nowhere else."]),
]);

export function drawTranscript(shown, busy) {
  if (shown.id !== chat?.id && shown !== chat) [editing, isFollowing] = [null, true];
  [chat, isBusy] = [shown, busy];
  const versions = versionsOf(chat), trees = [];
  let answered = 0;
  for (const turn of turnsOf(chat)) {
    const growing = busy && turn.index === chat.leaf, isSent = growing || isAnswered(turn.reply);
    trees.push(tree("section", { key: chat.id }, [
      questionOf(turn.question, turn.reply.parent, versions, !isSent), replyOf(turn, versions, growing, answered),
    ]));
    answered += isSent;
  }
  noteScroll();
  render($("log"), trees.length ? trees : [WELCOME]);
  keepUp();
}

// The view follows a reply until the reader scrolls up, and again once they are back at the end.
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
  $("latest").hidden = isFollowing;
}

function keepUp() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("latest").hidden = isFollowing;
}

export function follow() {
  isFollowing = true;
  keepUp();
}

function setEditing(value) {
  [editing, isFollowing] = [value, false];
  drawTranscript(chat, isBusy);
  $(value ? "edited" : "prompt").focus();
}

/** Closes the editor, and says whether it was open. */
export function cancelEdit() {
  const wasOpen = editing !== null;
  if (wasOpen) setEditing(null);
  return wasOpen;
}

/** `actions` has `retry`, `resume` and `showVersion`, which take a message's index, and `ask`. */
export function startTranscript(actions) {
  function finishEdit() {
    const { value } = $("edited"), { index, images } = editing;
    if (isBusy || !(value.trim() || images.length)) return;
    setEditing(null);
    actions.ask(value, images, chat.messages[index].parent);
  }
  onAction($("log"), {
    retry: ({ index }) => actions.retry(Number(index)),
    resume: ({ index }) => actions.resume(Number(index)),
    showVersion({ index }, pressed) {
      const group = pressed.parentElement;
      editing = null;
      actions.showVersion(Number(index));
      if (pressed.disabled) group.querySelector(":enabled")?.focus();
    },
    copyMessage: ({ index }, pressed) => copy(chat.messages[index].content, pressed),
    copyCode: (_, pressed) => copy(pressed.closest("figure").querySelector("code").textContent, pressed),
    edit({ index }) {
      setEditing({ index: Number(index), images: [...chat.messages[index].images] });
      $("edited").selectionStart = $("edited").value.length;
    },
    removeImage: ({ index }) => setEditing({ ...editing, images: editing.images.toSpliced(index, 1) }),
    cancelEdit,
    finishEdit,
  });
  $("log").onkeydown = (event) => {
    if (event.target.id !== "edited" || !isSendKey(event)) return;
    event.preventDefault();
    finishEdit();
  };
  scroller.onscroll = noteScroll;
  new ResizeObserver(keepUp).observe(scroller);
  $("latest").onclick = () => {
    follow();
    $("prompt").focus();
  };
}
