"""What the server tells of itself, its defaults, and its logs."""

import json
import logging
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ninfer_cli.engine.request.settings import settings_for
from ninfer_cli.model.families.qwen35 import QWEN35_PRESETS
from ninfer_cli.text.prompt.sandbox import Program
from ninfer_cli.text.prompt.template import ChatTemplate
from tests.server.support.served import GENERATING, HELLO
from tests.support.tiny_model import NATIVE_CONTEXT
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


def test_models_and_props_give_the_context_being_served(server):
    [model] = server.http.get("/v1/models").json()["data"]
    assert model == server.http.get("/v1/models/tiny").json()
    assert {model[key] for key in ("max_model_len", "context_window", "context_length")} == {4096}
    assert (model["meta"]["n_ctx"], model["meta"]["n_ctx_train"]) == (4096, NATIVE_CONTEXT)
    props = server.http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (4096, 4)


def test_the_index_lists_every_protocol_s_routes(server):
    assert {f"POST {path}" for path in GENERATING} <= set(server.http.get("/v1").json()["routes"])


@pytest.mark.parametrize(("source", "temperature"), [("<think>", 1.0), ("Answer:", 0.7), ("{{ 1 / 0 }}", 0.7)])
def test_props_give_the_preset_that_a_chat_would_get(server, monkeypatch, source, temperature):
    template = ChatTemplate(Program(source, "t"), server.tokenizer)
    monkeypatch.setattr(server.server.readiness.serving._frontend, "template", template)
    assert server.http.get("/props").json()["default_generation_settings"]["params"]["temperature"] == temperature


