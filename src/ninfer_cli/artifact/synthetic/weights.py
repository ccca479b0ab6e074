"""Random weights that make a numerically sane network, served as stored bytes without being kept.

A small tensor is sampled and encoded like a real one. A large matrix is a window onto endlessly repeated pools of codes
and scales, so reading it costs one copy. The pools' lengths are prime, so no two rows start at the same offset.
"""

import threading
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import log, prod, sqrt

import numpy as np

from ninfer_cli.artifact.convert.recipes import FusedTensor
from ninfer_cli.artifact.families.weights import EMBEDDING, Kind
from ninfer_cli.artifact.parameter import Store
from ninfer_cli.artifact.quant.formats import (
    CONTIGUOUS,
    FP8_INTERLEAVED,
    GGUF_BLOCKS,
    NVFP4,
    Q4,
    Q5,
    Q6,
    Q8,
    ROW_SPLIT,
    ROW_SPLIT_COLUMNS,
    Bytes,
    Floats,
    Format,
)
from ninfer_cli.artifact.quant.quantise import encode, largest_code, pack
from ninfer_cli.artifact.synthetic.random_rows import SCALE_SPREAD, nvfp4_divisor, random_rows

SMALL = 1 << 18
"""Tensors of up to this many values are sampled whole."""
UNIT = 8
"""The fewest codes that fill whole bytes in every plane."""
POOL_UNITS = 1_048_573
POOL_SCALES = 262_139
POOL_BLOCKS = 65_521, 262_139
"""The pool lengths for formats outside `GROUPED`. The second serves a matrix with more rows than the first."""
GROUPED = Q4, Q5, Q6, Q8
POOLED = Kind.VOCABULARY, Kind.PROJECTION, Kind.PLAIN_PROJECTION, Kind.CODEBOOK, Kind.PROPOSAL, Kind.ROUTER

NORM_DEVIATION = 0.1
TAP_DEVIATION = 0.5
POSITION_DEVIATION = 0.5
DECAY_RATES = 0.5, 16.0
"""The range of `exp(a_log)`."""
TIME_STEPS = 1e-3, 1e-1
"""The range of `softplus(dt_bias)`. A head's memory then lasts from under one token to over a thousand."""


@dataclass(frozen=True)
class _Plane:
    """`size` bytes at `offset` in a tensor, which repeat `pool` from `phase` on."""

    offset: int
    size: int
    pool: Bytes
    phase: int = 0

    def copy(self, offset: int, out: Bytes) -> None:
        """Fill whatever part of `out`, the tensor's bytes from `offset` on, lies in this plane."""
        position, end = max(offset, self.offset), min(offset + len(out), self.offset + self.size)
        while position < end:
            start = (self.phase + position - self.offset) % len(self.pool)
            count = min(end - position, len(self.pool) - start)
            out[position - offset : position - offset + count] = self.pool[start : start + count]
            position += count


