"""Batches and threads on one `Engine`, whose scripted model repeats the number in each prompt."""

import random
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from ninfer_cli import BatchError, Engine, NinferError, ToolCall
from ninfer_cli.engine.load.model import LoadedModel
from ninfer_cli.engine.request import batcher
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.ops.batch import NOT_FINITE, Sampling
from tests.engine.request.scripted import END, TOOLS, model
from tests.support.scripted import ScriptedBackend
from tests.support.waiting import eventually

PLAIN = {"thinking": False, "max_new": 200}


def answer(number):
    return f"{number}," * (3 + number % 7)


@pytest.fixture
def start(monkeypatch):
    scripted = model()

    def load(name, options, template, progress):
        runtime = Runtime(scripted.artifact, options, scripted.tokenizer.tokenizer_size, make_backend=ScriptedBackend)
        runtime.backend.script = script
        return LoadedModel(scripted.artifact, scripted.frontend, runtime)

    def script(prompt):
        text = scripted.tokenizer.decode(prompt)
        if "fail" in text:
            return [NOT_FINITE]
        return scripted.tokenizer.encode(answer(int(re.findall(r"#(\d+)", text)[-1])) + END)

    monkeypatch.setattr("ninfer_cli.engine.engine.load_model", load)
    monkeypatch.setattr(LoadedModel, "close", lambda self: self.runtime.close())
    return partial(Engine, "scripted", max_context=2048, kv_headroom_mib=0)


def assert_idle(engine):
    used = engine._runtime.occupancy()
    assert (used.running, used.waiting, used.pages_running) == (0, 0, 0)


def before_each_step(engine, action):
    step = engine._runtime.step

    def act_and_step():
        action()
        return step()

    engine._runtime.step = act_and_step


def test_a_batch_keeps_its_slots_full_and_its_order(start):
    engine, reports, waiting = start(max_concurrency=4), [], []
    before_each_step(engine, lambda: waiting.append(engine._runtime.occupancy().waiting))
    batch = engine.generate_batch([f"#{n}" for n in range(60)], progress=lambda *one: reports.append(one), **PLAIN)
    assert [generation.text for generation in batch] == [answer(n) for n in range(60)]
    decodes = [len(spans) for spans in engine._runtime.backend.passes if max(spans) == 1]
    assert set(decodes[: -2 * len(answer(55))]) == {4}
    assert max(waiting) <= 8
    assert [report[1:3] for report in reports] == [(done, 60) for done in range(61)]
    assert engine.generate_batch([]) == []
    assert_idle(engine)


def test_an_iterator_of_stops_serves_every_prompt(start):
    batch = start().generate_batch(["#1", "#2"], stop=iter(","), **PLAIN)
    assert [(generation.text, generation.stop_string) for generation in batch] == [("1", ","), ("2", ",")]


def test_a_failed_prompt_loses_none_of_the_others(start):
    with pytest.raises(BatchError, match=r"1 of 3 prompts failed, the first at index 1: .*not finite") as failure:
        start().generate_batch(["#1", "fail", "#3"], **PLAIN)
    assert [generation.text for generation in failure.value.generations] == [answer(1), "", answer(3)]
    assert list(failure.value.errors) == [1]


def test_an_interrupted_batch_frees_the_engine(start):
    def interrupt(stage, done, total, unit):
        if done == 3:
            raise KeyboardInterrupt

    engine = start(max_concurrency=2)
    with pytest.raises(KeyboardInterrupt):
        engine.generate_batch([f"#{n}" for n in range(20)], progress=interrupt, **PLAIN)
    assert_idle(engine)
    assert engine.generate("#5", **PLAIN).read() == answer(5)


def test_nothing_runs_before_the_first_read(start):
    engine = start()
    unread = engine.generate("#1", **PLAIN)
    engine.generate("#2", **PLAIN).read()
    assert {len(spans) for spans in engine._runtime.backend.passes} == {1}
    assert unread.read() == answer(1)


def test_threads_share_passes(start):
    engine = start(max_concurrency=4)
    generations = [engine.generate(f"#{n}", **PLAIN) for n in range(4)]
    before_each_step(engine, lambda: eventually(lambda: all(each._stream.submitted for each in generations)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map("".join, generations)) == [answer(n) for n in range(4)]
    assert [1, 1, 1, 1] in engine._runtime.backend.passes


@pytest.mark.parametrize("seed", range(3))
def test_threads_that_read_cancel_and_abandon_get_only_their_own_text(start, seed):
    engine = start(max_concurrency=3, max_context=128, kv_capacity=256, spec="ngram" if seed else None)

    def work(number):
        luck = random.Random(1000 * seed + number)
        generation = engine.generate(f"#{number}", **PLAIN)
        ending = luck.choice(["read", "batch", "cancel", "close", "drop"])
        if ending == "batch":
            assert [one.text for one in engine.generate_batch(["#1", "#2"], **PLAIN)] == [answer(1), answer(2)]
        begun = next(generation)
        if ending in ("cancel", "close"):
            getattr(generation, ending)()
        text = begun if ending == "drop" else generation.read()
        assert answer(number).startswith(text)
        return text == answer(number) or ending not in ("read", "batch")

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(60)))
    assert engine.generate("#5", **PLAIN).read() == answer(5)
    assert_idle(engine)


