"""Each command's examples and headings, and the answer to a mistyped command."""

import re
import shlex
from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import COMMANDS, choose_command, command_group, dispatch
from ninfer_cli.cli.config.command import Command
from ninfer_cli.cli.flags.common import flag_groups, switch
from ninfer_cli.cli.terminal import console
from ninfer_cli.cli.terminal.help import EVERYDAY, GENERAL, Heading

MOST_UNDER_A_HEADING = 16


@pytest.fixture(autouse=True)
def no_handlers(monkeypatch):
    monkeypatch.setattr(console.log, "handlers", [])


def sections(text):
    return dict(re.findall(r"^(\w[^\n]*):\n((?:  .*\n)+)", text, re.MULTILINE))


def flags(section):
    return re.findall(r"^  (-\S+)", section, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_examples_that_parse_and_no_long_list(name, capsys):
    dispatch("ninfer", [name, "--help"])
    found = sections(capsys.readouterr().out)
    for line in (found.get("Example") or found["Examples"]).splitlines():
        chosen, rest = choose_command("ninfer", shlex.split(re.search(r"ninfer ([^|)<>]*)", line)[1]))
        assert chosen == name
        command_group("ninfer", (name,)).commands[name].make_context(name, rest)
    assert max(len(flags(section)) for section in found.values()) <= MOST_UNDER_A_HEADING


def test_the_everyday_flags_of_serve_come_first(capsys):
    dispatch("ninfer-serve", ["--help"])
    first = next(filter(None, map(flags, sections(capsys.readouterr().out).values())))
    assert {"--host", "--port", "--api-key", "--max-context"} <= set(first)


def test_a_group_brings_its_heading_and_a_flag_may_have_another(capsys):
    @dataclass(frozen=True)
    class Inner:
        inherits: Annotated[bool, switch("inherits", "")] = False

    @dataclass(frozen=True)
    class Outer:
        heading = Heading("Outer")

        last: Annotated[bool, switch("last", ""), GENERAL] = False
        inner: Inner = Inner()
        first: Annotated[bool, switch("first", ""), EVERYDAY] = False

    application = typer.Typer(add_completion=False, rich_markup_mode=None)

    @application.command(cls=Command)
    @flag_groups()
    def command(outer: Outer = Outer(), plain: Annotated[bool, switch("plain", "")] = False): ...

    application(["--help"], standalone_mode=False)
    assert [(title, flags(text)) for title, text in sections(capsys.readouterr().out).items()] == [
        ("Options", ["--[no-]first", "--[no-]plain"]),
        ("Outer", ["--[no-]inherits"]),
        ("General", ["--[no-]last", "--help"]),
    ]


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        *((word, "'ninfer serve'") for word in ("serv", "server", "SERVE")),
        ("lsit", "'ninfer list'"),
        ("rnu", "'ninfer run'"),
        ("hlep", "'ninfer help'"),
        ("version", "'ninfer --version'"),
        ("show", "'ninfer inspect'"),
        *((word, "'ninfer --help' lists the commands") for word in ("frobnicate", "mistral")),
    ],
)
def test_a_mistyped_command_is_answered_as_one(word, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NinferError, match=f"no command or model '{word}'.*{advice}"):
        dispatch("ninfer", [word])
