"""What a run prints: a bar on a terminal, and MXNet's Speedometer lines anywhere else."""

import sys
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm


@dataclass(frozen=True)
class Score:
    """Means over `samples` samples of all ranks, which took `seconds`."""

    loss: float
    accuracy: float
    samples: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.samples / self.seconds


class Progress:
    """Prints nothing: the choice of every rank but the first. Epochs count from 0, as in MXNet."""

    def say(self, text: str) -> None:
        """A line for the user, outside any epoch."""

    def start(self, epoch: int, batches: int) -> None:
        """An epoch begins."""

    def step(self) -> None:
        """A batch is done."""

    def window(self, epoch: int, first: int, last: int, score: Score) -> None:
        """The batches from `first` up to `last` scored `score`."""

    def finish(self, epoch: int, train: Score, validation: Score) -> None:
        """An epoch and its validation are done."""

    def close(self) -> None:
        """The run is over, perhaps in mid-epoch."""


class Lines(Progress):
    """The format that MXNet's log parsers read. Speed counts the samples of all ranks."""

    def say(self, text: str) -> None:
        print(text, flush=True)

    def window(self, epoch: int, first: int, last: int, score: Score) -> None:
        self.say(
            f"Epoch[{epoch}] Batch [{first}-{last}]\tSpeed: {score.speed:.2f} samples/sec"
            f"\taccuracy={score.accuracy:f}\tcross-entropy={score.loss:f}"
        )

    def finish(self, epoch: int, train: Score, validation: Score) -> None:
        self.say(f"Epoch[{epoch}] Train-accuracy={train.accuracy:f}")
        self.say(f"Epoch[{epoch}] Train-cross-entropy={train.loss:f}")
        self.say(f"Epoch[{epoch}] Time cost={train.seconds:.3f}")
        self.say(f"Epoch[{epoch}] Validation-accuracy={validation.accuracy:f}")
        self.say(f"Epoch[{epoch}] Validation-cross-entropy={validation.loss:f}")


class Bar(Progress):
    """One bar an epoch, which gives way to a line with the epoch's result."""

    _bar: "tqdm[Any] | None" = None

    def say(self, text: str) -> None:
        print(text, flush=True)

    def start(self, epoch: int, batches: int) -> None:
        self._bar = tqdm(
            desc=f"Epoch {epoch}", total=batches, unit="batch", leave=False, file=sys.stdout
        )

    def step(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def window(self, epoch: int, first: int, last: int, score: Score) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {score.loss:.3f}", refresh=False)

    def finish(self, epoch: int, train: Score, validation: Score) -> None:
        self.close()
        self.say(
            f"Epoch {epoch}: loss {train.loss:.3f}, accuracy {train.accuracy:.1%}, "
            f"validation {validation.accuracy:.1%}, {train.speed:,.0f} samples/s"
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def for_rank(rank: int) -> Progress:
    """The display that suits this rank and its standard output."""
    if rank != 0:
        return Progress()
    return Bar() if sys.stdout.isatty() else Lines()
