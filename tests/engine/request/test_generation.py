"""Generations on the real runtime, with a backend that says what it is told to."""

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.batcher import Batcher
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.ops.batch import NOT_FINITE
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from ninfer_cli.text.prompt.messages import from_prompt
from tests.support.random_models import random_artifact
from tests.support.scripted import ScriptedBackend
from tests.text.samples import CONFIG, resources, token, tokenizer

FRONTEND = Frontend(resources().get)
FORCED = tokenizer().encode(DEFAULT_SYNTAX.budget_spent)
END = "<|im_end|>"


class Speaker:
    def __init__(self, script, context=256):
        options = RuntimeOptions(max_context=context, kv_headroom_mib=0)
        artifact = random_artifact(CONFIG, "bf16")
        self.runtime = Runtime(artifact, options, tokenizer().tokenizer_size, make_backend=ScriptedBackend)
        self.runtime.backend.script = lambda prompt: tokenizer().encode(script) if isinstance(script, str) else script
        self.runtime.backend.filler = token(".")
        self.batcher = Batcher(self.runtime)

    def start(self, **settings):
        return Generation(self.batcher, FRONTEND.prepare(from_prompt("Hi"), Settings(**settings)))


def run(script, **settings):
    generation = Speaker(script).start(**settings)
    generation.read()
    return generation


def outcome(generation):
    return generation.reasoning, generation.text, generation.finish_reason


def test_iterating_gives_the_answer_in_whole_characters():
    script = f"hm\n</think>\n\n1🙂2{END}"
    generation = Speaker(script).start()
    assert generation.finish_reason is None
    assert list(generation) == ["1", "🙂", "2"]
    assert outcome(generation) == ("hm\n", "1🙂2", "stop-token")
    assert generation.token_ids == tokenizer().encode(script)


@pytest.mark.parametrize(
    ("script", "settings", "expected"),
    [
        (f"so<|im_start|>!{END}", {"thinking": False}, ("", "so!", "stop-token")),
        ("so<|endoftext|>", {"reasoning_effort": "none"}, ("", "so", "stop-token")),
        (f"hm</think>{END}", {}, ("hm", "", "stop-token")),
        ("Q: hm</think>\nso Q: no", {"stop": ["Q:"]}, ("Q: hm", "so ", "stop-string")),
        ("hm, WAIT</think>\nso", {"reasoning_stop": ["WAIT"]}, ("hm, ", "", "stop-string")),
        ("123", {"thinking": False, "stop_token_ids": [token("3")]}, ("", "12", "stop-token")),
        ("123", {"thinking": False, "max_new": 2, "stop": ["23"]}, ("", "12", "output-limit")),
        ("1🙂", {"thinking": False, "max_new": 3}, ("", "1\ufffd", "output-limit")),
        (f"1{END}", {"thinking": False, "max_new": 2}, ("", "1", "stop-token")),
        (
            f"hm</think>\n<|im_start|>so{END}",
            {"raw_output": True},
            ("", f"hm</think>\n<|im_start|>so{END}", "stop-token"),
        ),
    ],
)
def test_endings(script, settings, expected):
    assert outcome(run(script, **settings)) == expected


@pytest.mark.parametrize("max_new", [None, 32_000])
def test_output_runs_until_the_context_is_full(max_new):
    generation = run("", max_new=max_new)
    assert generation.finish_reason == "context-capacity"
    assert len(generation.prompt_token_ids) + len(generation.token_ids) == 256


def test_a_prompt_must_leave_room_for_one_token():
    length = len(run(END).prompt_token_ids)
    assert list(Speaker("1", context=length + 1).start().chunks())[-1].reasoning == "1"
    with pytest.raises(NinferError, match=f"{length} tokens, which leaves no room"):
        Speaker("", context=length).start()


def test_the_budget_forces_the_close_into_the_model_and_the_output():
    speaker = Speaker(f"12345{END}")
    generation = speaker.start(thinking_budget=3)
    assert generation.read() == "45"
    assert generation.reasoning == "123" + DEFAULT_SYNTAX.budget_spent.partition("</think>")[0]
    assert generation.token_ids == tokenizer().encode("123") + FORCED + tokenizer().encode(f"45{END}")
    whole = generation.prompt_token_ids + generation.token_ids
    assert speaker.runtime.backend.states[0][: len(whole) - 1] == whole[:-1]


def test_the_budget_is_lowered_so_that_an_answer_fits():
    generation = run("123", thinking_budget=50, max_new=len(FORCED) + 3)
    assert generation.token_ids == tokenizer().encode("12") + FORCED + [token("3")]
    assert generation.finish_reason == "output-limit"


@pytest.mark.parametrize(
    ("script", "settings", "expected"),
    [
        (f"1</think>\n23456{END}", {"thinking_budget": 5}, ("1", "23456", "stop-token")),
        (f"1</think>23{END}", {"thinking_budget": 2}, ("1", "23", "stop-token")),
        ("12345", {"thinking_budget": 2, "max_new": 4}, ("1234", "", "output-limit")),
    ],
    ids=["closed in time", "closed by the last token", "no room for the close"],
)
def test_the_budget_is_not_always_announced(script, settings, expected):
    assert outcome(run(script, **settings)) == expected


def test_scores_that_are_not_finite_end_only_that_generation():
    speaker = Speaker([token("1"), NOT_FINITE])
    with pytest.raises(NinferError, match="not finite"):
        speaker.start().read()
    assert speaker.start(thinking=False, max_new=1).read() == "1"


def test_a_stream_frees_the_engine_however_it_is_left():
    speaker = Speaker("123")
    for _ in speaker.start(thinking=False):
        break
    assert not speaker.runtime.occupancy().running
    with speaker.start(thinking=False) as closed:
        assert next(closed) == "1"
    cancelled = speaker.start(thinking=False, stop=["2x"])
    chunks = cancelled.chunks()
    assert [next(chunks).text, next(chunks).text] == ["1", ""]
    cancelled.cancel()
    assert cancelled.read() == "12"
    assert closed.finish_reason == cancelled.finish_reason == "cancelled"
    assert speaker.start(thinking=False, max_new=3).read() == "123"


def test_a_second_stream_waits_its_turn():
    speaker = Speaker(f"12{END}")
    first, second = speaker.start(thinking=False), speaker.start(thinking=False)
    next(first)
    assert next(second) == "1"
    assert (first.text, first.finish_reason) == ("1", None)
    assert [first.read(), second.read()] == ["12", "12"]
    assert first.finish_reason == "stop-token"


def test_a_model_that_cannot_think_just_answers(tmp_path):
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    request = Frontend(resources().get, tmp_path / "plain.jinja").prepare(
        from_prompt("Hi"), Settings(thinking_budget=1)
    )
    speaker = Speaker(f"123{END}")
    assert Generation(speaker.batcher, request).read() == "123"
