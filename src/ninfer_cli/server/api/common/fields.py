"""Request fields that several routes have in common. Each group gives keywords for `Settings`."""

import re
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import parse_json
from ninfer_cli.engine.request.settings import MAX_COUNT, MAX_STOPS, SEED_BITS
from ninfer_cli.model.presets import SAMPLING_RANGES
from ninfer_cli.ops.batch import MAX_BIASES
from ninfer_cli.server.api.common.unsupported import refuse_unsupported, unsupported
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.served_model import FALLBACKS
from ninfer_cli.text.grammar.limits import MAX_CHARACTERS
from ninfer_cli.text.grammar.notations.grammar import MAX_OPTIONS, Grammar
from ninfer_cli.text.tokens.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_BIAS_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
BAN = -100.0
REPEAT_LAST_N = 64
"""The window that llama.cpp and Ollama give `repeat_penalty` by default."""
RANDOM_SEEDS = (-1, 2**32 - 1)
"""llama.cpp's seed has 32 bits, so its clients also write -1 as an unsigned number."""
_TOKEN_ID = re.compile(rf"-?[0-9]{{1,{MAX_BIAS_CHARACTERS}}}")
_CONSTRAINT_FIELDS = ("guided_json", "guided_choice", "guided_regex", "guided_grammar", "regex", "grammar", "ebnf")

Json = dict[str, Any]
Value = TypeVar("Value")
Integer = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and not value % 1 else value)]
"""An integer that may be written as 1.0, as some languages write every number."""
_LEAST, _MOST = SAMPLING_RANGES["repetition_penalty"]
Repetition = Annotated[float, Field(ge=_LEAST, le=_MOST)]


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param} {problem}", param)


def first(*values: Value | None) -> Value | None:
    return next((value for value in values if value is not None), None)


class BodyFields(BaseModel):
    """Types are strict, a null is a field left out, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class NamedSchema(BodyFields):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """The schema may stand under `json_schema`, or beside `type` as llama.cpp and the Responses API have it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self, where: str) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = first(self.json_schema.schema_ if self.json_schema else None, self.schema_)
        if schema is None and self.type == "json_schema":
            member = "json_schema.schema" if where == "response_format" else "schema"
            raise invalid(f"{where}.{member}", 'is missing; give one, or use the type "json_object"')
        return {"type": "object"} if schema is None else schema


SchemaOrText = Json | Annotated[str, Field(max_length=MAX_CHARACTERS)]
Options = Annotated[list[str], Field(fail_fast=True, min_length=1, max_length=MAX_OPTIONS)]


class StructuredOutputs(BodyFields):
    """vLLM's object, which replaces its `guided_` fields."""

    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Options | None = None
    grammar: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: object) -> object:
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if isinstance(given, dict) and given.get(name):
                raise unsupported("structured_outputs", f"not with {name}, so leave that out")
        return given


class SamplingFields(BodyFields):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Integer | None = Field(None, ge=-1, le=MAX_COUNT)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: Integer = -1

    def sampling_settings(self) -> dict[str, Any]:
        return {
            **self.model_dump(include={"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"}),
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": None if self.seed in RANDOM_SEEDS else self.seed % 2**SEED_BITS,
        }


