"""A whole run: start the workers if no launcher has, set up, train, and record the result."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

import gradwire
from gradwire.comm import team
from gradwire.cores import cores
from gradwire.data.finding import find
from gradwire.errors import UsageError, escaped
from gradwire.launch import launch
from gradwire.train import output, projecting, recipe, records, resuming
from gradwire.train.checkpoint import Checkpoint
from gradwire.train.config import LASTING, Config, flag, is_factory, resumed
from gradwire.train.course import Course, Place
from gradwire.train.feed import Feed
from gradwire.train.loop import Trainer
from gradwire.train.progress import for_rank
from gradwire.train.setup import Setup, prepare, uses_cuda
from gradwire.train.watching import Watcher
from gradwire.world import World, launched

# Time for the workers to finish a step and write a checkpoint, once they are told to stop.
_GRACE_SECONDS = 120.0
_MOST_LOADERS = 8


def start(flags: Mapping[str, Any], worker_argv: Sequence[str]) -> None:
    """Train in this process, or in local workers that each run `worker_argv`."""
    config = Config(**flags)
    workers = config.workers or (torch.cuda.device_count() if uses_cuda(config) else 2)
    if launched() or workers == 1:
        return train(flags)
    # What is quick to check is refused here, before the seconds that workers take to start.
    uses_cuda(config)
    if not config.resume:
        config.check_workers(workers)
    if config.out is not None:
        output.check_usable(config.out, may_hold_run=config.resume or config.overwrite)
    for path in (config.data, config.val_data):
        if path is not None and not is_factory(path):
            find(path, least_classes=1, languages=config.languages)
    launch(worker_argv, workers, grace=_GRACE_SECONDS)


def train(flags: Mapping[str, Any]) -> None:
    """Do this rank's part of the run. Only rank 0 prints and writes."""
    world, config = gradwire.init(), Config(**flags)
    team.share_cores()
    agents = team.gather(resuming.agent())
    saved = resuming.find(config, world.rank, agents)
    with team.together():
        config = resumed(flags, saved.run["config"]) if saved else config
        config.check_workers(world.size)
        if config.tensorboard and world.rank == 0:
            records.tensorboard_writer()
        device = world.device if uses_cuda(config) else torch.device("cpu")
        setup = prepare(config, device)
        config, task = setup.config, setup.task
        data = [len(task.train), len(task.validation), task.checksum]
        plan, place = _plan(setup, saved, data)
        optimizer = plan.build(setup.model.parameters())
        if saved:
            saved.restore(setup.model, optimizer)
    shared = {
        flag(name): getattr(config, name) for name in (*LASTING, "epochs", "checkpoint_steps")
    }
    team.require_same({**shared, "whether they have --out": bool(config.out), "their data": data})
    # The checkpoint's copy of the model must not stay in memory.
    resuming_run, exchange, saved = saved is not None, saved.exchange if saved else {}, None

    loaders = count_loaders(setup, device) if config.loaders is None else config.loaders
    feed = Feed(task, device, pieces=config.accumulate, loaders=loaders, seed=config.seed)
    trainer = Trainer(setup, plan, optimizer, world, feed, exchange)
    del exchange
    with ExitStack() as stack:
        progress, folder = stack.enter_context(closing(for_rank(world.rank))), None
        # The folder is taken last, so that a run which cannot start leaves it as it was.
        with team.together():
            if config.out is not None and world.rank == 0:
                folder = stack.enter_context(closing(output.RunFolder(config.out)))
                _make_ready(folder, config, place if resuming_run else None)
        progress.say(f"{_introduction(setup, world, device)}\n{plan.describe(config)}")
        if resuming_run:
            progress.say(f"Resuming after step {place.step:,} of {plan.steps:,}.")
        elif config.resume:
            progress.say(f"{escaped(config.out)} has no checkpoint yet, so the run starts anew.")
        identity = {"config": config.stored(), "recipe": asdict(plan), "data": data}
        classes, watcher = task.facts.get("classes"), None
        if world.rank == 0:
            known = {
                "workers": world.size,
                "classes": classes,
                "majority_share": task.majority_share,
            }
            stated = {name: value for name, value in known.items() if value}
            watcher = Watcher(
                progress.say, lambda: trainer.optimizer.findings, stated, folder, place.step
            )
            stack.enter_context(watcher)
        Course(
            config=config,
            recipe=plan,
            trainer=trainer,
            progress=progress,
            folder=folder,
            watcher=watcher,
            identity={**identity, "agents": agents},
            place=place,
            rank=world.rank,
        ).run()
        trainer.optimizer.synchronize()
        if config.mirror != "off":
            # A resumed run may have had no step left, and so has no report.
            with suppress(UsageError):
                progress.say(str(gradwire.memory.report(setup.model)))
        progress.say(
            f"Finished {place.step:,} steps in {place.seconds:.1f} s: "
            f"{place.scores['val_accuracy']:.2%} correct on {place.scores['val_samples']:,} "
            f"validation {task.noun}."
        )
        with team.together():
            if folder is not None:
                folder.save_model(setup.model, {"model": config.model, **task.description})
                where = {"workers": world.size, "device": device.type, "classes": classes}
                summary = {**config.stored(), **asdict(plan), **where, "seconds": place.seconds}
                folder.save_summary(summary | place.scores)
                progress.say(f"The model, its metrics and a summary are in {escaped(config.out)}.")
        if watcher is not None:
            watcher.conclude()


def count_loaders(setup: Setup, device: torch.device) -> int:
    threads = torch.get_num_threads()
    if device.type == "cuda":
        return min(_MOST_LOADERS, max(2, len(cores()) // torch.cuda.device_count()))
    # A loader has no core of its own beside a single thread, so it would only add copies.
    return min(_MOST_LOADERS, -(-threads // 4)) if setup.task.slow_to_load and threads > 1 else 0


def _plan(setup: Setup, saved: Checkpoint | None, data: list[int]) -> tuple[recipe.Recipe, Place]:
    config = setup.config
    plan = recipe.choose(config, len(setup.task.train), projecting.gain(setup.model, config))
    if saved is None:
        return plan, Place()
    if saved.run["data"] != data:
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


def _make_ready(folder: output.RunFolder, config: Config, place: Place | None) -> None:
    if place is not None:
        folder.rewind(place.metrics_bytes)
    elif config.overwrite:
        folder.clear()
    else:
        # Another run may have come and gone since the first look.
        output.check_usable(folder.path, may_hold_run=False)


def _introduction(setup: Setup, world: World, device: torch.device) -> str:
    config, task = setup.config, setup.task
    workers = "1 worker" if world.size == 1 else f"{world.size} workers"
    held_out = task.validation.dataset is task.train.dataset
    share = task.majority_share
    uneven = share is not None and share > 1.2 / task.facts["classes"]
    baseline = f"\nMost frequent class: {share:.2%} of the validation set." if uneven else ""
    return (
        f"Training {config.model} on {escaped(config.data or 'a sample of Fashion-MNIST')} "
        f"with {workers} ({device.type}).\n"
        f"{len(task.train):,} training and {len(task.validation):,} "
        f"{'held-out' if held_out else 'validation'} {task.noun}; {task.note}."
        f"{projecting.note(setup.model)}{baseline}"
    )
