"""`ninfer` and `ninfer run` as a user meets them: in this process where that will do, else in their own."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jsonschema
import pytest

import ninfer_cli
from ninfer_cli import cli
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.cli.terminal import console
from ninfer_cli.engine import runtime
from tests.text.samples import endless_model

HANG_SECONDS = 120
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(ninfer_cli.__file__).parents[1]), "TERM": "dumb"}
ENVIRONMENT["NINFER_NO_HISTORY"] = "1"
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, pipes and terminals")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "endless.ninfer"
    write_artifact(endless_model(), path)
    return path


@pytest.fixture
def ninfer(monkeypatch, capsys):
    """Returns (exit code, stdout, stderr)."""
    monkeypatch.setattr(console.log, "handlers", [])
    level = console.log.level

    def ninfer(*arguments, script="ninfer", stdin=b""):
        monkeypatch.setattr(sys, "argv", [f"bin/{script}", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    yield ninfer
    console.log.setLevel(level)


@pytest.fixture
def short(model):
    return model, "--backend", "cpu", "--max-new", 12


@contextmanager
def process(model, *arguments, **streams):
    command = [sys.executable, "-m", "ninfer_cli", model, "--backend", "cpu", "--no-thinking", *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    with subprocess.Popen(command, env=ENVIRONMENT, **streams) as child:
        try:
            yield child
        finally:
            child.kill()


def summary(stderr):
    return dict(re.findall(r"^summary  (.+?)  +(.+)$", stderr, re.MULTILINE))


def test_version(ninfer):
    version = ninfer_cli.__version__
    assert ninfer("--version") == (0, f"ninfer {version}\n", "")
    assert ninfer("--version", script="ninfer-serve") == (0, f"ninfer-serve {version}\n", "")


def test_help_lists_what_works_and_imports_nothing_heavy(ninfer):
    command = [sys.executable, "-X", "importtime", "-m", "ninfer_cli", "--help"]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "  run " in result.stdout
    assert "  serve " in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"numpy", "tokenizers", "jinja2", "cupy", "huggingface_hub", "fastapi", "uvicorn", "rich"}
    assert "--thinking-budget" in ninfer("some.ninfer", "-h")[1]


def test_help_is_a_word_too_and_cuts_no_summary_short(ninfer):
    code, out, _ = ninfer("help")
    assert (code, out) == ninfer("--help")[:2]
    assert "..." not in out.partition("Commands:")[2]
    assert ninfer("help", "convert") == ninfer("convert", "--help")


def test_a_mistyped_command_is_not_taken_for_a_model_unless_it_is_one(ninfer, short, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = ninfer("donwload", "smollm2-135m")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "did you mean 'ninfer download'" in err
    Path("donwload").write_bytes(short[0].read_bytes())
    assert ninfer("donwload", *short[1:], "--prompt", "Hi")[0] == 0


@pytest.mark.parametrize(
    ("script", "command", "expected"),
    [
        ("ninfer-calibrate", (), 2),
        ("ninfer", ("calibrate",), 2),
        ("ninfer", ("calibrate-device-profile",), 2),
        ("ninfer", ("compile",), 1),
        ("ninfer", ("doctor",), 1),
    ],
)
def test_bad_usage_has_the_exit_code_of_its_command(ninfer, script, command, expected):
    code, out, err = ninfer(*command, "--nonsense", script=script)
    assert (code, out, err.count("\n")) == (expected, "", 1)
    assert "--nonsense" in err


def test_the_summary_names_a_quantised_kv_format(ninfer, short):
    code, _, err = ninfer(*short, "--prompt", "Hi", "--kv-dtype", "int8", "--device-profile", "off")
    assert code == 0
    assert re.search(r"kv cache dtype +int8", err)


def test_every_way_to_ask_gives_the_same_answer(ninfer, short, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hi é"}]))
    (tmp_path / "run.conf").write_text("prompt = Hi é", "utf-8")
    with ninfer_cli.Engine(short[0], "cpu") as engine:
        expected = engine.generate("Hi é", thinking=False, max_new=12, seed=0).read().removesuffix("\n") + "\n"
    flags = (*short, "--no-thinking")
    for code, out, _ in (
        ninfer(*flags, "--prompt", "Hi é"),
        ninfer("run", *flags, "--messages", tmp_path / "chat.json"),
        ninfer("generate", *flags, stdin="Hi é\r\n".encode("utf-16")),
        ninfer(*flags, "-p", "Hi é"),
        ninfer(short[0], "Hi é", "--backend", "cpu", "--max-tokens", 12, "--no-thinking"),
        ninfer("--config", tmp_path / "run.conf", *flags),
    ):
        assert (code, out) == (0, expected)
    assert ninfer(*flags, "--prompt", "Hi é", "--seed", 1)[1] != expected


def test_system_replaces_that_of_a_saved_chat_and_quiet_drops_the_summary(ninfer, short, tmp_path):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    saved = {"schema_version": 1, "messages": [{"role": "system", "content": "Other"}, messages[1]]}
    (tmp_path / "chat.json").write_text(json.dumps(saved))
    with ninfer_cli.Engine(short[0], "cpu") as engine:
        expected = engine.generate(messages, thinking=False, max_new=12, seed=0)
        answer = expected.read().removesuffix("\n") + "\n"
    flags = *short, "--no-thinking", "--system", "Be brief"
    assert ninfer(*flags, "Hi", "-q") == (0, answer, "")
    _, out, err = ninfer(*flags, "--messages", tmp_path / "chat.json")
    assert (out, summary(err)["prompt tokens"]) == (answer, str(len(expected.prompt_token_ids)))


def prompt_tokens(model, script):
    """Of each run in a shell script, where "$@" is the command. The script's own stdin is an idle pipe."""
    command = [sys.executable, "-m", "ninfer_cli", model, "--backend", "cpu", "--max-new", "1", "--prompt", "Hi"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", script, "sh", *command], env=ENVIRONMENT, cwd=model.parent, **pipes) as shell:
        shell.wait(HANG_SECONDS)
        return [int(count) for count in re.findall(rb"prompt tokens +(\d+)", shell.stderr.read())]


def test_piped_text_follows_the_prompt_unless_stdin_has_another_use(model):
    with ninfer_cli.Engine(model, "cpu") as engine:
        alone, joined = (len(engine.generate(text).prompt_token_ids) for text in ("Hi", "Hi\n\na\nb"))
        untouched = len(engine.generate("Hi", thinking=False).prompt_token_ids)
    (model.parent / "lines").write_text("a\nb\n")
    (model.parent / "schema").write_text("{}")
    script = (
        '"$@" < /dev/null; { sleep 0.1; cat lines; } | "$@"; "$@" < lines; '
        '{ read line; "$@"; } < lines; "$@" --json-schema /dev/stdin < schema'
    )
    assert prompt_tokens(model, script) == [alone, joined, joined, alone, untouched]


def test_reasoning_ids_and_summary_go_to_stderr(ninfer, short):
    with ninfer_cli.Engine(short[0], "cpu") as engine:
        expected = engine.generate("Hi", max_new=12, greedy=True)
        assert expected.read() == ""
    code, out, err = ninfer(*short, "--prompt", "Hi", "--greedy", "--print-token-ids")
    assert (code, out) == (0, "\n")
    assert expected.reasoning in err
    assert f"\ngenerated ids {' '.join(map(str, expected.token_ids))}\n" in err
    rows = summary(err)
    assert (rows["finish reason"], rows["generated tokens"]) == ("output-limit", "12")
    assert rows["prompt tokens"] == str(len(expected.prompt_token_ids))
    assert rows["sampling"].startswith("greedy")
    assert rows["prefill speed"].endswith(" tok/s")
    assert rows["decode speed"].endswith(" tok/s")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "the prompt is empty"),
        (["--prompt", "Hi", "--top-p", "2"], "top-p must be a number from 0 to 1"),
        (["--prompt", "Hi", "--top-k", "many"], "--top-k"),
        (["--prompt", "Hi", "--kv-capacity", "lots"], "--kv-capacity"),
        (["--prompt", "Hi", "--stop-token-id", "9999"], "outside the model's vocabulary"),
        (["--prompt", "1" * 99, "--max-context", "64"], "more than the context of 64"),
        (["--prompt", "caf\udce9"], "not valid Unicode"),
        (["--messages", "broken"], "broken is not valid JSON"),
        (["--messages", "."], "cannot read"),
        (["--messages", "~no-such-user/chat.json"], "cannot read"),
        (["--config", "~no-such-user/flags"], "cannot read"),
        (["--prompt", "Hi", "--chat-template", "~no-such-user/template"], "cannot read"),
        (["--prompt", "Hi", "--chat-template", "broken"], "broken is not a valid Jinja template"),
    ],
)
def test_mistakes_get_one_line_before_the_weights_load(ninfer, model, arguments, complaint, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime.Runtime, "__init__", lambda *_: pytest.fail("the weights were loaded"))
    monkeypatch.chdir(tmp_path)
    Path("broken").write_text("{% if")
    code, out, err = ninfer(model, "--backend", "cpu", *arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert complaint in err


def test_running_out_of_memory_gets_one_line(ninfer, short, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(runtime.Runtime, "step", exhausted)
    code, _, err = ninfer(*short, "--prompt", "Hi")
    assert (code, err.count("\n")) == (1, 1)
    assert "out of memory" in err


def test_progress_without_a_terminal_is_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0)
    monkeypatch.setattr(console, "LINE_SECONDS", float("inf"))
    with console.progress_bars() as progress:
        for done in range(101):
            progress("loading", done * 10**6, 10**8, "B")
    assert capsys.readouterr() == ("", "ninfer: loading: 0 of 100 MB\nninfer: loading: 100 of 100 MB\n")


@posix
def test_a_closed_pipe(model):
    with process(model, "--prompt", "Hi") as child:
        assert child.stdout.read(1)
        child.stdout.close()
        assert child.wait(HANG_SECONDS) == 141
        assert child.stderr.read() == b"ninfer: stopped: the output was closed by its reader\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk(model):
    with open("/dev/full", "wb") as full, process(model, "--prompt", "Hi", stdout=full) as child:
        assert child.wait(HANG_SECONDS) == 1
        assert child.stderr.read() == b"ninfer: error: cannot write the output: No space left on device\n"


@posix
def test_ctrl_c(model):
    with process(model, "--prompt", "Hi") as child:
        first = os.read(child.stdout.fileno(), 1)
        child.send_signal(signal.SIGINT)
        out, err = child.communicate(timeout=HANG_SECONDS)
    assert child.returncode == 130
    assert (first + out).endswith(b"\n")
    assert summary(err.decode())["finish reason"] == "cancelled"
    assert err.endswith(b"\nninfer: interrupted\n")


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self._unread = b""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        while not (found := re.search(pattern.encode(), self._unread, re.DOTALL)):
            assert select.select([self.master], [], [], HANG_SECONDS)[0], self._unread
            self._unread += os.read(self.master, 4096)
        self._unread = self._unread[found.end() :]
        return found


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.master)
    os.close(terminal.slave)


