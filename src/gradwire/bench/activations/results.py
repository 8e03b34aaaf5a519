"""A row's raw measurements, and their file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gradwire.bench import saved
from gradwire.bench.activations import rows
from gradwire.bench.activations.rows import Row

VERSION = 1


@dataclass(frozen=True)
class Record:
    name: str
    peak_bytes: int
    process_bytes: int | None
    #: Whether gradients and buffers had the bits of plain training.
    exact: bool
    #: Seconds a step, in each round.
    seconds: list[float]


@dataclass(frozen=True)
class Result:
    row: Row
    #: Plain training comes first.
    records: list[Record]
    torch: str
    threads: int

    @property
    def consistent(self) -> bool:
        return all(each.exact for each in self.records if each.name in (rows.CHEAP, rows.DEEP))


def save(path: Path, results: Sequence[Result]) -> None:
    saved.save(path, {"version": VERSION, "activations": list(map(asdict, results))})


def load(path: Path) -> list[Result]:
    return saved.load(path, VERSION, "activations", _result, "gradwire bench activations")


def _result(row: dict[str, Any]) -> Result:
    records = [Record(**record) for record in row["records"]]
    rounds = {len(record.seconds) for record in records}
    if len(rounds) != 1 or min(rounds) < 2:
        raise ValueError("the rounds do not pair up")
    if any(min(record.peak_bytes, *record.seconds) <= 0 for record in records):
        raise ValueError("a measurement is not positive")
    return Result(Row(**row["row"]), records, row["torch"], row["threads"])
