"""Stops, budgets, calls and grammars give the same pieces with drafts as without."""

import random
from functools import cache

import pytest

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.prompt.messages import parse_conversation
from tests.engine.request.scripted import END, SCHEMA, TOOLS, Model, Wanderer, model
from tests.golden.models import CONFIGS
from tests.support.random_models import random_artifact
from tests.text.samples import VOCABULARY, call, resources

DOCUMENT = '{"name": "Ann", "day": "2024-02-29", "size": 42, "tags": [true]}'
THOUGHT = "One thing and then another, at some length."
NESTED = Grammar("gbnf", 'root ::= "(" ([a-d ]* root?) " "? [a-d]? ")"')
CASES = {
    "stop token": (f"Hello there{END}and more", {}),
    "stop string": ("Hello there, and more", {"stop": ("e, a",)}),
    "limit": (THOUGHT, {"max_new": 11}),
    "prompt only": (THOUGHT, {"max_new": 0}),
    "odds": (f"Hm\n</think>\n\n{THOUGHT}{END}", {"thinking": True, "top_logprobs": 2}),
    "budget": (THOUGHT + END, {"thinking": True, "thinking_budget": 6, "top_logprobs": 0}),
    "one call": (call("ping") * 2, {"tools": TOOLS, "parallel_tool_calls": False}),
    "forced call": (
        f"Hm</think>\n\n{call('ping')}{END}",
        {"tools": TOOLS, "tool_choice": "required", "thinking": True},
    ),
    "schema": (f"{THOUGHT}\n</think>\n\n{DOCUMENT}{END}", {"thinking": True, "json_schema": SCHEMA}),
    "broken schema": (
        f"Hm{END}</think>\n\nSure! {DOCUMENT}",
        {"thinking": True, "json_schema": SCHEMA, "wanders": True},
    ),
    "grammar": (f"Hm\n</think>\n\n(a b(c)x d){END}", {"thinking": True, "grammar": NESTED}),
    "grammar and budget": ("", {"thinking": True, "thinking_budget": 7, "grammar": NESTED, "wanders": True}),
    "schema and budget": ("", {"thinking": True, "thinking_budget": 7, "json_schema": SCHEMA, "wanders": True}),
}


@cache
def drafting(stop_tokens=True):
    made = Model("added", True, stop_tokens)
    options = RuntimeOptions(
        max_context=2048, kv_headroom_mib=0, prefix_cache=True, host_cache_mib=0, speculation=Speculation("dflash")
    )
    artifact = random_artifact({**CONFIGS["qwen35"], "vocab_size": VOCABULARY}, "bf16", drafters=("dflash",))
    made.runtime = Runtime(artifact, options, made.tokenizer.tokenizer_size, make_backend=Wanderer)
    return made


@pytest.mark.parametrize("accuracy", [1, 0.7])
@pytest.mark.parametrize("case", CASES)
def test_drafts_change_no_piece(case, accuracy):
    script, settings = CASES[case]
    drafting().runtime.backend.accuracy = accuracy
    plain, fast = (each.answer(script, seed=3, **settings) for each in (model(), drafting()))
    assert (fast.pieces, fast.reason) == (plain.pieces, plain.reason)
    assert fast.reply.sequence.tokens == plain.reply.sequence.tokens
    assert fast.reply.sequence.acceptance.accepted > 0 or case == "prompt only"


def test_one_round_spans_the_end_of_the_reasoning():
    drafting().runtime.backend.accuracy = 1
    outcome = drafting().answer(f"H</think>\n\n[1]{END}", thinking=True, json_schema={"type": "array"})
    assert (outcome.text, outcome.reply.sequence.acceptance.rounds) == ("[1]", 1)


def test_drafts_stop_where_a_grammar_ends_a_model_without_stop_tokens():
    assert drafting(stop_tokens=False).answer("[1]]]]", json_schema={"const": [1]}).text == "[1]"


@pytest.mark.parametrize("length", range(1, 9))
def test_the_next_turn_resumes_at_the_stop_token_wherever_in_a_round_it_fell(length):
    made = drafting()
    made.runtime.backend.accuracy = 1
    first = made.frontend.prepare_raw([length] * 40, Settings())
    tokens = made.run(first, [*[9] * length, *made.tokenizer.encode(END), 9, 9, 9]).reply.sequence.tokens
    assert len(tokens) == 41 + length
    following = made.run(made.frontend.prepare_raw([*tokens, 7], Settings(max_new=1)), [9])
    assert following.reply.sequence.reused == len(tokens) - (length == 8)


