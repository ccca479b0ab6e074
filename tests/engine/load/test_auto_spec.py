"""What `--spec auto` chooses, where drafters are damaged or memory is short."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.load.backends import BackendFactory
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.memory import held_bytes
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.evaluate.forecast import stated_factory
from ninfer_cli.ops.reference import ReferenceBackend
from tests.engine.toys import drafting_artifact
from tests.golden.models import VOCABULARY

AUTO = Speculation("auto")
SERVER = {"slots": None, "prefix_cache": True}
artifact_of = cache(synthetic_artifact)


class Small(ReferenceBackend):
    def __init__(self, free, config):
        super().__init__(config)
        self._free = free

    def plan(self, model, drafter=None):
        return replace(super().plan(model, drafter), free=self._free)


def fit_tiny(free, speculation, **options):
    options = RuntimeOptions.of(speculation=speculation, kv_headroom_mib=0, **options)
    factory = BackendFactory(partial(Small, free), 64, "memory")
    return fit_model(drafting_artifact(), factory, options, 4096, VOCABULARY)


def test_each_drafter_is_taken_only_if_the_context_keeps_its_size():
    needs = {}
    for kind in ("dflash2", "dflash", "mtp", "ngram", None):
        layout = fit_tiny(1 << 40, kind and Speculation(kind), max_context=256)
        needs[kind] = held_bytes(layout.plan, layout.pages)
    for free in {*needs.values(), *(size - 1 for kind, size in needs.items() if size > needs[None])}:
        layout = fit_tiny(free, AUTO, max_context=256)
        assert (layout.spec.name, layout.context) == (next(kind for kind in needs if needs[kind] <= free), 256)
    assert fit_tiny(needs["ngram"], AUTO, max_context=256).spec_notice == (
        "drafting with n-grams, which --spec none turns off; --spec dflash2 or --spec dflash or --spec mtp "
        "would take memory from the context or the weights"
    )


def test_a_damaged_drafter_is_passed_over_in_one_line(caplog):
    whole = drafting_artifact()
    bindings = {name: each for name, each in whole.directory.bindings.items() if name != "dflash2/final_norm"}
    damaged = Artifact(whole.path, replace(whole.directory, bindings=bindings), whole.store)
    options = RuntimeOptions.of(backend="cpu", max_context=64, speculation=AUTO)
    with caplog.at_level(logging.INFO, "ninfer"), closing(Runtime(damaged, options, VOCABULARY, silent)) as runtime:
        assert runtime.drafter == "dflash"
    [line] = caplog.messages
    assert line.startswith("drafting with dflash and n-grams, which --spec none turns off; dflash2 cannot run: ")
    assert "lacks the parameter dflash2/final_norm" in line


def test_an_embedding_model_gets_no_drafts(monkeypatch):
    monkeypatch.setattr(Artifact, "pooling", "last")
    layout = fit_tiny(1 << 40, AUTO)
    assert (layout.spec.name, layout.spec_notice) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gib", "options", "chosen"),
    [
        ("qwen38-27b", 40, {}, "dflash2"),
        ("qwen38-27b", 24, {}, "mtp"),
        ("qwen38-27b", 24, SERVER, "mtp"),
        ("qwen38-27b", 24, {"max_context": 8192}, "dflash2"),
        ("qwen38-27b", 16, {"devices": (0, 1)}, "mtp"),
        ("qwen38-27b", 12, {}, None),
        ("qwen36-35b-a3b", 12, {"prefill_chunk": 1024}, None),
    ],
)
def test_on_real_cards_drafts_move_no_weight_and_leave_most_of_the_context(name, gib, options, chosen):
    artifact = artifact_of(name, drafters=("mtp", "dflash2"))

    def fit(speculation):
        own = RuntimeOptions.of(device_profile="off", speculation=speculation, **options)
        return fit_model(artifact, stated_factory(gib, own, artifact), own, 262_144, 248_077)

    plain, auto = fit(None), fit(AUTO)
    assert auto.spec.name == chosen
    assert (auto.offloaded, auto.prefill_chunk) == (plain.offloaded, plain.prefill_chunk)
    assert auto.config.slots == plain.config.slots
    assert auto.context >= max(0.7 * plain.context, min(plain.context, 32_768))
