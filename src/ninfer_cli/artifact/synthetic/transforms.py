"""Adds the Hadamard rotations and input permutations of published files to synthetic models."""

from dataclasses import replace

import numpy as np

from ninfer_cli.artifact.families.qwen35 import tiled_heads
from ninfer_cli.artifact.ninfer.directory import Directory, TensorRecord, Use
from ninfer_cli.artifact.quant.formats import BF16, GGUF_BLOCKS, INT32, T2, Floats, Format
from ninfer_cli.artifact.quant.quantise import encode
from ninfer_cli.artifact.quant.transforms import Permutation, Rotation


def with_transforms(directory: Directory, seed: int) -> tuple[Directory, dict[str, bytes]]:
    """Rotate ternary matrices, and give a ggml `gdn/output` llama.cpp's order of heads.

    Also returns the bytes of the tensors that this adds, by id.
    """
    tensors, added = dict(directory.tensors), {}

    def auxiliary(role: str, format: Format, width: int) -> dict[str, str]:
        if (id := f"{role}/{width}") not in added:
            values = _signs(width, seed) if role == Rotation.role else _tiled_heads(directory, width)
            added[id] = encode(format, values[None])[0].tobytes()
            tensors[id] = TensorRecord((width,), format.name, format.layout, len(added[id]))
        return {role: id}

    def transformed(use: Use) -> Use:
        binding = directory.bindings[use.parameter]
        tensor = tensors[binding if isinstance(binding, str) else binding[0].id]
        if tensor.format == T2.name:
            return replace(use, auxiliaries=auxiliary(Rotation.role, BF16, tensor.shape[1]))
        if tensor.layout == GGUF_BLOCKS and use.parameter.endswith("gdn/output"):
            return replace(use, auxiliaries=auxiliary(Permutation.role, INT32, tensor.shape[1]))
        return use

    uses = tuple(map(transformed, directory.uses))
    return replace(directory, tensors=tensors, uses=uses), added


def _signs(width: int, seed: int) -> Floats:
    return np.random.default_rng([seed, width]).choice(np.array([-1, 1], np.float32), width)


def _tiled_heads(directory: Directory, width: int) -> Floats:
    config = directory.components["text"].config
    keys, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    return tiled_heads(keys, width // size, size).columns.astype(np.float32)
