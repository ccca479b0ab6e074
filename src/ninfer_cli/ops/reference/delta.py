"""Gated DeltaNet, one token at a time."""

import math

import numpy as np

from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.protocol import DeltaNet, Floats
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, MAX_HALF, rms_norm, sigmoid, silu, softplus

UNIT_LENGTH_EPS = np.float32(1e-6)
"""The architecture fixes this epsilon, whatever that of the norms is."""


class DeltaLayer:
    """`states` is [slots, value_heads, value_size, key_size]; `histories` is [slots, taps - 1, channels]."""

    def __init__(self, delta: DeltaNet, state_fp16: bool = False) -> None:
        self.delta = delta
        self._state_fp16 = state_fp16
        taps, channels = delta.convolution.shape
        self._state_shape = (delta.value_heads, delta.value_size, delta.key_size)
        self._history_shape = (taps - 1, channels)
        self.slot_bytes = (math.prod(self._state_shape) + math.prod(self._history_shape)) * FLOAT_BYTES
        self._records: dict[int, tuple[Span, Floats, Floats, Floats]] = {}
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        self.states = np.zeros((slots, *self._state_shape), np.float32)
        self.histories = np.zeros((slots, *self._history_shape), np.float32)

    def advance(self, span: Span, channels: Floats, z: Floats, a: Floats, b: Floats) -> Floats:
        """Run one span, whose `channels` are query, key and value side by side."""
        read = self._recur(self.states[span.slot], self.histories[span.slot], span, channels, a, b, steps=False)
        return self._gated(read, z)

    def verify(self, span: Span, channels: Floats, z: Floats, a: Floats, b: Floats) -> Floats:
        """Do as `advance`, but leave the slot's state, and record the inputs for `commit`."""
        self._records[span.slot] = span, channels, a, b
        read = self._recur(self.states[span.slot].copy(), self.histories[span.slot].copy(), span, channels, a, b)
        return self._gated(read, z)

    def commit(self, slot: int, count: int) -> None:
        """Apply the first `count` recorded tokens to the slot's state."""
        span, channels, a, b = self._records.pop(slot)
        self._recur(self.states[slot], self.histories[slot], span, channels[:count], a[:count], b[:count])

    def _recur(
        self, state: Floats, history: Floats, span: Span, channels: Floats, a: Floats, b: Floats, steps: bool = True
    ) -> Floats:
        """Move `state` and `history` on, and return what each token reads: [tokens, value_heads, value_size].

        With `steps`, the state is stored after each token, as in decoding.
        """
        delta, count = self.delta, len(channels)
        if span.start == 0:
            state[:], history[:] = 0, 0

        keys = delta.key_heads * delta.key_size
        query, key, value = np.split(self._convolve(history, channels), [keys, 2 * keys], axis=1)
        query, key = self._unit_heads(query), self._unit_heads(key)
        value = value.reshape(count, delta.value_heads, delta.value_size)
        decay = np.exp(-np.exp(delta.a_log) * softplus(a + delta.dt_bias))
        beta = sigmoid(b)

        read = np.empty_like(value)
        for t in range(count):
            state *= decay[t, :, None, None]
            error = value[t, :, :, None] - state @ key[t, :, :, None]
            state += beta[t, :, None, None] * error * key[t, :, None, :]
            read[t] = (state @ query[t, :, :, None])[..., 0]
            if self._state_fp16 and (steps or t == count - 1):
                state[:] = np.clip(state, -MAX_HALF, MAX_HALF).astype(np.float16)
        return read / np.float32(math.sqrt(delta.key_size))

    def _gated(self, read: Floats, z: Floats) -> Floats:
        delta = self.delta
        gated = rms_norm(read, delta.norm, delta.eps) * silu(z).reshape(read.shape)
        by_key_head = gated.reshape(len(z), delta.key_heads, -1, delta.value_size)
        return (by_key_head.swapaxes(1, 2) if delta.tiled else by_key_head).reshape(z.shape)

    def _convolve(self, history: Floats, channels: Floats) -> Floats:
        """The causal convolution and its SiLU. `history` moves on to the last inputs."""
        count, inputs = len(channels), np.concatenate([history, channels])
        history[:] = inputs[count:]
        mixed = np.zeros_like(channels)
        for tap, weights in enumerate(self.delta.convolution):
            mixed += weights * inputs[tap : tap + count]
        return silu(mixed)

    def _unit_heads(self, rows: Floats) -> Floats:
        """Queries or keys of length 1, one for each value head: [tokens, value_heads, key_size]."""
        delta = self.delta
        heads = rows.reshape(len(rows), delta.key_heads, delta.key_size)
        length: Floats = np.sqrt(np.sum(heads * heads, axis=-1, keepdims=True) + UNIT_LENGTH_EPS)
        return np.repeat(heads / length, delta.value_heads // delta.key_heads, axis=1)
