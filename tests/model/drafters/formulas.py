"""Qwen3.5 and its drafters, straight from their formulas in float64. Nothing is cached, batched or shared with ninfer.

They follow a whole sequence of rounds. `test_golden_drafts.py` compares one round with the code of DFlash's authors.
"""

from functools import cache

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def uniform(seed, position, id):
    def mix(z):
        z = (z + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    return ((mix(mix(mix(seed) ^ position) ^ id) >> 41) + 0.5) / 2**23


def gumbel(seed, position, ids):
    return -np.log(-np.log([uniform(seed, position, int(id)) for id in ids]))


def rope(heads, positions, theta, rotated):
    """`heads` is [tokens, heads, size]."""
    half, turned = rotated // 2, heads.copy()
    angles = (positions[:, None] * theta ** (-np.arange(half) / half))[:, None]
    u, v = heads[..., :half], heads[..., half:rotated]
    turned[..., :half] = u * np.cos(angles) - v * np.sin(angles)
    turned[..., half:rotated] = v * np.cos(angles) + u * np.sin(angles)
    return turned


def attention(q, k, v, visible):
    share = q.shape[1] // k.shape[1]
    scores = (q[:, head] @ k[:, head // share].T / np.sqrt(q.shape[2]) for head in range(q.shape[1]))
    return np.hstack([softmax(np.where(visible, s, -np.inf)) @ v[:, head // share] for head, s in enumerate(scores)])


class Formulas:
    """Of an artifact whose bindings are whole tensors."""

    def __init__(self, artifact):
        directory = artifact.directory
        self.configs = {name: artifact.config(name) for name in artifact.components}
        self.w = {
            name: artifact.parameter(name, directory.tensors[id].shape).decode().astype(np.float64)
            for name, id in directory.bindings.items()
        }
        self.target = cache(self._target)

    def times(self, name, x):
        return x @ self.w[name].T

    def norm(self, name, x):
        component = name.split("/")[0]
        plain = component.startswith("dflash") or name.endswith("gdn/norm")
        eps = self.configs[component if component.startswith("dflash") else "text"]["rms_norm_eps"]
        return (self.w[name] + (0 if plain else 1)) * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps)

    def mlp(self, layer, m):
        product = silu(self.times(f"{layer}/mlp/gate", m)) * self.times(f"{layer}/mlp/up", m)
        return self.times(f"{layer}/mlp/down", product)

    def _target(self, tokens):
        """The residual stream after each layer, and the final one under its norm."""
        x, residuals = self.w["text/token_embedding"][list(tokens)], []
        for index, kind in enumerate(self.configs["text"]["layer_types"]):
            x = self._block(f"text/layers/{index}", self._gated if kind == "full_attention" else self._delta, x)
            residuals.append(x)
        return residuals, self.norm("text/final_norm", x)

    def _block(self, layer, mixer, x):
        x = x + mixer(layer, self.norm(f"{layer}/input_norm", x))
        return x + self.mlp(layer, self.norm(f"{layer}/post_attention_norm", x))

    def _gated(self, layer, h):
        config, at, name = self.configs["text"], np.arange(len(h)), f"{layer}/attention"
        size, rotary = config["head_dim"], config["rope_parameters"]
        turn = at, rotary["rope_theta"], int(size * rotary["partial_rotary_factor"])
        q, k, v = (self.times(f"{name}/{role}", h).reshape(len(h), -1, size) for role in ("query", "key", "value"))
        q, k = rope(self.norm(f"{name}/query_norm", q), *turn), rope(self.norm(f"{name}/key_norm", k), *turn)
        attended = attention(q, k, v, at[:, None] >= at)
        return self.times(f"{name}/output", attended * sigmoid(self.times(f"{name}/gate", h)))

    def _delta(self, layer, h):
        config, name, count = self.configs["text"], f"{layer}/gdn", len(h)
        key_heads, heads, size = (
            config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "key_head_dim")
        )
        taps = self.w[f"{name}/convolution"]
        c = np.hstack([self.times(f"{name}/{role}", h) for role in ("query", "key", "value")])
        c = np.pad(c, [(len(taps) - 1, 0), (0, 0)])
        m = silu(sum(tap * c[j : j + count] for j, tap in enumerate(taps))).reshape(count, -1, size)
        q, k, v = np.split(m, [key_heads, 2 * key_heads], axis=1)
        q, k = (np.repeat(x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6), heads // key_heads, 1) for x in (q, k))
        steps = np.log1p(np.exp(self.times(f"{name}/a_projection", h) + self.w[f"{name}/dt_bias"]))
        decay, beta = np.exp(-np.exp(self.w[f"{name}/a_log"]) * steps), sigmoid(self.times(f"{name}/b_projection", h))
        state, o = np.zeros((heads, size, size)), np.empty_like(v)
        for t, j in np.ndindex(count, heads):
            state[j] *= decay[t, j]
            state[j] += np.outer(beta[t, j] * (v[t, j] - state[j] @ k[t, j]), k[t, j])
            o[t, j] = state[j] @ q[t, j] / np.sqrt(size)
        gated = self.norm(f"{name}/norm", o).reshape(count, -1) * silu(self.times(f"{name}/z", h))
        return self.times(f"{name}/output", gated)

    def mtp(self, tokens, anchor, drafts):
        """The hidden state that each of the `drafts` after `tokens[anchor]` is chosen from, given those before it."""
        hidden, following = self.target(tokens)[1][:anchor], list(tokens[1 : anchor + 1])
        for draft in drafts:
            embedded = self.norm("mtp/embedding_norm", self.w["text/token_embedding"][following])
            u = self.times("mtp/input_projection", np.hstack([embedded, self.norm("mtp/hidden_norm", hidden)]))
            hidden = np.vstack([hidden, self.norm("mtp/final_norm", self._block("mtp/layers/0", self._gated, u)[-1])])
            following.append(draft)
        return hidden[anchor:]

    def dflash(self, kind, tokens, anchor, count):
        """The final hidden state of each mask after `tokens[anchor]`."""
        config, residuals = self.configs[kind], self.target(tokens)[0]
        features = np.hstack([residuals[layer][:anchor] for layer in config["dflash_config"]["target_layer_ids"]])
        c = self.norm(f"{kind}/context_norm", self.times(f"{kind}/feature_projection", features))
        x = self.w["text/token_embedding"][[tokens[anchor], *[config["dflash_config"]["mask_token_id"]] * count]]
        for index, layer_type in enumerate(config["layer_types"]):
            layer = f"{kind}/layers/{index}"
            window = config["sliding_window"] if layer_type == "sliding_attention" else np.inf
            reach = window, 1 if (kind, layer_type) == ("dflash", "sliding_attention") else window
            n = self.norm(f"{layer}/input_norm", x)
            conv = self._convolution(f"{layer}/attention_conv", n)
            x = x + conv(1, self._block_attention(f"{layer}/attention", config, reach, c, conv(0, n)))
            m = self.norm(f"{layer}/post_attention_norm", x)
            conv = self._convolution(f"{layer}/mlp_conv", m)
            x = x + conv(1, self.mlp(layer, conv(0, m)))
        return self.norm(f"{kind}/final_norm", x)[1:]

    def _block_attention(self, name, config, reach, c, n):
        """A token sees keys that are fewer than `reach[0]` positions behind it and `reach[1]` ahead."""
        size, at = config["head_dim"], np.arange(len(c) + len(n))
        theta, own = config["rope_parameters"]["rope_theta"], at[len(c) :]
        q = self.times(f"{name}/query", n).reshape(len(n), -1, size)
        k, v = (
            np.vstack([self.times(f"{name}/context_{role}", c), self.times(f"{name}/{role}", n)])
            for role in ("key", "value")
        )
        q = rope(self.norm(f"{name}/query_norm", q), own, theta, size)
        k = rope(self.norm(f"{name}/key_norm", k.reshape(len(at), -1, size)), at, theta, size)
        visible = (own[:, None] - at < reach[0]) & (at - own[:, None] < reach[1])
        return self.times(f"{name}/output", attention(q, k, v.reshape(k.shape), visible))

    def _convolution(self, name, normed):
        if name.startswith("dflash/"):
            return lambda side, z: z
        base, group = self.w[f"{name}/base_kernel"], self.configs["dflash2"]["dflash_config"]["conv_group_size"]
        delta = self.times(f"{name}/kernel_projection", normed).reshape(len(normed), 2, 2, -1)
        h = np.arange(normed.shape[1])

        def conv(side, z):
            result = np.empty_like(z)
            for i in range(len(z)):
                result[i] = (base[side, 0] + delta[i, side, 0, h // group]) * z[i]
                if i:
                    result[i] += (base[side, 1] + delta[i, side, 1, h // group]) * z[i - 1]
            return result

        return conv

    def selector(self, h, previous, ids):
        """What DFlash2 adds to the logits of these ids."""
        name = "dflash2/candidate_selector"
        g = self.times(f"{name}/hidden_projection", h)
        return (self.w[f"{name}/predecessor_codebook"][previous] * g * self.w[f"{name}/successor_codebook"][ids]).sum(1)
