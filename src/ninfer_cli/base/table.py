"""Lays out the tables that commands print."""

from collections.abc import Container, Sequence

UNWRAPPED_WIDTH = 1 << 30


def format_table(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """Return a plain line for each row of one-line cells. Columns not in `left` are aligned right.

    Nothing is wrapped, cut or read as markup, whatever the terminal.
    """
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="left" if index in left else "right") for index in range(len(rows[0])))
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    lines = console.render_lines(table, console.options.update_width(UNWRAPPED_WIDTH), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
