"""The far families with batching, the caches and drafts, and the refusal of what has no kernel."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.resolve import resolve
from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.engine.load.budget import needs_of
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.evaluate.forecast import stated_factory
from ninfer_cli.ops.cuda.support import (
    IMPLEMENTED,
    OF_A_GATED_MATRIX,
    MissingKernelError,
    require_kernels,
    require_steps,
)
from ninfer_cli.ops.protocol import Activation, Attention, Epilogue
from tests.engine.cache.disk.runtimes import on_disk, settle
from tests.engine.spec.runs import PROMPT, SEEDED, assert_same, run
from tests.golden.families import KEPT_ROWS, TOKEN_IDS
from tests.golden.far_families import golden, write_family
from tests.gpu.cards import emulated
from tests.support.backends import FP32_MAX_ERROR, GPU, REFERENCE, Driver, finish
from tests.support.far_gguf import write_gguf

NAMES = ("gemma4_moe", "gpt_oss", "glm4_moe_lite")
on_each_backend = pytest.mark.parametrize(
    "kind",
    [REFERENCE, pytest.param(emulated(80), marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=lambda kind: kind.name,
)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def artifact(name, tmp_path_factory):
    with Artifact.open(write_gguf(tmp_path_factory.mktemp(name) / "model.gguf", name)) as artifact:
        yield artifact


def test_sequences_in_one_pass_and_in_reused_slots(artifact, name):
    other = TOKEN_IDS[::-1]
    with REFERENCE.runtime(artifact, slots=2, kv_capacity=512, prefill_chunk=128) as runtime:
        driver = Driver(runtime)
        driver.logits(other, [70], slot=1)
        runtime.backend.logits([driver.span(other, 0, 20), driver.span(TOKEN_IDS, 0, 45, slot=1)])
        logits = runtime.backend.logits([driver.span(other, 20, 21), driver.span(TOKEN_IDS, 45, 70, slot=1)])
    REFERENCE.assert_logits(logits[-KEPT_ROWS:], golden(name))


def test_scores_are_of_the_same_logits(artifact, name):
    with REFERENCE.runtime(artifact, prefill_chunk=128) as runtime:
        scores = runtime.backend.score(Driver(runtime).span(TOKEN_IDS, 0, 70), [5] * KEPT_ROWS)()
    expected = golden(name)[:, 5] - np.logaddexp.reduce(golden(name), axis=1)
    assert np.abs(scores.log_probabilities - expected).max() <= FP32_MAX_ERROR


@on_each_backend
def test_the_next_turn_resumes_from_memory_and_from_disk(kind, artifact, tmp_path):
    with kind.runtime(artifact, **on_disk(tmp_path), kv_capacity=2048) as runtime:
        next_turn = run(runtime, SEEDED, 6).tokens + TOKEN_IDS[:5]
        resumed = run(runtime, SEEDED, 4, prompt=next_turn)
        branched = run(runtime, SEEDED, 4, prompt=[*PROMPT[:-1], 7, 8])
        anew = runtime.add(next_turn, SEEDED, 4, reuse=False)
        finish(runtime, anew)
        runtime.release(anew)
    assert (resumed.reused >= len(PROMPT) + 5, branched.reused) == (True, len(PROMPT) - 1)
    if kind.fp32:  # On the kernels, passes of other sizes round differently.
        assert_same(kind, resumed, anew)
    with kind.runtime(artifact, **on_disk(tmp_path), kv_capacity=2048) as runtime:
        restored = run(runtime, SEEDED, 4, prompt=next_turn)
        assert (settle(runtime).disk_restores, restored.reused >= len(PROMPT) - 1) == (1, True)
    assert_same(kind, restored, resumed)


class Guesser:
    """Proposes what will come, but for every fifth token."""

    def __init__(self, tokens):
        self._tokens = [token if at % 5 else 1 for at, token in enumerate(tokens)]

    def propose(self, tokens):
        return self._tokens[len(tokens) :][:7]


@on_each_backend
def test_drafts_that_are_partly_wrong_change_nothing(kind, artifact):
    with kind.runtime(artifact) as runtime:
        expected = run(runtime, SEEDED, 24)
    with kind.runtime(artifact, speculation=Speculation("ngram")) as runtime:
        drafted = run(runtime, SEEDED, 24, Guesser(expected.tokens))
    assert drafted.acceptance.accepted > 10
    assert_same(kind, drafted, expected)


@pytest.mark.slow
def test_the_commands_on_the_cpu(ninfer, artifact, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    model = artifact.path, "--backend", "cpu"
    assert "text" in ninfer.succeeds("inspect", artifact.path, "--json")
    assert "cannot run" not in ninfer.succeeds("inspect", artifact.path, "--gpu-gib", "24")
    assert ninfer.succeeds(*model, "--prompt", "Hi", "--max-new", "4", "--no-thinking", "--greedy")
    assert "perplexity" in ninfer.succeeds("perplexity", *model, "--text", text, "--output", tmp_path / "out").lower()
    assert "decode" in ninfer.succeeds("bench", *model, "--prompt-tokens", "16", "--new-tokens", "2").lower()


@pytest.fixture
def without_sinks(monkeypatch):
    monkeypatch.setitem(IMPLEMENTED, Attention, set(IMPLEMENTED[Attention]) - {"sinks"})


def test_a_gpu_that_lacks_a_kernel_refuses_the_model_by_name(ninfer, tmp_path, without_sinks):
    path = write_gguf(tmp_path / "model.gguf", "gpt_oss")
    assert "the GPU cannot run yet" in ninfer.succeeds("inspect", path, "--gpu-gib", "24")
    refusal = ninfer.fails("compile", path, "--arch", "86")
    assert "needs `sinks`, which the GPU cannot run yet; it runs with --backend cpu" in refusal


def test_nothing_is_converted_for_a_gpu_that_would_refuse_it(tmp_path, without_sinks):
    def no_gpu(options, artifact):
        raise NoGpuError("none")

    write_family(tmp_path / "source", "gpt_oss")
    for model in (tmp_path / "source", f"{tmp_path}/source:q8"):
        with pytest.raises(MissingKernelError):
            resolve(model, needs=needs_of(RuntimeOptions(), partial(stated_factory, 24)))
    assert resolve(tmp_path / "source", needs=needs_of(RuntimeOptions(), no_gpu)).is_file()


def test_a_field_that_no_kernel_knows_is_refused():
    @dataclass(frozen=True)
    class Later(Epilogue):
        dropout: float = 0.0

    require_kernels(Later(soft_cap=2.0))
    with pytest.raises(MissingKernelError, match="this model needs `dropout`"):
        require_kernels(Later(dropout=0.5))
    with pytest.raises(MissingKernelError, match="this model needs `bias` in a gated MLP,"):
        require_steps(Epilogue(Activation.GELU, np.ones(2)), OF_A_GATED_MATRIX, "a gated MLP")
