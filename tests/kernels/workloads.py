"""Short runs that reach every kernel, for a checking tool to watch: `python -m tests.kernels.workloads NAME`."""

import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from unittest.mock import patch

import numpy as np

from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.synthetic import SYNTHETIC, config_27b, config_35b
from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.scoring import Passage, score_passages
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.ops.batch import LAST_SAMPLED, Sampling, Span
from ninfer_cli.ops.cuda.attention import expanded
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.runtime.graphs import EAGER_RUNS
from ninfer_cli.ops.offload import Offload
from ninfer_cli.ops.readout import Readout
from tests.emulator.gemm import multiply
from tests.emulator.transfers import get
from tests.golden import far_families
from tests.golden.models import CONFIGS, MOE_CONFIG
from tests.golden.scenes import noise
from tests.ops.cuda.support.devices import WatchedDevice
from tests.support.backends import GPU, Driver, finish
from tests.support.offloading import offloading
from tests.support.random_models import random_artifact

CONTEXT = 704
PASSES = (258, 90, 67, 58, 50, 42, 35, 27, 20, 11, 3)
"""These reach dequantise + cuBLAS, and the configs for large and for small M."""
SCORED_TOKENS = 12
SAMPLINGS = (
    Sampling(0.8, top_k=20, top_p=0.9, presence_penalty=0.5, frequency_penalty=0.25, seed=1),
    Sampling(1, top_p=0.8, min_p=0.01, seed=2, repetition_penalty=1.25, repeat_last_n=16),
)
FINISHED = "the workload has finished"


class HostGemms(WatchedDevice):
    """Keeps cuBLAS off the GPU. initcheck does not see its kernels' bulk stores, and racecheck cannot run them."""

    def gemm(self, gemm):
        self.gemms += 1
        copies = {}

        def fetch(start, size):
            copies[start] = get(self._device, start, size, np.uint8)
            return copies[start]

        multiply(gemm, fetch)
        self.upload(gemm.y, copies[gemm.y])
        self.mark()()


@dataclass(frozen=True)
class Workload:
    config: dict
    kv_dtypes: tuple[str, ...] = ("bf16", "int8")
    sm_count: int | None = None
    """With few of them, even a tiny model wraps each block's pipeline."""
    watcher: type = WatchedDevice
    drafters: tuple[str, ...] = ("mtp", "dflash2")
    others: tuple = ()
    """Further models: a config, a recipe and options."""

    def run(self, open_device):
        """The devices that it used."""
        artifact, public = random_artifact(self.config, drafters=self.drafters), self.config["vocab_size"] - 3
        ids = np.random.default_rng(0).integers(public, size=sum(PASSES)).tolist()
        kind = replace(GPU, make=lambda limits: CudaBackend.on(self._posed(open_device()), limits))
        without_wgmma = replace(GPU, make=lambda limits: CudaBackend.on(self._posed(open_device(), 86), limits))
        options = {"max_context": CONTEXT, "prefill_chunk": PASSES[0], "slots": len(SAMPLINGS)}
        with ExitStack() as stack:
            stack.enter_context(patch.object(expanded, "MIN_SPAN_TOKENS", PASSES[1]))
            runtimes = []
            for kv_dtype in self.kv_dtypes:
                runtimes.append(stack.enter_context(kind.runtime(artifact, public, kv_dtype=kv_dtype, **options)))
                generate(runtimes[-1], ids)
                read_out(runtimes[-1], ids)
                print(f"generated with {kv_dtype} KV", flush=True)
            for baseline in [None, *runtimes[1:]] if runtimes else []:
                [scores] = score_passages(runtimes[0], [Passage(ids[:SCORED_TOKENS])], baseline)
                assert np.isfinite(scores.log_probabilities).all()
            for drafter in self.drafters:
                serving = {"prefix_cache": True, "host_cache_mib": 64, "speculation": Speculation(drafter, 3)} | options
                runtimes.append(stack.enter_context(kind.runtime(artifact, public, kv_capacity=CONTEXT, **serving)))
                speculate(runtimes[-1], ids)
                read_out(runtimes[-1], ids)
                print(f"speculated with {drafter}", flush=True)
            for config, recipe, own in self.others:
                sized = config | {"vocab_size": self.config["vocab_size"]}
                other = random_artifact(sized, recipe, transforms=True, vision="vision" in own)
                posed = without_wgmma if own.get("mlp_a8_decode") else kind
                keywords = {name: value for name, value in own.items() if name != "offload"}
                with offloading(own["offload"]) if "offload" in own else nullcontext():
                    runtimes.append(stack.enter_context(posed.runtime(other, public, **keywords, **options)))
                generate(runtimes[-1], ids)
                if "vision" in own:
                    runtimes[-1].tower.encode(noise(5, 7, patch_size=16))
                print(f"generated with {own}", flush=True)
        return [runtime.backend.ops.device for runtime in runtimes]

    def _posed(self, device, capability=None):
        card = replace(device.card, sm_count=self.sm_count or device.card.sm_count)
        card = replace(card, capability=capability, tier=capability) if capability else card
        return self.watcher(device, card, lazy=True)


