"""`ninfer completion`: scripts that make a shell ask this command what may follow a line, and its answers."""

from pathlib import PurePath
from typing import Annotated, Literal, NamedTuple

import typer
from typer.core import TyperArgument, TyperOption

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import COMMANDS, HELP_FLAGS, PROGRAM, SCRIPTS, choose_command, command_group

PATHS = ("MODEL", "SOURCE", "OUT.ninfer", "FILE", "DIR", "PATH", "MANIFEST")
"""The metavars of values that may be paths."""
NAMES = " ".join((PROGRAM, *SCRIPTS))

BASH = r"""_ninfer() {
    local lines
    mapfile -t lines < <(ninfer completion bash -- "${COMP_WORDS[@]:0:COMP_CWORD}" "$2" 2>/dev/null)
    COMPREPLY=("${lines[@]:1}")
    if [[ ${lines[0]-} == files ]]; then
        if ((${#COMPREPLY[@]})); then
            compopt -o filenames
            mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "$2")
        else
            compopt -o default
        fi
    fi
}
complete -F _ninfer NAMES"""
ZSH = r"""#compdef NAMES
_ninfer() {
    local -a lines=("${(@f)$(ninfer completion zsh -- "${(@)words[1,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
    local before=$compstate[nmatches]
    compset -P 1 '--*='
    compadd -- ${lines[2,-1]}
    [[ $lines[1] == files ]] && _files
    ((compstate[nmatches] > before))
}
if [[ $funcstack[1] == _ninfer ]]; then _ninfer; else compdef _ninfer NAMES; fi"""
FISH = r"""function __ninfer_complete
    set -l word (commandline -ct)
    set -l lines (ninfer completion fish -- (commandline -opc) "$word" 2>/dev/null)
    set -l flag (string match -r -- '^--[^=]*=' "$word")
    if test "$lines[1]" = files
        set -a lines (__fish_complete_path (string replace -r -- '^--[^=]*=' '' "$word"))
    end
    string join \n -- "$flag"$lines[2..]
end
for name in NAMES
    complete -c $name -f -a '(__ninfer_complete)'
end"""
EXAMPLES = """
source <(ninfer completion bash)
ninfer completion fish | source
"""


def command(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
    line: Annotated[
        list[str] | None, typer.Argument(metavar="WORD", help="For the scripts: a line to complete.")
    ] = None,
) -> None:
    """Print a script that completes commands, flags and models. Load it in your shell's start-up file."""
    if line:
        words, files = suggest(line)
        print("files" if files else "words", *words, sep="\n")
    else:
        print({"bash": BASH, "zsh": ZSH, "fish": FISH}[shell].replace("NAMES", NAMES))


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


def _held_names() -> list[str]:
    from ninfer_cli.artifact.hub.inventory import holdings

    return [each.name for each in holdings()]


def _values(command: str, parameter: TyperArgument | TyperOption, context: typer.Context) -> Suggestions:
    from ninfer_cli.artifact.hub.catalogue import Published, catalogue
    from ninfer_cli.artifact.synthetic import SYNTHETIC
    from ninfer_cli.ops.config import KV_DTYPES

    if parameter.metavar == "MODEL" or command == "download":
        return Suggestions(list(dict.fromkeys([*catalogue(), *_held_names()])), files=command != "download")
    if command == "rm":
        return Suggestions(_held_names())
    if parameter.name == "profile":
        profiles = (entry.profiles for entry in catalogue().values() if isinstance(entry, Published))
        return Suggestions(sorted({name for names in profiles for name in names}))
    if parameter.name == "synthetic":
        return Suggestions(list(SYNTHETIC))
    if parameter.opts[0].endswith("kv-dtype"):
        return Suggestions(list(KV_DTYPES))
    return Suggestions([item.value for item in parameter.shell_complete(context, "")], parameter.metavar in PATHS)
