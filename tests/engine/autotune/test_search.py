"""Which candidates win, when the time of each launch is planted."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.quant.formats import Q8
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.autotune import search
from ninfer_cli.engine.autotune.harness import Harness, matches
from ninfer_cli.engine.autotune.plan import TuningScope, plan_tuning
from ninfer_cli.engine.autotune.search import SearchRules
from ninfer_cli.engine.autotune.slicing import slice_model
from ninfer_cli.engine.autotune.tuner import Autotuner
from ninfer_cli.ops.cuda.gemm.configs.select import M_BUCKETS, M_SUB_BUCKETS, shrink_tile_m
from ninfer_cli.ops.cuda.gemm.tiling import ADD_RESIDUAL, STORE_BF16, STORE_FP32, STORE_SWIGLU, mma_kernel
from ninfer_cli.ops.cuda.moe.configs import GEMV
from tests.emulator import DEFAULT_CARD
from tests.engine.autotune.devices import LAUNCH_SECONDS, IdleDevice, TimedEmulator, Workshop
from tests.golden.far_families import CHECKPOINTS
from tests.golden.models import CONFIGS, MOE_CONFIG, seeded_artifact
from tests.ops.cuda.support.devices import H100
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.usefixtures("shipped")

RULES = SearchRules(repeat=3)
EPILOGUES = (STORE_BF16, STORE_FP32, STORE_SWIGLU, ADD_RESIDUAL)


def kernels_of(target, name):
    """At each sub-bucket of its bucket."""
    tiling, before = target.candidates[name], max(last for last in (0, *M_BUCKETS) if last < target.bucket)
    tilings = [shrink_tile_m(H100, tiling, step) for step in M_SUB_BUCKETS if before < step <= target.bucket]
    return {mma_kernel(each, epilogue) for each in tilings for epilogue in EPILOGUES}


def duel(tuning, prefix, bucket=1, challenger=None):
    """A target that is cut down to its default and one challenger, and the challenger's name."""
    target = next(target for target in tuning.targets if target.key.startswith(prefix) and target.bucket == bucket)
    names = list(target.candidates)
    name = challenger or next(name for name in names if kernels_of(target, name) != kernels_of(target, target.default))
    return replace(target, candidates={key: target.candidates[key] for key in (target.default, name)}), name


def outcomes(workshop, tuning, *targets, rules=RULES):
    tuner = Autotuner(workshop.card, workshop.open, rules, workshop.clock)
    tuner.measure(tuning, targets, {}, silent)
    assert workshop.held_bytes == 0
    return [outcome for result in tuner.results for outcome in result.outcomes]


def taking(share, kernels):
    return lambda kernel, grid: LAUNCH_SECONDS * (share if kernel in kernels else 1)


class TestOnTheEmulator:
    @pytest.fixture
    def workshop(self):
        return Workshop(TimedEmulator, DEFAULT_CARD)

    @pytest.fixture
    def tuning(self, workshop):
        return plan_tuning(seeded_artifact("qwen35", max_position_embeddings=64), workshop.open(), TuningScope(1, 8))

    @pytest.mark.slow
    def test_a_faster_candidate_wins_though_the_layers_before_it_have_state(self, workshop, tuning):
        target, name = duel(tuning, "swiglu/", bucket=8)
        workshop.cost = taking(0.9, kernels_of(target, name))
        [outcome] = outcomes(workshop, tuning, target)
        assert outcome.chosen == name
        assert outcome.gains[name] == pytest.approx([0.1])
        assert outcome.seconds == pytest.approx(LAUNCH_SECONDS)
        assert workshop.devices[-1].replays > 0

    def test_a_faster_candidate_that_leaves_out_a_block_does_not(self, workshop, tuning):
        target, name = duel(tuning, "swiglu/")
        planted = kernels_of(target, name)

        class Careless(TimedEmulator):
            def launch(self, kernel, grid, arguments, pdl=True):
                grid = (*grid[:2], grid[2] - 1) if kernel in planted else grid
                super().launch(kernel, grid, arguments, pdl)

        workshop.kind, workshop.cost = Careless, taking(0.5, planted)
        [outcome] = outcomes(workshop, tuning, target)
        assert (outcome.chosen, outcome.verdicts[name]) == ("", search.MISMATCH)


