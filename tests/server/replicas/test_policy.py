"""Which replica a request goes to."""

import json
import random
from collections import Counter

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.server.replicas import placement
from ninfer_cli.server.replicas import policy as routing
from ninfer_cli.server.replicas.affinity import GENERATING, PrefixAffinity, affinity_of, digest_of
from ninfer_cli.server.replicas.placement import ReplicaPlacement
from ninfer_cli.server.replicas.policy import RoutingPolicy
from ninfer_cli.server.replicas.pool import Replica

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SYSTEM = "You are a careful assistant. " * 40


class Desk:
    def __init__(self, count=3):
        self.router = RoutingPolicy()
        self.replicas = [Replica(f"id{number}", number, slots=2) for number in range(count)]

    def send(self, path, body):
        affinity = affinity_of(path, json.dumps(body).encode(), self.router.lengths)
        replica = self.router.choose(affinity, self.replicas)
        self.router.note(affinity, replica)
        return replica.number

    def occupy(self, *counts):
        for replica, count in zip(self.replicas, counts, strict=True):
            replica.open = set(range(count))


def turns(texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chat(*texts):
    return CHAT, {"messages": [{"role": "system", "content": SYSTEM}, *turns(texts)]}


def claude_code(*texts):
    """The billing line changes, and the last turn alone is a list, with the cache's marker."""
    *history, last = turns(texts)
    last["content"] = [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]
    billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(texts)};"}
    return MESSAGES, {"system": [billing, {"type": "text", "text": SYSTEM}], "messages": [*history, last]}


def codex(*texts):
    items = []
    for index, turn in enumerate(turns(texts)):
        items += [{"type": "reasoning", "encrypted_content": f"sealed {len(texts)}"}] * (index % 2)
        part = {"type": ("input_text", "output_text")[index % 2], "text": turn["content"]}
        items.append({"type": "message", "id": f"msg_{len(texts)}", "role": turn["role"], "content": [part]})
    return RESPONSES, {"instructions": SYSTEM, "input": items if len(texts) > 1 else texts[0]}


def completion(*texts):
    return "/v1/completions", {"prompt": SYSTEM + "".join(f"{text}.\n" for text in texts)}


def token_ids(*texts):
    return "/completion", {"prompt": list(completion(*texts)[1]["prompt"].encode())}


def few_shot(*texts):
    return chat("2 + 2", "4", "3 + 3", "6", *texts)


@pytest.mark.parametrize("protocol", [chat, claude_code, codex, completion, token_ids, few_shot])
def test_conversations_that_begin_alike_are_spread_and_each_stays_where_it_began(protocol):
    desk, chance = Desk(), random.Random(1)
    histories = [[f"Question {index}"] for index in range(9)]
    homes = [desk.send(*protocol(*history)) for history in histories]
    assert Counter(homes) == {0: 3, 1: 3, 2: 3}
    for _ in range(40):
        index = chance.randrange(9)
        desk.occupy(*(chance.randrange(4) for _ in range(3)))
        histories[index] += ["An answer", "Go on"]
        assert desk.send(*protocol(*histories[index])) == homes[index]


def test_a_conversation_is_followed_from_one_protocol_to_another():
    desk = Desk()
    desk.send(*chat("Other"))
    home = desk.send(*chat("Mine"))
    assert desk.send(*claude_code("Mine", "A", "B")) == desk.send(*codex("Mine", "A", "B", "C", "D")) == home == 1


def test_tool_rounds_edits_and_rewritten_questions_stay():
    desk = Desk()
    desk.occupy(1, 0, 1)
    asked = {"role": "user", "content": "List it"}
    assert desk.send(RESPONSES, {"input": [asked]}) == desk.send(*chat("A", "B", "C with documents")) == 1
    desk.occupy(0, 3, 0)
    called = [{"type": "function_call", "name": "ls"}, {"type": "function_call_output", "output": "a b"}]
    assert desk.send(RESPONSES, {"input": [asked, *called]}) == 1
    assert desk.send(*chat("A", "B", "C", "D", "E with documents")) == 1
    assert desk.send(*chat("A", "B", "C", "D", "E, edited")) == 1


def test_a_shared_opening_with_a_begun_answer_is_not_a_conversation():
    desk = Desk()
    assert {desk.send(*few_shot(f"{n} + {n}", "It is")) for n in range(5, 8)} == {0, 1, 2}


def test_new_conversations_go_by_the_share_of_slots_in_use():
    desk = Desk()
    desk.replicas[2].slots = 8
    desk.occupy(1, 2, 3)
    assert desk.send(*chat("A")) == 2


def test_a_replica_that_broke_a_connection_is_asked_only_for_what_no_other_has():
    desk = Desk(count=2)
    assert desk.send(*chat("A")) == 0
    desk.router.note_response(digest_of("resp_a"), desk.replicas[0])
    desk.replicas[0].avoid_until = float("inf")
    assert [desk.send(*request) for request in (chat(*"ABC"), chat("D"), (f"{RESPONSES}/resp_a", None))] == [1, 1, 0]


def test_a_retry_returns_but_a_crowd_of_one_request_spreads():
    desk = Desk()
    assert [desk.send(*chat("Same")) for _ in range(3)] == [0, 0, 0]
    for ticket in range(12):
        desk.replicas[desk.send(*chat("Same"))].open.add(ticket)
    assert [len(replica.open) for replica in desk.replicas] == [4, 4, 4]


