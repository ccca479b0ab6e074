"""Latent attention, as attention over one KV head whose values are a view of its keys."""

from collections.abc import Callable, Sequence

import numpy as np

from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.protocol import Attention, Floats
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.functions import rms_norm
from ninfer_cli.ops.reference.moe import Decoded


class LatentLayer(AttentionLayer):
    """Heads are reordered to suit `AttentionLayer`: the rotated values come first, in two halves."""

    def __init__(self, attention: Attention, kv_dtype: str, declare: Callable[..., Sequence[Decoded]]) -> None:
        assert attention.latent is not None
        super().__init__(attention, kv_dtype)
        self._latent = latent = attention.latent
        self._key_up, self._value_up = (declare(each)[0] for each in (latent.key_up, latent.value_up))
        self._query_up = latent.query_up and declare(latent.query_up)[0]

    @property
    def planes(self) -> tuple[Floats, ...]:
        return (self.keys,)

    def allocate(self, count: int) -> None:
        super().allocate(count)
        self.values = self.keys[..., self.attention.rotated :]

    def attend(self, span: Span, query: Floats, key: Floats, value: Floats) -> Floats:
        tokens, heads, rotated = len(query), self.attention.heads, self.attention.rotated
        if self._query_up and self._latent.query_norm:
            query = rms_norm(query, *self._latent.query_norm) @ self._query_up.values.T
        plain, turning = np.split(query.reshape(tokens, heads, -1), [-rotated], axis=-1)
        query = _joined(turning, _by_head(plain, self._key_up.values))
        latent = rms_norm(key[:, :-rotated], *self._latent.norm)
        attended = super().attend(span, query.reshape(tokens, -1), _joined(key[:, -rotated:], latent), latent)
        return _by_head(attended.reshape(tokens, heads, -1), self._value_up.values).reshape(tokens, -1)


def _joined(turning: Floats, latent: Floats) -> Floats:
    return np.concatenate([turning[..., ::2], turning[..., 1::2], latent], axis=-1)


def _by_head(rows: Floats, matrices: Floats) -> Floats:
    """Multiply each head of [tokens, heads, size] by its own run of the matrix's rows."""
    _, heads, size = rows.shape
    product: Floats = rows.swapaxes(0, 1) @ matrices.reshape(heads, -1, size).swapaxes(1, 2)
    return product.swapaxes(0, 1)
