"""What a GGUF file, or a split, holds: a model, or something that goes with one."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ninfer_cli.artifact.gguf.files import FETCH_AGAIN, OpenFile, open_files
from ninfer_cli.artifact.gguf.ollama import renamed, with_unused_padding
from ninfer_cli.artifact.gguf.tensors import GgufTensor, locate
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, UnsupportedError

_CHOOSE = "choose another file"
_NAME_MODEL = "name the model's own file"


@dataclass(frozen=True)
class Contents:
    path: Path
    version: int
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]
    payloads: Mapping[Path, int]
    """The number of bytes after each file's header."""

    @classmethod
    def read(cls, path: Path, stack: ExitStack, open_file: OpenFile) -> Self:
        """Open the files, which the stack closes. A fault in their structure is damage."""
        with interpreting(path):
            try:
                parts = open_files(path, stack, open_file)
                tensors = locate(parts)
            except MalformedError as error:
                raise NinferError(f"{path} is corrupt: {error}; {FETCH_AGAIN}") from None
            payloads = {file.path: max(file.size - header.data_start, 0) for file, header in parts}
            first = parts[0][1]
            return cls(path, first.version, with_unused_padding(first.metadata), renamed(tensors), payloads)

    @property
    def is_mmproj(self) -> bool:
        return self.metadata.get("general.architecture") == "clip"

    def require_model(self) -> None:
        """Refuse a file that only goes with a model, and say what it is."""
        kind, architecture = self.metadata.get("general.type"), self.metadata.get("general.architecture")
        if self.is_mmproj:
            what = f"a vision tower (mmproj), not a model; {_NAME_MODEL}, and give this one to --mmproj"
        elif kind == "adapter":
            what = "a LoRA adapter, not a model; merge it into its model first"
        elif kind == "imatrix":
            what = f"an importance matrix for quantising, not a model; {_NAME_MODEL}"
        elif architecture in ("dflash", "eagle3"):
            what = f"a drafter ({architecture}), not a model; {_NAME_MODEL}"
        elif not self.tensors:
            what = f"a header without weights, not a model; {_NAME_MODEL}"
        elif any(".nextn." in name for name in self.tensors) and "blk.0.attn_norm.weight" not in self.tensors:
            what = f"an MTP drafter, not a model; {_NAME_MODEL}, and keep this one beside it for --spec mtp"
        else:
            return
        raise NinferError(f"{self.path} is {what}")


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Report what cannot be understood in a file whose structure is sound. Fetching it again would not help."""
    try:
        yield
    except MalformedError as error:
        raise NinferError(f"{path} has an unknown layout: {error}; {_CHOOSE}") from None
    except UnsupportedError as error:
        raise NinferError(f"{path} uses {error}, which is not supported; {_CHOOSE}") from None
