"""Histories that agents send hit the cache, on a real hybrid model, and are answered as they would be cold."""

import json
from contextlib import closing

import pytest

from ninfer_cli.ops.reference import ReferenceBackend
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from tests.server.support.served import Served

TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"properties": {"at": {"type": "integer"}}}}}]
OPENING = len("<|im_start|>assistant\n<think>\n") // 3
"""More tokens than open a reply. The next prompt spells them differently."""


@pytest.fixture(scope="module")
def server():
    with closing(Served(slots=2, make_backend=ReferenceBackend)) as served:
        yield served


@pytest.fixture
def ask(server):
    """Gives the tokens in the prompt, and those that were cached."""
    answered = {"thinking_budget": 2, "max_tokens": len(server.tokenizer.encode(DEFAULT_SYNTAX.budget_spent)) + 5}

    def post(body):
        return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    def ask(messages, check=False, **fields):
        body = {"messages": messages, "temperature": 0, "ignore_eos": True, "max_tokens": 2, **fields}
        body |= {**answered, "logprobs": True, "top_logprobs": 3, "temperature": 1, "top_k": 1} if check else {}
        warm = post(body)
        if check:
            cold = post(body | {"cache_prompt": False})
            assert cold["timings"]["cache_n"] == 0
            assert warm["choices"][0]["message"] == cold["choices"][0]["message"]
            assert logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-3) != []
        return warm["usage"]["prompt_tokens"], warm["usage"]["prompt_tokens_details"]["cached_tokens"]

    return ask


def logprobs(reply):
    return [best["logprob"] for token in reply["choices"][0]["logprobs"]["content"] for best in token["top_logprobs"]]


def said(role, content):
    return {"role": role, "content": content}


def chat(ask, subject, turns):
    """A conversation that has been asked turn by turn, with its last reply, and the length of its last prompt."""
    history = [said("system", f"Talk of {subject}. " * 5)]
    for turn in range(turns):
        history.append(said("user", f"Question {turn} on {subject}?"))
        length, _ = ask(history)
        history.append(said("assistant", f"Answer {turn}."))
    return history, length


def test_each_tool_round_prefills_only_the_last_reply_and_the_new_result(ask):
    history = [said("user", "List them all.")]
    first = previous = ask(history, tools=TOOLS)[0]
    for round in range(30):
        call = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": json.dumps({"at": round})}}
        history += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": f"f{round}"},
        ]
        length, cached = ask(history, check=round == 29, tools=TOOLS)
        assert cached >= previous - OPENING, round
        previous = length
    # A new question makes the template drop the empty reasoning of every round, so only the first turn still matches.
    _, cached = ask([*history, said("assistant", "Done."), said("user", "Again.")], check=True, tools=TOOLS)
    assert cached >= first - OPENING


def test_a_request_for_a_title_does_not_displace_a_chat(ask):
    history, length = chat(ask, "ships", 5)
    ask([said("user", "Write a short title for a chat about ships and the sea.")])
    _, cached = ask([*history, said("user", "And then?")], check=True)
    assert cached >= length - OPENING


def test_a_late_system_message_moves_no_earlier_token(ask):
    history, length = chat(ask, "trains", 5)
    _, cached = ask([*history, said("system", "Be brief."), said("user", "And then?")], check=True)
    assert cached >= length - OPENING


def test_a_changed_billing_header_hits_in_full(server):
    def post(header):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={header};", "8" * 200)]
        body = {"system": system, "messages": [said("user", "Hello")], "temperature": 0, "max_tokens": 4}
        return server.http.post("/v1/messages", json=body).raise_for_status().json()

    cold, warm = post("1a2b3"), post("4c5d6")
    opener = server.tokenizer.encode("<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert warm["usage"]["input_tokens"] <= len(opener) < 200 <= cold["usage"]["input_tokens"]
    assert warm["content"] == cold["content"]


def test_a_new_conversation_shares_the_system_prompt(ask):
    system = said("system", "7" * 300)
    ask([system, said("user", "One")])
    _, cached = ask([system, said("user", "Two")], check=True)
    assert cached >= 300
