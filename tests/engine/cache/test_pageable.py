"""Where host memory cannot be pinned, everything gives the same bits with pageable memory."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.engine.options import MIN_MERGED, VisionOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.runtime.link import Link
from ninfer_cli.ops.cuda.runtime.workspace import Buffer
from ninfer_cli.ops.cuda.stage import StageDevice
from tests.emulator import EmulatedDevice
from tests.emulator.transfers import get, put
from tests.engine.cache.disk.runtimes import answer, files, on_disk
from tests.golden.models import TOKEN_IDS, seeded_artifact
from tests.golden.scenes import SCENES
from tests.support.backends import BackendKind
from tests.support.waiting import eventually

ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)
REFUSALS = {"nothing": (), "the host cache": ("mapped",), "everything": ("mapped", "pinned")}


def kind(hardware, refused, stages=1):
    def open_device():
        device = CudaDevice(0) if hardware == "gpu" else EmulatedDevice()
        for name in REFUSALS[refused]:
            setattr(device, name, lambda size: None)
        return device

    def make(limits):
        if stages == 1:
            return CudaBackend.on(open_device(), limits)
        return CudaBackend([StageDevice(open_device(), 1, 0) for _ in range(stages)], limits)

    return BackendKind(hardware, make, fp32=False)


def next_turn(runtime):
    sequence = runtime.add(TOKEN_IDS[:73], Sampling(top_logprobs=5), 6)
    eventually(lambda: not runtime.busy, runtime.step)
    sequence.reuses = False
    runtime.release(sequence)
    assert sequence.reused == 70
    assert all(np.isfinite(logprobs[0]) for logprobs in sequence.logprobs)
    return sequence.tokens, list(sequence.logprobs)


@pytest.mark.parametrize(
    ("hardware", "stages", "drafter"),
    [
        ("emulator", 1, None),
        pytest.param("emulator", 2, "mtp", marks=pytest.mark.slow),
        *(pytest.param("gpu", *each, marks=pytest.mark.gpu) for each in ((1, None), (1, "dflash2"), (2, "mtp"))),
    ],
)
def test_the_host_and_disk_tiers_give_the_same_bits(folder, hardware, stages, drafter):
    artifact, results = seeded_artifact("qwen35", drafters=(drafter,) if drafter else ()), []
    for refused in REFUSALS:
        options = on_disk(folder / refused) | {"host_cache_mib": 32, "max_context": 128, "kv_capacity": 128}
        options["speculation"] = drafter and Speculation(drafter)
        with kind(hardware, refused, stages).runtime(artifact, **options) as runtime:
            answer(runtime, TOKEN_IDS[:70], limit=1)
            answer(runtime, TOKEN_IDS[5:72], limit=1, reuse=False)
            assert runtime.occupancy().pages_cached == 0 < runtime.occupancy().host_pages_cached
            from_host = next_turn(runtime)
        with kind(hardware, refused, stages).runtime(artifact, **options) as runtime:
            assert next_turn(runtime) == from_host
        results.append((from_host, sorted(path.read_bytes() for path in files(folder / refused, ".pages"))))
    assert results[1:] == results[:1] * 2


@pytest.mark.parametrize("hardware", [pytest.param("emulator", marks=pytest.mark.slow), ON_GPU])
def test_a_vision_overlay_gives_the_same_bits(hardware):
    artifact, results = seeded_artifact("qwen35", vision=True), []
    image = SCENES["image"].images[0].image
    for refused in ("nothing", "everything"):
        plain = kind(hardware, refused)

        def with_room_to_lend(limits, plain=plain):
            backend = plain.make(limits)
            plan = backend.plan
            backend.plan = lambda *model: (backend.ops.workspace.weights(64 << 20), plan(*model))[1]
            return backend

        with replace(plain, make=with_room_to_lend).runtime(
            artifact, vision=VisionOptions(True, MIN_MERGED)
        ) as runtime:
            assert runtime.tower.memory.weights == 0
            results.append((runtime.tower.encode(image), runtime.logits(TOKEN_IDS[:8])))
    for pageable, pinned in zip(*results, strict=True):
        assert np.isfinite(pinned).all()
        np.testing.assert_array_equal(pageable, pinned)


def test_a_stage_s_residual_is_in_pageable_memory_before_its_upload_is_queued():
    sender, receiver, values = EmulatedDevice(), EmulatedDevice(), np.arange(64, dtype=np.uint8)
    sources, target, link = [Buffer(64, put(sender, values))], receiver.allocate(64), Link(sender, receiver)
    sender.pinned = lambda size: None
    receiver.follow = lambda mark: None  # It holds back the GPU, and not the driver's read of pageable memory.
    link.reserve(sources)
    link.start()
    link.carry(sources, [target])
    np.testing.assert_array_equal(get(receiver, target, 64, np.uint8), values)


@pytest.mark.gpu
def test_a_gpu_works_on_after_it_has_refused_to_pin():
    with closing(CudaDevice(0)) as device:
        assert device.mapped(1 << 50) is None
        values = np.arange(64, dtype=np.uint8)
        np.testing.assert_array_equal(get(device, put(device, values), 64, np.uint8), values)
