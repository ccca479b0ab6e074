"""The speculation flags, and what `ninfer run` makes of them."""

import re

import pytest

from ninfer_cli.cli.commands import run
from ninfer_cli.engine.spec.config import Speculation
from tests.support.fixtures import upstream

PROMPT = "--prompt", "Explain prefill and decode in two sentences."
PLAIN = "--max-context 8192 --max-new 32 --kv-dtype int8"


@pytest.fixture
def model():
    return upstream("tiny-dense")[0]


def summary(stderr):
    return dict(re.findall(r"^summary  (.+?)  +(.+)$", stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("flags", "expected", "notice"),
    [
        ("--spec none --ngram-draft-tokens 0 --lookup-ngram 0 --no-lm-head-draft", None, ""),
        ("", Speculation("auto"), ""),
        ("--draft-tokens 2", Speculation("auto", 2), ""),
        ("--spec none --ngram-min-match 8", None, "does nothing with --spec none"),
        ("--spec auto", Speculation("auto"), ""),
        ("--spec mtp --draft-tokens 5 --lm-head-draft --adaptive-mtp", Speculation("mtp", 5, True, True), ""),
        ("--spec dflash --full-draft-head --ngram-draft-tokens 0", Speculation("dflash", None, False, False, 0), ""),
        ("--spec dflash2 --ngram-draft-tokens 63", Speculation("dflash2", ngram_draft_tokens=15), "lowered to 15"),
        ("--lookup-ngram 3", Speculation("ngram", ngram_min_match=4), "--spec ngram --ngram-min-match 4"),
        ("--spec mtp --lookup-ngram 6", Speculation("mtp", ngram_min_match=6), "served by n-gram drafting"),
        ("--lookup-ngram 6 --ngram-min-match 20", Speculation("ngram", ngram_min_match=20), "served by"),
    ],
)
def test_flags_become_settings(ninfer, monkeypatch, flags, expected, notice):
    started = []
    monkeypatch.setattr(run, "_run", lambda *arguments: started.append(arguments[4].speculation))
    code, _, err = ninfer.run("m", *PROMPT, *flags.split())
    assert (code, started) == (0, [expected])
    assert notice in err
    assert len(err.splitlines()) == bool(notice)


@pytest.mark.parametrize("command", [("run", *PROMPT), ("serve",), ("bench",), ("compile", "--arch", "86")])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spec none --draft-tokens 3", "--spec none contradicts --draft-tokens 3"),
        ("--spec mtp --lm-head-draft --full-draft-head", "--lm-head-draft contradicts --full-draft-head"),
        ("--spec ngram --ngram-min-match 3", "ngram-min-match must be a whole number from 4 to 64"),
    ],
)
def test_each_command_names_a_mistake_before_the_model_is_sought(ninfer, command, flags, message):
    assert message in ninfer.fails(*command, "absent.ninfer", *flags.split())


@pytest.mark.parametrize("command", [("run", *PROMPT), ("bench",)])
@pytest.mark.parametrize("flags", ["dflash2", "mtp --draft-tokens 16", "mtp --ngram-draft-tokens 64"])
def test_what_a_file_cannot_serve_names_what_it_holds(ninfer, model, command, flags):
    assert "this file holds mtp, a proposal head" in ninfer.fails(*command, model, "--spec", *flags.split())


def test_ninfers_first_command_runs_as_written_and_says_what_plain_decoding_does(ninfer, model):
    code, out, err = ninfer.run(model, *PROMPT, *f"{PLAIN} --spec mtp --draft-tokens 3 --lm-head-draft".split())
    assert code == 0
    assert "is past the" in err
    rows = summary(err)
    rounds, drafted, accepted = (int(rows[f"mtp {label}"]) for label in ("rounds", "drafted tokens", "accepted tokens"))
    assert 0 < rounds < drafted <= 3 * rounds
    assert sum(map(int, rows["mtp accepted by pos"].split(","))) == accepted
    assert rows["mtp acceptance rate"] == f"{100 * accepted / drafted:.1f}%"
    assert rows["mtp acceptance length"] == f"{(rounds + accepted) / rounds:.2f} tok/round"

    _, plain_out, plain_err = ninfer.run(model, *PROMPT, *PLAIN.split(), "--spec", "none")
    assert (plain_out, plain_err.partition("summary")[0]) == (out, err.partition("summary")[0])
    assert not [label for label in summary(plain_err) if "accept" in label]


def test_by_default_a_seed_gives_the_text_of_plain_decoding(ninfer, model):
    flags = model, *PROMPT, "--no-thinking", "--seed", "5", "--max-new", "24"
    (_, out, err), (_, plain_out, plain_err) = ninfer.run(*flags), ninfer.run(*flags, "--spec", "none")
    assert (out, "drafting" in plain_err) == (plain_out, False)
    assert "ninfer: drafting with mtp and n-grams, which --spec none turns off\n" in err


def test_bench_takes_no_drafter_unless_asked(ninfer):
    assert "--draft-tokens needs --spec" in ninfer.fails("bench", "absent.ninfer", "--draft-tokens", "3")


def test_a_summary_without_a_round_has_no_rates(ninfer, model):
    rows = summary(ninfer.run(model, *PROMPT, "--spec", "ngram", "--max-new", 1, "--backend", "cpu")[2])
    assert [value for label, value in rows.items() if label.startswith("ngram")] == [*"000", *["n/a"] * 3]
