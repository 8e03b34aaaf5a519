"""Running means of metrics, and their records in `metrics.jsonl` and for TensorBoard."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from gradwire.comm import team
from gradwire.errors import UsageError, need
from gradwire.files import writing
from gradwire.health import breakdown

#: The format of every file in a run's folder. It rises when a field changes its meaning.
VERSION = 2
METRICS = "metrics.jsonl"
# Each rank adds eight curves.
_MOST_RANKS_ON_BOARD = 32
#: `samples`, and under `sums` each metric's weighted sum and total weight. It is JSON.
Totals = dict[str, Any]


def to_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become the strings "nan" and "inf"."""
    odd = {k: str(v) for k, v in record.items() if isinstance(v, float) and not math.isfinite(v)}
    return json.dumps({"version": VERSION, **record, **odd}, indent=indent) + "\n"


def tensorboard_writer() -> Any:
    return need("torch.utils.tensorboard", "tensorboard", "TensorBoard").SummaryWriter


def _scalars(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((f"{record['kind']}/{name}", v) for name, v in record.items() if name != "step")
    if record["kind"] == "steps" and breakdown.KEY in record:
        for own in record[breakdown.KEY]["ranks"][:_MOST_RANKS_ON_BOARD]:
            for name in (*breakdown.PARTS, "bytes_sent", "overlap"):
                yield f"breakdown/{name}/rank{own['rank']}", own[name]


class MetricsWriter:
    """Appends records to the metrics in `folder`. TensorBoard drops what it has past `step`."""

    def __init__(self, folder: Path, tensorboard: bool, step: int) -> None:
        self._path = folder / METRICS
        writer = tensorboard_writer() if tensorboard else None
        with writing(self._path):
            folder.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            self._board = writer and writer(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, record: Mapping[str, Any]) -> None:
        with writing(self._path):
            with self._path.open("a") as file:
                file.write(to_json(record))
            if self._board is not None:
                for tag, value in _scalars(record):
                    if isinstance(value, int | float):
                        self._board.add_scalar(tag, value, record["step"])
                self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


class RunningMeans:
    """Weighted means of metrics. Values on a GPU stay there, so that adding never waits."""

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

    def over_ranks(self) -> "RunningMeans":
        """The means of all ranks together. This is a collective call."""
        return RunningMeans.of(team.gather(self.totals()))

    @staticmethod
    def of(everyone: Iterable[Totals]) -> "RunningMeans":
        whole = RunningMeans()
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
