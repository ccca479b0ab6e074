"""The whole 27B, planned for the memory that small cards have left once a process has its CUDA context."""

from functools import partial

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.load.backends import DRIVER_BYTES, GPU_PREFILL_CHUNK, BackendFactory
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.weights import as_loaded
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.ops.cuda.backend import CudaBackend
from tests.ops.cuda.support.devices import H100, DryDevice

NATIVE = 262_144


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free_gib", "options", "context"),
    [
        (22.5, RuntimeOptions.of(kv_dtype="rk4v4"), NATIVE),
        (15.4, RuntimeOptions.of(embedding_bits=4, lm_head_bits=4, max_context=4096), 4096),
    ],
    ids=["24 GB", "16 GB"],
)
def test_the_27b_fits(free_gib, options, context):
    device, artifact = DryDevice(H100), as_loaded(synthetic_artifact("qwen38-27b"), options)
    device.free_bytes = lambda: int(free_gib * GIB)
    processor = BackendFactory(partial(CudaBackend.on, device), GPU_PREFILL_CHUNK, "memory", min_headroom=DRIVER_BYTES)
    assert fit_model(artifact, processor, options, NATIVE, tokenizer_size=248_077).context == context
