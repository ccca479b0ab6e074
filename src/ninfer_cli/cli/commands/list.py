"""`ninfer list`."""

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ninfer_cli.base.table import format_table
from ninfer_cli.cli.terminal.console import log

if TYPE_CHECKING:
    from ninfer_cli.artifact.hub.inventory import Holding

EXAMPLES = "ninfer list --json"


def command(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False) -> None:
    """List the models that are in NINFER_MODEL_DIR or the cache, by the names that run them. Alias: ls."""
    from ninfer_cli.artifact.hub.folder import model_folder
    from ninfer_cli.artifact.hub.inventory import SCHEMA_VERSION, holdings
    from ninfer_cli.artifact.hub.resolve import size_text

    models = holdings()
    if as_json:
        print(json.dumps({"schema_version": SCHEMA_VERSION, "models": list(map(asdict, models))}, indent=2))
    elif not models:
        log.info("%s holds no model yet; `ninfer pull OWNER/NAME` fetches one", model_folder())
    else:
        rows = [
            [each.name, size_text(each.bytes), time.strftime("%Y-%m-%d", time.localtime(each.modified)), _note(each)]
            for each in models
        ]
        print(*format_table([["Name", "Size", "Modified", ""], *rows], left=(0, 2, 3)), sep="\n")


def _note(model: "Holding") -> str:
    if not model.complete:
        return "unfinished"
    if not model.removable:
        return "not recorded as fetched"
    return "linked to the Hugging Face cache" if model.freed_bytes < model.bytes else ""
