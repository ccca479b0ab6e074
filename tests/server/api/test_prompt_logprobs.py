"""`echo` with `logprobs`, and `prompt_logprobs`, on a model that really computes its scores."""

from contextlib import closing

import numpy as np
import pytest

from ninfer_cli.ops.reference import ReferenceBackend
from ninfer_cli.server.api.common import prompt_logprobs
from tests.server.support.openai_client import CHAT, client_of, post, refusal, streamed
from tests.server.support.served import HELLO, Served
from tests.support.scores import log_softmax

PATH = "/v1/completions"
TEXT = "Köln, <|im_start|>x"


@pytest.fixture(scope="module")
def real():
    with closing(Served(context=512, make_backend=ReferenceBackend)) as served:
        yield served


def expected_logs(served, ids):
    return log_softmax(served.runtime.logits(ids)[:-1, : served.tokenizer.tokenizer_size])


def test_an_echo_scores_each_prompt_before_any_sampling_setting(real):
    prompts = [real.tokenizer.encode(text) for text in (TEXT, "a", "b c " * 80)]
    meddling = {"temperature": 0.3, "presence_penalty": 2, "logit_bias": {"5": 10}}
    reply = client_of(real).completions.create(
        model="any", prompt=prompts, echo=True, logprobs=2, max_tokens=0, **meddling
    )
    for ids, choice in zip(prompts, reply.choices, strict=True):
        logs, got = expected_logs(real, ids), choice.logprobs
        assert got.token_logprobs[0] is got.top_logprobs[0] is None
        assert got.token_logprobs[1:] == pytest.approx(logs[np.arange(len(logs)), ids[1:]], abs=1e-4)
        assert [max(top.values()) for top in got.top_logprobs[1:]] == pytest.approx(logs.max(1), abs=1e-4)
    first = reply.choices[0]
    assert first.text == TEXT
    for token, offset in zip(first.logprobs.tokens, first.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or TEXT.startswith(token, offset)


def test_a_stop_token_has_its_entry_as_harnesses_drop_the_last(real):
    [stop] = real.tokenizer.encode("<|im_end|>")
    body = {"prompt": "123", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {str(stop): 100}}
    [choice] = post(real, PATH, **body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("123", ["1", "2", "3", "<|im_end|>"])


def test_a_stream_has_the_same_echo(real):
    body = {"prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 3, "temperature": 0}
    [whole] = post(real, PATH, **body).json()["choices"]
    chunks = [chunk["choices"][0] for chunk in streamed(real, PATH, **body)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for chunk in chunks if chunk["logprobs"] for value in chunk["logprobs"][name]] == values


def test_vllms_field_gives_ranks_in_completions_and_chat(real):
    text = post(real, "/apply-template", messages=HELLO).json()["prompt"]
    ids = real.tokenizer.encode(text)
    completion = post(real, PATH, prompt=ids, prompt_logprobs=2, max_tokens=1).json()["choices"][0]
    chat = post(real, CHAT, messages=HELLO, prompt_logprobs=2, max_tokens=1).json()
    assert completion["logprobs"] is None
    for first, *rest in (completion["prompt_logprobs"], chat["prompt_logprobs"]):
        assert first is None
        for entries, token, row in zip(rest, ids[1:], expected_logs(real, ids), strict=True):
            order = np.argsort(-row).tolist()
            assert {int(id): each["rank"] for id, each in entries.items()} == {
                id: order.index(id) + 1 for id in (token, *order[:2])
            }
            assert entries[str(token)]["logprob"] == pytest.approx(row[token], abs=1e-4)


def test_limits(real, monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "MAX_VALUES", 20)
    assert refusal(real, PATH, prompt="123456", echo=True, logprobs=3)["param"] == "logprobs"
    assert refusal(real, PATH, prompt="a", prompt_logprobs=21)["param"] == "prompt_logprobs"
    assert refusal(real, PATH, prompt="a", prompt_logprobs=1, stream=True)["param"] == "prompt_logprobs"
