"""Finds where a log's counters start again because a new run begins.

Counters also step back when one worker's lines come late. The difference shows afterwards: late
workers go on to report the same later steps again, and a new run reports each of them once.
"""

from itertools import pairwise

import numpy as np

from gradwire.doctor.reading.columns import Form, RecordTable, is_reading, repeats
from gradwire.doctor.reading.names import QUALITY
from gradwire.doctor.run import Floats, Ints

#: A log's runs beyond this many are not told apart.
MOST_RUNS = 200
_MOST_FORMS = 12
_WINDOW = 2000


def split(table: RecordTable) -> list[tuple[int, int]]:
    """The first record of each run, and the one after its last."""
    columns = table.columns
    forms = [f for f in columns if is_reading(f) and f.minor < 2 and f.style != "prose"]
    forms = forms or [form for form in columns if is_reading(form)]
    forms.sort(key=lambda form: (form.quantity not in QUALITY, -len(columns[form].record)))
    # Each form shows between which two of its records a run begins. Overlapping gaps are narrowed.
    gaps: list[tuple[int, int]] = []
    covered: list[tuple[int, int]] = []
    for form in forms[:_MOST_FORMS]:
        records = columns[form].record
        for low, high in _gaps(table, form, records):
            same = [i for i, (a, b) in enumerate(gaps) if max(a, low) < min(b, high)]
            if len(same) == 1:
                gaps[same[0]] = max(gaps[same[0]][0], low), min(gaps[same[0]][1], high)
            elif not same and not any(a <= low and high <= b for a, b in covered):
                gaps.append((low, high))
        if np.ptp(table.keys(form, records)) > 0:
            covered.append((int(records[0]), int(records[-1])))
    gaps += _changes_of_tool(table, forms[:_MOST_FORMS], gaps)
    gaps += [(record - 1, record) for record in table.stages[:MOST_RUNS] if forms]
    # The settings that a run prints first belong to it.
    cuts = {max(_last_before(columns[form].record, high) for form in forms) + 1 for _, high in gaps}
    return list(pairwise([0, *sorted(cuts - {0})[: MOST_RUNS - 1], len(table.readings.line)]))


def _last_before(records: Ints, limit: int) -> int:
    place = int(np.searchsorted(records, records.dtype.type(limit)))
    return int(records[place - 1]) if place else -1


def _gaps(table: RecordTable, form: Form, records: Ints) -> list[tuple[int, int]]:
    keys, workers = table.keys(form, records), table.worker[records]
    # One labelled worker's lines are in order.
    own = (
        np.flatnonzero(workers == workers[0])
        if np.isfinite(workers).all()
        else np.arange(len(keys))
    )
    gaps = []
    for restart in own[_restarts(keys[own])]:
        first = restart
        while first > max(1, restart - _WINDOW) and keys[first - 1] <= keys[restart]:
            first -= 1
        gaps.append((int(records[first - 1]), int(records[first])))
    return gaps


def _restarts(keys: Floats) -> list[int]:
    drops = np.flatnonzero(keys[1:] < keys[:-1]) + 1
    if len(drops) > 5 * MOST_RUNS:
        drops = drops[keys[drops] <= keys[0]][: 5 * MOST_RUNS]
    found, start = [], 0
    for drop in drops.tolist():
        before = keys[max(start, drop - _WINDOW) : drop]
        later = keys[drop : drop + _WINDOW]
        reached, workers = before.max(), repeats(before)
        to_start = keys[drop] <= keys[start : start + _WINDOW][: drop - start].min()
        goes_on = len(later) > 1 and later[1] <= reached
        if not to_start and (workers > 1 or not goes_on):
            continue
        beyond = np.flatnonzero(later > reached)
        if len(beyond):
            again = np.flatnonzero(later[beyond[0] :] <= keys[drop])
            ahead = later[: beyond[0] + again[0]] if len(again) else later
            if repeats(ahead[ahead > reached]) > repeats(before[before >= keys[drop]]):
                continue
        found.append(drop)
        start = drop
    return found


def _changes_of_tool(
    table: RecordTable, forms: list[Form], known: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Gaps where one way to print the training loss ends, and another starts from an early step."""
    losses = [f for f in forms if (f.phase, f.quantity) == ("train", "loss") and f.counter]
    columns = table.columns
    spans = sorted(
        ((columns[f].record, f) for f in losses if len(columns[f].record) > 2),
        key=lambda pair: pair[0][0],
    )
    gaps, end = [], -1
    for (earlier, one), (later, other) in pairwise(spans):
        end = max(end, int(earlier[-1]))
        starts_again = table.keys(other, later)[0] <= table.keys(one, earlier)[-1]
        noted = any(max(a, end) < min(b, later[0]) for a, b in known)
        if end < later[0] and starts_again and not noted:
            gaps.append((end, int(later[0])))
    return gaps
