"""The Typer application, and how a script's name and arguments choose one of its commands."""

import difflib
import importlib
import os
from collections.abc import Mapping
from typing import Annotated, cast

import typer
from typer.core import TyperGroup

import ninfer_cli
from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import UsageError
from ninfer_cli.cli.config.command import Command, LayeredCommand
from ninfer_cli.cli.config.ninfer_compat import COMMAND_ALIASES, WITH_USAGE_CODE
from ninfer_cli.cli.config.profiles import ServeCommand
from ninfer_cli.cli.terminal.console import set_up_logging, set_up_streams

PROGRAM = "ninfer"
COMMANDS = {
    "run": "Answer a prompt, or chat.",
    "serve": "Answer OpenAI, Anthropic and llama.cpp clients over HTTP.",
    "batch": "Answer a file of requests in OpenAI's batch format.",
    "download": "Fetch a model from Hugging Face. Alias: pull.",
    "list": "List the models that ninfer keeps.",
    "rm": "Remove a model that ninfer fetched or converted.",
    "convert": "Make a .ninfer file from a Hugging Face checkpoint or a GGUF file.",
    "inspect": "Show what a model holds, and how it would fit the GPU.",
    "bench": "Time prefill and decode against the card's roofline.",
    "perplexity": "Score a text, or compare two builds of a model.",
    "calibrate": "Autotune the kernels for this GPU.",
    "compile": "Fill the kernel cache, without a GPU.",
    "doctor": "Describe this machine, and check a model on it.",
    "completion": "Print a script of completions for bash, zsh or fish.",
}
"""Maps each command to its line in the general help. Each is a module in `commands/` with `command` and `EXAMPLES`."""
ALIASES = COMMAND_ALIASES | {"pull": "download", "ls": "list"}
DEFAULT_COMMAND = "run"
LAYERED: dict[str, type[LayeredCommand]] = {"run": LayeredCommand, "perplexity": LayeredCommand, "serve": ServeCommand}
"""The commands that take `--config`."""
SCRIPTS = {"ninfer-serve": "serve", "ninfer-calibrate": "calibrate", "ninfer-perplexity": "perplexity"}
HELP_FLAGS = ["--help", "-h"]
TYPO_LIKENESS = 0.7
ELSEWHERE = {"chat": "run", "show": "inspect", "create": "convert", "delete": "rm", "remove": "rm", "models": "list"}
"""Maps commands that other programs have to those that do their job here."""


def dispatch(script: str, arguments: list[str], layered: Mapping[str, type[LayeredCommand]] = LAYERED) -> int:
    """Run one command line and return its exit code."""
    set_up_streams()
    set_up_logging("info")
    name, rest = choose_command(script, arguments)
    group = command_group(script, () if name is None else (name,), layered)
    try:
        # Not `group.main`, which swallows Ctrl-C and closed pipes.
        with group.make_context(PROGRAM, rest if name is None else [name, *rest]) as context:
            group.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        kind = UsageError if name in WITH_USAGE_CODE else NinferError
        message = error.format_message().replace("\n\t", " ").rstrip(".")
        raise kind(f"{message}; see '{PROGRAM} {name} --help'") from None
    return 0


def choose_command(script: str, arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return the command's name (None for the general help) and the arguments left for it."""
    if script in SCRIPTS:
        return SCRIPTS[script], arguments
    if not arguments or arguments[0] in HELP_FLAGS:
        return None, HELP_FLAGS[:1]
    if arguments[0] == "help":
        return choose_command(script, [*arguments[1:2], HELP_FLAGS[0]])
    name = ALIASES.get(arguments[0], arguments[0])
    if name in COMMANDS:
        return name, arguments[1:]
    if is_mere_word(name) and (meant := _meant(name.lower())):
        raise NinferError(f"there is no command or model {name!r}; did you mean '{PROGRAM} {meant}'?")
    return DEFAULT_COMMAND, arguments


def is_mere_word(name: str) -> bool:
    """Whether `name` can be no model: it is no file, and every other name of a model has a digit or a slash."""
    return name.isalpha() and not os.path.exists(name)


def _meant(word: str) -> str | None:
    known = [*COMMANDS, *ALIASES, "help", "--version"]
    swapped = [name for name in known if sorted(name) == sorted(word)]
    near = swapped or difflib.get_close_matches(word, known, n=1, cutoff=TYPO_LIKENESS)
    return ELSEWHERE.get(word) or next(iter(near), None)


def command_group(
    script: str, names: tuple[str, ...], layered: Mapping[str, type[LayeredCommand]] = LAYERED
) -> TyperGroup:
    """Build the application with only the named commands imported. With none, it can only list them all."""

    def print_version(asked: bool) -> None:
        if asked:
            print(f"{script if script in SCRIPTS else PROGRAM} {ninfer_cli.__version__}")
            raise typer.Exit

    version_option = typer.Option(
        "--version", help="Print the version and exit.", callback=print_version, is_eager=True, expose_value=False
    )

    def root(version: Annotated[bool, version_option] = False) -> None:
        """Run quantised language models on your GPU. 'ninfer MODEL ...' is short for 'ninfer run MODEL ...'.

        To begin, chat with a small model: ninfer smollm2-360m
        """

    application = typer.Typer(
        epilog=f"'{PROGRAM} COMMAND --help' shows a command's options, with examples.",
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": HELP_FLAGS},
    )
    application.callback()(root)
    for name in names or COMMANDS:
        module = importlib.import_module(f"{__package__}.commands.{name}") if names else None
        command, examples = (module.command, getattr(module, "EXAMPLES", None)) if module else (lambda: None, None)
        application.command(name, short_help=COMMANDS[name], epilog=examples, cls=layered.get(name, Command))(command)
    return cast(TyperGroup, typer.main.get_command(application))
