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
from gradwire.subspace.search import SearchLog
from gradwire.subspace.layout import Layout
from gradwire.subspace.search import TrialResult
from gradwire.train import output, projecting, recipe
from gradwire.train.config import Config, flag
from gradwire.train.intrinsic_config import Request, resumed
from gradwire.train.loop import Trainer
from gradwire.train.progress import Progress, for_rank
from gradwire.train.seeding import Use, seed_all
from gradwire.train.session import count_loaders
from gradwire.train.setup import Setup, build_model, prepare, uses_cuda
from gradwire.train.tally import Tally
from gradwire.train.task import Task
from gradwire.world import World, launched

JOURNAL, PLOT = "search.json", "search.png"


def start(flags: Mapping[str, Any], worker_argv: Sequence[str]) -> None:
    """Search in this process, or in local workers that each run `worker_argv`."""
    request = Request.of(flags)
    config = request.projected
    # Each worker makes the whole projection, so on one machine's CPUs threads serve better.
    workers = config.workers or (torch.cuda.device_count() if uses_cuda(config) else 1)
    if launched() or workers == 1:
        return _search(flags)
    _read(request)
    launch(worker_argv, workers)


def _search(flags: Mapping[str, Any]) -> None:
    # Each trial would tell its plan.
    logging.getLogger("gradwire").setLevel(logging.WARNING)
    world, request = gradwire.init(), Request.of(flags)
    team.share_cores()
    with team.together():
        content = _read(request) if world.rank == 0 else b""
    content = team.from_first(content)
    with team.together():
        saved = SearchLog.decode(content, request.out / JOURNAL) if content else None
        if saved is not None:
            request = resumed(flags, saved.flags, saved.subject.get("model"))
        request.projected.check_workers(world.size)
        device = world.device if uses_cuda(request.projected) else torch.device("cpu")
        setup = prepare(request.direct, device)
        task, direct, size = setup.task, setup.config, Layout(setup.model).size
        data = [len(task.train), len(task.validation), task.checksum]
        subject = {"model": direct.model, "weights": size, "data": data}
        loaders = count_loaders(setup, device) if direct.loaders is None else direct.loaders
        del setup
        if saved is not None and saved.subject != subject:
            raise UsageError(
                f"The data or the model differs from that of the search in {request.out}. "
                "Name the same ones, or choose another --out."
            )
    journal = SearchLog(flags=request.stored(), subject=subject, trials=saved.trials if saved else [])
    shared = {flag(k): v for k, v in journal.flags.items() if k not in ("data", "val_data")}
    team.require_same({**shared, "their data or model": subject})
    optimizer = request.projected.optimizer or projecting.OPTIMIZER
    projected = replace(request.projected, model=direct.model, optimizer=optimizer)
    with ExitStack() as stack:
        with team.together():
            if world.rank == 0:
                stack.enter_context(closing(output.RunFolder(request.out)))
                _make_ready(request, journal, content)
        request = replace(request, projected=projected, direct=direct)
        _Search(request, journal, task, world, device, loaders, for_rank(world.rank)).run(size)


def _read(request: Request) -> bytes:
    """The journal to go on from, if any. It refuses a folder that the search may not use."""
    config, path = request.projected, request.out / JOURNAL
    output.check_usable(request.out, may_hold_run=True)
    if config.overwrite or not os.path.lexists(path):
        return b""
    if not config.resume:
        raise UsageError(
            f"{request.out} already holds a search. Add --resume to go on with it or --overwrite "
            "to replace it, or choose another --out."
        )
    with reading(path):
        # An empty file is damage, not the absence of a search.
        return path.read_bytes() or b" "


def _make_ready(request: Request, journal: SearchLog, content: bytes) -> None:
    if _read(request) != content:
        raise UsageError(f"Another search has just written to {request.out}. Try again.")
    with writing(request.out / PLOT):
        (request.out / PLOT).unlink(missing_ok=True)
    write(request.out / JOURNAL, journal.encode())


