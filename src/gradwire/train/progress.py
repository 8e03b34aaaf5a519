"""What a run prints: a bar on a terminal, and MXNet's Speedometer lines anywhere else."""

import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from gradwire import world
from gradwire.train.speedometer import line

Values = Mapping[str, Any]


class Progress:
    """A display that prints nothing, for ranks other than 0. Epochs count from 0, as in MXNet."""

    def say(self, text: str) -> None:
        """A line for the user."""

    def start(self, epoch: int, done: int, batches: int) -> None:
        """An epoch begins, or goes on."""

    def step(self) -> None:
        """A batch is done."""

    def reading(self, reading: Values) -> None:
        """The Speedometer has taken a reading."""

    def finish(self, epoch: int, scores: Values, seconds: float) -> None:
        """An epoch and its validation are done."""

    def close(self) -> None:
        """The run is over, perhaps in mid-epoch."""


class LogProgress(Progress):
    """Lines in the format that MXNet's log parsers read. Speed counts the samples of all ranks."""

    def say(self, text: str) -> None:
        print(text, flush=True)

    def reading(self, reading: Values) -> None:
        self.say(line(reading, {"accuracy": reading["accuracy"], "cross-entropy": reading["loss"]}))

    def finish(self, epoch: int, scores: Values, seconds: float) -> None:
        self.say(f"Epoch[{epoch}] Train-accuracy={scores['train_accuracy']:f}")
        self.say(f"Epoch[{epoch}] Train-cross-entropy={scores['train_loss']:f}")
        self.say(f"Epoch[{epoch}] Time cost={seconds:.3f}")
        self.say(f"Epoch[{epoch}] Validation-accuracy={scores['val_accuracy']:f}")
        self.say(f"Epoch[{epoch}] Validation-cross-entropy={scores['val_loss']:f}")


class BarProgress(LogProgress):
    """One bar an epoch, which gives way to a line with the epoch's result."""

    _bar: "tqdm[Any] | None" = None

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stdout)

    def start(self, epoch: int, done: int, batches: int) -> None:
        name = f"Epoch {epoch}"
        self._bar = tqdm(
            desc=name, initial=done, total=batches, unit="batch", leave=False, file=sys.stdout
        )

    def step(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def reading(self, reading: Values) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {reading['loss']:.3f}", refresh=False)

    def finish(self, epoch: int, scores: Values, seconds: float) -> None:
        self.close()
        self.say(
            f"Epoch {epoch}: loss {scores['train_loss']:.3f}, "
            f"accuracy {scores['train_accuracy']:.1%}, validation {scores['val_accuracy']:.1%}, "
            f"{scores['samples_per_sec']:,.0f} samples/s"
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def count_of_workers() -> str:
    size = world.place()[1]
    return "1 worker" if size == 1 else f"{size} workers"


def for_rank(rank: int) -> Progress:
    """The display that suits this rank and its standard output."""
    if rank != 0:
        return Progress()
    return BarProgress() if sys.stdout.isatty() else LogProgress()
