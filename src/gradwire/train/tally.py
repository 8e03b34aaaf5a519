"""Running means of metrics, over batches and then over ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from gradwire.errors import UsageError

#: `samples`, and under `sums` each metric's weighted sum and total weight. It is JSON.
Totals = dict[str, Any]


class Tally:
    """A GPU's values stay there, so that adding them never waits."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._samples = 0
        self._sums: dict[str, list[Any]] = {}

    def add(self, samples: int, weight: float, metrics: Mapping[str, Any]) -> None:
        """`metrics` are means over `weight`. Those of an empty batch, often NaN, do not count."""
        self._samples += samples
        for name, value in metrics.items() if weight else ():
            pair = self._sums.setdefault(name, [0.0, 0.0])
            pair[0] += _number(name, value) * weight
            pair[1] += weight

    def totals(self) -> Totals:
        sums = {name: [float(each) for each in pair] for name, pair in self._sums.items()}
        return {"samples": self._samples, "sums": sums}

    def means(self) -> dict[str, float]:
        return {name: float(total) / weight for name, (total, weight) in self._sums.items()}

    @property
    def samples(self) -> int:
        return int(self._samples)

    @staticmethod
    def of(everyone: Iterable[Totals]) -> "Tally":
        whole = Tally()
        for totals in everyone:
            whole._samples += totals["samples"]
            for name, (total, weight) in totals["sums"].items():
                pair = whole._sums.setdefault(name, [0.0, 0.0])
                pair[:] = pair[0] + total, pair[1] + weight
        return whole


def _number(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_cuda and value.numel() == 1:
        return value.detach().double().reshape(())
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"The metric {name} must be one number: pass the batch's mean.") from error
