"""The page's Markdown, in Chromium."""

from html import escape

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.browser

SETUP = """async () => {
  const { MarkdownView } = await import("./markdown/blocks.js");
  window.shown = (texts) => {
    const view = new MarkdownView(document.createElement("div"));
    for (const text of texts) view.show(text);
    return view.element;
  };
}"""
STRUCTURE = """(text) => {
  const element = shown([text]);
  for (const bar of element.querySelectorAll(".code > div")) bar.remove();
  for (const each of element.querySelectorAll(".formula"))
    each.replaceWith(each.matches(".display") ? `⟦${each.title}⟧` : `⟨${each.title}⟩`);
  for (const wrapper of element.querySelectorAll("div")) wrapper.replaceWith(...wrapper.childNodes);
  for (const each of element.querySelectorAll("*"))
    for (const name of ["tabindex", "title", "target", "rel"]) each.removeAttribute(name);
  return element.innerHTML.replaceAll(' class="left"', "");
}"""
INLINE = {
    "**a** *b* __c c__ _d_ ~~e~~": "<strong>a</strong> <em>b</em> <strong>c c</strong> <em>d</em> <del>e</del>",
    "***a*** **b *c***": "<em><strong>a</strong></em> <strong>b <em>c</em></strong>",
    "**R**etrieval, **2*3**": "<strong>R</strong>etrieval, <strong>2*3</strong>",
    "**a**/**b**": "<strong>a</strong>/<strong>b</strong>",
    "用GPU**很快**的": "用GPU<strong>很快</strong>的",
    "**注意：**中文": "<strong>注意：</strong>中文",  # noqa: RUF001
    "snake_case_name, 2 * 3 * 4, ~5": "snake_case_name, 2 * 3 * 4, ~5",
    r"\*a\* C:\temp": r"*a* C:\temp",
    "`*a*` `` b`c ``": "<code>*a*</code> <code>b`c</code>",
    "**half `way [there](http": "**half `way [there](http",
    '[a *b*](https://a.invalid/x_(y) "t")': '<a href="https://a.invalid/x_(y)">a <em>b</em></a>',
    "(see http://a.invalid/b_c).": '(see <a href="http://a.invalid/b_c">http://a.invalid/b_c</a>).',
    "**<https://a.invalid/>**": '<strong><a href="https://a.invalid/">https://a.invalid/</a></strong>',
    "[http://a.invalid](http://b.invalid)": '<a href="http://b.invalid/">http://a.invalid</a>',
    "![cat](http://a.invalid/c.png)": '<a href="http://a.invalid/c.png">cat</a>',
    "[a](JavaScript:alert(1)) [b](data:,x) [c](/stats)": "[a](JavaScript:alert(1)) [b](data:,x) [c](/stats)",
    "<b>a</b> &amp;": "&lt;b&gt;a&lt;/b&gt; &amp;amp;",
}
AS_WRITTEN = [
    *("2*3*4 = 24", "x**2 + y**2", "(a+b)*(c+d)*e", "2*π*r", "长*宽*高", "f(*a, b*c)", "{a}_1 + b_{2}", "__init__.py"),
    *("**/*.py", "src/*.py and lib/*.js", "*/*", "a|b <br> c"),
    *(r"\int f\,dx \{a\} \\ b\!", r"C:\*.txt C:\a\_b \\host\_share", r"\d+\.\d+", r"see \[1\]", r"\(a_1 + b"),
    *("$5 and $6", "$5-$10", "US$5 or 6$", "5 $ or 6 $", "$5, or 6$", "$HOME/$USER", "$a = $b", "${a}${b}"),
    *("cheap ($$) or dear ($$$)", "($$) or else ($$)", "$$\n- 3x *a*"),
]
FORMULAS = {
    r"\(a_1 *b*\), $x$, $ y $ and the $n$th": r"⟨\(a_1 *b*\)⟩, ⟨$x$⟩, ⟨$ y $⟩ and the ⟨$n$⟩th",
    r"$5 for **$2x$**, \$a\$, `$b$`": r"$5 for <strong>⟨$2x$⟩</strong>, $a$, <code>$b$</code>",
    r"$\$5$ $a \text{ if not } b$ 设$x$为": r"⟨$\$5$⟩ ⟨$a \text{ if not } b$⟩ 设⟨$x$⟩为",
    "a\n$$\nx\n- 3x\n\n# y\n$$\nb": "a⟦$$\nx\n- 3x\n\n# y\n$$⟧b",
    "So: \\[\nx\\\\[2pt]\n+ y\n\\]": "So: ⟦\\[\nx\\\\[2pt]\n+ y\n\\]⟧",
    "\\begin{align}\na\n- b\n\\end{align}": "⟦\\begin{align}\na\n- b\n\\end{align}⟧",
}
BLOCKS = {
    "- $$\nx\n- y\n$$\n- b": "<ul><li><p>⟦$$\nx\n- y\n$$⟧</p></li><li><p>b</p></li></ul>",
    "$$\nx\n\n- a": "<p>$$\nx</p><ul><li><p>a</p></li></ul>",
    "|a|b|\n|-|-|\n|`|`|\n|$\\|x\\|$|$5|": (
        "<table><thead><tr><th>a</th><th>b</th></tr></thead><tbody>"
        "<tr><td>`</td><td>`</td></tr><tr><td>⟨$\\|x\\|$⟩</td><td>$5</td></tr></tbody></table>"
    ),
    "# A\r\n### *B*\r\n#c": "<h1>A</h1><h3><em>B</em></h3><p>#c</p>",
    "a\nb\n\n* * *\nc": "<p>a\nb</p><hr><p>c</p>",
    "a:\n- b\n  - c\n\n- d": "<p>a:</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li><li><p>d</p></li></ul>",
    "3. a\n   ```\n    b\n   ```\n7.": (
        '<ol><li value="3"><p>a</p><pre><code> b</code></pre></li><li value="7"></li></ol>'
    ),
    "> a\n>> b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "````md\n```\n# a\n```\n````\nb": "<pre><code>```\n# a\n```</code></pre><p>b</p>",
    "```c\n\tx = *p * *q;": "<pre><code>\tx = *p * *q;</code></pre>",
    "| a | b |\n|---|--:|\n| `c\\|d` | 1 |": (
        '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>c|d</code></td><td class="right">1</td></tr></tbody></table>'
    ),
    "a | b\nc | d": "<p>a | b\nc | d</p>",
}
PIECES = [
    *'*_~`[]()<>|\\#-:!"\t\n\r\u2028 a',
    *("**", "```", "~~~", "\n\n", "\n  ", "\n- ", "\n1. ", "\n> ", "\n# ", "|-|-|\n", "|a|b|\n", "](", "<img src=x>"),
    *(
        "http://a.invalid",
        "](http://a.invalid)",
        "](javascript:a)",
        "😀",
        "$",
        "$$",
        "\\(",
        "\\)",
        "\\[",
        "\\]",
        "<br>",
    ),
]
TAGS = (
    "a blockquote br button code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul"
)


