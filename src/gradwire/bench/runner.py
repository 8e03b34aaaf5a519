"""Runs one case: in new workers on this machine, or in the ranks that a launcher started."""

import json
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from gradwire.bench import results
from gradwire.bench.case import ROW_LIMIT_SECONDS, Case
from gradwire.bench.job import JOB_VARIABLE, Job, Task
from gradwire.bench.network import INTERFACE, Network
from gradwire.bench.results import Link, Result
from gradwire.errors import GradwireError, UsageError
from gradwire.launch import Command, supervise, threads_each

# With it, glibc hands each freed tensor back at once.
_NO_SLACK = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_TOO_LONG = (
    "The row was stopped at its limit of 10 minutes. Unless a rank hung, its steps are too slow "
    "to fit: use a faster link, a smaller --batch, fewer --buckets or --no-baseline."
)


def run_local(case: Case) -> Result:
    """Runs a case on hosts that are network namespaces, or on loopback."""
    if case.memory and sys.platform != "linux":
        raise UsageError("Peak memory is read from /proc. Run this row on Linux.")
    deadline = time.monotonic() + ROW_LIMIT_SECONDS
    with Network(len(case.hosts), case.delay) if case.shaped else nullcontext() as network:
        if not case.memory:
            return _run_task(case, Task.SPEED, network, deadline)
        result = _run_task(case, Task.LINK, network, deadline)
        peaks: dict[str, list[float]] = {}
        tasks = [(Task.DDP_MEMORY, 0), (Task.GRADWIRE_MEMORY, 0)]
        if case.shard:
            from gradwire.bench import footprint

            tasks = [(Task.FOOTPRINT, way) for way in range(len(footprint.ways(case)))]
        for task, way in tasks:
            peaks |= _run_task(case, task, network, deadline, result.link, way).peak_bytes
        return replace(result, peak_bytes=peaks)


def run_launched(case: Case) -> Result:
    """Runs a case as one rank of a launcher's job, whose hosts and link replace the case's."""
    # The parent of local workers has no use for the models, so they load only here.
    from gradwire.bench import worker

    crew = worker.join()
    if crew.size < 2:
        raise UsageError("This job has one rank, so nothing travels. Start two or more.")
    # A Gloo wait cannot be interrupted. The launcher ends the other ranks when one exits.
    watchdog = threading.Timer(ROW_LIMIT_SECONDS, _give_up)
    watchdog.daemon = True
    watchdog.start()
    try:
        case = replace(case, hosts=crew.hosts, rate=None, wire_ratio=None, delay=0.0)
        return worker.measure_speed(case, crew)
    finally:
        watchdog.cancel()


def _give_up() -> None:
    print(f"gradwire: error: {_TOO_LONG}", file=sys.stderr, flush=True)
    os._exit(1)


def _run_task(
    case: Case,
    task: Task,
    network: Network | None,
    deadline: float,
    link: Link | None = None,
    way: int = 0,
) -> Result:
    # The file exists only for a moment at the end, so a killed run leaves nothing.
    output = Path(tempfile.gettempdir()) / f"gradwire-bench-{secrets.token_hex(16)}.json"
    switch = network.switch if network else None
    job = Job(case=case, task=task, output=str(output), switch=switch, link=link, way=way)
    env = _NO_SLACK if task is Task.FOOTPRINT else {}
    try:
        supervise(
            commands("gradwire.bench.worker", asdict(job), case.hosts, network, env),
            timeout=deadline - time.monotonic(),
        )
        return results.load(output)[0]
    except GradwireError:
        if time.monotonic() >= deadline:
            raise GradwireError(_TOO_LONG) from None
        raise
    finally:
        output.unlink(missing_ok=True)


def commands(
    module: str,
    job: object,
    hosts: Sequence[int],
    network: Network | None,
    env: Mapping[str, str] = {},
) -> list[Command]:
    """The workers that run `module`, so many on each host. Each finds `job` in its environment."""
    shared = {
        JOB_VARIABLE: json.dumps(job),
        "WORLD_SIZE": str(sum(hosts)),
        "OMP_NUM_THREADS": str(threads_each(sum(hosts))),
        "GLOO_SOCKET_IFNAME": INTERFACE if network else "",
        # Ranks meet in a file, and a host in a namespace has no name server to ask about this.
        "MASTER_ADDR": "",
        **env,
    }
    workers: list[Command] = []
    for host, size in enumerate(hosts):
        prefix = network.prefix(host) if network else []
        for local_rank in range(size):
            place = {"RANK": len(workers), "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": size}
            own = shared | {name: str(number) for name, number in place.items()}
            workers.append(Command([*prefix, sys.executable, "-m", module], own))
    return workers
