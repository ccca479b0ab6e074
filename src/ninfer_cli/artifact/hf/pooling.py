"""Reads how sentence-transformers tokenises and pools for an embedding model's checkpoint."""

from collections.abc import Mapping
from typing import Any

from ninfer_cli.artifact.families.config import MAX_POSITIONS
from ninfer_cli.artifact.hf.files import CONFIG, MODULES, TOKENIZER, TOKENIZER_CONFIG, Files, read_document
from ninfer_cli.artifact.ninfer.framing import MAX_RESOURCE_BYTES
from ninfer_cli.artifact.pooling import Mode, Pooling
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.validate import (
    Fields,
    MalformedError,
    UnsupportedError,
    as_file_name,
    as_id,
    as_list,
    as_mapping,
    quoted,
)

MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
_MODES: dict[str, Mode] = {"lasttoken": "last", "mean": "mean", "cls": "first"}
_MODE_FLAG = "pooling_mode_"
"""Most checkpoints have a flag for each mode, such as `pooling_mode_mean_tokens`, in place of `pooling_mode`."""
_NEUTRAL = {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "do_lower_case": (False,),
    **dict.fromkeys(("processing_kwargs", "config_kwargs", "config_args"), ({},)),
    **dict.fromkeys(("processor_kwargs", "tokenizer_args"), ({},)),
    **dict.fromkeys(("query_expansion", "tokenizer_name_or_path"), ()),
}


def checkpoint_pooling(files: Files, settings: Mapping[str, Any], resources: Mapping[str, bytes]) -> Pooling | None:
    """Give None for a checkpoint that is no embedding model. A reranker is none: it scores with its output head."""
    if (path := files.find(MODULES)) is None:
        return None
    try:
        model = _settings(files, MODEL_CONFIG)
        if model.get("model_type") == "CrossEncoder":
            return None
        model.require_neutral({"model_type": ("SentenceTransformer",), "truncate_dim": (settings["hidden_size"],)})
        if isinstance(code := settings.get("auto_map"), dict) and "AutoModel" in code:
            raise UnsupportedError("model code of its own (auto_map), which may attend in both directions")
        folder, normalise = _modules(parse_json(read_text(path, MAX_RESOURCE_BYTES), MODULES, last_key_wins=True))
        if (document := read_document(files, f"{folder}/{CONFIG}")) is None:
            raise MalformedError(f"{MODULES} names the folder {quoted(folder)}, which has no {CONFIG}")
        mode, prompt = _mode(document[1]), _default_prompt(model)
        if prompt and mode != "last" and document[1].get("include_prompt") is False:
            raise UnsupportedError("pooling that leaves out the prompt (include_prompt)")
        max_tokens = min(_max_tokens(files), settings["max_position_embeddings"])
        return Pooling(mode, normalise, max_tokens, *_added_ids(resources[TOKENIZER]), prompt)
    except MalformedError as error:
        raise NinferError(f"the embedding model {files.label} is broken: {error}") from None
    except UnsupportedError as error:
        raise NinferError(f"cannot convert {files.label}: it uses {error}, which is not supported") from None


def _settings(files: Files, name: str) -> Fields:
    _, document = read_document(files, name) or ("", {})
    return Fields({key: value for key, value in document.items() if value is not None}, f"in {name}, ")


def _modules(document: object) -> tuple[str, bool]:
    """Give the folder of the pooling module, and whether a module normalises after it."""
    modules = [as_mapping(module, f"an item of {MODULES}") for module in as_list(document, MODULES)]
    wanted = ["Transformer", "Pooling"] + ["Normalize"] * len(modules)
    for module, kind in zip(modules, wanted, strict=False):
        type = as_id(module.get("type"), f"a type in {MODULES}")
        if not type.startswith("sentence_transformers.") or type.rpartition(".")[2] != kind:
            raise UnsupportedError(f"the module {quoted(type)}")
    if len(modules) < 2:
        raise UnsupportedError(f"a vector for each token ({MODULES} has no Pooling)")
    if modules[0].get("path"):
        raise UnsupportedError(f"weights in the subfolder {quoted(modules[0]['path'])}")
    return as_file_name(modules[1].get("path"), f"the path of Pooling in {MODULES}"), len(modules) > 2


def _mode(config: Mapping[str, Any]) -> Mode:
    flagged = [key.removeprefix(_MODE_FLAG) for key in config if key.startswith(_MODE_FLAG) and config[key]]
    stated = config.get("pooling_mode") or [name.removesuffix("_tokens").removesuffix("_token") for name in flagged]
    match stated or "mean":
        case str(name) | [str(name)] if name in _MODES:
            return _MODES[name]
    raise UnsupportedError(f"the pooling mode {quoted(stated)}")


def _default_prompt(model: Fields) -> str:
    if "default_prompt_name" not in model:
        return ""
    prompt = model.nested("prompts", {}).get(as_id(model["default_prompt_name"], "default_prompt_name"))
    if not isinstance(prompt, str):
        model.refuse("default_prompt_name", "the name of one of its prompts")
    return prompt


def _max_tokens(files: Files) -> int:
    """Read the limit on an input, and refuse the Transformer module's other ways of changing one."""
    transformer = _settings(files, TRANSFORMER_CONFIG)
    transformer.require_neutral(_NEUTRAL)
    if "message" in transformer.nested("modality_config", {}):
        raise UnsupportedError(f"a chat template for its inputs (modality_config in {TRANSFORMER_CONFIG})")
    stated = _settings(files, TOKENIZER_CONFIG).get("model_max_length")
    default = stated if type(stated) is int and 0 < stated < MAX_POSITIONS else MAX_POSITIONS
    return transformer.size("max_seq_length", MAX_POSITIONS, default=default)


def _added_ids(tokenizer: bytes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Give the ids that the tokenizer's post-processor puts before a text, and those after it."""
    from tokenizers import Tokenizer

    try:
        loaded = Tokenizer.from_buffer(tokenizer)
        loaded.no_padding()
        loaded.no_truncation()
        encoding = loaded.encode("a")
        start = encoding.sequence_ids.index(0)
    except Exception as error:  # The library raises no narrower type.
        raise MalformedError(f"{TOKENIZER} is unusable ({quoted(str(error))})") from None
    return tuple(encoding.ids[:start]), tuple(encoding.ids[start + encoding.sequence_ids.count(0) :])