class RandomStore(Store):
    """Makes each object when it is first read. A tensor depends only on the seed and its name, shape and format."""

    def __init__(
        self,
        planned: Mapping[str, FusedTensor],
        auxiliaries: Mapping[str, bytes],
        resources: Callable[[], Mapping[str, bytes]],
        seed: int,
        tied: bool,
    ) -> None:
        self._planned = planned
        self._resources = resources
        self._seed = seed
        self._tied = tied
        self._making = threading.Lock()
        self._planes = {id: [_Plane(0, len(data), np.frombuffer(data, np.uint8))] for id, data in auxiliaries.items()}
        self._pools: dict[str, tuple[Bytes, ...]] = {}

    def resource(self, id: str) -> bytes:
        return self._resources()[id]

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        with self._making:
            if id not in self._planes:
                self._planes[id] = self._make(self._planned[id])
            planes = self._planes[id]
        target = np.frombuffer(out, np.uint8)
        end = offset
        for plane in planes:
            target[end - offset : max(plane.offset - offset, 0)] = 0
            plane.copy(offset, target)
            end = max(end, plane.offset + plane.size)

    def _random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(purpose.encode())])

    def _make(self, fused: FusedTensor) -> list[_Plane]:
        format, name = fused.format, fused.members[0].name
        rows, columns = prod(fused.shape[:-1]), fused.shape[-1]
        random = self._random(name)
        # An embedding row is as large as what a layer adds to it, unless the same table is the head.
        deviation = 1.0 if name == EMBEDDING and not self._tied else 1 / sqrt(columns)
        kind = fused.members[0].kind
        if kind is Kind.CODEBOOK:
            deviation = sqrt(deviation)  # Two rows are multiplied, and add about as much to a score as its logit.
        pools: tuple[Bytes, ...]
        # Padding columns must hold zeros, which a pool cannot give. ggml's blocks have none.
        padded = columns % ROW_SPLIT_COLUMNS and format.layout != GGUF_BLOCKS
        whole = kind not in POOLED or rows * columns <= SMALL or padded
        if format.layout != CONTIGUOUS and format not in GROUPED:
            if whole or format == FP8_INTERLEAVED:
                pools, block = random_rows(format, rows, columns, deviation, random), 0
            else:
                pools = self._blocks(format, deviation, POOL_BLOCKS[rows > POOL_BLOCKS[0]])
                block = int(random.integers(len(pools[0])))
            phases = [block * pool.shape[1] for pool in pools]
        elif whole:
            pools = encode(format, _sample(kind, (rows, columns), deviation, random))
            phases = [0] * len(pools)
        elif format.layout == ROW_SPLIT:
            pools = *self._codes(format, name == EMBEDDING), self._scales(format, deviation)
            unit, scale = int(random.integers(POOL_UNITS)), int(random.integers(POOL_SCALES))
            phases = [index * pool.shape[1] for index, pool in zip((unit, unit, scale), pools, strict=True)]
        else:
            pools = self._values(format, deviation)
            phases = [int(random.integers(POOL_UNITS)) * pools[0].shape[1]]
        layout = zip(format.plane_offsets(rows, columns), format.row_bytes(columns), pools, phases, strict=True)
        planes = [_Plane(offset, rows * size, pool.ravel(), phase) for offset, size, pool, phase in layout]
        if format == NVFP4:
            divisor = np.array([nvfp4_divisor(deviation)], "<f4").view(np.uint8)
            planes.append(_Plane(format.planes_bytes(rows, columns), len(divisor), divisor))
        return planes

    def _blocks(self, format: Format, deviation: float, count: int) -> tuple[Bytes, ...]:
        key = f"blocks {format.name} {deviation} {count}"
        if key not in self._pools:
            columns = ROW_SPLIT_COLUMNS if format.layout == ROW_SPLIT else format.group or UNIT
            self._pools[key] = random_rows(format, count, columns, deviation, self._random(key))
        return self._pools[key]

    def _codes(self, format: Format, embedding: bool) -> tuple[Bytes, ...]:
        """Give the base and high pools. The embedding has its own, as a row equal to a token's gives a huge output."""
        key = f"codes {format.name} {embedding}"
        if key not in self._pools:
            random = self._random(key)
            first, second = (random.integers(-n, n + 1, (1, POOL_UNITS * UNIT), np.int8) for n in _halves(format))
            planes = pack(format, first + second)
            self._pools[key] = tuple(plane.reshape(POOL_UNITS, plane.size // POOL_UNITS) for plane in planes)
        return self._pools[key]

    def _scales(self, format: Format, deviation: float) -> Bytes:
        key = f"scales {format.name} {deviation}"
        if key not in self._pools:
            code_deviation = sqrt(sum(n * (n + 1) / 3 for n in _halves(format)))
            spread = self._random(key).uniform(1 - SCALE_SPREAD, 1 + SCALE_SPREAD, (POOL_SCALES, 1))
            self._pools[key] = ((spread * deviation / code_deviation).astype("<f2").view(np.uint8),)
        return self._pools[key][0]

    def _values(self, format: Format, deviation: float) -> tuple[Bytes, ...]:
        key = f"values {format.name} {deviation}"
        if key not in self._pools:
            values = _sample(Kind.PROJECTION, (POOL_UNITS, UNIT), deviation, self._random(key))
            self._pools[key] = encode(format, values)
        return self._pools[key]


def _halves(format: Format) -> tuple[int, int]:
    """A code is the sum of two integers sampled uniformly from -n to n: bell-shaped, with a mean of zero."""
    return largest_code(format) // 2, largest_code(format) // 2 + 1


def _sample(kind: Kind, shape: tuple[int, int], deviation: float, random: np.random.Generator) -> Floats:
    if kind is Kind.A_LOG:
        return random.uniform(log(DECAY_RATES[0]), log(DECAY_RATES[1]), shape).astype(np.float32)
    if kind is Kind.DT_BIAS:
        steps = np.exp(random.uniform(log(TIME_STEPS[0]), log(TIME_STEPS[1]), shape))
        return np.log(np.expm1(steps)).astype(np.float32)
    if kind is Kind.TOKEN_IDS:
        # A proposal head has about half the vocabulary's rows, and the last ids have no token.
        return random.choice(shape[1] * 3 // 2, shape, replace=False).astype(np.float32)
    mean, deviation = {
        Kind.NORM_OFFSET: (0, NORM_DEVIATION),
        Kind.NORM_FACTOR: (1, NORM_DEVIATION),
        Kind.BIAS: (0, NORM_DEVIATION),
        Kind.POSITIONS: (0, POSITION_DEVIATION),
        Kind.CONVOLUTION: (0, TAP_DEVIATION),
        Kind.BASE_KERNEL: (TAP_DEVIATION, NORM_DEVIATION),
    }.get(kind, (0, deviation))
    return random.standard_normal(shape, np.float32) * np.float32(deviation) + np.float32(mean)
