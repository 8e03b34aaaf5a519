"""What a benchmark measured, raw, and the versioned JSON file that holds it."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from gradwire.bench import saved
from gradwire.bench.case import Case
from gradwire.launch import threads_each

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Block:
    """One contender's turn in one round."""

    steps: int
    # From the end of the lead-in step to the end of the last step, by rank.
    seconds: list[float]
    # Bytes a step out of each host's interface; empty with one host, or with no counter.
    sent: list[float]
    # Processor seconds a step of all threads, by rank. Older files lack them.
    processor: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Record:
    """One contender's blocks, by round."""

    name: str
    peer: bool
    blocks: list[Block]
    identical_weights: bool
    stats: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Training:
    """One whole training. Times leave out the tests of its accuracy."""

    name: str
    seed: int
    accuracy: float
    seconds: float
    # Until a test first showed `GOAL_ACCURACY`.
    seconds_to_goal: float | None
    identical_weights: bool


@dataclass(frozen=True, kw_only=True)
class Link:
    """The link, and the compute that it is compared with."""

    # Bits a second: nominal if shaped, else measured. None on one host.
    rate: float | None
    compute_seconds: float
    gradient_bytes: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """One row. A speed row has `sweep` and `records`; the others `peak_bytes` or `trainings`."""

    case: Case
    link: Link
    machine: dict[str, Any]
    # Seconds a step of each DDP setting tried.
    sweep: dict[str, float]
    records: list[Record]
    # Peak resident memory of each contender, by rank.
    peak_bytes: dict[str, list[float]]
    trainings: list[Training] = field(default_factory=list)

    @property
    def consistent(self) -> bool:
        runs: list[Record | Training] = [*self.records, *self.trainings]
        return all(run.identical_weights for run in runs)


def machine(threads: int) -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": threads_each(1),
        "threads_a_rank": threads,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": version("torch"),
        "gradwire": own_version(),
    }


def save(path: Path, results: Sequence[Result]) -> None:
    saved.save(path, {"version": VERSION, "rows": list(map(asdict, results))})


def load(path: Path) -> list[Result]:
    return saved.load(path, VERSION, "rows", _result, "gradwire bench")


def _result(row: dict[str, Any]) -> Result:
    parts: dict[str, Any] = {
        "case": Case.from_json(row["case"]),
        "link": Link(**row["link"]),
        "records": [_record(record) for record in row["records"]],
        "trainings": [Training(**each) for each in row.get("trainings", [])],
    }
    return Result(**(row | parts))


def _record(record: dict[str, Any]) -> Record:
    parts: dict[str, Any] = {"blocks": [Block(**block) for block in record["blocks"]]}
    return Record(**(record | parts))


def own_version() -> str | None:
    try:
        return version("gradwire")
    except PackageNotFoundError:
        return None  # It runs from a checkout.


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
