"""Typer commands that refuse contradictory flags, and that take `--config` files and NInfer's other flags."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.config import ninfer_compat
from ninfer_cli.cli.config.file import ConfigEntry, read_config_file
from ninfer_cli.cli.config.merge import (
    MODEL,
    Flag,
    Layer,
    Setting,
    layer_of,
    look_up,
    merge,
    only_tunes_ninfer,
    put,
    refuse_contradictions,
)
from ninfer_cli.cli.terminal.console import log, set_up_logging
from ninfer_cli.cli.terminal.help import HelpfulCommand

HUB_FLAGS = ("-hf", "-hfr", "--hf-repo")
"""llama.cpp's flags for a repository. With its value, one stands for the argument MODEL."""


def on_the_hub(name: str) -> str:
    """Spell a repository's name so that no folder can be taken for it."""
    return name if name.lower().startswith(("hf.co/", "huggingface.co/", "https://", "http://")) else f"hf.co/{name}"


class Command(HelpfulCommand):
    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if any(isinstance(each, TyperArgument) and each.metavar in ("MODEL", "NAME") for each in self.params):
            args = list(self._spelt_out(iter(args)))
        return super().make_context(info_name, args, parent, **extra)

    def _spelt_out(self, words: Iterator[str]) -> Iterator[str]:
        """Replace short flags with long ones, and llama.cpp's flags for a repository with its name."""
        options = (each for each in self.params if isinstance(each, TyperOption) and not each.is_flag)
        with_value = {spelling for option in options for spelling in option.opts}
        long = {short: each.opts[0] for each in self.params for short in each.opts[1:] if not short.startswith("--")}
        for word in words:
            word = long.get(word, word)  # Click would also take -promt for -p with the value "romt".
            flag, equals, name = word.partition("=")
            if flag in HUB_FLAGS:
                name = name if equals else next(words, "")
                if not name or name.startswith("-"):
                    raise NinferError(f"{flag} needs a repository, as in {flag} OWNER/NAME:Q4_K_M")
                yield on_the_hub(name)
            else:
                yield word
                yield from words if word == "--" else islice(words, word in with_value)

    def get_params(self, ctx: Any) -> list[Any]:
        """The group's `--version` works after a command's name too."""
        return [*super().get_params(ctx), *(ctx.parent.command.params if ctx.parent else ())]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        given: Layer = {}
        for option in self.params:
            if ctx.get_parameter_source(option.name).name == "COMMANDLINE":
                name, value = _name(option), ctx.params[option.name]
                given[name] = Setting(Flag(name), (value if isinstance(value, bool) else str(value),))
        refuse_contradictions(given)
        set_up_logging(ctx.params.get("log_level", "info"))
        return rest


class LayeredCommand(Command):
    """Merges presets, `--config` files and the command line, and gives Click the result as its `default_map`."""

    foreign = ninfer_compat.FLAGS

    def presets(self, given: Mapping[str, str]) -> list[list[ConfigEntry]]:
        """Return the layers that go under the config files. `given` has the files' and the command line's values."""
        return []

    def sections(self, ctx: Any) -> list[list[ConfigEntry]]:
        """Return the layers that go between the config files and the command line."""
        return []

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = self._flags()
        line = self._command_line(ctx, flags, args)
        for name in filter(line.get, ("help", "version")):
            return super().parse_args(ctx, [f"--{name}"])
        paths = line["config"].values if "config" in line else ()
        files = [read_config_file(str(path)) for path in paths]
        layers = [*(layer_of(flags, entries) for entries in (*files, *self.sections(ctx))), line]
        given = {name: str(setting.values[0]) for layer in layers for name, setting in layer.items()}
        merged = merge([*(layer_of(flags, entries) for entries in self.presets(given)), *layers])
        ignored = list(filter(only_tunes_ninfer, merged.values()))
        ctx.default_map = {
            option.name: list(setting.values) if setting.flag.repeatable else setting.values[0]
            for option in self.params
            if (setting := merged.get(_name(option)))
        }
        try:
            rest = super().parse_args(ctx, [])
        except typer.BadParameter as error:
            setting = merged.get(_name(error.param)) if error.param else None
            if setting is None or setting.origin is None:
                raise
            raise setting.error(error.format_message()) from None
        for setting in ignored:
            log.info("%s only tunes NInfer's own internals, and is ignored", setting)
        return rest

    def _flags(self) -> dict[str, Flag]:
        """Map every spelling, without its leading dashes, to what it means."""
        flags = {name: Flag(name, True) for name in ("help", "version")}
        for name, foreign in self.foreign.items():
            flags[name] = Flag(name, None if foreign.takes_value else True, foreign=foreign)
            if not foreign.takes_value:
                flags[f"no-{name}"] = Flag(name, False, foreign=foreign)
        for option in self.params:
            if isinstance(option, TyperOption):
                for spelling in option.opts:
                    flags[spelling.removeprefix("--")] = Flag(_name(option), option.is_flag or None, option.multiple)
                for spelling in option.secondary_opts:
                    flags[spelling.removeprefix("--")] = Flag(_name(option), False)
        return flags

    def _command_line(self, ctx: Any, flags: Mapping[str, Flag], args: list[str]) -> Layer:
        """Split the arguments with Click's parser. It keeps every occurrence, so `--x --no-x` can be refused."""
        parser = TyperCommand(self.name, add_help_option=False).make_parser(ctx)
        any_option: Any = self.params[-1]  # The parser only uses it to report the order of the flags.
        for spelling, flag in (*((f"--{name}", flag) for name, flag in flags.items()), ("-h", flags["help"])):
            action = "append" if flag.switch is None else "append_const"
            parser.add_option(any_option, [spelling], flag.name, action=action, const=flag.switch)
        try:
            found, positional, _ = parser.parse_args(list(args))
        except typer.TyperException as error:
            spelling = getattr(error, "option_name", "")
            if not spelling.startswith("--"):  # Click takes -promt for the letters -p -r -o.
                spelling = next((word.partition("=")[0] for word in args if word.startswith(spelling)), spelling)
            is_switch = look_up(flags, spelling.removeprefix("--"), None).switch is not None
            problem = "is a switch and takes no value" if is_switch else "needs a value"
            raise NinferError(f"{spelling} {problem}") from None
        if len(positional) > 1 and "prompt" in flags and "prompt" not in found:
            found["prompt"], positional = [" ".join(positional[1:])], positional[:1]
        if len(positional) > 1:
            advice = "put all of --prompt in quotes" if "prompt" in flags else "see --help"
            raise NinferError(f"unexpected argument {positional[1]!r} after the model; {advice}")
        layer: Layer = {MODEL: Setting(Flag(MODEL), tuple(positional))} if positional else {}
        for name, values in found.items():
            for value in values:
                put(layer, Setting(flags[name], (value,)))
        return layer


def _name(option: Any) -> str:
    return str(option.opts[0].removeprefix("--"))
