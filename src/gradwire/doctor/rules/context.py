"""What all rules need to know about a run: its main curves, and what guessing would score."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gradwire.doctor.rules import levels
from gradwire.doctor.run import Curve, Floats, Run

# Any level is near 1/k or ln(k) for some k, so only the counts of well-known sets are inferred.
_COMMON = (2, 3, 4, 5, 10, 20, 100, 200, 1000)
# A long, exact plateau is evidence enough for these too.
_SMALL = (6, 7, 8, 9, 11, 12, 15, 16, 26, 43, 47, 50, 62, 101, 102, 120, 256, 365, 400)
_VOCABULARIES = (10000, 30522, 32000, 50257, 128256, 151936)
# Between networks that compete, and in reinforcement learning, the loss is not meant to fall.
_CONTEST = re.compile(
    r"(?:^|[ _])(?:d|g|disc\w*|gen|generator|adv\w*|policy|critic|actor|pg|ppo|vf|td|qf?\d?)"
    r"(?:$|[ _])|value[ _]loss"
)


@dataclass(frozen=True)
class Classes:
    """The number of classes, and how it is known."""

    count: int
    #: How the count is known, to follow "10 classes, ".
    reason: str
    inferred: bool = False
    #: False if only the first loss suggests it, since a pretrained model can start at any loss.
    firm: bool = True


def near_chance(accuracy: float, classes: int) -> bool:
    """Whether guessing could score this, given that classes are seldom even and sets are finite."""
    chance = 1 / classes
    return 0.6 * chance - 0.002 <= accuracy <= chance + min(0.03, max(0.2 * chance, 0.003))


class Context:
    """A run, with what several rules derive from it."""

    def __init__(self, run: Run, classes: int | None, majority_share: float | None = None) -> None:
        self.run, self._given = run, classes
        self.majority_share = majority_share or run.majority_share
        self.loss, self.val_loss = self._loss("train"), self._loss("val")
        self.accuracy = run.curve("val_accuracy", "train_accuracy", least=2)
        self._in_bits = run.format == "fairseq" and "train_loss" in run.series
        labels = [series.label for series in run.other_losses]
        main = [self.loss.series.label] if self.loss else []
        contested = [label for label in (*main, *labels) if _CONTEST.search(label)]
        #: Whether the loss is one that training should bring down.
        self.descends = not (contested and (contested[0] in main or len(contested) > 1))
        self.descends &= "reward" not in run.series

    def _loss(self, side: str) -> Curve | None:
        if loss := self.run.curve(f"{side}_loss"):
            return loss
        perplexity = self.run.curve(f"{side}_perplexity")
        if perplexity and perplexity.value.min() >= 1:
            return replace(perplexity, value=np.log(perplexity.value))
        return None

    @property
    def uniform_loss(self) -> float | None:
        """The loss of equal odds for all classes."""
        return self._uniform(self.classes.count) if self.classes else None

    def _uniform(self, classes: int) -> float:
        return math.log2(classes) if self._in_bits else math.log(classes)

    def _formula(self, classes: int) -> str:
        return f"{'log2' if self._in_bits else 'ln'}({classes}) = {self._uniform(classes):.3f}"

    @cached_property
    def warming_up(self) -> bool:
        """Whether the learning rate is still climbing when the log ends."""
        run, rate = self.run, self.run.curve("lr", least=2)
        if not rate:
            stated = 0 < run.steps < run.warmup_steps or 0 < run.epochs <= run.warmup_epochs
            return run.from_start and stated
        return bool(rate.value[-1] >= rate.value.max() > 1.3 * rate.value[len(rate) // 2 - 1])

    def long_enough(self) -> bool:
        """Whether a sound run would have left chance by now. Many classes take longer."""
        run, many = self.run, self.classes is not None and self.classes.count >= 100
        if run.steps and run.steps < (100 if many else 20):
            return False
        if self.warming_up and run.epochs < 6 and run.steps < 5000:
            return False
        late = not run.from_start and run.unit != "reading"
        return run.epochs >= 3 or run.steps >= (1000 if many else 300) or late

    @cached_property
    def classes(self) -> Classes | None:
        if self._given:
            return Classes(self._given, "as given")
        if self.run.classes:
            return Classes(self.run.classes, "as the log says")
        if not self.descends:
            return self._from_accuracy()
        return self._from_plateau() or self._from_accuracy() or self._from_first_loss()

    def _from_plateau(self) -> Classes | None:
        """A loss that rests at ln(k), at the end or at the start."""
        loss = self.loss or self.val_loss
        if not loss or len(loss) < 3:
            return None
        third = max(2, len(loss) // 3)
        for part in (loss.value[-third:], loss.value[:third]):
            level = float(np.median(part))
            spread = float(np.median(abs(part - level))) / (abs(level) or 1)
            # A language model also falls from far above, and may level off near ln(10). So unless
            # the run is seen to begin near there, or has an accuracy, the plateau must be exact.
            begins = self.run.from_start and loss.value[0] < 2 * level
            loose = begins or self.accuracy is not None
            whole = abs(float(np.median(loss.value)) - level) < 0.002 * abs(level)
            rare = (*_SMALL, *_VOCABULARIES) if begins and whole and spread < 0.001 else ()
            for count in (*_COMMON, *rare) if spread < (0.02 if loose else 0.001) else ():
                tolerance = 0.01 if loose and count in _COMMON else 0.002
                if abs(level / self._uniform(count) - 1) < tolerance:
                    reason = f"since the loss stays near {self._formula(count)}"
                    return Classes(count, reason, True)
        return None

    def _from_accuracy(self) -> Classes | None:
        """An accuracy that starts or rests at 1/k."""
        for accuracy in filter(None, map(self.run.curve, ("val_accuracy", "train_accuracy"))):
            value = accuracy.value
            level = float(np.median(value))
            spread = float(np.ptp(levels.smooth(value, max(3, levels.window(len(value))))))
            rests = spread < 0.25 * level + 0.001
            for count in _COMMON:
                tolerance = 0.1 if count < 100 else 0.4
                # One evaluation says something only if it is chance to the last sample.
                resting = tolerance if len(value) > 1 else 1e-6 * (count >= 10)
                # Guessing among a few classes never scores far below its mean.
                guessable = count >= 10 or value.min() * count > 0.5
                if rests and guessable and abs(level * count - 1) < resting:
                    return Classes(count, f"since the accuracy stays near 1/{count}", True)
                if self._waits(value * count, count, tolerance):
                    return Classes(count, f"since the accuracy starts near 1/{count}", True)
        return None

    def _waits(self, times_chance: Floats, count: int, tolerance: float) -> bool:
        """Whether an accuracy stays at chance at first. Passing 1/2 or 1/3 once does not count."""
        first = times_chance[: 2 if count >= 10 else 4]
        if not self.run.from_start or len(times_chance) < 4 or abs(first - 1).max() >= tolerance:
            return False
        agrees = self.loss is None or 0.9 < self.loss.value[0] / self._uniform(count) < 1.2
        return agrees and bool(count >= 10 or np.ptp(first) < 0.04)

    def _from_first_loss(self) -> Classes | None:
        loss = self.loss
        if not loss or not self.run.from_start or "loss" not in loss.series.name:
            return None
        for count in (10, 100, 1000):
            if 0.99 < loss.value[0] / self._uniform(count) < 1.04:
                reason = f"since the first loss is near {self._formula(count)}"
                return Classes(count, reason, True, firm=False)
        return None
