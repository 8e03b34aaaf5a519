"""Opens a link among the ranks of a process group, and closes it before the process ends."""

import atexit
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import count

import torch
import torch.distributed as dist

from gradwire import world
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.link import Link, aside
from gradwire.errors import PeerError
from gradwire.world import connecting, host_id, stores
from gradwire.world.generation import Generation, elastic
from gradwire.world.rendezvous import Meeting

# Each open link, with the thread that closes it once its owner is gone.
_open: dict[Link, tuple[threading.Thread, threading.Event]] = {}
_job_links = weakref.WeakKeyDictionary[dist.ProcessGroup, Link]()
_siblings = weakref.WeakKeyDictionary[dist.ProcessGroup, weakref.WeakSet[Link]]()
_counts = weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]()
#: For a group: its parts. For a part: that group, and names for the links among its ranks.
_parts = weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]]()
_wholes = weakref.WeakKeyDictionary[
    dist.ProcessGroup, tuple[Callable[[], dist.ProcessGroup | None], Iterator[str]]
]()
_exit_hooked_in: int | None = None
# A rank that takes longer than this to come may be gone.
_PROMPT_SECONDS = 0.5
#: Seconds in which the ranks of a generation must connect, beyond its limit of silence.
_CONNECT_SECONDS = 20.0
_SAME_ORDER = "Create it on all ranks, in the same order."


@dataclass(frozen=True)
class Topology:
    """Where this rank is, and which ranks share each host."""

    rank: int
    hosts: tuple[tuple[int, ...], ...]

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @cached_property
    def host(self) -> tuple[int, ...]:
        """The ranks on this rank's host."""
        return next(host for host in self.hosts if self.rank in host)

    @cached_property
    def two_levels(self) -> bool:
        """Whether ranks on one host sum among themselves before anything crosses the network."""
        return 1 < len(self.hosts) < self.size

    @cached_property
    def parties(self) -> int:
        """How many ranks exchange each slice across the network."""
        return len(self.hosts) if self.two_levels else self.size


def open_link(group: dist.ProcessGroup, timeout: float, owner: object) -> Link:
    """Connect to the other ranks of `group`, for as long as `owner` lives. All must call it."""
    reference, names = _wholes.get(group, (lambda: group, None))
    whole = reference() or group
    if elastic.is_open:
        generation = elastic.present()
        name = generation.name_link() if names is None else next(names)
        link = _connect_generation(generation, group, name, timeout)
    elif names is not None:
        link = _make_link(next(names), whole.get_group_store(), group, timeout)
    else:
        link = _connect(group, timeout)
    # Garbage collection can run on any thread and under any lock, so it only signals a closer.
    unused = threading.Event()
    closer = threading.Thread(
        target=_close, args=(link, unused), name="gradwire-close", daemon=True
    )
    link.siblings = _siblings.setdefault(whole, weakref.WeakSet())
    link.siblings.add(link)
    _hook_exit()
    _open[link] = closer, unused
    closer.start()
    weakref.finalize(owner, unused.set).atexit = False
    return link


def part_of(group: dist.ProcessGroup, link: Link, ranks: Sequence[int]) -> dist.ProcessGroup:
    """A group of some `ranks`, on which links can be opened without the others.

    `link` is among all ranks of `group`. The same ranks always give the same group.
    """
    parts = _parts.setdefault(group, {})
    if (key := tuple(ranks)) not in parts:
        parts[key] = dist.ProcessGroup(dist.HashStore(), ranks.index(link.rank), len(ranks))
        _wholes[parts[key]] = (
            weakref.ref(group),
            map(f"{link.name}-{ranks[0]}-{{}}".format, count()),
        )
    return parts[key]


def job_link(timeout: float) -> Link | None:
    """The link among all ranks, or None for a rank that is alone. The first call opens it."""
    group = world.all_ranks()
    if group is None or group.size() == 1:
        return None
    if group not in _job_links:
        _job_links[group] = open_link(group, timeout, owner=group)
    _job_links[group].timeout = timeout
    return _job_links[group]


def release(link: Link, *, wait: bool = False) -> None:
    """Close `link` before its owner is collected: in the background, unless told to `wait`."""
    if (entry := _open.get(link)) is not None:
        entry[1].set()
        if wait:
            entry[0].join()


def release_all(group: dist.ProcessGroup, *, wait: bool = False) -> None:
    """The same for all links among the ranks of `group`."""
    _job_links.pop(group, None)
    links = list(_siblings.get(group, ()))
    for link in links:
        release(link)
    for link in links if wait else ():
        release(link, wait=True)


def seconds_waited() -> float:
    """For how long the training thread has waited on the links among all ranks."""
    group = world.all_ranks()
    return sum(link.waited for link in list(_siblings.get(group, ()))) if group else 0.0


