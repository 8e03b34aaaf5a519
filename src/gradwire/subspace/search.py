"""The search for the smallest subspace that solves a task, its log and its report.

The caller does the training. Accuracy rises with `dim`, apart from noise. So each seed's search
steps up or down until it has a `dim` on either side of the goal, and then bisects on a logarithmic
scale. Its path depends only on the accuracies, so it resumes by running again on the logged ones.
"""

import io
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from gradwire.errors import UsageError

#: The format of `search.json`.
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """A search's flags. Its goal is `share` of the direct accuracy."""

    seeds: int = 3
    share: float = 0.9
    tolerance: float = 0.1
    first_dim: int = 1000
    max_dim: int | None = None

    def __post_init__(self) -> None:
        for name in ("seeds", "first_dim", "max_dim"):
            if (count := getattr(self, name)) is not None and not 1 <= count < 2**31:
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(f"{flag} must be at least 1 and below 2**31, not {count}.")
        if not 0 < self.share <= 1:
            raise UsageError(f"--share must be above 0 and at most 1, as 0.9 is, not {self.share}.")
        if not 0 <= self.tolerance <= 1:
            raise UsageError(f"--tolerance must be from 0 to 1, as 0.1 is, not {self.tolerance}.")


@dataclass(frozen=True)
class Bracket:
    """One seed's result: the largest dim that missed the goal, and the smallest that reached it.

    `short` is 0 if none missed it, and `enough` is None if none reached it.
    """

    seed: int
    short: int
    enough: int | None


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """All seeds' result. `estimate` is their median `enough`, and `low` to `high` their range."""

    direct: float
    goal: float
    estimate: int | None
    low: int
    high: int | None
    brackets: list[Bracket]


#: The accuracy after training with a dim, or directly for None, and a seed.
Measure = Callable[[int | None, int], float]


def search(
    measure: Measure,
    options: SearchOptions,
    *,
    size: int,
    first_seed: int = 0,
    on_goal: Callable[[float, float], None] = lambda direct, goal: None,
) -> SearchResult:
    """Search among `size` weights. `on_goal` gets the direct accuracy and the goal, once known."""
    seeds = range(first_seed, first_seed + options.seeds)
    direct = statistics.fmean(measure(None, seed) for seed in seeds)
    goal, most = options.share * direct, min(size, options.max_dim or size)
    on_goal(direct, goal)
    brackets: list[Bracket] = []
    start, stride = min(options.first_dim, most), 2.0
    for seed in seeds:
        short, enough, dim = 0, None, start
        while True:
            short, enough = (short, dim) if measure(dim, seed) >= goal else (dim, enough)
            if (following := _next(short, enough, stride, most, options.tolerance)) is None:
                break
            dim, stride = following, min(4.0, stride**2)
        brackets.append(Bracket(seed, short, enough))
        # The other seeds most likely cross the goal nearby.
        start, stride = _median(brackets) or most, 1 + max(options.tolerance, 0.05)
    ends = [bracket.enough for bracket in brackets]
    return SearchResult(
        direct=direct,
        goal=goal,
        estimate=_median(brackets),
        low=max(1, min(bracket.short for bracket in brackets)),
        high=None if None in ends else max(filter(None, ends)),
        brackets=brackets,
    )


def _next(short: int, enough: int | None, stride: float, most: int, tolerance: float) -> int | None:
    """The dim to try next, or None if this seed's search is over."""
    if enough is None:
        return None if short == most else min(most, max(short + 1, math.floor(short * stride)))
    if enough <= max(short + 1, short * (1 + tolerance)):
        return None
    inner = math.ceil(enough / stride) if short == 0 else round(math.sqrt(short * enough))
    return max(short + 1, min(enough - 1, inner))


def _median(brackets: Sequence[Bracket]) -> int | None:
    middle = statistics.median(bracket.enough or math.inf for bracket in brackets)
    return None if middle == math.inf else math.ceil(middle)


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """One training. `dim` is None for the direct baseline."""

    dim: int | None
    seed: int
    accuracy: float
    seconds: float
    diverged: bool = False


