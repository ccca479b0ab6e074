"""The weights that a text config implies: their binding names and shapes, and where a checkpoint keeps them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

QWEN35 = "Qwen3_5ForCausalLM"
QWEN35_MOE = "Qwen3_5MoeForCausalLM"
LLAMA = "LlamaForCausalLM"
FULL_ATTENTION = "full_attention"
LINEAR_ATTENTION = "linear_attention"
SLIDING_ATTENTION = "sliding_attention"

EMBEDDING = "text/token_embedding"
HEAD = "text/output_head"


class Kind(Enum):
    """What a weight does, which settles how it is stored and what values are usual."""

    VOCABULARY = auto()
    PROJECTION = auto()
    HEAD_GATE = auto()
    """Gated DeltaNet's projections to one value a head. They steer the decay and are never quantised."""
    ROUTER = auto()
    """The scores of a mixture's experts. They are never quantised."""
    NORM_OFFSET = auto()
    """A norm's factor less one."""
    NORM_FACTOR = auto()
    CONVOLUTION = auto()
    A_LOG = auto()
    DT_BIAS = auto()
    PLAIN_PROJECTION = auto()
    """DFlash2's projections for its convolutions and its selector. They are never quantised."""
    BASE_KERNEL = auto()
    CODEBOOK = auto()
    PROPOSAL = auto()
    TOKEN_IDS = auto()
    BIAS = auto()
    POSITIONS = auto()
    """What a vision tower adds to a patch for its place."""


@dataclass(frozen=True)
class Source:
    """Where a Hugging Face checkpoint keeps a weight."""

    name: str
    """Without the language model's prefix."""
    shape: tuple[int, ...]
    rows: tuple[range, ...] | None = None
    """The runs of rows to take, in order. None for all."""
    stack: int = 0
    """For an expert's matrix, which may be a slice of a tensor of all experts: how many there are."""


