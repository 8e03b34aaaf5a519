"""One rank's part in a row. `runner` starts this module as a program, once for each rank."""

import json
import logging
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from gradwire import heap
from gradwire.bench import footprint, learning, results, scenarios
from gradwire.bench.case import Case
from gradwire.bench.group import RankGroup
from gradwire.bench.race import Race
from gradwire.bench.results import LinkLoad, Result
from gradwire.bench.runner import JOB_VARIABLE
from gradwire.bench.workloads import workload
from gradwire.launch import exit_status
from gradwire.world import init

log = logging.getLogger("gradwire.bench")


def join(switch: int | None = None) -> RankGroup:
    """Joins the job, and lets rank 0 tell of its progress."""
    # Momentum decays to denormal numbers behind dead units, and a CPU crawls on those.
    torch.set_flush_denormal(True)
    # gradwire would do this later, and every contender in the process gains from it.
    heap.keep_warm()
    init()
    # A row is network-bound on purpose, so the live checks run but print nothing.
    logging.getLogger("gradwire").addHandler(logging.NullHandler())
    group = RankGroup(switch)
    if group.rank == 0 and not log.handlers:
        # The launcher holds standard error back until the end.
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter("  %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    return group


def measure_speed(case: Case, group: RankGroup) -> Result:
    if case.data is not None:
        images = learning.LenetWorkload(case.data, case.rank_batch * case.ranks)
        result = _result(case, Race(case, images, group).set_up_link())
        return replace(result, trainings=learning.compare(case, images, group))
    race = Race(case, workload(case), group)
    result = _result(case, race.set_up_link())
    sweep, peers = race.sweep(result.link.gradient_bytes)
    records = race.rounds([*race.ours(), *peers], min(sweep.values()))
    return replace(result, sweep=sweep, records=records)


def _result(case: Case, link: LinkLoad) -> Result:
    machine = results.machine(torch.get_num_threads())
    return Result(case=case, link=link, machine=machine, sweep={}, records=[], peak_bytes={})


def _perform(job: dict[str, Any], group: RankGroup) -> dict[str, Any]:
    if job["task"] == "scenario":
        return asdict(scenarios.call(scenarios.Settings(**job["settings"]), group))
    case = Case.from_json(job["case"])
    if job["task"] == "memory":
        return footprint.measure(case, group, job["way"])
    if job["task"] == "link":
        return asdict(_result(case, Race(case, workload(case), group).set_up_link()))
    return asdict(measure_speed(case, group))


def main() -> int:
    job = json.loads(os.environ[JOB_VARIABLE])
    found = _perform(job, group := join(job["switch"]))
    if group.rank == 0:
        Path(job["output"]).write_text(json.dumps(found, default=str))
    group.barrier()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
