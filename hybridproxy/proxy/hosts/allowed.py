"""The hosts from which an account may log in, as system.users lists them."""

from __future__ import annotations

import asyncio
import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_ANY = "::/0"
_IPV4_PATTERN = re.compile(r"\d+\.")
_IPV6_PATTERN = re.compile(r"[0-9A-Fa-f]{4}:|::")


def parse_address(text: str) -> Address:
    """Read an address. One of IPv4 stays so, also where a socket for IPv6 gave it."""
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


class AllowedHosts(NamedTuple):
    subnets: Sequence[str] = ()
    names: Sequence[str] = ()
    regexps: Sequence[str] = ()
    like_patterns: Sequence[str] = ()

    @property
    def is_any(self) -> bool:
        return _ANY in self.subnets

    async def admit(self, address: Address) -> bool:
        """Whether an address other than the proxy's own may log in. Unresolved names admit none."""
        subnets, names, regexps = list(self.subnets), list(self.names), list(self.regexps)
        for pattern in self.like_patterns:
            if _IPV4_PATTERN.match(pattern) or _IPV6_PATTERN.match(pattern):
                subnets.append(pattern)
            elif "%" in pattern or "_" in pattern:
                regexps.append(re.escape(pattern).replace("%", ".*").replace("_", "."))
            else:
                names.append(pattern)
        if self.is_any or any(_is_in(address, subnet) for subnet in subnets):
            return True
        for name in names:
            if name != "localhost" and address in await _addresses_of(name):
                return True
        if regexps and (name := await _name_of(address)):
            return any(_matches(regexp, name) for regexp in regexps)
        return False


def _is_in(address: Address, subnet: str) -> bool:
    """Whether the address lies in a subnet, given by a length, a mask or as in 10.1.%.%."""
    try:
        prefix, mask = _prefix_and_mask(subnet)
    except ValueError:
        return False
    return _bits(address) & mask == prefix & mask


def _prefix_and_mask(subnet: str) -> tuple[int, int]:
    """As 128 bits each."""
    everything = 2**128 - 1
    text, _, given = subnet.partition("/")
    if ":" in text:
        lowest = text.replace("%", "0000").replace("_", "0")
        highest = text.replace("%", "ffff").replace("_", "f")
    else:
        lowest, highest = text.replace("%", "0"), text.replace("%", "255")
    prefix = ipaddress.ip_address(lowest)
    if given.isdigit():
        free = 2 ** max(prefix.max_prefixlen - int(given), 0) - 1
    elif given:
        mask = ipaddress.ip_address(given)
        free = int(mask) ^ (2**mask.max_prefixlen - 1)
    else:
        free = int(prefix) ^ int(ipaddress.ip_address(highest))
    return _bits(prefix), everything ^ free


def _bits(address: Address) -> int:
    return int(address) if address.version == 6 else 0xFFFF << 32 | int(address)


def _matches(regexp: str, name: str) -> bool:
    try:
        return bool(re.fullmatch(regexp, name))
    except re.error:
        return False


async def _addresses_of(name: str) -> set[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    return {parse_address(str(each[4][0])) for each in found}


async def _name_of(address: Address) -> str:
    """The address's host name, if that leads back to it: whoever has an address can name it."""
    try:
        loop = asyncio.get_running_loop()
        name, _ = await loop.getnameinfo((str(address), 0), socket.NI_NAMEREQD)
    except OSError:
        return ""
    return name if address in await _addresses_of(name) else ""