def generate(runtime, ids):
    """A long sequence decodes alone until its graph is replayed, and then beside a short one."""
    backend, driver = runtime.backend, Driver(runtime)
    for slot, sampling in enumerate(SAMPLINGS):
        backend.open_slot(slot, sampling)

    def sampling_span(slot, start, end):
        tokens = ids if slot == 0 else ids[:2]
        span = driver.span([*tokens, *[LAST_SAMPLED] * end], start, end, slot)
        return Span(span.tokens, span.start, slot, span.pages, sample=True)

    ends = list(accumulate([*PASSES, *[1] * (EAGER_RUNS + 2)], initial=0))
    batches = [[sampling_span(0, start, end)] for start, end in pairwise(ends)]
    batches.append([sampling_span(0, ends[-1], ends[-1] + 1), sampling_span(1, 0, 2)])
    batches.append([sampling_span(0, ends[-1] + 1, ends[-1] + 2), sampling_span(1, 2, 3)])
    for batch in batches:
        assert min(backend.submit(batch)()) >= 0, "a logit is not finite"


def speculate(runtime, ids):
    """Two sequences in rounds, the second from a snapshot of the first that has been to the host."""
    workspace = runtime.backend.ops.workspace
    workspace.clear_states()  # Copies take whole pages and rings, written or not, which initcheck would report.
    for buffer in workspace.page_buffers:
        workspace.device.clear(buffer.pointer, buffer.size * runtime.kv_pages)
    first = runtime.add(ids[:72], replace(SAMPLINGS[0], top_logprobs=2, biases=((1, 1.0),)), 6, breakpoints=[70])
    second = runtime.add(ids[:70] + ids[:2], SAMPLINGS[1], 3)
    assert min(map(min, finish(runtime, first, second))) >= 0
    assert (second.reused, first.acceptance.rounds > 0) == (70, True)
    runtime.release(first)
    runtime.release(second)


def read_out(runtime, ids):
    """Two prompts in one pass, of which one is scored and both are pooled."""
    readouts = Readout(range(SCORED_TOKENS - 1), 2, range(3)), Readout(pooled=range(SCORED_TOKENS - 1, SCORED_TOKENS))
    sequences = [runtime.add(ids[:SCORED_TOKENS], SAMPLINGS[1], 1, readout=readout) for readout in readouts]
    assert min(map(min, finish(runtime, *sequences))) >= 0
    for sequence in sequences:
        runtime.release(sequence)


_TINY = {**CONFIGS["qwen35"], "vocab_size": 512, "intermediate_size": 8192}
"""Its MLP is just wide enough for wgmma."""
_SPLIT_K = {**CONFIGS["llama"], "hidden_size": 576, "intermediate_size": 8192, "num_hidden_layers": 1}
"""Its down matrix has too many rows for the configs of small matrices, and enough columns for split-K."""

