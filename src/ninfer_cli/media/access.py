"""Which sources, and which addresses, a prompt's author may name."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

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


@dataclass(frozen=True)
class Access:
    """By default, only data URIs."""

    trusted: bool = False
    """The author is this machine's user, and may name any file or URL."""
    urls: bool = False
    networks: tuple[Network, ...] = ()
    """Where URLs may lead besides the public internet."""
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