def test_an_edit_is_drafted_from_a_numbered_listing():
    lines = [f"    value_{index * index} = f({index})" for index in range(20)]
    messages = [
        {"role": "user", "content": "Edit it."},
        {"role": "tool", "content": "".join(f"{number:>6}\t{line}\n" for number, line in enumerate(lines, 1))},
    ]
    made, copied = Model("added", True, True), []
    options = RuntimeOptions(max_context=2048, kv_headroom_mib=0, speculation=Speculation("ngram"))
    made.runtime = Runtime(made.artifact, options, made.tokenizer.tokenizer_size, make_backend=Wanderer)
    for copies in (False, True):
        request = Frontend(resources().get, ngram=copies).prepare(parse_conversation(messages), Settings())
        reply = made.run(request, "\n".join(lines) + END).reply
        copied.append(reply.sequence.acceptance.accepted / (len(reply.sequence.tokens) - len(request.prompt.token_ids)))
    assert copied[0] < 0.5 < 0.85 < copied[1]


def allowed(mask):
    bits = int.from_bytes(mask.tobytes(), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


@pytest.mark.parametrize("seed", range(6))
def test_masks_along_drafts_are_those_of_a_matcher_that_takes_them_and_leave_no_trace(seed):
    start, chance = model().prepare(json_schema=SCHEMA, thinking=True).matcher, random.Random(seed)
    path, plain = model().tokenizer.encode("Hm</think>\n"), start.fresh()
    masks = []
    while not (masks and plain.satisfied):
        masks += plain.masks([])
        if len(path) < len(masks):
            path.append(chance.choice(allowed(masks[-1])))
        plain.take(path[len(masks) - 1])
    masks += plain.masks([])
    matcher, at = start.fresh(), 0
    while at < len(path):
        right = min(chance.randint(0, 6), len(path) - at)
        drafts = path[at : at + right] + [chance.choice([*allowed(masks[at + right]), 5, 10**6])] * 2
        foreseen = matcher.masks(drafts)
        assert list(map(allowed, foreseen[: right + 1])) == list(map(allowed, masks[at : at + right + 1]))
        assert all(token in allowed(mask) for token, mask in zip(drafts, foreseen[:-1], strict=False))
        for token in path[at : at + right + 1]:
            matcher.take(token)
            at += 1
            assert allowed(matcher.mask()) == allowed(masks[at])
    assert matcher.satisfied


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_masks_in_parallel_are_those_of_each_matcher_alone(count):
    """The matchers stand at different places, some where the output may end and some where it must."""
    texts = [
        ({"json_schema": SCHEMA}, '{"name": "Ann", "size": 42}'),
        ({"tools": TOOLS, "parallel_tool_calls": True, "tool_choice": "required"}, call("ping") + "\n" + call("ping")),
        ({"grammar": NESTED}, "(a b(c) d)"),
    ]
    requests, expected = [], []
    for settings, text in texts:
        start, path = model().prepare(thinking=False, **settings).matcher, model().tokenizer.encode(text)
        plain = start.fresh()
        masks = [plain.mask(), *(plain.take(token) or plain.mask() for token in path)]
        for at in range(len(path) + 1):
            requests.append((start.fresh(), path[at : at + count]))
            for token in path[:at]:
                requests[-1][0].take(token)
            expected.append([mask.tolist() for mask in masks[at : at + count + 1]])
    assert [[mask.tolist() for mask in found] for found in start.masks_of(requests)] == expected


def test_a_draft_that_breaks_the_matcher_is_only_forbidden():
    matcher = model().prepare(json_schema={"const": [1, 2]}, thinking=False).matcher.fresh()
    opening, one = model().tokenizer.encode("[1")
    matcher.take(opening)
    mask = matcher.masks([])[0]
    matcher._mask = ~mask | mask  # As if the library had allowed what it then cannot take.
    assert len(matcher.masks([opening, one])) == 1
    matcher.take(one)
    assert model().tokenizer.encode(",")[0] in allowed(matcher.masks([])[0])
