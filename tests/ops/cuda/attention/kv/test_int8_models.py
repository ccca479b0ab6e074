"""Whole models with int8 KV stay close to transformers, and the backends to each other."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.ops.cuda.backend import CudaBackend
from tests.golden.models import CONFIGS, TOKEN_IDS, golden, seeded_artifact
from tests.support.backends import BF16_RMS_ERROR, EMULATOR, FP32_MAX_ERROR, REFERENCE, Driver, rms

CHUNKS = [39, 1]


def int8_logits(kind, name):
    with kind.runtime(seeded_artifact(name), kv_dtype="int8") as runtime:
        return Driver(runtime).logits(TOKEN_IDS, CHUNKS)


@pytest.mark.parametrize("name", CONFIGS)
def test_int8_costs_no_more_than_bf16_activations_may(name):
    error = int8_logits(REFERENCE, name) - golden(name)["logits"]
    assert np.abs(error).max() > FP32_MAX_ERROR, "the cache was not quantised"
    assert rms(error) <= BF16_RMS_ERROR


@pytest.mark.parametrize("name", CONFIGS)
def test_the_kernels_give_the_logits_of_the_reference(hardware, name):
    kind = replace(EMULATOR, make=lambda limits: CudaBackend.on(hardware.open(), limits))
    kind.assert_logits(int8_logits(kind, name), int8_logits(REFERENCE, name))
