"""Runs one test on every backend, each held to the tolerance of its arithmetic."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.config import EXACT, BackendConfig
from ninfer_cli.ops.reference import ReferenceBackend

# For logits with a standard deviation of about 3.
FP32_MAX_ERROR = 1e-3
BF16_RMS_ERROR = 0.12
BF16_SAME_ARGMAX = 0.93
BF16_TIE = 0.5
"""Logits this close may change places under bf16 activations."""
ARGMAX_ROWS = 50
"""A share of equal argmaxes means little over fewer rows."""


@dataclass(frozen=True)
class BackendKind:
    name: str
    make: Callable
    """From `BackendConfig` to a new backend."""
    fp32: bool

    def runtime(self, artifact, tokenizer_size=None, **options):
        """A context manager for a started `Runtime`, small unless the options say otherwise."""
        options = RuntimeOptions.of(**{"max_context": 256, "kv_headroom_mib": 0, **options})
        tokenizer_size = tokenizer_size or read_config(artifact).vocab_size
        return closing(Runtime(artifact, options, tokenizer_size, make_backend=self.make))

    def assert_logits(self, actual, expected):
        assert actual.dtype == np.float32
        assert actual.shape == expected.shape
        if self.fp32:
            assert np.abs(actual - expected).max() <= FP32_MAX_ERROR
            return
        assert rms(actual - expected) <= BF16_RMS_ERROR
        assert rms(actual - expected, axis=-1).max() <= BF16_TIE, "one row is far off"
        if len(expected) >= ARGMAX_ROWS:
            assert np.mean(actual.argmax(-1) == expected.argmax(-1)) >= BF16_SAME_ARGMAX

    def assert_greedy(self, tokens, expected):
        """Each token is the best of its row of logits, or tied with the best to within rounding."""
        assert len(tokens) == len(expected)
        assert min(tokens) >= 0
        behind = expected.max(-1) - expected[np.arange(len(tokens)), tokens]
        assert behind.max() <= (FP32_MAX_ERROR if self.fp32 else BF16_TIE)


def backend_config(*sizes, **options):
    """A `BackendConfig` whose numerics may be named directly."""
    numerics = {name: options.pop(name) for name in vars(EXACT) if name in options}
    return BackendConfig(*sizes, replace(EXACT, **numerics), **options)


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis, dtype=np.float64))


def _emulated(limits):
    from ninfer_cli.ops.cuda.backend import CudaBackend
    from tests.emulator import EmulatedDevice

    return CudaBackend.on(EmulatedDevice(), limits)


def gpu(graphs=True):
    def make(limits):
        from ninfer_cli.gpu.cuda_device import CudaDevice
        from ninfer_cli.ops.cuda.backend import CudaBackend

        return CudaBackend.on(CudaDevice(0), limits, graphs=graphs)

    return BackendKind("gpu", make, fp32=False)


REFERENCE = BackendKind("reference", ReferenceBackend, fp32=True)
EMULATOR = BackendKind("emulator", _emulated, fp32=False)
GPU = gpu()


class Driver:
    """Drives an idle runtime's backend directly. Each slot's pages lie scattered over the whole cache."""

    def __init__(self, runtime):
        self.backend = runtime.backend
        pages = np.random.default_rng(0).permutation(runtime.kv_pages).astype(np.int32)
        self._tables = pages.reshape(-1, pages_for(runtime.max_context))

    def span(self, token_ids, start, end, slot=0, positions=None):
        """Tokens `start` to `end` of a sequence, whose M-RoPE `positions` are [3, all its tokens]."""
        if positions is not None:
            positions = np.ascontiguousarray(positions[:, start:end], np.int32)
        tokens = [int(token) for token in token_ids[start:end]]
        return Span(tokens, start, slot, self._tables[slot, : pages_for(end)], positions=positions)

    def logits(self, token_ids, chunks, start=0, slot=0, positions=None):
        """The logits of the tokens from `start` on, in passes whose sizes cycle through `chunks`."""
        rows, sizes = [], cycle(chunks)
        while start < len(token_ids):
            end = min(start + next(sizes), len(token_ids))
            rows.append(self.backend.logits([self.span(token_ids, start, end, slot, positions)]))
            start = end
        return np.concatenate(rows)


def finish(runtime, *sequences):
    """Step until the sequences have delivered their limits. Returns the tokens that each delivered meanwhile."""
    tokens = {sequence: [] for sequence in sequences}
    for _ in range(10_000):
        if not any(sequence.remaining for sequence in sequences):
            return list(tokens.values())
        for sequence, token in runtime.step():
            tokens.get(sequence, []).append(token)
    raise AssertionError(f"the sequences never finished: {runtime.occupancy()}")
