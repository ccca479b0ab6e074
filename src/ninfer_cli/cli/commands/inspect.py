"""`ninfer inspect`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ninfer_cli.base.errors import NinferError, NoGpuError
from ninfer_cli.base.memory import GIB
from ninfer_cli.base.table import format_table
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups
from ninfer_cli.cli.flags.runtime import RuntimeFlags

if TYPE_CHECKING:
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.engine.options import RuntimeOptions

MAX_GPU_GIB = 4096
MAX_PADDING = 60
"""A cell longer than this does not widen its column."""
EXAMPLES = """
ninfer inspect model.gguf
ninfer inspect qwen38-27b --gpu-gib 24
"""


@flag_groups(without=("cuda_graph", "device_profile", "device_profile_path"))
def command(
    model: common.Model,
    gpu_gib: Annotated[
        float | None,
        typer.Option("--gpu-gib", metavar="N", help="Fit the model to a card of this size, and not to this one."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
) -> None:
    """Show a model's files, drafters, formats and config, and how it would fit the GPU, without reading its weights.

    Of a model that has not been downloaded, only the header is fetched.
    """
    from ninfer_cli.artifact.hub.resolve import find, open_header
    from ninfer_cli.artifact.summary import summarise
    from ninfer_cli.engine.load.budget import needs_of
    from ninfer_cli.evaluate.forecast import stated_factory

    options = runtime_flags.chosen()
    if gpu_gib is not None and not 0 < gpu_gib <= MAX_GPU_GIB:
        raise NinferError(f"--gpu-gib takes a number above 0 and up to {MAX_GPU_GIB:,}, not {gpu_gib:g}")
    found = find(model, needs_of(options, None if gpu_gib is None else partial(stated_factory, gpu_gib)))
    downloaded = isinstance(found, Path) or found.is_here()
    with open_header(found, options.mmproj) as artifact:
        summary = summarise(artifact) | {"downloaded": downloaded, "fit": _fit(artifact, options, gpu_gib)}
    print(json.dumps(summary, indent=2) if as_json else "\n".join(_report(summary)))


def _fit(artifact: "Artifact", options: "RuntimeOptions", gpu_gib: float | None) -> dict[str, Any] | None:
    """The forecast, or why the model would be refused. None if there is no GPU to fit it to."""
    from ninfer_cli.evaluate.forecast import forecast

    if gpu_gib is None and options.placement.backend == "cpu":
        return None
    try:
        return asdict(forecast(artifact, options, gpu_gib))
    except NoGpuError:
        return None
    except NinferError as error:
        return {"refusal": str(error)}


def _report(summary: Mapping[str, Any]) -> Iterator[str]:
    from ninfer_cli.artifact.artifact import SUPPORTED_AUXILIARIES

    yield f"{_cell(summary['name'])} (.{summary['container']} version {summary['version']})"
    if not summary["downloaded"]:
        if summary["files"]:
            yield "It has not been downloaded. This is from its header on the Hub."
        else:
            yield "It has not been converted. This is its text model, as planned from the checkpoint's config."
    yield from _table(
        ["File", "Payload bytes", ""],
        [[file["name"], file["payload_bytes"], "" if file["present"] else "missing"] for file in summary["files"]],
    )
    yield from _table(
        ["Component", "Values", "Bytes", "Resources"],
        [
            [id, part["values"], part["bytes"], " ".join(part["resources"])]
            for id, part in summary["components"].items()
        ],
    )
    yield from _table(["Not used", ""], [list(each) for each in summary["left_out"].items()])
    drafting = [[kind, summary["components"][kind]["bytes"], f"--spec {kind}"] for kind in summary["drafters"]]
    if summary["proposal_head"]:
        drafting.append(["proposal head", summary["proposal_head"]["bytes"], "--lm-head-draft"])
    yield from _table(["Drafting", "Bytes", "Flag"], drafting)
    yield from _table(
        ["Format", "Tensors", "Values", "Bytes", ""],
        [
            [entry["format"], entry["tensors"], entry["values"], entry["bytes"], _note(entry["readable"])]
            for entry in summary["formats"]
        ],
    )
    yield from _table(
        ["Auxiliary", ""], [[role, _note(role in SUPPORTED_AUXILIARIES)] for role in summary["auxiliaries"]]
    )
    config = summary["components"]["text"]["config"]
    yield from _table(["Text config", ""], [[key, _setting(key, value)] for key, value in config.items()])
    yield from _table(["Provenance", ""], [[key, _setting(key, value)] for key, value in summary["provenance"].items()])
    if summary["fit"]:
        yield from _fit_report(summary["fit"])


def _fit_report(fit: Mapping[str, Any]) -> Iterator[str]:
    if "refusal" in fit:
        yield from ("", f"It would not start: {_cell(fit['refusal'])}")
        return
    offloaded = fit["offloaded"]
    cached, experts = offloaded["cached_experts"], offloaded["experts"]
    sizes = {
        "GPU: weights": fit["gpu_weights"] - cached,
        f"GPU: {cached / (experts or 1):.0%} of the experts, cached": cached,
        f"GPU: KV cache, for a context of {fit['context']:,} tokens": fit["kv"],
        "GPU: state and scratch": fit["other"],
        "GPU: left free": fit["free"] - fit["gpu_weights"] - fit["kv"] - fit["other"],
        "Host: experts": experts,
        "Host: layers that every step copies": offloaded["streamed"],
        "Host: embedding": offloaded["embedding"],
        "Host: in all": fit["host"],
    }
    rows = [[what, f"{size / GIB:5.1f}"] for what, size in sizes.items() if size]
    yield from _table([f"On a {_cell(fit['processor'])}", "  GiB"], rows)
    if fit["drafts"]:
        yield from ("", f"It would be {_cell(fit['drafts'])}.")

    by_link: dict[float | None, dict[str, float]] = {}
    for bound in fit["bounds"]:
        column = f"Memory at {bound['memory_bytes_per_second'] / 1e9:,.0f} GB/s"
        by_link.setdefault(bound["link_bytes_per_second"], {})[column] = bound["tokens_per_second"]
    rows = [
        [f"Link at {link / 1e9:.3g} GB/s" if link else "", *(f"{rate:.1f}" for rate in rates.values())]
        for link, rates in by_link.items()
    ]
    yield from _table(["Decode is at most, tok/s", *next(iter(by_link.values()))], rows)
    if experts and fit["link_bytes_per_token"]:
        yield "That is if experts are chosen evenly. Real text favours some, and so misses the cache less."
    if fit["advice"]:
        yield f"{fit['advice']}."


def _note(supported: bool) -> str:
    return "" if supported else "not supported"


def _setting(key: str, value: object) -> str:
    if key == "layer_types" and isinstance(value, list):
        return ", ".join(f"{count} {kind}" for kind, count in Counter(map(str, value)).items())
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def _cell(value: object) -> str:
    """Text from the file may hold terminal controls, which are spelt out."""
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return text if text.isprintable() else ascii(text)


def _table(header: list[str], rows: list[list[Any]]) -> Iterator[str]:
    """Aligned columns after an empty line, or nothing if there are no rows."""
    if not rows:
        return
    cells = [header, *([_cell(value) for value in row] for row in rows)]
    left = [index for index, value in enumerate(rows[0]) if not isinstance(value, int)]
    lines = format_table([[cell[:MAX_PADDING] for cell in row] for row in cells], left)
    yield ""
    for row, line in zip(cells, lines, strict=True):
        for long in (cell for cell in row if len(cell) > MAX_PADDING):  # Put back what was cut for the layout.
            line = line.replace(long[:MAX_PADDING].rstrip(), long.rstrip(), 1)
        yield line
