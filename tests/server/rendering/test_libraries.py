"""What the typesetter and the highlighter make of a model's text."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.server.rendering.code import highlight
from ninfer_cli.server.rendering.formulas import typeset
from ninfer_cli.server.webui import OWN_PAGE

LATEX = r"""x 1 + < & % ^ _ { } {a} \\ \frac \sqrt \sqrt[3] \sum \hat \boxed \cancel \text{a<b>} \textbf \texttt
\textit \emph \mathbf \left( \right) \binom \phantom \mathrlap \prescript \underbrace \xrightarrow
\sin \tag{1} \color{red} \quad"""


def text_of(tree):
    return tree if isinstance(tree, str) else "".join(map(text_of, tree["children"]))


def tags_of(tree):
    return re.findall(r'"tag": "(\w+)"', json.dumps(tree))


@pytest.mark.parametrize(
    ("latex", "text", "rows"),
    [
        (r"50% + 5\% = x", "50%+5%=x", 0),
        (r"\text{<b>\&amp;}", "<b>&amp;", 0),
        (r"a \\ b", "ab", 2),
        (r"a \tag{7}", "a(7)", 1),
        (r"\begin{align} a &= b \\ &= c \tag{2} \end{align}", "a=b=c(2)", 2),
        (r"\begin{split} a &= b \end{split}", "a=b", 1),
        (r"\vec v", "v→", 0),
        (r"a \iff \mbox{b}", "a⟺b", 0),
    ],
)
def test_a_formula_keeps_its_characters_and_its_lines(latex, text, rows):
    tree = typeset(latex, display=True)
    assert (text_of(tree), tags_of(tree).count("mtr")) == (text, rows)


@pytest.mark.parametrize("latex", ["", "{}", r"\nonsense", r"\frac{a", r"\href{/a}{b}", r"\newcommand{\a}{b}\a"])
def test_what_is_not_understood_is_not_typeset(latex):
    assert typeset(latex, display=False) is None


@settings(max_examples=300)
@given(st.lists(st.sampled_from(LATEX.split()), max_size=6))
def test_the_page_builds_every_element_that_the_typesetter_writes(pieces):
    listed = re.findall(r'_TAGS = words\([`"]([^`"]+)', (OWN_PAGE / "markdown/mathml.js").read_text("utf-8"))
    assert set(tags_of(typeset(" ".join(pieces) + " {a}{b}{c}", display=True))) <= set(" ".join(listed).split())


def test_code_is_cut_into_kinds():
    runs = [("keyword", "if"), ("", " x > "), ("constant", "1"), ("", ": "), ("string", "'a'"), ("comment", "#b")]
    assert highlight("if x > 1: 'a'#b", "Python") == runs
    assert highlight("a", "no-such-language") is None


@given(st.text("\ufeff\r\n\t \"'`#/*<>${}\\a1😀"), st.sampled_from(["python", "c", "json", "console", "md", "yaml"]))
def test_the_runs_add_up_to_the_code(code, language):
    assert "".join(text for _, text in highlight(code, language)) == code
