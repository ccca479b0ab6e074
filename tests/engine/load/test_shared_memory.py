"""Starting under WSL2, beside a desktop and on an integrated GPU. The driver and CuPy are mocks that run nothing."""

from contextlib import closing

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.load import backends as processors
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.memory import held_bytes
from ninfer_cli.engine.options import DiskOptions, RuntimeOptions, VisionOptions
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.ops.cuda.weights.loader import _Block
from tests.engine.load.host import WSL, Host
from tests.golden.models import VOCABULARY, seeded_artifact

SERVER = {"backend": "cuda", "device_profile": "off", "prefix_cache": True}


def fit(**options):
    artifact, options = seeded_artifact("llama", max_position_embeddings=1 << 24), RuntimeOptions.of(**SERVER | options)
    return fit_model(artifact, processors.open_factory(options, artifact, silent), options, 1 << 24, VOCABULARY)


def left_mib(layout, free):
    return (free - held_bytes(layout.plan, layout.pages)) // MIB


def test_under_wsl_the_host_and_disk_tiers_never_ask_to_be_pinned(monkeypatch, folder, caplog):
    host = Host(WSL, pinnable=500_000_000, available=4 * GIB).install(monkeypatch)
    options = RuntimeOptions.of(**SERVER, max_context=256, disk=DiskOptions(folder))
    with closing(Runtime(seeded_artifact("qwen35"), options, VOCABULARY)) as runtime:
        assert runtime.occupancy().host_pages == GIB // runtime.plan.page
    assert (host.refusals, caplog.messages) == (0, [])
    assert 0 < host.pinned < 32 * MIB


@pytest.mark.slow
def test_under_wsl_the_27b_with_every_tier_and_an_overlay_pins_little_and_is_never_refused(monkeypatch, folder, caplog):
    host = Host(WSL, pinnable=500_000_000, available=8 * GIB).install(monkeypatch)
    monkeypatch.setattr(_Block, "read", lambda block, out: [0] * 6)
    options = RuntimeOptions.of(**SERVER, slots=None, vision=VisionOptions(overlay=True), disk=DiskOptions(folder))
    with closing(Runtime(synthetic_artifact("qwen38-27b", vision=True), options, 248_077)) as runtime:
        assert runtime.occupancy().host_pages * runtime.plan.page == 2 * GIB
        assert runtime.tower.memory.weights == 0
    assert (host.refusals, caplog.messages) == (0, [])
    assert 0 < host.pinned < 64 * MIB


@pytest.mark.parametrize("pinnable", [0, 64 * MIB])
def test_a_refusal_to_pin_costs_one_line_and_not_the_start(monkeypatch, folder, caplog, pinnable):
    host = Host(pinnable=pinnable, available=GIB).install(monkeypatch)
    options = RuntimeOptions.of(**SERVER, max_context=256, disk=DiskOptions(folder))
    with closing(Runtime(seeded_artifact("qwen35"), options, VOCABULARY)) as runtime:
        assert runtime.occupancy().host_pages == 256 * MIB // runtime.plan.page
    assert host.refusals > 1
    [line] = caplog.messages
    assert "cannot pin" in line


def test_plain_linux_pins_the_host_cache(monkeypatch):
    host = Host().install(monkeypatch)
    with closing(Runtime(seeded_artifact("qwen35"), RuntimeOptions.of(**SERVER, max_context=256), VOCABULARY)):
        assert host.pinned >= 8 * GIB


def test_a_host_cache_that_the_host_cannot_hold_gives_way_to_the_default(monkeypatch, caplog):
    Host(available=4 * GIB).install(monkeypatch)
    layout = fit(host_cache_mib=8192)
    assert layout.host_pages * layout.plan.page == GIB
    assert caplog.messages == ["--host-cache-mib 8192 is more than the 4096 MiB that are free; using 1024"]


@pytest.mark.parametrize(
    ("host", "options", "headroom"),
    [
        ({}, {}, 512),
        ({"kernel": WSL}, {}, 1536),
        ({"attributes": {"KERNEL_EXEC_TIMEOUT"}}, {}, 1536),
        ({"kernel": WSL}, {"kv_headroom_mib": 300}, 300),
    ],
    ids=["headless", "WSL2", "display", "named"],
)
def test_a_desktop_is_left_more_headroom(monkeypatch, host, options, headroom):
    Host(**host, driver_free=8 * GIB).install(monkeypatch)
    assert left_mib(fit(**options), 8 * GIB) == headroom


def test_a_desktop_s_headroom_gives_way_to_a_context_that_fits_without_it(monkeypatch):
    host = Host(driver_free=2 * GIB).install(monkeypatch)
    context = fit(prefill_chunk=256).context
    host.kernel = WSL
    assert fit(prefill_chunk=256).context < context
    assert fit(prefill_chunk=256, max_context=context).context == context


@pytest.mark.parametrize(("attributes", "free"), [(set(), 2 * GIB), ({"INTEGRATED"}, 115 * GIB)])
def test_only_an_integrated_gpu_counts_the_page_cache_as_free(monkeypatch, attributes, free):
    Host(driver_free=2 * GIB, available=115 * GIB, attributes=attributes).install(monkeypatch)
    assert CudaDevice(0).free_bytes() == free


@pytest.mark.parametrize("host_cache_mib", [None, 4096])
def test_an_integrated_gpu_does_not_spend_the_same_memory_twice(monkeypatch, host_cache_mib):
    Host(driver_free=GIB, available=32 * GIB, attributes={"INTEGRATED"}).install(monkeypatch)
    layout = fit(host_cache_mib=host_cache_mib)
    assert layout.host_pages * layout.plan.page == (host_cache_mib or 0) * MIB
    assert left_mib(layout, 32 * GIB) == 2048 + (host_cache_mib or 0)
