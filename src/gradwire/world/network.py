"""This host's identity, its network interfaces, and the one that Gloo should use.

Gloo listens at the address that the host's name resolves to. On one machine that exposes the job
to the network for nothing. Across hosts it is often 127.0.1.1, which no other host can reach.
The choice goes into the environment, because every later Gloo group reads it from there.
"""

import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.world import interfaces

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


def resolve(name: str | None) -> list[str]:
    """The addresses of `name`, in the order in which a connection would try them."""
    try:
        found = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM) if name else []
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in found]


def check_chosen_interface() -> None:
    """Refuse a GLOO_SOCKET_IFNAME that names no interface here."""
    if not (chosen := os.environ.get(_INTERFACE)):
        return
    present = interfaces.addresses()
    if not present.keys() >= set(chosen.split(",")):
        raise UsageError(
            f"{_INTERFACE}={chosen} names an interface that this host lacks, or that has no "
            f"address. Unset it, or choose from: {', '.join(present)}."
        )


def use_loopback() -> None:
    """Keep Gloo and NCCL's bootstrap on loopback, unless the user has chosen an interface."""
    if not os.environ.get(_INTERFACE):
        os.environ[_INTERFACE] = _LOOPBACK
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def use_route_to(addresses: Iterable[str]) -> None:
    """Have Gloo listen where other hosts reach it, unless the user has chosen or it is unclear.

    `addresses` holds the master's addresses as each rank resolves them. The master's own answer is
    often loopback, so it borrows another rank's.
    """
    if os.environ.get(_INTERFACE):
        return
    present = interfaces.addresses()
    usable = [name for name, found in present.items() if is_reachable(str(found[0].ip))]
    hinted = named_for_nccl(usable, os.environ.get("NCCL_SOCKET_IFNAME", ""))
    if not hinted and is_reachable(_address_of_name()):
        return
    routes = interfaces.routes()
    ways = (interfaces.towards(each, routes) for each in addresses if is_reachable(each))
    choices = hinted or usable
    chosen = next((name for name in ways if name in choices), None)
    if chosen is None and (hinted or len(choices) == 1):
        chosen = choices[0]
    if chosen is not None:
        os.environ[_INTERFACE] = chosen


def named_for_nccl(names: Collection[str], setting: str) -> list[str]:
    """Those that a NCCL_SOCKET_IFNAME allows: it lists prefixes, `=` whole names, `^` excludes."""
    excluding, setting = setting.startswith("^"), setting.removeprefix("^")
    whole, words = setting.startswith("="), tuple(setting.removeprefix("=").split(","))
    if not (words := tuple(filter(None, words))):
        return []
    return [n for n in names if (n in words if whole else n.startswith(words)) != excluding]


def listening_place() -> tuple[str, str]:
    """The interface and the address at which a new Gloo group would listen."""
    present = interfaces.addresses()
    if (name := os.environ.get(_INTERFACE, "").split(",")[0]) in present:
        return name, str(present[name][0].ip)
    address = _address_of_name()
    owners = (name for name, found in present.items() if address in [str(a.ip) for a in found])
    return next(owners, _LOOPBACK), address


def is_reachable(address: str) -> bool:
    """Whether another host could use this address."""
    parsed = ipaddress.ip_address(address)
    # Every interface that is up has a link-local IPv6 address, whether or not it is in use.
    return not parsed.is_loopback and not (parsed.version == 6 and parsed.is_link_local)


def listen(address: str) -> socket.socket:
    """A listening socket on a free port."""
    family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)


def _address_of_name() -> str:
    """Gloo's own choice: the first of the host name's addresses that binds, or else loopback."""
    for address in resolve(socket.gethostname()):
        try:
            listen(address).close()
        except OSError:
            continue
        return address
    return "127.0.0.1"
