"""Masks are computed while a pass's layers run, and give the tokens that a sequence alone would get."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from ninfer_cli.engine.request.batcher import Batcher
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import NOT_FINITE, Sampling
from ninfer_cli.text.grammar import matcher as matchers
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.grammar.schemas import GrammarError
from tests.engine.request.scripted import SCHEMA, TOOLS, Wanderer, model
from tests.engine.toys import Toy, following, toy_runtime
from tests.golden.models import CONFIGS
from tests.support.backends import finish
from tests.support.matchers import RuleMatcher
from tests.support.random_models import random_artifact
from tests.text.samples import VOCABULARY

GREEDY = Sampling()
LETTERS = Grammar("gbnf", 'root ::= [a-d]{30} ("(" root ")")?')
KINDS = [
    {"json_schema": SCHEMA},
    {"json_schema": SCHEMA, "thinking": True, "thinking_budget": 5, "top_logprobs": 2},
    {"json_schema": SCHEMA, "thinking": True, "thinking_budget": 9, "post_thinking": {"temperature": 0.5}},
    {"tools": TOOLS, "tool_choice": "required"},
    {"grammar": LETTERS, "min_tokens": 3},
]


def counting_matcher():
    """It allows only 2 at first, and then only the id after the last."""
    matcher = RuleMatcher(lambda drafts: [np.array([2 << [1, *matcher.taken][-1]] + [0] * 99, np.uint32)])
    matcher.taken = []
    matcher.expect = matcher.taken.append
    return matcher


def test_a_pass_begins_before_the_token_that_its_mask_depends_on_is_read():
    class Watched(Toy):
        def submit_constrained(self, *arguments):
            self.events.append("layers")
            return super().submit_constrained(*arguments)

    with toy_runtime(kind=Watched, slots=2) as runtime:
        matcher = counting_matcher()
        free, guided = runtime.add([6], GREEDY, 9), runtime.add([5], GREEDY, 4, matcher=matcher)
        runtime.step()
        matcher.taken.append(guided.tokens[-1])
        del runtime.backend.events[:]
        runtime.step()
        assert runtime.backend.events == ["layers", [1, 1], "layers", "read", [1, 1]]
        finish(runtime, free, guided)
    assert guided.tokens == [5, 2, 3, 4, 5]
    assert free.tokens[-1] == following(free.tokens[:-1])


def test_a_matcher_is_not_told_of_scores_that_are_not_finite():
    with toy_runtime() as runtime:
        runtime.backend.rule = lambda tokens: NOT_FINITE if len(tokens) == 3 else 7
        matcher = RuleMatcher(lambda drafts: [np.full(100, 2**32 - 1, np.uint32)])
        assert finish(runtime, runtime.add([5], GREEDY, 9, matcher=matcher)) == [[7, 7, NOT_FINITE]]
    assert matcher.expected == [7]


@pytest.fixture(scope="module", params=[None, Speculation("mtp")], ids=["plain", "drafts"])
def batcher(request):
    artifact = random_artifact({**CONFIGS["qwen35"], "vocab_size": VOCABULARY}, "bf16", drafters=("mtp",))
    options = RuntimeOptions(max_context=2048, kv_headroom_mib=0, slots=len(KINDS), speculation=request.param)
    with closing(Runtime(artifact, options, model().tokenizer.tokenizer_size, make_backend=Wanderer)) as runtime:
        runtime.backend.wanders = True
        yield Batcher(runtime)


def started(batcher, kinds, max_new=40):
    prepare = partial(model().prepare, thinking=False, max_new=max_new)
    generations = [Generation(batcher, prepare(**kind, seed=seed)) for seed, kind in enumerate(kinds)]
    for generation in generations:
        next(generation.chunks())
    return generations


def test_replies_in_a_batch_are_those_of_each_alone_whoever_leaves_it(batcher):
    *others, cancelled = started(batcher, [*KINDS[:-1], KINDS[0]])
    cancelled.cancel()
    others += started(batcher, KINDS[-1:])
    for generation in others:
        generation.read()
        alone = model().run(generation._request, [], wanders=True)
        assert generation.token_ids == [token for piece in alone.pieces for token in piece.token_ids]
        assert (generation.text, generation.finish_reason) == (alone.text, alone.reason)
    assert not batcher.runtime.sequences()


def test_a_grammar_that_fails_gives_no_unmasked_token_and_ends_only_its_reply(batcher, monkeypatch):
    sound, failing = started(batcher, [KINDS[1], KINDS[-1]])
    monkeypatch.setattr(matchers, "MAX_MASK_SECONDS", -1)
    next(sound.chunks())
    batcher.run_until(lambda: len(sound._stream.unread) > 3)
    monkeypatch.undo()
    with pytest.raises(GrammarError, match="so ambiguous"):
        failing.read()
    assert set(failing.text) <= set("abcd")
    assert sound.read() == model().run(sound._request, [], wanders=True).text
