"""Sampling changes, and reasoning is cut short, at exactly the right token, with drafts or without."""

from dataclasses import replace
from functools import cache

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request import checkpoints
from ninfer_cli.engine.request.reply import Reply
from ninfer_cli.engine.request.settings import Settings, settings_for
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.output import loops
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from tests.engine.request.scripted import END, TOOLS, Model, Wanderer, model
from tests.golden.models import CONFIGS
from tests.support.random_models import random_artifact
from tests.text.samples import VOCABULARY, token

CLOSE = DEFAULT_SYNTAX.budget_notice
drafts = pytest.mark.parametrize("accuracy", [None, 1, 0.6])


class Recorder(Wanderer):
    """Notes the sampling with which each position was last drawn."""

    def _sample(self, slot, tokens, mask):
        self.used[len(tokens)] = slot.sampling
        return super()._sample(slot, tokens, mask)


@cache
def recording(speculates, opens):
    made = Model("added", True, True, opens)
    speculation = Speculation("dflash") if speculates else None
    options = RuntimeOptions(max_context=2048, kv_headroom_mib=0, host_cache_mib=0, speculation=speculation)
    artifact = random_artifact({**CONFIGS["qwen35"], "vocab_size": VOCABULARY}, "bf16", drafters=("dflash",))
    made.runtime = Runtime(artifact, options, made.tokenizer.tokenizer_size, make_backend=Recorder)
    return made


def answer(script, accuracy, opens=True, **settings):
    made = recording(accuracy is not None, opens)
    made.runtime.backend.accuracy, made.runtime.backend.used = accuracy or 0, {}
    outcome = made.answer(script, **{"thinking": True, **settings})
    outcome.used = made.runtime.backend.used
    return outcome


def sampled_where(outcome, condition):
    """The text of the tokens whose sampling met a condition."""
    tokens = outcome.reply.sequence.tokens
    chosen = [one for at, one in enumerate(tokens) if at in outcome.used and condition(outcome.used[at])]
    return model().tokenizer.decode(chosen)


def is_cool(sampling):
    return sampling.temperature == 0.2


@drafts
@pytest.mark.parametrize(
    ("before", "after", "opens"),
    [
        ("Let me see.\n</think>", "\n\nIt is four.", True),
        ("Is `</think>` a tag?</think>X", " it is.", True),
        ("<think>\nHm, well.\n</think>", "\n\nFour.", False),
    ],
)
def test_the_answer_is_sampled_in_its_own_way(before, after, opens, accuracy):
    script = [*model().tokenizer.encode(before), *model().tokenizer.encode(after + END)]
    outcome = answer(script, accuracy, opens, post_thinking={})
    assert sampled_where(outcome, is_cool) == after + END
    assert not outcome.reply.sequence.pause_after


@drafts
def test_a_marker_in_several_tokens_ends_the_reasoning_too(accuracy, monkeypatch):
    tokenizer = recording(accuracy is not None, True).tokenizer
    monkeypatch.setattr(tokenizer, "syntax", replace(DEFAULT_SYNTAX, think_close="</thought>"))
    script = [*tokenizer.encode("Hm, </though.\n</thought>"), *tokenizer.encode(f"Four.{END}")]
    assert sampled_where(answer(script, accuracy, post_thinking={}), is_cool) == f"Four.{END}"


@drafts
def test_an_answer_after_a_budget_is_sampled_so_too_and_one_without_reasoning_is_not(accuracy):
    assert sampled_where(answer(f"123456{END}", accuracy, post_thinking={}, thinking_budget=3), is_cool) == f"456{END}"
    for opens in (False, True):
        outcome = answer(f"Four{END}", accuracy, opens, post_thinking={}, thinking=not opens)
        assert (outcome.text, sampled_where(outcome, is_cool)) == ("Four", "")
        assert not outcome.reply.sequence.pause_after


def test_a_plain_request_runs_in_one_stretch():
    reply = Reply(model().runtime, model().prepare(max_new=900))
    assert (reply.sequence.limit, reply.sequence.pause_after) == (900, set())
    reply.cancel()


