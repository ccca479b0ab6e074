"""Runs `ninfer` in this process."""

import sys

import pytest

from ninfer_cli.cli import main


class Terminal:
    """Runs `ninfer` in this process."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.setattr("ninfer_cli.cli.terminal.console.QUIET_SECONDS", float("inf"))

    def run(self, *arguments):
        """(exit code, stdout, stderr)."""
        self._monkeypatch.setattr(sys, "argv", ["ninfer", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        return leaving.value.code, *self._capsys.readouterr()

    def succeeds(self, *arguments):
        """The standard output of a command that must work."""
        code, out, err = self.run(*arguments)
        assert code == 0, err
        return out

    def fails(self, *arguments):
        """The one line of a command that must fail. A download may say before it what it is fetching."""
        code, out, err = self.run(*arguments)
        assert (code, out) == (1, "")
        (line,) = (line for line in err.splitlines() if not line.startswith("ninfer: fetching "))
        assert line.startswith("ninfer: error: ")
        return line
