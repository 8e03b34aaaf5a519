"""One rank's run: the state that a checkpoint restores, and the loop over epochs."""

import math
import signal
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import torch

import gradwire
from gradwire import world
from gradwire.comm import team
from gradwire.errors import GradwireError, PeerError, UsageError, escaped
from gradwire.findings import finding
from gradwire.launch import WorkerError
from gradwire.optimizer import strategy_of
from gradwire.subspace.module import Subspace
from gradwire.train import checkpoint, recipe
from gradwire.train.checkpoint import Checkpoint, CheckpointTrigger
from gradwire.train.config import LASTING, Config, flag
from gradwire.train.folder import RunFolder
from gradwire.train.live_doctor import LiveDoctor
from gradwire.train.metrics import RunningMeans, Totals
from gradwire.train.progress import Progress, count_of_workers
from gradwire.train.setup import prepare
from gradwire.train.trainer import Trainer


@dataclass
class Position:
    """How far a run has come. With every batch of `epoch` done, its validation is next."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    seconds: float = 0.0
    #: The time and the totals of this epoch's training so far.
    epoch_seconds: float = 0.0
    totals: Totals | None = None
    #: The last epoch's results.
    scores: dict[str, Any] = field(default_factory=dict)
    metrics_bytes: int = 0


class Session:
    """One rank's data, model, optimizer and position, new or from a checkpoint.

    Making one needs no other rank. `agents` are the torchrun processes that may restart the run.
    """

    trainer: Trainer

    def __init__(
        self,
        config: Config,
        saved: Checkpoint | None,
        device: torch.device,
        agents: list[int | None],
    ) -> None:
        self.setup, self._agents = prepare(config, device), agents
        self.config, self.model, self.task = self.setup.config, self.setup.model, self.setup.task
        self.recipe, self.position = self._plan(saved)
        self._optimizer = self.recipe.build(self.model.parameters())
        self.resumed, self._exchange = saved is not None, saved.exchange if saved else {}
        if saved:
            saved.restore(self.model, self._optimizer)
        self.trigger = CheckpointTrigger(config.checkpoint_seconds) if config.out else None

    def settings(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        names = (*LASTING, "epochs", "checkpoint_steps", "balance")
        flags = {flag(name): getattr(self.config, name) for name in names}
        data = self.task.fingerprint()
        return {**flags, "whether they have --out": bool(self.config.out), "their data": data}

    def make_trainer(self) -> None:
        """Unless the run is elastic, this is a collective call."""
        exchange, self._exchange = self._exchange, {}
        self.trainer = Trainer(self.setup, self.recipe, self._optimizer, exchange)

    def introduce(self, progress: Progress) -> None:
        """Say what is about to be trained, and how."""
        config, task, model = self.config, self.task, self.model
        held_out = task.validation.dataset is task.train.dataset
        lines = [
            f"Training {config.model} on {escaped(config.data or 'a sample of Fashion-MNIST')} "
            f"with {count_of_workers()} ({self.setup.device.type}).",
            f"{len(task.train):,} training and {len(task.validation):,} "
            f"{'held-out' if held_out else 'validation'} {task.noun}; {task.note}.",
        ]
        if isinstance(model, Subspace):
            directions = f"{model.dim:,} random directions among {model.size:,} weights"
            lines.append(f"Subspace: {directions} ({model.projection}).")
        if task.majority_share and task.majority_share > 1.2 / task.facts["classes"]:
            lines.append(f"Most frequent class: {task.majority_share:.2%} of the validation set.")
        lines.append(self.recipe.describe(config))
        if self.resumed:
            lines.append(f"Resuming after step {self.position.step:,} of {self.recipe.steps:,}.")
        elif config.resume:
            lines.append(f"{escaped(config.out)} has no checkpoint yet, so the run starts anew.")
        progress.say("\n".join(lines))

    def save_checkpoint(self, folder: RunFolder) -> None:
        self.position.metrics_bytes = folder.metrics_bytes()
        run = {
            "config": self.config.stored(),
            "recipe": asdict(self.recipe),
            "data": self.task.fingerprint(),
            "agents": self._agents,
            "place": asdict(self.position),
        }
        folder.save_checkpoint(checkpoint.encode(run, self.model, self.trainer.optimizer))

    def finish(self, progress: Progress, folder: RunFolder | None) -> None:
        """Report the result, and write the model and the summary. This is a collective call."""
        config, task, position = self.config, self.task, self.position
        self.trainer.optimizer.synchronize()
        if config.mirror != "off":
            # A resumed run may have had no step left, and so has no report.
            with suppress(UsageError):
                progress.say(str(gradwire.memory.report(self.model)))
        progress.say(
            f"Finished {position.step:,} steps in {position.seconds:.1f} s: "
            f"{position.scores['val_accuracy']:.2%} correct on {position.scores['val_samples']:,} "
            f"validation {task.noun}."
        )
        with team.together():
            if folder is not None:
                folder.save_model(self.model, {"model": config.model, **task.description})
                summary = config.stored() | asdict(self.recipe)
                summary |= {"workers": world.place()[1], "device": self.setup.device.type}
                summary |= {"classes": task.facts.get("classes"), "seconds": position.seconds}
                folder.save_summary(summary | position.scores)
                progress.say(f"The model, its metrics and a summary are in {escaped(config.out)}.")

    def _plan(self, saved: Checkpoint | None) -> tuple[recipe.Recipe, Position]:
        config = self.config
        plan = recipe.choose(config, len(self.task.train), self.model)
        if saved is None:
            return plan, Position()
        if saved.run["data"] != self.task.fingerprint():
            raise UsageError(
                f"The data differs from that of the run in {config.out}. "
                "Name the same data with --data and --val-data, or choose another --out."
            )
        position = Position(**saved.run["place"])
        if position.step > plan.steps:
            raise UsageError(
                f"The run in {config.out} is past epoch {config.epochs} already. Raise --epochs."
            )
        # The stored recipe holds even if this release would choose another.
        return replace(recipe.Recipe(**saved.run["recipe"]), steps=plan.steps), position


class ElasticRunState(Protocol):
    """What an elastic run keeps from one generation of ranks to the next."""

    running: RunningMeans
    started: bool
    save_soon: bool

    def share_metrics(self) -> None: ...


class EpochLoop:
    """Trains and validates a session to its end, with checkpoints, until a signal stops it.

    Only rank 0 has a `folder`. An elastic run makes a new loop for each generation of ranks.
    """

    def __init__(
        self,
        session: Session,
        progress: Progress,
        folder: RunFolder | None,
        elastic: ElasticRunState | None = None,
    ) -> None:
        self._session, self._progress, self._folder = session, progress, folder
        self._config, self._position = session.config, session.position
        self._trainer, self._trigger, self._elastic = session.trainer, session.trigger, elastic
        self._batches = session.recipe.steps // session.config.epochs
        #: This rank's metrics that are not yet in the position's totals.
        self._running = elastic.running if elastic else RunningMeans()
        self._doctor: LiveDoctor | None = None
        self._clock = time.perf_counter()

    def run(self) -> None:
        task, optimizer, (rank, size) = self._session.task, self._trainer.optimizer, world.place()
        with ExitStack() as stack:
            if rank == 0:
                known = {"workers": size, "classes": task.facts.get("classes")}
                known["majority_share"] = task.majority_share
                stated = {name: value for name, value in known.items() if value}
                say, step = self._progress.say, self._position.step
                doctor = LiveDoctor(say, lambda: optimizer.findings, stated, self._folder, step)
                self._doctor = stack.enter_context(doctor)
            try:
                self._run_epochs()
            except PeerError:
                if self._elastic and self._trigger and self._trigger.own_signal:
                    raise _stopped(self._trigger.own_signal) from None
                raise
            self._session.finish(self._progress, self._folder)
            if self._doctor is not None:
                self._doctor.conclude()

    def _run_epochs(self) -> None:
        config, position, elastic = self._config, self._position, self._elastic
        with ExitStack() as stack:
            if self._trigger:
                stack.enter_context(self._trigger)
            # After a fault, some tensors' state is a step ahead until that step is made again.
            if not (elastic and elastic.started):
                self._save()
            if elastic:
                elastic.started = True
            self._meter = stack.enter_context(
                gradwire.Speedometer(
                    config.out, tensorboard=config.tensorboard, quiet=True, step=position.step
                )
            )
            while position.epoch < config.epochs:
                self._train()
                self._validate()
                self._save()

    def _train(self) -> None:
        config, position, meter = self._config, self._position, self._meter
        self._progress.start(position.epoch, position.batch, self._batches)
        meter.start_epoch(position.epoch, position.batch)
        self._lap()
        with closing(self._trainer.train(position.epoch, position.batch, position.step)) as steps:
            for metrics, weight in steps:
                means, lr = metrics.means(), self._session.recipe.rate(position.step)
                self._running.add(metrics.samples, weight, means)
                reading = meter.update(metrics.samples, weight=weight, lr=lr, **means)
                self._report(reading)
                position.batch += 1
                position.step += 1
                position.epoch_seconds += self._lap()
                self._progress.step()
                every = config.checkpoint_steps
                due = every is not None and position.step % every == 0
                # A poll waits for all ranks, so those that step apart poll only when they meet.
                if due or reading or not (self._trainer.asynchronous or config.local_steps):
                    self._poll(due=due)
        self._report(meter.flush())

    def _validate(self) -> None:
        position, validation = self._position, RunningMeans()
        with closing(self._trainer.validate(validation)) as batches:
            for _ in batches:
                self._poll(due=False)
        position.scores = scores = {"samples_per_sec": 0.0}
        for name, whole in (("train", self._pool()), ("val", validation.over_ranks())):
            values = {**whole.means(), "samples": whole.samples}
            scores |= {f"{name}_{key}": value for key, value in values.items()}
        scores["samples_per_sec"] = scores["train_samples"] / position.epoch_seconds
        record = {"lr": self._session.recipe.rate(position.step - self._batches), **scores}
        self._meter.log("epoch", **record)
        self._progress.finish(position.epoch, scores, position.epoch_seconds)
        if self._doctor is not None:
            where = {"kind": "epoch", "epoch": position.epoch, "step": position.step}
            self._doctor.add(where | record)
        if position.epoch + 1 == self._config.epochs:
            # No later loss would show that the very last step has diverged.
            self._require_finite(scores["val_loss"])
        if self._elastic:
            self._elastic.share_metrics()
        position.epoch += 1
        position.batch, position.epoch_seconds, position.totals = 0, 0.0, None
        self._lap()

    def _pool(self) -> RunningMeans:
        """Add all ranks' new metrics to the epoch's totals, and return those."""
        parts = [self._position.totals, *team.gather(self._running.totals())]
        whole = RunningMeans.of(filter(None, parts))
        self._position.totals = whole.totals()
        self._running.clear()
        return whole

    def _report(self, reading: dict[str, Any] | None) -> None:
        if reading is None:
            return
        self._progress.reading(reading)
        if self._doctor is not None:
            self._doctor.add(reading)
        self._require_finite(reading["loss"])
        if self._elastic:
            self._pool()
            self._elastic.share_metrics()

    def _poll(self, *, due: bool) -> None:
        """Save if a checkpoint is `due` or any rank asks for one, and stop after a signal."""
        if not self._trigger:
            return
        vote = self._trigger.poll()
        if vote.signal:
            self._report(self._meter.flush())
        if vote.signal or vote.due or due or (self._elastic and self._elastic.save_soon):
            self._save()
        # In an elastic run, only the ranks that got the signal leave.
        if vote.signal and (self._trigger.own_signal or not self._elastic):
            self._progress.close()
            self._progress.say(f"Saved step {self._position.step:,}. Add --resume to go on.")
            raise _stopped(vote.signal)

    def _save(self) -> None:
        """Write a checkpoint. All ranks wait, since a launcher ends the job when one exits."""
        if not self._trigger:
            return
        self._pool()
        self._lap()
        strategy_of(self._trainer.optimizer).gather_state()
        self._trainer.optimizer.synchronize()
        # Weights that have diverged must not replace the last good ones.
        if not all(param.detach().isfinite().all() for param in self._session.model.parameters()):
            self._require_finite(math.nan)
        with team.together():
            if self._folder is not None:
                self._session.save_checkpoint(self._folder)
        self._trigger.saved()
        if self._elastic:
            self._elastic.save_soon = False

    def _lap(self) -> float:
        """The seconds since the last call, which are added to the run's time."""
        before, self._clock = self._clock, time.perf_counter()
        self._position.seconds += self._clock - before
        return self._clock - before

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            problem = f"The loss is {loss}: training has diverged."
            if self._doctor is not None:
                self._progress.close()
                self._doctor.conclude(finding("nan", "error", problem))
            raise GradwireError(f"{problem} Lower --lr.")


def _stopped(number: int) -> WorkerError:
    return WorkerError(f"gradwire: stopped by {signal.Signals(number).name}", 128 + number)
