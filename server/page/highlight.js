// Colours the comments, strings, numbers and keywords that common languages share.

import { tree } from "./dom.js";

const MAX_CHARACTERS = 20_000;
const KEYWORDS = new Set(`and as async await break case catch class const continue def default defer
  del do done elif else enum esac except export extends false False fi finally fn for from func function
  if impl import in interface is lambda let match mut namespace new nil None not null or package pass
  private pub public raise return self static struct switch then this throw trait true True try use
  using var void while with yield`.split(/\s+/));

// A string or comment may lack its end, so that no match is tried twice.
const pattern = (comment, string) =>
  new RegExp(String.raw`(${comment.source})|(${string.source}|"(?:\\.|[^"\\\n])*"?)|(\d[\w.]*)|\w+`, "g");
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const FAMILIES = [
  [/^(py|python3?|sh|bash|zsh|shell|ruby|rb|r|yaml|yml|toml|dockerfile)$/i,
    pattern(/(?<!\S)#.*/, /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|'(?:\\.|[^'\\\n])*'?/)],
  [/^(jsx?|javascript|tsx?|typescript|json|php|dart)$/i, pattern(SLASHES, /`[^`]*`?|'(?:\\.|[^'\\\n])*'?/)],
  [/^(c|cpp|c\+\+|cuda|cs|csharp|java|kotlin|scala|swift|go|rust|rs|zig)$/i, pattern(SLASHES, /'\\?.'/)],
];

export function highlight(code, language) {
  const [, tokens] = FAMILIES.find(([names]) => names.test(language)) ?? [];
  if (!tokens || code.length > MAX_CHARACTERS) return [code];
  const nodes = [];
  let at = 0;
  for (const { 0: text, 1: comment, 2: string, 3: number, index } of code.matchAll(tokens)) {
    const kind = comment ? "comment" : string ? "string" : number ? "number" : KEYWORDS.has(text) && "keyword";
    if (!kind) continue;
    nodes.push(code.slice(at, index), tree("span", { class: kind }, [text]));
    at = index + text.length;
  }
  return [...nodes, code.slice(at)];
}
