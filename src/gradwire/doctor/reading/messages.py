"""Finds the lines of a log that report a failure, and whether the run went on after each."""

import math
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradwire.doctor.failures import CUES, EXCEPTION, FAILURES, Failure
from gradwire.doctor.run import Consequence, ErrorLine, Floats, Ints
from gradwire.findings import Finding

#: How many failures are kept from a log's start, and how many from its end.
_KEPT = 2000
_SHOWN = 240
#: A traceback's frames are at most this many lines before its exception.
_TRACEBACK_LINES = 200
# Buffered output can put readings after an error. Up to the first count for each worker is normal,
# up to the second leaves the outcome in doubt, and up to the third can follow even a kill.
_BUFFERED, _DOUBTFUL, _BUFFERED_AT_KILL = 3, 20, 100
_OUTLIVED_SECONDS = 60
#: An exception with no traceback counts only among so many last lines.
_LAST_LINES = 6

_FRAME = re.compile(r'traceback \(most recent call|file "[^"]*", line \d')
_HEADING = "traceback (most recent call"
# Python prints these exceptions and goes on.
_IGNORED = re.compile(r"exception (?:ignored|in thread)|--- logging error|warn.{0,200}traceback")
_CHAINED = re.compile(r"during handling of the above exception|above exception was the direct")
_FINDING = re.compile(
    r"(?:^|[\s:])(error|warning) (nan|duplicate_data|workers_disagree|straggler|input_bound"
    r"|network_bound|oversubscribed): (.{1,600})"
)
_CUES = [
    re.compile(re.escape(cue.encode())) for cue in (*CUES, "traceback", '", line ', "warning ")
]
_QUOTED = re.compile(
    r"(?:^|\]: ?)\W*(?:raise|except|if|elif|assert|print|return|class|from|logger\.\w+)[ (]"
    r"|\b(?:i|my|i'm)(?: [a-z]+){2}"
)
_WARNING = re.compile(r"warn|(?:^|[\s\[:])w(?:\d{3,4})? ")
_HANDLED = re.compile(
    r"retry|retries left|trying (?:again|batch|with)|skipp(?:ing|ed)|skip (?:this|the)?\s?batch"
    r"|recover|fall(?:ing)? ?back|not a failure|(?:reducing|halving) (?:the )?batch|continuing"
    r"|resource busy: .{0,80}\.nfs|wandb: |urllib3|rolling back|reloading"
)
_RANK = re.compile(
    r"\[(?:rank ?|default|trainer|\d+,)(\d+)\]|^\s*(\d+): |\b(?:local_)?rank[ :=]+(\d+)"
    r"|\btask (\d+):|\bprocess (\d+) terminated"
)
_CLOCK = re.compile(r"(?<![\d:<])([012]\d):([0-5]\d):([0-5]\d(?:[.,]\d+)?)(?![\d<])")


def with_cues(lines: Sequence[bytes]) -> Ints:
    """The indices of the lines that are worth searching."""
    text = b"\n".join(lines).lower()
    ends = np.cumsum([len(line) + 1 for line in lines])
    places = [found.start() for cue in _CUES for found in cue.finditer(text)]
    return np.unique(np.searchsorted(ends, places, "right"))


class ErrorCollector:
    """Collects the errors and live findings from the lines that have a cue, given in order."""

    def __init__(self) -> None:
        #: What gradwire's live checks wrote to the log, each with the record that follows it.
        self.findings: list[tuple[int, Finding]] = []
        self._first: list[ErrorLine] = []
        self._last: deque[ErrorLine] = deque(maxlen=_KEPT)
        self._frame_line = self._ignored_line = -math.inf
        self._ignoring = False
        #: A traceback whose exception has not come, as when the log is cut off.
        self._unfinished: ErrorLine | None = None

    @property
    def events(self) -> list[ErrorLine]:
        return [*self._first, *self._last, *filter(None, [self._unfinished])]

    def add(self, text: str, line: int, record: int) -> None:
        """`record` is the number of the first record after this line."""
        lower = text.lower()
        if (live := _FINDING.search(text)) and len(self.findings) < _KEPT:
            evidence = f"Line {line:,} says: {live[3].strip()}"
            advice = "A live check found this. The lines after that one give its causes and cures."
            is_error = live[1] == "error"
            found = Finding(live[2], "error" if is_error else "warning", evidence, advice)
            return self.findings.append((record, found))
        self._follow_traceback(lower, line)
        failure, start = next(_matches(text, lower), (None, 0))
        opens = failure is None and _HEADING in lower
        if opens:
            failure, start = EXCEPTION, lower.index(_HEADING)
        before = lower[max(0, start - 160) : start]
        if failure is None or _QUOTED.search(before):
            return None
        in_traceback = line - self._frame_line <= _TRACEBACK_LINES
        handled = _HANDLED.search(before + lower[start : start + 400]) and not in_traceback
        handled = handled or ".nfs" in lower or (self._ignoring and in_traceback)
        rank, clock = _RANK.search(lower), _CLOCK.search(before)
        event = ErrorLine(
            failure=failure,
            line=line,
            record=record,
            text=_excerpt(text, start),
            rank=int(next(filter(None, rank.groups()))[:9]) if rank else None,
            seconds=_seconds(clock) if clock else None,
            raised=in_traceback and not _WARNING.search(before),
            warning=bool(_WARNING.search(before)) and not failure.final,
            handled=bool(handled) and not failure.final,
        )
        self._unfinished = event if opens else None
        if not opens:
            (self._first if len(self._first) < _KEPT else self._last).append(event)
        return None

    def _follow_traceback(self, lower: str, line: int) -> None:
        if _IGNORED.search(lower) or (self._ignoring and _CHAINED.search(lower)):
            self._ignoring, self._ignored_line = True, line
        elif _HEADING in lower and line - self._ignored_line > 3:
            self._ignoring = False
        if _FRAME.search(lower):
            self._frame_line = line


