"""One contender's job: fresh processes, which the row can kill, stop and start again."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from gradwire.bench.network import INTERFACE, VirtualNetwork
from gradwire.bench.runner import JOB_VARIABLE
from gradwire.errors import GradwireError
from gradwire.launch import threads_each

_PATIENCE_SECONDS = 120.0


class StepEnd(NamedTuple):
    """When a step first ended, on how many ranks, and the process's peak memory by then."""

    at: float
    number: int
    size: int
    peak_bytes: int


class RunningJob(ExitStack):
    """Each rank has a host, unless they are all on `one_host`. Workers get `orders`."""

    def __init__(self, size: int, orders: Mapping[str, Any], *, one_host: bool = False) -> None:
        super().__init__()
        self._size, self._orders, self._one_host = size, orders, one_host
        self.processes: dict[int | str, subprocess.Popen[bytes]] = {}

    def begin(self) -> None:
        self.network = self.enter_context(VirtualNetwork(1 if self._one_host else self._size))
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for rank in range(self._size):
            self.start(rank)

    def start(self, rank: int | str) -> None:
        """A name in place of a rank starts a server that the contender needs."""
        host = 0 if self._one_host else int(rank)
        own = {"rank": rank, "log": str(self._folder / f"steps-{rank}")}
        shaping = {} if self._one_host else {"switch": self.network.switch}
        env = {
            JOB_VARIABLE: json.dumps({**self._orders, **own, **shaping, "size": self._size}),
            "RANK": str(rank),
            "WORLD_SIZE": str(self._size),
            "GRADWIRE_STORE": str(self._folder / "store"),
            "GLOO_SOCKET_IFNAME": "lo" if self._one_host else INTERFACE,
            "OMP_NUM_THREADS": str(threads_each(self._size)),
            "MASTER_ADDR": "",
        }
        argv = [*self.network.prefix(host), sys.executable, "-m", "gradwire.bench.elastic.worker"]
        with (self._folder / f"output-{rank}").open("wb") as output:
            process = subprocess.Popen(
                argv, env=os.environ | env, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        self.processes[rank] = self.enter_context(process)
        self.callback(process.kill)

    def steps(self, rank: int) -> list[StepEnd]:
        path = self._folder / f"steps-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        steps = [StepEnd(*json.loads(line)) for line in lines]
        return sorted({step.number: step for step in reversed(steps)}.values())

    def wait(self, rank: int, done: Callable[[list[StepEnd]], bool]) -> list[StepEnd]:
        """Until a rank's steps are `done`."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not done(steps := self.steps(rank)):
            if self.processes[rank].poll() is not None or time.monotonic() > deadline:
                output = (self._folder / f"output-{rank}").read_text(errors="replace")[-2000:]
                way = self._orders["way"]
                raise GradwireError(f"Rank {rank} of {way} makes no progress. It said:\n{output}")
            time.sleep(0.25)
        return steps
