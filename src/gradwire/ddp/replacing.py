"""Puts gradwire's class in DDP's place: for a whole run, or while a framework wraps a model."""

import json
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.nn import parallel

from gradwire import files, grains, world
from gradwire.ddp import wrapper
from gradwire.ddp.boot import RunOptions
from gradwire.ddp.replica import Replica
from gradwire.engine.notices import log
from gradwire.errors import GradwireError
from gradwire.findings import Finding
from gradwire.health.timer import LEAST_STEPS
from gradwire.strategies.base import Stats

_UNUSED = "The script made no DistributedDataParallel, so gradwire had nothing to do."
_TOO_SHORT = f"Times need {LEAST_STEPS} calls of step(), on an optimizer of the wrapped model."


@contextmanager
def replaced_in(module: Any, **options: Any) -> Iterator[None]:
    """In this block, the name DistributedDataParallel in `module` is gradwire's, with `options`."""
    before = module.DistributedDataParallel, wrapper.defaults
    given = {name: value for name, value in options.items() if value is not None}
    module.DistributedDataParallel = wrapper.DistributedDataParallel
    wrapper.defaults = wrapper.defaults | given
    try:
        yield
    finally:
        module.DistributedDataParallel, wrapper.defaults = before


def start_run() -> None:
    """For each process of `gradwire run`, straight after torch has been imported."""
    if (options := RunOptions.of_this_process()) is None:
        return
    world.order_nccl_launches()
    cls = wrapper.DistributedDataParallel
    for module in (parallel, parallel.distributed):
        vars(module)[cls.__name__] = cls
    # A pickle then names torch's class, and loads without gradwire.
    cls.__module__ = parallel.distributed.__name__
    wrapper.defaults.update(compression=options.compression, shard=options.shard, **options.local)
    wrapper.listeners.append(_Run(options).note)
    grains.declared_names.update(options.per_tensor)


class _Run:
    """It reports on rank 0's wrappers when the process ends, and keeps none of them alive."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._endings: list[weakref.finalize[..., Any]] = []
        self._results: list[tuple[Stats, list[Finding]]] = []
        self._made, self._pid = False, 0
        if os.getpid() == options.pid:
            self._report_at_exit()

    def note(self, made: object, replica: Replica) -> None:
        self._made = True
        if (self._options.stats or self._options.report) and dist.get_rank() == 0:
            self._report_at_exit()
            self._endings.append(weakref.finalize(made, self._note_ending, replica))

    def _note_ending(self, replica: Replica) -> None:
        findings = replica.findings() if self._options.report else []
        self._results.append((replica.stats(), findings))

    def _report_at_exit(self) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            # Unlike `atexit`, this also runs in the workers of `multiprocessing`.
            Finalize(None, self._report, exitpriority=0)

    def _report(self) -> None:
        for ending in self._endings:
            ending()
        # A process that no launcher started may have left the training to its own workers.
        is_rank_zero = "LOCAL_RANK" in os.environ and os.environ.get("RANK") == "0"
        if is_rank_zero and not (self._made or hasattr(sys, "last_value")):
            log.warning("gradwire: %s", _UNUSED)
            self._results.append((Stats(steps=0, compute_seconds=0.0, reason=_UNUSED), []))
        if not self._results:
            return
        options, every = self._options, (stats for stats, _ in self._results)
        busiest = max(every, key=lambda stats: (stats.bytes_sent, stats.steps))
        if options.stats:
            _write(Path(options.stats), json.dumps(asdict(busiest), indent=2))
        if options.report:
            kinds = {found.code: found for _, findings in self._results for found in findings}
            _write(Path(options.report), _page(options.script, busiest, list(kinds.values())))


def _page(script: str, stats: Stats, findings: list[Finding]) -> str:
    # The doctor's modules would add to the start of every script.
    from gradwire.doctor import page

    remarks = [f"Plan: {stats.plan}.", stats.reason] if stats.bytes_sent else [stats.reason]
    if stats.breakdown is None and stats.reason != _UNUSED and stats.steps < LEAST_STEPS:
        remarks.insert(0, _TOO_SHORT)
    return page.live_report(f"{script}, {stats.steps:,} steps", findings, stats.breakdown, remarks)


def _write(path: Path, content: str) -> None:
    try:
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(path, content.encode())
    except GradwireError as error:
        log.error("gradwire: %s", error)
