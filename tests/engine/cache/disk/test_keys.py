"""Which runtimes read each other's entries, and that real backends then answer as if they had never stopped."""

import os
import shutil
from contextlib import closing
from dataclasses import fields

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.identity import identity
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu import cuda_device
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.config import Numerics
from tests.emulator import EmulatedDevice
from tests.engine.cache.disk.runtimes import answer, on_disk, toy_on_disk
from tests.engine.toys import Toy, drafting_artifact
from tests.golden.models import CONFIGS, TOKEN_IDS, VOCABULARY, seeded_artifact
from tests.model.drafters.drafting import on_every_backend
from tests.support.backends import REFERENCE
from tests.support.random_models import random_artifact
from tests.support.waiting import eventually

KEYED = {
    "kv_dtype": {"kv_dtype": "int8"},
    "rope_yarn": {"rope_yarn": True, "max_context": 3 << 16, "kv_capacity": 3 << 16},
    "rope_yarn_factor": {"rope_yarn_factor": 2},
    "prefill_a8": {"prefill_a8": True},
    "mlp_a8_decode": {"mlp_a8_decode": True},
    "prefill_a4": {"prefill_a4": True},
    "gdn_state_fp16": {"gdn_state_fp16": True},
    "embedding_bits": {"embedding_bits": 4},
    "lm_head_bits": {"lm_head_bits": 4},
    "mtp_experts_q4": {"mtp_experts_q4": True},
    "speculation": {"speculation": Speculation("dflash")},
}
KEYED_BY_THE_BACKEND = {"placement"}
"""The key has the backend's description and the pieces of its pages."""
NOT_KEYED = {
    "max_context": 300,
    "kv_capacity": 8192,
    "kv_headroom_mib": 1,
    "prefill_chunk": 32,
    "slots": 3,
    "spare_slots": True,
    "host_cache_mib": 1,
    "cuda_graph": False,
    "device_profile": "off",
    "device_profile_path": None,
    "kernel_wait": 0,
    "vision": None,  # An image's digest is in the entry's tokens.
}


def namespace(folder, **options):
    with toy_on_disk(folder, **{"speculation": Speculation("mtp"), **options}) as runtime:
        return runtime._disk.folder.namespace


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, "237ad8f206e66c18d09f861005cc93ba"),
        (
            {"kv_dtype": "int8", "rope_yarn_factor": 2, "embedding_bits": 4, "lm_head_bits": 6}
            | dict.fromkeys(("prefill_a8", "mlp_a8_decode", "prefill_a4", "gdn_state_fp16", "mtp_experts_q4"), True)
            | {"devices": (0, 0), "stage_layers": (1, 1)},
            "ecd88a43e85f9bd4344c7ad5fcaeb64d",
        ),
    ],
)
def test_keys_are_those_that_the_first_release_wrote(folder, options, key):
    with REFERENCE.runtime(seeded_artifact("qwen35"), **on_disk(folder), **options) as runtime:
        assert runtime._disk.folder.namespace == folder / f"ninfer-kv1-{key}"


@pytest.mark.parametrize("earlier", [None, "mtp"])
def test_spec_auto_keeps_to_the_drafter_that_the_entries_were_written_with(folder, earlier, caplog):
    artifact, prompt = drafting_artifact(), TOKEN_IDS[:70]
    with REFERENCE.runtime(artifact, **on_disk(folder), speculation=earlier and Speculation(earlier)) as runtime:
        first = answer(runtime, prompt)
    caplog.set_level("INFO", "ninfer")
    with REFERENCE.runtime(artifact, **on_disk(folder), speculation=Speculation("auto")) as runtime:
        assert runtime.drafter == earlier
        assert answer(runtime, [*first.tokens, 3]).reused > len(prompt)
    assert "--spec dflash2 would start it afresh" in caplog.text
    with REFERENCE.runtime(artifact, **on_disk(folder), speculation=Speculation("auto"), kv_dtype="int8") as runtime:
        assert runtime.drafter == "dflash2"


@on_every_backend
def test_the_pieces_of_a_page_are_known_before_the_start(folder, backend):
    with backend.runtime(seeded_artifact("qwen35"), **on_disk(folder)) as runtime:
        pieces = runtime.backend.host_page(runtime.kv_pages)
        assert runtime.backend.page_pieces() == [piece.nbytes for piece in pieces]


