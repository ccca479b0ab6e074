"""The weights of the drafters (MTP, DFlash and DFlash2) and of the proposal head."""

from collections.abc import Iterator
from dataclasses import replace

from ninfer_cli.artifact.families.qwen35 import FULLY_FUSED, has_experts, layer_weights
from ninfer_cli.artifact.families.weights import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Config,
    Kind,
    WeightSpec,
    mlp,
    projection,
    under,
    whole,
)

MTP, DFLASH, DFLASH2 = "mtp", "dflash", "dflash2"
DRAFTERS = {MTP: "Qwen3_5MTP", DFLASH: "DFlashDraftModel", DFLASH2: "DFlash2DraftModel"}
"""Each drafter's component, and the architecture that its config names."""
MOE_MTP = "Qwen3_5MoeMTP"
PROPOSAL_HEAD = "proposal/head"
DRAFTER_FOLLOWERS = FULLY_FUSED

DFLASH2_FIXED = {"conv_kernel_size": 2, "selector_top_k": 16}
"""DFlash2 runs only with these values."""
MTP_MODULES = {
    "input_projection": "fc",
    "embedding_norm": "pre_fc_norm_embedding",
    "hidden_norm": "pre_fc_norm_hidden",
    "final_norm": "norm",
}
"""A checkpoint's module for each of MTP's weights outside its layer."""
MTP_GGUF_NAMES = {
    "input_projection": "eh_proj",
    "embedding_norm": "enorm",
    "hidden_norm": "hnorm",
    "final_norm": "shared_head_norm",
}


def drafter_architecture(kind: str, text: Config) -> str:
    """Give the architecture that the config of this text model's drafter names."""
    return MOE_MTP if kind == MTP and has_experts(text) else DRAFTERS[kind]


def default_causal_layers(kind: str, types: list[str]) -> list[bool]:
    """Say which layers are causal in an artifact without `causal_layers`, such as NInfer's converter makes.

    The published DFlash checkpoints leave `is_causal` out, and the DFlash2 ones set it to false.
    """
    return [kind == DFLASH and layer == SLIDING_ATTENTION for layer in types]


def drafter_weights(kind: str, config: Config, text: Config) -> list[WeightSpec]:
    """List the weights of the drafter `kind`. `config` is its own, and `text` the text model's."""
    if kind == MTP:
        return under("mtp/", "mtp.", _mtp(text))
    sizes = {**config, "hidden_size": text["hidden_size"], "vocab_size": text["vocab_size"]}
    return under(f"{kind}/", "", _dflash(sizes, selects=kind == DFLASH2))


def proposal_weights(rows: int, text: Config) -> list[WeightSpec]:
    """List the proposal head's weights, which no checkpoint holds."""
    return [
        whole(PROPOSAL_HEAD, "", Kind.PROPOSAL, (rows, text["hidden_size"])),
        whole("proposal/token_ids", "", Kind.TOKEN_IDS, (rows,)),
    ]


def _mtp(text: Config) -> Iterator[WeightSpec]:
    hidden = text["hidden_size"]

    def norm(role: str) -> WeightSpec:
        return whole(role, f"{MTP_MODULES[role]}.weight", Kind.NORM_OFFSET, (hidden,))

    yield norm("embedding_norm")
    yield norm("hidden_norm")
    yield projection("input_projection", MTP_MODULES["input_projection"], hidden, 2 * hidden, "stem_input")
    yield from under("layers/0/", "layers.0.", layer_weights(text, FULL_ATTENTION))
    yield norm("final_norm")


def _dflash(config: Config, selects: bool) -> Iterator[WeightSpec]:
    hidden, features = config["hidden_size"], len(config["dflash_config"]["target_layer_ids"])
    yield projection("feature_projection", "fc", hidden, features * hidden, "target_features")
    yield whole("context_norm", "hidden_norm.weight", Kind.NORM_FACTOR, (hidden,))
    for layer in range(config["num_hidden_layers"]):
        yield from under(f"layers/{layer}/", f"layers.{layer}.", _dflash_layer(config))
        if selects:
            yield from under(f"layers/{layer}/", f"layers.{layer}.", _convolutions(config))
    yield whole("final_norm", "norm.weight", Kind.NORM_FACTOR, (hidden,))
    if selects:
        yield from _selector(config)


def _dflash_layer(config: Config) -> Iterator[WeightSpec]:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    yield whole("input_norm", "input_layernorm.weight", Kind.NORM_FACTOR, (hidden,))
    yield projection("attention/query", "self_attn.q_proj", queries, hidden)
    for role, module in ("key", "self_attn.k_proj"), ("value", "self_attn.v_proj"):
        yield (own := projection(f"attention/{role}", module, keys, hidden))
        yield replace(own, name=f"attention/context_{role}", input="context_input", same_as=own.name)
    yield whole("attention/query_norm", "self_attn.q_norm.weight", Kind.NORM_FACTOR, (size,))
    yield whole("attention/key_norm", "self_attn.k_norm.weight", Kind.NORM_FACTOR, (size,))
    yield projection("attention/output", "self_attn.o_proj", hidden, queries, "attention_output")
    yield whole("post_attention_norm", "post_attention_layernorm.weight", Kind.NORM_FACTOR, (hidden,))
    yield from mlp(config, "ffn_input", "mlp_product")


def _convolutions(config: Config) -> Iterator[WeightSpec]:
    hidden, own = config["hidden_size"], config["dflash_config"]
    kernel = 2, own["conv_kernel_size"], hidden
    additions = 2 * own["conv_kernel_size"] * hidden // own["conv_group_size"], hidden
    for name in ("attention_conv", "mlp_conv"):
        yield whole(f"{name}/base_kernel", f"{name}.base_kernel", Kind.BASE_KERNEL, kernel)
        source = f"{name}.kernel_projection.weight"
        yield whole(f"{name}/kernel_projection", source, Kind.PLAIN_PROJECTION, additions, f"{name}/input")


def _selector(config: Config) -> Iterator[WeightSpec]:
    rank, name = config["dflash_config"]["selector_rank"], "candidate_selector"
    source, shape = f"{name}.hidden_projection.weight", (rank, config["hidden_size"])
    yield whole(f"{name}/hidden_projection", source, Kind.PLAIN_PROJECTION, shape, "final_hidden")
    for book in ("predecessor_codebook", "successor_codebook"):
        yield whole(f"{name}/{book}", f"{name}.{book}", Kind.CODEBOOK, (config["vocab_size"], rank))
