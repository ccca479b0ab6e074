"""Models of real sizes, started on a device that runs nothing."""

from dataclasses import replace

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.ninfer.directory import TensorRecord
from ninfer_cli.artifact.quant.formats import DIVISOR_BYTES, Q5
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.options import MAX_MERGED
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.offload import Offload
from tests.golden.families import CHECKPOINTS
from tests.golden.models import CONFIGS
from tests.support.random_models import random_artifact

SMOLLM2 = {
    **CONFIGS["llama"],
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
SMALL_BYTES = 1 << 19


class _Blank:
    """A `Store` of zeros, which does not write those that only the device would see.

    Auxiliaries are real, and so are NVFP4's divisors, which the host divides by.
    """

    def __init__(self, artifact):
        self._store = artifact.store
        self._real = {id for use in artifact.directory.uses for id in use.auxiliaries.values()}
        self._divisors = {
            (id, tensor.bytes - tensor.divisors * DIVISOR_BYTES)
            for id, tensor in artifact.directory.tensors.items()
            if tensor.format == "nvfp4"
        }

    def require(self, id):
        pass

    def read_into(self, id, offset, out):
        if id in self._real or (id, offset) in self._divisors:
            self._store.read_into(id, offset, out)
        elif len(out) <= SMALL_BYTES:
            np.frombuffer(out, np.uint8).fill(0)


def qwen_27b(name="qwen38-27b", drafters=()):
    """Four layers have every shape that the whole model has."""
    return synthetic_artifact(name, layers=4, drafters=drafters)


def qwen3_moe():
    """A layer of Qwen3-30B-A3B, with few experts, whose gates and ups differ in format."""
    sizes = {"vocab_size": 151_936, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_hidden_layers": 1, "num_experts": 16, "num_experts_per_tok": 8}
    config = artifact_config(CHECKPOINTS["qwen3_moe"] | sizes | {"moe_intermediate_size": 768})
    artifact = random_artifact(config)
    directory, ups = artifact.directory, [name for name in artifact.directory.bindings if name.endswith("/up")]
    record = TensorRecord((768, 2048), Q5.name, Q5.layout, Q5.size((768, 2048)))
    changes = {
        "tensors": {**directory.tensors, "up": record},
        "bindings": directory.bindings | dict.fromkeys(ups, "up"),
    }
    return Artifact(artifact.path, replace(directory, **changes), artifact.store)


def smollm2(recipe="bf16"):
    return random_artifact(SMOLLM2, recipe)


def start_dry(device, artifact, limits, pages=1, drafter=None):
    """The backend and its plan."""
    backend = CudaBackend.on(device, limits, graphs=False)
    blank = Artifact(artifact.path, artifact.directory, _Blank(artifact))
    model = build_model(blank, backend.ops)
    plan = backend.plan(model, drafter and build_drafter(blank, backend.draft_ops, model, drafter, proposal_head=False))
    assert device.allocated == 0, "planning allocates nothing"
    backend.offloader.place(Offload(cached_share=0.25))
    backend.start(pages, silent)
    if "vision" in artifact.components:
        backend.tower(read_tower(blank), MAX_MERGED).start(silent)
    return backend, plan
