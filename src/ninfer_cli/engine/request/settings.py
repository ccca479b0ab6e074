"""What a caller may ask of one generation."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import check_value
from ninfer_cli.model.presets import MAX_TOP_K, SAMPLING_RANGES
from ninfer_cli.ops.batch import ALL_TOKENS, MAX_BIASES, MAX_TOP_LOGPROBS, Sampling
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, EFFORTS

NO_EFFORT = "none"
SEED_BITS = 64
MAX_COUNT = 2**31 - 1
MAX_BIAS = 10_000
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_MESSAGE_CHARACTERS = 4096
POST_THINKING_TEMPERATURE = 0.2
POST_THINKING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed")

ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none"]

_INTEGER_RANGES = {
    "top_k": (0, MAX_TOP_K),
    "repeat_last_n": (ALL_TOKENS, MAX_COUNT),
    "seed": (0, 2**SEED_BITS - 1),
    "max_new": (0, MAX_COUNT),
    "min_tokens": (0, MAX_COUNT),
    "thinking_budget": (1, MAX_COUNT),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
}


@dataclass(frozen=True)
class Settings:
    """None means the preset's value, the template's effort, no limit, or a random seed."""

    max_new: int | None = None
    """0 reads the prompt and generates nothing."""
    min_tokens: int = 0
    """Stop tokens and stop strings end nothing until this many tokens have been generated."""
    thinking: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    thinking_budget_message: str | None = None
    """The words that close the reasoning at its budget, in place of the family's."""
    reasoning_loop: Literal["off", "stop", "conclude"] = "off"
    """What is done when the reasoning repeats itself."""
    reasoning_format: ReasoningFormat = "auto"
    """Where a chat completion carries the reasoning."""
    post_thinking: Mapping[str, float] | Literal[False] = False
    """The `POST_THINKING_FIELDS` that change once reasoning has ended. The temperature falls even if none is given."""
    greedy: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    """How many of the latest tokens the repetition penalty counts. -1 is all of them, and 0 none."""
    seed: int | None = None
    stop: Sequence[str] = ()
    reasoning_stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    raw_output: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """None asks for no logprobs, and 0 for only those of the sampled tokens."""
    ignore_eos: bool = False
    json_schema: dict[str, Any] | None = None
    """The schema that the answer must match. `{"type": "object"}` is JSON mode."""
    grammar: Grammar | None = None
    """The grammar that the answer must match."""
    parse_tools: bool = False
    """Whether calls to the conversation's tools are delivered as calls, or left in the text."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None
    """Forces a call to this tool."""
    tool_schemas: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Schemas that the arguments of these tools are held to, in place of those that the prompt shows."""
    forbidden_tools: frozenset[str] = frozenset()
    """Tools that the client has but does not allow now. It would run a call to one, so that counts as malformed."""
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """More variables for the chat template, such as `preserve_thinking`."""
    continue_final: bool = False
    """Whether a final assistant message is continued in place. Otherwise a new turn follows it."""
    cache_prompt: bool = True
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal."""

    def __post_init__(self) -> None:
        for name, (low, high) in SAMPLING_RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_range(name, value, Real, low, high)
        for name, (low, high) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_range(name, value, Integral, low, high)
        for token_id in self.stop_token_ids:
            _check_range("a stop token id", token_id, Integral, 0, MAX_COUNT)
        if len(self.logit_bias) > MAX_BIASES:
            raise NinferError(f"logit_bias may name at most {MAX_BIASES:,} tokens")
        for token_id, bias in self.logit_bias.items():
            _check_range("a biased token id", token_id, Integral, 0, MAX_COUNT)
            _check_range("a logit bias", bias, Real, -MAX_BIAS, MAX_BIAS)
        if not isinstance(self.json_schema, dict | None):
            raise NinferError('the JSON schema must be an object, such as {"type": "object"}')
        check_value(self.json_schema, "the JSON schema")
        if self.grammar is not None and self.json_schema is not None:
            raise NinferError("a JSON schema and a grammar both constrain the answer; give only one")
        check_value(dict(self.template_variables), "a template variable")
        if self.max_new is not None and self.min_tokens > self.max_new:
            raise NinferError(f"min_tokens must not be more than the limit of {self.max_new:,} tokens")
        _check_post_thinking(self.post_thinking or {})
        _check_message(self.thinking_budget_message or "")
        _check_stops("stop", self.stop)
        _check_stops("reasoning_stop", self.reasoning_stop)
        if self.reasoning_effort not in (None, NO_EFFORT, *EFFORTS):
            choices = ", ".join((NO_EFFORT, *EFFORTS))
            raise NinferError(f"there is no reasoning effort {self.reasoning_effort!r}; choose one of {choices}")
        if not self.thinks and (self.thinking_budget or self.reasoning_effort in EFFORTS):
            raise NinferError(
                "a thinking budget or a reasoning effort needs thinking; leave it out or turn thinking on"
            )

    @property
    def thinks(self) -> bool:
        return bool(self.thinking) and self.reasoning_effort != NO_EFFORT

    @property
    def constrains_answer(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    def check_for_reader(self) -> None:
        """Refuse what only the server's protocols have a use for: no output, or JSON that may be cut short."""
        if self.max_new is not None:
            _check_range("max_new", self.max_new, Integral, 1, MAX_COUNT)
        cuts = self.stop or self.reasoning_stop or self.stop_token_ids
        if self.json_schema is not None and (cuts or self.raw_output):
            raise NinferError("JSON output excludes stop strings, stop tokens and raw output; leave those out")

    def sampling(self, preset: Sampling, *, preset_penalties: bool) -> Sampling:
        """The values that were given, and `preset` for the rest. Temperature 0 never takes the preset's penalties."""
        given: dict[str, Any] = {
            name: float(value) for name in SAMPLING_RANGES if (value := getattr(self, name)) is not None
        }
        given["biases"] = tuple((int(token_id), float(bias)) for token_id, bias in self.logit_bias.items())
        given["top_logprobs"] = self.top_logprobs
        given |= {name: int(value) for name in ("top_k", "repeat_last_n") if (value := getattr(self, name)) is not None}
        if self.greedy:
            given["temperature"] = 0.0
        if not (preset_penalties and given.get("temperature", preset.temperature)):
            preset = replace(preset, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0)
        seed = secrets.randbits(SEED_BITS) if self.seed is None else int(self.seed)
        return replace(preset, seed=seed, **given)

    def after_thinking(self, sampling: Sampling) -> "Settings | None":
        """The settings for the answer, if they change after reasoning that was sampled with `sampling`."""
        if self.post_thinking is False or self.greedy:
            return None
        usual = {"temperature": min(sampling.temperature, POST_THINKING_TEMPERATURE), "seed": sampling.seed}
        changes: dict[str, Any] = {**usual, **self.post_thinking}
        return replace(self, **changes)


