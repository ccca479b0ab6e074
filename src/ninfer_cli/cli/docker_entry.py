"""The container's entry point, with the commands of NInfer's container: `python -m ninfer_cli.cli.docker_entry`."""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import UsageError, exit_after
from ninfer_cli.cli.app import ALIASES, COMMANDS, HELP_FLAGS, LAYERED, PROGRAM, dispatch
from ninfer_cli.cli.config.command import HUB_FLAGS, on_the_hub
from ninfer_cli.cli.config.file import ConfigEntry
from ninfer_cli.cli.config.profiles import ServeCommand, overrides, profiles_of
from ninfer_cli.server.options import ServerOptions

DEFAULT_MODEL, DEFAULT_PROFILE = "qwen38-27b", "tuned"
EVERY_ADDRESS = "0.0.0.0"
LOOPBACK_OF = {EVERY_ADDRESS: "127.0.0.1", "": "127.0.0.1", "::": "::1"}
HEALTH_SECONDS = 5
USAGE = f"""\
Commands of the container:
  run [MODEL [PROFILE]] [FLAGS]  Serve a model; by default {DEFAULT_MODEL}, and {DEFAULT_PROFILE} if it has profiles.
  serve MODEL [FLAGS]            ninfer-serve, on every address of the container.
  ninfer ...                     The ninfer command.
  health                         Exit with 0 if this container's server is ready.
  {", ".join(name for name in COMMANDS if name not in ("run", "serve"))}
                                 As after 'ninfer'."""


class _Serve(ServeCommand):
    """Listens on every address by default, and records its address for `health`."""

    def presets(self, given: Mapping[str, str]) -> list[list[ConfigEntry]]:
        return [[ConfigEntry("host", EVERY_ADDRESS, "the container")], *(super().presets(given) or overrides())]

    def invoke(self, ctx: Any) -> Any:
        host = LOOPBACK_OF.get(ctx.params["host"], ctx.params["host"])
        _record_address(f"[{host}]:{ctx.params['port']}" if ":" in host else f"{host}:{ctx.params['port']}")
        return super().invoke(ctx)


def start(arguments: list[str]) -> int:
    """Run a command of the container in this process, so that signals reach it. Returns the exit code."""
    name, *rest = arguments or ["run"]
    if name in ("help", *HELP_FLAGS):
        print(USAGE)
        return 0
    if name == "health":
        return _health()
    if name == "run":
        arguments = ["serve", *_launch(rest)]
    elif name == PROGRAM:
        arguments = rest
    elif name not in (*COMMANDS, *ALIASES, "--version"):
        raise UsageError(f"the container has no command {name!r}; use run, serve, download or ninfer, or see --help")
    if arguments[:1] != ["serve"]:
        _record_address("")
    return dispatch(PROGRAM, arguments, LAYERED | {"serve": _Serve})


def _launch(arguments: list[str]) -> list[str]:
    """Translate `[MODEL [PROFILE]] [FLAGS]` to the arguments of `serve`."""
    if len(arguments) > 1 and arguments[0] in HUB_FLAGS:
        arguments = [on_the_hub(arguments[1]), *arguments[2:]]
    count = next((index for index, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    if count > 2:
        raise UsageError(f"unexpected argument {arguments[2]!r}; the order is 'run MODEL [PROFILE] [FLAGS]'")
    model, flags = arguments[0] if count else DEFAULT_MODEL, arguments[count:]
    if count == 2 or profiles_of(model):
        return [model, "--profile", arguments[1] if count == 2 else DEFAULT_PROFILE, *flags]
    return [os.environ.get("NINFER_MODEL") or model, *flags]


def _address_file() -> Path:
    return Path(tempfile.gettempdir(), "ninfer-address")


def _record_address(address: str) -> None:
    """An empty address means a command that does not serve. A read-only container records nothing."""
    with suppress(OSError):
        _address_file().write_text(address, encoding="utf-8")


def _health() -> int:
    from http.client import HTTPConnection, HTTPException

    address = f"127.0.0.1:{ServerOptions.port}"
    with suppress(OSError):
        address = _address_file().read_text(encoding="utf-8")
    if not address:
        return 0
    try:
        connection = HTTPConnection(address, timeout=HEALTH_SECONDS)
        connection.request("GET", "/health")
        response = connection.getresponse()
        answer = response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise NinferError(f"no server answers at {address}: {error}") from None
    if response.status != 200:
        raise NinferError(f"the server is not ready: {answer}")
    return 0


if __name__ == "__main__":
    exit_after(lambda: start(sys.argv[1:]))