def test_overflow_is_worded_as_agents_expect_and_comes_before_any_stream(server):
    body = {"model": "m", "messages": [{"role": "user", "content": "7" * 5000}], "stream": True}
    tokens = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    openai, anthropic = (server.http.post(path, json=body) for path in (CHAT, "/v1/messages"))
    assert (openai.status_code, openai.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 4096 tokens" in openai.text
    assert anthropic.json()["error"]["message"] == f"prompt is too long: {tokens} tokens > 4096 maximum"


def test_slots_show_a_running_request(server):
    server.say("ab " * 100)
    with server.paused() as allow, closing(server.post_and_hold(CHAT, {"messages": HELLO})):
        server.wait_until(lambda stats: stats["requests"]["waiting"])
        allow(5)
        [slot] = eventually(lambda: [slot for slot in server.http.get("/slots").json() if slot.get("n_decoded")])
        assert server.http.get("/v1/load").json()["requests"] == {"running": 1, "waiting": 0}
    assert slot["is_processing"]
    assert slot["n_prompt_tokens"] == len(server.tokenizer.encode(server.prompts[0]))
    eventually(lambda: not any(slot["is_processing"] for slot in server.http.get("/slots").json()))


def test_counters_and_logs_agree_with_usage_and_keep_secrets(serve, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "ninfer")
    server = serve(api_key="secret-key", request_log=tmp_path / "log.jsonl", model_id="org/name")
    server.http.headers["authorization"] = "Bearer secret-key"
    server.say("</think>\n\nA secret answer, secret stop")
    body = {"messages": [{"role": "user", "content": "a secret " * 40}], "stop": "secret stop", "model": "secret"}
    responses = [server.http.post(f"{CHAT}?key=secret", json=body) for _ in range(2)]
    responses.append(server.http.post(CHAT, json={"messages": [{"role": "secret"}]}))
    usages = [response.json()["usage"] for response in responses[:2]]
    prompt, output = (sum(usage[f"{kind}_tokens"] for usage in usages) for kind in ("prompt", "completion"))
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0

    assert server.stats()["counters"] == {
        "requests": 2,
        "requests_failed": 0,
        "requests_rejected": 1,
        "requests_cancelled": 0,
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "prefilled_tokens": prompt - cached,
        "generated_tokens": output,
        **dict.fromkeys(("draft_rounds", "drafted_tokens", "accepted_tokens", "expert_lookups", "expert_misses"), 0),
    }
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["llamacpp:prompt_tokens_total"] == prompt - cached
    assert samples["llamacpp:tokens_predicted_total"] == output
    assert samples["ninfer:prefix_cache_hit_tokens_total"] == cached
    assert samples["ninfer:time_to_first_token_seconds_count"] == samples["ninfer:requests_total"] == 2
    assert server.http.get("/v1/models/org/name").json()["id"] == "org/name"

    written = (tmp_path / "log.jsonl").read_text()
    lines = [json.loads(line) for line in written.splitlines()]
    assert [(line["schema_version"], line["id"], line["status"]) for line in lines] == [
        (1, response.headers["x-request-id"], response.status_code) for response in responses
    ]
    assert lines[1]["choices"][0]["cached_tokens"] == cached
    [line] = (message for message in caplog.messages if message.startswith(lines[1]["id"]))
    assert f"prompt {prompt // 2} ({cached} cached) at " in line
    assert "secret" not in written + "".join(caplog.messages)


@pytest.mark.parametrize(
    ("asked", "flags", "tools", "expected"),
    [
        ({}, {}, False, (1.0, 0.95, 0.0)),
        ({"temperature": 0.2, "top_p": None}, {"temperature": 0.5, "top_p": 0.6}, False, (0.2, 0.6, 0.0)),
        ({"temperature": 0.9, "greedy": False}, {"greedy": True}, False, (0.0, 0.95, 0.0)),
        ({}, {"thinking": False}, False, (0.7, 0.8, 1.5)),
        ({}, {"thinking": False}, True, (0.7, 0.8, 0.0)),
        ({}, {"thinking": False, "presence_penalty": 1}, True, (0.7, 0.8, 1.0)),
    ],
)
def test_a_request_beats_a_flag_and_a_flag_the_preset(asked, flags, tools, expected):
    settings = settings_for(asked, flags)
    preset = QWEN35_PRESETS.thinking if settings.thinks else QWEN35_PRESETS.answering
    sampling = settings.sampling(preset, preset_penalties=not tools)
    assert (sampling.temperature, sampling.top_p, sampling.presence_penalty) == expected


@pytest.mark.parametrize(
    ("asked", "flags", "expected"),
    [
        ({}, {"reasoning_effort": "low", "thinking_budget": 9}, (True, "low", 9)),
        ({"thinking": False}, {"reasoning_effort": "low", "thinking_budget": 9}, (False, None, None)),
        ({"reasoning_effort": "none"}, {"thinking_budget": 9}, (False, None, None)),
        ({"reasoning_effort": "high"}, {"thinking": False, "thinking_budget": 9}, (True, "high", 9)),
        ({"thinking": True}, {"reasoning_effort": "none"}, (True, None, None)),
        ({"thinking": False, "reasoning_effort": "high"}, {}, (False, None, None)),
    ],
)
def test_thinking_defaults_never_contradict_a_request(asked, flags, expected):
    settings = settings_for(asked, flags)
    assert (settings.thinks, settings.reasoning_effort, settings.thinking_budget) == expected


def test_defaults_reach_requests_and_props(serve):
    server = serve(defaults={"thinking": False, "max_new": 2, "top_k": 7, "continue_final": True})
    assert server.http.post(CHAT, json={"messages": HELLO}).json()["usage"]["completion_tokens"] == 2
    assert server.prompts[0].endswith("</think>\n\n")
    assert server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 3}).json()["usage"]["completion_tokens"] == 3
    server.http.post(CHAT, json={"messages": [*HELLO, {"role": "assistant", "content": "Well"}]})
    assert server.prompts[-1].endswith("Well")
    assert server.http.get("/props").json()["default_generation_settings"]["params"]["top_k"] == 7


def test_the_flags_for_repetition_are_shown_and_their_window_holds_under_either_name(serve):
    server = serve(defaults={"temperature": 0.25, "repetition_penalty": 1.5, "repeat_last_n": 256})
    flagged = {"temperature": 0.25, "repeat_penalty": 1.5, "repeat_last_n": 256}
    assert flagged.items() <= server.http.get("/props").json()["default_generation_settings"]["params"].items()
    shown = map(str.split, server.http.post("/api/show", json={}).json()["parameters"].splitlines())
    assert flagged.items() <= {name: float(value) for name, value in shown}.items()
    for asked in ({}, {"repeat_penalty": 1.25}, {"repeat_penalty": 1.25, "repeat_last_n": 3}):
        result = server.http.post("/completion", json={"prompt": "a", "n_predict": 0, **asked}).json()
        assert (flagged | asked).items() <= result["generation_settings"].items()
