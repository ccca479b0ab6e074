"""The page's Markdown, in Chromium."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.browser

SETUP = """async () => {
  const { MarkdownView } = await import("./markdown.js");
  window.shown = (texts) => {
    const view = new MarkdownView(document.createElement("div"));
    for (const text of texts) view.show(text);
    return view.element;
  };
}"""
STRUCTURE = """(text) => {
  const element = shown([text]);
  for (const bar of element.querySelectorAll(".code > div")) bar.remove();
  for (const wrapper of element.querySelectorAll("div")) wrapper.replaceWith(...wrapper.childNodes);
  for (const each of element.querySelectorAll("*"))
    for (const name of ["tabindex", "title", "target", "rel"]) each.removeAttribute(name);
  return element.innerHTML.replaceAll(' class="left"', "");
}"""
INLINE = {
    "**a** *b* __c__ _d_ ~~e~~": "<strong>a</strong> <em>b</em> <strong>c</strong> <em>d</em> <del>e</del>",
    "***a*** **b *c***": "<em><strong>a</strong></em> <strong>b <em>c</em></strong>",
    "*a**b**c*": "<em>a<strong>b</strong>c</em>",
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
BLOCKS = {
    "# A\r\n### *B*\r\n#c": "<h1>A</h1><h3><em>B</em></h3><p>#c</p>",
    "a\nb\n\n* * *\nc": "<p>a\nb</p><hr><p>c</p>",
    "a:\n- b\n  - c\n\n- d": "<p>a:</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li><li><p>d</p></li></ul>",
    "3. a\n   ```\n    b\n   ```\n4.": '<ol start="3"><li><p>a</p><pre><code> b</code></pre></li><li></li></ol>',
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
    *("http://a.invalid", "](http://a.invalid)", "](javascript:a)", "😀"),
]
TAGS = "a blockquote button code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul"


@pytest.fixture
def page(visit, server):
    page = visit(server.url)
    page.evaluate(SETUP)
    return page


def test_each_construct_gives_its_elements(page):
    expected = {text: f"<p>{html}</p>" for text, html in INLINE.items()} | BLOCKS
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


@pytest.mark.parametrize("unit", ["> ", "- ", "*a ", "*a _b ", "[", "[a](", '[a](b "', "` ``", " ", "#", "|", "\\"])
def test_a_long_run_of_marks_nests_only_so_deep(page, unit):
    script = """(text) => {
      const depth = (element) => 1 + [...element.children].reduce((most, child) => Math.max(most, depth(child)), 0);
      const element = shown([text]);
      return [depth(element), element.textContent.includes("middle")];
    }"""
    depth, kept = page.evaluate(script, unit * 50_000 + "middle" + unit[::-1] * 50_000)
    assert depth < 64
    assert kept


def test_a_growing_block_keeps_its_nodes(page):
    script = """async () => {
      const { MarkdownView } = await import("./markdown.js");
      const view = new MarkdownView(document.createElement("div"));
      const parts = () => [view.element.querySelector("button"), view.element.querySelector("code").firstChild];
      view.show("```\\nfirst");
      const before = parts();
      view.show("```\\nfirst\\nsecond\\n```\\nafter");
      return parts().map((part, index) => part === before[index]);
    }"""
    assert page.evaluate(script) == [True, True]
