"""`ninfer bench --url` against a real server."""

import json
import re

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.evaluate.serving import agents
from ninfer_cli.evaluate.serving import run as load
from tests.support.json_keys import json_keys


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.setattr("ninfer_cli.cli.terminal.console.log.handlers", [])

    def run(url, flags):
        assert dispatch("ninfer", ["bench", "--url", url, *flags.split()]) == 0
        return capsys.readouterr().out

    return run


def test_decode_counts_tokens_that_have_no_text_and_misses_the_cache(bench, server):
    server.say("<|endoftext|>" * 30)
    before = server.stats()["counters"]
    report = json.loads(bench(f"{server.url}/v1/", "--batch 1,3 --depth 200 --new-tokens 24 --repeat 1 --json"))
    gained = {name: value - before[name] for name, value in server.stats()["counters"].items()}

    assert (report["schema_version"], report["model"], report["slots"]) == (1, "tiny", 4)
    cases = [(case["streams"], case["prompt_tokens"], case["tokens"]) for case in report["decodes"]]
    assert cases == [(1, 200, 24), (3, 200, 24)]
    assert (gained["generated_tokens"], gained["prompt_tokens"]) == (4 * (load.WARM_UP_TOKENS + 24), 8 * 200)
    assert gained["cached_tokens"] == 0


def test_each_turn_adds_200_tokens_to_a_cached_conversation(bench, server):
    case = json.loads(bench(server.url, "--new-tokens 0 --cached-turn 2500 --json"))["cached_turns"]
    lengths = [turn["cached_tokens"] + turn["new_tokens"] for turn in (case["cold"], *case["turns"])]
    assert lengths == [len(server.tokenizer.encode(prompt)) for prompt in server.prompts]
    assert lengths == list(range(2500, 3501, 200))
    assert case["messages"] == server.prompts[0].count("<|im_end|>") > 5
    assert all(200 <= turn["new_tokens"] < 300 for turn in case["turns"])


def test_agents_share_their_instructions_and_prefill_only_each_new_turn(bench, server, monkeypatch):
    for name, value in {"SHARED_TOKENS": 600, "TURNS": 2, "TOKENS_IN": 100, "TOKENS_OUT": 5}.items():
        monkeypatch.setattr(agents, name, value)
    case = json.loads(bench(server.url, "--new-tokens 0 --agents 3 --json"))["agents"]
    assert sorted(len(server.tokenizer.encode(prompt)) for prompt in server.prompts) == [700] * 3 + [800] * 3
    assert (case["cached_tokens"] + case["new_tokens"], case["generated_tokens"]) == (4500, 30)
    assert case["cached_tokens"] >= 3 * 680
    assert len({prompt[:600] for prompt in server.prompts}) == 1
    assert "\n3 agents " in bench(server.url, "--new-tokens 0 --agents 3")


def test_a_long_prompt_leaves_a_slot_for_itself_and_none_taken(bench, serve):
    served = serve(slots=3, api_key="secret")
    with pytest.raises(NinferError, match="give it with --api-key"):
        bench(served.url, "")
    text = bench(served.url, "--api-key secret --new-tokens 2 --repeat 1 --cached-turn 300 --long-prompt 1000")
    assert re.search(r"^1 stream after 512 tokens .* ms +[\d,]+ ms$", text, re.MULTILINE)
    assert re.search(r"^turn 5 .* ms$", text, re.MULTILINE)
    assert "\n2 streams beside a prompt of 1,000 tokens " in text
    served.wait_until(lambda stats: stats["requests"]["running"] == 0)


@pytest.mark.parametrize("flag", ["--depth", "--cached-turn", "--long-prompt", "--agents"])
def test_a_case_that_cannot_fit_is_refused_before_any_runs(bench, server, flag):
    with pytest.raises(NinferError, match=f"{flag} .*the server's context is 4,096"):
        bench(server.url, f"{flag} {8 if flag == '--agents' else 4096}")
    assert not server.prompts


def test_the_report_and_the_server_s_occupancy_keep_their_keys(bench, server):
    report = bench(server.url, "--depth 100 --new-tokens 2 --repeat 1 --cached-turn 300 --long-prompt 300 --json")
    turn = "cached_tokens first_token_seconds new_tokens"
    assert json_keys(json.loads(report)) == {
        "": "agents cached_turns decodes long_prompt model schema_version slots url",
        "/cached_turns": "cold messages turns",
        "/cached_turns/cold": turn,
        "/cached_turns/turns": turn,
        "/decodes": "cached_tokens first_token_seconds largest_gap_seconds overall_tokens_per_second prompt_tokens "
        "streams tokens tokens_per_second",
        "/long_prompt": "largest_gap_seconds prompt streams tokens_per_second_before tokens_per_second_during",
        "/long_prompt/prompt": turn,
    }
    assert json_keys(server.stats())["/occupancy"] == (
        "disk_bytes disk_entries disk_failures disk_pending disk_restored_tokens disk_restores disk_writes "
        "disk_written_bytes entries evictions host_pages host_pages_cached pages pages_cached pages_running "
        "preemptions running slots waiting"
    )