def test_the_answer_keeps_what_post_thinking_does_not_name():
    asked = {"top_p": 0.5, "seed": 7, "tool_choice": "none", "post_thinking": {"top_k": 3}}
    request = model().prepare(TOOLS, **asked).with_seed(9)
    kept = request.answer_sampling
    assert (kept.temperature, kept.top_k, kept.top_p, kept.seed, kept.presence_penalty) == (0.2, 3, 0.5, 9, 0)
    assert kept.biases == request.sampling.biases != ()
    assert model().prepare(post_thinking={"seed": 1}, seed=7).with_seed(9).answer_sampling.seed == 3
    assert model().prepare(post_thinking={}, temperature=0.1).answer_sampling.temperature == 0.1
    assert model().prepare(post_thinking={"temperature": 1}, greedy=True).answer_sampling is None


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, {"temperature": 0.5, "top_k": 3}),
        ({"post_thinking": {"top_k": 9}}, {"temperature": 0.5, "top_k": 9}),
        ({"post_thinking": False}, False),
        ({"temperature": 0}, False),
    ],
)
def test_a_request_beats_the_flags(asked, expected):
    assert settings_for(asked, {"post_thinking": {"temperature": 0.5, "top_k": 3}}).post_thinking == expected


@drafts
def test_stop_tokens_are_banned_for_exactly_min_tokens(accuracy):
    outcome = answer(f"123456789{END}", accuracy, thinking=False, min_tokens=5)
    assert sampled_where(outcome, lambda sampling: (token(END), -10_000) in sampling.biases) == "12345"


@pytest.fixture
def short_loops(monkeypatch):
    monkeypatch.setattr(checkpoints, "LOOP_CHECK_TOKENS", 16)
    monkeypatch.setattr(loops, "PERIODIC_CHARACTERS", 24)
    monkeypatch.setattr(loops, "MAX_PERIOD", 4)


LOOP = "0123456789" + "12" * 19
"""It is periodic for long enough at the third check."""


@drafts
@pytest.mark.usefixtures("short_loops")
@pytest.mark.parametrize(
    ("settings", "reasoning", "text", "reason"),
    [
        ({"reasoning_loop": "stop"}, LOOP, "", "output-limit"),
        ({"reasoning_loop": "conclude"}, LOOP + CLOSE, "4", "stop-token"),
        ({"reasoning_loop": "conclude", "max_new": 55}, LOOP, "", "output-limit"),
        ({"reasoning_loop": "conclude", "thinking_budget_message": "."}, LOOP + ".\n", "4", "stop-token"),
        ({"reasoning_loop": "conclude", "grammar": Grammar("choice", ("7",))}, LOOP + CLOSE, "7", "stop-token"),
        ({}, LOOP + "4", "", "stop-token"),
    ],
)
def test_a_loop_is_stopped_or_concluded(settings, reasoning, text, reason, accuracy):
    outcome = answer(f"{LOOP}4{END}", accuracy, **settings)
    assert (outcome.reasoning, outcome.text, outcome.reason) == (reasoning, text, reason)


@pytest.mark.usefixtures("short_loops")
def test_an_answer_may_repeat_itself():
    assert answer(f"Hm\n</think>\n\n{LOOP * 2}{END}", None, reasoning_loop="stop").text == LOOP * 2


@pytest.mark.parametrize(
    ("message", "notice"), [(" Enough.", " Enough.\n"), ("\nSo:\n</think>\n", "\nSo:\n"), ("", "\n")]
)
def test_the_words_at_the_budget_can_be_chosen(message, notice):
    outcome = answer(f"123456{END}", None, thinking_budget=3, thinking_budget_message=message)
    assert (outcome.reasoning, outcome.text) == ("123" + notice, "456")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"thinking_budget_message": "</think> Yes"}, "no text after </think>"),
        ({"thinking_budget_message": "a" * 4097}, "at most 4,096 characters"),
        ({"post_thinking": {"top_p": 2}}, "post-thinking-top-p must be a number from 0 to 1"),
        ({"post_thinking": {"temperature": float("nan")}}, "post-thinking-temperature must be"),
        ({"post_thinking": {"stop": 1}}, "post-thinking has no 'stop'"),
    ],
)
def test_bad_settings_are_named(settings, complaint):
    with pytest.raises(NinferError, match=complaint):
        Settings(**settings)