@pytest.mark.parametrize("family", ["qwen", "gemma4_moe"])
def test_a_faster_candidate_for_experts_wins(family):
    workshop = Workshop(IdleDevice, H100)
    artifact = random_artifact(MOE_CONFIG if family == "qwen" else artifact_config(CHECKPOINTS[family]))
    tuning = plan_tuning(artifact, workshop.open(), TuningScope(1, 32))
    target = next(target for target in tuning.targets if target.key.startswith("experts/"))
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS * (3 if kernel.name.startswith("gemm_grouped") else 1)
    [outcome] = outcomes(workshop, tuning, target)
    assert outcome.chosen == GEMV != target.default


class TestDecisions:
    @pytest.fixture
    def workshop(self):
        return Workshop(IdleDevice, H100)

    @pytest.fixture
    def tuning(self, workshop):
        return plan_tuning(random_artifact(CONFIGS["llama"]), workshop.open(), TuningScope(8, 256))

    @pytest.mark.parametrize(
        ("share", "margin", "wins"), [(0.96, 0.03, True), (0.98, 0.03, False), (0.96, 0.05, False)]
    )
    def test_the_margin_is_of_the_operations_own_time(self, workshop, tuning, share, margin, wins):
        target, name = duel(tuning, "swiglu/")
        workshop.cost = taking(share, kernels_of(target, name))
        [outcome] = outcomes(workshop, tuning, target, rules=SearchRules(3, margin))
        assert outcome.chosen == (name if wins else "")

    def test_a_candidate_that_is_fast_only_until_it_has_won_once_loses(self, workshop, tuning, monkeypatch):
        target, name = duel(tuning, "swiglu/")
        workshop.cost = taking(0.5, kernels_of(target, name))

        def end_of_luck(*arguments):
            workshop.cost = taking(1, ())
            return True

        monkeypatch.setattr(Harness, "agrees", end_of_luck)
        [outcome] = outcomes(workshop, tuning, target)
        assert (outcome.chosen, outcome.verdicts[name]) == ("", search.NOT_REPEATED)

    @pytest.mark.parametrize("drift", [0.9995, 1.0005])
    def test_a_drifting_clock_makes_no_winner(self, workshop, tuning, drift):
        speed = [LAUNCH_SECONDS]

        def cost(kernel, grid):
            speed[0] *= drift
            return speed[0]

        workshop.cost = cost
        [outcome] = outcomes(workshop, tuning, duel(tuning, "swiglu/")[0], rules=SearchRules())
        assert outcome.chosen == ""

    @pytest.mark.parametrize(("small_share", "wins"), [(1.0, True), (1.2, False)])
    def test_a_winner_must_not_lose_at_the_other_end_of_its_bucket(self, workshop, tuning, small_share, wins):
        target, name = duel(tuning, "swiglu/", bucket=128)
        planted, tokens = kernels_of(target, name), [0]

        def cost(kernel, grid):
            if kernel.name == "residual_embed":
                tokens[0] = grid[0]
            return LAUNCH_SECONDS * (1 if kernel not in planted else 0.5 if tokens[0] == 128 else small_share)

        workshop.cost = cost
        [outcome] = outcomes(workshop, tuning, target)
        assert outcome.chosen == (name if wins else "")

    @pytest.mark.parametrize(("short", "long", "wins"), [(1.0, 0.8, True), (1.05, 0.8, False), (0.8, 1.05, False)])
    def test_attention_must_not_lose_at_either_context(self, workshop, tuning, monkeypatch, short, long, wins):
        target = next(target for target in tuning.targets if target.key.startswith("attention/decode"))
        default, *others = target.candidates.values()
        planted = next(schedule for schedule in others if schedule.block_n != default.block_n)
        target, name = duel(tuning, "attention/decode", challenger=planted.name)
        shares, share, timer = dict(zip(target.workload_set.primary, (short, long), strict=True)), [1], Harness.timer

        def noting_the_scene(harness, workload, traces):
            share[0] = shares[workload]
            return timer(harness, workload, traces)

        monkeypatch.setattr(Harness, "timer", noting_the_scene)
        workshop.cost = lambda kernel, grid: (
            LAUNCH_SECONDS * (share[0] if dict(kernel.parameters).get("BLOCK_N") == planted.block_n else 1)
        )
        [outcome] = outcomes(workshop, tuning, target)
        assert outcome.chosen == (name if wins else "")

    def test_winners_that_are_slower_together_are_all_dropped(self, workshop, tuning):
        (first, first_name), (second, second_name) = duel(tuning, "swiglu/"), duel(tuning, "project/256/")
        planted = kernels_of(first, first_name) | kernels_of(second, second_name)
        workshop.cost = taking(0.5, planted)
        assert [outcome.chosen for outcome in outcomes(workshop, tuning, first, second)] == [first_name, second_name]

        def slow_once_both_are_tried(stage, done, total, unit):
            if (done, unit) == (total, "candidates"):
                workshop.cost = taking(1.1, planted)

        tuner = Autotuner(H100, workshop.open, RULES, workshop.clock)
        tuner.measure(tuning, [first, second], {}, slow_once_both_are_tried)
        assert [route.rows for route in tuner.configs.values()] == [((1, ""),)] * 2
        assert tuner.results[0].outcomes[0].verdicts[first_name] == search.FAILED_TOGETHER

    def test_the_library_can_win_a_bucket(self, workshop, tuning):
        target, name = duel(tuning, "project/256/", bucket=128, challenger="cublas")
        workshop.cost = taking(9, kernels_of(target, target.default))
        [outcome] = outcomes(workshop, tuning, target)
        assert outcome.chosen == name


