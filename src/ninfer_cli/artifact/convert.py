"""From a Hugging Face checkpoint to an artifact, a block of rows at a time."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ninfer_cli.artifact.architectures import Kind, Source, Weight, weights
from ninfer_cli.artifact.checkpoint import Checkpoint
from ninfer_cli.artifact.checkpoint_config import UnsupportedError, artifact_config, text_settings
from ninfer_cli.artifact.checkpoint_text import TEMPLATE, read_document, text_resources
from ninfer_cli.artifact.documents import MalformedError
from ninfer_cli.artifact.formats import Bytes
from ninfer_cli.artifact.quantise import UnrepresentableError, encode
from ninfer_cli.artifact.recipes import Parent, Recipe, plan, resource_id
from ninfer_cli.artifact.sources import CONFIG, Files
from ninfer_cli.artifact.writer import Writer, writing
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent

BLOCK_VALUES = 1 << 20
MAX_THREADS = 8
BLOCKS_PER_THREAD = 2
"""In flight at a time. With the two above, this bounds the memory of a conversion."""

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class _Block:
    """Rows of a checkpoint's tensor, and the row of the stored tensor `id` where they go."""

    weight: Weight
    rows: range
    id: str
    first: int

    @property
    def values(self) -> int:
        return len(self.rows) * prod(self.weight.source.shape[1:])


def convert(
    files: Files,
    path: Path,
    recipe: Recipe,
    progress: Progress = silent,
    *,
    name: str | None = None,
    file_limit: int | None = None,
) -> None:
    """Write the checkpoint's text model to `path`. The config is judged before any weight is fetched."""
    config, settings = _read_config(files)
    resources = text_resources(files, settings)
    model = weights(config)
    embedding, head = model[0].source, model[-1].source
    with closing(Checkpoint(files)) as checkpoint:
        skipped = checkpoint.others(weight.source for weight in model)
        implied_head = config["tie_word_embeddings"] and not checkpoint.has(head)
        for weight in model[:-1] if implied_head else model:
            checkpoint.require(weight.source)
        # Some fine-tunes keep the setting but train a head of their own.
        if config["tie_word_embeddings"] and not implied_head:
            config["tie_word_embeddings"] = _equal(checkpoint, embedding, head)
        origin = {"source": files.label, "revision": files.commit} if files.commit else {}
        directory, parents = plan(name or files.name or path.stem, config, recipe, resources, None, 0, **origin)
        with writing(
            path, directory, {resource_id(role): data for role, data in resources.items()}, file_limit
        ) as writer:
            _write_tensors(checkpoint, parents, writer, progress)
    if skipped:
        log.info("converted the text model only, and skipped: %s", ", ".join(skipped))
    if TEMPLATE not in resources:
        log.warning("%s has no chat template; give one with --chat-template when you run it", files.label)


def _read_config(files: Files) -> tuple[dict[str, Any], dict[str, Any]]:
    """The artifact's config, and the checkpoint's settings for its text model."""
    document = read_document(files, CONFIG)
    if document is None:
        raise NinferError(f"{files.label} has no {CONFIG}; name the folder of a Hugging Face checkpoint")
    try:
        return artifact_config(document[1]), text_settings(document[1])
    except MalformedError as error:
        raise NinferError(f"{CONFIG} of {files.label} is broken: {error}") from None
    except UnsupportedError as error:
        raise NinferError(
            f"cannot convert {files.label}: it uses {error}; only plain dense Qwen3.5 and Llama models are supported"
        ) from None


def _row_blocks(source: Source) -> Iterator[range]:
    step = max(1, BLOCK_VALUES // prod(source.shape[1:])) if len(source.shape) == 2 else source.shape[0]
    for run in source.rows or [range(source.shape[0])]:
        for start in range(0, len(run), step):
            yield run[start : start + step]


def _equal(checkpoint: Checkpoint, one: Source, other: Source) -> bool:
    return all(np.array_equal(checkpoint.rows(one, rows), checkpoint.rows(other, rows)) for rows in _row_blocks(one))


def _blocks(parents: Mapping[str, Parent]) -> Iterator[_Block]:
    for id, parent in parents.items():
        first = 0
        for weight in parent.members:
            for rows in _row_blocks(weight.source):
                yield _Block(weight, rows, id, first)
                first += len(rows)


def _encode(checkpoint: Checkpoint, block: _Block, parent: Parent) -> tuple[Bytes, ...]:
    source = block.weight.source
    values = checkpoint.rows(source, block.rows)
    if block.weight.kind is Kind.CONVOLUTION:
        values = values[:, 0].T
    try:
        return encode(parent.format, np.atleast_2d(values))
    except UnrepresentableError:
        raise NinferError(
            f"{checkpoint.full_name(source)} holds a NaN, an infinity or a value too large for {parent.format.name}; "
            "the checkpoint is damaged"
        ) from None


def _encoded(
    checkpoint: Checkpoint, parents: Mapping[str, Parent]
) -> Generator[tuple[_Block, tuple[Bytes, ...]], None, None]:
    """Each block with its planes, in order. Threads work a few blocks ahead."""
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    pending: deque[tuple[_Block, Future[tuple[Bytes, ...]]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in _blocks(parents):
            pending.append((block, pool.submit(_encode, checkpoint, block, parents[block.id])))
            if len(pending) == threads * BLOCKS_PER_THREAD:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for block, future in pending:
            yield block, future.result()


def _write_tensors(checkpoint: Checkpoint, parents: Mapping[str, Parent], writer: Writer, progress: Progress) -> None:
    total = sum(parent.format.size(parent.shape) for parent in parents.values())
    values, total_values = 0, sum(prod(parent.shape) for parent in parents.values())
    progress("Converting", 0, total, "B")
    with closing(_encoded(checkpoint, parents)) as encoded:
        for block, planes in encoded:
            parent = parents[block.id]
            offsets = parent.format.plane_offsets(prod(parent.shape[:-1]), parent.shape[-1])
            for offset, plane in zip(offsets, planes, strict=True):
                writer.write(block.id, offset + block.first * plane.shape[1], plane.ravel().data)
            values += block.values
            progress("Converting", total * values // total_values, total, "B")
