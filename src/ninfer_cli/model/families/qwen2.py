"""Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values."""

from dataclasses import replace

import numpy as np

from ninfer_cli.artifact.families.qwen2 import BIASED, Qwen2Schema
from ninfer_cli.model.decoder import Weights
from ninfer_cli.model.families.llama import Llama
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import Attention

_OFFICIAL = Sampling(temperature=0.7, top_k=20, top_p=0.8)


class Qwen2(Llama):
    schema = Qwen2Schema
    presets = Presets(_OFFICIAL, _OFFICIAL)

    def attention(self, weights: Weights, plain: Attention) -> Attention:
        return with_biases(weights, plain)


def with_biases(weights: Weights, plain: Attention) -> Attention:
    heads = zip(BIASED, (plain.heads, plain.kv_heads, plain.kv_heads), strict=True)
    biases = [weights.values(f"{role}_bias", count * plain.head_size) for role, count in heads]
    return replace(plain, biases=np.concatenate(biases).reshape(-1, plain.head_size))
