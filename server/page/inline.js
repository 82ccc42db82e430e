// Markdown within a block: emphasis, code and links. One pass, so the time is linear in the text.

import { tree } from "./dom.js";

// \( and \[ are not escapes here: models use them for mathematics, which is shown as written.
const TOKEN = /\\[!-'*-/:-@\\^-`{-~]|`+|\*+|_+|~+|!?\[|\]|<br ?\/?>|<(?:https?|mailto):[^\s<>]+>|\bhttps?:\/\/[^\s<>[\]`*"]+/g;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\))*)(?: "[^"\n]{0,200}")?\)/y;
const UNFINISHED_TARGET = /\([^\s()]*$/y;
const PUNCTUATION = /[!-/:-@[-`{-~]/, WORD = /[\p{L}\p{N}]/u;
const LINKABLE = /^(https?:\/\/|mailto:)/i;
const MAX_OPEN_MARKS = 16;
// Later marks stay text: a browser's time to lay out one paragraph grows with their square.
const MAX_MARKS = 1000;

/** A link if the address is one of the web or of mail, and otherwise only its text. */
function link(address, children) {
  if (!LINKABLE.test(address)) return tree("span", {}, children);
  return tree("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, children);
}

/** An address in running text, without the punctuation of the sentence around it. */
function bareAddress(text) {
  let end = text.length, extra = text.split(")").length - text.split("(").length;
  while (".,;:!?'_~".includes(text[end - 1]) || (text[end - 1] === ")" && extra-- > 0)) end--;
  return text.slice(0, end);
}

/** For each length, where the runs of that many backticks start, the last first. */
function backtickRuns(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return runs;
}

function joinTexts(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else if (node) joined.push(node);
  }
  return joined;
}

/** The trees of `text`. If it is still `growing`, code, bold and links need not have closed yet. */
export function inline(text, growing = false) {
  const nodes = [], open = [], runs = backtickRuns(text);
  let at = 0;

  // A mark goes into `nodes` as text, and is taken out if something closes it.
  function begin(kind, mark) {
    if (open.push({ kind, index: nodes.push(mark) - 1 }) > MAX_OPEN_MARKS) open.shift();
  }

  function end(depth, marksUsed) {
    const { index } = open[depth], children = joinTexts(nodes.splice(index + 1));
    nodes[index] = nodes[index].slice(marksUsed);
    open.length = nodes[index] ? depth + 1 : depth;
    return children;
  }

  function emphasis(run) {
    const kind = run[0], before = text[at - run.length - 1] ?? " ", after = text[at] ?? " ";
    // Marks between digits multiply, and underscores within a word are part of a name.
    const isText = run.length > 3 || (kind === "~" && run !== "~~") || /\d\d/.test(before + after);
    if (isText) return nodes.push(run);
    const touches = (inner, outer) =>
      /\S/.test(inner) && !(WORD.test(outer) && (kind === "_" || (run === "*" && PUNCTUATION.test(inner))));
    const opens = touches(after, before), closes = touches(before, after);
    while (run && closes) {
      const depth = open.findLastIndex((mark) => mark.kind === kind);
      if (depth < 0) break;
      const waiting = nodes[open[depth].index].length;
      if (opens && waiting + run.length === 3) break;
      if (growing && at === text.length && waiting > run.length) run = kind.repeat(waiting);
      const used = Math.min(2, run.length, waiting), children = end(depth, used);
      nodes.push(tree(kind === "~" ? "del" : used === 2 ? "strong" : "em", {}, children));
      run = run.slice(used);
    }
    if (run && opens) begin(kind, run);
    else if (!growing || at < text.length) nodes.push(run);
  }

  function code(run) {
    const starts = runs.get(run.length) ?? [];
    while (starts.at(-1) < at) starts.pop();
    if (!starts.length && !growing) return nodes.push(run);
    const stop = starts.pop() ?? text.length, content = text.slice(at, stop);
    nodes.push(tree("code", {}, [/^ .+ $/s.test(content) ? content.slice(1, -1) : content]));
    at = stop + run.length;
  }

  // An image becomes a link too, since loading it would tell another host what the model wrote.
  function closeBracket() {
    const depth = open.findLastIndex((mark) => mark.kind === "[");
    if (depth < 0) return nodes.push("]");
    TARGET.lastIndex = UNFINISHED_TARGET.lastIndex = at;
    const target = TARGET.exec(text) ?? (growing && UNFINISHED_TARGET.exec(text));
    // What cannot become a link stays as written, or f[i](x) would be shown as fi.
    if (!target || (target[1] !== undefined && !LINKABLE.test(target[1]))) {
      const written = target?.[0] ?? "";
      open.splice(depth, 1);
      at += written.length;
      return nodes.push(`]${written}`);
    }
    const address = target[1] ?? "", label = end(depth, 2).flatMap((node) => node.tag === "a" ? node.children : [node]);
    nodes.push(link(address, label.length ? label : [address]));
    at += target[0].length;
  }

  for (let marks = 0; at < text.length; marks++) {
    TOKEN.lastIndex = at;
    const found = marks < MAX_MARKS ? TOKEN.exec(text) : null;
    nodes.push(text.slice(at, found?.index));
    if (!found) break;
    const token = found[0][0] === "h" ? bareAddress(found[0]) : found[0];
    at = found.index + token.length;
    if (token[0] === "\\") nodes.push(token[1]);
    else if (token[0] === "`") code(token);
    else if (token[0] === "h") nodes.push(link(token, [token]));
    else if (token.startsWith("<br")) nodes.push(tree("br"));
    else if (token[0] === "<") nodes.push(link(token.slice(1, -1), [token.slice(1, -1)]));
    else if (token === "]") closeBracket();
    else if (token.endsWith("[")) begin("[", token);
    else emphasis(token);
  }
  const bold = growing ? open.findLastIndex(({ index }) => nodes[index] === "**") : -1;
  if (bold >= 0) {
    const children = end(bold, 2);
    nodes.push(tree("strong", {}, children));
  }
  return joinTexts(nodes);
}
