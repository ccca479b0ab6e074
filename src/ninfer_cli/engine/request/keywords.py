"""The keywords of `Engine`'s methods that generate. Most are the field of `Settings` that has their name."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from types import UnionType
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints

from ninfer_cli.base.errors import NinferError, check_range
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.ops.readout import Readout
from ninfer_cli.text.grammar.notations.grammar import Grammar


class CompletionKeywords(TypedDict, total=False):
    """The keywords that need no chat template."""

    max_new: int | None
    min_tokens: int
    json_schema: dict[str, Any] | None
    choice: Sequence[str] | None
    regex: str | None
    grammar: str | None
    """GBNF or Lark."""
    greedy: bool
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool
    raw_output: bool
    logprobs: bool
    """The same as `top_logprobs=0`."""
    top_logprobs: int | None
    prompt_logprobs: int | None


class ChatKeywords(CompletionKeywords, total=False):
    """`tools` and `trust_media_sources` belong to the conversation, and are no settings."""

    tools: Sequence[dict[str, Any]] | None
    trust_media_sources: bool
    thinking: bool
    reasoning_effort: str | None
    thinking_budget: int | None
    thinking_budget_message: str | None
    reasoning_loop: Literal["off", "stop", "conclude"]
    post_thinking: bool | Mapping[str, float]
    reasoning_stop: str | Iterable[str] | None
    parse_tools: bool
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str | None
    parallel_tool_calls: bool


_FIELDS = {field.name: field for field in fields(Settings)}
_KEYWORDS = get_type_hints(ChatKeywords)
_KINDS: dict[str, tuple[type | UnionType, str]] = {
    "logprobs": (bool, "True or False; top_logprobs takes a number"),
    "logit_bias": (Mapping, "a dict from token ids to numbers"),
    "post_thinking": (bool | Mapping, "True, False or a dict of sampling options"),
    "choice": (Collection, "a list of strings"),
    **dict.fromkeys(("regex", "grammar", "tool_name", "thinking_budget_message"), (str, "a string")),
}
"""The types that `Settings` takes on trust, and how a message asks for each."""


def check_names(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise `TypeError` for an unknown keyword, as Python would."""
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
            raise TypeError(f"{owner} has no option {name!r}; the nearest is {near[0]!r}")


def several(value: object) -> tuple[Any, ...]:
    """Turn None, one value or many into a tuple."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def with_tuples(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Read each keyword that takes one value or many into a tuple, so that an iterator serves a whole batch."""
    return {
        name: several(value) if name in _FIELDS and _FIELDS[name].default == () else value
        for name, value in keywords.items()
    }


def settings_of(keywords: Mapping[str, Any]) -> Settings:
    """None takes a keyword's default."""
    given = {name: value for name, value in with_tuples(keywords).items() if value is not None}
    for name, value in given.items():
        _check_type(name, value)
    if given.get("logprobs"):
        given.setdefault("top_logprobs", 0)
    if given.get("post_thinking") is True:
        given["post_thinking"] = {}
    given["grammar"] = _grammar(given)
    settings = Settings(**{name: value for name, value in given.items() if name in _FIELDS})
    settings.check_for_reader()
    return settings


def with_readout(request: Request, top: int | None) -> Request:
    """Apply `prompt_logprobs`, which is no setting."""
    check_range("prompt_logprobs", top, 0, MAX_TOP_LOGPROBS)
    if top is None:
        return request
    return replace(request, readout=Readout(range(len(request.prompt.token_ids) - 1), int(top)))


def _check_type(name: str, value: object) -> None:
    if get_origin(hint := _KEYWORDS[name]) is Literal and value not in get_args(hint):
        raise NinferError(f"{name} must be one of {', '.join(get_args(hint))}")
    if name in _KINDS and not isinstance(value, _KINDS[name][0]):
        raise NinferError(f"{name} must be {_KINDS[name][1]}")


def _grammar(given: Mapping[str, Any]) -> Grammar | None:
    if len(named := [name for name in ("json_schema", "choice", "regex", "grammar") if name in given]) > 1:
        raise NinferError(f"{' and '.join(named)} each constrain the answer; give only one")
    if (choices := given.get("choice")) is not None:
        if isinstance(choices, str) or not all(isinstance(one, str) for one in choices):
            raise NinferError("choice must be a list of strings")
        return Grammar("choice", tuple(choices))
    if "regex" in given:
        return Grammar("regex", given["regex"])
    return Grammar.of_rules(given["grammar"]) if "grammar" in given else None
