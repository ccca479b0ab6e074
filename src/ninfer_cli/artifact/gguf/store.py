"""A GGUF model, read in place as an artifact."""

from contextlib import ExitStack
from math import prod
from pathlib import Path

from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.config import MAX_COUNT
from ninfer_cli.artifact.families.drafters import MTP, drafter_architecture, drafter_weights
from ninfer_cli.artifact.families.qwen35 import is_qwen35_with_attention
from ninfer_cli.artifact.families.weights import HEAD
from ninfer_cli.artifact.gguf.config import gguf_config, own_settings
from ninfer_cli.artifact.gguf.files import FETCH_AGAIN, OpenFile, model_name, open_files
from ninfer_cli.artifact.gguf.tensors import locate
from ninfer_cli.artifact.gguf.text import Vocabulary
from ninfer_cli.artifact.gguf.weights import Binder
from ninfer_cli.artifact.ninfer.directory import RAW_BYTES, Component, Directory, Use, resource_id
from ninfer_cli.artifact.ninfer.framing import InputFile
from ninfer_cli.artifact.parameter import Store
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, UnsupportedError, quoted


class GgufStore(Store):
    """The `Store` of a GGUF file, or of the first of a split. Opening it checks all but the weights' values."""

    def __init__(self, path: Path, open_file: OpenFile = InputFile) -> None:
        self.path = path
        with ExitStack() as stack:
            try:
                self._open(stack, open_file)
            except MalformedError as error:
                raise NinferError(f"{path} is corrupt: {error}; {FETCH_AGAIN}") from None
            except UnsupportedError as error:
                raise NinferError(f"{path} uses {error}, which is not supported; choose another file") from None
            self._closing = stack.pop_all()

    def _open(self, stack: ExitStack, open_file: OpenFile) -> None:
        parts = open_files(self.path, stack, open_file)
        self.version, metadata = parts[0][1].version, parts[0][1].metadata
        self.payloads = {file.path.name: max(file.size - header.data_start, 0) for file, header in parts}
        """The number of bytes after each file's header, by file name."""
        own = own_settings(metadata)
        tensors = locate(parts)
        if (factors := tensors.pop("rope_freqs.weight", None)) is not None:
            own["rope.factors"] = factors.values().tolist() if prod(factors.shape) <= MAX_COUNT else []
        self._vocabulary = Vocabulary(metadata)
        self._roles = {resource_id(role): role for role in self._vocabulary.roles}
        config = gguf_config(own, self._vocabulary.size, tensors)
        components = {"text": Component(config, {role: id for id, role in self._roles.items()})}
        model, layers = text_weights(config), config["num_hidden_layers"]
        if f"blk.{layers}.nextn.eh_proj.weight" in tensors and is_qwen35_with_attention(config):
            components[MTP] = Component({"architectures": [drafter_architecture(MTP, config)]}, target="text")
            model += drafter_weights(MTP, {}, config)
        binder = Binder(config, tensors, model)
        # Unknown tensors in the blocks after the text model's are harmless: they serve drafts, which are verified.
        drafting = tuple(f"blk.{block}." for block in range(layers, own["block_count"]))
        if unknown := next((name for name in binder.unused if not name.startswith(drafting)), None):
            raise UnsupportedError(f"the tensor {quoted(unknown)}")
        self._views = binder.views
        self.directory = Directory(
            components=components,
            tensors=binder.records,
            encodings=dict.fromkeys(self._roles, RAW_BYTES),
            bindings=binder.bindings,
            uses=(*binder.uses, *([Use(HEAD, f"{MTP}/final_hidden", "A16Only")] if MTP in components else [])),
            metadata={"name": model_name(self.path)},
            provenance={"converter": "ninfer-cli", "recipe": "gguf", "source": self.path.name},
        )

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        if len(out):
            self._views[id].read_into(offset, out)

    def resource(self, id: str) -> bytes:
        return self._vocabulary.resource(self._roles[id])

    def close(self) -> None:
        self._closing.close()
