"""Which sources, and which addresses, a prompt's author may name."""

import os
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any

from ninfer_cli.base.files import user_path

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NOT_PUBLIC = (
    IPv4Network("192.0.0.0/24"),
    IPv4Network("192.88.99.0/24"),
    IPv6Network("2002::/16"),
    IPv6Network("3fff::/20"),
)
"""Protocol assignments, 6to4 and documentation, which some versions of Python call global."""
_REFUSAL = (
    "a path or a URL in a string is not read by default; give a file as a pathlib.Path, use a data URI, "
    "or pass trust_media_sources=True if the messages are your own"
)
_SOURCE_KEYS = ("content", "url", "image", "image_url", "video", "video_url")
_MAX_DEPTH = 5
"""The levels are the messages, a message, its content, a part, and the object around a URL."""


@dataclass(frozen=True)
class Access:
    """What a prompt's author may name. The default allows only data URIs."""

    trusted: bool = False
    """The author is this machine's user, and may name any file or URL."""
    urls: bool = False
    networks: tuple[Network, ...] = ()
    """The networks that URLs may lead to besides the public internet."""
    files: frozenset[str] = frozenset()
    """Absolute paths that may be read although the author is not trusted."""
    refusal: str | None = None
    """The message for any other path or URL, in place of the server's."""

    def reaches(self, address: Address) -> bool:
        if isinstance(address, IPv6Address) and (address.ipv4_mapped is not None or address in _NAT64):
            address = IPv4Address(address.packed[-4:])
        if any(address in network for network in self.networks):
            return True
        if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
            return False
        return address.is_global and not address.is_multicast and not any(address in one for one in _NOT_PUBLIC)


DATA_ONLY = Access()
TRUSTED = Access(trusted=True, urls=True)


def grant_paths(messages: object) -> tuple[Any, Access]:
    """Return the messages with strings for their media's `Path` objects, and access to just those files.

    JSON cannot hold a `Path`, so messages that came from someone else grant nothing.
    """
    files = set()

    def with_strings(value: object, depth: int, key: str) -> object:
        if isinstance(value, os.PathLike) and key != "content":
            files.add(path := str(user_path(value).absolute()))
            return path
        if depth < _MAX_DEPTH and isinstance(value, list | tuple):
            return [with_strings(member, depth + 1, key) for member in value]
        if depth < _MAX_DEPTH and isinstance(value, dict):
            return value | {name: with_strings(value[name], depth + 1, name) for name in _SOURCE_KEYS if name in value}
        return value

    plain = with_strings(messages, 0, "content")
    return plain, Access(files=frozenset(files), refusal=_REFUSAL)
