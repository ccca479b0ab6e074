"""When prefill takes INT8 GEMMs by default."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, count, cycle

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.base.files import cache_folder
from ninfer_cli.base.memory import MIB
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.autotune import startup
from ninfer_cli.engine.load import int8
from ninfer_cli.engine.load.backends import DRIVER_BYTES, BackendFactory
from ninfer_cli.engine.load.memory import Fitter
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.gpu import cuda_device
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.speedup import int8_speedup
from tests.artifact.gguf.models import write_gguf
from tests.engine.cache.disk.runtimes import on_disk
from tests.golden.models import seeded_artifact
from tests.ops.cuda.support.devices import DryDevice, WatchedDevice, card

pytestmark = pytest.mark.usefixtures("own_settings")

RTX_4090 = card(128, 99, 89)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    with Artifact.open(write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", "llama")) as artifact:
        yield artifact


@pytest.fixture
def speedups(monkeypatch):
    """What the next measurements give or raise. Each takes one away."""
    results = []

    def measure(device, clock):
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    monkeypatch.setattr(int8, "int8_speedup", measure)
    return results


def decide(artifact, on=RTX_4090, **options):
    return int8.has_fast_int8(RuntimeOptions.of(**options), artifact, on, lambda: DryDevice(on))


def test_a_card_is_measured_once_and_again_only_on_request(gguf, speedups):
    speedups += [1.5, 1.49, 1.2]
    assert [decide(gguf), decide(gguf)] == [True, True]
    assert not decide(gguf, replace(RTX_4090, name="Another card"))
    assert [decide(gguf), decide(gguf, device_profile="calibrate"), decide(gguf)] == [True, False, False]
    assert not speedups


def test_nothing_is_measured_where_a_flag_the_file_or_the_tier_decides(gguf, speedups):
    speedups.append(4.0)
    assert not decide(seeded_artifact("llama"))
    for options in ({"prefill_a8": False}, {"prefill_a8": True}, {"device_profile": "off"}):
        assert not decide(gguf, **options)
    for capability in (70, 90, 100):
        assert not decide(gguf, card(80, 96, capability))
    assert speedups


def test_an_embedding_model_keeps_16_bits(gguf, speedups, monkeypatch):
    speedups.append(4.0)
    monkeypatch.setattr(Artifact, "pooling", "last")
    assert not decide(gguf)


@pytest.mark.parametrize("text", ["", "[", "[2.0]", '{"schema_version": 1, "speedup": NaN}', '{"speedup": 0.5}'])
def test_a_damaged_record_is_measured_again(gguf, speedups, text):
    speedups += [1.0, 2.0]
    assert not decide(gguf)
    [record] = (cache_folder() / "int8").iterdir()
    record.write_text(text)
    assert [decide(gguf), decide(gguf)] == [True, True]


def test_a_failed_measurement_keeps_16_bits_and_is_not_stored(gguf, speedups, caplog):
    speedups += [GpuError("cublasLtMatmul gave status 15"), 2.0]
    assert [decide(gguf), decide(gguf)] == [False, True]
    assert "status 15" in caplog.text


def test_each_route_is_judged_by_its_best_time():
    device = DryDevice(RTX_4090)
    first_round, later_round = (1, 500, 1, 900), (1, 6, 1, 2)
    readings = accumulate(chain(first_round, cycle(later_round)))
    assert int8_speedup(device, lambda: next(readings)) == 3
    assert {"weights_dequantise", "scaled_weights"} <= {kernel.name for kernel in device.launched}
    assert device.allocated < 256 << 20


def test_a_busy_card_gives_no_figure():
    readings = accumulate(1.2**index for index in count())
    with pytest.raises(NinferError, match="another program"):
        int8_speedup(DryDevice(RTX_4090), lambda: next(readings))


@pytest.mark.slow
def test_the_choice_reaches_the_kernels_and_keeps_the_disk_cache(gguf, speedups, folder, monkeypatch):
    monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: DryDevice(RTX_4090))
    monkeypatch.setattr(startup, "startup_configs", lambda *arguments: {})
    speedups += [1.2, 2.0]
    found = []
    for _ in range(2):
        options = RuntimeOptions.of(backend="cuda", max_context=512, device_profile="calibrate", **on_disk(folder))
        with closing(Runtime(gguf, options, 1)) as runtime:
            kernels = {kernel.name for kernel in runtime.backend.ops.device.launched}
            found.append(("scaled_smooth" in kernels, runtime._disk.folder.namespace))
    (slow_smooths, slow_key), (fast_smooths, fast_key) = found
    assert (slow_smooths, fast_smooths) == (False, True)
    assert slow_key == fast_key


@pytest.mark.slow
def test_the_last_resort_loads_no_cublas_on_turing(gguf):
    def gemms(free, **options):
        device = WatchedDevice(DryDevice(turing := card(40, 64, 75)), turing, lazy=False)
        device.free_bytes = lambda: free
        factory = BackendFactory(partial(CudaBackend.on, device), 512, "GPU memory", min_headroom=DRIVER_BYTES)
        layout = Fitter(gguf, factory, RuntimeOptions.of(max_context=512, **options), 512, 1).fit()
        layout.start(silent)
        layout.backend.submit([Span([0] * 128, 0, 0, np.arange(2, dtype=np.int32))])
        return layout.prefill_chunk, device.gemms > 0

    assert gemms(256 * MIB) == (128, False)
    assert gemms(1024 * MIB) == (512, True)
    assert gemms(1024 * MIB, prefill_chunk=128) == (128, True)
