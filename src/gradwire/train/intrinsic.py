"""`gradwire intrinsic-dim`: each trial of the search is a data-parallel training on all workers.

Every rank runs the same search on the same accuracies. Only rank 0 prints, reads and writes.
"""

import gc
import logging
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
from tqdm import tqdm

import gradwire
from gradwire.comm import team
from gradwire.data.source import reading
from gradwire.errors import GradwireError, UsageError, advice, escaped
from gradwire.files import write, writing
from gradwire.launch import launch
from gradwire.subspace import search
from gradwire.subspace.layout import WeightLayout
from gradwire.subspace.search import SearchLog, TrialResult
from gradwire.train import recipe
from gradwire.train.config import Config, SearchConfig, flag, resumed_search
from gradwire.train.folder import RunFolder, check_usable
from gradwire.train.metrics import RunningMeans
from gradwire.train.progress import Progress, count_of_workers, for_rank
from gradwire.train.seeding import Purpose, seed_all
from gradwire.train.setup import SUBSPACE_OPTIMIZER, Setup, build_model, prepare, uses_cuda
from gradwire.train.task import LearningTask
from gradwire.train.trainer import Trainer
from gradwire.world import World, launched

LOG, PLOT = "search.json", "search.png"


def start(flags: Mapping[str, Any], worker_argv: Sequence[str]) -> None:
    """Search in this process, or in local workers that each run `worker_argv`."""
    options = SearchConfig.of(flags)
    config = options.projected
    # Each worker makes the whole projection, so on one machine's CPUs threads serve better.
    workers = config.workers or (torch.cuda.device_count() if uses_cuda(config) else 1)
    if launched() or workers == 1:
        return _search(flags)
    _read_log(options)
    launch(worker_argv, workers)


def _search(flags: Mapping[str, Any]) -> None:
    # Otherwise each trial would log its communication plan.
    logging.getLogger("gradwire").setLevel(logging.WARNING)
    world, options = gradwire.init(), SearchConfig.of(flags)
    team.share_cores()
    with team.together():
        content = _read_log(options) if world.rank == 0 else b""
    content = team.from_first(content)
    with team.together():
        saved = SearchLog.decode(content, options.out / LOG) if content else None
        if saved is not None:
            options = resumed_search(flags, saved.flags, saved.subject.get("model"))
        options.projected.check_workers(world.size)
        setup = prepare(options.direct, world.device)
        task, direct, device = setup.task, setup.config, setup.device
        size = WeightLayout(setup.model).size
        subject = {"model": direct.model, "weights": size, "data": task.fingerprint()}
        del setup
        if saved is not None and saved.subject != subject:
            raise UsageError(
                f"The data or the model differs from that of the search in {options.out}. "
                "Name the same ones, or choose another --out."
            )
    log = SearchLog(flags=options.stored(), subject=subject, trials=saved.trials if saved else [])
    shared = {flag(k): v for k, v in log.flags.items() if k not in ("data", "val_data")}
    team.require_same({**shared, "their data or model": subject})
    optimizer = options.projected.optimizer or SUBSPACE_OPTIMIZER
    projected = replace(options.projected, model=direct.model, optimizer=optimizer)
    with ExitStack() as stack:
        with team.together():
            if world.rank == 0:
                stack.enter_context(closing(RunFolder(options.out)))
                _prepare_folder(options, log, content)
        options = replace(options, projected=projected, direct=direct)
        _Search(options, log, task, world, device, for_rank(world.rank)).run(size)


def _read_log(options: SearchConfig) -> bytes:
    """The log to go on from, if any. It refuses a folder that the search may not use."""
    config, path = options.projected, options.out / LOG
    check_usable(options.out, may_hold_run=True)
    if config.overwrite or not os.path.lexists(path):
        return b""
    if not config.resume:
        raise UsageError(
            f"{options.out} already holds a search. Add --resume to go on with it or --overwrite "
            "to replace it, or choose another --out."
        )
    with reading(path):
        # An empty file is damage, not the absence of a search.
        return path.read_bytes() or b" "


