"""Request fields that several routes have in common. Each group gives keywords for `Settings`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ninfer_cli.engine.settings import MAX_COUNT, MAX_STOPS, SEED_BITS
from ninfer_cli.ops.batch import MAX_BIASES
from ninfer_cli.server.bodies import Many
from ninfer_cli.server.errors import ApiError
from ninfer_cli.server.openai_unsupported import refuse_unsupported
from ninfer_cli.text.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_BIAS_CHARACTERS = 256
BAN = -100.0

Value = TypeVar("Value")
Whole = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and not value % 1 else value)]
"""Some languages write every number with a fraction."""


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param} {problem}", param)


def first(*values: Value | None) -> Value | None:
    return next((value for value in values if value is not None), None)


class Fields(BaseModel):
    """Types are strict, a null is a field left out, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class NamedSchema(Fields):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """The schema may stand under `json_schema`, or beside `type` as llama.cpp and the Responses API have it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = first(self.json_schema.schema_ if self.json_schema else None, self.schema_)
        if schema is None and self.type == "json_schema":
            raise invalid("response_format.json_schema.schema", 'is missing; give one, or use the type "json_object"')
        return {"type": "object"} if schema is None else schema


class ThinkingFields(Fields):
    """The extensions by which clients steer reasoning and the chat template."""

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, max_length=16)
    thinking_budget: Whole | None = Field(
        None,
        ge=-1,
        le=MAX_COUNT,
        validation_alias=AliasChoices(
            "thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens"
        ),
    )
    chat_template_kwargs: dict[str, Any] = {}

    def thinking_settings(self) -> dict[str, Any]:
        """A budget of 0 turns thinking off, and -1 is none given."""
        variables = dict(self.chat_template_kwargs)
        thinking = self._agreed(variables, "enable_thinking", bool)
        effort = self._agreed(variables, "reasoning_effort", str)
        if (preserve := self._agreed(variables, "preserve_thinking", bool)) is not None:
            variables["preserve_thinking"] = preserve
        return {
            "thinking": False if self.thinking_budget == 0 else thinking,
            "reasoning_effort": effort,
            "thinking_budget": None if self.thinking_budget in (0, -1) else self.thinking_budget,
            "template_variables": variables,
        }

    def _agreed(self, variables: dict[str, Any], name: str, kind: type[Value]) -> Value | None:
        """Take out a variable that is also a field."""
        outer, inner = getattr(self, name), variables.pop(name, None)
        if inner is not None and not isinstance(inner, kind):
            raise invalid(
                f"chat_template_kwargs.{name}", "must be " + ("true or false" if kind is bool else "a string")
            )
        if None not in (outer, inner) and outer != inner:
            raise invalid(name, f"and chat_template_kwargs.{name} disagree; give only one")
        return first(outer, inner)


class StreamOptions(Fields):
    include_usage: bool = False


class SamplingFields(Fields):
    """What every generating route takes."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Whole | None = Field(None, ge=-1, le=MAX_COUNT)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: Whole = -1

    def sampling_settings(self, limit: int | None, stops: Sequence[str] = ()) -> dict[str, Any]:
        """-1 is the server's own limit, no top-k, and a random seed."""
        return {
            "max_new": None if limit is None or limit < 0 else min(limit, MAX_COUNT),
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(self.top_k, 0),
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "seed": None if self.seed == -1 else self.seed % 2**SEED_BITS,
            "stop": [stop for stop in stops if stop] or None,
        }


class GenerationFields(SamplingFields):
    """What chat and raw completions both take."""

    model: str = ""
    max_completion_tokens: Whole | None = Field(None, ge=-1)
    max_tokens: Whole | None = Field(None, ge=-1)
    n_predict: Whole | None = Field(None, ge=-1)
    n: Whole = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    logit_bias: dict[str, Any] | list[Any] = {}
    stop: str | Annotated[Many[str], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Many[Annotated[Whole, Field(ge=0, le=MAX_COUNT)]] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    timings_per_token: bool = False
    return_progress: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(given)
        return given

    def generation_settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        limit = first(self.max_completion_tokens, self.max_tokens, self.n_predict)
        schema = self.response_format and self.response_format.constraint()
        if schema is not None and self.json_schema is not None:
            raise invalid("json_schema", "and response_format both constrain the answer; give only one")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return self.sampling_settings(limit, stops) | {
            "logit_bias": _biases(self.logit_bias, tokenizer) or None,
            "stop_token_ids": self.stop_token_ids or None,
            "ignore_eos": self.ignore_eos,
            "cache_prompt": self.cache_prompt,
            "json_schema": first(schema, self.json_schema),
        }


def _biases(given: dict[str, Any] | list[Any], tokenizer: Tokenizer) -> dict[int, float]:
    """OpenAI's object by token id, or llama.cpp's pairs, in which text stands for its tokens and false bans them."""
    if len(given) > MAX_BIASES:
        raise invalid("logit_bias", f"may have at most {MAX_BIASES:,} entries")
    if isinstance(given, dict):
        given = [[int(key) if key.isdecimal() and len(key) < 20 else None, bias] for key, bias in given.items()]
    biases: dict[int, float] = {}
    for pair in given:
        if not isinstance(pair, list) or len(pair) != 2:
            raise invalid("logit_bias", "must be an object, or an array of [token, bias] pairs")
        token, bias = pair[0], BAN if pair[1] is False else pair[1]
        if type(bias) not in (int, float) or abs(bias) > -BAN:
            raise invalid("logit_bias", "values must be numbers from -100 to 100, or false")
        if isinstance(token, str) and len(token) <= MAX_BIAS_CHARACTERS:
            biases.update(dict.fromkeys(tokenizer.encode(token), float(bias)))
        elif type(token) is int and 0 <= token < tokenizer.public_tokens:
            biases[token] = float(bias)
        else:
            raise invalid("logit_bias", f"must name tokens by their ids, 0 to {tokenizer.public_tokens - 1}")
    return biases
