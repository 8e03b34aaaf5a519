"""One rank's run, from its flags and its checkpoint to the model and the summary."""

from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

import gradwire
from gradwire import world
from gradwire.comm import team
from gradwire.cores import cores
from gradwire.errors import UsageError, escaped
from gradwire.train import projecting, recipe
from gradwire.train.alarm import Alarm
from gradwire.train.checkpoint import Checkpoint
from gradwire.train.config import LASTING, Config, flag
from gradwire.train.course import Course, Place, Relay
from gradwire.train.loop import Trainer
from gradwire.train.output import RunFolder
from gradwire.train.progress import Progress
from gradwire.train.setup import Setup, prepare, uses_cuda
from gradwire.train.watching import Watcher

_MOST_LOADERS = 8


class Session:
    """Making one needs no other rank. `gpu` is this rank's, which the flags may leave unused."""

    trainer: Trainer

    def __init__(self, config: Config, saved: Checkpoint | None, gpu: torch.device) -> None:
        self._device = gpu if uses_cuda(config) else torch.device("cpu")
        self._setup = prepare(config, self._device)
        self.config, self.model, task = self._setup.config, self._setup.model, self._setup.task
        self._data = [len(task.train), len(task.validation), task.checksum]
        self.recipe, self.place = self._plan(saved)
        self._optimizer = self.recipe.build(self.model.parameters())
        self.resumed, self._exchange = saved is not None, saved.exchange if saved else {}
        if saved:
            saved.restore(self.model, self._optimizer)
        self.alarm = Alarm(self.config.checkpoint_seconds) if self.config.out else None

    def settings(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        names = (*LASTING, "epochs", "checkpoint_steps", "balance")
        flags = {flag(name): getattr(self.config, name) for name in names}
        return {**flags, "whether they have --out": bool(self.config.out), "their data": self._data}

    def identity(self, agents: list[int | None]) -> dict[str, Any]:
        """What a checkpoint says of its run."""
        recipe = asdict(self.recipe)
        return {
            "config": self.config.stored(),
            "recipe": recipe,
            "data": self._data,
            "agents": agents,
        }

    def make_trainer(self) -> None:
        """Unless the run is elastic, this is a collective call."""
        setup, loaders = self._setup, self.config.loaders
        loaders = count_loaders(setup, self._device) if loaders is None else loaders
        exchange, self._exchange = self._exchange, {}
        self.trainer = Trainer(setup, self.recipe, self._optimizer, self._device, loaders, exchange)

    def introduce(self, progress: Progress) -> None:
        config, task, size = self.config, self._setup.task, world.place()[1]
        workers = "1 worker" if size == 1 else f"{size} workers"
        held_out = task.validation.dataset is task.train.dataset
        share = task.majority_share
        uneven = share is not None and share > 1.2 / task.facts["classes"]
        baseline = f"\nMost frequent class: {share:.2%} of the validation set." if uneven else ""
        progress.say(
            f"Training {config.model} on {escaped(config.data or 'a sample of Fashion-MNIST')} "
            f"with {workers} ({self._device.type}).\n"
            f"{len(task.train):,} training and {len(task.validation):,} "
            f"{'held-out' if held_out else 'validation'} {task.noun}; {task.note}."
            f"{projecting.note(self.model)}{baseline}\n{self.recipe.describe(config)}"
        )
        if self.resumed:
            progress.say(f"Resuming after step {self.place.step:,} of {self.recipe.steps:,}.")
        elif config.resume:
            progress.say(f"{escaped(config.out)} has no checkpoint yet, so the run starts anew.")

    def conduct(
        self,
        progress: Progress,
        folder: RunFolder | None,
        agents: list[int | None],
        relay: Relay | None = None,
    ) -> None:
        """Train to the end. Only rank 0 has a `folder`, and prints."""
        task, (rank, size), watcher = self._setup.task, world.place(), None
        with ExitStack() as stack:
            if rank == 0:
                known = {"workers": size, "classes": task.facts.get("classes")}
                known["majority_share"] = task.majority_share
                stated = {name: value for name, value in known.items() if value}
                optimizer, step = self.trainer.optimizer, self.place.step
                watcher = Watcher(progress.say, lambda: optimizer.findings, stated, folder, step)
                stack.enter_context(watcher)
            Course(
                config=self.config,
                recipe=self.recipe,
                trainer=self.trainer,
                progress=progress,
                folder=folder,
                watcher=watcher,
                alarm=self.alarm,
                identity=self.identity(agents),
                place=self.place,
                relay=relay,
            ).run()
            self._finish(progress, folder, size)
            if watcher is not None:
                watcher.conclude()

    def _finish(self, progress: Progress, folder: RunFolder | None, size: int) -> None:
        config, task, place = self.config, self._setup.task, self.place
        self.trainer.optimizer.synchronize()
        if config.mirror != "off":
            # A resumed run may have had no step left, and so has no report.
            with suppress(UsageError):
                progress.say(str(gradwire.memory.report(self.model)))
        progress.say(
            f"Finished {place.step:,} steps in {place.seconds:.1f} s: "
            f"{place.scores['val_accuracy']:.2%} correct on {place.scores['val_samples']:,} "
            f"validation {task.noun}."
        )
        with team.together():
            if folder is not None:
                folder.save_model(self.model, {"model": config.model, **task.description})
                where = {"workers": size, "device": self._device.type}
                where["classes"] = task.facts.get("classes")
                summary = {**config.stored(), **asdict(self.recipe), **where}
                folder.save_summary(summary | {"seconds": place.seconds} | place.scores)
                progress.say(f"The model, its metrics and a summary are in {escaped(config.out)}.")

    def _plan(self, saved: Checkpoint | None) -> tuple[recipe.Recipe, Place]:
        config = self.config
        plan = recipe.choose(config, self._data[0], projecting.gain(self.model, config))
        if saved is None:
            return plan, Place()
        if saved.run["data"] != self._data:
            raise UsageError(
                f"The data differs from that of the run in {config.out}. "
                "Name the same data with --data and --val-data, or choose another --out."
            )
        place = Place(**saved.run["place"])
        if place.step > plan.steps:
            raise UsageError(
                f"The run in {config.out} is past epoch {config.epochs} already. Raise --epochs."
            )
        # The stored recipe holds even if this release would choose another.
        return replace(recipe.Recipe(**saved.run["recipe"]), steps=plan.steps), place


def count_loaders(setup: Setup, device: torch.device) -> int:
    threads = torch.get_num_threads()
    if device.type == "cuda":
        return min(_MOST_LOADERS, max(2, len(cores()) // torch.cuda.device_count()))
    # A loader has no core of its own beside a single thread, so it would only add copies.
    return min(_MOST_LOADERS, -(-threads // 4)) if setup.task.slow_to_load and threads > 1 else 0