_W8A8 = {"prefill_a8": True, "gdn_state_fp16": True}
_INTEGERS = {"mlp_a8_decode": True, "prefill_a8": True}
"""Its card poses as one without wgmma or FP8."""
_SEEING = {**_W8A8, "vision": VisionOptions(False, 64)}
_ON_THE_HOST = {"offload": Offload(embedding=True, cached_share=0.34, streamed_share=0.5, stream_experts_from=80)}
_OVERLAID = {"kv_dtype": "rk4v4", "vision": VisionOptions(True, 64)}
_REAL, _ONE_LAYER = {**config_27b(layers=4), "vocab_size": 8192}, config_27b(layers=1)
_REAL_FORMATS = (
    (_ONE_LAYER, SYNTHETIC["bonsai2-27b"].recipe, _W8A8),
    (_ONE_LAYER, SYNTHETIC["qwen38-27b-gguf"].recipe, {}),
)
_REAL_FAMILIES = tuple(
    (SYNTHETIC[name].config(2) | {"num_experts": 8}, SYNTHETIC[name].recipe, {})
    for name in ("gpt-oss-20b-gguf", "gemma4-26b-a4b-gguf", "glm47-flash-gguf")
)
_TINY_FAMILIES = tuple(
    (artifact_config(far_families.CHECKPOINTS[name] | changes), "bf16", {})
    for name, changes in {
        "gpt_oss": {},
        "gemma4_moe": {"global_head_dim": 512},
        "deepseek_v3": {"qk_nope_head_dim": 32},
    }.items()
)
_SMALL = {"sm_count": 8, "watcher": HostGemms}

WORKLOADS = {
    "real-27b": Workload(_REAL, drafters=()),
    "real-drafters": Workload(_REAL, ()),
    "real-formats": Workload(_REAL, (), drafters=(), others=_REAL_FORMATS),
    "real-integers": Workload(_REAL, (), drafters=(), others=((_ONE_LAYER, "groupwise-int", _W8A8 | _INTEGERS),)),
    "real-experts": Workload(  # It has so few SMs that its widest pass dequantises the KV cache.
        _REAL, (), sm_count=64, drafters=(), others=((config_35b(layers=4), "groupwise-int", _OVERLAID),)
    ),
    "real-offload": Workload(
        {**_TINY, "vocab_size": 8192}, (), drafters=(), others=((config_35b(layers=2), "groupwise-int", _ON_THE_HOST),)
    ),
    "real-families": Workload(_REAL, (), drafters=(), others=_REAL_FAMILIES),
    "tiny-families": Workload(_TINY, (), drafters=(), others=_TINY_FAMILIES, **_SMALL),
    "tiny": Workload(_TINY, drafters=(), **_SMALL),
    "tiny-integers": Workload(_TINY, (), drafters=(), others=((_TINY, "groupwise-int", _INTEGERS),), **_SMALL),
    "tiny-split-k": Workload(_TINY, (), drafters=(), others=((_SPLIT_K, "q4", {}),), **_SMALL),
    "tiny-drafters": Workload({**_TINY, "intermediate_size": 128}, (), **_SMALL),
    "tiny-experts": Workload(
        _TINY, (), drafters=(), others=((MOE_CONFIG, "groupwise-int", {"kv_dtype": "rk4v4", **_SEEING}),), **_SMALL
    ),
    "tiny-unquantised": Workload(_TINY, ("bf16",), others=((MOE_CONFIG, "groupwise-int", _SEEING),), **_SMALL),
    "tiny-offload": Workload(_TINY, (), drafters=(), others=((MOE_CONFIG, "groupwise-int", _ON_THE_HOST),), **_SMALL),
}

if __name__ == "__main__":
    WORKLOADS[sys.argv[1]].run(lambda: CudaDevice(0))
    print(FINISHED)
