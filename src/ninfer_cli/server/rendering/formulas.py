"""Turns LaTeX into a tree of MathML."""

import re
from html.parser import HTMLParser
from typing import TypedDict

from math_core import LatexError, LatexToMathML

_MACROS = {"mbox": r"\text{#1}", "smash": "{#1}", "substack": r"\begin{subarray}{c}#1\end{subarray}"}
_CONVERTER = LatexToMathML(macros=_MACROS, allow_unreliable_rendering=True, fancy_error=False)
_DEFINITION = re.compile(r"\\(?:(?:new|renew|provide)command|[gex]?def|let)(?![A-Za-z])")
"""A few macros of a formula's own could fill any memory."""
_NUMBERED = re.compile(r"(\\(?:begin|end)\{(?:equation|align|alignat|gather|multline))\}")
_VECTOR_ACCENT = "\N{COMBINING RIGHT ARROW ABOVE}"
"""Chromium draws it beside its letter, so a small arrow takes its place."""


class Element(TypedDict):
    tag: str
    attributes: dict[str, str]
    children: "list[Element | str]"


def typeset(latex: str, *, display: bool) -> Element | None:
    """Give the `math` element, or None if any part of the formula is not understood."""
    if _DEFINITION.search(latex):
        return None
    try:
        markup = _CONVERTER.convert_with_local_state(_as_meant(latex), displaystyle=display)
    except LatexError:
        return None
    reader = _TreeReader()
    reader.feed(markup)
    return reader.root if reader.has_text else None


def _as_meant(latex: str) -> str:
    """Models write `%` for per cent, where LaTeX starts a comment, and break lines or tag them outside an environment.

    Numbered environments lose their numbers, since each formula is typeset alone and would be number 1.
    """
    latex = re.sub(r"\\.|%", lambda found: r"\%" if found[0] == "%" else found[0], latex)
    latex = _NUMBERED.sub(r"\1*}", latex).replace("{split}", "{aligned}")
    outside = re.sub(r"\\begin\{.*\\end\{", "", latex, flags=re.DOTALL)
    if r"\tag" in outside or "\\\\" in outside:
        return rf"\begin{{gather*}}{latex}\end{{gather*}}"
    return latex


class _TreeReader(HTMLParser):
    """The converter writes HTML's named entities, which an XML parser would refuse."""

    def __init__(self) -> None:
        super().__init__()
        self.root: Element | None = None
        self.has_text = False
        self._open: list[Element] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        element = Element(tag=tag, attributes={name: value or "" for name, value in attrs}, children=[])
        if self._open:
            self._open[-1]["children"].append(element)
        self._open.append(element)

    def handle_endtag(self, tag: str) -> None:
        self.root = self._open.pop()

    def handle_data(self, data: str) -> None:
        self.has_text = True
        element = self._open[-1]
        if data == _VECTOR_ACCENT and element["attributes"].get("stretchy") == "false":
            data, element["attributes"]["mathsize"] = "\N{RIGHTWARDS ARROW}", "65%"
        element["children"].append(data)
