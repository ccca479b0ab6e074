"""Finds the layers that do not repeat earlier ones, so that a pass can be planned on those alone."""

from collections.abc import Sequence
from itertools import pairwise

from ninfer_cli.artifact.parameter import Parameter


def storage(parameter: Parameter) -> object:
    """All that a backend can know of a matrix without its name and values."""
    parts = [(tensor.format, tensor.shape, begin, end) for tensor, begin, end in parameter.parts]
    return parameter.shape, parts, parameter.transform, parameter.allows_a8


def distinct_layers(kinds: Sequence[object]) -> list[int]:
    """Return the indices of each new pair of neighbouring kinds of layer, and that of the last layer.

    Pairs count because a layer's predecessor decides the form in which the residual stream arrives.
    """
    seen, kept = [], {len(kinds) - 1}
    for index, pair in enumerate(pairwise([None, *kinds])):
        if pair not in seen:
            seen.append(pair)
            kept |= {max(index - 1, 0), index}
    return sorted(kept)
