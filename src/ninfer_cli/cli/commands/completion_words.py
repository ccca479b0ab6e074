"""Suggests completions for the last word of an unfinished command line."""

from pathlib import PurePath
from typing import NamedTuple

import typer
from typer.core import TyperArgument, TyperOption

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import COMMANDS, HELP_FLAGS, SCRIPTS, choose_command, command_group

PATHS = ("MODEL", "SOURCE", "OUT.ninfer", "FILE", "DIR", "PATH", "MANIFEST")
"""The metavars of values that may be paths."""


class Suggestions(NamedTuple):
    words: list[str]
    files: bool = False
    """Whether the shell should add the names of files."""


def suggest(line: list[str]) -> Suggestions:
    """`line` goes from the program to the word at the cursor. After `--flag=`, the words are values alone."""
    program, *arguments = (word for word in line if word != "=")  # bash makes three words of --flag=value.
    *arguments, last = arguments or [""]
    if last.startswith("--") and "=" in last:
        flag, _, last = last.partition("=")
        arguments.append(flag)
    try:
        words, files = _following(PurePath(program).stem, arguments, last.startswith("-"))
    except NinferError:
        return Suggestions([])
    return Suggestions([word for word in words if word.startswith(last)], files)


def _following(script: str, arguments: list[str], is_flag: bool) -> Suggestions:
    if script not in SCRIPTS and arguments == ["help"]:
        return Suggestions(list(COMMANDS))
    if script not in SCRIPTS and not arguments:
        words, files = _following(script, ["run"], is_flag)
        return Suggestions([*COMMANDS, *words], files)
    name, arguments = choose_command(script, arguments)
    if name is None:
        return Suggestions([])
    group = command_group(script, (name,))
    parameters, context = [*group.commands[name].params, *group.params], typer.Context(group)
    options = {flag: each for each in parameters if isinstance(each, TyperOption) for flag in each.opts}
    positional = [each for each in parameters if isinstance(each, TyperArgument)]
    pending = None
    for word in arguments:
        if pending:
            pending = None
        elif word in options and not options[word].is_flag:
            pending = options[word]
        elif not word.startswith("-"):
            positional = positional[1:]
    if pending:
        return _values(name, pending, context)
    if positional and not is_flag:
        return _values(name, positional[0], context)
    shown = [each for each in parameters if isinstance(each, TyperOption) and not each.hidden]
    return Suggestions([*(flag for each in shown for flag in (*each.opts, *each.secondary_opts)), HELP_FLAGS[0]])


def _values(command: str, parameter: TyperArgument | TyperOption, context: typer.Context) -> Suggestions:
    from ninfer_cli.artifact.hub.catalogue import Published, catalogue
    from ninfer_cli.artifact.synthetic import SYNTHETIC
    from ninfer_cli.ops.config import KV_DTYPES

    if parameter.metavar == "MODEL" or command == "download":
        return Suggestions(list(catalogue()), files=command != "download")
    if parameter.name == "profile":
        profiles = (entry.profiles for entry in catalogue().values() if isinstance(entry, Published))
        return Suggestions(sorted({name for names in profiles for name in names}))
    if parameter.name == "synthetic":
        return Suggestions(list(SYNTHETIC))
    if parameter.opts[0].endswith("kv-dtype"):
        return Suggestions(list(KV_DTYPES))
    return Suggestions([item.value for item in parameter.shell_complete(context, "")], parameter.metavar in PATHS)
