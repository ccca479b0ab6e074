"""Refuses the operations, and the fields of operations, that have no CUDA kernel.

Only what the kernels do implement is listed, so a field that is added to `ops/protocol.py` is refused until it is.
"""

from collections.abc import Collection, Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.cuda.runtime.workspace import WARP
from ninfer_cli.ops.protocol import Attention, DeltaNet, Epilogue, Latent, Moe, Routing

OF_A_GATED_MATRIX = frozenset({"activation"})
OF_A_BRANCH = frozenset({"bias", "norm", "residual_scale"})
OF_A_TABLE = frozenset({"scale", "soft_cap"})
"""These three are the steps of an epilogue that each use of a matrix has. A table is the embedding or the head."""
IMPLEMENTED: dict[type, Collection[str]] = {
    Attention: {"causal", "window", "amplitude", "biases", "score_scale", "value_norm", "sinks", "latent"},
    DeltaNet: {"tiled"},
    Latent: {"query_norm", "query_up"},
    Moe: {"shared", "shared_score", "activation", "routing", "expert_biases", "norms", "epilogue"},
    Routing: {"logit_bias", "sigmoid", "selection_bias", "groups", "normalises", "scales"},
    Epilogue: OF_A_GATED_MATRIX | OF_A_BRANCH | OF_A_TABLE,
}
"""The optional fields that the kernels honour. Every other must have its default."""
MAX_GROUPS = WARP


class MissingKernelError(NinferError):
    """The model needs an operation that only the reference backend has."""


def require_kernels(declared: Attention | DeltaNet | Epilogue | Moe) -> None:
    _refuse([*_missing(declared), *(_missing_in_moe(declared) if isinstance(declared, Moe) else ())])


def require_steps(epilogue: Epilogue, implemented: Collection[str], use: str) -> None:
    """Refuse an epilogue with steps that this use of a matrix lacks."""
    _refuse([f"`{name}` in {use}" for name in _changed(epilogue) if name not in implemented])


def _refuse(missing: list[str]) -> None:
    if not missing:
        return
    *others, last = missing
    listed = f"{', '.join(others)} and {last}" if others else last
    raise MissingKernelError(f"this model needs {listed}, which the GPU cannot run yet; it runs with --backend cpu")


def _changed(declared: Any) -> Iterator[str]:
    """Yield the optional fields that do not have their defaults."""
    for field in fields(declared):
        value, default = getattr(declared, field.name), field.default
        if default is not MISSING and value is not default and (default is None or _differ(value, default)):
            yield field.name


def _differ(value: Any, default: Any) -> bool:
    return any(_changed(value)) if is_dataclass(value) else bool(value != default)


def _missing(declared: Any) -> Iterator[str]:
    implemented = next((names for kind, names in IMPLEMENTED.items() if isinstance(declared, kind)), ())
    for name in _changed(declared):
        if name not in implemented:
            yield f"`{name}`"
        elif is_dataclass(value := getattr(declared, name)) and not isinstance(value, Parameter):
            yield from _missing(value)


def _missing_in_moe(moe: Moe) -> Iterator[str]:
    """Yield the combinations of fields that no kernel has."""
    routing = moe.routing
    if not routing.sigmoid and (routing.selection_bias is not None or routing.groups or not routing.normalises):
        yield "a softmax over all experts"
    if routing.groups and routing.groups[0] > MAX_GROUPS:
        yield f"more than {MAX_GROUPS} groups of experts"
    if moe.norms and (moe.shared is None or moe.shared_score is not None):
        yield "norms in a mixture of experts that lacks an ungated shared one"
    allowed = OF_A_BRANCH if moe.norms else ()
    yield from (f"`{name}` after a mixture of experts" for name in _changed(moe.epilogue) if name not in allowed)
