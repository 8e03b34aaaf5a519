"""Jobs of fresh processes, for tests in which a rank dies, stalls or exits."""

import contextlib
import os
import signal
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ranks import context


@dataclass
class Ending:
    """How a rank ended. `at` is when its function returned or raised, on the monotonic clock."""

    status: int | None
    at: float | None = None
    error: str = ""
    output: str = ""


def _main(function, rank, size, folder, args):
    with open(folder / f"output{rank}", "w") as output:
        os.dup2(output.fileno(), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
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


def run(function, size, folder, *args, awaited=None, seconds=40):
    """Calls `function(rank, folder, *args)` on each rank, until the `awaited` ones have exited."""
    processes = [
        context().Process(target=_main, args=(function, rank, size, folder, args))
        for rank in range(size)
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
