"""`ninfer inspect`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from ninfer_cli.base.table import format_table
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.terminal.console import progress_bars

MAX_PADDING = 60
"""A cell longer than this does not widen its column."""


def command(
    model: common.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show a model's files, components, drafters, formats and config, without reading its weights."""
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.artifact.hub.catalogue import resolve
    from ninfer_cli.artifact.summary import summarise

    with progress_bars() as progress, Artifact.open(resolve(model, progress)) as artifact:
        summary = summarise(artifact)
    print(json.dumps(summary, indent=2) if as_json else "\n".join(_report(summary)))


def _report(summary: Mapping[str, Any]) -> Iterator[str]:
    from ninfer_cli.artifact.artifact import SUPPORTED_AUXILIARIES

    yield f"{_cell(summary['name'])} (.{summary['container']} version {summary['version']})"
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