@posix
def test_a_chat_remembers_its_turns_until_cleared(model, terminal):
    with ninfer_cli.Engine(model, "cpu") as engine:
        history, replies = [], []
        for question in ("one", "two\nlines"):
            history.append({"role": "user", "content": question})
            replies.append(engine.generate(history, thinking=False, max_new=6, seed=0))
            history.append({"role": "assistant", "content": replies[-1].read()})

    def say(keys):
        terminal.type(keys)
        return [int(word) for word in terminal.expect(r"generated ids([ \d]+)\r.*> ")[1].split()]

    with process(model, "--max-new", "6", "--max-context", "256", "--print-token-ids", **terminal.streams) as child:
        terminal.expect("> ")
        assert say("one\n") == replies[0].token_ids
        terminal.type("1" * 300 + "\n")
        terminal.expect("more than the context.*> 1{300}")
        terminal.type("\x15two\\\n")
        terminal.expect(r"two.*\n")
        assert say("lines\n") == replies[1].token_ids
        terminal.type("/clear\n")
        terminal.expect("> ")
        assert say("one\n") == replies[0].token_ids
        terminal.type("\x04")
        assert child.wait(HANG_SECONDS) == 0


@posix
def test_ctrl_c_in_a_chat_stops_only_the_answer(model, terminal):
    with process(model, **terminal.streams) as child:
        terminal.expect("> ")
        for _ in range(2):
            terminal.type("Hi\n")
            terminal.expect(r"Hi[\r\n]+[^\r\n].{20}")
            child.send_signal(signal.SIGINT)
            terminal.expect("stopped, .*> ")
        terminal.type("\x04")
        assert child.wait(HANG_SECONDS) == 0


