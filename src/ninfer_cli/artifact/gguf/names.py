"""What llama.cpp calls the tensor that holds each binding."""

_MODEL = {"token_embedding": "token_embd", "final_norm": "output_norm", "output_head": "output"}
_MTP = {
    "input_projection": "eh_proj",
    "embedding_norm": "enorm",
    "hidden_norm": "hnorm",
    "final_norm": "shared_head_norm",
}
_LAYER = {
    "input_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "post_attention_norm": "post_attention_norm",
    "attention/query": "attn_q",
    "attention/gate": "attn_q",
    "attention/key": "attn_k",
    "attention/value": "attn_v",
    "attention/query_norm": "attn_q_norm",
    "attention/key_norm": "attn_k_norm",
    "attention/output": "attn_output",
    **dict.fromkeys(("gdn/query", "gdn/key", "gdn/value"), "attn_qkv"),
    "gdn/z": "attn_gate",
    "gdn/a_projection": "ssm_alpha",
    "gdn/b_projection": "ssm_beta",
    "gdn/convolution": "ssm_conv1d",
    "gdn/norm": "ssm_norm",
    "gdn/output": "ssm_out",
    "moe/router": "ffn_gate_inp",
    "moe/shared_score": "ffn_gate_inp_shexp",
    **{f"mlp/{role}": f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"moe/shared/{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
}
_LAYER_WHOLE_NAMES = {"gdn/a_log": "ssm_a", "gdn/dt_bias": "ssm_dt.bias"}

FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Tensors that some files have in place of several, whose rows they hold in this order."""


def tensor_name(binding: str, layers: int) -> str:
    """The MTP block is the one after the text model's `layers`."""
    component, _, rest = binding.partition("/")
    if not rest.startswith("layers/"):
        return f"{_MODEL[rest]}.weight" if component == "text" else f"blk.{layers}.nextn.{_MTP[rest]}.weight"
    _, layer, role = rest.split("/", 2)
    block = f"blk.{layer if component == 'text' else layers}"
    if role.startswith("moe/experts/"):
        return f"{block}.ffn_{role.rpartition('/')[2]}_exps.weight"
    return f"{block}.{_LAYER_WHOLE_NAMES.get(role) or _LAYER[role] + '.weight'}"