@dataclass(frozen=True)
class WeightSpec:
    """One binding."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    source: Source
    input: str | None = None
    """The activation that a matrix multiplies."""
    same_as: str | None = None
    """The binding whose stored values it shares."""

    @property
    def component(self) -> str:
        return self.name.partition("/")[0]


def has_experts(config: Mapping[str, Any]) -> bool:
    return bool(config.get("architectures") == [QWEN35_MOE])


def under(prefix: str, source_prefix: str, members: Iterable[WeightSpec]) -> list[WeightSpec]:
    """The weights with prefixes before their names, in the artifact and in the checkpoint."""
    return [
        WeightSpec(
            prefix + weight.name,
            weight.shape,
            weight.kind,
            Source(source_prefix + weight.source.name, weight.source.shape, weight.source.rows, weight.source.stack),
            input=weight.input and prefix + weight.input,
            same_as=weight.same_as and prefix + weight.same_as,
        )
        for weight in members
    ]


def whole(name: str, source: str, kind: Kind, shape: tuple[int, ...], input: str | None = None) -> WeightSpec:
    return WeightSpec(name, shape, kind, Source(source, shape), input)


def projection(name: str, module: str, rows: int, columns: int, input: str = "mixer_input") -> WeightSpec:
    return whole(name, f"{module}.weight", Kind.PROJECTION, (rows, columns), input)


def _mixer_rows(name: str, fused: Source, *runs: range) -> WeightSpec:
    shape = sum(map(len, runs)), fused.shape[1]
    return WeightSpec(name, shape, Kind.PROJECTION, replace(fused, rows=runs), "mixer_input")


def mlp(config: Mapping[str, Any], input: str, product: str) -> Iterator[WeightSpec]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield projection("mlp/gate", "mlp.gate_proj", inner, hidden, input)
    yield projection("mlp/up", "mlp.up_proj", inner, hidden, input)
    yield projection("mlp/down", "mlp.down_proj", hidden, inner, product)


def _moe(config: Mapping[str, Any]) -> Iterator[WeightSpec]:
    hidden, experts = config["hidden_size"], config["num_experts"]

    def expert(name: str, module: str, inner: int, stack: int) -> Iterator[WeightSpec]:
        for role in ("gate", "up", "down"):
            shape, input = ((hidden, inner), f"{name}/product") if role == "down" else ((inner, hidden), "ffn_input")
            source = Source(f"{module}.{role}_proj.weight", shape, stack=stack)
            yield WeightSpec(f"{name}/{role}", shape, Kind.PROJECTION, source, input)

    yield whole("moe/router", "mlp.gate.weight", Kind.ROUTER, (experts, hidden), "ffn_input")
    yield whole("moe/shared_score", "mlp.shared_expert_gate.weight", Kind.ROUTER, (1, hidden), "ffn_input")
    for id in range(experts):
        yield from expert(f"moe/experts/{id}", f"mlp.experts.{id}", config["moe_intermediate_size"], experts)
    yield from expert("moe/shared", "mlp.shared_expert", config["shared_expert_intermediate_size"], 0)


def llama_layer(config: Mapping[str, Any]) -> Iterator[WeightSpec]:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    yield whole("input_norm", "input_layernorm.weight", Kind.NORM_FACTOR, (hidden,))
    yield projection("attention/query", "self_attn.q_proj", queries, hidden)
    yield projection("attention/key", "self_attn.k_proj", keys, hidden)
    yield projection("attention/value", "self_attn.v_proj", keys, hidden)
    yield projection("attention/output", "self_attn.o_proj", hidden, queries, "attention_output")
    yield whole("ffn_norm", "post_attention_layernorm.weight", Kind.NORM_FACTOR, (hidden,))
    yield from mlp(config, "mlp_input", "mlp_product")


def qwen_layer(config: Mapping[str, Any], layer_type: str) -> Iterator[WeightSpec]:
    hidden = config["hidden_size"]
    yield whole("input_norm", "input_layernorm.weight", Kind.NORM_OFFSET, (hidden,))
    yield from _gated_attention(config) if layer_type == FULL_ATTENTION else _delta_net(config)
    yield whole("post_attention_norm", "post_attention_layernorm.weight", Kind.NORM_OFFSET, (hidden,))
    yield from _moe(config) if has_experts(config) else mlp(config, "ffn_input", "mlp/product")


def _gated_attention(config: Mapping[str, Any]) -> Iterator[WeightSpec]:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    # Each head has its query rows and then its gate rows.
    fused = Source("self_attn.q_proj.weight", (2 * queries, hidden))
    heads = range(0, 2 * queries, 2 * size)
    yield _mixer_rows("attention/query", fused, *(range(head, head + size) for head in heads))
    yield projection("attention/key", "self_attn.k_proj", keys, hidden)
    yield _mixer_rows("attention/gate", fused, *(range(head + size, head + 2 * size) for head in heads))
    yield projection("attention/value", "self_attn.v_proj", keys, hidden)
    yield whole("attention/query_norm", "self_attn.q_norm.weight", Kind.NORM_OFFSET, (size,))
    yield whole("attention/key_norm", "self_attn.k_norm.weight", Kind.NORM_OFFSET, (size,))
    yield projection("attention/output", "self_attn.o_proj", hidden, queries, "attention/gated_output")


def _delta_net(config: Mapping[str, Any]) -> Iterator[WeightSpec]:
    hidden, heads, taps = config["hidden_size"], config["linear_num_value_heads"], config["linear_conv_kernel_dim"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * keys + values
    fused = Source("linear_attn.in_proj_qkv.weight", (channels, hidden))
    yield _mixer_rows("gdn/query", fused, range(keys))
    yield _mixer_rows("gdn/key", fused, range(keys, 2 * keys))
    yield _mixer_rows("gdn/value", fused, range(2 * keys, channels))
    yield projection("gdn/z", "linear_attn.in_proj_z", values, hidden)
    yield whole("gdn/a_projection", "linear_attn.in_proj_a.weight", Kind.HEAD_GATE, (heads, hidden), "mixer_input")
    yield whole("gdn/b_projection", "linear_attn.in_proj_b.weight", Kind.HEAD_GATE, (heads, hidden), "mixer_input")
    yield whole("gdn/a_log", "linear_attn.A_log", Kind.A_LOG, (heads,))
    yield whole("gdn/dt_bias", "linear_attn.dt_bias", Kind.DT_BIAS, (heads,))
    convolution = Source("linear_attn.conv1d.weight", (channels, 1, taps))
    yield WeightSpec("gdn/convolution", (taps, channels), Kind.CONVOLUTION, convolution)
    yield whole("gdn/norm", "linear_attn.norm.weight", Kind.NORM_FACTOR, (config["linear_value_head_dim"],))
    yield projection("gdn/output", "linear_attn.out_proj", hidden, values, "gdn/gated_output")
