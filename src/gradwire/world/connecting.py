"""Chooses each host's interface, and proves that Gloo can connect all ranks through them.

Left to itself, a rank whose peer cannot reach it waits five times the process group's timeout,
which is hours, and holds Ctrl-C meanwhile. So a trial group is made on a thread first. If that
fails or stalls, each rank tries plain connections, which show the host that is at fault.
"""

import json
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.world import network
from gradwire.world.rendezvous import Meeting

#: Seconds until a trial counts as stalled, and that a plain connection may take.
_STALL_SECONDS, _PROBE_SECONDS = 3.0, 5.0
_MOST_NAMED = 3


class _Listener(NamedTuple):
    """A rank's plain socket, at the address where Gloo listens too."""

    rank: int
    host: str
    name: str
    interface: str
    address: str
    port: int

    def __str__(self) -> str:
        return f"host {self.name} (rank {self.rank}) at {self.address} on {self.interface}"


def cannot_connect(rank: int, cause: object) -> PeerError:
    return PeerError(
        f"Rank {rank} met the other ranks but cannot connect to them: {cause}\n"
        "Usual cause: a firewall, or the wrong network. Allow TCP between the hosts on all ports, "
        "or set GLOO_SOCKET_IFNAME on each host to the interface that reaches the others."
    )


def connect_hosts(meeting: Meeting, master: str | None, *, strict: bool) -> list[str]:
    """Raise on every rank unless Gloo can connect them all. Returns each rank's host.

    Gloo needs one direction of each pair, so a host on loopback can work by luck. `strict` refuses
    it, which would be wrong for a group that the script has made and that works.
    """
    network.check_chosen_interface()
    notes = meeting.share({"host": network.host_id(), "master": network.resolve(master)})
    hosts = [note["host"] for note in notes]
    if len(set(hosts)) == 1:
        return hosts
    network.use_route_to(address for note in notes for address in note["master"])
    interface, address = network.listening_place()
    reachable = network.is_reachable(address)
    with network.listen(address if reachable else "127.0.0.1") as server:
        where = [socket.gethostname(), interface, address, server.getsockname()[1]]
        places = enumerate(meeting.share(where))
        listeners = [_Listener(rank, hosts[rank], *place) for rank, place in places]
        try:
            if strict and (error := _without_address(listeners)):
                raise error
            _try_gloo(meeting, listeners)
        except GradwireError:
            meeting.linger()
            raise
    return hosts


def _try_gloo(meeting: Meeting, listeners: Sequence[_Listener]) -> None:
    rank, size, store = meeting.rank, meeting.size, meeting.store
    connected = [f"connected/{each}" for each in range(size)]
    probed = [f"probed/{each}" for each in range(size)]
    made: list[Any] = []
    news: dict[str, str] = {}
    trial_store = dist.PrefixStore("trial", store)

    def connect() -> None:
        try:
            limit = timedelta(seconds=meeting.timeout)
            made.append(dist.ProcessGroupGloo(trial_store, rank, size, limit))
            news[connected[rank]] = ""
        except RuntimeError as error:
            news["failure"] = str(error).splitlines()[0]

    def probe() -> None:
        seconds = min(_PROBE_SECONDS, meeting.timeout / 4)
        news[probed[rank]] = json.dumps(_unreached(listeners, rank, seconds))

    threading.Thread(target=connect, name="gradwire-trial", daemon=True).start()
    prober: threading.Thread | None = None
    meeting.restart_clock()
    doubt_at = time.monotonic() + min(_STALL_SECONDS, meeting.timeout / 4)
    # A rank that closed its connections early would break those that are still being made.
    while not store.check(connected):
        while news:
            store.set(*news.popitem())
        failed = store.check(["failure"])
        if prober is None and (failed or time.monotonic() > doubt_at):
            prober = threading.Thread(target=probe, name="gradwire-probe", daemon=True)
            prober.start()
        if store.check(probed):
            cause = _blame(listeners, [json.loads(each) for each in store.multi_get(probed)])
            if cause or failed:
                cause = cause or store.get("failure").decode()
                raise _without_address(listeners) or cannot_connect(rank, cause)
        if not meeting.pause():
            raise cannot_connect(rank, f"no answer in {meeting.timeout:g} s")


def _without_address(listeners: Sequence[_Listener]) -> UsageError | None:
    lost = next((each for each in listeners if not network.is_reachable(each.address)), None)
    if lost is None:
        return None
    return UsageError(
        f"The host of rank {lost.rank} has no address to give the other hosts: {lost.name} would "
        f"listen at {lost.address} on {lost.interface}.\nSet GLOO_SOCKET_IFNAME there to the "
        "interface that reaches them (`ip address` lists them)."
    )


def _unreached(listeners: Sequence[_Listener], rank: int, seconds: float) -> list[tuple[int, str]]:
    """The first rank of each other host that this rank cannot connect to, with the reason."""
    firsts = {each.host: each for each in reversed(listeners)}
    del firsts[listeners[rank].host]

    def reason(peer: _Listener) -> str | None:
        try:
            socket.create_connection((peer.address, peer.port), seconds).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    with ThreadPoolExecutor(len(firsts)) as pool:
        reasons = list(pool.map(reason, firsts.values()))
    return [(peer.rank, why) for peer, why in zip(firsts.values(), reasons, strict=True) if why]


def _blame(listeners: Sequence[_Listener], unreached: Sequence[Sequence[tuple[int, str]]]) -> str:
    """Names the hosts that the most others cannot reach, or is empty if all can."""
    broken = {
        (listeners[source].host, target): reason
        for source, targets in enumerate(unreached)
        for target, reason in targets
    }
    counts = Counter(target for _, target in broken)
    reasons = {target: reason for (_, target), reason in broken.items()}
    worst = sorted(target for target, count in counts.items() if count == max(counts.values()))
    named = [f"{listeners[each]} does not answer ({reasons[each]})" for each in worst]
    return ", and ".join(named[:_MOST_NAMED]) + "." if named else ""
