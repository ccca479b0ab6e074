"""Styles Markdown line by line. Marks are dimmed and never removed, so a wrong guess loses none of the text."""

import re
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from ninfer_cli.cli.terminal.display.code import CodeBlock

MARK = "dim"
MAX_STYLED_CHARACTERS = 10_000
MAX_TABLE_ROWS = 200

_ITEM = r"(?:[-*+]|\d{1,9}[.)]) +"
_FENCE = re.compile(rf"\s*(?:{_ITEM})?(`{{3,}}+(?!.*`)|~{{3,}})\s*([\w+#-]*)")
_HEADING = re.compile(r" {0,3}#{1,6} ")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_LEAD = re.compile(rf" *(?P<quote>(?:> ?)*) *(?P<item>{_ITEM})?")
_CODE = re.compile(r"(?<!`)(`{1,8})(?!`)(.{1,500}?)(?<!`)\1(?!`)")
_EMPHASES = (
    (re.compile(r"(?<![\w\\/])(\*\*)(?=[^\s*])(.{1,1000}?)(?<=\S)\1(?![\w*])", re.ASCII), "bold"),
    (re.compile(r"(?<![\w*\\/])(\*{1,3})(?=\w)([^*]{1,500}?)(?<=\S)\1(?![\w*])"), "italic"),
)
_LINK = re.compile(r"(\[)([^\[\]]{1,500})(\]\([^\s()]{1,2000}\))")
_OPEN_BOLD = re.compile(r"(?<!\S)(\*\*)(\w[^*]*)\*?$")
_CELL = re.compile(r"(?:`[^`]*`|\\.|[^|])*")
_ALIGNMENT = re.compile(r"(:?)-+(:?)")


class Line(NamedTuple):
    text: Text
    hang: int | None = None
    """The indent of its later rows. None leaves wrapping to the terminal, so that the line is copied whole."""
    gutter: str = ""
    """What starts each row."""


def prose(text: Text) -> Line:
    """Make a line whose later rows start under its first word."""
    return Line(text, _lead(text.plain).end())


class Markdown:
    def __init__(self) -> None:
        self._fence = ""
        self._code: CodeBlock | None = None
        self._table: list[str] = []

    def take(self, line: str, width: int, *, finished: bool) -> list[Line]:
        """Return the lines that can now be shown. An unfinished one comes last, and is given again when it has grown.

        The rows of a table are held back until it ends.
        """
        if self._code is not None:
            closes = line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0])
            text = Text(line, MARK) if closes else self._code.highlight(line, finished=finished)
            if closes and finished:
                self._code = None
            return [Line(text)]
        line = line.expandtabs(4)
        if line.lstrip().startswith("|"):
            if not finished:
                return [Line(_inline(line))]
            self._table.append(line)
            return self.flush(width) if len(self._table) == MAX_TABLE_ROWS else []
        if (fence := _FENCE.match(line)) and finished:
            self._fence, self._code = fence[1], CodeBlock(fence[2])
        return [*self.flush(width), prose(Text(line, MARK) if fence else _paragraph(line, finished))]

    def flush(self, width: int) -> list[Line]:
        """Return the table that is held back. Its columns are lined up if that fits in `width`."""
        rows, self._table = self._table, []
        aligned = _aligned(rows)
        if aligned and aligned[0].cell_len <= width:
            return [Line(row) for row in aligned]
        return [Line(_inline(row), 2) for row in rows]


def _lead(line: str) -> re.Match[str]:
    match = _LEAD.match(line)
    assert match  # All of the pattern is optional.
    return match


def _paragraph(line: str, finished: bool) -> Text:
    if _RULE.fullmatch(line):
        return Text(line, MARK)
    text = _inline(line)
    if heading := _HEADING.match(line):
        text.stylize("bold magenta", heading.end())
        text.stylize(MARK, 0, heading.end())
    lead = _lead(line)
    text.stylize(MARK, *lead.span("quote"))
    if lead["item"]:
        text.stylize("magenta", *lead.span("item"))
    if not finished and (opened := _OPEN_BOLD.search(line)):  # Its first rows are final before it closes.
        _enclose(text, opened, "bold")
    return text


def _inline(line: str) -> Text:
    text = Text(line)
    if len(line) > MAX_STYLED_CHARACTERS:
        return text
    for code in _CODE.finditer(line):
        _enclose(text, code, "cyan")
    line = _CODE.sub(lambda code: "x" * len(code[0]), line)
    for pattern, style in (*_EMPHASES, (_LINK, "underline")):
        for match in pattern.finditer(line):
            if style != "italic" or match[1] != "**":
                _enclose(text, match, style)
    return text


def _enclose(text: Text, match: re.Match[str], style: str) -> None:
    """Style the second group of `match`, and dim the rest of it."""
    text.stylize(MARK, match.start(), match.start(2))
    text.stylize(style, *match.span(2))
    text.stylize(MARK, match.end(2), match.end())


def _aligned(rows: list[str]) -> list[Text] | None:
    """Pad a table's cells. None if the rows are not a header, a rule and a body with equal numbers of cells."""
    table = [_cells(row.strip()) for row in rows]
    if len(table) < 2 or not table[0] or any(len(cells) != len(table[0]) for cells in table):
        return None
    rules = [rule for cell in table[1] if (rule := _ALIGNMENT.fullmatch(cell))]
    if len(rules) < len(table[0]):
        return None
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = []
    for number, cells in enumerate(table):
        line = Text.assemble(("|", MARK))
        for cell, rule, width in zip(cells, rules, widths, strict=True):
            text = _inline(cell)
            if number == 0:
                text.stylize("bold")
            elif number == 1:
                text = Text(rule[1].ljust(width - len(rule[2]), "-") + rule[2], MARK)
            gap = " " * (width - text.cell_len)
            before, after = (gap, "") if rule[2] and not rule[1] else ("", gap)
            line.append(Text.assemble(" ", before, text, after, (" |", MARK)))
        lines.append(line)
    return lines


def _cells(row: str) -> list[str]:
    """Split a row at the bars that are neither escaped nor in code. A row that does not end in one has no cells."""
    cells, start = [], 1
    while start < len(row):
        cell = _CELL.match(row, start)
        if cell is None or cell.end() == len(row):
            return []
        cells.append(cell[0].strip())
        start = cell.end() + 1
    return cells
