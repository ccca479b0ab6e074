"""Replies as a terminal emulator shows them."""

import io
import random
import re
import sys

import pytest

from ninfer_cli.cli.terminal.display import styled
from tests.cli.terminal.screen import Screen

TRAPS = [
    *("2*3*4 = 24", r"\(x\)", "<br>", "a_b_c", "__init__", "<b>x</b> &amp; <!-- c -->", "[bold]x[/bold]", ":smile:"),
    *("f(*args, **kwargs)", "2**3**4", "src/**/a/**/b", r"\* a\\b", "[1]: http://a.b", "a * b * c", "~~x~~ $$"),
]
PIECES = [
    *TRAPS,
    *"\n\n\n   \t*`|#>-",
    "**",
    "```",
    "```python\n",
    '"""',
    "\n| a | b |\n",
    "1. ",
    "漢字",
    "é",
    "x" * 30,
]


@pytest.fixture
def show(monkeypatch):
    monkeypatch.setattr(styled, "FRAME_SECONDS", 0)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")

    def show(answer, reasoning="", columns=40, step=1, ends=True):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
        display, screen = styled.StyledDisplay(), Screen(columns, 3)
        with display.reply():
            for start in range(0, len(reasoning), step):
                display.write(reasoning[start : start + step], "")
            for start in range(0, len(answer), step):
                display.write("", answer[start : start + step])
            so_far = terminal.getvalue()
        screen.feed((terminal.getvalue() if ends else so_far).replace("\n", "\r\n").encode())
        return screen

    return show


@pytest.mark.parametrize("text", TRAPS)
def test_what_only_looks_like_markup_stays_as_it_is(show, text):
    screen = show(text)
    assert screen.rows() == [text]
    assert all(cell == screen.default_char._replace(data=cell.data) for cell in screen.cells()[0])


@pytest.mark.parametrize("seed", range(30))
def test_every_character_is_shown_once_however_it_arrives(show, seed):
    luck = random.Random(seed)
    reasoning, answer = ("".join(luck.choices(PIECES, k=count)) for count in (8, 25))
    screen = show(answer, reasoning, columns=luck.choice([12, 21, 40]), step=luck.choice([2, 7, 1000]))
    assert re.sub(r"[\s│]", "", "".join(screen.rows())) == re.sub(r"\s", "", reasoning + answer)


def test_control_codes_are_text_and_crlf_is_a_line_end(show):
    assert show("a\x1b[2J\r\nb\rc\x9b\r", "\x07").rows() == ["│ \\x07", "", "a\\x1b[2J", "b\\x0dc\\x9b\\x0d"]


def test_prose_wraps_between_words_under_its_first_and_shows_before_its_line_ends(show):
    screen = show("10. alpha **beta gamma delta epsilon** zeta", columns=20, ends=False)
    assert screen.rows() == ["10. alpha **beta", "    gamma delta", "    epsilon** zeta"]
    assert [screen.style(word) for word in ("alpha", "beta", "delta", "**")] == [set(), {"bold"}, {"bold"}, {"dim"}]


def test_code_is_highlighted_across_lines_and_has_no_markdown(show):
    screen = show('````python\nx = """\nif **a**\n```\n"""\nwhile y\n````\n*after*\n```nonsense\nfor **b**')
    styles = [screen.style(text) for text in ("if **a**", "while", "after", "for **b**")]
    assert styles == [{"green"}, {"magenta"}, {"italic"}, set()]


def test_a_table_is_lined_up_if_it_fits(show):
    table = ["|Name|N|", "|-|-:|", r"| `a|b` c\|d <br> | 1 |", "| 漢 | 100 |"]
    assert show("\n".join([*table, "End"])).rows() == [
        "| Name            |   N |",
        "| --------------- | --: |",
        r"| `a|b` c\|d <br> |   1 |",
        "| 漢              | 100 |",
        "End",
    ]
    assert show("\n".join(table), columns=25).rows() == table
