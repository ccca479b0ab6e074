"""A disk entry holds nothing of other conversations, and a request that keeps out of the cache leaves nothing."""

from functools import partial

import numpy as np
import pytest

from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.engine.cache.disk.formats import BLOCK_MAGIC, Record
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.config import KV_DTYPES
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.stage import StageDevice
from tests.emulator import EmulatedDevice
from tests.engine.cache.disk.runtimes import GREEDY, answer, files, on_disk, settle, toy_on_disk
from tests.golden import far_families
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.support.backends import EMULATOR, GPU, REFERENCE, BackendKind
from tests.support.random_models import random_artifact
from tests.support.waiting import eventually


def text(length, seed):
    return np.random.default_rng(seed).integers(1, VOCABULARY - 1, length).tolist()


def stored_pages(folder, tokens, page_bytes):
    """The bytes of each page that the entry of these tokens names."""
    records = [Record.parse("", path.read_bytes(), path.parent.name[-32:]) for path in files(folder, ".entry")]
    [record] = [record for record in records if record.tokens.tolist() == tokens]
    blocks = {path.name: path.read_bytes()[len(BLOCK_MAGIC) :] for path in files(folder, ".pages")}
    return [blocks[block][number * page_bytes :][:page_bytes] for block, number, _ in record.addresses()]


def page_bytes(runtime):
    return runtime._disk._staging.page_bytes


def two_stages(open_device, limits):
    """The first stage has no attention, so its part of a page of KV is only padding."""
    return CudaBackend([StageDevice(open_device(), 1, 0) for _ in range(2)], limits)


EMULATED_STAGES = BackendKind("emulator", partial(two_stages, EmulatedDevice), fp32=False)
GPU_STAGES = BackendKind("gpu", partial(two_stages, partial(CudaDevice, 0)), fp32=False)
MODELS = [("llama", None), ("qwen35", None), ("qwen35", "mtp"), ("qwen35", "dflash"), ("qwen35", "dflash2")]
CASES = [(*model, "bf16") for model in MODELS] + [("qwen35", None, name) for name in KV_DTYPES if name != "bf16"]


def case(backend, name, drafter, kv_dtype, label=""):
    quick = backend is REFERENCE or (backend, name, drafter, kv_dtype) == (EMULATOR, "qwen35", None, "bf16")
    marks = pytest.mark.gpu if backend.name == "gpu" else () if quick else pytest.mark.slow
    return pytest.param(
        backend, name, drafter, kv_dtype, marks=marks, id=f"{backend.name}{label}-{drafter or name}-{kv_dtype}"
    )


@pytest.mark.parametrize(
    ("backend", "name", "drafter", "kv_dtype"),
    [
        *(case(REFERENCE, *model, "bf16") for model in MODELS),
        *(case(backend, *each) for backend in (EMULATOR, GPU) for each in CASES),
        *(case(backend, name, None, "bf16") for backend in (EMULATOR, GPU) for name in ("gpt_oss", "deepseek_v3")),
        *(case(backend, "qwen35", "mtp", "bf16", "-stages") for backend in (EMULATED_STAGES, GPU_STAGES)),
    ],
)
def test_an_entry_s_bytes_do_not_depend_on_earlier_conversations(folder, backend, name, drafter, kv_dtype):
    """Each earlier conversation fills the pages and the slot that the entry then gets. What stays must still serve."""
    if name in far_families.CHECKPOINTS:
        artifact = random_artifact(artifact_config(far_families.CHECKPOINTS[name] | {"vocab_size": VOCABULARY}), "bf16")
    else:
        artifact = seeded_artifact(name, drafters=(drafter,) if drafter else ())
    prompt, written = text(70, 0), []

    def start(seed):
        options = {"kv_dtype": kv_dtype, "speculation": drafter and Speculation(drafter), "prefill_chunk": 64}
        return backend.runtime(artifact, **options, **on_disk(folder / str(seed)))

    def next_turn(runtime):
        sequence = runtime.add(prompt + text(3, 9), Sampling(top_logprobs=5), 4)
        eventually(lambda: not runtime.busy, runtime.step)
        return sequence.reused, sequence.tokens, list(sequence.logprobs), sequence.acceptance

    for seed in (1, 2):
        with start(seed) as runtime:
            earlier = answer(runtime, text(200, seed), limit=4)
            runtime._manager.invalidate(earlier)
            answer(runtime, text(130, seed + 2), limit=4, reuse=False)
            answer(runtime, prompt, limit=1)
            size = page_bytes(runtime)
        written.append(stored_pages(folder / str(seed), prompt, size))
    assert [index for index, (one, other) in enumerate(zip(*written, strict=True)) if one != other] == []

    with start(3) as runtime:
        answer(runtime, prompt, limit=1)
        expected = next_turn(runtime)
    with start(1) as runtime:
        assert next_turn(runtime) == expected
    assert expected[0] == len(prompt)


def test_a_shared_beginning_does_not_name_the_page_in_which_one_conversation_went_on(folder):
    artifact, system, written = seeded_artifact("qwen35"), text(40, 0), []
    for seed in (1, 2):
        with REFERENCE.runtime(artifact, max_context=512, **on_disk(folder / str(seed))) as runtime:
            answer(runtime, system + text(300, seed), breakpoints=[40], limit=1)
            size = page_bytes(runtime)
        written.append(stored_pages(folder / str(seed), system, size))
    assert written[0] == written[1]


@pytest.mark.parametrize("snapshot_pages", [0, 3])
def test_a_request_that_keeps_out_of_the_cache_is_not_saved_when_it_is_preempted_or_stopped(folder, snapshot_pages):
    with toy_on_disk(folder, snapshot_pages=snapshot_pages, max_context=1024, kv_capacity=1024, slots=2) as runtime:
        sequences = [runtime.add(text(300, seed), GREEDY, 400, breakpoints=[100], reuse=False) for seed in (1, 2)]
        eventually(lambda: runtime.occupancy().preemptions, runtime.step)
        eventually(lambda: not sequences[0].remaining, runtime.step)
        runtime.release(sequences[0])
        eventually(lambda: sequences[1].remaining < 50, runtime.step)
        assert settle(runtime).entries == 0
    assert files(folder) == []
