"""The sum that the exchange and the store share. Its order is fixed, so its bits are too."""

from collections.abc import Container, Sequence

from torch import Tensor


def ordered_sum(parts: Sequence[Tensor], keep: Container[int]) -> Tensor:
    """The sum of `parts`, added first to last. Half precision is added, and returned, as float32.

    The result may be written over any part whose index is not in `keep`.
    """
    first, *rest = parts
    if first.is_floating_point() and first.itemsize < 4:
        total = first.float()
    elif 0 not in keep or not rest:
        total = first
    elif 1 not in keep:
        total = rest.pop(0).add_(first)
    else:
        total = first + rest.pop(0)
    for part in rest:
        total.add_(part)
    return total