def find_topology(link: Link) -> Topology:
    """Group the ranks by host. All must call it."""
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(collectives.all_gather_json(link, host_id(), "named its host")):
        hosts.setdefault(host, []).append(rank)
    return Topology(link.rank, tuple(map(tuple, hosts.values())))


def measure_latency(link: Link) -> float:
    """Seconds for a tiny exchange among all ranks. All must call it."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        collectives.all_gather(link, Tag.SETUP, torch.zeros(1, device="cpu"), "answered a ping")
        times.append(time.perf_counter() - started)
    return min(times)


def _connect(group: dist.ProcessGroup, timeout: float) -> Link:
    name = _agree_on_name(group, timeout)
    store = group.get_group_store()
    if group not in _siblings:
        # A job that uses NCCL has had no reason to tell Gloo which network reaches its hosts.
        with _meeting(group, f"{name}/hosts", timeout) as meeting:
            master = os.getenv("MASTER_ADDR") or stores.server_of(store)
            connecting.connect_hosts(meeting, master, strict=False)
    return _make_link(name, store, group, timeout)


def _make_link(name: str, store: dist.Store, group: dist.ProcessGroup, timeout: float) -> Link:
    try:
        own = dist.PrefixStore(f"gradwire/{name}", store)
        return Link(name, own, group.rank(), group.size(), timeout)
    except RuntimeError as error:
        raise connecting.cannot_connect(group.rank(), error) from error


def _connect_generation(
    generation: Generation, group: dist.ProcessGroup, name: str, timeout: float
) -> Link:
    """A link that fails when the generation ends, which may happen while it connects."""
    rank = group.rank()

    def connect() -> Link:
        store = dist.PrefixStore(name, generation.connect())
        return Link(name, store, rank, group.size(), generation.silence + _CONNECT_SECONDS)

    def discard(made: futures.Future[Link]) -> None:
        if made.exception() is None:
            generation.on_end(made.result().fail)
            made.result().close()

    made = aside(connect)
    try:
        while futures.wait([made], timeout=0.01).not_done:
            generation.check()
    except BaseException:
        made.add_done_callback(discard)
        raise
    if (error := made.exception()) is not None:
        raise connecting.cannot_connect(rank, error) from error
    link = made.result()
    link.timeout, link.recoverable = timeout, True
    generation.on_end(link.fail)
    return link


def _meeting(group: dist.ProcessGroup, prefix: str, timeout: float) -> Meeting:
    store = dist.PrefixStore(f"gradwire/{prefix}", group.get_group_store())
    what = "created its DistributedOptimizer or store"
    return Meeting(store, group.rank(), group.size(), timeout, what=what, advice=_SAME_ORDER)


def _agree_on_name(group: dist.ProcessGroup, timeout: float) -> str:
    """A fresh name that all ranks share: the store may hold keys from before a restart."""
    if "cpu:" not in dist.get_backend_config(group):
        # NCCL would need a device, and a script need not have made its own the current one.
        with _meeting(group, f"link{next(_counts.setdefault(group, count()))}", timeout) as meeting:
            return meeting.name
    # Unlike the store, the group's own connections show at once when a rank has died.
    name = torch.tensor([secrets.randbits(48)], device="cpu")
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=timeout)
    try:
        work, started = group.allreduce([name], options), time.monotonic()
        while not work.is_completed():
            time.sleep(0.002)  # wait() would hold Ctrl-C
            if group in _job_links and time.monotonic() - started > _PROMPT_SECONDS:
                _job_links[group].wait(work.is_completed)
        work.wait()
    except PeerError:
        raise
    except RuntimeError as error:
        raise PeerError(
            f"Not every rank created its DistributedOptimizer or store: one died, or took "
            f"more than {timeout:g} s. {_SAME_ORDER}\n{error}"
        ) from error
    return f"{int(name):x}"


def _close(link: Link, unused: threading.Event) -> None:
    unused.wait()
    link.close()
    del _open[link]


def _hook_exit() -> None:
    global _exit_hooked_in
    if _exit_hooked_in != os.getpid():
        _exit_hooked_in = os.getpid()
        atexit.register(_close_all)
        # Workers that multiprocessing forks skip atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    if _exit_hooked_in != os.getpid():
        return
    crash = getattr(sys, "last_value", None)
    for link, (_, unused) in list(_open.items()):
        if crash is not None and not hasattr(sys, "ps1"):
            link.abandon(f"Rank {link.rank} stopped with {type(crash).__name__}: {crash}")
        unused.set()
    for link, (closer, _) in list(_open.items()):
        try:
            closer.join()
        except KeyboardInterrupt:
            link.abandon(f"Rank {link.rank} was interrupted.")
            closer.join()
