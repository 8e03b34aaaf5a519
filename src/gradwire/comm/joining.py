"""Opens a link among the ranks of a process group, and closes it before the process ends."""

import atexit
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from gradwire.comm import messages
from gradwire.comm.channel import Tag
from gradwire.comm.link import Link, Topology
from gradwire.errors import PeerError
from gradwire.world import host_id

# Each open link, with the thread that closes it once its owner is gone.
_open: dict[Link, tuple[threading.Thread, threading.Event]] = {}
_exit_hooked_in: int | None = None


def open_link(group: dist.ProcessGroup, timeout: float, owner: object) -> Link:
    """Connect to the other ranks of `group`, for as long as `owner` lives. All must call it."""
    store = dist.PrefixStore(f"gradwire/{_agree_on_name(group, timeout)}", group.get_group_store())
    try:
        link = Link(store, group.rank(), group.size(), timeout)
    except RuntimeError as error:
        raise PeerError(
            f"Rank {group.rank()} could not connect to the other ranks: {error}\n"
            "Set GLOO_SOCKET_IFNAME on each host to the interface that reaches the others."
        ) from error
    # Garbage collection can run on any thread and under any lock, so it only signals a closer.
    unused = threading.Event()
    closer = threading.Thread(
        target=_close, args=(link, unused), name="gradwire-close", daemon=True
    )
    _hook_exit()
    _open[link] = closer, unused
    closer.start()
    weakref.finalize(owner, unused.set).atexit = False
    return link


def release(link: Link, *, wait: bool = False) -> None:
    """Close `link` before its owner is collected: in the background, unless told to `wait`."""
    if (entry := _open.get(link)) is not None:
        entry[1].set()
        if wait:
            entry[0].join()


def find_topology(link: Link) -> Topology:
    """Group the ranks by host. All must call it."""
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(messages.gather_json(link, host_id(), "named its host")):
        hosts.setdefault(host, []).append(rank)
    return Topology(link.rank, tuple(map(tuple, hosts.values())))


def measure_latency(link: Link) -> float:
    """Seconds for a tiny exchange among all ranks. All must call it."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        messages.gather(link, Tag.SETUP, torch.zeros(1, device="cpu"), "answered a ping")
        times.append(time.perf_counter() - started)
    return min(times)


def _agree_on_name(group: dist.ProcessGroup, timeout: float) -> int:
    """A fresh number that all ranks share: the store may hold keys from before a restart."""
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
    name = torch.tensor([secrets.randbits(48)], device=device)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=timeout)
    try:
        work = group.allreduce([name], options)
        while device == "cpu" and not work.is_completed():
            time.sleep(0.002)  # wait() would hold Ctrl-C
        work.wait()
    except RuntimeError as error:
        raise PeerError(
            f"Not every rank created its DistributedOptimizer or store: one died, or took "
            f"more than {timeout:g} s. Create it on all ranks, in the same order.\n{error}"
        ) from error
    return int(name)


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
