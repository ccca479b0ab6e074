"""Matrices that want their input rotated or permuted, against the formulas written out in float64."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD
from ninfer_cli.artifact.ninfer.directory import TensorRecord, Use
from ninfer_cli.artifact.quant.formats import BF16, FP32, INT32, Q4, Q8, T2
from ninfer_cli.artifact.quant.quantise import QUICK_SEARCH, encode
from ninfer_cli.artifact.quant.transforms import Permutation, Rotation
from ninfer_cli.artifact.requantise import recoded
from ninfer_cli.artifact.synthetic import config_35b
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import build_model
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.gemm.transforms import PERMUTE
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import CONFIGS
from tests.model.drafters.drafting import on_every_backend, started
from tests.ops.cuda.support.hadamard import BLOCK, had
from tests.ops.cuda.support.probe import LIBRARY_TOKENS, Probe, prompt
from tests.ops.cuda.support.rounding import to_bf16
from tests.ops.cuda.support.weights import from_planes, random_matrix
from tests.support.backends import REFERENCE, Driver, rms
from tests.support.random_models import random_artifact

SIGNS, COLUMNS = "hadamard_signs", "input_columns"
WIDE = {"hidden_size": BLOCK, "intermediate_size": BLOCK, "linear_num_value_heads": 8, "tie_word_embeddings": False}
"""With four heads of 256, every projection of the model reads one block."""


def random_signs(width, seed=0):
    return np.random.default_rng(seed).choice(np.float32([-1, 1]), width)


class Rebuilt:
    """A `Store` that adds tensors to an artifact's, and so makes another artifact."""

    def __init__(self, artifact):
        self._base, self._added, self._uses = artifact, {}, []
        self._tensors, self._bindings = dict(artifact.directory.tensors), dict(artifact.directory.bindings)

    def add(self, format, values):
        id, rows = f"added/{len(self._added)}", np.atleast_2d(values).astype(np.float32)
        self._added[id] = from_planes(format, rows.shape, encode(format, rows)).parts[0].tensor.store
        self._tensors[id] = TensorRecord(values.shape, format.name, format.layout, format.size(values.shape))
        return id

    def bind(self, name, format, values):
        self._bindings[name] = self.add(format, values)

    def use(self, name, **auxiliaries):
        ids = {role: self.add(INT32 if role == COLUMNS else BF16, values) for role, values in auxiliaries.items()}
        self._uses.append(Use(name, f"input {len(self._uses)}", auxiliaries=ids))

    def artifact(self):
        changes = {"tensors": self._tensors, "bindings": self._bindings, "uses": tuple(self._uses)}
        return Artifact(self._base.path, replace(self._base.directory, **changes), self)

    def require(self, id):
        pass

    def read_into(self, id, offset, out):
        self._added.get(id, self._base.store).read_into(id, offset, out)


