"""Gives a Typer command `--config` files and NInfer's other flags."""

from collections.abc import Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from ninfer_cli.cli.config import ninfer_compat as foreign_flags
from ninfer_cli.cli.config.file import Entry
from ninfer_cli.cli.config.merge import Flag, merge
from ninfer_cli.cli.terminal.console import log, set_up_logging


class Command(TyperCommand):
    """It takes its group's options too, as it takes `--help`."""

    def get_params(self, ctx: Any) -> list[Any]:
        return [*super().get_params(ctx), *(ctx.parent.command.params if ctx.parent else ())]


class LayeredCommand(Command):
    """The command declares `options.Config` and `options.LogLevel`, and finds both already applied."""

    foreign = foreign_flags.FLAGS

    def presets(self, given: Mapping[str, str]) -> list[list[Entry]]:
        """Layers that go under the config files."""
        return []

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        merged = merge(self._flags(), self.foreign, self.presets, args)
        try:
            rest = super().parse_args(ctx, merged.arguments())
        except typer.BadParameter as error:
            setting = merged.settings.get(error.param.opts[0].removeprefix("--")) if error.param else None
            if setting is None or setting.origin is None:
                raise
            raise setting.error(error.format_message()) from None
        set_up_logging(ctx.params["log_level"])
        for flag in merged.ignored:
            log.info("%s only tunes NInfer's own internals, and is ignored", flag)
        return rest

    def _flags(self) -> dict[str, Flag]:
        flags = {name: Flag(name, True) for name in ("help", "version")}
        for option in self.params:
            if isinstance(option, TyperOption):
                name = option.opts[0].removeprefix("--")
                for spelling in option.opts:
                    flags[spelling.removeprefix("--")] = Flag(name, option.is_flag or None, option.multiple)
                for spelling in option.secondary_opts:
                    flags[spelling.removeprefix("--")] = Flag(name, False)
        return flags
