"""The harness of every benchmark: contenders take turns, and ratios pair their times by round.

A machine's speed drifts. Contenders therefore run in short turns, in a new order each round, and
each ratio is taken within a round. This module does not import torch.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")
LEAST_ROUNDS = 3
# Two-sided 95% points of Student's t for 1 to 4 degrees of freedom.
_T_FEW = (12.706, 4.303, 3.182, 2.776)

#: Does a contender's work once, and returns the seconds that count.
Turn = Callable[[], float]


def interleave(
    turns: Mapping[str, Callable[[], _T]],
    seconds: float,
    *,
    warm_up: bool = False,
    limit: float = math.inf,
    agree: Callable[[float], float] = float,
) -> dict[str, list[_T]]:
    """What each turn returned in each round. Rounds go on while another fits into `seconds`.

    There are at least three rounds, or two if a third would pass `limit` seconds. With `warm_up`,
    an uncounted round comes first. `agree` makes the elapsed time the same number on all ranks.
    """
    started, shuffler = time.monotonic(), random.Random(0)
    for turn in turns.values() if warm_up else ():
        turn()
    results: dict[str, list[_T]] = {name: [] for name in turns}
    rounds, elapsed = 0, agree(time.monotonic() - started)
    while True:
        for name in shuffler.sample(list(turns), len(turns)):
            results[name].append(turns[name]())
        rounds, before, elapsed = rounds + 1, elapsed, agree(time.monotonic() - started)
        after_next = elapsed + (elapsed - before)
        if rounds >= 2 and after_next > (seconds if rounds >= LEAST_ROUNDS else limit):
            return results


def timed(work: Callable[[], object], repeats: int = 1) -> float:
    """The seconds of one call, as the mean of `repeats`."""
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


@dataclass(frozen=True)
class Ratio:
    """A ratio of times, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f}-{self.high:.3f})"


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The geometric mean of `above` over `below`, which are times in the same two or more rounds.

    Pairing cancels whatever slowed a whole round, and logarithms treat 2 and 1/2 alike.
    """
    logs = [math.log(first / second) for first, second in zip(above, below, strict=True)]
    mean = statistics.fmean(logs)
    margin = _t95(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def _t95(freedom: int) -> float:
    if freedom <= len(_T_FEW):
        return _T_FEW[freedom - 1]
    # The Cornish-Fisher expansion about the normal, within 0.1% from here on.
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


@dataclass(frozen=True, kw_only=True)
class PairedTimes:
    """Each contender's seconds by round. `ratios` pairs the names whose times are divided."""

    title: str
    seconds: dict[str, list[float]]
    ratios: list[tuple[str, str]]

    def describe(self) -> str:
        rounds = len(next(iter(self.seconds.values())))
        lines = [f"{self.title}; {rounds} rounds", ""]
        width = max(map(len, self.seconds))
        for name, times in self.seconds.items():
            lines.append(f"{name:<{width}}  {1e3 * statistics.geometric_mean(times):9.2f} ms")
        lines += ["", "Ratios of times, with 95% intervals:"]
        for above, below in self.ratios:
            ratio = paired_ratio(self.seconds[above], self.seconds[below])
            lines.append(f"{above} / {below}: {ratio}")
        return "\n".join(lines)
