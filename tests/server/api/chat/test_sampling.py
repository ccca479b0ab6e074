"""Sampling fields, on a model that really computes its scores."""

import math
from contextlib import closing

import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.reference import ReferenceBackend
from tests.server.support.openai_client import chat, client_of, post
from tests.server.support.served import HELLO, Served

PLAIN = {"enable_thinking": False, "temperature": 1, "top_p": 1, "top_k": 0, "presence_penalty": 0, "seed": 1}


@pytest.fixture(scope="module")
def real():
    with closing(Served(context=256, make_backend=ReferenceBackend)) as served:
        yield served


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def test_choices_differ_and_each_is_that_of_its_seed(real):
    three = texts(chat(real, **PLAIN, n=3, max_tokens=4))
    assert len(set(three)) == 3
    assert texts(chat(real, **PLAIN | {"seed": 3}, max_tokens=4)) == three[2:]


def test_logprobs_spell_the_answer_streamed_or_not(real):
    asked = {"logprobs": True, "top_logprobs": 3, "max_tokens": 5}
    (choice,) = client_of(real).chat.completions.create(model="any", messages=HELLO, extra_body=PLAIN, **asked).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    for entry in entries:
        best = [other.logprob for other in entry.top_logprobs]
        assert (len(best), best) == (3, sorted(best, reverse=True))
        assert entry.logprob <= best[0]
        assert sum(map(math.exp, best)) < 1
    for stream in (False, True):
        again = chat(real, stream=stream, **PLAIN, **asked).choices[0].logprobs.content
        assert [entry.logprob for entry in again] == pytest.approx([entry.logprob for entry in entries], abs=1e-4)


def test_a_bias_multiplies_the_logprobs_by_its_exponential(real):
    def first_logprobs(**body):
        reply = chat(real, **PLAIN, top_logprobs=3, max_tokens=1, **body)
        return {other.id: other.logprob for other in reply.choices[0].logprobs.content[0].top_logprobs}

    plain = first_logprobs()
    best, second, _ = plain
    biased = first_logprobs(logit_bias={str(second): 2})
    assert biased[second] - biased[best] == pytest.approx(plain[second] - plain[best] + 2, abs=1e-3)
    assert best not in first_logprobs(logit_bias=[[best, False]])
    assert post(real, "/completion", prompt="a", n_predict=3, logit_bias=[["z", 100]]).json()["content"] == "zzz"
    assert texts(chat(real, **PLAIN, max_tokens=3, logit_bias={"z": 100})) == ["zzz"]


def test_min_tokens_holds_off_stop_tokens_and_stop_strings(real):
    def answer(**fields):
        reply = chat(real, **PLAIN, min_tokens=3, max_tokens=9, **fields)
        return texts(reply)[0], reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert answer(logit_bias={"<|im_end|>": 100, "z": 50}) == ("zzz", 4, "stop")
    assert answer(logit_bias={"y": 100, "z": 50}, stop_token_ids=real.tokenizer.encode("y")) == ("zzz", 4, "stop")
    assert answer(logit_bias={"z": 100}, stop="z") == ("zzz", 4, "stop")
    assert answer(logit_bias={"z": 100}, stop="zz") == ("zz", 4, "stop")
    assert answer(logit_bias={"<|im_end|>": 100}, guided_regex="7+") == ("777", 4, "stop")
    assert answer(guided_choice=["z"]) == ("z", 2, "stop")


@pytest.mark.slow
def test_a_seed_gives_the_same_text_with_drafts_across_changes_of_sampling(real):
    fields = {"temperature": 2, "top_k": 0, "top_p": 1, "presence_penalty": 0, "seed": 0, "max_tokens": 60}
    fields |= {"logit_bias": {"7": 60, "8": 55, "</think>": 54, "<|im_end|>": 59}}
    fields |= {"min_tokens": 45, "post_thinking": {"temperature": 0.7, "seed": 5}}
    ngram = {"speculation": Speculation("ngram", ngram_min_match=4)}
    with closing(Served(context=256, make_backend=ReferenceBackend, runtime=ngram)) as drafting:
        plain, fast = (post(each, "/v1/chat/completions", messages=HELLO, **fields).json() for each in (real, drafting))
    assert fast["choices"] == plain["choices"]
    assert (
        0 < plain["usage"]["completion_tokens_details"]["reasoning_tokens"] < 45 < plain["usage"]["completion_tokens"]
    )
    assert fast["timings"]["draft_n_accepted"] > 0


def test_min_tokens_must_fit(real):
    refusal = real.http.post("/completion", json={"prompt": "a", "n_predict": 2, "min_tokens": 3})
    assert (refusal.status_code, "limit of 2 tokens" in refusal.text) == (400, True)


def test_tokens_that_a_schema_rules_out_leave_the_json_finite(real):
    reply = chat(real, **PLAIN, top_logprobs=20, max_tokens=2, json_schema={"const": 7})
    assert all(other.logprob >= -9999 for other in reply.choices[0].logprobs.content[0].top_logprobs)


def test_the_repetition_penalty_has_the_window_that_goes_with_its_name(real):
    def best(**body):
        prompt = [*range(4, 120), *[3] * 70]
        reply = post(real, "/completion", prompt=prompt, n_predict=1, n_probs=20, temperature=0, **body).json()
        return [entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]]

    whole, windowed = best(repetition_penalty=2), best(repeat_penalty=2)
    assert whole != pytest.approx(windowed, abs=1e-2)
    assert best(repeat_penalty=2, repeat_last_n=-1) == pytest.approx(whole, abs=1e-4)
    assert best(repeat_penalty=1, repetition_penalty=2) == pytest.approx(whole, abs=1e-4)
    assert best(repetition_penalty=2, repeat_last_n=64) == pytest.approx(windowed, abs=1e-4)
    assert best(repeat_penalty=2, repeat_last_n=0) == pytest.approx(best(), abs=1e-4)
    for body in ({"repeat_penalty": 0}, {"repeat_last_n": -2}, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}):
        assert real.http.post("/completion", json={"prompt": "a", **body}).status_code == 400
