"""Runs an artifact's dequantised weights through transformers in fp32. Importing this needs torch."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

# With these installed, transformers would swap its plain fp32 code for their kernels.
sys.modules.setdefault("fla", None)
sys.modules.setdefault("causal_conv1d", None)

import transformers  # noqa: E402

BLOCK_VALUES = 1 << 23
"""Decoded by one thread at a time."""

MODEL_BINDINGS = {
    "model.embed_tokens.weight": "token_embedding",
    "model.norm.weight": "final_norm",
    "lm_head.weight": "output_head",
}
LAYER_BINDINGS = {
    "input_layernorm": "input_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_proj": "attention/query",
    "self_attn.k_proj": "attention/key",
    "self_attn.v_proj": "attention/value",
    "self_attn.o_proj": "attention/output",
    "self_attn.q_norm": "attention/query_norm",
    "self_attn.k_norm": "attention/key_norm",
    "linear_attn.in_proj_z": "gdn/z",
    "linear_attn.in_proj_a": "gdn/a_projection",
    "linear_attn.in_proj_b": "gdn/b_projection",
    "linear_attn.A_log": "gdn/a_log",
    "linear_attn.dt_bias": "gdn/dt_bias",
    "linear_attn.norm": "gdn/norm",
    "linear_attn.out_proj": "gdn/output",
    "mlp.gate_proj": "mlp/gate",
    "mlp.up_proj": "mlp/up",
    "mlp.down_proj": "mlp/down",
    "mlp.gate": "moe/router",
    "mlp.shared_expert_gate": "moe/shared_score",
    "mlp.shared_expert.gate_proj": "moe/shared/gate",
    "mlp.shared_expert.up_proj": "moe/shared/up",
    "mlp.shared_expert.down_proj": "moe/shared/down",
}


class Oracle:
    def __init__(self, artifact, device="cpu"):
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        self._artifact, self._device = artifact, device
        self._llama = artifact.config()["architectures"] == ["LlamaForCausalLM"]
        self._margins = []
        self._model = self._loaded("text")

    def logits(self, token_ids, last=0, positions=None):
        """[tokens, vocabulary], or only the `last` rows. `positions` is [3, tokens], for M-RoPE."""
        ids = self._begin(token_ids)
        if positions is not None:
            positions = torch.as_tensor(np.asarray(positions, np.int64), device=self._device)[:, None]
        with torch.inference_mode():
            output = self._model(ids, position_ids=positions, use_cache=False, logits_to_keep=last)
        return output.logits[0].cpu().numpy()

    def mtp_logits(self, token_ids):
        """[tokens - 1, vocabulary]. MTP's layer and final norm are a model of one layer, behind a stem."""
        block = self._loaded("mtp", num_hidden_layers=1, layer_types=["full_attention"])
        ids, size = self._begin(token_ids), block.config.hidden_size

        def own(name, *shape):
            return torch.from_numpy(self._artifact.parameter(f"mtp/{name}", shape).decode()).to(self._device)

        def norm(rows, name):
            return torch.nn.functional.rms_norm(rows, (size,), 1 + own(name, size), block.config.rms_norm_eps)

        with torch.inference_mode():
            hidden = self._model.model(ids[:, :-1], use_cache=False).last_hidden_state
            halves = norm(block.model.embed_tokens(ids[:, 1:]), "embedding_norm"), norm(hidden, "hidden_norm")
            stem = torch.cat(halves, -1) @ own("input_projection", size, 2 * size).T
            return block(inputs_embeds=stem, use_cache=False).logits[0].cpu().numpy()

    def margins(self):
        """[layers, tokens] of the latest call: by how much the last chosen expert's score beat the next."""
        return np.stack(self._margins)

    def _begin(self, token_ids):
        self._margins.clear()
        return torch.as_tensor(np.asarray(token_ids, np.int64), device=self._device)[None]

    def _note_margins(self, router, inputs):
        scores = inputs[0].flatten(0, -2) @ router.weight.T
        best = scores.topk(self._artifact.config()["num_experts_per_tok"] + 1).values
        self._margins.append((best[:, -2] - best[:, -1]).cpu().numpy())

    def _loaded(self, component, **changes):
        with torch.device(self._device):
            model = self._empty_model(changes).float().eval().requires_grad_(False)
        with ThreadPoolExecutor(os.cpu_count()) as self._threads:
            for name, tensor in model.named_parameters():
                self._load(component, name, tensor.data, model.config)
        for name, module in model.named_modules():
            if name.endswith("mlp.gate"):
                module.register_forward_pre_hook(self._note_margins)
        return model

    def _empty_model(self, changes):
        settings = {**self._artifact.config(), **changes, "tie_word_embeddings": False, "attn_implementation": "eager"}
        del settings["model_type"]
        if self._llama:
            settings["rope_parameters"] = {"rope_type": "default", "rope_theta": settings.pop("rope_theta")}
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
        settings["rope_parameters"] = {"rope_type": "default", **settings["rope_parameters"]}
        if "num_experts" in settings:
            config = transformers.Qwen3_5MoeTextConfig(**settings, experts_implementation="eager")
            return transformers.Qwen3_5MoeForCausalLM(config)
        return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**settings))

    def _load(self, component, name, tensor, config):
        if name in MODEL_BINDINGS:
            self._fill(tensor, f"{component if name == 'model.norm.weight' else 'text'}/{MODEL_BINDINGS[name]}")
            return
        _, _, index, module = name.removesuffix(".weight").split(".", 3)
        layer = f"{component}/layers/{index}"
        if module == "linear_attn.in_proj_qkv":
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            for role, rows in zip(("query", "key", "value"), tensor.tensor_split([keys, 2 * keys]), strict=True):
                self._fill(rows, f"{layer}/gdn/{role}")
        elif module == "linear_attn.conv1d":
            self._fill(tensor[:, 0].T, f"{layer}/gdn/convolution")
        elif module == "self_attn.q_proj" and not self._llama:
            by_head = tensor.view(config.num_attention_heads, 2, config.head_dim, -1)
            for half, role in enumerate(("query", "gate")):
                rows = tensor.new_empty(len(tensor) // 2, tensor.shape[1])
                self._fill(rows, f"{layer}/attention/{role}")
                by_head[:, half] = rows.view_as(by_head[:, half])
        elif module == "mlp.experts.gate_up_proj":
            for role, halves in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                self._fill_experts(halves, layer, role)
        elif module == "mlp.experts.down_proj":
            self._fill_experts(tensor, layer, "down")
        elif module == "post_attention_layernorm" and self._llama:
            self._fill(tensor, f"{layer}/ffn_norm")
        else:
            self._fill(tensor, f"{layer}/{LAYER_BINDINGS[module]}")

    def _fill_experts(self, stack, layer, role):
        def copy(expert):
            parameter = self._artifact.parameter(f"{layer}/moe/experts/{expert}/{role}", stack.shape[1:])
            stack[expert].copy_(torch.from_numpy(parameter.decode()))

        list(self._threads.map(copy, range(len(stack))))

    def _fill(self, tensor, binding):
        parameter = self._artifact.parameter(binding, tensor.shape)
        step = max(BLOCK_VALUES // math.prod(tensor.shape[1:]), 1)

        def copy(first):
            rows = tensor[first : first + step]
            rows.copy_(torch.from_numpy(parameter.decode_rows(first, len(rows))))

        list(self._threads.map(copy, range(0, len(tensor), step)))
