"""Models of real sizes, started on a device that runs nothing."""

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.quant.formats import DIVISOR_BYTES
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.options import MAX_MERGED
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.offload import Offload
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
