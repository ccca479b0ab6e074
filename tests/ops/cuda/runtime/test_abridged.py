"""Dry runs that leave out repeated layers give the plan and the launches of dry runs that do not."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.ninfer.directory import TensorRecord
from ninfer_cli.artifact.quant.formats import Q8
from ninfer_cli.artifact.synthetic import SYNTHETIC
from ninfer_cli.gpu.absent_device import absent_card
from ninfer_cli.gpu.device import Pointer
from ninfer_cli.model.repeats import distinct_layers
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.ops.cuda.support.devices import DryDevice
from tests.ops.cuda.support.dry_models import start_dry
from tests.support.backends import backend_config
from tests.support.random_models import random_artifact

LAYERS = 14
PASSES = [(1, 1), (1, 9), (4, 1), (20, 1), (1, 65), (3, 100), (1, 1024)]
"""Spans, and the tokens of each."""
STARTS = {
    "hopper": (90, {"drafts": 3}),
    "int8 and host experts": (86, {"prefill_a8": True, "host_experts": True}),
    "turing": (75, {}),
}


class ListingDevice(DryDevice):
    """Lists what is launched. Pointers are numbered as they appear, since buffers may be allocated in any order."""

    def __init__(self, card):
        super().__init__(card)
        self.calls, self._numbers = [], {}

    def launch(self, kernel, grid, arguments, pdl=True):
        self.calls.append((kernel, grid, self._numbered(arguments), pdl))

    def gemm(self, gemm):
        self.calls.append(self._numbered(astuple(gemm)))

    def _numbered(self, values):
        numbers = self._numbers
        return [numbers.setdefault(value, f"#{len(numbers)}") if type(value) is Pointer else value for value in values]


def deep_model(name):
    """It has few experts. One late matrix has a format of its own, as in files that mix them."""
    config = SYNTHETIC[name].config(LAYERS)
    config |= {"num_experts": 8} if "num_experts" in config else {}
    artifact = random_artifact(config | {"vocab_size": 4096}, SYNTHETIC[name].recipe, transforms=True)
    directory = artifact.directory
    odd = next(name for name in directory.bindings if name.startswith("text/layers/9/") and name.endswith("/output"))
    shape = directory.tensors[directory.bindings[odd]].shape
    tensors = {**directory.tensors, "odd": TensorRecord(shape, Q8.name, Q8.layout, Q8.size(shape))}
    changed = replace(directory, tensors=tensors, bindings={**directory.bindings, odd: "odd"})
    return Artifact(artifact.path, changed, artifact.store)


def planned_and_launched(artifact, capability, options):
    device = ListingDevice(absent_card(capability))
    backend, plan = start_dry(device, artifact, backend_config(1024, 20, 4096, **options), pages=16)
    for spans, tokens in PASSES:
        backend.submit([Span([0] * tokens, 0, slot, np.arange(16, dtype=np.int32), True) for slot in range(spans)])()
    return plan, set(device.loaded), device.calls


def cases():
    names = ("qwen36-35b-a3b", "qwen38-27b-gguf", "gemma4-26b-a4b-gguf", "gpt-oss-20b-gguf", "glm47-flash-gguf")
    every = [(name, start) for start in ("int8 and host experts", "hopper", "turing") for name in names]
    return [every[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in every[1:])]


@pytest.mark.parametrize(("name", "start"), cases())
def test_the_plan_and_every_launch_are_the_same(name, start, monkeypatch):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    artifact = deep_model(name)
    abridged = planned_and_launched(artifact, *STARTS[start])
    monkeypatch.setattr(CudaOps, "is_abridged", lambda *arguments: False)
    assert abridged == planned_and_launched(artifact, *STARTS[start])


@pytest.mark.parametrize(
    ("kinds", "kept"),
    [("a", [0]), ("aaaaa", [0, 1, 4]), ("aaabaaabaaab", [0, 1, 2, 3, 4, 11]), ("aaaaacaaaa", [0, 1, 4, 5, 6, 9])],
)
def test_each_kind_is_kept_after_each_kind(kinds, kept):
    assert distinct_layers(kinds) == kept
