"""DFlash and DFlash2: a small network that proposes all drafts in one pass over an anchor and mask tokens.

Each layer's KV cache is computed from the target model's residual streams, and not from the drafter's own.
"""

from dataclasses import dataclass, replace

from ninfer_cli.artifact.families.drafters import DFLASH2, default_causal_layers
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, read_layer_types, unscaled_rope
from ninfer_cli.model.decoder import Decoder, DecoderLayer, DenseMlp, SelfAttention, Weights, rotary_attention
from ninfer_cli.ops.batch import LAST_SAMPLED
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES, Convolution, DraftOps, Head, Selector
from ninfer_cli.ops.protocol import Attention, ForwardBatch, Hidden, Layer, Norm, Ops

SIDES = 2
"""A branch has a convolution for its input and one for its output."""
TAPS = 2


@dataclass(frozen=True)
class SelectorConfig:
    """The sizes of DFlash2's convolutions and candidate selector."""

    group: int
    """The number of channels that share a token's addition to a convolution's kernel."""
    rank: int

    @classmethod
    def read(cls, fields: Fields, hidden_size: int) -> "SelectorConfig":
        fields.choice("conv_kernel_size", TAPS)
        fields.choice("selector_top_k", SELECTOR_CANDIDATES)
        group = fields.size("conv_group_size")
        if hidden_size % group:
            fields.refuse("conv_group_size", f"a divisor of {hidden_size}")
        return cls(group, fields.size("selector_rank"))


@dataclass(frozen=True)
class DFlashConfig:
    decoder: DecoderConfig
    windows: tuple[int | None, ...]
    """Each layer's sliding window in tokens, or None for full attention."""
    causal_layers: tuple[bool, ...]
    target_layers: tuple[int, ...]
    mask_token: int
    selector: SelectorConfig | None

    @classmethod
    def read(cls, fields: Fields, target: DecoderConfig, kind: str) -> "DFlashConfig":
        types = read_layer_types(fields, FULL_ATTENTION, SLIDING_ATTENTION)
        attention = AttentionConfig.read(fields, unscaled_rope(fields).real("rope_theta"))
        mlp, eps = fields.size("intermediate_size"), fields.real("rms_norm_eps")
        own = fields.nested("dflash_config")
        return cls(
            decoder=replace(target, mlp=mlp, eps=eps, mixers=(attention,) * len(types)),
            windows=tuple(fields.size("sliding_window") if layer == SLIDING_ATTENTION else None for layer in types),
            causal_layers=_causal_layers(own, default_causal_layers(kind, types)),
            target_layers=_target_layers(own, target.layers),
            mask_token=own.size("mask_token_id", target.vocab_size - 1, least=0),
            selector=SelectorConfig.read(own, target.hidden_size) if kind == DFLASH2 else None,
        )


def _causal_layers(fields: Fields, default: list[bool]) -> tuple[bool, ...]:
    flags = fields.array("causal_layers", len(default), default)
    if any(type(flag) is not bool for flag in flags):
        fields.refuse("causal_layers", "a list of true and false")
    return tuple(flags)


def _target_layers(fields: Fields, layers: int) -> tuple[int, ...]:
    ids = fields.get("target_layer_ids")
    if not isinstance(ids, list) or not ids or any(type(id) is not int or not 0 <= id < layers for id in ids):
        fields.refuse("target_layer_ids", f"a list of the model's layers, which are 0 to {layers - 1}")
    return tuple(ids)


class BlockAttention(SelfAttention):
    """A token attends to the context and the whole draft block, or in a causal layer to the block up to itself."""

    def __init__(self, draft_ops: DraftOps, weights: Weights, config: DFlashConfig, index: int) -> None:
        self._draft_ops, shape, hidden = draft_ops, config.decoder.mixers[index], config.decoder.hidden_size
        norms = (weights.values(name, shape.head_size) for name in ("query_norm", "key_norm"))
        attention = rotary_attention(shape, config.decoder.eps, *norms)
        attention = replace(attention, causal=config.causal_layers[index], window=config.windows[index])
        super().__init__(draft_ops.ops, weights, hidden, attention)
        self.key_width = keys = shape.kv_heads * shape.head_size
        self.context = weights.matrix("context_key", keys, hidden), weights.matrix("context_value", keys, hidden)

    def _declare(self, attention: Attention) -> Layer:
        return self._draft_ops.block_attention_layer(attention)