class GenerationFields(SamplingFields):
    """Every generating route takes these fields, and refuses the known ones that its own body does not declare."""

    model: str = ""
    stream: bool = False
    max_output_tokens: Integer | None = Field(None, ge=0)
    max_completion_tokens: Integer | None = Field(None, ge=-1)
    max_tokens: Integer | None = Field(None, ge=-1)
    n_predict: Integer | None = Field(None, ge=-1)
    min_tokens: Integer | None = Field(None, ge=0, le=MAX_COUNT)
    repetition_penalty: Repetition | None = None
    repeat_penalty: Repetition | None = None
    repeat_last_n: Integer | None = Field(None, ge=-1, le=MAX_COUNT)
    logit_bias: dict[str, Any] | list[Any] = {}
    stop: str | Annotated[Many[str], Field(max_length=MAX_STOPS)] = []
    stop_sequences: Many[str] = Field([], max_length=MAX_STOPS)
    stop_token_ids: Many[Annotated[Integer, Field(ge=0, le=MAX_COUNT)]] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_CHARACTERS)
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_choice: Options | None = None
    guided_regex: str = ""
    guided_grammar: str = ""
    regex: str = ""
    grammar: str = ""
    ebnf: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(given, _declared(cls))
        return given

    @property
    def max_new(self) -> int | None:
        """The limit on output tokens. A request's -1 leaves it to the server."""
        limit = first(self.max_output_tokens, self.max_completion_tokens, self.max_tokens, self.n_predict)
        return None if limit is None or limit < 0 else min(limit, MAX_COUNT)

    def formats(self) -> dict[str, ResponseFormat | None]:
        """Give each field that can ask for a format, by its name."""
        return {"response_format": self.response_format}

    def generation_settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "max_new": self.max_new,
            **self.sampling_settings(),
            **self.model_dump(include={"min_tokens", "ignore_eos", "cache_prompt", "cache_salt"}),
            **self._repetition(),
            "logit_bias": _biases(self.logit_bias, tokenizer) or None,
            "stop": [stop for stop in dict.fromkeys(stops + self.stop_sequences) if stop] or None,
            "stop_token_ids": self.stop_token_ids or None,
            **self._constraint(),
        }

    def _repetition(self) -> dict[str, Any]:
        """Some clients send the penalty under both names. vLLM's name has no window by default, and llama.cpp's has."""
        named = {self.repetition_penalty, self.repeat_penalty} - {None}
        if len(named - {1}) > 1:
            raise invalid("repeat_penalty", "and repetition_penalty differ; give only one")
        penalty = next(iter(named - {1} or named), None)
        windowed = penalty not in (None, 1, self.repetition_penalty)
        fallbacks = {"repeat_last_n": REPEAT_LAST_N} if windowed else {}
        return {"repetition_penalty": penalty, "repeat_last_n": self.repeat_last_n, FALLBACKS: fallbacks}

    def _constraint(self) -> dict[str, Any]:
        """Several fields may constrain the answer only if they say the same."""
        inner = self.structured_outputs
        given = {
            "json_schema": self.json_schema,
            **{name: wanted and wanted.constraint(name) for name, wanted in self.formats().items()},
            **{name: getattr(self, name) for name in _CONSTRAINT_FIELDS},
            **{f"structured_outputs.{name}": getattr(inner, name) for name in ("choice", "regex", "grammar")},
            "structured_outputs.json": inner.json_,
            "structured_outputs.json_object": {"type": "object"} if inner.json_object else None,
        }
        chosen, constraint = "", None
        for name, value in given.items():
            if value not in (None, ""):
                other = _read_constraint(name, value)
                if constraint not in (None, other):
                    raise invalid(chosen, f"and {name} both constrain the answer; give only one")
                chosen, constraint = name, other
        return {"grammar" if isinstance(constraint, Grammar) else "json_schema": constraint}


class StreamOptions(BodyFields):
    include_usage: bool = False


class ChoiceFields(GenerationFields):
    """The further fields of chat and raw completions, whose responses can hold choices and timings."""

    n: Integer = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stream_options: StreamOptions = StreamOptions()
    timings_per_token: bool = False
    return_progress: bool = False


@cache
def _declared(model: type[BaseModel]) -> set[str]:
    """Give the names of a model's fields, with their other spellings."""
    aliases = [field.validation_alias for field in model.model_fields.values()]
    spellings = (str(name) for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices)
    return {*model.model_fields, *spellings}


def _read_constraint(name: str, value: Any) -> Json | Grammar:
    """The schema or grammar in a field, whose name ends with its notation."""
    try:
        if name.endswith("choice"):
            return Grammar("choice", tuple(value))
        if name.endswith("regex"):
            return Grammar("regex", value)
        if name.endswith(("grammar", "ebnf")):
            return Grammar.of_rules(value)
        schema = parse_json(value, "the JSON schema", last_key_wins=True) if isinstance(value, str) else value
    except NinferError as error:
        raise invalid(name, f"is refused: {error}") from None
    if not isinstance(schema, dict):
        raise invalid(name, "must be a JSON schema, which is an object")
    return schema


def _biases(given: dict[str, Any] | list[Any], tokenizer: Tokenizer) -> dict[int, float]:
    """OpenAI's object or llama.cpp's pairs. Text that is no number stands for its tokens, and false bans them."""
    if len(given) > MAX_BIASES:
        raise invalid("logit_bias", f"may have at most {MAX_BIASES:,} entries")
    if isinstance(given, dict):
        given = [[int(key) if _TOKEN_ID.fullmatch(key) else key, bias] for key, bias in given.items()]
    biases: dict[int, float] = {}
    for pair in given:
        if not isinstance(pair, list) or len(pair) != 2:
            raise invalid("logit_bias", "must be an object, or an array of [token, bias] pairs")
        token, bias = pair[0], BAN if pair[1] is False else pair[1]
        if type(bias) not in (int, float) or abs(bias) > -BAN:
            raise invalid("logit_bias", "values must be numbers from -100 to 100, or false")
        if isinstance(token, str) and len(token) <= MAX_BIAS_CHARACTERS:
            biases.update(dict.fromkeys(tokenizer.encode(token), float(bias)))
        elif type(token) is int and 0 <= token < tokenizer.tokenizer_size:
            biases[token] = float(bias)
        else:
            ways = f"their ids, 0 to {tokenizer.tokenizer_size - 1}, or by up to {MAX_BIAS_CHARACTERS} characters"
            raise invalid("logit_bias", f"must name tokens by {ways}")
    return biases