def _check_post_thinking(changes: Mapping[str, float]) -> None:
    for name, value in changes.items():
        if name not in POST_THINKING_FIELDS:
            raise NinferError(f"post-thinking has no {name!r}; choose among {', '.join(POST_THINKING_FIELDS)}")
        kind, ranges = (Real, SAMPLING_RANGES) if name in SAMPLING_RANGES else (Integral, _INTEGER_RANGES)
        _check_range(f"post-thinking-{name}", value, kind, *ranges[name])


def _check_message(message: str) -> None:
    check_value(message, "thinking-budget-message")
    if len(message) > MAX_MESSAGE_CHARACTERS:
        raise NinferError(f"thinking-budget-message may have at most {MAX_MESSAGE_CHARACTERS:,} characters")
    if message.partition(DEFAULT_SYNTAX.think_close)[2].strip():
        raise NinferError(f"thinking-budget-message must have no text after {DEFAULT_SYNTAX.think_close}")


def _check_range(name: str, value: Any, kind: type[Any], low: float, high: float) -> None:
    if not (isinstance(value, kind) and low <= value <= high):
        number = "a whole number" if kind is Integral else "a number"
        raise NinferError(f"{name.replace('_', '-')} must be {number} from {low} to {high:,}, not {value!r}")


def _check_stops(name: str, stops: Sequence[str]) -> None:
    name = name.replace("_", "-")
    if len(stops) > MAX_STOPS:
        raise NinferError(f"{name} may be given at most {MAX_STOPS} times")
    for stop in stops:
        if not (isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS):
            raise NinferError(f"each {name} must be a string of 1 to {MAX_STOP_CHARACTERS:,} characters")
        check_value(stop, name)


def settings_for(request: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """Merge two mappings of `Settings` fields, in which None is unset. The request overrides the defaults."""
    asked, flagged = _given(request), _given(defaults)
    fields = flagged | asked
    fields["template_variables"] = {**flagged.get("template_variables", {}), **asked.get("template_variables", {})}
    fields["greedy"] = bool(flagged.get("greedy") or asked.get("greedy"))
    fields["post_thinking"] = _post_thinking(asked, flagged.get("post_thinking", False))

    fields["thinking"] = next((wish for wish in (_thinks(asked), _thinks(flagged)) if wish is not None), True)
    if not fields["thinking"] or fields.get("reasoning_effort") == NO_EFFORT:
        fields.pop("reasoning_effort", None)
    if not fields["thinking"]:
        fields.pop("thinking_budget", None)
    return Settings(**fields)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _post_thinking(asked: Mapping[str, Any], flagged: Any) -> Any:
    """The flags do not take the answer away from a request that asks for temperature 0."""
    if "post_thinking" not in asked:
        return asked.get("temperature") != 0 and flagged
    return asked["post_thinking"] is not False and {**(flagged or {}), **asked["post_thinking"]}


def _thinks(fields: Mapping[str, Any]) -> bool | None:
    if fields.get("thinking") is False or fields.get("reasoning_effort") == NO_EFFORT:
        return False
    return True if fields.keys() & {"thinking", "reasoning_effort", "thinking_budget"} else None
