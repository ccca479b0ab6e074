"""What goes to host memory, for whole models on the cards that people own. The driver and CuPy are mocks."""

import re
from contextlib import closing
from functools import cache

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.load.backends import open_factory
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.memory import held_bytes
from ninfer_cli.engine.load.notices import streaming_advice
from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.cuda.offload.offloader import CudaOffloader
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.load.host import WSL, Host

MOE, DENSE = "qwen36-35b-a3b", "qwen38-27b"
TOKENIZER_SIZE, AGENT_CONTEXT = 248_077, 32_768
SERVER = {"slots": None, "prefix_cache": True}
SMALL = {"layers": 4}
"""The 35B-A3B's first four layers have 1.7 GiB of experts, 0.5 GiB of embedding and 0.5 GiB of other weights."""
artifact_of = cache(synthetic_artifact)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    return lambda free_gib, **host: Host(driver_free=int(free_gib * GIB), **host).install(monkeypatch)


def fit(artifact, **options):
    options = RuntimeOptions.of(backend="cuda", device_profile="off", **options)
    return fit_model(artifact, open_factory(options, artifact, silent), options, 262_144, TOKENIZER_SIZE)


def start(artifact, **options):
    return closing(
        Runtime(artifact, RuntimeOptions.of(backend="cuda", device_profile="off", **options), TOKENIZER_SIZE)
    )


