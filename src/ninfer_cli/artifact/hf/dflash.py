"""From a DFlash checkpoint's `config.json` to a component's config, for the model that it is to draft for."""

from typing import Any

from ninfer_cli.artifact.families.drafters import DFLASH, DFLASH2, DRAFTERS
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.artifact.hf.config import (
    MAX_COUNT,
    Config,
    attention_sizes,
    check_features,
    check_neutral,
    layer_types,
    real,
    rope_settings,
    size,
)
from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_list, as_mapping, as_size, quoted

FIXED = {"conv_kernel_size": 2, "selector_top_k": 16}
"""The only values of these settings that DFlash2 runs with."""
_NEUTRAL = {
    **dict.fromkeys(("output_multiplier", "input_embedding_scale", "attention_value_scale"), (1,)),
    **dict.fromkeys(("sample_from_anchor", "shift_label", "attention_sink_bias"), (False,)),
    "use_aux_hidden_state": (True,),
}
"""Settings of drafters that change the maths, each with the values at which it does not."""


class MismatchError(Exception):
    """The drafter was made for another model. The message says how that shows."""


def dflash_config(checkpoint: Config, text: Config) -> tuple[str, dict[str, Any]]:
    """The component's id and config. Raises `UnsupportedError`, `MalformedError` or `MismatchError`."""
    settings = {key: value for key, value in checkpoint.items() if value is not None}
    name = as_list(settings.get("architectures"), "architectures")[0]
    kind = next((kind for kind in (DFLASH, DFLASH2) if name == DRAFTERS[kind]), None)
    if kind is None:
        raise UnsupportedError(f"the architecture {quoted(name)}")
    # The authors' code looks for a drafter's own keys in `dflash_config`, and then at the top.
    nested = as_mapping(settings.get("dflash_config"), "dflash_config")
    own = settings | {key: value for key, value in nested.items() if value is not None}
    _check_sizes(settings, text)

    layers = size(settings, "num_hidden_layers", MAX_COUNT)
    types = _layer_types(settings, layers)
    for scope in settings, own:
        _check_features(scope, types)
    return kind, {
        "architectures": [name],
        "model_type": "qwen3",
        "intermediate_size": size(settings, "intermediate_size"),
        "num_hidden_layers": layers,
        **attention_sizes({"head_dim": 128, **settings}),
        "layer_types": types,
        **({"sliding_window": size(settings, "sliding_window")} if SLIDING_ATTENTION in types else {}),
        "max_position_embeddings": text["max_position_embeddings"],
        "rms_norm_eps": real(settings, "rms_norm_eps", 1e-6),
        "rope_parameters": {"rope_theta": real(rope_settings(settings), "rope_theta", 10_000)},
        "dflash_config": _inputs(own, text)
        | _causality(own, kind, types)
        | (_selector(own, text) if kind == DFLASH2 else {}),
    }


def default_causal_layers(kind: str, types: list[str]) -> list[bool]:
    """Which layers are causal in an artifact that has no `causal_layers`, such as those of NInfer's converter.

    The published DFlash checkpoints leave `is_causal` out, and the DFlash2 ones set it to false.
    """
    return [kind == DFLASH and layer == SLIDING_ATTENTION for layer in types]


def _causality(own: Config, kind: str, types: list[str]) -> dict[str, list[bool]]:
    """Unless the config says otherwise, sliding layers are causal and full ones are not. `causal` is vLLM's key."""
    key = "is_causal" if "is_causal" in own else "causal"
    flags = [own.get(key, layer == SLIDING_ATTENTION) for layer in types]
    if type(flags[0]) is not bool:
        raise MalformedError(f"{key} must be true or false, not {quoted(own[key])}")
    return {} if flags == default_causal_layers(kind, types) else {"causal_layers": flags}


def _layer_types(settings: Config, layers: int) -> list[str]:
    """Where the config lists none, they follow from `max_window_layers`, as in the Qwen3 of transformers."""
    first = as_size(settings.get("max_window_layers", 28), "max_window_layers", 0)
    slides = settings.get("use_sliding_window")
    usual = [SLIDING_ATTENTION if slides and layer >= first else FULL_ATTENTION for layer in range(layers)]
    return layer_types(settings, usual, (FULL_ATTENTION, SLIDING_ATTENTION))


def _check_features(settings: Config, types: list[str]) -> None:
    check_features(settings)
    check_neutral(settings, _NEUTRAL)
    check_neutral(rope_settings(settings), {"partial_rotary_factor": (1,)})
    # Engines differ on which key wins where these contradict `layer_types` and `sliding_window`.
    if SLIDING_ATTENTION in types:
        check_neutral(settings, {"use_sliding_window": (True,), "swa_window_size": (settings.get("sliding_window"),)})
    else:
        check_neutral(settings, {"use_swa": (False,)})


def _check_sizes(settings: Config, text: Config) -> None:
    sizes = {key: (size(settings, key), text[key]) for key in ("hidden_size", "vocab_size")}
    layers = text["num_hidden_layers"]
    sizes["num_target_layers"] = size(settings, "num_target_layers", default=layers), layers
    for key, (own, wanted) in sizes.items():
        if own != wanted:
            raise MismatchError(f"its {key} is {own:,}, and the model's is {wanted:,}")


def _inputs(own: Config, text: Config) -> dict[str, Any]:
    ids = as_list(own.get("target_layer_ids"), "target_layer_ids")
    last = max(as_size(id, "an entry of target_layer_ids", 0, MAX_COUNT) for id in ids)
    if last >= text["num_hidden_layers"]:
        raise MismatchError(f"it reads layer {last}, and the model's are 0 to {text['num_hidden_layers'] - 1}")
    mask = as_size(own.get("mask_token_id"), "mask_token_id", 0, text["vocab_size"] - 1)
    return {"target_layer_ids": ids, "mask_token_id": mask}


def _selector(own: Config, text: Config) -> dict[str, int]:
    for key, wanted in FIXED.items():
        if size(own, key) != wanted:
            raise UnsupportedError(f"a {key} of {own[key]}, and not {wanted}")
    if text["hidden_size"] % size(own, "conv_group_size"):
        raise UnsupportedError("a conv_group_size that does not divide hidden_size")
    return {**FIXED, **{key: size(own, key) for key in ("conv_group_size", "selector_rank")}}
