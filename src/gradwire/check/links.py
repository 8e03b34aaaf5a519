"""Latency and bandwidth between hosts, over plain TCP.

The first rank of each host serves a stream of zeros, and the receiver times it. In each round a
host takes part in one transfer at most, so that a slow host slows only its own links. The hosts'
other common subnets are measured too, in case Gloo is on the wrong one.
"""

import secrets
import socket
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from ipaddress import ip_interface
from itertools import islice

from gradwire.check.results import LinkSpeed, Rank
from gradwire.check.verdict import slow_links
from gradwire.comm import team
from gradwire.world import network

#: By rank: an interface, and an address on it.
Subnet = dict[int, tuple[str, str]]
Pair = tuple[int, int]

_MOST_ROUNDS, _MOST_OTHER_SUBNETS, _MOST_REPEATS = 14, 3, 6
_CONNECT_SECONDS = 2.0
_PINGS, _PING_SECONDS = 50, 0.2
# TCP starts slowly, and a shaper lets a burst through.
_WARM_UP_SECONDS, _STREAM_SECONDS = 0.2, 0.5
_CHUNK = 1 << 20
_PING, _STREAM = b"p", b"s"


def measure(ranks: Sequence[Rank], me: int) -> list[LinkSpeed]:
    """Collective. With one host, it measures loopback between the first two ranks."""
    ends = [each for each in ranks if each.rank == each.host]
    others = other_subnets(ends)[:_MOST_OTHER_SUBNETS] if len(ends) > 1 else []
    ends = ends if len(ends) > 1 else list(ranks[:2])
    schedule = list(islice(rounds([each.rank for each in ends]), _MOST_ROUNDS))
    in_use = {each.rank: (each.interface, each.address) for each in ends}
    with _Streams(in_use, me, in_use=True) as streams:
        links = [link for pairs in schedule for link in streams.time(pairs)]
        # Other work on a host can slow one transfer.
        for link in slow_links(links)[:_MOST_REPEATS]:
            (again,) = streams.time([(link.source, link.target)])
            links[links.index(link)] = max(link, again, key=lambda each: each.rate or 0)
    for subnet in others:
        with _Streams(subnet, me, in_use=False) as streams:
            links += [link for pairs in schedule[:2] for link in streams.time(pairs)]
    return links


def rounds(ends: Sequence[int]) -> Iterator[list[Pair]]:
    """Every ordered pair once, with each end in one pair a round at most: a round robin."""
    seats: list[int | None] = [*ends, *[None] * (len(ends) % 2)]
    for _ in seats[1:]:
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        pairs = [(one, other) for one, other in facing if one is not None and other is not None]
        yield pairs
        yield [(other, one) for one, other in pairs]
        seats.insert(1, seats.pop())


def other_subnets(hosts: Sequence[Rank]) -> list[Subnet]:
    """Those where every host has an address of its own, on interfaces that Gloo does not use."""
    found: dict[object, Subnet] = {}
    for host in hosts:
        for each in host.interfaces:
            # Gloo takes an interface's first address.
            first = ip_interface(each.addresses[0])
            if network.is_reachable(str(first.ip)):
                found.setdefault(first.network, {})[host.rank] = each.name, str(first.ip)
    return [
        subnet
        for subnet in found.values()
        # Each host's docker0 has the same address, and leads to no other host.
        if len({address for _, address in subnet.values()}) == len(hosts)
        and any(subnet[host.rank][0] != host.interface for host in hosts)
    ]


class _Streams(ExitStack):
    """A server on each end of a subnet, for the length of a `with` block. It is collective."""

    def __init__(self, subnet: Subnet, me: int, *, in_use: bool) -> None:
        super().__init__()
        self._subnet, self._me, self._in_use = subnet, me, in_use
        port, token = None, secrets.token_hex(16)
        if me in subnet:
            with suppress(OSError):
                port = self.enter_context(_serving(subnet[me][1], token.encode()))
        self._servers = team.gather([port, token])

    def time(self, pairs: Sequence[Pair]) -> list[LinkSpeed]:
        mine = [asdict(self._receive(source)) for source, target in pairs if target == self._me]
        return [LinkSpeed(**link) for links in team.gather(mine) for link in links]

    def _receive(self, source: int) -> LinkSpeed:
        (interface, address), (port, token) = self._subnet[source], self._servers[source]
        link = LinkSpeed(source=source, target=self._me, interface=interface, in_use=self._in_use)
        if port is None:
            return replace(link, error=f"it cannot listen at {address}")
        try:
            with socket.create_connection((address, port), _CONNECT_SECONDS) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(token.encode())
                link = replace(link, round_trip_seconds=_round_trip(connection))
                return replace(link, rate=_rate(connection))
        except OSError as error:
            return replace(link, error=error.strerror or str(error))


def _round_trip(connection: socket.socket) -> float:
    times: list[float] = []
    while len(times) < _PINGS and sum(times) < _PING_SECONDS:
        started = time.perf_counter()
        connection.sendall(_PING)
        if connection.recv(1) != _PING:
            raise ConnectionError("something else answered")
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _rate(connection: socket.socket) -> float:
    """Closing the connection afterwards, with bytes unread, is what stops the sender."""
    connection.sendall(_STREAM)
    buffer, rate = bytearray(_CHUNK), 0.0
    for seconds in (_WARM_UP_SECONDS, _STREAM_SECONDS):
        started, received = time.perf_counter(), 0
        while (passed := time.perf_counter() - started) < seconds:
            if not (count := connection.recv_into(buffer)):
                raise ConnectionError("the sender hung up")
            received += count
        rate = 8 * received / passed
    return rate


@contextmanager
def _serving(address: str, token: bytes) -> Iterator[int]:
    """Yields the port. Only those who know `token` are served."""
    closed = threading.Event()

    def serve(server: socket.socket) -> None:
        zeros = bytes(_CHUNK)
        while not closed.is_set():
            with suppress(OSError), server.accept()[0] as connection:
                connection.settimeout(_CONNECT_SECONDS)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with connection.makefile("rb") as requests:
                    if requests.read(len(token)) != token:
                        continue
                    while (request := requests.read(1)) == _PING:
                        connection.sendall(_PING)
                while request == _STREAM and not closed.is_set():
                    connection.send(zeros)

    with network.listen(address) as server:
        server.settimeout(0.1)
        thread = threading.Thread(target=serve, args=(server,), name="gradwire-check", daemon=True)
        thread.start()
        try:
            yield server.getsockname()[1]
        finally:
            closed.set()
            thread.join()
