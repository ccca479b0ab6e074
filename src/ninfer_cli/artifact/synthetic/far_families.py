"""The text configs of Gemma 4, gpt-oss and GLM-4.7-Flash, or of their first layers."""

from typing import Any

from ninfer_cli.artifact.hf.config import artifact_config

_GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30,
}


def config_gemma4_31b(layers: int = 60) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": 5376, "intermediate_size": 21_504}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    return artifact_config(_GEMMA4 | sizes | heads)


def config_gemma4_26b(layers: int = 30) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": 2816, "intermediate_size": 2112}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    experts = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    return artifact_config(_GEMMA4 | sizes | heads | experts)


def config_gpt_oss_20b(layers: int = 24) -> dict[str, Any]:
    model = {"model_type": "gpt_oss", "vocab_size": 201_088, "max_position_embeddings": 131_072}
    sizes = {"num_hidden_layers": layers, "hidden_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
    experts = {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880}
    return artifact_config(model | sizes | experts | {"quantization_config": {"quant_method": "mxfp4"}})


def config_glm47_flash(layers: int = 47) -> dict[str, Any]:
    model = {"model_type": "glm4_moe_lite", "vocab_size": 154_880, "max_position_embeddings": 202_752}
    sizes = {"num_hidden_layers": layers, "hidden_size": 2048, "intermediate_size": 10_240, "rms_norm_eps": 1e-5}
    latent = {"num_attention_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512, "v_head_dim": 256}
    heads = {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rope_theta": 1e6}
    experts = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_shared_experts": 1}
    routing = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
    return artifact_config(model | sizes | latent | heads | experts | routing)
