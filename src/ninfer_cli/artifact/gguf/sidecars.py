"""Finds the files beside a GGUF model that hold its MTP drafter or its vision tower, and checks that they are its."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ninfer_cli.artifact.families.drafters import MTP
from ninfer_cli.artifact.families.vision import VISION
from ninfer_cli.artifact.families.weights import Config
from ninfer_cli.artifact.gguf.binding import Bound
from ninfer_cli.artifact.gguf.config import gguf_config, own_settings
from ninfer_cli.artifact.gguf.contents import Contents, interpreting
from ninfer_cli.artifact.gguf.files import model_name
from ninfer_cli.artifact.gguf.tower import TowerBinder, tower_outputs
from ninfer_cli.artifact.gguf.weights import MtpBinder
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import quoted

MAX_CANDIDATES = 8
"""The most files that are tried for one component, as a drafter's header takes as long to read as a model's."""
_FILE_NAMES = {MTP: r"mtp-.*\.gguf", VISION: r"(?!\.).*mmproj.*\.gguf"}
_FREE_SETTINGS = "tie_word_embeddings", "max_position_embeddings"
"""A drafter serves a model that differs from its own in these."""


def candidates(model: Path, component: str) -> list[Path]:
    """List the files that are named like this sidecar. Those with the most words of the model's name come first."""
    names: list[str] = []
    with suppress(OSError):
        names = sorted(os.listdir(model.parent))
    pattern, words = re.compile(_FILE_NAMES[component], re.IGNORECASE), _words(model.name)
    names = [name for name in names if name != model.name and pattern.fullmatch(name)]
    names.sort(key=lambda name: -len(_words(name) & words))
    return [model.with_name(name) for name in names[:MAX_CANDIDATES]]


def bind_found(component: str, sidecar: Contents, model: Contents, text: Config) -> Bound:
    """Bind a sidecar that was found. Two models may have the same sizes, so it must also state the model's name."""
    ours, theirs = (str(each.metadata.get("general.name", "")) for each in (model, sidecar))
    bound = bind_drafter(sidecar, model, text) if component == MTP else bind_tower(sidecar, model, text)
    paired = f"mtp-{model_name(model.path)}.gguf"
    if (ours and _letters(ours) == _letters(theirs)) or (component == MTP and sidecar.path.name == paired):
        return bound
    remedy = f"call it {paired}" if component == MTP else "give it to --mmproj"
    raise NinferError(
        f"{sidecar.path} may belong to another model: its general.name is {quoted(theirs)} and the model's "
        f"{quoted(ours)}; to use it, {remedy}"
    )


def bind_tower(sidecar: Contents, model: Contents, text: Config) -> Bound:
    if not sidecar.is_mmproj:
        raise NinferError(f"{sidecar.path} is not a vision tower; use the mmproj file that came with the model")
    if (outputs := tower_outputs(sidecar.tensors)) not in (None, text["hidden_size"]):
        raise _foreign(sidecar, model, f"it gives {outputs} values a token, not {text['hidden_size']}")
    with interpreting(sidecar.path):
        return TowerBinder(sidecar.metadata, sidecar.tensors, text)


def bind_drafter(sidecar: Contents, model: Contents, text: Config) -> Bound:
    with interpreting(sidecar.path):
        config = gguf_config(own_settings(sidecar.metadata), text["vocab_size"], sidecar.tensors)
        if key := next((key for key in text if key not in _FREE_SETTINGS and config.get(key) != text[key]), None):
            raise _foreign(sidecar, model, f"they differ in {key}")
        if sidecar.metadata.get("tokenizer.ggml.tokens") != model.metadata["tokenizer.ggml.tokens"]:
            raise _foreign(sidecar, model, "their vocabularies differ")
        return MtpBinder(text, sidecar.tensors)


def _foreign(sidecar: Contents, model: Contents, reason: str) -> NinferError:
    return NinferError(f"{sidecar.path} belongs to another model than {model.path.name}: {reason}; fetch its own")


def _words(name: str) -> set[str]:
    return set(re.split(r"[-. ]", name.lower()))


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
