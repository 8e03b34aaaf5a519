"""One rank's part in a row. `runner` starts this module as a program, once for each rank."""

import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from gradwire import heap
from gradwire.bench import learning, network, results
from gradwire.bench.case import Case, format_rate, least_bytes
from gradwire.bench.contenders import Contender, Ddp, Gradwire
from gradwire.bench.crew import Crew
from gradwire.bench.job import JOB_VARIABLE, Job, Task
from gradwire.bench.race import Race
from gradwire.bench.results import Link, Result
from gradwire.bench.workloads import workload
from gradwire.launch import exit_status
from gradwire.world import gauges, init

log = logging.getLogger("gradwire.bench")

# Past gradwire's tuning, so that the peak covers both the trials and the final plan.
_MEMORY_STEPS = 22


def join() -> Crew:
    """Joins the job, and lets rank 0 tell of its progress."""
    # Momentum decays to denormal numbers behind dead units, and a CPU crawls on those.
    torch.set_flush_denormal(True)
    # gradwire would do this later, and every contender in the process gains from it.
    heap.keep_warm()
    init()
    # A row is network-bound on purpose, so the live checks run but print nothing.
    logging.getLogger("gradwire").addHandler(logging.NullHandler())
    crew = Crew()
    if crew.rank == 0 and not log.handlers:
        # The launcher holds standard error back until the end.
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter("  %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    return crew


def measure_speed(case: Case, crew: Crew, switch: int | None = None) -> Result:
    if case.data is not None:
        lesson = learning.Lesson(case)
        link = _set_up_link(case, crew, Race(case, lesson, crew), switch)
        return replace(_result(case, link), trainings=learning.compare(case, lesson, crew))
    race = Race(case, workload(case), crew)
    link = _set_up_link(case, crew, race, switch)
    sweep, peers = race.sweep(link.gradient_bytes)
    records = race.rounds([*race.ours(), *peers], min(sweep.values()))
    return replace(_result(case, link), sweep=sweep, records=records)


def _set_up_link(case: Case, crew: Crew, race: Race, switch: int | None) -> Link:
    compute_seconds, gradient_bytes = race.measure_compute()
    rate = case.rate
    if case.wire_ratio is not None:
        bits = 8 * least_bytes(gradient_bytes, len(case.hosts))
        rate = bits / (case.wire_ratio * compute_seconds)
    if rate is not None:
        assert switch is not None
        if crew.rank in crew.leaders:
            network.shape(crew.leaders.index(crew.rank), switch, rate)
        crew.barrier()
    elif len(crew.hosts) > 1:
        rate = crew.link_rate()
    wire = format_rate(rate) if rate else "loopback"
    log.info("compute %.1f ms a step, link %s", 1e3 * compute_seconds, wire)
    return Link(rate=rate, compute_seconds=compute_seconds, gradient_bytes=gradient_bytes)


def _measure_memory(job: Job, crew: Crew) -> Result:
    assert job.link is not None
    work = workload(job.case)
    contender: Contender
    if job.task is Task.DDP_MEMORY:
        contender = Ddp(job.case, work, crew.rank, None)
    else:
        contender = Gradwire(job.case, work, crew.rank)
    log.info("running %s for %d steps", contender.name, _MEMORY_STEPS)
    for _ in range(_MEMORY_STEPS):
        contender.step()
    contender.drain()
    peaks = [peak for (peak,) in crew.gather([gauges.peak_resident_bytes() or 0])]
    return replace(_result(job.case, job.link), peak_bytes={contender.name: peaks})


def _result(case: Case, link: Link) -> Result:
    machine = results.machine(torch.get_num_threads())
    return Result(case=case, link=link, machine=machine, sweep={}, records=[], peak_bytes={})


def main() -> int:
    job = Job.from_json(json.loads(os.environ[JOB_VARIABLE]))
    case, crew = job.case, join()
    if job.task is Task.SPEED:
        result = measure_speed(case, crew, job.switch)
    elif job.task is Task.LINK:
        race = Race(case, workload(case), crew)
        result = _result(case, _set_up_link(case, crew, race, job.switch))
    elif job.task is Task.FOOTPRINT:
        from gradwire.bench import footprint

        assert job.link is not None
        peaks = footprint.measure(case, workload(case), crew, job.way)
        result = replace(_result(case, job.link), peak_bytes=peaks)
    else:
        result = _measure_memory(job, crew)
    if crew.rank == 0:
        results.save(Path(job.output), [result])
    crew.barrier()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
