"""The defaults for the small matrices of an MoE model."""

from functools import partial

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import BF16, Q4, Q8
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation
from ninfer_cli.ops.cuda.weights.layout import MatrixShape, Segment
from tests.ops.cuda.support.devices import H100
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.rounding import FP32_SLACK, assert_within
from tests.ops.cuda.support.weights import bf16_matrix, random_matrix

ROUTER = MatrixShape(2048, (Segment(BF16, 17),))
OUTPUT = MatrixShape(4096, (Segment(Q8, 128),))
INPUT = MatrixShape(2048, (Segment(BF16, 4), Segment(Q8, 768)))


@pytest.mark.parametrize(
    ("shape", "bucket", "name"),
    [
        (ROUTER, 32, "n8-w1x8-t1x2-b1-s1"),
        (ROUTER, 512, "n32-w2x4-t1x2-b1-s1"),
        (ROUTER, 768, "cublas"),
        (OUTPUT, 1, "n1-w1x8-t1x2-b2-s1"),
        (OUTPUT, 32, "n16-w1x8-t1x1-b2-s1"),
        (INPUT, 32, "n32-w2x2-t1x2-b3-s1"),
    ],
)
def test_the_35b_takes_the_configs_that_hopper_ran_fastest(shape, bucket, name):
    assert next(iter(GemmOperation(shape).candidates(H100, bucket))) == name


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [21, 45, 131])
def test_blocks_of_few_tokens_are_right(hardware, tokens):
    random = np.random.default_rng(0)
    signs, weights = random.choice([-1.0, 1.0], (tokens, 2048)), random_matrix(Q4, 27, 2048, random)
    probe = Probe(hardware.open(sm_count=8, shared_kib=99), tokens)
    ops = probe.ops
    table, norm = ops.matrix(bf16_matrix(signs)), ops.norm(np.ones(2048, np.float32), 0)
    probe.start(partial(ops.embed, table=table, norm=norm), ops.matrix(weights))
    (logits,) = probe.run(prompt(range(tokens)), logits=True)
    decoded = weights.decode().astype(np.float64)
    assert_within(logits, signs @ decoded.T, FP32_SLACK * np.abs(signs) @ np.abs(decoded).T)
