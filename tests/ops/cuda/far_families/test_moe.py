"""Routing, biases, activations and branches of an MoE layer, against the reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import FORMATS, Q4, Q5, Q8
from ninfer_cli.ops.cuda.support import MissingKernelError, require_kernels
from ninfer_cli.ops.offload import Offload
from ninfer_cli.ops.protocol import Activation, Epilogue, Expert, ExpertBiases, Moe, MoeNorms, RmsNorm, Routing
from ninfer_cli.ops.reference.moe import MoeLayer
from ninfer_cli.ops.reference.ops import Hidden, Norm
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.rounding import BF16_UNIT
from tests.ops.cuda.support.weights import bf16_matrix, random_matrix
from tests.support.backends import rms

WIDTH, INNER, KINDS = 192, 64, 48
MXFP4 = FORMATS["gguf_mxfp4"]
MAX_ERROR = 3 * BF16_UNIT
"""Of what is added to a token, as a share of its RMS."""
WIDTHS = [1, 2, 9, 17, 70]
"""Routing in the GEMVs, in the lookup of the expert cache, in a kernel of its own, and in the sort."""


def values(*shape, mean=0.0, deviation=1.0):
    return np.random.default_rng(shape).normal(mean, deviation, shape).astype(np.float32)


def plain(experts, top_k, formats=(Q4, Q4, Q5), shared=False, inner=INNER, **fields):
    """With inputs of ±1 the router's logits are multiples of an eighth: exact on any backend, and often tied."""
    random = np.random.default_rng(0)

    def expert(gate, up, down):
        shapes = (gate, inner, WIDTH), (up, inner, WIDTH), (down, WIDTH, inner)
        return Expert(*(random_matrix(*shape, random) for shape in shapes))

    router = bf16_matrix(random.integers(-1, 2, (experts, WIDTH)) / 8)
    routed = [expert(*formats) for _ in range(experts)]
    return Moe(router, routed, top_k, expert(Q8, Q8, Q8) if shared else None, **fields)


def biased(formats=(MXFP4,) * 3, shared=False, inner=INNER):
    """Some gates and ups pass the clamp."""
    biases = ExpertBiases(values(7, inner, deviation=5), values(7, inner)[::-1] * 5, values(7, WIDTH, deviation=9))
    routing = Routing(logit_bias=values(7))
    return plain(
        7, 2, formats, shared, inner, activation=Activation.CLAMPED_SWIGLU, routing=routing, expert_biases=biases
    )


def by_sigmoid(experts, groups=None, normalises=True):
    bias, scales = values(experts, deviation=0.1), values(experts, mean=2, deviation=0.3)
    return plain(experts, 3, shared=True, routing=Routing(None, True, bias, groups, normalises, scales))


def branched():
    *norms, last = (RmsNorm(row, 1e-6) for row in values(4, WIDTH, mean=1, deviation=0.2))
    return plain(
        *(7, 2, (Q4, Q4, Q5), True),
        activation=Activation.GELU,
        routing=Routing(scales=values(7, mean=1, deviation=0.3)),
        norms=MoeNorms(RmsNorm(np.full(WIDTH, 0.5, np.float32), 0), *norms),
        epilogue=Epilogue(norm=last, residual_scale=0.7),
    )


def check(device, moe, widths=WIDTHS, offload=None):
    inputs = np.random.default_rng(2).choice([-1, 1], (KINDS, WIDTH)).astype(np.float32)
    probe, ones = Probe(device, max(widths), host_experts=offload is not None), np.ones(WIDTH, np.float32)
    ops = probe.ops
    table, norm, layer = ops.matrix(bf16_matrix(inputs)), ops.norm(ones, 0), ops.moe_layer(moe)

    def forward(batch):
        hidden = ops.add_moe(ops.embed(batch, table, norm), layer, norm)
        probe.keep_residual(hidden)
        return hidden

    probe.start(forward, table, offload=offload)
    reference = MoeLayer(moe, lambda *parameters: [SimpleNamespace(values=each.decode()) for each in parameters])
    expected = Hidden(inputs, inputs).plus(reference(inputs, inputs), moe.epilogue, Norm(ones, 0)).residual
    added = rms(expected - inputs * moe.epilogue.residual_scale, axis=1)
    for width in widths:
        kinds = np.arange(width) % KINDS
        [residual] = probe.run(prompt(kinds))
        assert (rms(residual - expected[kinds], axis=1) / added[kinds]).max() <= MAX_ERROR, width


LAYERS = {
    "biases": biased,
    "biases with a shared expert": lambda: biased(shared=True),
    "biases where gate and up differ": lambda: biased((Q4, Q5, Q5)),
    "sigmoids": lambda: by_sigmoid(5),
    "groups": lambda: by_sigmoid(70, groups=(5, 2), normalises=False),
    "groups with ties": lambda: plain(12, 3, routing=Routing(sigmoid=True, groups=(4, 2))),
    "branches": branched,
}
ON_THE_HOST = ("biases", "sigmoids", "branches")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ON_THE_HOST])
def test_each_kind_of_layer(hardware, name):
    check(hardware.open(), LAYERS[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["biases with a shared expert", "branches"])
def test_on_wgmma_with_a_last_block_that_is_not_full(hardware, name):
    device = hardware.open(3, 227, 90)
    check(device, LAYERS[name](), [17, 150])
    assert "gemm_grouped_wgmma" in device.names or device.card.tier != 90


@pytest.mark.slow
def test_warps_divide_a_wide_expert(hardware):
    check(hardware.open(), biased(shared=True, inner=25 * 64), [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_with_experts_on_the_host(hardware, name):
    check(hardware.open(), LAYERS[name](), [1, 9, 17], Offload(cached_share=0.5))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"routing": Routing(normalises=False)}, "a softmax over all experts"),
        ({"routing": Routing(sigmoid=True, groups=(33, 2))}, "more than 32 groups"),
        ({"shared": None}, "lacks an ungated shared one"),
        ({"epilogue": Epilogue(soft_cap=1.0)}, "`soft_cap` after a mixture"),
        ({"norms": None}, "`norm` after a mixture"),
    ],
)
def test_what_no_kernel_takes_is_refused(changes, reason):
    with pytest.raises(MissingKernelError, match=reason):
        require_kernels(replace(branched(), **changes))