@pytest.fixture
def page(visit, server):
    page = visit(server.url)
    page.evaluate(SETUP)
    return page


def test_each_construct_gives_its_elements(page):
    inline = INLINE | FORMULAS | {text: escape(text, quote=False) for text in AS_WRITTEN}
    expected = {text: f"<p>{html}</p>" for text, html in inline.items()} | BLOCKS
    assert {text: page.evaluate(STRUCTURE, text) for text in expected} == expected


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(PIECES), min_size=8, max_size=60))
def test_any_text_looks_the_same_streamed_as_whole_and_holds_nothing_active(page, pieces):
    script = """(pieces) => {
      const streamed = shown(pieces.map((_, index) => pieces.slice(0, index + 1).join("")));
      const all = (selector, name) => [...streamed.querySelectorAll(selector)].map((each) => each[name]);
      return [streamed.innerHTML, shown([pieces.join("")]).innerHTML, all("*", "localName"), all("a", "protocol")];
    }"""
    streamed, whole, tags, protocols = page.evaluate(script, pieces)
    assert streamed == whole
    assert set(tags) <= set(TAGS.split())
    assert set(protocols) <= {"http:"}


def test_a_long_run_of_marks_nests_only_so_deep(page):
    script = """(text) => {
      const depth = (element) => 1 + [...element.children].reduce((most, child) => Math.max(most, depth(child)), 0);
      const element = shown([text]);
      return [depth(element), element.textContent.includes("middle")];
    }"""
    units = ["> ", "- ", "*a ", "*a _b ", "[", "[a](", '[a](b "', "` ``", " ", "#", "|", "\\"]
    for unit in (*units, "$a ", "\\(", "\\[\n", "\\begin{cases}"):
        depth, kept = page.evaluate(script, unit * 50_000 + "middle" + unit[::-1] * 50_000)
        assert (depth < 64, kept) == (True, True), unit


def test_a_growing_block_keeps_its_nodes(page):
    script = """async () => {
      const { MarkdownView } = await import("./markdown/blocks.js");
      const view = new MarkdownView(document.createElement("div"));
      const parts = () => [view.element.querySelector("button"), view.element.querySelector("code").firstChild];
      view.show("```\\nfirst");
      const before = parts();
      view.show("```\\nfirst\\nsecond\\n```\\nafter");
      return parts().map((part, index) => part === before[index]);
    }"""
    assert page.evaluate(script) == [True, True]
