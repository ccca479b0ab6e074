"""What the tests of model files share."""

import json
import struct

from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.quant.quantise import FULL_SEARCH, encode
from ninfer_cli.artifact.writer import write_artifact
from tests.support.checkpoints import QWEN
from tests.support.random_models import random_artifact

CONFIG = artifact_config(QWEN)
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "hidden_size": 128,
    "vocab_size": 320,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_target_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "layer_types": ["sliding_attention"],
    "sliding_window": 64,
    "rope_theta": 10_000_000,
    "dflash_config": {
        "target_layer_ids": [0, 1],
        "mask_token_id": 319,
        "block_size": 8,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 64,
        "selector_top_k": 16,
    },
}
"""The `config.json` of a drafter that fits `CONFIG`."""


def searched(format, values):
    """A matrix's values after the converter has stored them in this format."""
    return format.decode(encode(format, values, FULL_SEARCH), values.shape[1])


def write_model(path, **options):
    """Save a tiny random Qwen3.5 model."""
    write_artifact(random_artifact(CONFIG), path, **options)
    return path


def decode_all(artifact):
    return {w.name: artifact.parameter(w.name, w.shape).decode() for w in text_weights(artifact.config())}


def split_file(data):
    """The directory and the payload of an entry file."""
    (length,) = struct.unpack_from("<Q", data, 8)
    return json.loads(data[32 : 32 + length]), data[-(-(32 + length) // 4096) * 4096 :]


def join_file(directory, payload):
    """An entry file whose directory, a document or its text, is not padded."""
    text = directory if isinstance(directory, bytes) else json.dumps(directory).encode()
    head = b"NINFER\0\3" + struct.pack("<Q", len(text)) + bytes(16) + text
    return head + bytes(-len(head) % 4096) + payload


def edit_directory(path, change):
    directory, payload = split_file(path.read_bytes())
    change(directory)
    path.write_bytes(join_file(directory, payload))