@dataclass
class _Search:
    request: Request
    journal: SearchLog
    task: Task
    world: World
    device: torch.device
    loaders: int
    progress: Progress
    goal: float | None = None

    def run(self, size: int) -> None:
        request, config, task = self.request, self.request.direct, self.task
        workers = "1 worker" if self.world.size == 1 else f"{self.world.size} workers"
        self.progress.say(
            f"Searching for the intrinsic dimension of {config.model} ({size:,} weights) on "
            f"{config.data or 'a sample of Fashion-MNIST'}, with {workers} ({self.device.type}).\n"
            f"Each trial is {config.epochs} x {len(task.train):,} {task.noun}, then "
            f"{len(task.validation):,} for validation. After an interruption, add --resume."
        )
        finding = search.search(
            self._measure, request.aim, size=size, first_seed=config.seed, on_goal=self._set_goal
        )
        self.progress.say(search.describe(finding, size))
        with team.together():
            if self.world.rank == 0:
                self._finish(finding, f"{config.model}, {size:,} weights")

    def _finish(self, finding: search.SearchResult, title: str) -> None:
        out = self.request.out
        write(out / JOURNAL, self.journal.encode(finding))
        if find_spec("matplotlib") is None:
            return self.progress.say(
                f"The trials are in {escaped(out / JOURNAL)}. {advice('plot', 'Their plot')}\n"
                "Then repeat this command with --resume."
            )
        write(out / PLOT, search.plot(finding, self.journal.trials, title))
        journal, plot = escaped(out / JOURNAL), escaped(out / PLOT)
        self.progress.say(f"The trials are in {journal}, and their plot is {plot}.")

    def _set_goal(self, direct: float, goal: float) -> None:
        self.goal = goal
        self.progress.say(f"Direct training reaches {direct:.2%}, so the goal is {goal:.2%}.")

    def _measure(self, dim: int | None, seed: int) -> float:
        known = self.journal.find(dim, seed)
        trial = known or self._trial(dim, seed)
        if known is None:
            self.journal.trials.append(trial)
            with team.together():
                if self.world.rank == 0:
                    write(self.request.out / JOURNAL, self.journal.encode())
        self.progress.say(search.describe_trial(trial, self.goal) + (" [saved]" if known else ""))
        return trial.accuracy

    def _trial(self, dim: int | None, seed: int) -> TrialResult:
        started, request = time.perf_counter(), self.request
        config = replace(request.projected if dim else request.direct, subspace=dim, seed=seed)
        scores = self._train(config, search.trial_name(dim, seed))
        # The trial's model and connections lie in reference cycles.
        gc.collect()
        diverged = not math.isfinite(scores["loss"])
        if diverged and dim is None:
            raise GradwireError(
                "Direct training has diverged. Lower --direct-lr, with --overwrite."
            )
        accuracy, seconds = 0.0 if diverged else scores["accuracy"], time.perf_counter() - started
        return TrialResult(dim=dim, seed=seed, accuracy=accuracy, seconds=seconds, diverged=diverged)

    def _train(self, config: Config, name: str) -> dict[str, float]:
        """The validation scores that `gradwire train` would end with."""
        task, device = self.task, self.device
        with team.together():
            seed_all(config.seed, Use.SETUP)
            model = projecting.wrap(build_model(config, task, device), config)
        plan = recipe.choose(config, len(task.train), projecting.gain(model, config))
        setup, optimizer = Setup(config, task, model), plan.build(model.parameters())
        trainer, tally = Trainer(setup, plan, optimizer, device, self.loaders, {}), Tally()
        quiet = self.world.rank > 0 or not sys.stdout.isatty()
        with tqdm(desc=name, total=plan.steps, leave=False, file=sys.stdout, disable=quiet) as bar:
            for epoch in range(config.epochs):
                with closing(trainer.train(epoch, 0, epoch * plan.steps // config.epochs)) as steps:
                    for _ in steps:
                        bar.update()
            with closing(trainer.validate(tally)) as batches:
                for _ in batches:
                    pass
        trainer.optimizer.synchronize()
        return Tally.of(team.gather(tally.totals())).means()
