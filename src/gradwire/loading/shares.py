"""Divides a batch so that all ranks finish together. It uses neither torch nor a clock."""

import heapq
import math
from collections.abc import Sequence

# Batch normalization needs two samples.
_LEAST_SAMPLES = 2


def divide(samples: int, speeds: Sequence[float], unit: int = 1) -> list[int]:
    """Each rank's count, in whole `unit`s but for the last. Equal speeds give even shares.

    While there are enough, every rank gets some, so that its speed can still be measured.
    """
    units = -(-samples // unit)
    least = min(-(-_LEAST_SAMPLES // unit), units // len(speeds))
    spare = units - least * len(speeds)
    counts = [max(least, math.floor(spare * speed / sum(speeds))) for speed in speeds]
    # The next unit goes to the rank that would be done with it first.
    heap = [((counts[rank] + 1) / speed, rank) for rank, speed in enumerate(speeds)]
    heapq.heapify(heap)
    for _ in range(units - sum(counts)):
        rank = heap[0][1]
        counts[rank] += 1
        heapq.heapreplace(heap, ((counts[rank] + 1) / speeds[rank], rank))
    shares = [count * unit for count in counts]
    shares[max(rank for rank, count in enumerate(counts) if count)] -= sum(shares) - samples
    return shares


def seconds(shares: Sequence[int], speeds: Sequence[float]) -> float:
    """The time of the slowest."""
    return max(share / speed for share, speed in zip(shares, speeds, strict=True))
