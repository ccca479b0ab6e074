"""The chat as a user meets it, on a pseudo-terminal."""

import os
import re
import signal
import stat
from contextlib import ExitStack, closing

import pytest
from PIL import Image

from ninfer_cli.artifact.writer import write_artifact
from tests.cli.terminal.chat.pseudo_terminal import HANG_SECONDS, Chat, pasted
from tests.cli.terminal.chat.scripted import FOR_EVER
from tests.support.tiny_model import tiny_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
CODE = "/* four */\nint main() {\n\treturn 0; \\\n}"
ANSWER = "# Sum\n**Bold** `code`\n```python\nreturn 'x'\n```\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "tiny.ninfer"
    write_artifact(tiny_model(vision=True), path)
    return path


@pytest.fixture
def start(model, tmp_path):
    def start(flags, *replies, **more):
        arguments = [model, "--backend", "cpu", "--kv-headroom-mib", 0, "--max-context", 32768, *flags.split()]
        chat = stack.enter_context(closing(Chat(tmp_path, arguments, replies, **more)))
        chat.expect(r"\n>\Z|summary")
        return chat

    with ExitStack() as stack:
        yield start


def test_a_paste_an_image_reasoning_and_an_answer_taller_than_the_screen(start, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a cat.png")
    lines = [f"line {number}" for number in range(30)]
    chat = start("--vision", "Let me see.\n</think>\n\n" + ANSWER + "\n".join(lines), "</think>\n\nA cat.")
    chat.type(pasted(CODE))
    chat.expect(r"\. }")
    chat.say("\r", r"\d+ tokens, [\d.]+ tok/s, context \d%")
    assert chat.questions() == [CODE]
    assert chat.screen.rows()[-41:-4] == ["│ Let me see.", "", *ANSWER.splitlines(), *lines]
    styles = [chat.screen.style(text) for text in ("Let me see", "Bold", "'x'", "line 29")]
    assert styles == [{"dim"}, {"bold"}, {"green"}, set()]
    chat.type("/image 'a cat.png'\r")
    chat.expect(r"\[1 attached\] >\Z")
    chat.say("And this?\r", "A cat.")
    assert re.fullmatch(r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>And this\?", chat.questions()[1])
    chat.leave("/bye\r")
    assert stat.S_IMODE((tmp_path / "state/ninfer/history.jsonl").stat().st_mode) == 0o600


@pytest.mark.slow
def test_ctrl_c_loses_neither_the_question_nor_what_was_typed_meanwhile(start):
    chat = start("", f"Hm{FOR_EVER}", f"</think>\n\nBegun{FOR_EVER}", "</think>\n\nDone.")
    chat.type("Why?\r")
    chat.expect("Hm on on")
    chat.type("\x03")
    chat.expect(r"stopped, .*\n> Why\?\Z")
    chat.child.send_signal(signal.SIGINT)  # One more Ctrl-C, which came just before the prompt did.
    chat.type("\r")
    chat.expect("Begun on on")
    chat.type("Go on\x03")
    chat.expect(r"Begun.*stopped, .*\n> Go on\Z")
    assert "Go on" not in "".join(chat.screen.rows()[:-1])
    chat.say("\x03", "> Go on")
    chat.type("\x1b[A")
    chat.expect(r"> Go on\n> Go on\Z")
    chat.say("\r", "Done.")
    assert chat.questions() == ["Why?", "Go on"]
    chat.leave()


@pytest.mark.slow
def test_lines_slashes_and_the_history_of_an_earlier_chat(start):
    chat = start("--no-thinking", *(f"Answer {number}." for number in range(5)))
    chat.type("one\\\r")
    chat.expect(r"one\n\.\Z")
    chat.say("two\x1b\rthree\r", "Answer 0")
    chat.say(CODE.replace("\n", "\r\n") + "\r\n", "Answer 1")  # From a terminal that does not mark a paste.
    chat.say(pasted("/clear") + "\r", "Answer 2")
    chat.type("/tmp is full\r")
    chat.expect(r"no command /tmp.*\n> /tmp is full\Z")
    chat.say("\x01 \r", "Answer 3")
    chat.say("/usr/bin is too\r", "Answer 4")
    assert chat.questions() == ["one\ntwo\nthree", CODE, "/clear", "/tmp is full", "/usr/bin is too"]
    chat.type("/he\t")
    chat.expect(r"> /help\Z")
    chat.say("\r", "/retry")
    chat.leave()

    chat = start("--no-thinking", "Again.")
    chat.type("\x12three")
    chat.expect("search")
    chat.type("\r")
    chat.expect(r"> one\n\. two\n\. three\Z")
    chat.say("\r", "Again.")
    assert chat.questions() == ["one\ntwo\nthree"]


@pytest.mark.slow
def test_only_a_typed_backslash_or_open_triple_quotes_continue_a_message(start):
    chat = start("--no-thinking", *(f"Answer {number}." for number in range(3)))
    for number, (keys, shown) in enumerate([(pasted("dir C:\\"), r"C:\\"), ("\x1b[A", r"C:\\"), ('"""one', "one")]):
        chat.type(keys)
        chat.expect(rf"{shown}\Z")
        chat.type("\r")
        chat.expect(rf"Answer {number}[^>]*\n>\Z|\n\.\Z")
    chat.say('two"""\r', "Answer 2")
    assert chat.questions() == ["dir C:\\", "dir C:\\", '"""one\ntwo"""']


@pytest.mark.slow
def test_no_color_keeps_colours_off_the_whole_screen(start):
    chat = start("", "Hm.\n</think>\n\n" + ANSWER, NO_COLOR="1")
    chat.say("Hi\r", "tok/s")
    chat.say("/undo\r", "Undone")
    chat.say("/undo\r", "error")
    assert {cell.fg for row in chat.screen.cells() for cell in row} == {"default"}
    assert chat.screen.style("Hm.") == {"dim"}


@pytest.mark.slow
def test_a_dumb_terminal_gets_no_control_codes(start):
    chat = start("", "Hm.\n</think>\n\n\x1b[2J" + ANSWER, TERM="dumb")
    chat.say("one\rtwo\r", "tok/s")
    assert chat.questions() == ["one\ntwo"]
    chat.expect(re.escape("[reasoning]\nHm.\n[answer]\n\\x1b[2J" + ANSWER))
    chat.leave()
    assert b"\x1b" not in chat.output


@pytest.mark.slow
def test_redirected_answers_are_exact_and_alone(start, tmp_path):
    answer = ANSWER + "\x07\t| a |b|\r\n|-|-|\n" + "long " * 30 + "end"
    with open(tmp_path / "out", "wb") as out:
        chat = start("", "Hm.\n</think>\n\n" + answer, stdout=out, NINFER_NO_HISTORY="1")
    chat.say("Hi\r", "tok/s")
    chat.leave()
    assert (tmp_path / "out").read_bytes() == f"{answer}\n".encode()
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_a_single_answer_is_styled_too(start):
    chat = start("Hi", "Hm.\n</think>\n\n" + ANSWER)
    assert chat.child.wait(HANG_SECONDS) == 0
    assert (chat.screen.style("Hm."), chat.screen.style("Bold")) == ({"dim"}, {"bold"})