def left_mib(layout):
    return (layout.plan.free - held_bytes(layout.plan, layout.pages)) // MIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free_gib", "options", "percent", "slots"),
    [(7.2, {}, 18, 1), (11.2, {}, 42, 1), (15.2, {}, 66, 1), (7.2, SERVER, 18, 4), (20, {}, 94, 1)],
)
def test_the_35b_gets_an_agents_context_and_caches_experts_in_the_rest(machine, free_gib, options, percent, slots):
    machine(free_gib)
    layout = fit(artifact_of(MOE), **options)
    offloaded = layout.offloaded
    assert (round(100 * offloaded.cached_experts / offloaded.experts), layout.config.slots) == (percent, slots)
    assert AGENT_CONTEXT <= layout.context < 37_000
    assert (offloaded.streamed, left_mib(layout) // 2) == (0, 256)
    assert layout.plan.host == offloaded.total, "the host holds one copy"
    assert layout.config.pass_tokens == (4096 if options else 8192), "as on a large card"
    assert layout.host_pages * layout.plan.page <= (32 * GIB - offloaded.total) // 4


@pytest.mark.slow
def test_the_tuned_profile_of_the_35b_fits_8_gb(machine):
    machine(7.2)
    options = {"speculation": Speculation("mtp"), "kv_dtype": "rk4v4", "gdn_state_fp16": True, "mtp_experts_q4": True}
    artifact = artifact_of(MOE, drafters=("mtp",), vision=True)
    layout = fit(artifact, **SERVER, **options, vision=VisionOptions(overlay=True))
    assert (layout.context >= AGENT_CONTEXT, layout.offloaded.streamed, left_mib(layout)) == (True, 0, 512)


@pytest.mark.parametrize(
    ("free_gib", "embedding", "streamed_gib", "context"),
    [(22.5, False, 0, 79_000), (18, True, 0, 37_000), (17, True, 0, 25_000), (11.2, True, 6.5, 33_000)],
    ids=["fits", "embedding", "a shorter context before streaming", "streaming"],
)
def test_a_dense_model_gives_up_its_embedding_and_streams_only_if_it_could_not_start(
    machine, free_gib, embedding, streamed_gib, context
):
    machine(free_gib)
    layout = fit(artifact_of(DENSE))
    assert (bool(layout.offloaded.embedding), round(layout.offloaded.streamed / GIB, 1)) == (embedding, streamed_gib)
    assert context - 1500 < layout.context < context + 1500
    assert left_mib(layout) >= 512


def test_a_context_that_is_asked_for_decides_what_fits(machine):
    machine(17)
    assert not fit(artifact_of(DENSE), max_context=4096).offloaded.total
    layout = fit(artifact_of(DENSE), max_context=65_536)
    assert (layout.context, round(layout.offloaded.streamed / GIB)) == (65_536, 3)


def test_the_line_at_start_says_what_went_where_how_slow_it_is_and_what_would_fit(machine, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr("ninfer_cli.ops.cuda.offload.streaming.time_copy", lambda device, copy: 94_699_520 / 25e9)
    machine(11.2)
    with start(artifact_of(DENSE)):
        machine(2.3)
        with start(artifact_of(MOE, **SMALL)):
            dense, moe = caplog.messages
    assert re.fullmatch(
        r"host memory holds 6.5 GiB of the layers and the embedding \(1.3 GiB\); the context is 3[23],\d+ tokens. "
        r"Every step copies those layers at 25 GB/s, so decode is at most 3.6 tok/s without drafts \(--spec ngram\). "
        r"To keep them on the GPU, use a file of up to 10.\d GB, such as this model as IQ2_M or bonsai2-27b",
        dense,
    )
    assert re.fullmatch(
        r"host memory holds the experts \(1.7 GiB, of which the GPU caches \d+%, 0.\d GiB\) and the embedding "
        r"\(0.5 GiB\); the context is 3\d,\d+ tokens",
        moe,
    )


@pytest.mark.parametrize(
    ("options", "cached_mib"),
    [({"expert_residency": "host"}, 1760), ({"expert_cache_mib": 0}, 0), ({"expert_cache_mib": 440}, 440)],
)
def test_the_flags_put_experts_on_the_host_of_a_card_that_could_hold_them(machine, options, cached_mib):
    machine(23)
    layout = fit(artifact_of(MOE, **SMALL), **options)
    assert (layout.offloaded.experts // MIB, layout.offloaded.cached_experts // MIB) == (1760, cached_mib)
    assert layout.context == 262_144


@pytest.mark.parametrize(
    ("model", "free_gib", "options", "words"),
    [
        (MOE, 2.5, {"expert_residency": "device"}, "not enough GPU memory"),
        (MOE, 2.5, {"expert_cache_mib": 1700}, "not enough GPU memory.*, or lower --expert-cache-mib"),
        (MOE, 1, {}, "not enough GPU memory.*no context would fit"),
        (DENSE, 23, {"expert_residency": "host"}, "has no experts"),
        (MOE, 23, {"expert_residency": "disk"}, "must be one of auto, device, host"),
        (MOE, 23, {"expert_residency": "device", "expert_cache_mib": 5}, "contradicts"),
        (MOE, 23, {"expert_stream_tokens": 64}, "from 65 up"),
    ],
)
def test_what_cannot_be_done_is_refused(machine, model, free_gib, options, words):
    machine(free_gib)
    with pytest.raises(NinferError, match=words):
        fit(artifact_of(model, **SMALL), **options)


def test_an_integrated_gpu_has_nowhere_to_offload_to(machine):
    machine(2, available=2 * GIB, attributes={"INTEGRATED"})
    with pytest.raises(NinferError, match="not enough GPU memory"):
        fit(artifact_of(MOE, **SMALL))


def test_too_little_host_memory_is_refused_before_any_is_taken(machine):
    host = machine(11.2, available=6 * GIB)
    words = r"need [\d,]+ bytes \(7.8 GiB\), and [\d,]+ bytes \(5.0 GiB\) can be spared; free some .* up to 14.\d GB"
    with pytest.raises(NinferError, match=f"^not enough host memory: .*{words}, such as this model as Q3_K_M"):
        start(artifact_of(DENSE))
    assert host.pinned == 0


def test_under_wsl_weights_are_pinned_and_a_refusal_gives_one_line(machine):
    host = machine(11.2, kernel=WSL)
    with start(artifact_of(DENSE)) as runtime:
        assert host.pinned >= runtime.offloaded.total > 8 * GIB
    machine(11.2, kernel=WSL, pinnable=4 * GIB)
    words = r"only [\d,]+ bytes \([34].\d GiB\) could be pinned; give WSL2 more memory in .wslconfig, or use a file"
    with pytest.raises(NinferError, match=f"^not enough host memory: .*{words}"):
        start(artifact_of(DENSE))


@pytest.mark.parametrize("host", [{"pinnable": GIB}, {"available": 2 * GIB}], ids=["refused", "too little"])
def test_a_model_that_can_start_without_the_host_still_does(machine, host, caplog):
    machine(17, **host)
    with start(artifact_of(DENSE)) as runtime:
        assert (runtime.offloaded.total, runtime.max_context // 1000) == (0, 4)
    assert re.match(
        r"the context is only 4,\d+ tokens, as there is not enough host memory.*1.3 GiB", caplog.messages[0]
    )


@pytest.mark.parametrize(("chunk", "thousands"), [(None, 14), (1024, 12)])
def test_a_host_with_room_only_for_the_embedding_gives_a_shorter_context(machine, chunk, thousands):
    machine(16.3, available=3 * GIB)
    layout = fit(artifact_of(DENSE), prefill_chunk=chunk)
    assert (layout.offloaded.total == layout.offloaded.embedding, layout.context // 1000) == (True, thousands)


def test_slots_with_a_short_context_do_not_share_one(machine):
    machine(15.2)
    layout = fit(artifact_of(DENSE), prefix_cache=True, slots=8, max_context=8192)
    assert (layout.context, layout.pages * 64 >= AGENT_CONTEXT) == (8192, True)


@pytest.mark.slow
def test_an_overlay_keeps_enough_weights_on_the_gpu_to_borrow(machine):
    machine(7.2)
    layout = fit(artifact_of(DENSE, vision=True), vision=VisionOptions(overlay=True), max_context=65_536)
    assert (layout.context, layout.tower.memory.weights) == (65_536, 0)


def test_a_host_cache_that_is_asked_for_cannot_take_the_rest_of_the_host(machine, caplog):
    machine(11.2)
    with start(artifact_of(DENSE), prefix_cache=True, host_cache_mib=30_000) as runtime:
        assert runtime.plan.host + runtime.occupancy().host_pages * runtime.plan.page < 16 * GIB
    assert "--host-cache-mib is too much for the host" in caplog.text


def test_memory_that_a_desktop_takes_during_the_search_does_not_shorten_the_context(machine, monkeypatch):
    host, place = machine(11.2), CudaOffloader.place

    def busy_desktop(offloader, offload):
        host.driver_free -= 8 * MIB
        return place(offloader, offload)

    monkeypatch.setattr(CudaOffloader, "place", busy_desktop)
    assert fit(artifact_of(DENSE), max_context=40_000).context == 40_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free_gib", "options", "flag"),
    [(16, {}, r"--max-context (\d+)"), (18.3, {"vision": VisionOptions()}, "--vision-residency overlay")],
)
def test_a_flag_that_is_advised_ends_the_streaming(machine, free_gib, options, flag):
    machine(free_gib)
    artifact = artifact_of(DENSE, vision=True)
    advised = re.search(flag, streaming_advice(artifact, fit(artifact, **options)))
    changed = {"vision": VisionOptions(overlay=True)} if options else {"max_context": int(advised[1])}
    assert advised
    assert not fit(artifact, **changed).offloaded.streamed
