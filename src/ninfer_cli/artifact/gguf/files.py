"""Opens the files of a GGUF model, and reads their headers."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path, PurePath

from ninfer_cli.artifact.gguf.header import (
    MAGIC,
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    EndedError,
    Header,
    VersionError,
    parse_header,
)
from ninfer_cli.artifact.ninfer.framing import InputFile
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_size

OpenFile = Callable[[Path], InputFile]
MAX_PARTS = 256
FIRST_PIECE = 1 << 20
FETCH_AGAIN = "download it again"
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)


def is_gguf(path: Path) -> bool:
    """Recognise a GGUF file by its suffix or its first bytes."""
    if not os.path.isfile(path):
        return False
    with closing(InputFile(path)) as file:
        return path.suffix.lower() == ".gguf" or file.read(0, min(file.size, len(MAGIC))) == MAGIC


def model_name(path: PurePath) -> str:
    """Give the file's name without its suffix or its number in a split."""
    return part[1] if (part := _PART_NAME.fullmatch(path.name)) else path.stem


def open_files(path: Path, stack: ExitStack, open_file: OpenFile = InputFile) -> list[tuple[InputFile, Header]]:
    """Open the file, and the other parts if it is the first of a split. The stack closes them."""
    parts = [_open(path, stack, open_file)]
    metadata = parts[0][1].metadata
    count = as_size(metadata.get("split.count", 1), "split.count", 0)
    if count > MAX_PARTS:
        raise UnsupportedError(f"more than {MAX_PARTS} parts")
    if count <= 1:
        return parts
    paths = [path.with_name(f"{model_name(path)}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]
    if metadata.get("split.no") != 0 or path != paths[0]:
        raise NinferError(f"{path} is one of {count} parts; name the first, which must be called {paths[0].name}")
    for index, other in enumerate(paths[1:], start=1):
        if os.path.exists(path) and not os.path.exists(other):
            raise NinferError(f"{other} is missing; put every part of {path.name} beside it")
        file, header = _open(other, stack, open_file)
        if any(header.metadata.get(key) != metadata.get(key) for key in ("split.count", "split.tensors.count")) or (
            header.metadata.get("split.no") != index
        ):
            raise NinferError(f"{other} is not part {index + 1} of {path.name}; fetch all parts from one source")
        parts.append((file, Header(header.version, {}, header.entries, header.data_start)))
        if sum(len(part.entries) for _, part in parts) > MAX_ENTRIES:
            raise UnsupportedError(f"more than {MAX_ENTRIES:,} tensors")
    return parts


def _pieces(file: InputFile) -> Iterator[bytes]:
    """Yield a file's start in pieces that double what has been read, as a header does not state its length."""
    done, end = 0, min(file.size, MAX_HEADER_BYTES)
    while done < end:
        size = min(done or FIRST_PIECE, end - done)
        yield file.read(done, size)
        done += size


def _open(path: Path, stack: ExitStack, open_file: OpenFile) -> tuple[InputFile, Header]:
    file = stack.enter_context(closing(open_file(path)))
    pieces = _pieces(file)
    data = next(pieces, b"")
    if data.startswith(b"version "):
        raise NinferError(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
    try:
        return file, parse_header(data, lambda: next(pieces, b""), file.size)
    except VersionError as error:
        raise NinferError(
            f"{path} is {error}, and only little-endian versions 2 and 3 are supported; use another file"
        ) from None
    except EndedError:
        raise NinferError(f"{path} is cut short within its header; {FETCH_AGAIN}") from None
    except MalformedError as error:
        raise NinferError(f"{path} is corrupt: {error}; {FETCH_AGAIN}") from None
