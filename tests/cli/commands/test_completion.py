"""`--version`, and completion: what is suggested, and what real shells make of it."""

import os
import random
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ninfer_cli
from ninfer_cli.cli.app import COMMANDS, SCRIPTS, dispatch
from ninfer_cli.cli.commands.completion import suggest

pytestmark = pytest.mark.usefixtures("own_surroundings")

HANG_SECONDS = 60
SHELLS = {
    "bash": ("--norc --noprofile", "source <(ninfer completion bash)"),
    "zsh": ("-f", "autoload -U compinit; compinit -u -D; source <(ninfer completion zsh)"),
    "fish": ("--no-config --features no-query-term", "ninfer completion fish | source"),
}
TYPED = {
    "ninfer perp": "[perplexity]",
    "ninfer-serve qwen38-27b --profile tu": "[qwen38-27b][--profile][tuned]",
    "ninfer-serve --max-conc": "[--max-concurrency]",
    "ninfer smollm2-13": "[smollm2-135m]",
    "ninfer m --kv-dtype=rk8": "[m][--kv-dtype=rk8v4]",
    "ninfer-perplexity my": "[my model.gguf]",
    "ninfer m --messages=cha": "[m][--messages=chat.json]",
    "ninfer m --prompt cha": "[m][--prompt][cha]",
}


@pytest.mark.parametrize("script", ["ninfer", *SCRIPTS])
def test_every_script_knows_its_version(script, capsys):
    for arguments in ["--version"], ["model", "--device", "1", "--version"]:
        assert dispatch(script, arguments) == 0
        assert capsys.readouterr() == (f"{script} {ninfer_cli.__version__}\n", "")
    dispatch(script, ["--help"])
    assert "--version" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "words", "files"),
    [
        ("ninfer co", "convert compile completion", True),
        ("ninfer s", "serve smollm2-135m smollm2-360m smollm2-1.7b", True),
        ("ninfer help do", "download doctor", False),
        ("ninfer --max-n", "--max-new", False),
        ("ninfer m --no-th", "--no-thinking", False),
        ("ninfer generate m --spec d", "dflash dflash2", False),
        ("ninfer m --prompt --spec --max-n", "--max-new", False),
        ("ninfer download qwen36", "qwen36-27b qwen36-35b-a3b", False),
        ("ninfer completion ", "bash zsh fish", False),
        ("ninfer convert a ", "", True),
        ("ninfer bench --synthetic b", "bonsai2-27b", False),
        ("bin/ninfer-serve --port 1 --cors smollm2-13", "smollm2-135m", True),
        ("ninfer-serve m --profile ", "c8 int8 tuned", False),
        ("ninfer-serve m --port ", "", False),
        ("ninfer-serve m --host", "--host --host-cache-mib", False),
        ("ninfer-serve m --backend=c", "cuda cpu", False),
        ("ninfer-serve m --backend = c", "cuda cpu", False),
        ("ninfer-calibrate --out ", "", True),
        ("ninfer-perplexity m --against-kv-dtype i", "int8", False),
        ("ninfer sevre ", "", False),
    ],
)
def test_suggestions(line, words, files):
    assert suggest(line.split(" ")) == (words.split(), files)


def test_any_line_gets_words_that_fit_it():
    pieces = [*COMMANDS, "help", "-h", "--", "-", "=", "", "m", "--spec", "--config", "--version", "--x", "q", "\udcff"]
    rng = random.Random(0)
    for _ in range(60):
        line = [
            rng.choice(["ninfer", *SCRIPTS]),
            *rng.choices(pieces, k=rng.randrange(4)),
            rng.choice(["-", "q", ""]),
        ]
        assert all(word.startswith(line[-1]) for word in suggest(line).words)


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_in_a_real_shell(shell, tmp_path):
    """The scripts stand in for ours: but for `ninfer completion`, they print their arguments."""
    pty = pytest.importorskip("pty")
    if not (shutil.which(shell) and shutil.which("setsid")):
        pytest.skip(f"needs {shell} and setsid")

    (folder := tmp_path / "bin").mkdir()
    for script in "ninfer", *SCRIPTS:
        (folder / script).write_text(
            f'#!/bin/sh\n[ "$1" = completion ] && exec "{sys.executable}" -m ninfer_cli "$@"\n'
            "printf '[%s]' \"$@\" >>typed; echo >>typed\n"
        )
        (folder / script).chmod(0o755)
    for name in "my model.gguf", "chat.json":
        (tmp_path / name).touch()
    environment = {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(ninfer_cli.__file__).parents[1]),
        "HOME": str(tmp_path),
        "TERM": "dumb",
    }
    flags, setup = SHELLS[shell]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", shell, *flags.split(), "-i"], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        try:
            for count, keys in enumerate([setup, *(f"{line}\t" for line in TYPED)]):
                os.write(ours, f"{keys}\necho done''{count}\n".encode())
                shown = b""
                while f"done{count}".encode() not in shown:
                    assert select.select([ours], [], [], HANG_SECONDS)[0], shown
                    shown += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert (tmp_path / "typed").read_text().splitlines() == list(TYPED.values())
