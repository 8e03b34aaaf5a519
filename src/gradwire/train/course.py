"""A run from its place to its end: epochs, readings, checkpoints, and stopping on a signal."""

import math
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import gradwire
from gradwire.comm import team
from gradwire.errors import GradwireError, PeerError
from gradwire.findings import finding
from gradwire.launch import WorkerError
from gradwire.optimizer import strategy_of
from gradwire.train import checkpoint
from gradwire.train.alarm import Alarm
from gradwire.train.config import Config
from gradwire.train.loop import Trainer
from gradwire.train.output import RunFolder
from gradwire.train.progress import Progress
from gradwire.train.recipe import Recipe
from gradwire.train.tally import Tally, Totals
from gradwire.train.watching import Watcher


@dataclass
class Place:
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


class Relay(Protocol):
    """What an elastic run keeps from one generation of ranks to the next."""

    tally: Tally
    begun: bool
    save_soon: bool

    def share_metrics(self) -> None: ...


@dataclass(kw_only=True)
class Course:
    """Only rank 0 has a `folder` and a `watcher`. `identity` goes into each checkpoint."""

    config: Config
    recipe: Recipe
    trainer: Trainer
    progress: Progress
    folder: RunFolder | None
    watcher: Watcher | None
    alarm: Alarm | None
    identity: dict[str, Any]
    place: Place
    relay: Relay | None

    def run(self) -> None:
        try:
            self._run()
        except PeerError:
            if self.relay and self.alarm and self.alarm.own_signal:
                raise _stopped(self.alarm.own_signal) from None
            raise

    def _run(self) -> None:
        config, place, relay = self.config, self.place, self.relay
        self._batches = self.recipe.steps // config.epochs
        #: This rank's part of what is not yet in the place's totals.
        self._tally = relay.tally if relay else Tally()
        self._clock = time.perf_counter()
        with ExitStack() as stack:
            if self.alarm:
                stack.enter_context(self.alarm)
            # After a fault, some tensors' state is a step ahead until that step is made again.
            if not (relay and relay.begun):
                self._save()
            if relay:
                relay.begun = True
            self._meter = stack.enter_context(
                gradwire.Speedometer(
                    config.out, tensorboard=config.tensorboard, quiet=True, step=place.step
                )
            )
            while place.epoch < config.epochs:
                self._train()
                self._validate()
                self._save()

    def _train(self) -> None:
        place, meter = self.place, self._meter
        self.progress.start(place.epoch, place.batch, self._batches)
        meter.start_epoch(place.epoch, place.batch)
        self._lap()
        with closing(self.trainer.train(place.epoch, place.batch, place.step)) as steps:
            for tally, weight in steps:
                means, lr = tally.means(), self.recipe.rate(place.step)
                self._tally.add(tally.samples, weight, means)
                reading = meter.update(tally.samples, weight=weight, lr=lr, **means)
                self._show(reading)
                place.batch += 1
                place.step += 1
                place.epoch_seconds += self._lap()
                self.progress.step()
                every = self.config.checkpoint_steps
                due = every is not None and place.step % every == 0
                # Workers that step apart meet only where they must.
                if due or reading or not (self.trainer.asynchronous or self.config.local_steps):
                    self._heed(due=due)
        self._show(meter.flush())

    def _validate(self) -> None:
        place, tally = self.place, Tally()
        with closing(self.trainer.validate(tally)) as batches:
            for _ in batches:
                self._heed(due=False)
        place.scores = {"samples_per_sec": 0.0}
        wholes = {"train": self._pool(), "val": Tally.of(team.gather(tally.totals()))}
        for name, whole in wholes.items():
            values = {**whole.means(), "samples": whole.samples}
            place.scores |= {f"{name}_{key}": value for key, value in values.items()}
        place.scores["samples_per_sec"] = place.scores["train_samples"] / place.epoch_seconds
        scores = {"lr": self.recipe.rate(place.step - self._batches), **place.scores}
        self._meter.log(**scores)
        self.progress.finish(place.epoch, place.scores, place.epoch_seconds)
        self._watch({"kind": "epoch", "epoch": place.epoch, "step": place.step, **scores})
        if place.epoch + 1 == self.config.epochs:
            # No later loss would show that the very last step has diverged.
            self._require_finite(place.scores["val_loss"])
        if self.relay:
            self.relay.share_metrics()
        place.epoch, place.batch, place.epoch_seconds, place.totals = place.epoch + 1, 0, 0.0, None
        self._lap()

    def _pool(self) -> Tally:
        """The epoch's totals so far, over all ranks."""
        parts = [self.place.totals, *team.gather(self._tally.totals())]
        whole = Tally.of(filter(None, parts))
        self.place.totals = whole.totals()
        self._tally.clear()
        return whole

    def _show(self, reading: dict[str, Any] | None) -> None:
        if reading is not None:
            self.progress.reading(reading)
            self._watch(reading)
            self._require_finite(reading["loss"])
            if self.relay:
                self._pool()
                self.relay.share_metrics()

    def _watch(self, record: dict[str, Any]) -> None:
        if self.watcher is not None:
            self.watcher.add(record)

    def _heed(self, *, due: bool) -> None:
        if not self.alarm:
            return
        call = self.alarm.poll()
        if call.signal:
            self._show(self._meter.flush())
        if call.signal or call.due or due or (self.relay and self.relay.save_soon):
            self._save()
        # In an elastic run, only the ranks that got the signal leave.
        if call.signal and (self.alarm.own_signal or not self.relay):
            self.progress.close()
            self.progress.say(f"Saved step {self.place.step:,}. Add --resume to go on.")
            raise _stopped(call.signal)

    def _save(self) -> None:
        """All ranks wait for it: a launcher ends the whole job as soon as one rank exits."""
        if not self.alarm:
            return
        model, optimizer = self.trainer.model, self.trainer.optimizer
        self._pool()
        self._lap()
        strategy_of(optimizer).gather_state()
        optimizer.synchronize()
        # Weights that have diverged must not replace the last good ones.
        if not all(param.detach().isfinite().all() for param in model.parameters()):
            self._require_finite(math.nan)
        with team.together():
            if self.folder is not None:
                self.place.metrics_bytes = self.folder.metrics_bytes()
                run = {**self.identity, "place": asdict(self.place)}
                self.folder.save_checkpoint(checkpoint.encode(run, model, optimizer))
        self.alarm.saved()
        if self.relay:
            self.relay.save_soon = False

    def _lap(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        self.place.seconds += self._clock - before
        return self._clock - before

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            problem = f"The loss is {loss}: training has diverged."
            if self.watcher is not None:
                self.progress.close()
                self.watcher.conclude(finding("nan", "error", problem))
            raise GradwireError(f"{problem} Lower --lr.")


def _stopped(number: int) -> WorkerError:
    return WorkerError(f"gradwire: stopped by {signal.Signals(number).name}", 128 + number)
