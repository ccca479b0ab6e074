"""Qwen3.5's multi-token prediction: one more layer, which from a token's stream and the next token scores the third."""

from ninfer_cli.model.config import AttentionConfig, DecoderConfig
from ninfer_cli.model.decoder import Block, Decoder, Weights
from ninfer_cli.model.families.qwen35 import GatedAttention
from ninfer_cli.ops.batch import Batch, drafted
from ninfer_cli.ops.drafting import DraftOps, Head
from ninfer_cli.ops.protocol import Hidden, Norm


class Mtp:
    def __init__(
        self,
        ops: DraftOps,
        weights: Weights,
        config: DecoderConfig,
        attention: AttentionConfig,
        decoder: Decoder,
        head: Head,
    ) -> None:
        def norm(name: str) -> Norm:
            return ops.norm(1 + weights.values(name, config.hidden_size), config.eps)

        self._ops = ops
        self._embedding, self._head = decoder.embedding, head
        self._token_norm, self._hidden_norm = norm("embedding_norm"), norm("hidden_norm")
        self._projection = ops.matrix(weights.matrix("input_projection", config.hidden_size, 2 * config.hidden_size))
        self._attention = GatedAttention(ops, weights.under("layers/0/attention"), config, attention)
        input_norm, mlp_norm = norm("layers/0/input_norm"), norm("layers/0/post_attention_norm")
        self._block = Block(ops, weights.under("layers/0"), config, input_norm, self._attention, mlp_norm)
        self._final_norm = norm("final_norm")

    def draft(self, batch: Batch, hidden: Hidden, count: int) -> None:
        ops = self._ops
        if not count:
            # Later steps need only this pass's keys and values.
            _, key, _, value = ops.linear(self._stem(batch, hidden), self._attention.inputs)
            ops.append_context(batch, self._attention.layer, key, value)
            return
        hidden = ops.last_accepted(self._step(batch, hidden))
        ops.propose_best(hidden, self._head, 1)
        for made in range(1, count):
            hidden = self._step(ops.ahead(made - 1, [drafted(made - 1)], following=drafted(made)), hidden)
            ops.propose_best(hidden, self._head, made + 1)

    def _stem(self, batch: Batch, hidden: Hidden) -> Hidden:
        zeros, pairs = self._ops.pair_with_next(batch, hidden, self._embedding, self._token_norm, self._hidden_norm)
        return self._ops.add_linear(zeros, pairs, self._projection, self._block.input_norm)

    def _step(self, batch: Batch, hidden: Hidden) -> Hidden:
        return self._block.forward(batch, self._stem(batch, hidden), self._final_norm)
