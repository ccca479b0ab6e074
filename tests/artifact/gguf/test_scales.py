"""NVFP4 and F8_E4M3 matrices are multiplied by the scales that lie beside them."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.quant.formats import FORMATS
from ninfer_cli.artifact.quant.ggml_blocks import F8_E4M3
from ninfer_cli.artifact.synthetic.random_rows import random_rows
from ninfer_cli.base.errors import NinferError
from tests.artifact.gguf.comparing import assert_same_model, parameters
from tests.artifact.gguf.models import Type, gguf_tensors, write_gguf
from tests.support.backends import REFERENCE

KINDS = "nvfp4", "f8_e4m3"
DEVIATION = 100


def write_both(folder, architecture, kind, fused=False):
    """A file of random blocks with scales, and one of the values that they stand for."""
    random, tensors, blocks, values = np.random.default_rng(0), gguf_tensors(architecture), {}, {}
    if fused:
        parts = [tensors.pop(f"blk.1.ffn_{role}_exps.weight") for role in ("gate", "up")]
        tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1)
        blocks, values = (dict.fromkeys(("blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight")) for _ in range(2))
    for name, tensor in tensors.items():
        *rows, columns = tensor.shape
        if not rows or columns % 64 or "_inp" in name or "token_embd" in name:
            continue
        [data] = random_rows(FORMATS[f"gguf_{kind}"], int(np.prod(rows)), columns, DEVIATION, random)
        data = data.reshape(*rows, -1)
        scales = (random.uniform(0.5, 1.5, rows[:-1] or 1) / DEVIATION / np.sqrt(columns)).astype(np.float32)
        if kind == "nvfp4":
            blocks[name], plain = (data, Type.NVFP4), gguf.dequantize(data, Type.NVFP4)
        else:
            blocks[name], plain = (data.view(np.int8), F8_E4M3), data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        blocks |= {name.replace(".weight", ".scale"): scales, name.replace(".weight", ".input_scale"): 1 / scales}
        values[name] = plain * scales.reshape(*rows[:-1], 1, 1)
    blocks |= {f"blk.1.attn_{part}.{part}_scale": np.full(1, 3, np.float32) for part in "kv"}
    return [write_gguf(folder / f"{id}.gguf", architecture, tensors=each) for id, each in enumerate((blocks, values))]


@pytest.mark.parametrize(
    ("architecture", "kind", "fused"),
    [("llama", "nvfp4", False), ("qwen35moe", "nvfp4", False), ("qwen35moe", "f8_e4m3", True)],
)
def test_each_matrix_and_each_expert_has_its_scale(ninfer, tmp_path, architecture, kind, fused):
    path, expected = write_both(tmp_path, architecture, kind, fused)
    assert_same_model(path, expected)
    ninfer.succeeds("convert", path, tmp_path / "copy.ninfer")
    assert_same_model(tmp_path / "copy.ninfer", expected)
    with Artifact.open(path) as artifact:
        [run] = parameters(artifact)["text/layers/1/attention/query"].row_runs()
        assert run.tensor.format.name == f"gguf_{kind}_scaled"


def test_any_range_of_bytes_can_be_read(tmp_path):
    random = np.random.default_rng(0)
    with Artifact.open(write_both(tmp_path, "qwen35moe", "nvfp4")[0]) as artifact:
        for id, record in artifact.directory.tensors.items():
            artifact.store.read_into(id, 0, whole := memoryview(bytearray(record.bytes)))
            for begin, end in np.sort(random.integers(0, record.bytes + 1, (4, 2))).tolist():
                artifact.store.read_into(id, begin, part := memoryview(bytearray(end - begin)))
                assert bytes(part) == bytes(whole[begin:end]), id


@pytest.mark.parametrize(
    ("type", "scale", "words"),
    [
        (Type.NVFP4, [np.nan], "is corrupt: blk.0.attn_output.scale is not finite"),
        (Type.NVFP4, [1] * 128, r"unknown layout: blk.0.attn_output.scale has the shape \[128\]"),
        (Type.Q8_0, [2], "uses a scale for a matrix in Q8_0"),
    ],
)
def test_a_scale_that_cannot_be_applied(tmp_path, type, scale, words):
    [blocks] = random_rows(FORMATS[f"gguf_{type.name.lower()}"], 128, 128, 1, np.random.default_rng(0))
    tensors = {"blk.0.attn_output.weight": (blocks, type), "blk.0.attn_output.scale": np.array(scale, np.float32)}
    path = write_gguf(tmp_path / "bad.gguf", "llama", tensors=tensors)
    with pytest.raises(NinferError, match=words), Artifact.open(path) as artifact:
        parameters(artifact)["text/layers/0/attention/output"].decode()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_logits_on_every_backend(backend, tmp_path, kind):
    (path, plain), ids = write_both(tmp_path, "qwen35moe", kind), list(range(40, 52))
    with Artifact.open(plain) as artifact, REFERENCE.runtime(artifact) as runtime:
        expected = runtime.logits(ids)
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        backend.assert_logits(runtime.logits(ids), expected)
