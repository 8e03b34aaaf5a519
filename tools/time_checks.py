"""The share of a step that the live checks take: torchrun --nproc-per-node 2 time_checks.py

It counts the training thread's processor time inside them, for the benchmark's real models.
"""

import time
from collections.abc import Callable
from typing import Any

import gradwire
from gradwire.bench.case import Case
from gradwire.bench.contenders import Gradwire
from gradwire.bench.workloads import workload
from gradwire.health.monitor import Monitor

ENTRIES = ("sample", "report", "review", "check_weights", "after_step")
STEPS = {"lenet": 200, "resnet50": 8, "transformer": 8}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._running = 0.0, False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            if self._running:
                return function(*args)
            self._running, started = True, time.thread_time()
            result = function(*args)
            self.seconds += time.thread_time() - started
            self._running = False
            return result

        return timed


def main() -> None:
    rank, watch = gradwire.init().rank, Stopwatch()
    for name in ENTRIES:
        setattr(Monitor, name, watch.around(getattr(Monitor, name)))
    for model, steps in STEPS.items():
        case = Case(model=model, paced=False)
        trainer = Gradwire(case, workload(case), rank)
        for _ in range(4):
            trainer.step()
        watch.seconds, started = 0.0, time.perf_counter()
        for _ in range(steps):
            trainer.step()
        step, checks = (time.perf_counter() - started) / steps, watch.seconds / steps
        trainer.drain()
        if rank == 0:
            print(f"{model}: {1e3 * checks:.2f} of {1e3 * step:.0f} ms, {checks / step:.1%}")


if __name__ == "__main__":
    main()
