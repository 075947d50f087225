"""Which addresses a picture's URL may reach."""

import ipaddress
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

# IPv6 ranges whose last 32 bits are the IPv4 address that is really reached: mapped, compatible and NAT64.
_IPV4_CARRIERS = (IPv6Network("::ffff:0:0/96"), IPv6Network("::/96"), IPv6Network("64:ff9b::/96"))
# Ranges that are not public, though `is_global` says so in some Python releases.
_NOT_PUBLIC = (IPv4Network("192.0.0.0/24"), IPv6Network("64:ff9b:1::/48"), IPv6Network("fec0::/10"))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if any(address in carrier for carrier in _IPV4_CARRIERS):
            return is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if address.sixtofour:
            return is_public(address.sixtofour)
    special = address.is_multicast or address.is_reserved or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not special


class AddressPolicy:
    """Allows public addresses, and the host names, addresses and networks that the operator lists; "*" allows all."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self._names: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in allowed:
            try:
                self._networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                self._names.add(_canonical(entry))

    def allows(self, host: str, address: str) -> bool:
        """Whether `address`, which `host` resolved to, may be dialled."""
        if "*" in self._names or _canonical(host) in self._names:
            return True
        parsed = ipaddress.ip_address(address)
        return is_public(parsed) or any(parsed in network for network in self._networks)


def _canonical(name: str) -> str:
    return name.lower().rstrip(".")
