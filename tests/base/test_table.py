"""The tables that commands print."""

import pytest

from ninfer_cli.base.table import format_table


def test_columns_are_aligned_and_short_rows_are_allowed():
    rows = [["", "tok/s", "note"], ["decode", "9.5", "ok"], ["模型", "1,234.5"], ["", "", ""]]
    assert format_table(rows, left=(0, 2)) == ["          tok/s  note", "decode      9.5  ok", "模型    1,234.5", ""]


@pytest.mark.parametrize("variables", [{"COLUMNS": "20"}, {"FORCE_COLOR": "1", "TERM": "dumb"}, {"FORCE_COLOR": "1"}])
def test_text_is_never_wrapped_coloured_or_read_as_markup(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = "[bold]x[/bold] [/] :smile: \\[ http://a.b 12 " * 100 + "end"
    assert format_table([[text, "1"], ["a", "22"]]) == [f"{text}   1", f"{'a':<{len(text)}}  22"]
