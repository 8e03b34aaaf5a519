"""`metrics.jsonl`, a line of JSON for each record, and the same numbers for TensorBoard."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gradwire.errors import need
from gradwire.files import writing
from gradwire.health import breakdown

#: Of every file in a run's folder. It rises when a field changes its meaning.
VERSION = 2
METRICS = "metrics.jsonl"
# Each rank adds eight curves.
_MOST_RANKS_ON_BOARD = 32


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


class Records:
    """Appends to the metrics in `folder`. TensorBoard forgets what it has past `step`."""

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
