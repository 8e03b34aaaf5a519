"""What the system says of this host's network interfaces and routes. It sends no packet."""

import ctypes
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import (
    IPv4Interface,
    IPv4Network,
    IPv6Interface,
    IPv6Network,
    ip_address,
    ip_interface,
)
from pathlib import Path
from typing import NamedTuple

#: For each family: where the address starts in its `sockaddr`, and where it ends.
_SPANS: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 8), socket.AF_INET6: (8, 24)}
_UP = 1


class IpRoute(NamedTuple):
    network: IPv4Network | IPv6Network
    metric: int
    interface: str


class _Entry(ctypes.Structure):
    """The start of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("mask", ctypes.c_void_p),
    )


def addresses() -> dict[str, list[IPv4Interface | IPv6Interface]]:
    """The addresses of each interface that is up, in the system's order. Gloo takes the first."""
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "Cannot list the network interfaces")
    found: dict[str, list[IPv4Interface | IPv6Interface]] = {}
    at = first.value
    while at:
        entry = _Entry.from_address(at)
        if entry.address and entry.flags & _UP and (span := _SPANS.get(_family(entry.address))):
            start, stop = span
            address, mask = (ctypes.string_at(p, stop)[start:] for p in (entry.address, entry.mask))
            bits = int.from_bytes(mask).bit_count()
            found.setdefault(entry.name.decode(), []).append(ip_interface((address, bits)))
        at = entry.next
    libc.freeifaddrs(first)
    return found


def routes() -> list[IpRoute]:
    """Linux's routing tables. Other systems have none here."""
    tables = []
    for name in ("route", "ipv6_route"):
        with suppress(OSError):
            tables.append(Path("/proc/net", name).read_text())
    return parse_routes("".join(tables))


def parse_routes(table: str) -> list[IpRoute]:
    """The routes in the lines of /proc/net/route and /proc/net/ipv6_route."""
    found = []
    for row in map(str.split, table.splitlines()):
        match row:
            case [target, bits, _, _, _, metric, _, _, _, name]:
                six = IPv6Network((int(target, 16), int(bits, 16)))
                found.append(IpRoute(six, int(metric, 16), name))
            case [name, target, _, _, _, _, metric, mask, _, _, _] if metric.lstrip("-").isdigit():
                # These are printed as numbers in the machine's byte order.
                packed = int(target, 16).to_bytes(4, sys.byteorder)
                four = IPv4Network((packed, int(mask, 16).bit_count()))
                found.append(IpRoute(four, int(metric), name))
    return [route for route in found if route.interface not in ("lo", "*")]


def towards(address: str, routes: Iterable[IpRoute]) -> str | None:
    """The interface of the most specific route to `address`."""
    fitting = [route for route in routes if ip_address(address) in route.network]
    best = min(fitting, key=lambda route: (-route.network.prefixlen, route.metric), default=None)
    return best and best.interface


def _family(sockaddr: int) -> int:
    # BSD keeps a length in the first byte.
    if sys.platform == "linux":
        return ctypes.c_ushort.from_address(sockaddr).value
    return ctypes.c_ubyte.from_address(sockaddr + 1).value
