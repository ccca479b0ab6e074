"""`ninfer completion`: scripts that make a shell ask this command what may follow a line."""

from typing import Annotated, Literal

import typer

from ninfer_cli.cli.app import PROGRAM, SCRIPTS
from ninfer_cli.cli.commands.completion_words import suggest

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


def command(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
    line: Annotated[
        list[str] | None, typer.Argument(metavar="WORD", help="For the scripts: a line to complete.")
    ] = None,
) -> None:
    """Print a script that completes commands, flags and models. In ~/.bashrc: source <(ninfer completion bash)"""
    if line:
        words, files = suggest(line)
        print("files" if files else "words", *words, sep="\n")
    else:
        print({"bash": BASH, "zsh": ZSH, "fish": FISH}[shell].replace("NAMES", NAMES))
