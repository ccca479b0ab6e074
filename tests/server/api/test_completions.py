import json

import pytest
from openai.types import Completion

from tests.server.support.openai_client import client_of, post, refusal, streamed

PATH = "/v1/completions"


def complete(server, **body):
    return Completion.model_validate_json(post(server, PATH, **body).text, strict=True)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_official_client_completes_with_no_template_and_no_reasoning(server):
    server.say("<think>\nHm.\n</think>\n\nYes. END no")
    completions = client_of(server).completions
    reply = completions.create(model="any", prompt="Once", stop=" END")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("<think>\nHm.\n</think>\n\nYes.", "stop")
    assert (server.prompts, reply.usage.prompt_tokens) == (["Once"], len(server.tokenizer.encode("Once")))
    options = {"include_usage": True}
    *chunks, usage = completions.create(model="any", prompt="Once", stop=" END", stream=True, stream_options=options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert usage.usage.completion_tokens == reply.usage.completion_tokens == usage.timings["predicted_n"]


def test_prompts_of_text_and_ids_are_echoed_prompt_by_prompt(server):
    server.say("!")
    ids = server.tokenizer.encode("one")
    for prompt, texts in [
        (ids, ["one"]),
        ([*ids, " two"], ["one two"]),
        (["a", ids, ["b", *ids]], ["a", "one", "bone"]),
    ]:
        expected = [f"{text}!" for text in texts for _ in range(2)]
        reply = complete(server, prompt=prompt, echo=True, n=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        joined = [""] * len(expected)
        for chunk in streamed(server, PATH, prompt=prompt, echo=True, n=2):
            joined[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
        assert joined == expected
    assert reply.usage.prompt_tokens == 2 + 2 * len(ids)


def test_logprobs_spell_parts_of_characters_and_give_offsets(server):
    server.say([*"aé", "b"])
    logprobs = complete(server, prompt="xy", logprobs=0, max_tokens=4).choices[0].logprobs
    assert logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert logprobs.text_offset == [2, 3, 3, 4]
    assert logprobs.top_logprobs == [
        dict([pair]) for pair in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]
    chunks = streamed(server, PATH, prompt="xy", logprobs=0, max_tokens=4)
    found = [part for chunk in chunks if (part := chunk["choices"][0]["logprobs"])]
    assert [offset for part in found for offset in part["text_offset"]] == logprobs.text_offset


def test_a_schema_binds_a_raw_completion(server):
    assert json.loads(complete(server, prompt="a", json_schema={"const": [1]}, max_tokens=99).choices[0].text) == [1]


@pytest.mark.parametrize("path", [PATH, "/completion"])
@pytest.mark.parametrize(
    "prompt", [None, "", [], [[]], [-1], [10**9], [True], [1, [2]], [{"prompt_string": "a"}], ["a"] * 129]
)
def test_a_bad_prompt_is_refused(server, path, prompt):
    assert refusal(server, path, prompt=prompt)["type"] == "invalid_request_error"


@pytest.mark.parametrize("path", [PATH, "/completion"])
def test_overflow_of_any_prompt_comes_before_the_stream(server, path):
    error = refusal(server, path, prompt=[[1], [1] * 5000], stream=True)
    assert (error["code"], server.prompts) == ("context_length_exceeded", [])
