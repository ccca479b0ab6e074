"""Options that several commands share, each declared once. Use as `backend: options.Backend = "auto"`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.cli.terminal import console


def _known_kv_dtype(name: str | None) -> str | None:
    from ninfer_cli.engine.options import kv_dtype_problem

    if name is not None and (problem := kv_dtype_problem(name)):
        raise typer.BadParameter(problem)
    return name


def _expand_user(path: Path | None) -> Path | None:
    return path and user_path(path)


def option(flag: str, metavar: str | None, help: str, **limits: Any) -> Any:
    """Its help names its default, if that matters."""
    return typer.Option(flag, metavar=metavar, help=help, show_default=False, **limits)


def switch(name: str, help: str) -> Any:
    return option(f"--{name}/--no-{name}", None, help)


def kv_dtype_option(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar="FORMAT", callback=_known_kv_dtype, help=help)


def path_option(flag: str, metavar: str, help: str, *aliases: str) -> Any:
    """A path that may start with `~`, which no shell has expanded if it comes from a config file."""
    return typer.Option(flag, *aliases, metavar=metavar, callback=_expand_user, readable=False, help=help)


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .ninfer or .gguf file, or a model's name such as smollm2-135m.")
]
Backend = Annotated[
    Literal["auto", "cuda", "cpu"], typer.Option("--backend", help="Where to run. auto takes the GPU if one is usable.")
]
Device = Annotated[int, typer.Option("--device", metavar="N", help="The GPU's index.")]
Devices = Annotated[str | None, option("--devices", "N,N,...", "Spread the layers over these GPUs, in this order.")]
StageLayers = Annotated[
    str | None, option("--stage-layers", "N,N,...", "The layers of each of them. By default, by their free memory.")
]
"""Pass these two through `whole_numbers`."""
MaxContext = Annotated[
    int | None,
    typer.Option("--max-context", metavar="N", help="Tokens of prompt and output together. By default, what fits."),
]
KvCapacity = Annotated[
    str | None, typer.Option("--kv-capacity", metavar="N|auto", help="Tokens that the KV cache holds.")
]
"""Pass the value through `kv_capacity_tokens`."""
KvHeadroom = Annotated[
    int | None,
    typer.Option("--kv-headroom-mib", "--vram-headroom-mib", metavar="N", help="Memory to leave free, in MiB."),
]
PrefillChunk = Annotated[int | None, typer.Option("--prefill-chunk", metavar="N", help="Prompt tokens in one pass.")]
CudaGraph = Annotated[bool, typer.Option("--cuda-graph/--no-cuda-graph", help="Replay decode steps as CUDA graphs.")]
KvDtype = Annotated[
    str, kv_dtype_option("--kv-dtype", "bf16, int8, fp8, rk8v4, k8v4, nvfp4, rk4v4 or rk2v4-e8, largest first.")
]
Vision = Annotated[bool, switch("vision", "Take images and video.")]
DeviceProfile = Annotated[
    Literal["auto", "off", "calibrate"],
    typer.Option("--device-profile", help="Use this card's measured routes, ignore them, or measure them again."),
]
DeviceProfilePath = Annotated[Path | None, path_option("--device-profile-path", "FILE", "The file of measured routes.")]
ChatTemplate = Annotated[Path | None, path_option("--chat-template", "FILE", "Replaces the model's Jinja template.")]
Thinking = Annotated[bool, switch("thinking", "Reason before answering, if the model can. On by default.")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Greedy = Annotated[bool, switch("greedy", "Always take the best token.")]
Temperature = Annotated[float | None, option("--temperature", "X", "0 to 2. Default: the model's.")]
TopP = Annotated[float | None, option("--top-p", "X", "0 to 1. Default: the model's.")]
TopK = Annotated[int | None, option("--top-k", "N", "0 keeps every token. Default: the model's.")]
MinP = Annotated[float | None, option("--min-p", "X", "0 to 1. Default: the model's.")]
PresencePenalty = Annotated[float | None, option("--presence-penalty", "X", "-2 to 2. Default: the model's.")]
FrequencyPenalty = Annotated[float | None, option("--frequency-penalty", "X", "-2 to 2. Default: the model's.")]
LogLevel = Annotated[
    console.LogLevel,
    typer.Option("--log-level", metavar="LEVEL", help="trace, debug, info, warning, error, critical or off."),
]
"""Pass the value to `console.set_up_logging`."""
Config = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="FILE", help="Flags as 'key = value' lines. Repeatable; the command line wins."),
]
"""Only for a `LayeredCommand`, which reads the files itself."""


def kv_capacity_tokens(value: str | None) -> int | None:
    """The number of tokens that `--kv-capacity` asks for, or None to size the cache from free memory."""
    if value is None or value == "auto":
        return None
    if not (_is_whole(value) and int(value) > 0):
        raise NinferError(f"--kv-capacity takes a positive number of tokens or auto, not {value!r}")
    return int(value)


def whole_numbers(flag: str, value: str | None) -> tuple[int, ...]:
    if value is None:
        return ()
    words = [word.strip() for word in value.split(",")]
    if not all(map(_is_whole, words)):
        raise NinferError(f"{flag} takes whole numbers with commas between them, not {value!r}")
    return tuple(map(int, words))


def _is_whole(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 20