@pytest.mark.parametrize("method", ["cancel", "close"])
def test_a_signal_handler_may_end_a_generation_inside_its_step(start, method):
    engine = start()
    generation = engine.generate("#6", **PLAIN)
    assert next(generation) == "6"
    previous = signal.signal(signal.SIGINT, lambda *_: getattr(generation, method)())
    try:
        before_each_step(engine, lambda: signal.raise_signal(signal.SIGINT))
        assert (generation.read(), generation.finish_reason) == ("6,", "cancelled")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_idle(engine)


def test_an_interrupted_step_fails_the_others_that_were_in_it(start):
    engine = start()
    first, second = engine.generate("#5", **PLAIN), engine.generate("#6", **PLAIN)
    next(first), next(second)
    step = engine._runtime.step

    def lose_tokens():
        step()
        raise KeyboardInterrupt

    engine._runtime.step = lose_tokens
    with pytest.raises(KeyboardInterrupt):
        second.read()
    engine._runtime.step = step
    with pytest.raises(NinferError, match="ended with KeyboardInterrupt"):
        first.read()
    assert engine.generate("#5", **PLAIN).read() == answer(5)


def test_ctrl_c_anywhere_in_the_passing_of_the_turn_leaves_it_free(start):
    engine, events = start(), []

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename in (batcher.__file__, threading.__file__):
            events.append(event)
            if len(events) == nth:
                raise KeyboardInterrupt

    for nth in count(1):
        events.clear()
        sys.setprofile(interrupt)
        try:
            with suppress(KeyboardInterrupt):
                engine._batcher.between_steps(tuple)
        finally:
            sys.setprofile(None)
        assert (engine._batcher._turn, engine._batcher._urgent) == (None, set())
        assert not engine._batcher._changed._is_owned()
        if len(events) < nth:
            break
    assert nth > 5


def test_a_sequence_whose_stream_was_lost_to_ctrl_c_gives_up_its_slot(start):
    engine = start(max_concurrency=1)
    engine._runtime.add(engine.tokenize("#1"), Sampling(), 1)
    before_each_step(engine, ([None] * 100).pop)  # Raises if the steps never end.
    assert engine.generate("#5", **PLAIN).read() == answer(5)


def test_a_slot_lost_to_ctrl_c_is_an_error_and_no_endless_wait(start):
    engine = start(max_concurrency=1)
    engine._runtime._manager.slots.take()
    before_each_step(engine, ([None] * 100).pop)
    with pytest.raises(NinferError, match="load it again"):
        engine.generate("#5", **PLAIN).read()


def test_closing_waits_for_the_step_and_ends_every_reader(start):
    engine, stepping = start(max_concurrency=1), threading.Event()

    def hold_the_first_step():
        if not stepping.is_set():
            stepping.set()
            eventually(lambda: engine._batcher._urgent)

    before_each_step(engine, hold_the_first_step)
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(engine.generate(f"#{n}", **PLAIN).read) for n in range(3)]
        stepping.wait()
        engine.close()
        for reader in readers:
            with pytest.raises(NinferError, match="closed"):
                reader.result()
    assert engine._runtime.backend.passes


def test_calls_are_parsed_if_asked_and_return_in_a_message(start):
    engine = start()
    call = "<tool_call>\n<function=write>\n<parameter=path>\na.txt\n</parameter>\n</function>\n</tool_call>"
    ping = "<tool_call>\n<function=ping>\n</function>\n</tool_call>"
    engine._runtime.backend.script = lambda prompt: engine.tokenize(f"Sure.\n\n{call}\n{ping}{END}")
    as_text, parsed, cut = engine.generate_batch(
        ["Hi"] * 3,
        per_prompt=[{}, {"parse_tools": True}, {"parse_tools": True, "max_new": 20}],
        tools=TOOLS,
        **PLAIN,
    )
    assert (as_text.text, as_text.tool_calls) == (f"Sure.\n\n{call}\n{ping}", [])
    assert parsed.text.strip() == "Sure."
    assert parsed.tool_calls == [
        ToolCall(name="write", arguments={"path": "a.txt"}),
        ToolCall(name="ping", arguments={}),
    ]
    assert (cut.tool_calls, cut.finish_reason) == ([], "output-limit")
    history = [{"role": "user", "content": "Hi"}, parsed.message, {"role": "tool", "content": "done"}]
    assert call in engine.detokenize(engine.generate(history, tools=TOOLS).prompt_token_ids)
