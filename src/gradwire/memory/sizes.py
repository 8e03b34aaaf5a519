"""Amounts of memory, as people write them."""

import math
import numbers
import re

from gradwire.errors import UsageError


def parse(budget: object, what: str = "The budget") -> int:
    """Bytes, from a number or a string such as "2GiB" or "500 MB"."""
    nbytes = math.nan
    if isinstance(budget, str):
        pattern = r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes)?\s*"
        if match := re.fullmatch(pattern, budget.lower()):
            power = "kmgt".index(match[2]) + 1 if match[2] else 0
            nbytes = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        nbytes = float(budget)
    if not 1 <= nbytes < math.inf:
        raise UsageError(
            f"{what} cannot be {budget!r}. Give a positive number of bytes, "
            "or a string such as '2GiB' or '500MB'."
        )
    return math.ceil(nbytes)


def describe(nbytes: int, *, up: bool = False) -> str:
    """Three or four digits and a unit. With `up`, no less than `nbytes` when parsed again."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if (amount := nbytes / 1024**power) >= 1:
            digits = 2 if amount < 10 else 1
            if up:
                amount = math.ceil(amount * 10**digits) / 10**digits
            return f"{amount:.{digits}f} {unit}"
    return f"{nbytes} bytes"
