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
from gradwire.strategies.base import Stats

_UNUSED = "The script made no DistributedDataParallel, so gradwire had nothing to do."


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
    wrapper.defaults.update(compression=options.compression, shard=options.shard)
    wrapper.listeners.append(_Run(options).note)
    grains.declared_names.update(options.per_tensor)


class _Run:
    """It reports on rank 0's wrappers when the process ends, and keeps none of them alive."""

    def __init__(self, options: RunOptions) -> None:
        self._path = Path(options.stats) if options.stats else None
        self._endings: list[weakref.finalize[..., Any]] = []
        self._stats: list[Stats] = []
        self._made, self._pid = False, 0
        if os.getpid() == options.pid:
            self._report_at_exit()

    def note(self, made: object, replica: Replica) -> None:
        self._made = True
        if self._path and dist.get_rank() == 0:
            self._report_at_exit()
            ending = weakref.finalize(made, lambda: self._stats.append(replica.stats()))
            self._endings.append(ending)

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
            self._stats.append(Stats(steps=0, compute_seconds=0.0, reason=_UNUSED))
        if self._path and self._stats:
            busiest = max(self._stats, key=lambda stats: (stats.bytes_sent, stats.steps))
            try:
                with files.writing(self._path):
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    files.replace(self._path, json.dumps(asdict(busiest), indent=2).encode())
            except GradwireError as error:
                log.error("gradwire: %s", error)
