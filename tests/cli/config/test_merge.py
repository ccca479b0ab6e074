"""Config files and NInfer's flags, as `ninfer run` receives them."""

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.commands import run
from ninfer_cli.cli.config import ninfer_compat
from ninfer_cli.cli.config.command import LayeredCommand
from ninfer_cli.cli.config.file import parse_config
from tests.text.samples import quick

_application = typer.Typer(add_completion=False)
_application.command(cls=LayeredCommand)(run.command)
COMMAND = typer.main.get_command(_application)


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """The values that the command gets from config files with these texts, and then this command line."""
    monkeypatch.chdir(tmp_path)

    def parse(line, *files, encoding="utf-8"):
        arguments = line.split()
        for number, text in enumerate(files):
            (tmp_path / f"{number}.conf").write_text(text, encoding)
            arguments += ["--config", f"{number}.conf"]
        return COMMAND.make_context("ninfer", arguments).params

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_syntax_of_a_file(parse, encoding):
    text = (
        "# a\r\n; b\r\n\r\nversion = 3\r\nArtifact = 'my model'\r\n MAX_NEW=5\r\nprompt = \" é = #1 \"\r\ngreedy = TRUE"
    )
    values = parse("", text, encoding=encoding)
    assert [values[name] for name in ("model", "max_new", "prompt", "greedy")] == ["my model", 5, " é = #1 ", True]


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        (
            "m --seed 3",
            ["seed = 1\ntop-k = 1\nmodel = other", "seed = 2\ntop-k = 2"],
            {"seed": 3, "top_k": 2, "model": "m"},
        ),
        ("m --seed 1 --seed=2", [], {"seed": 2}),
        ("m", ["stop = a\nstop = b"], {"stop": ["a", "b"]}),
        ("m --stop c", ["stop = a\nstop = b"], {"stop": ["c"]}),
        ("m --stop --help --presence-penalty -1", [], {"stop": ["--help"], "presence_penalty": -1}),
        ("-- -m", [], {"model": "-m"}),
        ("m", ["thinking = false\nno-cuda-graph = true"], {"thinking": False, "cuda_graph": False}),
        ("m", ["no-thinking = true", "no-thinking = false"], {"thinking": True}),
        ("m --no-greedy", ["greedy = true"], {"greedy": False}),
        ("m --temperature 1", ["greedy = true"], {"greedy": False}),
        ("m --temperature 1 --greedy", [], {"greedy": True}),
        ("m why --seed 1 not", ["messages = chat.json"], {"prompt": "why not", "messages": None}),
        ("m -p -p --stop -p", [], {"prompt": "-p", "stop": ["-p"]}),
        ("m --max-tokens 3", ["max-new = 9\nsystem = Be #1"], {"max_new": 3, "system": "Be #1"}),
        ("m --prompt a", ["messages = chat.json"], {"messages": None}),
        (
            "m --no-thinking",
            ["thinking-budget = 5\nreasoning-effort = low"],
            {"thinking_budget": None, "reasoning_effort": None},
        ),
        ("m --thinking-budget 5", ["thinking = false"], {"thinking": True}),
        ("m --thinking", ["reasoning-effort = none"], {"reasoning_effort": None}),
        ("m --kv-capacity 64", ["vram-headroom-mib = 9"], {"kv_headroom_mib": None}),
        ("m --kv-capacity auto", ["vram-headroom-mib = 9"], {"kv_headroom_mib": 9}),
        (
            "m --spec none --no-vision",
            ["spec = mtp\ndraft-tokens = 3\nvision = true\nvision-residency = cpu"],
            {"model": "m", "spec": "none", "draft_tokens": None},
        ),
        (
            "m --spec none",
            ["spec = auto\nlm-head-draft = true\nadaptive-mtp = true\nngram-draft-tokens = 9\nlookup-ngram = 5"],
            {"lm_head_draft": False, "adaptive": False, "ngram_draft_tokens": None, "lookup_ngram": 0},
        ),
        ("m --spec ngram", ["spec = mtp\nlm-head-draft = true"], {"spec": "ngram", "lm_head_draft": False}),
        ("m --full-draft-head", ["spec = mtp\nlm-head-draft = true"], {"spec": "mtp", "lm_head_draft": False}),
        ("m --device 1", ["devices = 0,1"], {"device": 1}),
    ],
)
def test_later_layers_win(parse, line, files, expected):
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in parse(line, *files).items()}
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "files", "complaint"),
    [
        ("m --prompt a --messages b", [], "--prompt a contradicts --messages b"),
        ("m --no-thinking --reasoning-effort low", [], "contradicts"),
        ("m --thinking --no-thinking", [], "contradicts"),
        ("m --spec none --draft-tokens 3", [], "contradicts"),
        ("m --thinking", ["thinking = false\nthinking-budget = 3"], "0.conf, line 2: --no-thinking contradicts"),
        ("m", ["seed = 1\nseed = 2"], "line 2: --seed 1 contradicts --seed 2"),
        ("m", ["\nmax-contxt = 1"], "line 2: there is no option max-contxt; did you mean max-context"),
        ("m", ["top-p = 0,9"], "line 1: .*--top-p"),
        ("m", ["greedy = perhaps"], "true or false"),
        ("m", ["greedy"], "expected 'key = value'"),
        ("m", ["[run]"], "no sections"),
        ("m", ["config = 0.conf"], "belongs on the command line"),
        ("m --config absent.conf", [], "cannot read absent.conf"),
        ("m --promt a", [], "did you mean --prompt"),
        ("m -promt a", [], "no option -promt; did you mean --prompt"),
        ("m --lroa-x", [], "no option --lroa-x; see --help"),
        ("m --prompt", [], "--prompt needs a value"),
        ("m --greedy=1", [], "takes no value"),
        ("m -p hello you", [], "unexpected argument 'you'.*--prompt in quotes"),
        ("m hello --messages b", [], "--prompt hello contradicts --messages b"),
        ("m", ["spec = eagle"], "line 1: .*'mtp', 'dflash', 'dflash2', 'ngram', 'auto', 'none'"),
        ("m --spec dflash --draft-model a", [], "--draft-model a needs loading a drafter"),
        ("m", ["kv-dtype = fp5"], "line 1: .*no KV format 'fp5'; choose one of bf16, int8, fp8"),
        ("m", ["kv-dtype = int9"], "there is no KV format 'int9'"),
        ("m --nvfp4-w4a8-int", [], "--nvfp4-w4a8-int needs"),
        ("m --lora-scaled a 1", [], "--lora-scaled needs"),
    ],
)
def test_mistakes_are_named(parse, line, files, complaint):
    with pytest.raises(NinferError, match=complaint):
        parse(line, *files)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("secret # a note", "secret"),
        ("secret\t;a note", "secret"),
        ('"se # cret"  # the "main" key', "se # cret"),
        ("se#cr;et", "se#cr;et"),
        ("#secret", "#secret"),
        ("# to be chosen", ""),
    ],
)
def test_a_comment_may_follow_a_value(text, value, caplog):
    assert [entry.value for entry in parse_config(f"api-key = {text}", "f")] == [value]
    assert not caplog.messages