def test_outputs_match_to_rounding_and_no_further():
    random = np.random.default_rng(0)
    expected = random.standard_normal((4, 5120), np.float32)
    assert matches(expected * (1 + random.uniform(-1, 1, expected.shape).astype(np.float32) / 128), expected)
    assert not matches(expected * np.float32(1.03), expected)
    for wrong in (expected[3, -1] + 0.5, np.nan, np.inf, 3e38):
        actual = expected.copy()
        actual[3, -1] = wrong
        assert not matches(actual, expected)
    assert not matches(np.full((1, 4), np.nan), np.full((1, 4), np.nan))


def test_a_slice_takes_in_a_late_layer_of_other_formats():
    config = {**CONFIGS["llama"], "num_hidden_layers": 12}
    artifact, other = (random_artifact(config, recipe) for recipe in ("q4", replace(RECIPES["q4"], fine=Q8)))
    assert slice_model(artifact).artifact.config()["num_hidden_layers"] == 4
    late = artifact.directory.bindings["text/layers/9/mlp/down"]
    artifact.directory.tensors[late] = other.directory.tensors[late]
    sliced = slice_model(artifact).artifact
    assert sliced.config()["num_hidden_layers"] == 5
    assert sliced.directory.bindings["text/layers/4/mlp/down"] == late


def test_a_slice_has_each_window_and_counts_its_own_dense_layers():
    gemma = slice_model(synthetic_artifact("gemma4-31b-gguf", layers=12)).artifact
    assert gemma.config()["layer_types"] == ["sliding_attention"] * 4 + ["full_attention"]
    config = artifact_config(CHECKPOINTS["deepseek_v3"] | {"num_hidden_layers": 8, "first_k_dense_replace": 6})
    sliced = slice_model(random_artifact(config, "bf16")).artifact
    assert (sliced.config()["num_hidden_layers"], sliced.config()["first_k_dense_replace"]) == (5, 4)
    assert "text/layers/4/moe/router" in sliced.directory.bindings
