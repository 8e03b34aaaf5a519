"""Runs a row: in new workers on this machine, or in the ranks that a launcher started."""

import json
import secrets
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gradwire.bench import results
from gradwire.bench.case import ROW_LIMIT_SECONDS, Case
from gradwire.bench.network import INTERFACE, VirtualNetwork
from gradwire.bench.results import Result
from gradwire.errors import GradwireError, UsageError
from gradwire.launch import Command, supervise, threads_each, watchdog

#: Holds a worker's orders, as JSON.
JOB_VARIABLE = "GRADWIRE_BENCH_JOB"
# With it, glibc hands each freed tensor back at once.
_NO_SLACK = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_TOO_LONG = (
    "The row was stopped at its time limit. Unless a rank hung, its steps are too slow to fit: "
    "use a faster link, a smaller --batch, fewer --buckets or --no-baseline."
)


def run_local(case: Case) -> Result:
    """Runs a case on hosts that are network namespaces, or on loopback."""
    if case.memory and sys.platform != "linux":
        raise UsageError("Peak memory is read from /proc. Run this row on Linux.")
    deadline = time.monotonic() + ROW_LIMIT_SECONDS
    links = len(case.hosts), case.delay, case.congestion
    with VirtualNetwork(*links) if case.shaped else nullcontext() as network:

        def run(task: str, env: Mapping[str, str] = {}, **orders: int) -> Any:
            job = {"task": task, "case": asdict(case), **orders}
            return on_ranks(job, case.hosts, network, deadline, env)

        if not case.memory:
            return results.parse(run("speed"))
        # This imports torch, which the parent of other rows does without.
        from gradwire.bench import footprint

        # Compute is timed in processes of its own, so that it adds to no contender's peak.
        result = results.parse(run("link"))
        for way in range(len(footprint.ways(case))):
            result.peak_bytes.update(run("memory", _NO_SLACK if case.shard else {}, way=way))
        return result


def run_launched(case: Case) -> Result:
    """Runs a case as one rank of a launcher's job, whose hosts and link replace the case's."""
    # The parent of local workers has no use for the models, so they load only here.
    from gradwire.bench import worker

    group = worker.join()
    if group.size < 2:
        raise UsageError("This job has one rank, so nothing travels. Start two or more.")
    with watchdog(
        ROW_LIMIT_SECONDS, lambda: print(f"gradwire: error: {_TOO_LONG}", file=sys.stderr)
    ):
        case = replace(case, hosts=group.hosts, rate=None, wire_ratio=None, delay=0.0)
        return worker.measure_speed(case, group)


def on_ranks(
    job: Mapping[str, Any],
    hosts: Sequence[int],
    network: VirtualNetwork | None,
    deadline: float,
    env: Mapping[str, str] = {},
) -> Any:
    """Has `worker` do a job with so many ranks on each host, and returns what rank 0 found."""
    # The file exists only for a moment at the end, so a killed run leaves nothing.
    output = Path(tempfile.gettempdir()) / f"gradwire-bench-{secrets.token_hex(16)}.json"
    orders = {**job, "output": str(output), "switch": network.switch if network else None}
    shared = {
        JOB_VARIABLE: json.dumps(orders),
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
            workers.append(Command([*prefix, sys.executable, "-m", "gradwire.bench.worker"], own))
    try:
        supervise(workers, timeout=deadline - time.monotonic())
        return json.loads(output.read_text())
    except GradwireError:
        if time.monotonic() >= deadline:
            raise GradwireError(_TOO_LONG) from None
        raise
    finally:
        output.unlink(missing_ok=True)
