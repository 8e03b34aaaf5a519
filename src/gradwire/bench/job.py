"""The orders that `runner` gives to a set of workers, as JSON in their environment."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self

from gradwire.bench.case import Case
from gradwire.bench.results import Link

JOB_VARIABLE = "GRADWIRE_BENCH_JOB"


class Task(StrEnum):
    SPEED = auto()
    # Times compute and shapes the link, so that neither adds to a later task's peak memory.
    LINK = auto()
    DDP_MEMORY = auto()
    GRADWIRE_MEMORY = auto()
    # Of one of the ways in `footprint`.
    FOOTPRINT = auto()


@dataclass(frozen=True, kw_only=True)
class Job:
    case: Case
    task: Task
    # Where rank 0 saves the result.
    output: str
    # The process in the switch's namespace, if links are shaped.
    switch: int | None
    # What an earlier LINK task found.
    link: Link | None
    way: int = 0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "case": Case.from_json(fields["case"]),
            "task": Task(fields["task"]),
            "link": fields["link"] and Link(**fields["link"]),
        }
        return cls(**(fields | parts))
