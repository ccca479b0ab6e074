"""What each line does to a chat, and that no failure loses any of it."""

import json
import os
import signal
import stat
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.cli.terminal.answer import Report
from ninfer_cli.cli.terminal.chat.loop import take
from ninfer_cli.cli.terminal.chat.session import Session
from ninfer_cli.cli.terminal.chat.transcript import Transcript
from ninfer_cli.cli.terminal.display.plain import PlainDisplay
from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from tests.cli.terminal.chat.scripted import scripted_runtime
from tests.support.tiny_model import tiny_model

REPLIES, PROMPTS = [], []
TURN = [{"role": "user", "content": "Hi é"}, {"role": "assistant", "content": "Hello.", "reasoning_content": "Hm."}]


@pytest.fixture(scope="module")
def loaded():
    model = tiny_model(vision=True)
    options = RuntimeOptions.of(
        max_context=1024, kv_headroom_mib=0, prefix_cache=True, host_cache_mib=0, vision=VisionOptions()
    )
    frontend = Frontend.of(model, None, options)
    make = scripted_runtime(REPLIES, PROMPTS.append, vision=True)
    with closing(make(model, options, frontend.tokenizer.tokenizer_size)) as runtime:
        yield frontend, runtime


@pytest.fixture
def session(loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Session(*loaded, Settings(seed=0), Transcript(), PlainDisplay(), Report())


@pytest.fixture
def say(session, capsys):
    """Returns all that is shown."""

    def say(text, reply="Hm.</think>\n\nHello."):
        REPLIES[:], session.draft = [reply], ""
        take(session, text)
        return "".join(capsys.readouterr())

    return say


def contents(session):
    return [message["content"] for message in session.transcript.messages]


def test_the_system_message_outlives_clear_and_undo_takes_back_each_step(say, session):
    say("/system Be\nbrief")
    say("one")
    assert "<|im_start|>system\nBe\nbrief<|im_end|>" in PROMPTS[-1]
    assert say("/system") == "Be\nbrief\n"
    say("/clear")
    assert contents(session) == ["Be\nbrief"]
    say('/system ""')
    for expected in [], ["Be\nbrief"], ["Be\nbrief", "one", "Hello."], ["Be\nbrief"]:
        assert contents(session) == expected
        say("/undo")
    assert "nothing to undo" in say("/undo")


def test_think_switches_the_template(say, session):
    for command, thinks in ("/think", False), ("/think", True), ("/think off", False), ("/think low", True):
        say(command)
        say("Hi")
        assert PROMPTS[-1].endswith("<think>\n") == thinks
    assert "takes on, off" in say("/think hard")
    assert session.settings.reasoning_effort == "low"


def test_retry_takes_new_seeds_and_keeps_the_old_answer_if_it_gets_none(say, session):
    assert "no question" in say("/retry")
    seeds = []
    for text, answer in ("Hi", "One"), ("/retry", "Two"), ("/retry", ""), ("Next", "Three"):
        say(text, f"</think>\n\n{answer}")
        seeds.append(session.runtime.backend.slots[0].sampling.seed)
    assert seeds == [0, 1, 2, 0]
    assert contents(session) == ["Hi", "Two", "Next", "Three"]


@pytest.mark.parametrize(
    ("text", "reply", "complaint"),
    [
        ("1" * 1100, "", "more than the context of 1,024; shorten it or raise --max-context, or make room with /undo"),
        ("Why?", "Hm<for ever>", "the context is full"),
        ("/hlep me", "", "did you mean /help?"),
        ("/set system Be brief", "", "use /system or /think"),
        ("/exit is a command", "", "takes nothing after it"),
    ],
    ids=["overflow", "only reasoning", "unknown", "Ollama's", "surplus"],
)
def test_a_message_without_an_answer_is_handed_back(say, session, text, reply, complaint):
    say("Hi")
    assert complaint in say(text, reply)
    assert (session.draft, contents(session), session.is_over) == (text, ["Hi", "Hello."], False)


def test_several_lines_are_a_message_whatever_they_start_with(say, session):
    say("/clear\n/exit")
    assert contents(session) == ["/clear\n/exit", "Hello."]


def test_ctrl_c_twice_waits_for_the_step(say, session, monkeypatch):
    step = session.runtime.step

    def interrupted():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        return step()

    with monkeypatch.context() as patch:
        patch.setattr(session.runtime, "step", interrupted)
        assert "stopped, " in say("Hi")
    assert session.draft == "Hi"
    say("Hi")
    assert contents(session) == ["Hi", "Hello."]


@pytest.mark.parametrize("failure", [GpuError("the GPU has failed"), MemoryError()])
def test_a_chat_can_be_saved_after_its_model_has_failed(say, session, monkeypatch, failure):
    def fail():
        raise failure

    say("Hi é")
    monkeypatch.setattr(session.runtime, "step", fail)
    assert "/save" in say("More")
    assert (session.draft, session.failure) == ("More", failure)
    assert "has failed" in say("More")
    say("/save chat.json")
    assert json.loads(Path("chat.json").read_bytes()) == {"schema_version": 1, "messages": TURN}


def test_save_replaces_only_what_the_chat_continues_unless_told_to(say):
    Path("notes").write_text("mine")
    assert "nothing to save" in say("/save chat")
    for _ in range(2):
        say("Hi")
        assert "Saved" in say("/save chat")
    say("/clear")
    say("Other")
    for name in "notes", "chat":
        before = Path(name).read_bytes()
        assert f"/save! {name}" in say(f"/save {name}")
        assert Path(name).read_bytes() == before
        say(f"/save! {name}")
        assert Transcript.read(Path(name)).messages[0]["content"] == "Other"
        assert os.name != "posix" or stat.S_IMODE(os.stat(name).st_mode) == 0o600
    for line, complaint in ("/save", "give a file"), ("/save! .", "not a file"), ("/save notes/x", "cannot write"):
        assert complaint in say(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_takes_a_messages_file_and_keeps_its_tools(say, session, encoding):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    for document in TURN, {"schema_version": 1, "messages": TURN}, {"messages": TURN[:1], "tools": tools}:
        Path("a b").write_text(json.dumps(document, ensure_ascii=False, indent=1), encoding, newline="\r\n")
        assert "> Hi é" in say("/load a b")
    say("/save again")
    assert json.loads(Path("again").read_bytes()) == {"schema_version": 1, **document}
    say("/retry")
    assert "weather" in PROMPTS[-1]
    assert contents(session) == ["Hi é", "Hello."]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (None, "cannot read"),
        (b"{", "not valid JSON"),
        (b"\x89PNG", "not UTF-8"),
        (b"[]", "non-empty array"),
        (b'[{"role": "usr"}]', "role must be one of"),
        (b'{"schema_version": 2, "new": 1}', "upgrade ninfer"),
    ],
)
def test_a_bad_file_leaves_the_chat_as_it_was(say, session, data, complaint):
    say("Hi")
    if data:
        Path("bad").write_bytes(data)
    assert complaint in say("/load bad")
    assert contents(session) == ["Hi", "Hello."]