class DFlashLayer(DecoderLayer):
    """In DFlash2, what goes into and comes out of each branch is convolved with the token before."""

    mixer: BlockAttention
    mlp: DenseMlp

    def __init__(self, draft_ops: DraftOps, weights: Weights, config: DFlashConfig, index: int) -> None:
        self._draft_ops, ops = draft_ops, draft_ops.ops
        input_norm, mlp_norm = (_norm(ops, weights, config, name) for name in ("input_norm", "post_attention_norm"))
        mixer = BlockAttention(draft_ops, weights.under("attention"), config, index)
        super().__init__(ops, weights, config.decoder, input_norm, mixer, mlp_norm)
        self._convolutions = [
            _convolution(draft_ops, weights.under(name), config.decoder.hidden_size, config.selector.group)
            for name in ("attention_conv", "mlp_conv")
            if config.selector
        ]

    def forward(self, batch: ForwardBatch, hidden: Hidden, next_norm: Norm) -> Hidden:
        if not self._convolutions:
            return super().forward(batch, hidden, next_norm)
        draft_ops, mixer, (around_mixer, around_mlp) = self._draft_ops, self.mixer, self._convolutions
        hidden = draft_ops.convolve(batch, hidden, around_mixer)
        hidden = draft_ops.add_convolved(
            batch, hidden, mixer.mix(batch, hidden), mixer.output, around_mixer, self.mlp_norm
        )
        hidden = draft_ops.convolve(batch, hidden, around_mlp)
        activated = self._ops.swiglu(hidden, self.mlp.gate_up)
        return draft_ops.add_convolved(batch, hidden, activated, self.mlp.down, around_mlp, next_norm)


class DFlash:
    def __init__(
        self, draft_ops: DraftOps, weights: Weights, config: DFlashConfig, decoder: Decoder, head: Head
    ) -> None:
        hidden, features = config.decoder.hidden_size, len(config.target_layers)
        self._ops = ops = draft_ops.ops
        self._draft_ops = draft_ops
        self._embedding, self._head, self._mask_token = decoder.embedding, head, config.mask_token
        self._features = ops.matrix(weights.matrix("feature_projection", hidden, features * hidden))
        self._context_norm = _norm(ops, weights, config, "context_norm")
        self._blocks = [
            DFlashLayer(draft_ops, weights.under(f"layers/{index}"), config, index)
            for index in range(config.decoder.layers)
        ]
        self._context = ops.matrix(*(parameter for block in self._blocks for parameter in block.mixer.context))
        final_norm = _norm(ops, weights, config, "final_norm")
        self._next_norms = [*(block.input_norm for block in self._blocks[1:]), final_norm]
        self._selector = _selector(ops, weights, config, config.selector.rank) if config.selector else None
        for index, layer in enumerate(config.target_layers):
            decoder.tap(layer, index, features)

    def draft(self, batch: ForwardBatch, hidden: Hidden, count: int) -> None:
        ops, draft_ops = self._ops, self._draft_ops
        context = ops.linear(draft_ops.linear_features(batch, self._features, self._context_norm), self._context)
        for block, key, value in zip(self._blocks, context[::2], context[1::2], strict=True):
            draft_ops.append_context(batch, block.mixer.layer, key, value)
        if not count:
            return

        masked = draft_ops.ahead(batch, 0, [LAST_SAMPLED, *[self._mask_token] * count])
        hidden = ops.embed(masked, self._embedding, self._blocks[0].input_norm)
        for block, next_norm in zip(self._blocks, self._next_norms, strict=True):
            hidden = block.forward(masked, hidden, next_norm)
        # A mask's row predicts the token at its own position, and not the next one.
        if self._selector is None:
            draft_ops.propose_best(batch, hidden, self._head, 0)
        else:
            draft_ops.propose_chain(batch, hidden, self._head, self._selector)

    def skip(self, batch: ForwardBatch) -> None:
        for block in self._blocks:
            zeros = self._draft_ops.zeros(block.mixer.key_width)
            self._draft_ops.append_context(batch, block.mixer.layer, zeros, zeros)


def _norm(ops: Ops, weights: Weights, config: DFlashConfig, name: str) -> Norm:
    """The weight is applied as stored, without Qwen3.5's +1."""
    return ops.norm(weights.values(name, config.decoder.hidden_size), config.decoder.eps)


def _convolution(draft_ops: DraftOps, weights: Weights, hidden: int, group: int) -> Convolution:
    projection = draft_ops.ops.matrix(weights.matrix("kernel_projection", SIDES * TAPS * hidden // group, hidden))
    return draft_ops.convolution(weights.values("base_kernel", SIDES, TAPS, hidden), projection, group)


def _selector(ops: Ops, weights: Weights, config: DFlashConfig, rank: int) -> Selector:
    own, decoder = weights.under("candidate_selector"), config.decoder
    return Selector(
        projection=ops.matrix(own.matrix("hidden_projection", rank, decoder.hidden_size)),
        predecessor=ops.matrix(own.matrix("predecessor_codebook", decoder.vocab_size, rank)),
        successor=ops.matrix(own.matrix("successor_codebook", decoder.vocab_size, rank)),
    )
