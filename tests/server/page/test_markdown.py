"""The page's Markdown, run in Chromium."""

import re

RENDER = """async (texts) => {
  const {markdown} = await import("./page/markdown.js"), {render} = await import("./page/dom.js");
  const reused = document.createElement("div");
  return texts.map(([text, growing]) => {
    const fresh = document.createElement("div");
    for (const root of [fresh, reused]) render(root, markdown(text, growing));
    if (!fresh.isEqualNode(reused)) throw new Error(`an update differs: ${text.slice(0, 99)}`);
    for (const part of fresh.querySelectorAll("figure")) part.replaceWith(part.lastChild);
    return fresh.innerHTML;
  });
}"""
WHOLE = {
    "# A *b* #\ntext\nmore\n\n---\nT\n===": "<h1>A <em>b</em></h1><p>text\nmore</p><hr><h1>T</h1>",
    "***a*** **b *c* d** ~~e~~ __f__": (
        "<p><em><strong>a</strong></em> <strong>b <em>c</em> d</strong> <del>e</del> "
        "<strong>f</strong></p>"
    ),
    "**Note:**x *a**b**c*": "<p><strong>Note:</strong>x <em>a<strong>b</strong>c</em></p>",
    "a_b_c 2*3*4 a * b ~5 **open `x": "<p>a_b_c 2*3*4 a * b ~5 **open `x</p>",
    r"\*a\* \(x\) `*b*` `` ` ``": r"<p>*a* \(x\) <code>*b*</code> <code>`</code></p>",
    "3. a\n  - b\n    - c\n\n4. d\n- [x] e": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul></li>'
        "<li><p>d</p></li></ol><ul><li><p>☑ e</p></li></ul>"
    ),
    "- a\n  ```\n  if x:\n  \ty\n\n  ```\nb": (
        "<ul><li><p>a</p><pre><code>if x:\n\ty\n</code></pre></li></ul><p>b</p>"
    ),
    "````\n```\n  # a\n```\n````\n\n    b\n     c": (
        "<pre><code>```\n  # a\n```</code></pre><pre><code>b\n c</code></pre>"
    ),
    "```py\nif 'a': # b\n```": (
        '<pre><code><span class="keyword">if</span> <span class="string">\'a\'</span>: '
        '<span class="comment"># b</span></code></pre>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "x\na | b\n-|-:\n`c\\|d` | e<br>f": (
        '<p>x</p><div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr>'
        '</thead><tbody><tr><td><code>c|d</code></td><td class="right">e<br>f</td></tr></tbody>'
        "</table></div>"
    ),
    "[a *b*](http://h.test/x_(y)) (https://h.test/a_b_c).": (
        '<p><a href="http://h.test/x_(y)">a <em>b</em></a> '
        '(<a href="https://h.test/a_b_c">https://h.test/a_b_c</a>).</p>'
    ),
    "![alt](https://h.test/a.png)": '<p><a href="https://h.test/a.png">alt</a></p>',
    "[a](javascript:f()) [b](data:,x) [c](//h.test) [d]": (
        "<p>[a](javascript:f()) [b](data:,x) [c](//h.test) [d]</p>"
    ),
    "f[i](x) ![*a*](b_c_.png)": "<p>f[i](x) ![<em>a</em>](b_c_.png)</p>",
    "<script>f()</script>": "<p>&lt;script&gt;f()&lt;/script&gt;</p>",
}
GROWING = {
    "a **b": "<p>a <strong>b</strong></p>",
    "a **": "<p>a </p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "**a\n\n- `b": "<p>**a</p><ul><li><p><code>b</code></p></li></ul>",
    "[a](http://h.te": "<p><span>a</span></p>",
    "```\na\n``": "<pre><code>a</code></pre>",
}
REPEATED = ["*", "*a ", "*a* ", "**_", "[", "[a](", "[](a()", "`", "`a``", ">", "> ", "- ", "1. "]
REPEATED += [" ", "#", "|", "a|b\n-|-\n", "\\", "<http:", "http://a)", "http://.", "~", "\n", "-\n"]


def rendered(tab, texts, growing):
    pages = tab.page.evaluate(RENDER, [[text, growing] for text in texts])
    return [re.sub(r' (dir|tabindex|title|target|rel)="[^"]*"', "", page) for page in pages]


def test_markdown_whole_and_half_streamed(visit, hello):
    tab = visit(hello)
    for cases, growing in ((WHOLE, False), (GROWING, True)):
        assert dict(zip(cases, rendered(tab, cases, growing), strict=True)) == cases
    document = "\n\n".join(WHOLE)
    *_, last = rendered(tab, [document[:end] for end in range(len(document) + 1)], True)
    assert last.endswith("&lt;/script&gt;</p>")


def test_100_kb_of_any_mark_is_read_to_its_end_in_few_elements(visit, hello):
    texts = [unit * (100_000 // len(unit)) for unit in REPEATED]
    texts += ["*a " * 16_000 + "a* " * 16_000, "".join(" " * n + "- a\n" for n in range(440))]
    measure = """async (texts) => {
      const {markdown} = await import("./page/markdown.js");
      const depth = (trees) => trees.reduce((most, {children}) =>
        Math.max(most, children ? 1 + depth(children) : 0), 0);
      return texts.map((text) => markdown(`${text}x\\n\\nend`, true)).map((trees) => {
        const json = JSON.stringify(trees), [first] = trees;
        const inParagraph = first.tag === "p" ? first.children.length : 0;
        return [depth(trees), json.split('"tag"').length, inParagraph, json.includes('end"')];
      });
    }"""
    depths, sizes, widths, ends = zip(*visit(hello).page.evaluate(measure, texts), strict=True)
    assert max(depths) < 64
    assert max(sizes) < 10_010
    assert max(widths) < 2_010
    assert all(ends)
