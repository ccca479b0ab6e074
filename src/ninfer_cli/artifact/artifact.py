"""An open model file."""

import os
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, Self

from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD
from ninfer_cli.artifact.gguf.files import is_gguf
from ninfer_cli.artifact.gguf.store import GgufStore
from ninfer_cli.artifact.ninfer.directory import RAW_BYTES, Binding, Component, Directory, ValueRange
from ninfer_cli.artifact.ninfer.framing import FileStore
from ninfer_cli.artifact.parameter import Parameter, Store, Tensor, TensorPart
from ninfer_cli.artifact.pooling import Pooling, read_pooling
from ninfer_cli.artifact.quant.formats import find_format
from ninfer_cli.artifact.quant.transforms import TRANSFORMS, Rotation, Transform
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import Fields, MalformedError, quoted

IGNORABLE_AUXILIARIES = frozenset({"activation_input_divisor"})
"""These auxiliaries only calibrate quantised activations. Ignoring any other gives wrong results."""
SUPPORTED_AUXILIARIES = IGNORABLE_AUXILIARIES | set(TRANSFORMS)
TERNARY_FORMATS = frozenset({"t2_g128_fp16", "gguf_ptq1_0"})
"""An embedding in these formats has the head's rotation, although the directory does not say so."""


class Artifact:
    """A model's config, resources and parameters. Tensors are read on demand, so unused ones may be in any format."""

    def __init__(self, path: Path, directory: Directory, store: Store) -> None:
        self.path = path
        self.directory = directory
        self.store = store
        self._auxiliaries: dict[str, list[tuple[str, Binding]]] = {}
        self._allow_a8 = _a8_permissions(directory, stated=not isinstance(store, GgufStore))
        for use in directory.uses:
            for role, binding in use.auxiliaries.items():
                if role not in IGNORABLE_AUXILIARIES:
                    self._auxiliaries.setdefault(use.parameter, []).append((role, binding))

    @classmethod
    def open(cls, path: str | os.PathLike[str], mmproj: str | os.PathLike[str] | None = None) -> Self:
        """Check the headers, the directory and the lengths of a .ninfer or GGUF model. No weight is read.

        A GGUF model gains the sidecars beside it that are its own. `mmproj` names the file of its vision tower.
        """
        store: GgufStore | FileStore
        if is_gguf(Path(path)):
            store = GgufStore(Path(path), find_sidecars=True, mmproj=None if mmproj is None else Path(mmproj))
        elif mmproj is None:
            store = FileStore(Path(path))
        else:
            raise NinferError(f"--mmproj goes with a GGUF model, and {path} is not one; leave it out")
        return cls(store.path, store.directory, store)

    def close(self) -> None:
        """Close the files. Parameters cannot be read afterwards."""
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The model's public name, or else the file's."""
        name = self.directory.metadata.get("name")
        return name if isinstance(name, str) and name and name.isprintable() else self.path.stem

    @property
    def components(self) -> tuple[str, ...]:
        return tuple(self.directory.components)

    @property
    def leaves_a8_open(self) -> bool:
        """Whether it has a matrix for which it neither permits nor forbids 8-bit activations."""
        return None in self._allow_a8.values()

    @property
    def left_out(self) -> Mapping[str, str]:
        """Why a GGUF model's drafter or tower cannot be used although a file offers one, by component."""
        return self.store.left_out if isinstance(self.store, GgufStore) else {}

    @property
    def pooling(self) -> Pooling | None:
        """How an embedding model makes its vectors, or None for any other. Its output head may mean nothing."""
        try:
            return read_pooling(Fields(self.config()))
        except MalformedError as error:
            raise NinferError(f"{self.path} is corrupt: {error}; download or convert it again") from None

    def config(self, component: str = "text") -> Mapping[str, Any]:
        """Return a component's config, whose types the caller must check."""
        return self._component(component).config

    def resource(self, role: str, component: str = "text") -> bytes | None:
        """An embedded file such as `tokenizer.json`, or None if the component has none in that role."""
        id = self._component(component).resources.get(role)
        if id is None:
            return None
        if (encoding := self.directory.encodings[id]) != RAW_BYTES:
            raise NinferError(f"{self.path} holds {role} in the unsupported encoding {quoted(encoding)}")
        return self.store.resource(id)

    def parameter(self, name: str, shape: Sequence[int]) -> Parameter:
        """Return a parameter. Refuse it if it has another shape, an unsupported format, or lies in a missing file."""
        shape = tuple(shape)
        binding = self.directory.bindings.get(name)
        if binding is None:
            raise NinferError(f"{self.path} lacks the parameter {name}; download or convert it again")
        parts = self._parts(name, binding, shape)
        if name == EMBEDDING and all(part.tensor.format.name in TERNARY_FORMATS for part in parts):
            of_head = self._transform(HEAD, shape)
            return Parameter(name, shape, parts, of_head if isinstance(of_head, Rotation) else None)
        return Parameter(name, shape, parts, self._transform(name, shape), self._allow_a8.get(name, False))

    def _transform(self, name: str, shape: tuple[int, ...]) -> Transform | None:
        """Return the input transform that a matrix's uses ask for. They must all agree."""
        transforms = {self._read_transform(name, shape, *auxiliary) for auxiliary in self._auxiliaries.get(name, ())}
        if len(transforms) > 1:
            roles = " and ".join(sorted(quoted(transform.role) for transform in transforms))
            raise self._unsupported(f"{name} needs two different auxiliaries, {roles}")
        return transforms.pop() if transforms else None

    def _read_transform(self, name: str, shape: tuple[int, ...], role: str, binding: Binding) -> Transform:
        if role not in TRANSFORMS or len(shape) != 2:
            raise self._unsupported(f"{name} needs the auxiliary {quoted(role)}")
        what = f"the auxiliary {quoted(role)} of {name}"
        try:
            return TRANSFORMS[role].of(Parameter(what, shape[1:], self._parts(what, binding, shape[1:])).decode())
        except MalformedError as error:
            raise NinferError(f"{self.path} is corrupt: {what} {error}; download or convert it again") from None

    def _parts(self, name: str, binding: Binding, shape: tuple[int, ...]) -> tuple[TensorPart, ...]:
        if isinstance(binding, str):
            if (stored := self.directory.tensors[binding].shape) != shape:
                raise self._mismatch(name, f"the shape {list(stored)}", shape)
            binding = (ValueRange(binding, 0, prod(shape)),)
        elif (count := sum(run.end - run.begin for run in binding)) != prod(shape):
            raise self._mismatch(name, f"{count:,} values", shape)
        return tuple(TensorPart(self._tensor(run.id, name), run.begin, run.end) for run in _merged(binding))

    def _component(self, id: str) -> Component:
        if id not in self.directory.components:
            raise NinferError(f"{self.path} has no {id} component")
        return self.directory.components[id]

    def _mismatch(self, name: str, found: str, shape: tuple[int, ...]) -> NinferError:
        return NinferError(
            f"{self.path} is corrupt: {name} has {found}, but the config asks for {list(shape)}; "
            "download or convert it again"
        )

    def _unsupported(self, what: str) -> NinferError:
        return NinferError(
            f"{self.path}: {what}, which is not supported; "
            "use another build of this model, or make one with `ninfer convert`"
        )

    def _tensor(self, id: str, parameter: str) -> Tensor:
        record = self.directory.tensors[id]
        format = find_format(record.format, record.layout)
        if format is None:
            raise self._unsupported(
                f"{parameter} has the format {quoted(record.format)} in layout {quoted(record.layout)}"
            )
        self.store.require(id)
        return Tensor(id, record.shape, format, self.store, record.divisors)


def _merged(runs: Sequence[ValueRange]) -> list[ValueRange]:
    """Join adjacent ranges, so that two bindings of the same values compare equal."""
    merged = [runs[0]]
    for run in runs[1:]:
        if (run.id, run.begin) == (merged[-1].id, merged[-1].end):
            merged[-1] = merged[-1]._replace(end=run.end)
        else:
            merged.append(run)
    return merged


def _a8_permissions(directory: Directory, stated: bool) -> dict[str, bool | None]:
    """Return each matrix's `Parameter.allows_a8`. A GGUF file has no policies, so its directory's are not `stated`."""
    policies: dict[str, set[str | None]] = {}
    for use in directory.uses:
        policies.setdefault(use.parameter, set()).add(use.policy if stated else None)
    return {name: False if "A16Only" in own else None if None in own else True for name, own in policies.items()}
