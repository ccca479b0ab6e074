"""The file of what the user has entered."""

import os
import stat

import pytest

from ninfer_cli.cli.terminal.chat import history
from ninfer_cli.cli.terminal.chat.history import PrivateHistory

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


def test_entries_survive_a_damaged_file_which_becomes_private(tmp_path):
    path = tmp_path / "history"
    path.write_bytes(b'\xef\xbb\xbf{"text": "old"}\r\n[1]\n\xff\n{"text": "cut sh')
    path.chmod(0o644)
    entries = ["two\nlines", "\u2028é\udcff", "+# x"]
    for entry in entries:
        PrivateHistory(path).store_string(entry)
    assert PrivateHistory(path).load_history_strings() == [*reversed(entries), "old"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_long_file_is_cut_to_its_newest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_ENTRIES", 2)
    path = tmp_path / "history"
    for entry in "abcd":
        PrivateHistory(path).store_string(entry)
    assert PrivateHistory(path).load_history_strings() == ["d", "c"]
    assert (len(path.read_text().splitlines()), stat.S_IMODE(path.stat().st_mode)) == (2, 0o600)


def test_a_file_that_cannot_be_written_costs_one_warning(tmp_path, warnings):
    (tmp_path / "file").touch()
    kept = PrivateHistory(tmp_path / "file" / "history")
    assert kept.load_history_strings() == []
    for entry in "ab":
        kept.append_string(entry)
    assert (kept.get_strings(), len(warnings())) == (["a", "b"], 1)
