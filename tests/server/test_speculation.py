"""Steps that bring several tokens of one answer, as clients and operators see them."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ninfer_cli.engine.spec.config import Speculation
from tests.server.support.served import HELLO, Served, events
from tests.server.support.soak import CHAT, LLAMA, MESSAGES, PATHS, RESPONSES, text_of
from tests.support.waiting import eventually

DRAFTS = 7
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def _drafting_server():
    with closing(Served(runtime={"speculation": Speculation("mtp", DRAFTS)})) as served:
        yield served


@pytest.fixture
def drafting(_drafting_server, monkeypatch):
    """A server whose drafts are all right. Its `steps` are the ids that each step brought."""
    served, step = _drafting_server, _drafting_server.runtime.step
    served.steps, served.runtime.backend.accuracy = [], 1.0

    def noted():
        if sampled := step():
            served.steps.append([token_id for _, token_id in sampled])
        return sampled

    monkeypatch.setattr(served.runtime, "step", noted)
    return served


def chat(server, **fields):
    return server.http.post(CHAT, json={"messages": HELLO, **fields}).raise_for_status().json()


@pytest.mark.parametrize("answer", ['{"n": 12}', 'Sure! {"n": 12}'], ids=["fitting", "unfitting"])
@pytest.mark.parametrize("thought", ["7", "777"])
def test_a_schema_holds_when_one_step_spans_the_end_of_thinking(drafting, server, thought, answer):
    replies = []
    for each in (drafting, server):
        each.say(f"{thought}\n</think>\n\n{answer}")
        replies.append(chat(each, response_format=FORMAT, enable_thinking=True, max_tokens=200)["choices"][0])
    [closing_id] = drafting.tokenizer.encode("</think>")
    [step] = (ids for ids in drafting.steps if closing_id in ids)
    assert drafting.tokenizer.decode(step).partition("</think>")[2].strip().startswith("{")
    assert replies[0] == replies[1]
    assert replies[0]["message"]["reasoning_content"].strip() == thought
    jsonschema.validate(json.loads(replies[0]["message"]["content"]), SCHEMA)


@pytest.mark.parametrize("length", range(1, DRAFTS + 3))
@pytest.mark.parametrize("ending", ["stop string", "stop token", "limit"])
def test_an_answer_ends_at_any_place_in_a_step(drafting, ending, length):
    text = "0123456789"[:length]
    drafting.say(text + ("<|im_end|>" if ending == "stop token" else "X") + "9" * 20)
    fields = {"stop string": {"stop": "X"}, "stop token": {}, "limit": {"max_tokens": length}}[ending]
    reply = chat(drafting, enable_thinking=False, **fields)
    tokens, timings = length + (ending != "limit"), reply["timings"]
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == (text, tokens)
    assert reply["choices"][0]["finish_reason"] == ("length" if ending == "limit" else "stop")
    assert tokens - len(drafting.steps) <= timings["draft_n_accepted"] < tokens
    assert drafting.stats()["occupancy"]["pages_running"] == 0


@pytest.mark.parametrize("path", PATHS)
def test_every_protocol_streams_the_same_text(drafting, server, path):
    drafting.runtime.backend.accuracy = 0.7
    asked = {CHAT: "messages", MESSAGES: "messages", RESPONSES: "input"}
    body = {"model": "m", "stream": True, **({asked[path]: HELLO} if path in asked else {"prompt": "Hello"})}
    texts = []
    for each in (drafting, server):
        each.say("Hm, é.\n</think>\n\nNaïve 日本語 answers come in pieces.")
        texts.append(text_of(path, each.http.post(path, json=body)))
    assert texts[0] == texts[1]
    assert texts[0].endswith("in pieces.")
    assert max(map(len, drafting.steps)) > 1


def test_one_answer_stops_in_a_step_and_its_neighbour_goes_on(drafting):
    drafting.say("0123X56789" * 3)
    with ThreadPoolExecutor(2) as pool:
        with drafting.paused():
            replies = [pool.submit(chat, drafting, enable_thinking=False, stop=stop) for stop in ("X", "Y")]
            drafting.wait_until(lambda stats: stats["requests"]["waiting"] == 2)
        assert [reply.result()["choices"][0]["message"]["content"] for reply in replies] == ["0123", "0123X56789" * 3]
    assert max(map(len, drafting.steps)) == 2 * (1 + DRAFTS)


def test_the_next_turn_resumes_where_a_stop_cut_the_step(drafting):
    prompt = "3141592653" * 10
    drafting.say("012X456789", "7")
    drafting.http.post(LLAMA, json={"prompt": prompt, "stop": ["X"]})
    timings = drafting.http.post(LLAMA, json={"prompt": f"{prompt}012Xand so on"}).json()["timings"]
    assert timings["cache_n"] >= len(drafting.tokenizer.encode(f"{prompt}012"))


def test_each_token_of_a_step_has_its_own_chunk_and_logprobs(drafting):
    drafting.say("0123456789")
    body = {"messages": HELLO, "enable_thinking": False, "stream": True, "timings_per_token": True, "logprobs": True}
    *chunks, last, _ = (data for _, data in events(drafting.http.post(CHAT, json=body).text))
    timed = [chunk for chunk in chunks if "timings" in chunk]
    assert [chunk["timings"]["predicted_n"] for chunk in timed] == list(range(1, 12))
    assert [chunk["choices"][0]["logprobs"]["content"][0]["token"] for chunk in timed[:10]] == list("0123456789")
    assert last["timings"]["draft_n_accepted"] >= DRAFTS


def test_timings_counters_and_logs_agree(serve, server, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ninfer")
    served = serve(runtime={"speculation": Speculation("mtp", 3, ngram_draft_tokens=0)}, request_log=tmp_path / "log")
    served.say("0123456789" * 3)
    figures = []
    for served.runtime.backend.accuracy in (1.0, 0.0):
        timings = chat(served, max_tokens=13)["timings"]
        figures.append((timings["draft_n"], timings["draft_n_accepted"]))
    assert figures == [(9, 9), (9 * 3 + 2 + 1, 0)]  # Drafts stop short of the limit.

    stats = served.wait_until(lambda stats: stats["counters"]["requests"] == 2)
    assert [stats["counters"][name] for name in ("draft_rounds", "drafted_tokens", "accepted_tokens")] == [14, 39, 9]
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert [samples[f"ninfer:draft_{name}_total"] for name in ("rounds", "tokens", "accepted_tokens")] == [14, 39, 9]
    eventually(lambda: "0 of 30 drafts accepted" in caplog.text)
    choices = [json.loads(line)["choices"][0] for line in (tmp_path / "log").read_text().splitlines()]
    assert [(choice["drafted_tokens"], choice["accepted_tokens"]) for choice in choices] == figures

    for each, drafter in ((served, "mtp"), (server, None)):
        assert each.stats()["capacity"]["drafter"] == drafter
        assert each.http.get("/props").json()["default_generation_settings"]["speculative"] is bool(drafter)
        assert each.http.get("/slots").json()[0]["speculative"] is bool(drafter)
    assert chat(server)["timings"]["draft_n"] == 0
