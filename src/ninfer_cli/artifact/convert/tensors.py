"""Encodes a checkpoint's tensors in their stored formats, a block of rows at a time."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from ninfer_cli.artifact.convert.importance import column_importance, reads_residual, writes_residual
from ninfer_cli.artifact.convert.recipes import FusedTensor
from ninfer_cli.artifact.families.weights import Kind, Source, WeightSpec
from ninfer_cli.artifact.hf.lora.adapter import Merged
from ninfer_cli.artifact.hf.tensors import Checkpoint
from ninfer_cli.artifact.quant.formats import MXFP4, Bytes, Floats
from ninfer_cli.artifact.quant.quantise import FULL_SEARCH, SEARCHED, UnrepresentableError, encode
from ninfer_cli.artifact.writer import ArtifactWriter
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress

BLOCK_VALUES = 1 << 20
MAX_THREADS = 8
BLOCKS_PER_THREAD = 2
"""The blocks in flight for each thread. With the two limits above, this bounds a conversion's memory."""

Checkpoints = Mapping[str, Checkpoint | Merged]
"""The checkpoint of each component."""


@dataclass(frozen=True)
class _Block:
    """Rows of a checkpoint's tensor, and the row of the stored tensor `id` where they go."""

    weight: WeightSpec
    rows: range
    id: str
    first: int


def _row_blocks(source: Source) -> Iterator[range]:
    step = max(1, BLOCK_VALUES // prod(source.shape[1:])) if len(source.shape) == 2 else source.shape[0]
    for run in source.rows or [range(source.shape[0])]:
        for start in range(0, len(run), step):
            yield run[start : start + step]


def equal_tensors(checkpoint: Checkpoint | Merged, one: Source, other: Source) -> bool:
    return all(np.array_equal(checkpoint.rows(one, rows), checkpoint.rows(other, rows)) for rows in _row_blocks(one))


def _threads() -> int:
    return min(MAX_THREADS, os.cpu_count() or 1)


def _row_energies(checkpoint: Checkpoint | Merged, weight: WeightSpec) -> Floats:
    blocks = (checkpoint.rows(weight.source, rows) for rows in _row_blocks(weight.source))
    return np.concatenate([np.einsum("ij,ij->i", values, values) for values in blocks])


def _importance(
    checkpoint: Checkpoint | Merged, planned: Mapping[str, FusedTensor], progress: Progress
) -> dict[str, Floats]:
    """Read the projections that write to the residual stream, if a search will use what they tell."""
    if not any(fused.format in SEARCHED and reads_residual(fused.members[0]) for fused in planned.values()):
        return {}
    weights = [weight for fused in planned.values() for weight in fused.members]
    writers = list(filter(writes_residual, weights))
    energies = {}
    progress("Measuring", 0, len(writers), "matrices")
    with ThreadPoolExecutor(_threads()) as pool:
        for weight, energy in zip(writers, pool.map(partial(_row_energies, checkpoint), writers), strict=True):
            energies[weight.name] = energy
            progress("Measuring", len(energies), len(writers), "matrices")
    return column_importance(weights, energies)


def _blocks(planned: Mapping[str, FusedTensor]) -> Iterator[_Block]:
    for id, fused in planned.items():
        first = 0
        for weight in fused.members:
            for rows in (weight.source.rows or ()) if weight.transposed else _row_blocks(weight.source):
                yield _Block(weight, rows, id, first)
                first += weight.source.shape[1] if weight.transposed else len(rows)


def _encode(
    checkpoint: Checkpoint | Merged, block: _Block, fused: FusedTensor, importance: Floats | None
) -> tuple[Bytes, ...]:
    source = block.weight.source
    if fused.format == MXFP4:
        return (checkpoint.blocks(source, block.rows),)
    values = checkpoint.rows(source, block.rows)
    if block.weight.kind is Kind.CONVOLUTION:
        values = values[:, 0].T
    elif block.weight.transposed:
        values = np.ascontiguousarray(values.T)
    columns = fused.shape[-1] if len(fused.shape) > 1 else 1  # Vectors may be joined, so each value is a row.
    try:
        return encode(fused.format, values.reshape(-1, columns), FULL_SEARCH, importance)
    except UnrepresentableError:
        raise NinferError(
            f"{checkpoint.full_name(source)} holds a NaN, an infinity or a value too large for {fused.format.name}; "
            "the checkpoint is damaged"
        ) from None


def _encoded(
    checkpoints: Checkpoints, planned: Mapping[str, FusedTensor], importance: Mapping[str, Floats]
) -> Generator[tuple[_Block, tuple[Bytes, ...]], None, None]:
    """Yield each block with its encoded planes, in order. Threads work a few blocks ahead."""
    threads = _threads()
    pending: deque[tuple[_Block, Future[tuple[Bytes, ...]]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in _blocks(planned):
            checkpoint, columns = checkpoints[block.weight.component], importance.get(block.weight.name)
            pending.append((block, pool.submit(_encode, checkpoint, block, planned[block.id], columns)))
            if len(pending) == threads * BLOCKS_PER_THREAD:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for block, future in pending:
            yield block, future.result()


def write_tensors(
    checkpoints: Checkpoints, planned: Mapping[str, FusedTensor], writer: ArtifactWriter, progress: Progress
) -> None:
    importance = _importance(checkpoints["text"], planned, progress)
    total = sum(fused.format.size(fused.shape) for fused in planned.values())
    values, total_values = 0, sum(prod(fused.shape) for fused in planned.values())
    progress("Converting", 0, total, "B")
    with closing(_encoded(checkpoints, planned, importance)) as encoded:
        for block, planes in encoded:
            fused = planned[block.id]
            offsets = fused.format.plane_offsets(prod(fused.shape[:-1]), fused.shape[-1])
            for offset, plane in zip(offsets, planes, strict=True):
                writer.write(block.id, offset + block.first * plane.shape[1], plane.ravel().data)
            values += len(block.rows) * prod(block.weight.source.shape[1:])
            progress("Converting", total * values // total_values, total, "B")
