"""This host's identity, and the network interface that Gloo should use on it.

Gloo listens at the address that the host's name resolves to. On one machine that exposes the job
to the network for nothing. Across hosts it is often 127.0.1.1, which no other host can reach.
The choice goes into the environment, because every later Gloo group reads it from there.
"""

import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path

from gradwire.errors import UsageError

_INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def host_id() -> str:
    """A string that two processes share exactly when they share a loopback interface.

    Host names will not do: containers repeat them, and network namespaces share one.
    """
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        # Without a network card, getnode() is a random number with the multicast bit set.
        card = uuid.getnode()
        machine = f"{socket.gethostname()}-{0 if card >> 40 & 1 else card:x}"
    try:
        return f"{machine}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return machine


def resolve(name: str | None) -> str | None:
    """The IPv4 address of `name`, if it has one."""
    try:
        return socket.gethostbyname(name) if name else None
    except (OSError, UnicodeError):
        return None


def check_chosen_interface() -> None:
    """Refuse a GLOO_SOCKET_IFNAME that names no interface here."""
    if not (chosen := os.environ.get(_INTERFACE)):
        return
    present = [name for _, name in socket.if_nameindex()]
    # An alias such as eth0:1 has no index of its own.
    if any(name.split(":")[0] not in present for name in chosen.split(",")):
        raise UsageError(
            f"{_INTERFACE}={chosen} names an interface that this host lacks. "
            f"Unset it, or choose from: {', '.join(present)}."
        )


def use_loopback() -> None:
    """Keep Gloo and NCCL's bootstrap on loopback, unless the user has chosen an interface."""
    if not os.environ.get(_INTERFACE):
        os.environ[_INTERFACE] = _LOOPBACK
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def use_route_to(addresses: Iterable[str | None]) -> bool:
    """See that Gloo listens where other hosts reach it, or return False if that is unclear.

    `addresses` holds the master's address as each rank resolves it. The master's own answer is
    often loopback, so it borrows another rank's.
    """
    if chosen := os.environ.get(_INTERFACE):
        return _LOOPBACK not in chosen.split(",")
    if _name_is_reachable():
        return True
    try:
        table = Path("/proc/net/route").read_text()
    except OSError:
        return False
    master = next((a for a in addresses if a and not ipaddress.ip_address(a).is_loopback), None)
    if interface := interface_towards(master, table):
        os.environ[_INTERFACE] = interface
    return interface is not None


def interface_towards(address: str | None, table: str) -> str | None:
    """The interface that the kernel's routing `table` gives for `address`, or its only one."""
    rows = [row for row in map(str.split, table.splitlines()[1:]) if row and row[0] != "lo"]
    if address is not None:
        # The table prints addresses as numbers in the machine's byte order.
        target = int.from_bytes(socket.inet_aton(address), sys.byteorder)
        routes = [
            (-int(mask, 16).bit_count(), int(metric), name)
            for name, destination, _, _, _, _, metric, mask, *_ in rows
            if target & int(mask, 16) == int(destination, 16)
        ]
        if routes:
            return min(routes)[2]
    names = {row[0] for row in rows}
    return names.pop() if len(names) == 1 else None


def _name_is_reachable() -> bool:
    """Whether Gloo's own choice, the first of the host name's addresses that binds, will do."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    for family, kind, _, _, address in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
        except OSError:
            continue
        return not ipaddress.ip_address(address[0]).is_loopback
    return False
