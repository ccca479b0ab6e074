"""The base class that says how a model family is stored. Its defaults suit a dense model with full attention."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.families.config import check_features, check_window
from ninfer_cli.artifact.families.weights import Config, Kind, WeightSpec
from ninfer_cli.artifact.quant.formats import BF16, Floats, Format
from ninfer_cli.base.validate import Fields, UnsupportedError, quoted

_GGUF_NEUTRAL = {
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), (True,)),
    "rope.scaling.attn_factor": (1,),
    "expert_gating_func": (0, 1),  # unset, or softmax
}
"""Keys that change the maths, each with the values at which it does not. To llama.cpp a scale of 0 is unset."""


class Reorder(NamedTuple):
    """Undoes a permutation by llama.cpp's converter: within each `len(order)` blocks, block i lies at `order[i]`."""

    order: NDArray[np.int64]
    size: int
    """The rows of a block, or its columns."""
    columns: bool = False


class FamilySchema(ABC):
    """A family's config keys and tensors in checkpoints, GGUF files and artifacts.

    The methods that take `Fields` raise `MalformedError` or `UnsupportedError`.
    """

    name: ClassVar[str]
    model_types: ClassVar[Mapping[str, str]]
    """The `model_type` of each architecture that an artifact's config may name."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other architectures that a checkpoint may name, each with that of its text model."""
    gguf_architectures: ClassVar[Mapping[str, str]] = {}
    """The architecture for each value of `general.architecture`."""
    gguf_names: ClassVar[Mapping[str, str]] = {
        "input_norm": "attn_norm.weight",
        "attention/query": "attn_q.weight",
        "attention/key": "attn_k.weight",
        "attention/value": "attn_v.weight",
        "attention/output": "attn_output.weight",
        "ffn_norm": "ffn_norm.weight",
        **{f"mlp/{role}": f"ffn_{role}.weight" for role in ("gate", "up", "down")},
    }
    """The GGUF tensor of each binding, within a layer."""
    gguf_fused: ClassVar[Mapping[str, tuple[str, ...]]] = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
    """Tensors that some GGUF files have in place of several, whose rows they hold in this order."""
    norm: ClassVar[Kind] = Kind.NORM_FACTOR
    small_format: ClassVar[Format] = BF16
    """The format of the text model's norms and other weights that are never quantised."""
    coarse: ClassVar[tuple[str, ...]] = ("attention/query", "attention/key", "mlp/gate", "mlp/up")
    """The projections that a mixed recipe gives fewer bits."""
    scales_rope: ClassVar[bool] = False
    """Whether the family reads `rope.factors`, which are the values of a GGUF file's `rope_freqs.weight`."""
    takes_dflash: ClassVar[bool] = True
    ends_with_mtp: ClassVar[bool] = False
    """Whether a checkpoint may have an MTP block as one more layer, which is left out."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for keys that a checkpoint leaves out, where that differs from Llama's."""
    own_keys: ClassVar[frozenset[str]] = frozenset()
    """Keys of a checkpoint or of GGUF that the family reads itself. The checks that all families share skip them."""

    def shared(self, settings: Fields) -> Fields:
        """Leave out `own_keys`."""
        return Fields({key: value for key, value in settings.items() if key not in self.own_keys})

    def check(self, settings: Fields) -> None:
        """Refuse a checkpoint whose settings the family's forward pass would ignore."""
        check_features(settings)
        settings.require_neutral({"is_causal": (True,), "use_bidirectional_attention": (False,)})
        # Mistral does not read the switch, which a model that was recast from Qwen may still have.
        if settings.get("use_sliding_window", True) or settings.get("model_type") == "mistral":
            check_window(settings, "sliding_window", "max_position_embeddings")

    def mlp_config(self, architecture: str, settings: Fields) -> dict[str, int]:
        """Read the sizes of the MLP or the experts from a checkpoint's settings."""
        if settings.get("num_experts"):
            raise UnsupportedError("experts in a dense architecture (num_experts)")
        return {"intermediate_size": settings.size("intermediate_size")}

    @abstractmethod
    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        """Read the rest of the config, such as heads and RoPE. The sizes that all families have are checked by now."""

    @abstractmethod
    def layers(self, config: Config) -> Iterable[Iterable[WeightSpec]]:
        """List each layer's weights, named within the layer."""

    def followers(self, config: Config) -> Mapping[str, str]:
        """Say which weights share a stored tensor, as in NInfer's files: each key's rows follow its value's."""
        return {"attention/key": "attention/query", "mlp/up": "mlp/gate"}

    def check_gguf(self, own: Fields, tensors: Collection[str]) -> None:
        """Refuse GGUF metadata that the forward pass would ignore. `own` has the keys under the architecture's name."""
        scaling = own.get("rope.scaling.type", "linear")
        factor = own.get("rope.scaling.factor", own.get("rope.scale_linear", 1))
        if scaling != "none" and (scaling != "linear" or factor not in (0, 1)):
            raise UnsupportedError(f"RoPE scaling of the type {quoted(scaling)}")
        if "rope.factors" in own and not self.scales_rope:
            raise UnsupportedError("RoPE scaling by frequency, as in Llama 3.1 (rope_freqs.weight)")
        own.require_neutral(_GGUF_NEUTRAL)
        check_window(own, "attention.sliding_window", "context_length")

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        """Translate the family's GGUF metadata to a checkpoint's settings, but for the keys that all families have."""
        if own.get("expert_count"):
            raise UnsupportedError(f"a mixture of experts in a {own['architecture']} model (expert_count)")
        return {"intermediate_size": own.size("feed_forward_length")}

    def gguf_implied(self, own: Fields, tensors: Collection[str]) -> dict[str, Any]:
        """Give the settings that a GGUF file shows only by the tensors that it has."""
        return {}

    def gguf_order(self, role: str, config: Config) -> Reorder | None:
        """Say how GGUF permutes a matrix. `role` is the end of its binding's name, such as `attention/key`."""
        return None

    def gguf_values(self, weight: WeightSpec, values: Floats, config: Config) -> Floats:
        """Restore a small tensor's values from GGUF's, which are flat. Raises `ValueError` for impossible ones."""
        return values - 1 if weight.kind is Kind.NORM_OFFSET else values


def transposed(rows: int, columns: int) -> NDArray[np.int64]:
    """List the row-major indices of a matrix, column by column."""
    return np.arange(rows * columns, dtype=np.int64).reshape(rows, columns).T.ravel()


def expanded(order: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Turn an order of blocks into that of their items, of which each has `size`."""
    return (order[:, None] * size + np.arange(size)).ravel()
