"""A whole run: start the workers if no launcher has, and take this rank through its session."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

import gradwire
from gradwire.comm import team
from gradwire.data.finding import find
from gradwire.errors import UsageError
from gradwire.launch import launch
from gradwire.train import elastic, metrics
from gradwire.train.config import Config, is_factory, resumed
from gradwire.train.folder import (
    RunFolder,
    check_usable,
    find_checkpoint,
    holds_elastic_run,
    torchrun_agent,
)
from gradwire.train.progress import for_rank
from gradwire.train.session import EpochLoop, Session
from gradwire.train.setup import uses_cuda
from gradwire.world import launched

# Time for the workers to finish a step and write a checkpoint, once they are told to stop.
_GRACE_SECONDS = 120.0


def start(flags: Mapping[str, Any], worker_argv: Sequence[str]) -> None:
    """Train in this process, or in local workers that each run `worker_argv`."""
    config = Config(**flags)
    workers = config.workers or (torch.cuda.device_count() if uses_cuda(config) else 2)
    if launched() or workers == 1:
        return elastic.train(flags) if config.elastic else train(flags)
    # What is quick to check is refused here, before the seconds that workers take to start.
    uses_cuda(config)
    if (config.min_workers or 1) > workers:
        raise UsageError(f"--min-workers {config.min_workers} is more than the {workers} workers.")
    if not config.resume:
        config.check_workers(workers)
    if config.out is not None:
        goes_on = config.resume or (config.elastic and holds_elastic_run(config.out))
        check_usable(config.out, may_hold_run=goes_on or config.overwrite)
    for path in (config.data, config.val_data):
        if path is not None and not is_factory(path):
            find(path, least_classes=1, languages=config.languages)
    launch(worker_argv, workers, grace=_GRACE_SECONDS, elastic=config.elastic)


def train(flags: Mapping[str, Any]) -> None:
    """Do this rank's part of the run. Only rank 0 prints and writes."""
    world, config = gradwire.init(), Config(**flags)
    team.share_cores()
    agents = team.gather(torchrun_agent())
    saved = find_checkpoint(config, world.rank, agents)
    with team.together():
        config = resumed(flags, saved.run["config"]) if saved else config
        config.check_workers(world.size)
        if config.tensorboard and world.rank == 0:
            metrics.tensorboard_writer()
        session = Session(config, saved, world.device, agents)
    # The checkpoint's copy of the model must not stay in memory.
    del saved
    team.require_same(session.settings())
    session.make_trainer()
    with ExitStack() as stack:
        progress, folder = stack.enter_context(closing(for_rank(world.rank))), None
        # The folder is taken last, so that a run which cannot start leaves it as it was.
        with team.together():
            if config.out is not None and world.rank == 0:
                folder = stack.enter_context(closing(RunFolder(config.out)))
                if session.resumed:
                    folder.rewind(session.position.metrics_bytes)
                elif config.overwrite:
                    folder.clear()
                else:
                    # Another run may have come and gone since the first look.
                    check_usable(folder.path, may_hold_run=False)
        session.introduce(progress)
        EpochLoop(session, progress, folder).run()
