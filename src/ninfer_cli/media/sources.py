"""The bytes that a data URI, a URL or a path stands for."""

import binascii
import re
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_bytes, user_path
from ninfer_cli.media import limits
from ninfer_cli.media.access import Access
from ninfer_cli.media.errors import MediaError
from ninfer_cli.media.fetch import fetch

_SLICE_CHARACTERS = 1 << 16
_MAX_PATH_CHARACTERS = 4096
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{1,31}):", re.IGNORECASE)
_DATA_HEADER = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_DATA_URI = "a data URI such as data:image/png;base64,iVBOR..."


def read_source(source: str, access: Access) -> bytes:
    scheme = match[1].lower() if (match := _SCHEME.match(source)) else ""
    if scheme == "data":
        return _decode(source)
    if scheme in ("http", "https"):
        if not access.urls:
            raise MediaError(
                access.refusal or "this server fetches no URLs; send a data URI, or start it with --allow-media-urls"
            )
        return fetch(source, access)
    if not access.trusted and source not in access.files:
        raise MediaError(access.refusal or f"this server reads no files; send {_DATA_URI}")
    if not 0 < len(source) <= _MAX_PATH_CHARACTERS or not source.isprintable():
        raise MediaError(f"it must be a path, an http(s) URL or {_DATA_URI}")
    try:
        path = url2pathname(urlsplit(source).path) if scheme == "file" else source
        return read_bytes(user_path(path), limits.MAX_BYTES, "shorten it or scale it down")
    except (NinferError, ValueError) as error:
        raise MediaError(str(error)) from None


def _decode(uri: str) -> bytes:
    """Decode base64 in slices that let other threads run. Line breaks, URL-safe letters and no padding all pass."""
    header = _DATA_HEADER.match(uri)
    if header is None:
        raise MediaError(f"its data is not marked as base64; send {_DATA_URI}")
    pieces, rest = [], b""
    try:
        for start in range(header.end(), len(uri), _SLICE_CHARACTERS):
            rest += uri[start : start + _SLICE_CHARACTERS].encode("ascii").translate(_STANDARD_ALPHABET, b" \t\r\n=")
            whole = len(rest) - len(rest) % 4
            pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise MediaError("its data is not valid base64; encode the file again") from None
    return b"".join(pieces)