def test_an_image_is_checked_at_once_and_outlives_a_failed_turn_and_its_file(say, session):
    Image.new("RGB", (64, 64)).save("a b.png")
    Path("text.png").write_text("no image")
    assert "cannot read" in say("/image absent.png")
    assert "cannot use the image in text.png" in say("/image text.png")
    say('/image "a b.png"')
    os.remove("a b.png")
    assert "more than the context" in say("1" * 1100)
    for line in "What?", "/save chat", "/clear":
        say(line)
    assert "> [image] What?" in say("/load chat")
    say("And?")
    assert PROMPTS[-1].count("<|vision_start|><|image_pad|>") == 1


def test_a_video_is_kept_as_a_path_that_works_from_any_folder(say, session):
    pytest.importorskip("av")
    first, *rest = (Image.new("RGB", (64, 64), colour) for colour in ("red", "green", "blue", "white"))
    first.save("clip.gif", save_all=True, append_images=rest, duration=500)
    say("/video clip.gif")
    say("What?")
    assert "<|video_pad|>" in PROMPTS[-1]
    assert contents(session)[0][0] == {"type": "video", "video": os.path.abspath("clip.gif")}


def test_images_need_vision(say, session, monkeypatch):
    monkeypatch.setattr(session.runtime, "vision", None)
    Path("chat").write_text('[{"role": "user", "content": "", "images": ["AAAA"]}]')
    assert "--vision" in say("/image a.png")
    assert "--vision" in say("/load chat")
    assert session.transcript == Transcript()


KEYS = st.sampled_from(["messages", "tools", "schema_version", "role", "content", "type", "text"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "user", "system", "assistant", "text", "é\x1b", *TURN]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True)
@given(VALUES)
def test_any_file_is_refused_or_survives_saving(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any-chat.json"
    path.write_text(json.dumps(document))
    try:
        transcript = Transcript.read(path)
    except NinferError:
        return
    transcript.write(path)
    assert Transcript.read(path).messages == transcript.messages
