"""An artifact's directory: what the model holds (`Directory`) and at which offsets (`PayloadLayout`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

RAW_BYTES = "raw_bytes_v1"


@dataclass(frozen=True)
class TensorRecord:
    """A tensor as the file describes it. The format may be one that we cannot read."""

    shape: tuple[int, ...]
    format: str
    layout: str
    bytes: int
    divisors: int = 1


class ValueRange(NamedTuple):
    """Values `begin` to `end` of the flattened tensor `id`."""

    id: str
    begin: int
    end: int


Binding: TypeAlias = str | tuple[ValueRange, ...]
"""A binding is the id of a whole tensor, or ranges of values to be concatenated."""


@dataclass(frozen=True)
class Use:
    """One multiplication of a bound matrix by an activation."""

    parameter: str
    input: str
    policy: str | None = None
    auxiliaries: Mapping[str, Binding] = field(default_factory=dict)


@dataclass(frozen=True)
class Component:
    """The text model, or an optional part such as a drafter or the vision tower."""

    config: Mapping[str, Any]
    resources: Mapping[str, str] = field(default_factory=dict)
    """The object id of each resource, by role."""
    target: str | None = None
    proposal: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Directory:
    """What an artifact holds."""

    components: Mapping[str, Component]
    tensors: Mapping[str, TensorRecord]
    encodings: Mapping[str, str]
    """The encoding of each resource, by object id."""
    bindings: Mapping[str, Binding]
    uses: tuple[Use, ...]
    metadata: Mapping[str, Any]
    provenance: Mapping[str, Any]


@dataclass(frozen=True)
class PayloadLayout:
    """Where the objects lie in the payload, and which files hold the payload."""

    extents: Mapping[str, tuple[int, int]]
    """The (offset, bytes) of each object by id, in ascending order."""
    files: tuple[tuple[str | None, int], ...]
    """The (name, payload bytes) of each file. The entry file comes first and has no name."""


def resource_id(role: str, component: str = "text") -> str:
    return f"resource/{component}/{role}"
