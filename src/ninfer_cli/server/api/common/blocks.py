"""The base of the models for the blocks (Messages) and items (Responses) that clients resend on every turn."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, BeforeValidator, ValidationError, ValidationInfo, field_validator, model_validator

from ninfer_cli.base.json import as_text
from ninfer_cli.server.api.common.fields import BodyFields
from ninfer_cli.server.http.bodies import MAX_ITEMS

LENIENT = "lenient"
"""Earlier turns are validated with this context, since refusing one would end its conversation."""


class HistoryFields(BodyFields):
    """In the `LENIENT` context, a missing member is empty, and a mistyped one is its JSON text or its default."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: object, info: ValidationInfo) -> object:
        if info.context != LENIENT or not isinstance(given, dict):
            return given
        required = (name for name, field in cls.model_fields.items() if field.is_required())
        return given | {name: "" for name in required if given.get(name) is None}

    @field_validator("*", mode="wrap")
    @classmethod
    def _mend(cls, value: object, validate: Callable[[object], object], info: ValidationInfo) -> object:
        try:
            return validate(value)
        except ValidationError:
            if info.context != LENIENT:
                raise
            with suppress(ValidationError):
                return validate(as_text(value))
            if (field := cls.model_fields[str(info.field_name)]).is_required():
                raise
            return field.get_default(call_default_factory=True)


def by_type(kinds: Mapping[str, type[BaseModel]], untyped: str = "") -> BeforeValidator:
    """Reads an object as the model for its `type`. Any other type is left to the field's own, more general model."""

    def read(value: object, info: ValidationInfo) -> object:
        kind = (value.get("type") or untyped) if isinstance(value, dict) else None
        model = kinds.get(kind) if isinstance(kind, str) else None
        return value if model is None else model.model_validate(value, context=info.context)

    return BeforeValidator(read)


def text_as(kind: str) -> BeforeValidator:
    """Reads a string as a list of one part of that type. In the `LENIENT` context, an untyped member is text too."""

    def part(member: Any) -> object:
        typed = isinstance(member, dict) and isinstance(member.get("type"), str)
        return member if typed else {"type": kind, "text": as_text(member)}

    def read(value: object, info: ValidationInfo) -> object:
        if isinstance(value, list) and info.context == LENIENT:
            return [part(member) for member in value[: MAX_ITEMS + 1] if member is not None]
        return [part(value)] if isinstance(value, str) else value

    return BeforeValidator(read)