def test_a_conversation_moves_for_good_from_a_replica_that_is_swamped_or_gone():
    desk = Desk()
    assert desk.send(*chat("A")) == 0
    desk.occupy(4, 2, 2)
    assert desk.send(*chat(*"ABC")) == 0
    desk.occupy(4, 2, 1)
    assert desk.send(*chat(*"ABCDE")) == 2
    desk.occupy(0, 0, 3)
    assert desk.send(*chat(*"ABCDEFG")) == 2
    desk.replicas[2] = Replica("its successor", 2, slots=2)
    desk.occupy(1, 0, 1)
    assert desk.send(*chat(*"ABCDEFGHI")) == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"previous_response_id": "resp_ab12", "input": "More"}),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_ab12_0"}]}),
        (f"{RESPONSES}/input_tokens", {"previous_response_id": "resp_ab12"}),
        (f"{RESPONSES}/resp_ab12", None),
        (f"{RESPONSES}/resp_ab12/input_items", None),
    ],
)
def test_a_stored_response_is_sought_where_it_is_however_busy(path, body):
    desk = Desk()
    desk.router.note_response(digest_of("resp_ab12"), desk.replicas[1])
    desk.occupy(0, 99, 0)
    assert desk.send(path, body) == 1


def test_the_tables_are_bounded_keep_what_is_in_use_and_hold_no_text(monkeypatch):
    monkeypatch.setattr(routing, "MAX_LENGTHS", 5)
    monkeypatch.setattr(routing, "MAX_ENTRIES", 8)
    desk, history = Desk(), ["A secret"]
    home = desk.send(*chat(*history))
    for index in range(30):
        desk.send(*completion("A secret" * index))
        desk.router.note_response(digest_of(f"resp_{index}"), desk.replicas[0])
        history += ["A", "B"]
        assert desk.send(*chat(*history)) == home
    router = desk.router
    assert (len(router.prefixes), len(router.responses), len(router.lengths)) == (8, 8, 5)
    assert {len(key) for key in (*router.prefixes, *router.responses)} == {16}
    assert "secret" not in repr(vars(router))


def test_any_body_has_an_affinity():
    chance = random.Random(2)
    keys = ["messages", "input", "prompt", "system", "instructions", "previous_response_id"]
    keys += ["role", "type", "id", "content"]

    def value(depth):
        kind = chance.randrange(3 if depth else 1)
        if kind == 0:
            return chance.choice([None, True, 1.5, "", "assistant", "item_reference", "é" * 70, "\ud800"])
        members = [value(depth - 1) for _ in range(chance.randrange(4))]
        return members if kind == 1 else {chance.choice(keys): member for member in members}

    for _ in range(1500):
        body = json.dumps({key: value(3) for key in chance.sample(keys, 4)}).encode()
        affinity = affinity_of(chance.choice(GENERATING), body[: chance.choice([None, None, 20])], [64, 70])
        assert set(affinity.marks) <= {*affinity.answered, *affinity.unanswered}
    assert affinity_of(CHAT, b"\xff", ()) == affinity_of("/tokenize", b"{}", ()) == PrefixAffinity()


@pytest.mark.parametrize(
    ("options", "address", "in_cluster", "each"),
    [
        ({"backend": "cpu"}, None, 8, 0),
        ({}, None, 0, 0),
        ({}, None, 2, 1),
        ({"devices": (1, 0)}, None, 4, 2),
        ({"devices": (0, 0)}, None, 2, 1),
        ({"backend": "cuda"}, "head:6379", 0, 1),
        ({}, None, 1, "finds 1 GPUs here, and --replicas 2 needs 2"),
        ({"backend": "cuda"}, None, 0, "finds 0 GPUs"),
        ({"device": 1}, None, 8, "CUDA_VISIBLE_DEVICES"),
        ({"devices": (2, 3)}, None, 8, "numbered from 0"),
        *[({}, bad, 8, "HOST:PORT") for bad in ("local", "ray://head:10001", "head", "head:70000", "")],
    ],
)
def test_gpus_for_each_replica(monkeypatch, options, address, in_cluster, each):
    monkeypatch.setattr(placement, "find_spec", lambda name: True)
    if isinstance(each, int):
        assert ReplicaPlacement.of(2, address, RuntimeOptions.of(**options)).gpus_each(in_cluster) == each
    else:
        with pytest.raises(NinferError, match=each):
            ReplicaPlacement.of(2, address, RuntimeOptions.of(**options)).gpus_each(in_cluster)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda name: None)
    with pytest.raises(NinferError, match=r"pip install .*\[ray\]"):
        ReplicaPlacement.of(2, None, RuntimeOptions())


@pytest.mark.parametrize("client", [chat, claude_code, codex, completion, token_ids])
def test_a_guess_under_another_salt_is_not_drawn_to_the_replica_that_has_the_prompt(client):
    def send(salt, *texts):
        path, body = client(*texts)
        return desk.send(path, body | {"cache_salt": salt})

    desk = Desk(count=8)
    holder = send("mine", "Secret")
    for salt in ("theirs", None):
        assert holder not in (send(salt, "Secret"), send(salt, "Secret", "Answer", "More"))
    assert send("mine", "Secret", "Answer", "More") == holder


@pytest.mark.parametrize(
    ("path", "first", "then"),
    [
        ("/api/chat", {"messages": turns(["a"])}, {"messages": turns(["a", "b", "c"])}),
        ("/api/generate", {"prompt": SYSTEM}, {"prompt": f"{SYSTEM}more"}),
        ("/infill", *({"input_extra": [{"text": SYSTEM}], "prompt": typed} for typed in ("a", "b"))),
    ],
)
def test_ollama_s_and_editors_requests_follow_their_prefix(path, first, then):
    desk = Desk()
    desk.occupy(1, 0, 1)
    assert desk.send(path, first) == 1
    desk.occupy(0, 1, 0)
    assert desk.send(path, then) == 1