def _prepare_folder(options: SearchConfig, log: SearchLog, content: bytes) -> None:
    if _read_log(options) != content:
        raise UsageError(f"Another search has just written to {options.out}. Try again.")
    with writing(options.out / PLOT):
        (options.out / PLOT).unlink(missing_ok=True)
    write(options.out / LOG, log.encode())


@dataclass
class _Search:
    """One rank's search. It trains each trial that the log does not hold yet."""

    options: SearchConfig
    log: SearchLog
    task: LearningTask
    world: World
    device: torch.device
    progress: Progress
    goal: float | None = None

    def run(self, size: int) -> None:
        options, config, task = self.options, self.options.direct, self.task
        self.progress.say(
            f"Searching for the intrinsic dimension of {config.model} ({size:,} weights) on "
            f"{config.data or 'a sample of Fashion-MNIST'}, with {count_of_workers()} "
            f"({self.device.type}).\n"
            f"Each trial is {config.epochs} x {len(task.train):,} {task.noun}, then "
            f"{len(task.validation):,} for validation. After an interruption, add --resume."
        )
        result = search.search(
            self._measure, options.search, size=size, first_seed=config.seed, on_goal=self._set_goal
        )
        self.progress.say(search.describe(result, size))
        with team.together():
            if self.world.rank == 0:
                self._finish(result, f"{config.model}, {size:,} weights")

    def _finish(self, result: search.SearchResult, title: str) -> None:
        out = self.options.out
        write(out / LOG, self.log.encode(result))
        if find_spec("matplotlib") is None:
            return self.progress.say(
                f"The trials are in {escaped(out / LOG)}. {advice('plot', 'Their plot')}\n"
                "Then repeat this command with --resume."
            )
        write(out / PLOT, search.plot(result, self.log.trials, title))
        log, plot = escaped(out / LOG), escaped(out / PLOT)
        self.progress.say(f"The trials are in {log}, and their plot is {plot}.")

    def _set_goal(self, direct: float, goal: float) -> None:
        self.goal = goal
        self.progress.say(f"Direct training reaches {direct:.2%}, so the goal is {goal:.2%}.")

    def _measure(self, dim: int | None, seed: int) -> float:
        known = self.log.find(dim, seed)
        trial = known or self._trial(dim, seed)
        if known is None:
            self.log.trials.append(trial)
            with team.together():
                if self.world.rank == 0:
                    write(self.options.out / LOG, self.log.encode())
        self.progress.say(search.describe_trial(trial, self.goal) + (" [saved]" if known else ""))
        return trial.accuracy

    def _trial(self, dim: int | None, seed: int) -> TrialResult:
        started, options = time.perf_counter(), self.options
        config = replace(options.projected if dim else options.direct, subspace=dim, seed=seed)
        scores = self._train(config, search.trial_name(dim, seed))
        # The trial's model and connections lie in reference cycles.
        gc.collect()
        diverged = not math.isfinite(scores["loss"])
        if diverged and dim is None:
            raise GradwireError(
                "Direct training has diverged. Lower --direct-lr, with --overwrite."
            )
        accuracy, seconds = 0.0 if diverged else scores["accuracy"], time.perf_counter() - started
        return TrialResult(
            dim=dim, seed=seed, accuracy=accuracy, seconds=seconds, diverged=diverged
        )

    def _train(self, config: Config, name: str) -> dict[str, float]:
        """The validation scores that `gradwire train` would end with."""
        task, device = self.task, self.device
        with team.together():
            seed_all(config.seed, Purpose.SETUP)
            model = build_model(config, task, device)
        plan = recipe.choose(config, len(task.train), model)
        setup, optimizer = Setup(config, task, model, device), plan.build(model.parameters())
        trainer, running = Trainer(setup, plan, optimizer, {}), RunningMeans()
        quiet = self.world.rank > 0 or not sys.stdout.isatty()
        with tqdm(desc=name, total=plan.steps, leave=False, file=sys.stdout, disable=quiet) as bar:
            for epoch in range(config.epochs):
                with closing(trainer.train(epoch, 0, epoch * plan.steps // config.epochs)) as steps:
                    for _ in steps:
                        bar.update()
            with closing(trainer.validate(running)) as batches:
                for _ in batches:
                    pass
        trainer.optimizer.synchronize()
        return running.over_ranks().means()
