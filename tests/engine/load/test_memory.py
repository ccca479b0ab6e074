"""Choosing a backend and fitting a model into its memory."""

import re
from types import SimpleNamespace

import pytest

from ninfer_cli.base.errors import NinferError, NoGpuError
from ninfer_cli.base.memory import MIB
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.ops.backend import MemoryPlan
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.ops.cuda.support.devices import H100

WEIGHTS, HEADROOM, FULL_SCRATCH = 1000, 512, 1024
"""In MiB, as are a page (1), a slot's state (10) and a token's scratch (1/8)."""
BASE = WEIGHTS + 10 + HEADROOM
NATIVE = 65_536


def start(free, native=NATIVE, page=MIB, **options):
    class Sized(ReferenceBackend):
        def plan(self, model):
            super().plan(model)
            state, scratch = self._config.slots * 10 * MIB, self._config.pass_tokens * MIB // 8
            return MemoryPlan(WEIGHTS * MIB, state, scratch, page, free * MIB)

    artifact = seeded_artifact("llama", max_position_embeddings=native)
    return Runtime(artifact, RuntimeOptions.of(**options), VOCABULARY, make_backend=Sized)


@pytest.mark.parametrize(
    ("free", "settings", "context", "pages", "chunk"),
    [
        (9000, {}, NATIVE, 1024, 8192),
        (9000, {"slots": 3}, NATIVE, 3072, 8192),
        (9000, {"native": 1000}, 1000, 16, 1024),
        (9000, {"max_context": 100}, 100, 2, 128),
        (9000, {"kv_capacity": 5000}, 5000, 79, 5056),
        (9000, {"kv_capacity": 6400, "max_context": 640, "slots": 2}, 640, 100, 6400),
        (9000, {"prefill_chunk": 2, "slots": 5, "max_context": 64}, 64, 5, 5),
        (BASE + FULL_SCRATCH + 600, {}, 600 * 64, 600, 8192),
        (BASE + FULL_SCRATCH + 600, {"kv_headroom_mib": 412}, 700 * 64, 700, 8192),
        (BASE + FULL_SCRATCH + 100, {}, 612 * 64, 612, 4096),
        (BASE + FULL_SCRATCH + 100, {"prefill_chunk": 8192}, 6400, 100, 8192),
        (BASE + FULL_SCRATCH + 600, {"max_context": NATIVE}, NATIVE, 1024, 4096),
        (BASE + 32 + 3, {}, 192, 3, 256),
        (BASE + FULL_SCRATCH, {"page": 0}, NATIVE, 1024, 8192),
    ],
)
def test_sizes_follow_the_free_memory(free, settings, context, pages, chunk):
    runtime = start(free, **settings)
    assert (runtime.max_context, runtime.kv_pages, runtime.prefill_chunk) == (context, pages, chunk)


def test_too_little_memory_names_a_context_that_then_fits():
    free = BASE + 32 + 20
    with pytest.raises(NinferError) as refusal:
        start(free, max_context=6400)
    message = str(refusal.value)
    assert f"{(BASE + 32 + 100) * MIB:,} bytes" in message
    assert f"{free * MIB:,} bytes" in message
    assert "\n" not in message
    advised = int(re.search(r"--max-context (\d+)", message)[1])
    assert advised == 20 * 64
    assert start(free, max_context=advised).max_context == advised


@pytest.mark.parametrize(("free", "way_out"), [(WEIGHTS, "smaller model"), (BASE, "--kv-headroom-mib")])
def test_no_context_fits(free, way_out):
    with pytest.raises(NinferError, match=f"no context would fit.*{way_out}"):
        start(free)


def test_a_context_past_the_native_window_is_a_warning(caplog):
    assert start(9000, native=1000, max_context=1000).max_context == 1000
    assert not caplog.records
    assert start(9000, native=1000, max_context=1001).max_context == 1001
    assert "past the 1,000" in caplog.text


def test_tied_weights_are_held_once():
    runtime = Runtime(seeded_artifact("llama"), RuntimeOptions.of(backend="cpu"), VOCABULARY)
    layer = 192 * (384 + 2 * 128 + 384 + 3 * 256)
    assert runtime.plan.weights == 4 * (VOCABULARY * 192 + 2 * layer)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tpu"},
        {"device": -1},
        {"max_context": 0},
        {"max_context": "many"},
        {"prefill_chunk": 10**9},
        {"slots": 0},
        {"kv_headroom_mib": -1},
        {"kv_capacity": 64, "max_context": 128},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(NinferError):
        RuntimeOptions.of(**options)


def test_a_tokenizer_larger_than_the_model_is_refused():
    with pytest.raises(NinferError, match="tokenizer has 129 tokens"):
        Runtime(seeded_artifact("llama"), RuntimeOptions.of(backend="cpu"), VOCABULARY + 1)


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(index):
        raise NoGpuError("there is no NVIDIA driver")

    monkeypatch.setattr("ninfer_cli.gpu.cuda_device.CudaDevice", refuse)


@pytest.mark.usefixtures("no_gpu")
class TestWithoutGpu:
    def test_auto_says_why_and_takes_the_cpu(self, caplog):
        runtime = Runtime(seeded_artifact("llama"), RuntimeOptions(), VOCABULARY)
        assert isinstance(runtime.backend, ReferenceBackend)
        assert caplog.messages == ["running on the CPU: there is no NVIDIA driver"]

    def test_cuda_refuses(self):
        with pytest.raises(NoGpuError, match="no NVIDIA driver"):
            Runtime(seeded_artifact("llama"), RuntimeOptions.of(backend="cuda"), VOCABULARY)

    def test_auto_refuses_in_one_line_what_the_cpu_cannot_hold(self, monkeypatch, caplog):
        monkeypatch.setattr("ninfer_cli.ops.reference.backend.free_host_bytes", lambda: MIB)
        with pytest.raises(NinferError, match=r"not enough memory.*no NVIDIA driver"):
            Runtime(seeded_artifact("llama"), RuntimeOptions(), VOCABULARY)
        assert not caplog.records


@pytest.mark.parametrize("failure", [KeyboardInterrupt, NinferError])
@pytest.mark.parametrize("method", ["__init__", "plan", "start"])
def test_a_failed_start_closes_the_device_once(monkeypatch, method, failure):
    closed = []

    class Failing(ReferenceBackend):
        def __init__(self, stages, limits, graphs):
            super().__init__(limits)
            self.close = stages[0].device.close

    def fail(*arguments, **keywords):
        raise failure

    setattr(Failing, method, fail)
    device = SimpleNamespace(card=H100, close=lambda: closed.append(True))
    monkeypatch.setattr("ninfer_cli.engine.autotune.startup.startup_configs", lambda *arguments: None)
    monkeypatch.setattr("ninfer_cli.gpu.cuda_device.CudaDevice", lambda index: device)
    monkeypatch.setattr("ninfer_cli.ops.cuda.backend.CudaBackend", Failing)
    with pytest.raises(failure):
        Runtime(seeded_artifact("llama"), RuntimeOptions.of(backend="cuda", device_profile="off"), VOCABULARY)
    assert closed == [True]
