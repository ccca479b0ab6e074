"""Refuses the operations, and the fields of operations, that have no CUDA kernel.

Only what the kernels do implement is listed, so a field that is added to `ops/protocol.py` is refused until it is.
"""

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.protocol import Attention, DeltaNet, Epilogue, Moe

IMPLEMENTED = {Attention: {"causal", "amplitude", "biases"}, Moe: {"shared", "shared_score"}}
"""The optional fields that the kernels honour. Every other must have its default."""
_NAMES = {
    "window": "a sliding window",
    "score_scale": "a scale on attention scores",
    "value_norm": "a norm of attention's values",
    "sinks": "attention sinks",
    "bias": "a bias on a projection",
    "logit_bias": "a bias on the router",
    "expert_biases": "biases in experts",
    "latent": "latent attention",
    "sigmoid": "sigmoid routing",
    "selection_bias": "a bias on the choice of experts",
    "groups": "groups of experts",
    "normalises": "routing weights that do not add up to one",
    "norm": "a norm after a branch",
    "norms": "norms inside a mixture of experts",
    "scale": "a scaled embedding",
    "scales": "scaled routing weights",
    "soft_cap": "a soft cap on logits",
    "residual_scale": "a scaled residual stream",
}


class MissingKernelError(NinferError):
    """The model needs an operation that only the reference backend has."""


def require_kernels(declared: Attention | DeltaNet | Epilogue | Moe) -> None:
    missing = list(_missing(declared))
    if isinstance(declared, Moe) and declared.shared and declared.shared_score is None:
        missing.append("a shared expert without a gate")
    if not missing:
        return
    *others, last = missing
    listed = f"{', '.join(others)} and {last}" if others else last
    raise MissingKernelError(f"this model needs {listed}, which the GPU cannot run yet; it runs with --backend cpu")


def _missing(declared: Any) -> Iterator[str]:
    for field in fields(declared):
        value, default = getattr(declared, field.name), field.default
        if default is MISSING or field.name in IMPLEMENTED.get(type(declared), ()):
            continue
        if is_dataclass(default):
            yield from _missing(value)
        elif value is not default and (default is None or value != default):
            unnamed = f"the {field.name} {value.name}" if isinstance(value, Enum) else field.name
            yield _NAMES.get(field.name, unnamed)
