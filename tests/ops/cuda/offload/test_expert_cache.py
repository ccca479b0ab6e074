"""What the cache holds and fetches, for tokens that choose known experts."""

from collections import Counter

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import BF16, Q4, Q5, Q8
from ninfer_cli.ops.cuda.offload.expert_cache import ENTRY
from ninfer_cli.ops.offload import Offload
from ninfer_cli.ops.protocol import Expert, Moe
from tests.emulator.transfers import get
from tests.ops.cuda.support.devices import H100, DryDevice
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.weights import bf16_matrix, random_matrix

WIDTH, INNER, SHARED_INNER = 128, 72, 128
EXPERTS, TOP_K, CACHED = 37, 3, 8
WIDE = 70
INPUTS = np.random.default_rng(2).choice([-1.0, 1.0], (96, WIDTH))
ROUTER = np.random.default_rng(1).integers(-1, 2, (EXPERTS, WIDTH)) / 4
CHOICES = np.argsort(-INPUTS @ ROUTER.T, axis=1, kind="stable")[:, :TOP_K]
"""Each token's experts. The scores are multiples of a quarter, and so exact on any backend."""


class Layer:
    """One MoE layer, with `cached` experts on the GPU, or all of them without a cache."""

    def __init__(self, device, cached=None):
        random = np.random.default_rng(0)

        def expert(inner, *formats):
            shapes = zip(formats, (inner, inner, WIDTH), (WIDTH, WIDTH, inner), strict=True)
            return Expert(*(random_matrix(*shape, random) for shape in shapes))

        experts, shared = [expert(INNER, Q4, Q4, Q5) for _ in ROUTER], expert(SHARED_INNER, Q8, Q8, Q8)
        self.probe = probe = Probe(device, WIDE, host_experts=cached is not None)
        ops = probe.ops
        table, norm = ops.matrix(bf16_matrix(INPUTS)), ops.norm(np.ones(WIDTH, np.float32), 0)
        self._layer = ops.moe_layer(
            Moe(bf16_matrix(ROUTER), experts, TOP_K, shared, random_matrix(BF16, 1, WIDTH, random))
        )

        def forward(batch):
            hidden = ops.add_moe(ops.embed(batch, table, norm), self._layer, norm)
            if not isinstance(device, DryDevice):
                probe.keep_residual(hidden)
            return hidden

        offload = Offload(cached_share=((cached or 0) + 0.5) / EXPERTS, stream_experts_from=WIDE)
        probe.start(forward, table, offload=offload)

    def run(self, tokens):
        return self.probe.run(prompt(tokens))

    def entries(self):
        return get(self.probe.device, self._layer._cached.entries.pointer, EXPERTS, ENTRY)


def test_it_evicts_the_least_recently_used_and_gives_the_resident_bits(hardware):
    resident, layer = Layer(hardware.open()), Layer(hardware.open(), CACHED)
    places = set(layer.entries()["locations"]["device"].ravel())
    last_used, held, random = dict.fromkeys(range(EXPERTS), 0), set(range(CACHED)), np.random.default_rng(3)
    for clock, width in enumerate([1, 1, 2, 1, 1, 9, 1, 2, 2, 17, 1, 1, 2, 1], 1):
        tokens = random.integers(12, size=width)
        np.testing.assert_array_equal(layer.run(tokens), resident.run(tokens))
        chosen, entries = Counter(CHOICES[tokens].ravel().tolist()), layer.entries()
        missed = chosen.keys() - held
        evicted = sorted(held - chosen.keys(), key=lambda expert: (last_used[expert], expert))[: len(missed)]
        now = set(np.flatnonzero(entries["cached"]))
        assert held - now == set(evicted)
        assert len(now - held) == len(evicted)
        assert now - held <= missed
        copied = {expert for expert in missed if chosen[expert] > 1 or width > 16}
        assert set(np.flatnonzero(entries["requested"])) == copied, "each miss crosses the link once"
        assert set(entries["locations"]["device"].ravel()) == places
        held, last_used = now, last_used | dict.fromkeys(chosen, clock)


def test_a_wide_pass_leaves_the_cache_as_it_is(hardware):
    resident, layer = Layer(hardware.open()), Layer(hardware.open(), CACHED)
    layer.run([5, 6])
    before = layer.entries()
    np.testing.assert_array_equal(layer.run(range(WIDE)), resident.run(range(WIDE)))
    np.testing.assert_array_equal(layer.entries(), before)
    np.testing.assert_array_equal(layer.run([5, 6]), resident.run([5, 6]))


@pytest.mark.parametrize(("tokens", "kernel"), [([5], "moe_up"), ([5], "moe_down"), (range(17), "moe_fetch")])
def test_an_interrupt_after_a_lookup_leaves_no_admitted_expert_unfetched(hardware, tokens, kernel):
    resident, layer = Layer(hardware.open()), Layer(device := hardware.open(), CACHED)

    def interrupted(launched, *arguments, **keywords):
        if launched.name == kernel:
            del device.launch
            raise KeyboardInterrupt
        type(device).launch(device, launched, *arguments, **keywords)

    device.launch = interrupted
    with pytest.raises(KeyboardInterrupt):
        layer.run(tokens)
    np.testing.assert_array_equal(layer.run(tokens), resident.run(tokens))


@pytest.mark.parametrize("width", [17, WIDE])
def test_no_kernel_starts_early_beside_a_fork_or_after_a_join(width):
    events = []

    class Watcher(DryDevice):
        def fork(self, record):
            events.append("fork")
            record()
            return lambda: events.append("join")

        def launch(self, kernel, grid, arguments, pdl=True):
            events.append((kernel.name, pdl))

    layer = Layer(Watcher(H100), CACHED)
    events.clear()
    layer.run(range(width))
    following = [(event, events[at + 1]) for at, event in enumerate(events) if isinstance(event, str)]
    assert following == [("fork", ("moe_fetch", False))] * 2 + [("join", ("gemm_grouped", False))] * 2
    assert (("moe_lookup", True) in events) == (width < WIDE)