def test_every_option_is_known_to_change_the_key_or_not(folder):
    """A new option belongs in engine/cache/disk/key.py if it changes what a page or a snapshot holds."""
    known = {*KEYED, *KEYED_BY_THE_BACKEND, *NOT_KEYED, "prefix_cache", "disk"}
    assert known == {field.name for field in (*fields(RuntimeOptions), *fields(Numerics))} - {"numerics"}
    usual = namespace(folder)
    assert namespace(folder, **NOT_KEYED) == usual
    assert len({usual, *(namespace(folder, **options) for options in KEYED.values())}) == 1 + len(KEYED)


def test_the_processor_the_tier_the_pieces_and_the_number_of_drafts_change_the_key(folder, monkeypatch):
    class Other(Toy):
        description = "another card"

    class Split(Toy):
        def page_pieces(self):
            return [*super().page_pieces(), 8]

    namespaces = {namespace(folder, kind=kind) for kind in (Toy, Other, Split)}
    namespaces.add(namespace(folder, speculation=Speculation("mtp", ngram_draft_tokens=0)))
    monkeypatch.setenv("NINFER_TIER", "75")
    assert len({*namespaces, namespace(folder)}) == 5


def test_an_artifact_is_known_by_its_contents_and_not_by_its_name(tmp_path):
    def of_file(path):
        with Artifact.open(path) as artifact:
            return identity(artifact)

    config, path = CONFIGS["llama"] | {"vocab_size": 512}, tmp_path / "model.ninfer"
    first, again, reseeded = (random_artifact(config, seed=seed) for seed in (0, 0, 1))
    assert identity(first) == identity(again) != identity(reseeded)
    assert identity(first) != identity(random_artifact(config | {"rope_theta": 2e5}))

    write_artifact(first, path, silent)
    original, written = of_file(path), path.stat()
    assert of_file(shutil.copy2(path, tmp_path / "moved.ninfer")) == original
    os.utime(path, ns=(0, written.st_mtime_ns + 10**9))
    assert of_file(path) != original
    write_artifact(reseeded, path, silent)
    os.utime(path, ns=(0, written.st_mtime_ns))
    assert of_file(path) != original


CASES = {
    "hybrid": ("qwen35", None, {}),
    "llama": ("llama", None, {}),
    "mtp": ("qwen35", "mtp", {"kv_dtype": "int8"}),
    "dflash2": ("qwen35", "dflash2", {"kv_dtype": "rk8v4", "gdn_state_fp16": True}),
}


@pytest.mark.parametrize("case", CASES)
@on_every_backend
def test_a_restart_changes_no_bit_of_the_next_turn(folder, backend, case):
    name, drafter, options = CASES[case]
    artifact = seeded_artifact(name, drafters=(drafter,) if drafter else ())
    options = options | on_disk(folder) | {"speculation": drafter and Speculation(drafter)}

    def next_turn(runtime):
        sequence = runtime.add(prompt, Sampling(top_logprobs=5), 4)
        eventually(lambda: not runtime.busy, runtime.step)
        sequence.reuses = False
        runtime.release(sequence)
        return sequence.reused, sequence.tokens, list(sequence.logprobs), sequence.acceptance

    with backend.runtime(artifact, **options) as runtime:
        prompt = answer(runtime, TOKEN_IDS[:66], limit=3).tokens + TOKEN_IDS[:3]
        expected = next_turn(runtime)
    with backend.runtime(artifact, **options, slots=2) as runtime:
        answer(runtime, TOKEN_IDS[3:8], limit=2, reuse=False)
        assert next_turn(runtime) == expected
        assert runtime.occupancy().disk_restored_tokens == expected[0] == 68
    assert all(np.isfinite(logprobs[0]) for logprobs in expected[2])


@pytest.mark.parametrize(
    "card", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_stages_read_the_entries_of_the_same_split_only(folder, monkeypatch, card):
    if card == "emulator":
        monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: EmulatedDevice(memory=2 << 30))
    artifact, answers = seeded_artifact("qwen35"), []
    for split in ((1, 1), (1, 1), ()):
        sizes = {"max_context": 256, "kv_headroom_mib": 0, "devices": (0,) * len(split), "stage_layers": split}
        options = RuntimeOptions.of(backend="cuda", device_profile="off", **sizes, **on_disk(folder))
        with closing(Runtime(artifact, options, VOCABULARY)) as runtime:
            sequence = runtime.add(TOKEN_IDS[:70], Sampling(top_logprobs=5), 3, breakpoints=[67])
            eventually(lambda: not runtime.busy, runtime.step)
        answers.append((sequence.reused, list(sequence.logprobs)))
    assert answers == [(reused, answers[0][1]) for reused in (0, 67, 0)]
