"""No body gets a 5xx, on any of the routes that share these fields."""

import json

import pytest

from tests.server.support.agents import mutants
from tests.server.support.openai_client import CHAT, ROUND, TOOLS, post
from tests.server.support.served import events

COMMON = {
    "max_tokens": 2,
    "n": 1,
    "stream": True,
    "stream_options": {"include_usage": True},
    "seed": 1,
    "stop": ["a"],
    "temperature": 1,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0,
    "logit_bias": [[1, 2]],
    "stop_token_ids": [3],
    "samplers": [],
    "best_of": 1,
    "timings_per_token": True,
    "response_format": {"type": "text", "schema": {}},
}
CONVERSATION = {
    "messages": [{"role": "system", "name": "a", "content": [{"type": "text", "text": "a"}]}, *ROUND],
    "tools": TOOLS[:2],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "write"}]}},
    "chat_template_kwargs": {"enable_thinking": True, "other": 1},
    "reasoning": {"effort": "low", "max_tokens": 4},
    "top_logprobs": 1,
}
BODIES = {
    CHAT: COMMON | CONVERSATION,
    "/apply-template": CONVERSATION,
    "/v1/completions": COMMON | {"prompt": ["a", [1, "b"]], "logprobs": 1, "json_schema": {"enum": [1, 2]}},
    "/completion": COMMON | {"prompt": [1, "b"], "n_probs": 1, "response_fields": ["timings/cache_n"]},
    "/tokenize": {"content": "a", "with_pieces": True, "add_special": True, "parse_special": False},
    "/detokenize": {"tokens": [1, 2]},
}


@pytest.mark.parametrize("path", BODIES)
def test_a_mutated_body_is_answered_or_refused_in_one_line(server, path):
    post(server, path, **BODIES[path])
    statuses = set()
    for body in mutants(BODIES[path], 5 * len(BODIES[path]) + 10):
        response = server.http.post(path, content=json.dumps(body))
        statuses.add(response.status_code)
        assert response.status_code in (200, 400), (body, response.text)
        if response.status_code == 400:
            assert "\n" not in response.json()["error"]["message"]
        elif response.headers["content-type"].startswith("text/event-stream"):
            assert not any("error" in data for _, data in events(response.text)), body
    assert statuses == {200, 400}
