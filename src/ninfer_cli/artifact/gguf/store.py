"""A GGUF model, read in place as an artifact."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path

from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.config import MAX_COUNT
from ninfer_cli.artifact.families.drafters import MTP
from ninfer_cli.artifact.families.qwen35 import is_qwen35_with_attention
from ninfer_cli.artifact.families.vision import VISION
from ninfer_cli.artifact.gguf import sidecars, tower
from ninfer_cli.artifact.gguf.binding import Bound
from ninfer_cli.artifact.gguf.config import gguf_config, own_settings, pooling_config
from ninfer_cli.artifact.gguf.contents import Contents, interpreting
from ninfer_cli.artifact.gguf.files import OpenFile, model_name
from ninfer_cli.artifact.gguf.ollama import mtp_block
from ninfer_cli.artifact.gguf.text import Vocabulary
from ninfer_cli.artifact.gguf.weights import Binder, MtpBinder
from ninfer_cli.artifact.ninfer.directory import RAW_BYTES, Component, Directory, resource_id
from ninfer_cli.artifact.ninfer.framing import InputFile
from ninfer_cli.artifact.parameter import Store
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import UnsupportedError, quoted

_CALIBRATION = ".input_scale", ".k_scale", ".v_scale"
"""Tensors with these endings only calibrate quantised activations and caches."""


class GgufStore(Store):
    """The `Store` of a GGUF file, or of the first of a split. Opening it checks all but the weights' values.

    With `find_sidecars`, a drafter or a tower that the file lacks is sought in its folder. `mmproj` names a tower.
    """

    def __init__(
        self, path: Path, open_file: OpenFile = InputFile, *, find_sidecars: bool = False, mmproj: Path | None = None
    ) -> None:
        self.path = path
        self.left_out: dict[str, str] = {}
        """Why a drafter or a tower that is there cannot be used, by component."""
        self._bound: dict[str, Bound] = {}
        self._sidecars: dict[str, Mapping[Path, int]] = {}
        with ExitStack() as stack:
            model = Contents.read(path, stack, open_file)
            model.require_model()
            with interpreting(path):
                self._bind_text(model)
            text = self._bound["text"].component.config
            if is_qwen35_with_attention(text):
                self._bind_bundled(model)
            if mmproj is not None:
                named = Contents.read(mmproj, stack, open_file)
                self._bound[VISION], self._sidecars[VISION] = sidecars.bind_tower(named, model, text), named.payloads
            for component in MTP, VISION:
                if find_sidecars and is_qwen35_with_attention(text) and component not in self._bound:
                    self._find(component, model, stack, open_file)
                if component in self._bound:
                    self.left_out.pop(component, None)
            self._closing = stack.pop_all()
        self.version, self._own_files = model.version, model.payloads
        self.directory, files = self.using(self._bound)
        self.payloads = {file.name: size for file, size in files.items()}
        """The number of bytes after each file's header, by file name."""
        self._views = {id: view for bound in self._bound.values() for id, view in bound.views.items()}
        self._resources = {id: data for bound in self._bound.values() for id, data in bound.resources.items()}

    def using(self, components: Collection[str]) -> tuple[Directory, dict[Path, int]]:
        """Give the directory and each file's payload bytes, without the sidecars of any other components."""
        ids = [id for id in ("text", MTP, VISION) if id in components or id not in self._sidecars]
        kept = {id: self._bound[id] for id in ids if id in self._bound}
        files = [self._own_files, *(self._sidecars[id] for id in kept if id in self._sidecars)]
        directory = Directory(
            components={id: bound.component for id, bound in kept.items()},
            tensors={id: record for bound in kept.values() for id, record in bound.records.items()},
            encodings={id: RAW_BYTES for bound in kept.values() for id in bound.component.resources.values()},
            bindings={name: binding for bound in kept.values() for name, binding in bound.bindings.items()},
            uses=tuple(use for bound in kept.values() for use in bound.uses),
            metadata={"name": model_name(self.path)},
            provenance={"converter": "ninfer-cli", "recipe": "gguf", "source": self.path.name},
        )
        return directory, {path: size for payloads in files for path, size in payloads.items()}

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        if len(out):
            self._views[id].read_into(offset, out)

    def resource(self, id: str) -> bytes:
        return self._vocabulary.resource(self._roles[id]) if id in self._roles else self._resources[id]

    def close(self) -> None:
        self._closing.close()

    def _bind_text(self, model: Contents) -> None:
        own, tensors = own_settings(model.metadata), dict(model.tensors)
        if (factors := tensors.pop("rope_freqs.weight", None)) is not None:
            own["rope.factors"] = factors.values().tolist() if prod(factors.shape) <= MAX_COUNT else []
        self._vocabulary = Vocabulary(model.metadata)
        self._roles = {resource_id(role): role for role in self._vocabulary.roles}
        config = gguf_config(own, self._vocabulary.size, tensors) | pooling_config(own, self._vocabulary)
        component = Component(config, {role: id for id, role in self._roles.items()})
        self._bound["text"] = binder = Binder(component, config, tensors, text_weights(config))
        # Unknown tensors in the blocks after the text model's are harmless: they serve drafts, which are verified.
        others = tuple(f"blk.{block}." for block in range(config["num_hidden_layers"], own["block_count"]))
        others += (f"{MTP}.", *tower.PREFIXES)
        for name, tensor in binder.unused.items():
            if not name.startswith(others) and not name.endswith(_CALIBRATION):
                raise UnsupportedError(f"the tensor {quoted(tensor.name)}")

    def _bind_bundled(self, model: Contents) -> None:
        """Bind the drafter and the tower in the model's own file."""
        text = self._bound["text"].component.config
        block = text["num_hidden_layers"]
        for tensors in model.tensors, mtp_block(model.tensors, block):
            if MTP not in self._bound and f"blk.{block}.nextn.eh_proj.weight" in tensors:
                self._try(MTP, partial(MtpBinder, text, tensors))
        if any(name.startswith(tower.PREFIXES) for name in model.tensors):
            self._try(VISION, partial(tower.TowerBinder, model.metadata, model.tensors, text))

    def _try(self, component: str, bind: Callable[[], Bound]) -> None:
        try:
            with interpreting(self.path):
                self._bound[component] = bind()
        except NinferError as error:
            self.left_out[component] = str(error)

    def _find(self, component: str, model: Contents, stack: ExitStack, open_file: OpenFile) -> None:
        for path in sidecars.candidates(self.path, component):
            with ExitStack() as files:
                try:
                    found = Contents.read(path, files, open_file)
                    bound = sidecars.bind_found(component, found, model, self._bound["text"].component.config)
                except NinferError as error:
                    self.left_out.setdefault(component, str(error))
                    continue
                self._bound[component], self._sidecars[component] = bound, found.payloads
                stack.push(files.pop_all())
                return