@cache
def twins():
    """A plain model, and the same stored as Ternary Bonsai 2 is, but for one matrix that has its columns shuffled."""
    base = random_artifact(CONFIGS["qwen35"] | WIDE, drafters=["mtp"])
    plain, twin = Rebuilt(base), Rebuilt(base)
    for index, name in enumerate(dict.fromkeys(use.parameter for use in base.directory.uses)):
        if name.startswith("mtp/") or name.endswith(("a_projection", "b_projection")):
            continue
        binding = base.directory.bindings[name]
        size = np.prod(base.directory.tensors[binding].shape) if isinstance(binding, str) else binding[0].end
        size -= 0 if isinstance(binding, str) else binding[0].begin
        values = base.parameter(name, (int(size) // BLOCK, BLOCK)).decode()
        if name.endswith("gdn/output"):
            columns = np.random.default_rng(0).permutation(BLOCK)
            twin.bind(name, FP32, values[:, columns])
            twin.use(name, input_columns=columns)
        else:
            signs = random_signs(BLOCK, seed=index if name.endswith("down") else 0)
            twin.bind(name, FP32, had(values * signs))
            twin.use(name, hadamard_signs=signs)
    shape = base.config()["vocab_size"], BLOCK
    table = T2.decode(encode(T2, 2 * base.parameter(EMBEDDING, shape).decode()), BLOCK)
    twin.bind(EMBEDDING, T2, table)
    plain.bind(EMBEDDING, FP32, random_signs(BLOCK) * had(table))
    return plain.artifact(), twin.artifact()


@on_every_backend
def test_a_rotated_twin_gives_the_logits_and_drafts_of_the_original(backend):
    tokens = np.random.default_rng(0).integers(twins()[0].config()["vocab_size"], size=7)

    def run(kind, artifact):
        with started(kind, artifact, "mtp", proposal_head=True) as rig:
            logits = [rig.backend.logits([rig.span(tokens[start:end], start)]) for start, end in ((0, 5), (5, 6))]
            rig.backend.submit([rig.forced(tokens, 0, 5)])()
            return np.concatenate(logits), np.concatenate(rig.draft(2))

    for actual, expected in zip(run(backend, twins()[1]), run(REFERENCE, twins()[0]), strict=True):
        assert rms(actual - expected) <= (1e-4 if backend.fp32 else 0.03) * rms(expected)


@on_every_backend
def test_deltanet_itself_writes_its_heads_for_a_matrix_in_llama_cpps_order(backend):
    """Only the first layer's matrix is in that order, as in a file whose formats change from layer to layer."""
    config = CONFIGS["qwen35"] | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    base, name = random_artifact(config, "bf16"), "text/layers/0/gdn/output"
    columns = np.arange(6 * 128).reshape(6, 128)[[0, 3, 1, 4, 2, 5]].ravel()
    twin = Rebuilt(base)
    twin.bind(name, BF16, base.parameter(name, (config["hidden_size"], len(columns))).decode()[:, columns])
    twin.use(name, input_columns=columns)
    logits = []
    for artifact in (base, twin.artifact()):
        with backend.runtime(artifact) as runtime:
            logits.append(Driver(runtime).logits(range(7), [5, 1, 1]))
            assert backend.fp32 or PERMUTE not in runtime.backend.ops.workspace.kernels
    backend.assert_logits(*logits)


@pytest.mark.parametrize("tokens", [3, pytest.param(LIBRARY_TOKENS, marks=pytest.mark.slow)])
def test_the_kernels_transform_several_blocks_of_several_tokens(hardware, tokens):
    random, width = np.random.default_rng(0), 2 * BLOCK
    signs, columns = random_signs(width), random.permutation(136)
    table, small, tall = (random_matrix(BF16, rows, width, random) for rows in (16, 3, 16))
    down = random_matrix(BF16, width, len(columns), random)
    probe = Probe(hardware.open(), tokens)
    ops, rotation = probe.ops, Rotation.of(signs)
    embedding, rotated = (replace(each, transform=rotation) for each in (table, tall))
    embedding, fused, gated = ops.matrix(embedding), ops.matrix(small, rotated), ops.gated_matrix(rotated, rotated)
    permuted = ops.matrix(replace(down, transform=Permutation.of(columns.astype(np.float32))))
    norm = ops.norm(np.ones(width, np.float32), 0)

    def forward(batch):
        hidden = ops.embed(batch, embedding, norm)
        probe.keep_residual(hidden)
        hidden = ops.add_linear(hidden, *probe.feed(hidden, len(columns)), permuted, norm)
        probe.keep_residual(hidden)
        probe.keep(*ops.linear(hidden, fused))
        probe.keep(ops.swiglu(hidden, gated))
        return hidden

    probe.start(forward, embedding)
    ids, rows = random.integers(16, size=tokens), to_bf16(random.standard_normal((tokens, len(columns))) / 20)
    embedded, residual, *products = probe.run(prompt(ids), rows, logits=True)
    np.testing.assert_allclose(embedded, signs * had(table.decode()[ids]), atol=1e-5)
    np.testing.assert_allclose(residual, embedded + rows[:, columns] @ down.decode().T, atol=1e-5)
    normed = residual / rms(residual, axis=1)[:, None]
    projected, logits = (had(signs * normed) @ each.decode().T for each in (tall, table))
    expected = normed @ small.decode().T, projected, projected**2 / (1 + np.exp(-projected)), logits
    for actual, exact in zip(products, expected, strict=True):
        assert rms(actual - exact) <= 0.01 * rms(exact)


def test_a_requantised_table_keeps_its_rotation(hardware):
    signs = random_signs(BLOCK)
    stored = random_matrix(Q8, 20, BLOCK, np.random.default_rng(0))
    rotated = replace(stored, transform=Rotation.of(signs))
    probe = Probe(hardware.open(), 3)
    table, norm = probe.ops.matrix(recoded(rotated, Q4, rotated.transform)), probe.ops.norm(signs, 1)

    def forward(batch):
        probe.keep_residual(hidden := probe.ops.embed(batch, table, norm))
        return hidden

    probe.start(forward, table)
    ids = [0, 9, 19]
    expected = signs * had(Q4.decode(encode(Q4, stored.decode(), QUICK_SEARCH), BLOCK)[ids])
    np.testing.assert_allclose(*probe.run(prompt(ids)), expected, atol=1e-6)


def with_head_uses(*uses, width=BLOCK):
    rebuilt = Rebuilt(random_artifact(CONFIGS["llama"]))
    for name in (EMBEDDING, HEAD):
        rebuilt.bind(name, Q8, np.ones((4, width)))
    for auxiliaries in uses:
        rebuilt.use(HEAD, **auxiliaries)
    return rebuilt.artifact()


def test_uses_that_agree_rotate_the_head_and_no_embedding_but_a_ternary_one():
    artifact = with_head_uses({SIGNS: random_signs(BLOCK)}, {}, {SIGNS: random_signs(BLOCK)})
    assert artifact.parameter(HEAD, (4, BLOCK)).transform == Rotation.of(random_signs(BLOCK))
    assert artifact.parameter(EMBEDDING, (4, BLOCK)).transform is None


@pytest.mark.parametrize(
    ("uses", "width", "words"),
    [
        ([{SIGNS: np.zeros(BLOCK)}], BLOCK, "'hadamard_signs' of text/output_head holds more than"),
        ([{SIGNS: np.ones(512)}], 512, "is not a multiple of 1024 long"),
        ([{SIGNS: np.ones(512)}], BLOCK, r"has the shape \[512\]"),
        ([{COLUMNS: np.arange(1, 129)}], 128, "'input_columns' of text/output_head does not name each column once"),
        ([{SIGNS: np.ones(BLOCK)}, {SIGNS: -np.ones(BLOCK)}], BLOCK, "two different auxiliaries"),
        ([{SIGNS: np.ones(BLOCK), COLUMNS: np.arange(BLOCK)}], BLOCK, "'hadamard_signs' and 'input_columns'"),
    ],
)
def test_bad_auxiliaries_are_refused(uses, width, words):
    with pytest.raises(NinferError, match=words):
        with_head_uses(*uses, width=width).parameter(HEAD, (4, width))


def test_a_moe_with_a_transformed_input_is_refused():
    rebuilt = Rebuilt(random_artifact(config_35b(1) | {"num_experts": 8, "vocab_size": 512}))
    rebuilt.use("text/layers/0/moe/experts/5/up", hadamard_signs=random_signs(2 * BLOCK))
    with pytest.raises(NinferError, match="experts/5/up has hadamard_signs, which is not supported in a mixture"):
        build_model(rebuilt.artifact(), ReferenceBackend(BackendConfig(1, 1, 1)))
