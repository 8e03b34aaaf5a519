"""Contenders that take turns in one process, and the table of their times."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from gradwire.bench import saved
from gradwire.bench.summary import paired_ratio

VERSION = 1
_LEAST_ROUNDS = 3

#: Does its work once, and returns the seconds that count.
Contender = Callable[[], float]


@dataclass(frozen=True, kw_only=True)
class Heat:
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
            lines.append(f"{above} / {below}: {ratio.value:.3f} ({ratio.low:.3f}-{ratio.high:.3f})")
        return "\n".join(lines)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(contenders: Mapping[str, Contender], seconds: float) -> dict[str, list[float]]:
    """After a round to warm up, each round starts with the next contender."""
    deadline, names = time.monotonic() + seconds, list(contenders)
    for contender in contenders.values():
        contender()
    times: dict[str, list[float]] = {name: [] for name in names}
    while len(times[names[0]]) < _LEAST_ROUNDS or time.monotonic() < deadline:
        for name in names:
            times[name].append(contenders[name]())
        names.append(names.pop(0))
    return times


def save(path: Path, heats: Sequence[Heat]) -> None:
    saved.save(path, {"kind": "projections", "version": VERSION, "heats": list(map(asdict, heats))})
