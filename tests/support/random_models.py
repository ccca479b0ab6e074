"""Small models of any config, with the synthetic models' random weights."""

from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.families.vision import OFFICIAL_SIZES
from ninfer_cli.artifact.synthetic import with_random_weights
from ninfer_cli.artifact.synthetic.drafters import drafter_config

SMALL_TOWER = OFFICIAL_SIZES | {
    "depth": 2,
    "hidden_size": 144,
    "intermediate_size": 176,
    "num_heads": 2,
    "num_position_embeddings": 16,
}


def random_artifact(
    config, recipe="groupwise-int", seed=0, *, name="random", drafters=(), transforms=False, vision=False
):
    """Make a model of any family from a config as an artifact stores it, with small `drafters`.

    With `vision` it has a small tower, whose config a mapping amends.
    """
    recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
    configs = {kind: small_drafter(kind, config) for kind in drafters}
    tower = None if vision is False else {**SMALL_TOWER, **({} if vision is True else vision)}
    return with_random_weights(name, config, recipe, seed, configs, config["vocab_size"] // 2, tower, transforms)


def small_drafter(kind, text):
    """Give a small drafter's config for any text model. Even a short text overruns its sliding window."""
    sizes = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    own = {"target_layer_ids": [0, text["num_hidden_layers"] - 1], "mask_token_id": text["vocab_size"] - 1}
    return drafter_config(kind, text, {**sizes, "num_hidden_layers": 2, "sliding_window": 64}, own, rank=64)
