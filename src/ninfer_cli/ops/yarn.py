"""YaRN (Peng et al., 2023), with the defaults of transformers: slow pairs turn more slowly, and fast ones as before."""

import math
from dataclasses import replace

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.config import Yarn
from ninfer_cli.ops.protocol import Attention

FAST_TURNS = 32
SLOW_TURNS = 1
"""Over the native context. Pairs between the two are blended."""


def stretched(attention: Attention, yarn: Yarn | None) -> Attention:
    if yarn is None:
        return attention
    frequencies = attention.frequencies.astype(np.float64)
    if not 0 < frequencies[-1] < 1:
        raise NinferError("YaRN needs rotary frequencies that fall from pair to pair, and this model's do not")
    log_step = math.log(frequencies[-1]) / (len(frequencies) - 1)
    if not np.allclose(np.log(frequencies), log_step * np.arange(len(frequencies)), atol=1e-4):
        raise NinferError("this model's positions are scaled already; leave out --rope-yarn and --rope-yarn-factor")

    def pair_with(turns: int) -> float:
        return math.log(2 * math.pi * turns / yarn.native_context) / log_step

    first = max(math.floor(pair_with(FAST_TURNS)), 0)
    last = min(math.ceil(pair_with(SLOW_TURNS)), attention.rotated - 1)
    slowed = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1), 0, 1)
    return replace(
        attention,
        frequencies=(frequencies * (1 - slowed + slowed / yarn.factor)).astype(np.float32),
        amplitude=1 + 0.1 * math.log(yarn.factor),
    )