def test_unquoted_free_text_keeps_its_comment_with_a_warning(caplog):
    entries = parse_config("stop = END  # a note\nstop = 'a # b' # a note\nstop = ### b", "f")
    assert [entry.value for entry in entries] == ["END  # a note", "a # b", "### b"]
    assert [message.split(":")[0] for message in caplog.messages] == ["f, line 1"]


def test_tuning_flags_get_one_notice_each(parse, capsys):
    parse("m --no-prefill-cublas --log-colours off --kv-dtype bf16 --no-vision")
    notices = capsys.readouterr().err.splitlines()
    assert [notice.split()[1] for notice in notices] == ["--no-prefill-cublas", "--log-colours"]
    parse("m --no-prefill-cublas --log-level warning")
    assert capsys.readouterr().err == ""


def test_every_switch_has_a_no_form_and_no_flag_is_also_foreign():
    for option in COMMAND.params:
        assert option.opts[0].removeprefix("--") not in ninfer_compat.FLAGS
        if getattr(option, "is_flag", False):
            assert option.secondary_opts == [option.opts[0].replace("--", "--no-")]


@quick
@given(st.text(st.characters(exclude_characters="\r\n\0", codec="utf-8")), st.sampled_from("'\""))
def test_any_quoted_value_survives(value, quote):
    assert [entry[:2] for entry in parse_config(f"Stop = {quote}{value}{quote}\n", "f")] == [("stop", value)]


@quick
@given(st.text("a=#;[ '\"\n\r\0"))
def test_any_text_parses_or_names_a_line(text):
    try:
        origins = [entry.origin for entry in parse_config(text, "f")]
    except NinferError as error:
        origins = [str(error)]
    assert all(origin.startswith("f, line ") for origin in origins)
