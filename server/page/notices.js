// Notices above the message box. Each has a name, so that a newer one takes its place.

import { $, button, onAction, render, tree } from "./dom.js";

const notices = new Map();

/** `offer` is a button's label and what it does. A `lasting` notice has no button to close it. */
export function notify(name, text, { offer, alarm = true, lasting = false } = {}) {
  notices.set(name, { text, offer, alarm, lasting });
  draw();
}

export function dismiss(name) {
  if (notices.delete(name)) draw();
}

function draw() {
  render($("notices"), [...notices].map(([name, { text, offer, alarm, lasting }]) =>
    tree("p", { key: name, class: alarm ? "notice alarm" : "notice" }, [
      tree("span", {}, [text]),
      offer && button(offer[0], "accept", { name }),
      !lasting && button("Dismiss", "dismiss", { name, icon: "close" }),
    ])));
}

onAction($("notices"), {
  accept: ({ name }) => notices.get(name).offer[1](),
  dismiss({ name }) {
    dismiss(name);
    $("prompt").focus();
  },
});
