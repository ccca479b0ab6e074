"""Converts a Hugging Face checkpoint to an artifact."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ninfer_cli.artifact.convert.recipes import Recipe, plan
from ninfer_cli.artifact.convert.tensors import equal_tensors, write_tensors
from ninfer_cli.artifact.families import SCHEMAS, schema_of, text_weights
from ninfer_cli.artifact.families.drafters import MTP, drafter_architecture, drafter_weights
from ninfer_cli.artifact.families.qwen35 import is_qwen35_with_attention
from ninfer_cli.artifact.families.vision import VISION, VisionComponent, vision_weights
from ninfer_cli.artifact.families.weights import WeightSpec
from ninfer_cli.artifact.hf.config import artifact_config, is_headless, text_settings
from ninfer_cli.artifact.hf.dflash import MismatchError, dflash_config
from ninfer_cli.artifact.hf.files import (
    CONFIG,
    MODULES,
    TEMPLATE,
    Files,
    adapter_resources,
    read_document,
    text_resources,
)
from ninfer_cli.artifact.hf.lora.adapter import Adapter, Merged
from ninfer_cli.artifact.hf.lora.config import ADAPTER_CONFIG
from ninfer_cli.artifact.hf.pooling import checkpoint_pooling
from ninfer_cli.artifact.hf.tensors import Checkpoint
from ninfer_cli.artifact.hf.vision import read_vision_component
from ninfer_cli.artifact.ninfer.directory import resource_id
from ninfer_cli.artifact.pooling import POOLING
from ninfer_cli.artifact.writer import writing
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.base.validate import Fields, MalformedError, UnsupportedError

log = logging.getLogger("ninfer")


def convert(
    files: Files,
    path: Path,
    recipe: Recipe,
    progress: Progress = silent,
    *,
    name: str | None = None,
    file_limit: int | None = None,
    dflash: Files | None = None,
    lora: Files | None = None,
) -> None:
    """Write the checkpoint's text model, MTP block and vision tower, and the drafter in `dflash`, to `path`.

    The adapter in `lora` is merged into them first. The configs are checked before any weight is fetched.
    """
    document = _read_document(files)
    config, settings = _read_config(files, document)
    resources = text_resources(files, settings)
    if pooling := checkpoint_pooling(files, settings, resources):
        config[POOLING] = pooling.stored()
    elif is_headless(settings):
        raise NinferError(
            f"cannot convert {files.label}: as a {settings['architectures'][0]} it has no output head, and no "
            f"{MODULES} says how it pools; if it is an embedding model, save it with sentence-transformers"
        )
    drafters, checkpoints = {}, {}
    with ExitStack() as stack:
        adapter = None
        if lora is not None:
            adapter = stack.enter_context(closing(Adapter(lora)))
            merged_config = _merged_config(config, adapter)
            adapter.require_fit((weight.source for weight in text_weights(merged_config)), text_only=True)
            if dflash is not None and merged_config != config:
                raise NinferError(f"{lora.label} changes the vocabulary, so {dflash.label} does not fit; leave it out")
            resources |= _changed_resources(lora, resources, merged_config["vocab_size"])
        objects = {resource_id(role): data for role, data in resources.items()}
        if dflash is not None:
            kind, drafters[kind] = _read_dflash_config(dflash, files, config)
            checkpoints[kind] = stack.enter_context(closing(Checkpoint(dflash)))
            _require(checkpoints[kind], drafter_weights(kind, drafters[kind], config))
        checkpoints["text"] = checkpoint = stack.enter_context(closing(Checkpoint(files)))
        skipped = _require_text(checkpoint, config)
        if MTP in skipped and (block := _whole_mtp(checkpoint, config)):
            for weight in block:
                checkpoint.require(weight.source)
            drafters[MTP], checkpoints[MTP] = {"architectures": [drafter_architecture(MTP, config)]}, checkpoint
            skipped.remove(MTP)
        tower = read_vision_component(files, checkpoint, document, config) if VISION in skipped else None
        if tower:
            checkpoints[VISION] = checkpoint
            objects |= tower.objects()
            skipped.remove(VISION)

        origin = {"source": files.label, "revision": files.commit} if files.commit else {}
        for role, added in ("dflash", dflash), ("lora", lora):
            if added is not None and added.commit:
                origin |= {f"{role}_source": added.label, f"{role}_revision": added.commit}
        merged = {}
        if adapter is not None:
            view, config = _merge(checkpoint, adapter, config, MTP in drafters, tower)
            merged = {component: view for component, own in checkpoints.items() if own is checkpoint}
        name = name or (lora or files).name or path.stem
        directory, planned = plan(name, config, recipe, resources, drafters, 0, tower, **origin)
        with writing(path, directory, objects, file_limit) as writer:
            write_tensors({**checkpoints, **merged}, planned, writer, progress)
    carried = sorted(checkpoints.keys() - {"text"})
    if skipped or carried:
        what = f"with {' and '.join(carried)}" if carried else "only"
        log.info("converted the text model %s%s", what, f", and skipped: {', '.join(skipped)}" if skipped else "")
    if lora is None and files.find(ADAPTER_CONFIG):
        log.warning(
            "%s also holds a LoRA adapter, which was left out; unless its weights have that merged already, "
            "run `ninfer convert SOURCE OUT.ninfer --lora %s`",
            files.label,
            files.label,
        )
    if TEMPLATE not in resources and not pooling:
        log.warning("%s has no chat template; give one with --chat-template when you run it", files.label)


def _read_document(files: Files) -> dict[str, Any]:
    document = read_document(files, CONFIG)
    if document is None:
        if files.find(ADAPTER_CONFIG):
            raise NinferError(f"{files.label} is an adapter; name its base model as SOURCE, and give it as --lora")
        raise NinferError(f"{files.label} has no {CONFIG}; name the folder of a Hugging Face checkpoint")
    return document[1]


def _read_config(files: Files, document: dict[str, Any]) -> tuple[dict[str, Any], Fields]:
    """Give the artifact's config, and the checkpoint's settings for its text model."""
    try:
        return artifact_config(document), text_settings(document)
    except MalformedError as error:
        raise NinferError(f"{CONFIG} of {files.label} is broken: {error}") from None
    except UnsupportedError as error:
        *others, last = (schema.name for schema in SCHEMAS)
        families = f"{', '.join(others)} and {last}"
        raise NinferError(
            f"cannot convert {files.label}: it uses {error}; only plain {families} models are supported"
        ) from None


def _read_dflash_config(files: Files, target: Files, text: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    try:
        return dflash_config(_read_document(files), text)
    except MalformedError as error:
        raise NinferError(f"{CONFIG} of {files.label} is broken: {error}") from None
    except UnsupportedError as error:
        raise NinferError(
            f"cannot attach {files.label}: it uses {error}; --dflash takes a plain DFlash or DFlash2 checkpoint"
        ) from None
    except MismatchError as error:
        raise NinferError(
            f"{files.label} does not fit {target.label}: {error}; use a drafter that was trained for this model"
        ) from None


def _require(checkpoint: Checkpoint, model: list[WeightSpec], mtp_layer: int | None = None) -> list[str]:
    """Refuse a checkpoint that does not hold these weights. Returns the other components that it has."""
    others = checkpoint.others((weight.source for weight in model), mtp_layer)
    for weight in model:
        checkpoint.require(weight.source)
    return others


def _require_text(checkpoint: Checkpoint, config: dict[str, Any]) -> list[str]:
    """Do as `_require`, and clear `tie_word_embeddings` if the output head differs from the embedding.

    An embedding model needs no head, so an absent one is bound to the embedding, where it takes no room.
    """
    model = text_weights(config)
    embedding, head = model[0].source, model[-1].source
    config["tie_word_embeddings"] |= POOLING in config and not checkpoint.has(head)
    implied_head = config["tie_word_embeddings"] and not checkpoint.has(head)
    mtp_layer = config["num_hidden_layers"] if schema_of(config).ends_with_mtp else None
    others = _require(checkpoint, model[:-1] if implied_head else model, mtp_layer)
    # Some fine-tunes keep the setting but train a head of their own.
    if config["tie_word_embeddings"] and not implied_head:
        config["tie_word_embeddings"] = equal_tensors(checkpoint, embedding, head)
    return others


def _merged_config(config: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    return config | {"vocab_size": adapter.vocabulary_size(config["vocab_size"], config["tie_word_embeddings"])}


def _changed_resources(lora: Files, resources: dict[str, bytes], vocab_size: int) -> dict[str, bytes]:
    saved = adapter_resources(lora, vocab_size)
    changed = {role: data for role, data in saved.items() if data != resources.get(role)}
    if changed:
        log.info("taking %s from %s", ", ".join(changed), lora.label)
    return changed


def _merge(
    checkpoint: Checkpoint, adapter: Adapter, config: dict[str, Any], mtp: bool, tower: VisionComponent | None
) -> tuple[Merged, dict[str, Any]]:
    """Give the merged model and its config. A head stays tied only if the adapter keeps it equal to the embedding."""
    merged, config = Merged(checkpoint, adapter, config["tie_word_embeddings"]), _merged_config(config, adapter)
    text = text_weights(config)
    others = (drafter_weights(MTP, {}, config) if mtp else []) + (vision_weights(tower.config, config) if tower else [])
    adapter.require_fit(weight.source for weight in text + others)
    embedding, head = text[0].source, text[-1].source
    if merged.tied and (adapter.changes(embedding.name) or adapter.changes(head.name)):
        config["tie_word_embeddings"] = equal_tensors(merged, embedding, head)
    return merged, config


def _whole_mtp(checkpoint: Checkpoint, config: dict[str, Any]) -> list[WeightSpec]:
    """List the weights of a Qwen3.5 MTP block, or none if the checkpoint lacks some. The model runs without them."""
    block = drafter_weights(MTP, {}, config) if is_qwen35_with_attention(config) else []
    if absent := [weight.source.name for weight in block if not checkpoint.has(weight.source)]:
        log.warning("leaving out the MTP block, which lacks %s", absent[0])
        return []
    return block