@dataclass(kw_only=True)
class SearchLog:
    """`search.json`: the command's flags, a description of the data and model, and the trials."""

    flags: dict[str, Any]
    subject: dict[str, Any]
    trials: list[TrialResult] = field(default_factory=list)

    def find(self, dim: int | None, seed: int) -> TrialResult | None:
        return next((each for each in self.trials if (each.dim, each.seed) == (dim, seed)), None)

    def encode(self, result: SearchResult | None = None) -> bytes:
        """The file's content. A finished search stores its `result` too."""
        whole = {"version": VERSION, "finding": result and asdict(result), **asdict(self)}
        return f"{json.dumps(whole, indent=2)}\n".encode()

    @classmethod
    def decode(cls, content: bytes, name: object) -> Self:
        try:
            whole = json.loads(content)
            if whole["version"] <= VERSION:
                trials = [TrialResult(**each) for each in whole["trials"]]
                if not all(0 <= each.accuracy <= 1 and each.seconds >= 0 for each in trials):
                    raise ValueError("a trial is out of range")
                return cls(flags=dict(whole["flags"]), subject={**whole["subject"]}, trials=trials)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{name} is damaged ({error}). Put back a copy of it, or choose another --out."
            ) from error
        raise UsageError(
            f"{name} has format {whole['version']}, from a later gradwire. Upgrade gradwire."
        )


def trial_name(dim: int | None, seed: int) -> str:
    return f"Seed {seed}, {'direct' if dim is None else f'dim {dim:,}'}"


def describe_trial(trial: TrialResult, goal: float | None) -> str:
    verdict = "" if goal is None else ", enough" if trial.accuracy >= goal else ", short"
    outcome = "diverged" if trial.diverged else f"{trial.accuracy:.2%}"
    return f"{trial_name(trial.dim, trial.seed)}: {outcome}{verdict} ({trial.seconds:.1f} s)"


def _headline(result: SearchResult) -> str:
    if result.estimate is None:
        return f"Intrinsic dimension: above {max(each.short for each in result.brackets):,}"
    high = "beyond the search" if result.high is None else f"{result.high:,}"
    return f"Intrinsic dimension: {result.estimate:,} (range {result.low:,} to {high})"


def describe(result: SearchResult, size: int) -> str:
    lines = [f"{_headline(result)}, of {size:,} weights."]
    for each in result.brackets:
        sides = [f"{each.short:,} is short"] if each.short else []
        sides += [f"{each.enough:,} is enough"] if each.enough else []
        lines.append(f"  Seed {each.seed}: {', '.join(sides)}")
    if any(each.enough is None for each in result.brackets):
        lines.append("Some seeds never reached the goal. Raise --max-dim or --epochs, or set --lr.")
    if any(each.enough == 1 for each in result.brackets):
        lines.append("One direction is enough, so direct training has learnt little. Check it.")
    return "\n".join(lines)


def plot(result: SearchResult, trials: Sequence[TrialResult], title: str) -> bytes:
    """Accuracy against dim, as a PNG. It needs matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, PercentFormatter

    figure = Figure(figsize=(6.0, 4.2), layout="constrained")
    axes = figure.add_subplot()
    axes.axhline(result.direct, color="black", linewidth=1, label=f"direct, {result.direct:.1%}")
    axes.axhline(result.goal, color="gray", linestyle="--", label=f"goal, {result.goal:.1%}")
    for seed in (each.seed for each in result.brackets):
        points = sorted((t.dim, t.accuracy) for t in trials if t.seed == seed and t.dim)
        axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=f"seed {seed}")
    if result.estimate is not None:
        high = result.high or max(trial.dim or 0 for trial in trials)
        axes.axvspan(result.low, high, color="gray", alpha=0.15, label="range")
        axes.axvline(result.estimate, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="Dimension of the subspace", ylabel="Validation accuracy")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(f"{title}\n{_headline(result)}", fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
