"""A whole run: start the workers if no launcher has, train, and record the result."""

import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import gradwire
from gradwire.launch import launch
from gradwire.train import output, team
from gradwire.train.config import Config
from gradwire.train.loop import Trainer
from gradwire.train.progress import Score, for_rank
from gradwire.train.setup import Setup, local_workers, prepare
from gradwire.world import World, launched

_SHARED = ("model", "batch_size", "lr", "epochs", "seed", "kvstore")


def start(config: Config, worker_argv: Sequence[str]) -> None:
    """Train in this process, or in local workers that each run `worker_argv`."""
    if launched() or (workers := local_workers(config)) == 1:
        train(config)
        return
    # Bad input is refused here, before the seconds that workers take to start.
    if config.out is not None:
        output.check_free(config.out)
    prepare(config, workers)
    launch(worker_argv, workers)


def train(config: Config) -> dict[str, Any]:
    """Do this rank's part of the run, and return the summary. Only rank 0 prints and writes."""
    world = gradwire.init()
    with team.together():
        setup = prepare(config, world.size)
    flags = {f"--{name.replace('_', '-')}": getattr(config, name) for name in _SHARED}
    team.require_same({**flags, "their data": setup.checksum()})
    trainer = Trainer(config, setup, world)
    # The folder is claimed last, so that a run which cannot start leaves it free.
    with team.together():
        folder = output.RunFolder(config.out) if config.out and world.rank == 0 else None

    began = time.perf_counter()
    with closing(for_rank(world.rank)) as progress:
        progress.say(_introduction(config, setup, world, trainer.device.type))
        for epoch in range(config.epochs):
            lr = trainer.lr
            trained = trainer.train_epoch(epoch, progress)
            validated = trainer.validate()
            progress.finish(epoch, trained, validated)
            if folder:
                record = {"epoch": epoch, "step": trainer.steps, "lr": lr}
                folder.log({**record, **_scores(trained, validated)})

        summary = {
            **{name: getattr(config, name) for name in _SHARED},
            "data": config.data and str(config.data),
            "workers": world.size,
            "device": trainer.device.type,
            "steps": trainer.steps,
            "seconds": time.perf_counter() - began,
            **_scores(trained, validated),
        }
        trainer.optimizer.synchronize()
        progress.say(
            f"Finished {trainer.steps:,} steps in {summary['seconds']:.1f} s: "
            f"{validated.accuracy:.2%} correct on {validated.samples:,} validation images."
        )
        if folder:
            folder.save_model(trainer.model, _description(config, setup))
            folder.save_summary(summary)
            progress.say(f"The model, its metrics and a summary are in {config.out}.")
    return summary


def _introduction(config: Config, setup: Setup, world: World, device: str) -> str:
    workers = "1 worker" if world.size == 1 else f"{world.size} workers"
    return (
        f"Training {config.model} on {config.data or 'a sample of Fashion-MNIST'} "
        f"with {workers} ({device}).\n"
        f"{len(setup.train):,} training and {len(setup.validation):,} "
        f"{'held-out' if setup.held_out else 'validation'} images, {setup.train.classes} classes; "
        f"batch size {config.batch_size}, learning rate {config.lr:g}."
    )


def _scores(trained: Score, validated: Score) -> dict[str, float]:
    return {
        "train_loss": trained.loss,
        "train_accuracy": trained.accuracy,
        "train_samples": trained.samples,
        "val_loss": validated.loss,
        "val_accuracy": validated.accuracy,
        "val_samples": validated.samples,
        "samples_per_sec": trained.speed,
    }


def _description(config: Config, setup: Setup) -> dict[str, Any]:
    """What it takes to use the weights without the data."""
    return {
        "model": config.model,
        "shape": setup.train.shape,
        "classes": setup.train.classes,
        "first_label": setup.train.first_label,
        "mean": setup.mean,
        "std": setup.std,
    }
