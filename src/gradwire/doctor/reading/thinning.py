"""Chooses which readings of a very long log stay in memory."""

import numpy as np
from numpy.typing import NDArray

from gradwire.doctor.run import Floats, Ints

#: The logs of one command may keep this many numbers, and one more for each so many bytes of text.
MOST_NUMBERS, _BYTES_A_NUMBER = 1_500_000, 128
_LEAST_SHARE = 1 / 300
_STRETCHES = 8


def allowance(size: int, share: float) -> float:
    """How many numbers are kept of a text of `size` bytes, which is that `share` of all logs."""
    return MOST_NUMBERS * max(share, _LEAST_SHARE) + size / _BYTES_A_NUMBER


def thin(form: Ints, record: Ints, value: Floats, room: int) -> NDArray[np.bool_]:
    """Which of a chunk's numbers to keep: about `room`, in whole records, which count from 0.

    Most are stretches of consecutive records, the first and the last among them, so that a step's
    workers stay together. The others are each form's extremes and rare events.
    """
    count = int(record[-1]) + 1
    width = max(1, count * room // len(value) // (2 * _STRETCHES))
    keep = np.zeros(count, bool)
    for start in np.linspace(0, count - width, _STRETCHES).astype(int).tolist():
        keep[start : start + width] = True
    order = np.argsort(form, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(form[order])) + 1)
    rare = max(2, room // 8 // len(parts))
    for part in parts:
        values, records = value[part], record[part]
        finite = np.isfinite(values)
        # A counter that starts again, and a value that stops or starts being finite.
        breaks = np.flatnonzero((values[1:] < 0.5 * values[:-1]) | (finite[1:] != finite[:-1]))
        if len(part) <= rare:
            keep[records] = True
        elif len(breaks) <= rare:
            keep[records[breaks]] = keep[records[breaks + 1]] = True
        low, high = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
        keep[records[np.array([0, -1, low.argmin(), high.argmax(), finite.argmin()])]] = True
    return keep[record]