@posix
def test_control_codes_stay_text_on_a_terminal_and_exact_in_a_pipe(model, terminal, tmp_path):
    with ninfer_cli.Engine(model, "cpu") as engine:
        answer = engine.generate("Hi", thinking=False, max_new=200, seed=0).read()
    assert re.search("[\x01-\x08]", answer)
    with process(model, "--prompt", "Hi", "--max-new", "200") as child:
        assert child.communicate(timeout=HANG_SECONDS)[0] == (answer.removesuffix("\n") + "\n").encode()
    with process(model, "--prompt", "Hi", "--max-new", "200", **terminal.streams):
        screen = terminal.expect(".*summary  model")[0].replace(console.ERASE_LINE.encode(), b"")
    assert re.search(rb"\\x0[1-8]", screen)
    assert not re.search(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\xc2[\x80-\x9f]", screen)

    (tmp_path / "template").write_text("{{ raise_exception('\x1b]52;c;aGk=\x07') }}")
    with process(model, "--prompt", "Hi", "--chat-template", tmp_path / "template", **terminal.streams):
        assert rb"\x1b]52;c;aGk=\x07" in terminal.expect("error: .*\n")[0]


def test_log_lines_and_progress_bars_escape_their_text_but_not_their_own_codes(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(console, "QUIET_SECONDS", 0)
    monkeypatch.setattr(console.log, "handlers", [])
    console.set_up_streams()
    console.set_up_logging("info")
    console.log.info("a\x1bb")
    with console.progress_bars() as progress:
        progress("c\x1bd", 1, 2, "B")
    assert screen.getvalue().startswith("\r\x1b[Kninfer: a\\x1bb\n\rc\\x1bd")


def test_a_json_schema_shapes_a_random_models_answer(ninfer, model, tmp_path):
    schema = {"type": "array", "items": {"enum": ["yes", "no", 1]}, "minItems": 2, "maxItems": 3}
    (tmp_path / "schema.json").write_text(json.dumps(schema), "utf-16")
    arguments = model, "--backend", "cpu", "--prompt", "Hi", "--json-schema", tmp_path / "schema.json"
    code, out, err = ninfer(*arguments)
    assert code == 0
    jsonschema.validate(json.loads(out), schema)
    assert "Considering" not in err
    code, out, err = ninfer(*arguments, "--thinking-budget", 2)
    jsonschema.validate(json.loads(out), schema)
    assert "Considering" in err


@pytest.mark.parametrize(("flag", "limit"), [("--max-new", 1), ("--max-context", 64)])
def test_json_that_is_cut_short_is_a_failure(ninfer, model, tmp_path, flag, limit):
    (tmp_path / "schema.json").write_text('{"type": "object", "required": ["%s"]}' % ("k1" * 99))
    arguments = model, "--backend", "cpu", "--prompt", "Hi", flag, limit
    for json_flags in [["--json-schema", tmp_path / "schema.json"]] + [["--json"]] * (limit == 1):
        code, out, err = ninfer(*arguments, *json_flags)
        assert (code, out[0]) == (1, "{")
        assert re.fullmatch(f"ninfer: error: .*incomplete.*{flag}", err.splitlines()[-1])


def test_openai_s_wrapper_around_a_schema_is_enforced(ninfer, short, tmp_path):
    wrapper = {"name": "answer", "strict": True, "schema": {"const": [1]}}
    (tmp_path / "schema.json").write_text(json.dumps(wrapper))
    code, out, _ = ninfer(*short[:3], "--prompt", "Hi", "--json-schema", tmp_path / "schema.json")
    assert (code, json.loads(out)) == (0, [1])
    with ninfer_cli.Engine(short[0], "cpu") as engine:
        response_format = {"type": "json_schema", "json_schema": wrapper}
        assert json.loads(engine.generate("Hi", json_schema=response_format, thinking=False).read()) == [1]


@pytest.mark.parametrize(
    ("schema", "more", "complaint"),
    [
        ("{}", ["--json"], "--json"),
        ("{}", ["--stop", "a"], "excludes stop"),
        ("{}", ["--raw-output"], "excludes stop"),
        ("[]", [], "must hold a JSON schema"),
        ("{", [], "not valid JSON"),
        ('{"not": {"const": 1}}', [], "cannot be enforced"),
    ],
)
def test_json_mistakes_get_one_line(ninfer, short, tmp_path, schema, more, complaint):
    (tmp_path / "schema.json").write_text(schema)
    code, out, err = ninfer(*short, "--prompt", "Hi", "--json-schema", tmp_path / "schema.json", *more)
    assert (code != 0, out, err.count("\n")) == (True, "", 1)
    assert complaint in err


def test_the_summary_names_a_repetition_penalty_only_if_there_is_one(ninfer, short):
    assert "repe" not in ninfer(*short, "Hi")[2]
    assert "repetition-penalty=1.25 repeat-last-n=-1 " in ninfer(*short, "Hi", "--repetition-penalty", 1.25)[2]
