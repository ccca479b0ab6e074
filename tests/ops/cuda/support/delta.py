"""DeltaNet layers to test, and the recurrence in float64."""

import numpy as np

from ninfer_cli.ops.protocol import DeltaNet
from tests.ops.cuda.support.rounding import to_bf16, underflow

SIZE = 128
TAPS = 4
CHUNK = 32
CHUNK_ROUNDINGS = 9
"""Query, key, value, state, errors, the solved matrix, writes, scores and the read each pass through bf16."""
WRITE_ROUNDINGS = 2
"""Of those, errors and writes are rounded token by token. That counts when a chunk's writes cancel one another."""


def delta_net(key_heads=1, value_heads=2, rates=(0.02, 1.0)):
    """A head's state shrinks by about exp(-rate) a token."""
    random = np.random.default_rng(0)
    return DeltaNet(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=SIZE,
        value_size=SIZE,
        convolution=random.normal(0, 0.5, (TAPS, (2 * key_heads + value_heads) * SIZE)).astype(np.float32),
        a_log=np.log(np.geomspace(*rates, value_heads)).astype(np.float32),
        dt_bias=random.uniform(0, 1, value_heads).astype(np.float32),
        norm=random.uniform(0.5, 1.5, SIZE).astype(np.float32),
        eps=1e-6,
    )


def input_widths(delta):
    """a, b, query, key, value and z."""
    return [delta.value_heads] * 2 + [delta.key_heads * SIZE] * 2 + [delta.value_heads * SIZE] * 2


def random_inputs(delta, length, seed=0):
    random = np.random.default_rng(seed)
    return [to_bf16(random.standard_normal((length, width))) for width in input_widths(delta)]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def recurrence(delta, inputs):
    """[tokens, heads, SIZE] outputs, the size of the terms that each one is summed from, and what fp16 may lose.

    Gates can make any coefficient of a chunk underflow. One multiplies each token's value and one its write, and the
    state and the writes themselves are multiplied by a query that is shorter than 1.
    """
    a, b, *channels, z = (values.astype(np.float64) for values in inputs)
    length, group = len(z), delta.value_heads // delta.key_heads
    padded = np.pad(np.concatenate(channels, axis=1), ((TAPS - 1, 0), (0, 0)))
    mixed = sum(weights * padded[tap : tap + length] for tap, weights in enumerate(delta.convolution))
    heads = (mixed * sigmoid(mixed)).reshape(length, -1, SIZE)
    *directions, value = np.split(heads, [delta.key_heads, 2 * delta.key_heads], axis=1)
    query, key = (np.repeat(x / np.sqrt(np.sum(x**2, -1, keepdims=True) + 1e-6), group, 1) for x in directions)
    query /= np.sqrt(SIZE)
    decay = np.exp(-np.exp(delta.a_log.astype(np.float64)) * np.logaddexp(0, a + delta.dt_bias))

    state = np.zeros((delta.value_heads, SIZE, SIZE))
    read, terms, writes, multiplied = (np.empty_like(value) for _ in range(4))
    for t in range(length):
        state *= decay[t, :, None, None]
        recent = slice(max(t + 1 - CHUNK, 0), t + 1)
        writes[recent.start : t] *= decay[t, :, None]
        writes[t] = sigmoid(b[t])[:, None] * (value[t] - np.einsum("hvk,hk->hv", state, key[t]))
        state += writes[t, :, :, None] * key[t, :, None, :]
        multiplied[t] = value[t] ** 2 + writes[t] ** 2
        read[t] = np.einsum("hvk,hk->hv", state, query[t])
        by_token = np.sum((np.sum(key[recent] * query[t], -1, keepdims=True) * writes[recent]) ** 2, axis=0)
        by_key = np.einsum("hvk,hk->hv", state**2, query[t] ** 2)
        terms[t] = np.maximum(by_key, by_token * WRITE_ROUNDINGS / CHUNK_ROUNDINGS)
    z = z.reshape(read.shape)
    gain = delta.norm * z * sigmoid(z) / np.sqrt(np.mean(read**2, axis=-1, keepdims=True) + delta.eps)
    squares = np.maximum(read**2, terms)
    size = np.sqrt(np.maximum(squares, squares.mean(axis=-1, keepdims=True)))
    in_chunk = np.cumsum(multiplied, axis=0)
    in_chunk[CHUNK:] -= in_chunk[:-CHUNK]
    return gain * read, np.abs(gain) * size, np.abs(gain) * underflow(in_chunk + 1)
