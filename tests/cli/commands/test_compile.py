"""`ninfer compile`. The compiler itself is tested elsewhere, so here it only lists what it is asked for."""

from functools import partial
from itertools import product

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu.compile import cache as kernel_cache
from ninfer_cli.gpu.compile.cache import KernelCache
from ninfer_cli.gpu.compile.worker import Worker
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import architecture
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.models import write_gguf
from tests.golden.models import CONFIGS
from tests.gpu.machine import Machine, remove_driver
from tests.ops.cuda.support.devices import DryDevice
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.usefixtures("own_settings")

RTX_3090 = Card("RTX 3090", 86, 82, 99 << 10)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    asked = []

    def compile_kernel(worker, kernel, capability, include_path, tier):
        asked.append((kernel, capability, tier))
        return b"cubin"

    monkeypatch.setattr(Worker, "compile", compile_kernel)
    remove_driver(monkeypatch)
    return asked


def start(model, card, table=None, **options):
    """The backend of a start on this card, which takes its kernels from the cache."""
    device = DryDevice(card)
    with Artifact.open(model) as artifact:
        tokenizer_size = Tokenizer(artifact.resource).tokenizer_size
        make_backend = partial(CudaBackend.on, device, table=table)
        runtime = Runtime(artifact, RuntimeOptions.of(**options), tokenizer_size, make_backend=make_backend)
    KernelCache(card.capability, tier=card.tier).fetch(device.loaded, silent)
    return runtime.backend


@pytest.mark.parametrize(
    ("flags", "card", "options"),
    [
        (["--arch", "86"], RTX_3090, {}),
        (["--arch", "sm_90", "--multiprocessors", "3"], Card("Small", 90, 3, 227 << 10, True), {}),
        (["--arch", "8.6", "--prefill-chunk", "8"], RTX_3090, {"prefill_chunk": 8}),
    ],
)
def test_without_a_profile_it_compiles_just_what_a_start_loads(ninfer, model, compiled, flags, card, options):
    out = ninfer.succeeds("compile", model, *flags, "--device-profile", "off", "--spec", "none")
    expected = list(compiled)
    loaded = [kernel for slots in (1, 64) for kernel in start(model, card, slots=slots, **options).ops.device.loaded]
    assert compiled == expected, "the start compiled more"
    assert set(compiled) == {(kernel, card.capability, card.tier) for kernel in loaded}
    target = architecture(card.capability)
    assert f"{len(compiled)} kernels for {target} (tier {card.tier}, {card.sm_count} SMs)" in out


def test_by_default_any_profile_finds_its_kernels(ninfer, model, compiled):
    code, _, err = ninfer.run("compile", model, "--arch", "86", "--prefill-chunk", "64")
    assert (code, "RTX 3090's 82 SMs" in err) == (0, True)
    count, default = len(compiled), start(model, RTX_3090, prefill_chunk=64)
    last = {}
    for operation, bucket in sorted(default.ops.dispatcher.picked, key=lambda pick: pick[1]):
        last.setdefault(operation.key, []).append((bucket, list(operation.candidates(RTX_3090, bucket))[-1]))
    assert start(model, RTX_3090, last, prefill_chunk=64).ops.device.loaded != default.ops.device.loaded
    assert len(compiled) == count


@pytest.mark.slow
def test_a_card_that_chooses_int8_finds_its_kernels(ninfer, compiled, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", "llama")
    ninfer.succeeds("compile", model, "--arch", "86", "--spec", "none")
    count = len(compiled)
    kernels = start(model, RTX_3090, prefill_a8=True).ops.device.loaded
    assert ("scaled_smooth" in {kernel.name for kernel in kernels}, len(compiled)) == (True, count)


def test_a_server_needs_no_other_kernels(ninfer, model, compiled):
    ninfer.succeeds("compile", model, "--arch", "86", "--device-profile", "off")
    count = len(compiled)
    for slots in (3, 64):
        start(model, RTX_3090, slots=slots, prefix_cache=True)
    assert len(compiled) == count


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "choices"), [("dflash2", ["dflash2"]), ("auto", ["auto", "mtp", "ngram", None])])
def test_a_speculating_run_or_server_needs_no_other_kernels(ninfer, compiled, tmp_path, spec, choices):
    model = tmp_path / "drafting.ninfer"
    write_artifact(random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}, drafters=("mtp", "dflash2")), model)
    ninfer.succeeds("compile", model, "--arch", "86", "--spec", spec, "--device-profile", "off")
    count = len(compiled)
    for slots, choice in product((1, 3, 64), choices):
        start(model, RTX_3090, slots=slots, speculation=choice and Speculation(choice))
        assert compiled[count:] == []


def test_a_start_with_vision_needs_no_other_kernels(ninfer, compiled, tmp_path):
    model = tmp_path / "seeing.ninfer"
    write_artifact(random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}, vision=True), model)
    ninfer.succeeds("compile", model, "--arch", "86", "--vision")
    count = len(compiled)
    for vision in (VisionOptions(), VisionOptions(overlay=True, max_merged=64)):
        start(model, RTX_3090, vision=vision)
    assert compiled[count:] == []


def test_a_forced_tier_is_compiled_for_the_card(ninfer, model, compiled, monkeypatch):
    monkeypatch.setenv("NINFER_TIER", "70")
    ninfer.succeeds("compile", model, "--arch", "90", "--device-profile", "off")
    assert {(capability, tier) for _, capability, tier in compiled} == {(90, 70)}
    assert max(kernel.shared_bytes for kernel, _, _ in compiled) <= 96 << 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--arch"),
        (["--arch", "ampere"], "such as 75, 86 or 120"),
        (["--arch", "9"], "such as 75, 86 or 120"),
        (["--arch", "61"], "sm_70 or newer"),
        (["--arch", "70"], "pip install '.[cuda12]'"),
        (["--arch", "120a"], "needs CUDA 13.1"),
        (["--arch", "990"], "cannot compile for sm_990"),
        (["--arch", "86", "--multiprocessors", "0"], "--multiprocessors"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_is_sought(ninfer, monkeypatch, flags, message):
    Machine(compiler="13.0.88").install(monkeypatch)
    assert message in ninfer.fails("compile", "absent.ninfer", *flags)


def test_a_cache_that_cannot_be_written_is_an_error(ninfer, model, compiled):
    kernel_cache.default_folder().write_text("a file is in the way")
    assert "NINFER_KERNEL_CACHE" in ninfer.fails("compile", model, "--arch", "86")
    assert not compiled
