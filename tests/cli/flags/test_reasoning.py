"""The flags for the control of reasoning reach a request's settings."""

import shlex

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.cli.commands import run, serve
from ninfer_cli.cli.terminal.console import log
from ninfer_cli.engine.request.settings import settings_for


@pytest.fixture(params=["run m.gguf --prompt Hi", "serve m.gguf"])
def settings_of(request, monkeypatch):
    found = []
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "level", log.level)
    monkeypatch.setattr(run, "_run", lambda model, conversation, template, settings, *rest: found.append(settings))
    monkeypatch.setattr(serve, "_serve", lambda _, setup: found.append(settings_for({}, setup.options.defaults)))

    def settings_of(line):
        dispatch("ninfer", shlex.split(f"{request.param} {line}"))
        return found.pop()

    return settings_of


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", False),
        ("--post-thinking", {}),
        ("--post-thinking-top-k 5 --no-post-thinking", False),
        ("--post-thinking-temperature 0 --post-thinking-top-p 0.5", {"temperature": 0, "top_p": 0.5}),
        (
            "--post-thinking-sampler 'temp=0.3, top_k=9,presence=1' --post-thinking-top-k 5",
            {"temperature": 0.3, "top_k": 5, "presence_penalty": 1},
        ),
    ],
)
def test_post_thinking(settings_of, line, expected):
    assert settings_of(line).post_thinking == expected


def test_loops_and_the_budget_s_words(settings_of):
    settings = settings_of("--reasoning-loop conclude --thinking-budget-message 'So:'")
    assert (settings.reasoning_loop, settings.thinking_budget_message) == ("conclude", "So:")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--post-thinking-sampler heat=1", "KEY=NUMBER pairs with the keys temp, .* not 'heat=1'"),
        ("--post-thinking-sampler top_k=0.5", "not 'top_k=0.5'"),
        ("--post-thinking-sampler temp=nan", "post-thinking-temperature must be a number from 0 to 2"),
        ("--post-thinking-top-k -1", "post-thinking-top-k must be a whole number"),
    ],
)
def test_a_bad_value_is_refused_before_the_model_loads(settings_of, line, complaint):
    with pytest.raises(NinferError, match=complaint):
        settings_of(line)
