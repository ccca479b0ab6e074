"""Helpers that declare flags and groups of flags, and the single flags that several commands share."""

import inspect
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from ninfer_cli.base.files import user_path
from ninfer_cli.cli.terminal import console
from ninfer_cli.cli.terminal.help import GENERAL, REASONING, Heading

CommandFunction = Callable[..., None]


def option(flag: str, metavar: str | None, help: str, **limits: Any) -> Any:
    """Declare a flag whose help names its default, where that matters."""
    return typer.Option(flag, metavar=metavar, help=help, show_default=False, **limits)


def switch(name: str, help: str) -> Any:
    return option(f"--{name}/--no-{name}", None, help)


def path_option(flag: str, metavar: str, help: str, *aliases: str) -> Any:
    """Declare a path that may start with `~`, which no shell has expanded if it comes from a config file."""
    return typer.Option(flag, *aliases, metavar=metavar, callback=_expand_user, readable=False, help=help)


def _expand_user(path: Path | None) -> Path | None:
    return path and user_path(path)


def flag_groups(*, without: tuple[str, ...] = ()) -> Callable[[CommandFunction], CommandFunction]:
    """Let a command take a dataclass of flags as one parameter, which Typer cannot do itself.

    Where a parameter's default is a dataclass, Typer sees its fields instead, and the command gets an instance. Groups
    may nest. The fields that `without` names are no flags of this command, and keep their defaults. A flag
    without a `Heading` of its own takes its group's.
    """

    def members(holder: Callable[..., object], leave_out: tuple[str, ...]) -> list[inspect.Parameter]:
        return [each for name, each in inspect.signature(holder).parameters.items() if name not in leave_out]

    def flatten(parameters: list[inspect.Parameter], heading: Heading | None = None) -> Iterator[inspect.Parameter]:
        for each in parameters:
            if is_dataclass(each.default):
                yield from flatten(members(each.annotation, without), getattr(each.default, "heading", heading))
            else:
                yield _under(heading, each)

    def gather(parameters: list[inspect.Parameter], values: dict[str, Any]) -> dict[str, Any]:
        return {
            each.name: each.annotation(**gather(members(each.annotation, without), values))
            if is_dataclass(each.default)
            else values[each.name]
            for each in parameters
        }

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def flat_command(**values: Any) -> None:
            command(**gather(members(command, ()), values))

        flat = list(flatten(members(command, ())))
        flat_command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        flat_command.__annotations__ = {each.name: each.annotation for each in flat}
        return flat_command

    return decorate


def _under(heading: Heading | None, parameter: inspect.Parameter) -> inspect.Parameter:
    """Give Typer the parameter's own heading, or else `heading`."""
    if not get_args(parameter.annotation):
        return parameter
    kind, declaration, *own = get_args(parameter.annotation)
    heading = own[-1] if own else heading
    declaration = copy(declaration)  # Several commands may share it.
    declaration.rich_help_panel = heading and heading.title
    return parameter.replace(annotation=Annotated[kind, declaration])


MODEL_HELP = (
    "A .ninfer or .gguf file, a folder, a Hub repository as OWNER/NAME[:QUANT], or a name such as smollm2-135m."
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
OptionalModel = Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Device = Annotated[int, typer.Option("--device", metavar="N", help="The GPU's index.")]
ChatTemplate = Annotated[
    Path | None, path_option("--chat-template", "FILE", "Replaces the model's Jinja template."), REASONING
]
Thinking = Annotated[bool, switch("thinking", "Reason before answering, if the model can. On by default."), REASONING]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
LogLevel = Annotated[
    console.LogLevel,
    typer.Option("--log-level", metavar="LEVEL", help="trace, debug, info, warning, error, critical or off."),
    GENERAL,
]
"""`Command` applies it before the command's function runs."""
Config = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="FILE", help="Flags as 'key = value' lines. Repeatable; the command line wins."),
    GENERAL,
]
"""`LayeredCommand` reads the files before the command's function runs."""
