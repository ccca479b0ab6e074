"""Options that several commands share, each declared once. Use as `backend: options.Backend = "auto"`."""

from typing import Annotated, Literal

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import console

PANEL = "Engine"

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A .ninfer file, or a model's name such as smollm2-135m.")]
Backend = Annotated[
    Literal["auto", "cuda", "cpu"],
    typer.Option("--backend", help="Where to run. auto takes the GPU if one is usable.", rich_help_panel=PANEL),
]
Device = Annotated[int, typer.Option("--device", min=0, help="The GPU's index.", rich_help_panel=PANEL)]
MaxContext = Annotated[
    int | None,
    typer.Option(
        "--max-context",
        min=1,
        help="Tokens of prompt and output together.",
        show_default="fits memory",
        rich_help_panel=PANEL,
    ),
]
KvCapacity = Annotated[
    str | None,
    typer.Option("--kv-capacity", metavar="N|auto", help="Tokens that the KV cache holds.", rich_help_panel=PANEL),
]
"""Pass the value through `kv_capacity_tokens`."""
KvHeadroom = Annotated[
    int | None,
    typer.Option(
        "--kv-headroom-mib", "--vram-headroom-mib", min=0, help="Memory to leave free, in MiB.", rich_help_panel=PANEL
    ),
]
PrefillChunk = Annotated[
    int | None, typer.Option("--prefill-chunk", min=1, help="Prompt tokens in one pass.", rich_help_panel=PANEL)
]
CudaGraph = Annotated[
    bool,
    typer.Option("--cuda-graph/--no-cuda-graph", help="Replay decode steps as CUDA graphs.", rich_help_panel=PANEL),
]
LogLevel = Annotated[
    console.LogLevel,
    typer.Option("--log-level", metavar="LEVEL", help="trace, debug, info, warning, error, critical or off."),
]
"""Pass the value to `console.set_up_logging`."""


def kv_capacity_tokens(value: str | None) -> int | None:
    """The number of tokens that `--kv-capacity` asks for, or None to size the cache from free memory."""
    if value is None or value == "auto":
        return None
    if not (value.isascii() and value.isdigit() and len(value) < 20 and int(value) > 0):
        raise NinferError(f"--kv-capacity takes a positive number of tokens or auto, not {value!r}")
    return int(value)
