"""The numbers of a log as arrays, before they are put together as runs."""

from dataclasses import dataclass
from typing import NamedTuple

from gradwire.doctor.run import Event, Floats, Ints
from gradwire.findings import Finding


class Form(NamedTuple):
    """One way in which a log prints a quantity."""

    quantity: str
    phase: str = ""
    label: str = ""
    minor: int = 0
    #: The finest counter that its records carry.
    grain: str = ""
    style: str = ""
    #: The line's other words, such as the name of a benchmark.
    subject: str = ""


class Column(NamedTuple):
    record: Ints
    value: Floats


@dataclass(frozen=True)
class Readings:
    """Every number that has a meaning. Records are numbered in the order of the text."""

    columns: dict[Form, Column]
    #: For each record: its line, and its tool as an index into `formats`.
    line: Ints
    format: Ints
    formats: list[str]
    last_line: int
    events: list[Event]
    #: What gradwire's live checks wrote to the log, each with the record that follows it.
    findings: list[tuple[int, Finding]]
    #: The first line that was left out to save time, or 0.
    skipped_from: int
    #: The share of the numbers that was kept, which is less than 1 in a very long log.
    kept: float
