"""What a benchmark measured, raw, and the versioned JSON files of every kind of row."""

import json
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

from gradwire.bench.case import Case
from gradwire.errors import UsageError
from gradwire.files import writing
from gradwire.launch import threads_each

VERSION = 1
ADVICE = " Choose another path."
_T = TypeVar("_T")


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
class Timings:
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
class LinkLoad:
    """The link, and the compute that it is compared with."""

    # Bits a second: nominal if shaped, else measured. None on one host.
    rate: float | None
    compute_seconds: float
    gradient_bytes: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """One row. A speed row has `sweep` and `records`; the others `peak_bytes` or `trainings`."""

    case: Case
    link: LinkLoad
    machine: dict[str, Any]
    # Seconds a step of each DDP setting tried.
    sweep: dict[str, float]
    records: list[Timings]
    # Peak resident memory of each contender, by rank.
    peak_bytes: dict[str, list[float]]
    trainings: list[Training] = field(default_factory=list)

    @property
    def consistent(self) -> bool:
        runs: list[Timings | Training] = [*self.records, *self.trainings]
        return all(run.identical_weights for run in runs)


def machine(threads: int | None) -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": threads_each(1),
        "threads_a_rank": threads,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": version("torch"),
        "gradwire": own_version(),
    }


def write(path: Path, **document: Any) -> None:
    with writing(path, ADVICE, UsageError):
        path.write_text(json.dumps({"version": VERSION, **document}, indent=1, default=str) + "\n")


def read(path: Path, key: str, parse: Callable[[Any], _T], command: str) -> list[_T]:
    """The rows under `key`, in a file that `command` wrote."""
    try:
        document = json.loads(path.read_text())
        if (found := document["version"]) == VERSION:
            return list(map(parse, document[key]))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} does not hold these benchmark results. Give a file from {command} --json."
        ) from None
    raise UsageError(
        f"{path} has format version {found}, and this gradwire reads version {VERSION}. "
        "Read it with the gradwire that wrote it, or run the rows again."
    )


def save(path: Path, results: Sequence[Result]) -> None:
    write(path, rows=list(map(asdict, results)))


def load(path: Path) -> list[Result]:
    return read(path, "rows", parse, "gradwire bench")


def parse(row: dict[str, Any]) -> Result:
    parts: dict[str, Any] = {
        "case": Case.from_json(row["case"]),
        "link": LinkLoad(**row["link"]),
        "records": [_record(record) for record in row["records"]],
        "trainings": [Training(**each) for each in row.get("trainings", [])],
    }
    return Result(**(row | parts))


def _record(record: dict[str, Any]) -> Timings:
    parts: dict[str, Any] = {"blocks": [Block(**block) for block in record["blocks"]]}
    return Timings(**(record | parts))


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
