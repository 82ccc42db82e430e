// Describes elements as plain trees, and makes the document match them. No string is read as HTML.

export const $ = (id) => document.getElementById(id);

/** An element. A child is a tree or a string. One that is false keeps its place, and shows nothing. */
export const tree = (tag, attributes = {}, children = []) => ({ tag, attributes, children });

/** A button for `onAction`. `data` becomes its data-* attributes. */
export function button(label, action, { icon, disabled, ...data } = {}) {
  const attributes = { type: "button", disabled, "data-action": action };
  for (const [name, value] of Object.entries(data)) attributes[`data-${name}`] = value;
  if (!icon) return tree("button", attributes, [label]);
  return tree("button", { ...attributes, class: `icon ${icon}`, "aria-label": label, title: label });
}

export function onAction(root, actions) {
  root.addEventListener("click", ({ target }) => {
    const pressed = target.closest("[data-action]");
    if (pressed) actions[pressed.dataset.action](pressed.dataset, pressed);
  });
}

/** Whether a key belongs to an input method. Safari tells only by the code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

const shown = new WeakMap();

/** Changes only what differs, so the focus, a selection and an open fold outlast a new token. */
export function render(parent, children) {
  let node = parent.firstChild;
  for (const child of children) node = update(parent, node, child || "").nextSibling;
  while (node) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

function update(parent, node, wanted) {
  let old = node && shown.get(node);
  if (old === wanted) return node;
  if (!node || old.tag !== wanted.tag || old.attributes?.key !== wanted.attributes?.key) {
    const made = wanted.tag ? document.createElement(wanted.tag) : new Text();
    if (node) node.replaceWith(made);
    else parent.append(made);
    [node, old] = [made, wanted.tag ? tree(wanted.tag) : ""];
  }
  shown.set(node, wanted);
  if (wanted.tag) {
    setAttributes(node, old.attributes, wanted.attributes);
    if (old.children !== wanted.children) render(node, wanted.children);
  } else if (wanted.startsWith(old)) node.appendData(wanted.slice(old.length));
  else node.data = wanted;
  return node;
}

function setAttributes(element, old, wanted) {
  for (const name in { ...old, ...wanted }) {
    const value = wanted[name] ?? false;
    if (name === "key" || value === (old[name] ?? false)) continue;
    if (value === false) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}