def _matches(text: str, lower: str) -> Iterator[tuple[Failure, int]]:
    for failure in FAILURES:
        if match := failure.pattern.search(lower):
            yield failure, match.start()
    if match := EXCEPTION.pattern.search(text):
        yield EXCEPTION, match.start()


def _excerpt(text: str, start: int) -> str:
    """The message without the progress bar that it may follow on its line."""
    bar = re.search(r"(?:it/s|s/it)[^\]]{0,200}\]", text[:start])
    first = max(bar.end() if bar else 0, start - _SHOWN // 2 if start > _SHOWN * 2 // 3 else 0)
    rest = text[first:].strip()
    return f"{rest[:_SHOWN]}..." if len(rest) > _SHOWN else rest


def _seconds(clock: re.Match[str]) -> float:
    return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))


def with_outcomes(
    events: Sequence[ErrorLine], readings: Ints, printers: int, clock: Floats | None, last_line: int
) -> tuple[ErrorLine, ...]:
    """One run's events with their outcomes.

    `readings` are the records of its main series, and `clock` is their time of day.
    """
    settled: list[ErrorLine] = []
    finals = [e.record for e in events if e.failure.final and e.failure.role != "stop"]
    for event in events:
        before = int(np.searchsorted(readings, readings.dtype.type(event.record)))
        later = (len(readings) - before) / printers
        # An error is confirmed if the launcher or the system reports a failure soon after it.
        soon = readings[min(before + _BUFFERED * printers, len(readings) - 1)] if later else 0
        after = bisect_left(finals, event.record)
        confirmed = after < len(finals) and (finals[after] <= soon or not later)
        if event.failure is EXCEPTION:
            # An exception that is only mentioned, or that Python ignores, says nothing of the run.
            goes_on = later or (last_line - event.line > _LAST_LINES and not confirmed)
            if event.handled or event.warning or (goes_on and not event.raised):
                continue
        outcome = _outcome(event, before, later, confirmed or event.failure.final)
        if later > _BUFFERED_AT_KILL or (later and _is_outlived(event, clock)):
            outcome = "survived"
        elif event.failure is EXCEPTION and not (len(readings) or confirmed):
            # With no readings, as in a job's standard error, other lines show that it went on.
            busy = last_line - events[-1].line > _TRACEBACK_LINES
            outcome = "doubtful" if busy else outcome
        settled.append(replace(event, outcome=outcome, readings_before=before))
    return tuple(settled)


def _is_outlived(event: ErrorLine, clock: Floats | None) -> bool:
    if clock is None or event.seconds is None:
        return False
    return bool(_OUTLIVED_SECONDS < (clock[-1] - event.seconds) % 86400 < 43200)


def _outcome(event: ErrorLine, before: int, later: float, confirmed: bool) -> Consequence:
    # A stall that is only warned of is over once a reading follows.
    serious = event.failure.as_warning and not (later and event.failure.role == "timeout")
    if event.handled or (event.warning and not serious):
        return "survived" if later else "doubtful"
    if confirmed:
        return "fatal"
    if later > (_BUFFERED if event.failure is EXCEPTION and not before else _DOUBTFUL):
        return "survived"
    # Any other exception may be one that the script prints and then does without.
    unsure = event.failure is EXCEPTION and (
        (before and not event.raised) or (later and not before)
    )
    return "doubtful" if later > _BUFFERED or unsure else "fatal"
