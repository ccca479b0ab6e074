"""Turns a checkpoint's `config.json` into the config of an artifact's text component."""

from typing import Any

from ninfer_cli.artifact.families import SCHEMAS, schema_of
from ninfer_cli.artifact.families.config import MAX_COUNT, MAX_POSITIONS, fp32
from ninfer_cli.artifact.families.weights import Config
from ninfer_cli.base.validate import Fields, MalformedError, UnsupportedError, as_mapping, quoted


def text_settings(checkpoint: Config) -> Fields:
    """Gather the text model's settings, without nulls. A multimodal checkpoint keeps them in `text_config`."""
    nested = as_mapping(checkpoint.get("text_config") or {}, "text_config")
    outer = {key: checkpoint.get(key) for key in ("architectures", "model_type", "tie_word_embeddings")}
    layers = checkpoint, nested, outer
    return Fields({key: value for layer in layers for key, value in layer.items() if value is not None})


def artifact_config(checkpoint: Config) -> dict[str, Any]:
    """Raises `UnsupportedError` or `MalformedError`."""
    settings = text_settings(checkpoint)
    architecture = _architecture(settings)
    schema = schema_of({"architectures": [architecture]})
    settings = Fields({**schema.defaults, **settings})
    schema.check(schema.shared(settings))
    return {
        "architectures": [architecture],
        "model_type": schema.model_types[architecture],
        **{key: settings.size(key) for key in ("hidden_size", "vocab_size")},
        **schema.mlp_config(architecture, settings),
        "num_hidden_layers": settings.size("num_hidden_layers", MAX_COUNT),
        "max_position_embeddings": settings.size("max_position_embeddings", MAX_POSITIONS),
        "tie_word_embeddings": settings.flag("tie_word_embeddings", False) or is_headless(settings),
        "rms_norm_eps": fp32(settings, "rms_norm_eps", 1e-6),
        **schema.mixer_config(settings),
    }


def is_headless(settings: Fields) -> bool:
    """Whether the checkpoint was saved from a class without an output head, such as `Qwen3Model`."""
    return "architectures" in settings and str(settings.array("architectures")[0]).endswith("Model")


def _architecture(settings: Fields) -> str:
    name = settings.array("architectures")[0] if "architectures" in settings else settings.get("model_type")
    if name is None:
        raise MalformedError("it names neither architectures nor a model_type")
    with_head = name.removesuffix("Model") + "ForCausalLM" if is_headless(settings) and type(name) is str else name
    for schema in SCHEMAS:
        for architecture, kind in schema.model_types.items():
            aliases = (alias for alias, text in schema.aliases.items() if text == architecture)
            types = () if "architectures" in settings else (kind, kind.removesuffix("_text"))
            if with_head in (architecture, *aliases, *types):
                return architecture
    raise UnsupportedError(f"the architecture {quoted(name)}")
