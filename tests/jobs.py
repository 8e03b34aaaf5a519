"""Jobs of fresh processes, for tests in which a rank dies, stalls or exits."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import gradwire
from gradwire.bench import network
from gradwire.errors import UsageError
from ranks import context


@dataclass
class Ending:
    """How a rank ended. `at` is when its function returned or raised, on the monotonic clock."""

    status: int | None
    at: float | None = None
    error: str = ""
    output: str = ""


def enter(holder):
    """Move this process into the namespaces of another."""
    for kind in ("user", "net"):
        if os.readlink(path := f"/proc/{holder}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(path) as space:
                assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0


def _main(function, rank, size, folder, args, holder):
    with open(folder / f"output{rank}", "w") as output:
        os.dup2(output.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if holder is None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        enter(holder)
        # Forks would all draw the same numbers.
        torch.manual_seed(rank)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
        os.environ.update(GRADWIRE_STORE=f"{folder}/store", GLOO_SOCKET_IFNAME=network.INTERFACE)
    torch.set_num_threads(1)
    error = ""
    try:
        function(rank, folder, *args)
    except BaseException as raised:
        error = f"{type(raised).__name__}: {raised}"
        # The interpreter sets this for a script that ends in an exception.
        sys.last_value = raised
        raise
    finally:
        (folder / f"ending{rank}").write_text(f"{time.monotonic()} {error}")


def run(function, size, folder, *args, awaited=None, seconds=40, net=None):
    """Calls `function(rank, folder, *args)` on each rank, until the `awaited` ones have exited.

    On a `net`, each rank has a host of its own, and the function must call `gradwire.init()`.
    """
    holders = net.hosts if net else [None] * size
    processes = [
        context().Process(target=_main, args=(function, rank, size, folder, args, holder))
        for rank, holder in enumerate(holders)
    ]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        for rank in range(size) if awaited is None else awaited:
            processes[rank].join(max(0, deadline - time.monotonic()))
            assert processes[rank].exitcode is not None, f"rank {rank} hangs"
        endings = [Ending(process.exitcode) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    for rank, ending in enumerate(endings):
        ending.output = (folder / f"output{rank}").read_text()
        with contextlib.suppress(FileNotFoundError):
            at, _, ending.error = (folder / f"ending{rank}").read_text().partition(" ")
            ending.at = float(at)
    return endings


def mark(folder):
    """Note the time of a fault, for `since_mark`."""
    (folder / "mark").write_text(str(time.monotonic()))


def since_mark(folder, ending):
    return ending.at - float((folder / "mark").read_text())


@contextlib.contextmanager
def hosts(count, **options):
    """A network for `run`, or a skipped test."""
    try:
        net = network.VirtualNetwork(count, **options)
    except UsageError as error:
        pytest.skip(str(error))
    with net:
        yield net


def shaped(function, count, rate, folder):
    """What `function(rank)` returns on each host, whose link carries `rate` bits a second."""
    with hosts(count) as net:
        endings = run(_shaped, count, folder, function, net.switch, rate, net=net, seconds=100)
    assert not any(ending.status for ending in endings), endings
    return [json.loads((folder / f"result{rank}").read_text()) for rank in range(count)]


def _shaped(rank, folder, function, switch, rate):
    gradwire.init()
    network.shape(rank, switch, rate)
    dist.barrier()
    (folder / f"result{rank}").write_text(json.dumps(function(rank)))
