"""Tells apart readings that have one name but are about different things.

A line's subject is its words before the first reading, such as a benchmark's or a stage's name.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gradwire.doctor.reading.columns import Column, Form
from gradwire.doctor.reading.names import is_vocabulary
from gradwire.doctor.run import Floats

# A word that names a number, a number with its unit, or else a word.
_WORD = re.compile(
    r"""[a-z][\w/@-]*["']?[ :=\[]+[-+.]?\d|\d[\d.,]* ?[a-z]+(?:/[a-z]+)?|([a-z]{3,}\d{0,2})"""
)
_PASSING = re.compile(
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)"
    r"|info|debug|warning|root|main|eta|nan|inf|none|null|true|false|warm|warmup|the|and|for|after"
)
_MOST_STAGES = 8
#: The subject of records whose line breaks were lost.
UNKNOWN = "?"


def subject_of(start: str) -> str:
    """The subject of a line that begins with `start`, up to its first reading."""
    words = filter(None, _WORD.findall(start[-200:].lower()))
    return " ".join(w for w in words if not is_vocabulary(w) and not _PASSING.fullmatch(w))


def settle(
    columns: dict[Form, Column], counters: Sequence[Floats]
) -> tuple[dict[Form, Column], list[int]]:
    """The columns with chance differences of subject joined, and the records that begin a stage.

    Subjects stay apart where they report at the same `counters`, or one after the other.
    """
    groups: dict[Form, list[Form]] = defaultdict(list)
    for form in columns:
        groups[form._replace(subject="")].append(form)
    settled, stages = {}, []
    for plain, forms in groups.items():
        if len(forms) == 1:
            settled[plain] = columns[forms[0]]
            continue
        record, value = map(np.concatenate, zip(*map(columns.get, forms), strict=True))
        sizes = [len(columns[form].record) for form in forms]
        order = np.argsort(record, kind="stable")
        record, value = record[order], value[order]
        turns = np.flatnonzero(np.diff(np.repeat(np.arange(len(forms)), sizes)[order]))
        together = np.ones(len(turns), bool)
        for counter in counters:
            before, after = (np.nan_to_num(counter[record[turns + n]], nan=-1) for n in (0, 1))
            together &= before == after
        in_turn = len(turns) == len(forms) - 1 < _MOST_STAGES
        training = (plain.phase, plain.quantity) == ("train", "loss")
        if any(form.subject == UNKNOWN for form in forms):
            apart = False
        elif training and in_turn and min(sizes) >= 3:
            stages += record[turns + 1].tolist()
            apart = False
        else:
            apart = together.mean() >= 0.5 or (in_turn and not training)
        settled |= {f: columns[f] for f in forms} if apart else {plain: Column(record, value)}
    return settled, stages
