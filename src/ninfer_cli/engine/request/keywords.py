"""The keywords of `Engine`'s methods that generate. Each is the field of `Settings` that has its name."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, TypedDict

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.settings import Settings


class CompletionKeywords(TypedDict, total=False):
    """The keywords that need no chat template."""

    max_new: int | None
    json_schema: dict[str, Any] | None
    greedy: bool
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool
    raw_output: bool
    logprobs: bool
    """The same as `top_logprobs=0`."""
    top_logprobs: int | None


class ChatKeywords(CompletionKeywords, total=False):
    """`tools` and `trust_media_sources` belong to the conversation, and are no settings."""

    tools: Sequence[dict[str, Any]] | None
    trust_media_sources: bool
    thinking: bool
    reasoning_effort: str | None
    thinking_budget: int | None
    reasoning_stop: str | Iterable[str] | None
    parse_tools: bool
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str | None
    parallel_tool_calls: bool


_FIELDS = {field.name: field for field in fields(Settings)}
_TOOL_CHOICES = ("auto", "none", "required")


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
    given = {name: value for name, value in with_tuples(keywords).items() if name in _FIELDS}
    if not isinstance(logprobs := keywords.get("logprobs"), bool | None):
        raise NinferError(f"logprobs must be True or False, not {logprobs!r}; top_logprobs takes a number")
    if logprobs and given.get("top_logprobs") is None:
        given["top_logprobs"] = 0
    if given.get("logit_bias") is None:
        given.pop("logit_bias", None)
    elif not isinstance(given["logit_bias"], Mapping):
        raise NinferError("logit_bias must be a dict from token ids to numbers")
    if given.get("tool_choice", "auto") not in _TOOL_CHOICES:
        raise NinferError(f"tool_choice must be one of {', '.join(_TOOL_CHOICES)}; tool_name forces one tool")
    if not isinstance(given.get("tool_name"), str | None):
        raise NinferError("tool_name must be a string")
    settings = Settings(**given)
    settings.check_for_reader()
    return settings
