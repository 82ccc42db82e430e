// Markdown's blocks, as models write them. HTML in the text stays text.
// Each level of nesting reads its lines once, and the levels are limited, so the time is linear.

import { button, tree } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12, MAX_COLUMNS = 64;
// What would take more elements stays text, since laying them out would freeze the tab.
const MAX_ELEMENTS = 10_000;
const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?: |$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}(?! )| |$)/;

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const isBlank = (line) => !line.trim();
const sizeOf = ({ children }) => children?.reduce((size, child) => size + sizeOf(child), 1) ?? 0;
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const interrupts = (line) => [FENCE, HEADING, QUOTE, ITEM].some((start) => start.test(line)) || isRule(line);

/** The trees of `text`. If it is still `growing`, its end is shown as it is likely to turn out. */
export const markdown = (text, growing = false) => blocks(text.split(/\r?\n/), 0, growing);

function blocks(lines, depth, growing) {
  const source = {
    lines, at: 0, depth,
    // These two are for the block that was just read.
    inline: (text) => inline(text, growing && source.at >= lines.length),
    nested: (inner) => blocks(inner, depth + 1, growing && source.at >= lines.length),
  };
  const trees = [];
  let size = 0;
  for (takeWhile(source, isBlank); source.at < lines.length; takeWhile(source, isBlank)) {
    const start = source.at, block = readerOf(source, lines[start], trees.at(-1))(source);
    if (!depth) size += sizeOf(block);
    if (size > MAX_ELEMENTS) return [...trees, tree("p", {}, [lines.slice(start).join("\n")])];
    trees.push(block);
  }
  return trees;
}

function readerOf(source, line, previous) {
  if (FENCE.test(line)) return fence;
  if (HEADING.test(line)) return heading;
  if (isRule(line)) return rule;
  if (source.depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (source.depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (alignments(source)) return table;
  return /^( {4}|\t)/.test(line) && (previous || !source.depth) ? indentedCode : paragraph;
}

function takeWhile(source, belongs) {
  const start = source.at;
  while (source.at < source.lines.length && belongs(source.lines[source.at])) source.at++;
  return source.lines.slice(start, source.at);
}

function codeBlock(code, language) {
  return tree("figure", { class: "code" }, [
    tree("figcaption", {}, [tree("span", {}, [language]), button("Copy", "copyCode")]),
    tree("pre", { tabindex: 0 }, [tree("code", {}, highlight(code, language))]),
  ]);
}

function closesFence(line, marks) {
  const text = line.trim();
  return text.startsWith(marks) && !text.replaceAll(marks[0], "");
}

function fence(source) {
  const [, indent, marks, language] = FENCE.exec(source.lines[source.at++]);
  const code = takeWhile(source, (line) => !closesFence(line, marks) || indentOf(line) > indent.length + 3);
  const isOpen = source.at++ === source.lines.length;
  if (isOpen && marks.startsWith(code.at(-1)?.trim())) code.pop(); // half of the closing fence
  return codeBlock(code.map((line) => dedent(line, indent.length)).join("\n"), language);
}

function indentedCode(source) {
  const code = takeWhile(source, (line) => /^( {4}|\t)/.test(line) || isBlank(line));
  return codeBlock(code.map((line) => line.replace(/^( {4}|\t)/, "")).join("\n").trimEnd(), "");
}

function heading(source) {
  const line = source.lines[source.at++], [start, marks] = HEADING.exec(line);
  return tree(`h${marks.length}`, {}, source.inline(line.slice(start.length).replace(/ #+$/, "").trim()));
}

function rule(source) {
  source.at++;
  return tree("hr");
}

function quote(source) {
  const lines = takeWhile(source, (line) => QUOTE.test(line));
  return tree("blockquote", {}, source.nested(lines.map((line) => line.replace(QUOTE, ""))));
}

function paragraph(source) {
  const first = source.lines[source.at++];
  const rest = takeWhile(source, (line) => !isBlank(line) && !interrupts(line) && !/^={3,}$/.test(line) && !alignments(source));
  const isTitle = /^={3,}$/.test(source.lines[source.at] ?? "");
  if (isTitle) source.at++;
  return tree(isTitle ? "h1" : "p", { dir: "auto" }, source.inline([first, ...rest].join("\n").trim()));
}

function list(source) {
  const number = ITEM.exec(source.lines[source.at])[2], items = [];
  while (source.at < source.lines.length) {
    const line = source.lines[source.at], start = ITEM.exec(line);
    if (!start || !start[2] !== !number || isRule(line)) break;
    items.push(item(source, start));
  }
  return number ? tree("ol", { start: Number(number) }, items) : tree("ul", {}, items);
}

// Models indent what an item holds by two spaces or more, whatever the width of its marker.
function item(source, [marker, indent]) {
  const text = source.lines[source.at++].slice(marker.length), task = /^\[([ xX])\] /.exec(text);
  const lines = [task ? `${task[1] === " " ? "☐" : "☑"} ${text.slice(4)}` : text];
  let marks = FENCE.exec(text)?.[2];
  for (; source.at < source.lines.length; source.at++) {
    const line = marks ? source.lines[source.at] : source.lines[source.at].replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
    if (!marks && !isBlank(line) && indentOf(line) < indent.length + 2) break;
    if (!marks) marks = FENCE.exec(line)?.[2];
    else if (closesFence(line, marks)) marks = undefined;
    lines.push(line);
  }
  const first = lines.find((line, index) => index && !isBlank(line)) ?? "";
  const width = Math.min(marker.length, indentOf(first));
  return tree("li", {}, source.nested(lines.map((line, index) => index ? dedent(line, width) : line)));
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Each column's alignment, if a table starts here. */
function alignments({ lines, at }) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cellsOf(lines[at + 1]);
  if (rules.length > MAX_COLUMNS || rules.length !== cellsOf(lines[at]).length) return null;
  if (!rules.every((cell) => /^:?-+:?$/.test(cell))) return null;
  return rules.map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"));
}

function table(source) {
  const columns = alignments(source), head = source.lines[source.at];
  const row = (line, tag) =>
    tree("tr", {}, cellsOf(line).map((cell, index) => tree(tag, { class: columns[index] }, inline(cell))));
  source.at += 2;
  const body = takeWhile(source, (line) => line.includes("|") && cellsOf(line).length <= MAX_COLUMNS);
  const parts = [tree("thead", {}, [row(head, "th")]), tree("tbody", {}, body.map((line) => row(line, "td")))];
  return tree("div", { class: "table", tabindex: 0 }, [tree("table", {}, parts)]);
}
