"""Qwen3.5's multi-token prediction: an extra layer that predicts token t + 2 from t's hidden state and token t + 1."""

from functools import partial
from typing import cast

from ninfer_cli.model.config import AttentionConfig, DecoderConfig
from ninfer_cli.model.decoder import Decoder, SelfAttention, Weights
from ninfer_cli.model.families.qwen35 import Qwen35
from ninfer_cli.ops.batch import drafted
from ninfer_cli.ops.drafting import DraftOps, Head
from ninfer_cli.ops.protocol import ForwardBatch, Hidden


class Mtp:
    def __init__(
        self,
        draft_ops: DraftOps,
        weights: Weights,
        config: DecoderConfig,
        attention: AttentionConfig,
        decoder: Decoder,
        head: Head,
    ) -> None:
        ops, family = draft_ops.ops, Qwen35()
        norm = partial(family.norm, ops, weights, config)
        self._ops, self._draft_ops = ops, draft_ops
        self._embedding, self._head = decoder.embedding, head
        self._token_norm, self._hidden_norm = norm("embedding_norm"), norm("hidden_norm")
        self._projection = ops.matrix(weights.matrix("input_projection", config.hidden_size, 2 * config.hidden_size))
        self._block = family.layer(ops, weights.under("layers/0"), config, attention)
        self._attention = cast(SelfAttention, self._block.mixer)
        self._key_width = attention.kv_heads * attention.head_size
        self._final_norm = norm("final_norm")

    def draft(self, batch: ForwardBatch, hidden: Hidden, count: int) -> None:
        ops, draft_ops = self._ops, self._draft_ops
        if not count:
            # Later steps need only this pass's keys and values.
            _, key, _, value = ops.linear(self._stem(batch, hidden), self._attention.inputs)
            draft_ops.append_context(batch, self._attention.layer, key, value)
            return
        hidden = draft_ops.last_accepted(batch, self._step(batch, hidden))
        draft_ops.propose_best(batch, hidden, self._head, 1)
        for made in range(1, count):
            hidden = self._step(draft_ops.ahead(batch, made - 1, [drafted(made - 1)], following=drafted(made)), hidden)
            draft_ops.propose_best(batch, hidden, self._head, made + 1)

    def skip(self, batch: ForwardBatch) -> None:
        zeros = self._draft_ops.zeros(self._key_width)
        self._draft_ops.append_context(batch, self._attention.layer, zeros, zeros)

    def _stem(self, batch: ForwardBatch, hidden: Hidden) -> Hidden:
        zeros, pairs = self._draft_ops.pair_with_next(
            batch, hidden, self._embedding, self._token_norm, self._hidden_norm
        )
        return self._ops.add_linear(zeros, pairs, self._projection, self._block.input_norm)

    def _step(self, batch: ForwardBatch, hidden: Hidden) -> Hidden:
        return self._block.forward(batch, self._stem(batch, hidden), self._final_norm)
