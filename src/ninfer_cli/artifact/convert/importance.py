"""Estimates from weights alone which columns of a projection multiply large activations.

A few channels of a trained model's residual stream are far larger than the rest, so an error in their columns costs
far more. Many of them can be told by the large rows that the layers before write them with.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ninfer_cli.artifact.families.weights import Kind, WeightSpec
from ninfer_cli.artifact.quant.formats import Floats

POWER = 8
MAX_IMPORTANCE = 1000
"""A channel's importance is its energy over the median one's, to the `POWER`, from 1 up to this. Both are empirical."""
OUTPUTS = "/output", "/down"


def _is_text_projection(weight: WeightSpec) -> bool:
    return weight.component == "text" and weight.kind is Kind.PROJECTION


def reads_residual(weight: WeightSpec) -> bool:
    return _is_text_projection(weight) and (weight.input or "").endswith("_input")


def writes_residual(weight: WeightSpec) -> bool:
    """Routed experts are left out, as few of them write for any one token."""
    return _is_text_projection(weight) and weight.name.endswith(OUTPUTS) and not weight.source.stack


def column_importance(weights: Iterable[WeightSpec], energies: Mapping[str, Floats]) -> dict[str, Floats]:
    """Give the importance of each column, for the projections that read what earlier ones wrote.

    `weights` are in the order of the forward pass. `energies` has the sum of each row's squares for those that write.
    """
    result, current = {}, None
    total = np.zeros(1)
    for weight in weights:
        if weight.name in energies:
            total = total + energies[weight.name]
            with np.errstate(all="ignore"):
                ratios = np.nan_to_num(total / np.median(total), nan=1, posinf=1)
                current = (ratios**POWER).clip(1, MAX_IMPORTANCE).astype(np.float32)
        elif weight.name.endswith("/output_norm"):  # After a norm, the rows' sizes say nothing of what is written.
            return {}
        elif current is not None and reads_residual(weight):
            result[weight.name] = current
    return result
