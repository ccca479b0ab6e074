"""Turns a DFlash checkpoint's `config.json` into a component's config, and checks it against the target model."""

from typing import Any

from ninfer_cli.artifact.families import schema_of
from ninfer_cli.artifact.families.config import (
    MAX_COUNT,
    attention_sizes,
    check_features,
    fp32,
    layer_types,
    rope_settings,
)
from ninfer_cli.artifact.families.drafters import DFLASH, DFLASH2, DFLASH2_FIXED, DRAFTERS, default_causal_layers
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION, Config
from ninfer_cli.base.validate import Fields, UnsupportedError, as_size, quoted

_NEUTRAL = {
    **dict.fromkeys(("output_multiplier", "input_embedding_scale", "attention_value_scale"), (1,)),
    **dict.fromkeys(("sample_from_anchor", "shift_label", "attention_sink_bias"), (False,)),
    "use_aux_hidden_state": (True,),
}
"""Settings of drafters that change the maths, each with the values at which it does not."""


class MismatchError(Exception):
    """The drafter was made for another model. The message says how that shows."""


def dflash_config(checkpoint: Config, text: Config) -> tuple[str, dict[str, Any]]:
    """Give the component's id and config. Raises `UnsupportedError`, `MalformedError` or `MismatchError`."""
    settings = Fields({key: value for key, value in checkpoint.items() if value is not None})
    name = settings.array("architectures")[0]
    kind = next((kind for kind in (DFLASH, DFLASH2) if name == DRAFTERS[kind]), None)
    if kind is None:
        raise UnsupportedError(f"the architecture {quoted(name)}")
    if not (schema := schema_of(text)).takes_dflash:
        raise UnsupportedError(f"a {schema.name} model as its target")
    # The authors' code looks for a drafter's own keys in `dflash_config`, and then at the top.
    nested = settings.nested("dflash_config")
    own = Fields(settings | {key: value for key, value in nested.items() if value is not None})
    _check_sizes(settings, text)

    layers = settings.size("num_hidden_layers", MAX_COUNT)
    types = _layer_types(settings, layers)
    for scope in settings, own:
        _check_features(scope, types)
    return kind, {
        "architectures": [name],
        "model_type": "qwen3",
        "intermediate_size": settings.size("intermediate_size"),
        "num_hidden_layers": layers,
        **attention_sizes(settings, 128),
        "layer_types": types,
        **({"sliding_window": settings.size("sliding_window")} if SLIDING_ATTENTION in types else {}),
        "max_position_embeddings": text["max_position_embeddings"],
        "rms_norm_eps": fp32(settings, "rms_norm_eps", 1e-6),
        "rope_parameters": {"rope_theta": fp32(rope_settings(settings), "rope_theta", 10_000)},
        "dflash_config": _inputs(own, text)
        | _causality(own, kind, types)
        | (_selector(own, text) if kind == DFLASH2 else {}),
    }


def _causality(own: Fields, kind: str, types: list[str]) -> dict[str, list[bool]]:
    """Unless the config says otherwise, sliding layers are causal and full ones are not. `causal` is vLLM's key."""
    key = "is_causal" if "is_causal" in own else "causal"
    flags = [own.flag(key, layer == SLIDING_ATTENTION) for layer in types]
    return {} if flags == default_causal_layers(kind, types) else {"causal_layers": flags}


def _layer_types(settings: Fields, layers: int) -> list[str]:
    """Without `layer_types`, the types follow from `max_window_layers`, as in transformers' Qwen3."""
    first = settings.size("max_window_layers", least=0, default=28)
    slides = settings.get("use_sliding_window")
    usual = [SLIDING_ATTENTION if slides and layer >= first else FULL_ATTENTION for layer in range(layers)]
    return layer_types(settings, usual, (FULL_ATTENTION, SLIDING_ATTENTION))


def _check_features(settings: Fields, types: list[str]) -> None:
    check_features(settings)
    settings.require_neutral(_NEUTRAL)
    rope_settings(settings).require_neutral({"partial_rotary_factor": (1,)})
    # Engines differ on which key wins where these contradict `layer_types` and `sliding_window`.
    if SLIDING_ATTENTION in types:
        settings.require_neutral({"use_sliding_window": (True,), "swa_window_size": (settings.get("sliding_window"),)})
    else:
        settings.require_neutral({"use_swa": (False,)})


def _check_sizes(settings: Fields, text: Config) -> None:
    sizes = {key: (settings.size(key), text[key]) for key in ("hidden_size", "vocab_size")}
    layers = text["num_hidden_layers"]
    sizes["num_target_layers"] = settings.size("num_target_layers", default=layers), layers
    for key, (own, wanted) in sizes.items():
        if own != wanted:
            raise MismatchError(f"its {key} is {own:,}, and the model's is {wanted:,}")


def _inputs(own: Fields, text: Config) -> dict[str, Any]:
    ids = own.array("target_layer_ids")
    last = max(as_size(id, "an entry of target_layer_ids", 0, MAX_COUNT) for id in ids)
    if last >= text["num_hidden_layers"]:
        raise MismatchError(f"it reads layer {last}, and the model's are 0 to {text['num_hidden_layers'] - 1}")
    mask = own.size("mask_token_id", text["vocab_size"] - 1, least=0)
    return {"target_layer_ids": ids, "mask_token_id": mask}


def _selector(own: Fields, text: Config) -> dict[str, int]:
    for key, wanted in DFLASH2_FIXED.items():
        if own.size(key) != wanted:
            raise UnsupportedError(f"a {key} of {own[key]}, and not {wanted}")
    if text["hidden_size"] % own.size("conv_group_size"):
        raise UnsupportedError("a conv_group_size that does not divide hidden_size")
    return {**DFLASH2_FIXED, **{key: own.size(key) for key in ("conv_group_size", "selector_rank")}}
