"""Runs that end in an error: which message is the cause, and which only follow from it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gradwire.doctor.rules.context import Context
from gradwire.doctor.run import ErrorLine
from gradwire.findings import Finding, Severity, finding, listed

# Between the files of several ranks, a lower number is nearer to the cause.
_DISTANCE = {"cause": 0, "symptom": 0, "stop": 2, "timeout": 3, "echo": 4, "exit": 5}
_MOST_RANKS = 8
_NEAR_LINES = 500


def failed(context: Context) -> Iterator[Finding]:
    """The first error of the most serious kind: fatal, doubtful or survived."""
    events = context.run.events
    fatal, doubtful, survived = (
        [event for event in events if event.outcome == outcome]
        for outcome in ("fatal", "doubtful", "survived")
    )
    if fatal:
        first = _origin(fatal)
        evidence = _cited(first, fatal) + _echoes(first, fatal, context.run.workers)
        # Being stopped from outside is not the run's fault, so it is only a note.
        yield _finding(first, "note" if first.failure.role == "stop" else "error", evidence)
    elif doubtful:
        first = _origin(doubtful)
        evidence = f"{_cited(first, doubtful)} The log does not show whether that ended the run."
        yield _finding(first, "note", evidence)
    elif survived:
        first = _origin(survived)
        evidence = f"{_cited(first, survived)} The run goes on after it."
        yield finding("survived_error", "note", evidence)


def _finding(event: ErrorLine, severity: Severity, evidence: str) -> Finding:
    code, causes = event.failure.code, event.failure.causes
    if causes:
        return Finding(code, severity, evidence, listed(*causes))
    return finding(code, severity, evidence)


def _origin(events: Sequence[ErrorLine]) -> ErrorLine:
    """The error that is nearest to the cause, over all files."""
    firsts = [_origin_in_file(list(own)) for _, own in groupby(events, lambda event: event.file)]

    def distance(event: ErrorLine) -> int:
        # A launcher kills the ranks that are left, so a bare signal counts for less than an error.
        failure = event.failure
        return _DISTANCE[failure.role] + (failure.role == "symptom" and failure.final)

    nearest = [event for event in firsts if distance(event) == min(map(distance, firsts))]
    timed = all(event.seconds is not None for event in nearest)
    return min(nearest, key=lambda event: (event.seconds or 0) if timed else event.readings_before)


def _origin_in_file(events: Sequence[ErrorLine]) -> ErrorLine:
    own = [event for event in events if event.failure.role not in ("echo", "exit")]
    if not own:
        return min(events, key=lambda event: _DISTANCE[event.failure.role])
    first = own[0]
    for event in own:
        same_process = None in (event.rank, first.rank) or event.rank == first.rank
        # A log may hold many attempts, and a much later error is another one's.
        near = event.failure.final or event.line - first.line < _NEAR_LINES
        related = near and (same_process or first.failure.role != "symptom")
        if event.failure.role == "cause" and related:
            return event
    return first


def _cited(event: ErrorLine, events: Sequence[ErrorLine]) -> str:
    rank = event.rank
    if rank is None and event.failure.role in ("cause", "symptom"):
        # A launcher names the rank that failed first.
        named = (e.rank for e in events if e.failure.final and e.file == event.file)
        rank = next((each for each in named if each is not None), None)
    place = f"line {event.line:,}" + (f" of {event.file}" if event.file else "")
    text = event.text.rstrip(":") + ("" if event.text.endswith((".", "!")) else ".")
    what = "The job is stopped" if event.failure.role == "stop" else "The first error is"
    return f"{what} {'' if rank is None else f'on rank {rank}, '}at {place}: {text}"


def _echoes(first: ErrorLine, events: Sequence[ErrorLine], workers: int) -> str:
    """A sentence on the other ranks: whose errors follow, or which rank the others waited for."""
    if first.failure.role in ("timeout", "echo"):
        waiting = {e.rank for e in events if e.failure.code == "lost_worker" and e.rank is not None}
        count = min(max([workers, *(rank + 1 for rank in waiting)]), 1 << 16)
        silent = sorted(set(range(count)) - waiting)
        if not waiting or not 0 < len(silent) <= len(waiting):
            return ""
        return f" No such error comes from {_ranks(silent)}, so look there first."
    others = {e.rank for e in events if e.rank is not None and not e.failure.final} - {first.rank}
    if first.rank is None or not others:
        return ""
    return f" Errors on {_ranks(sorted(others))} follow."


def _ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_RANKS} more" if len(ranks) > _MOST_RANKS else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_RANKS]))}{more}"
