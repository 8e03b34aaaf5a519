"""Which samples a rank reads. The global batches are the same for any number of ranks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def epoch_order(samples: int, *, seed: int, epoch: int) -> Tensor:
    """A permutation that every rank computes alike, and that differs by seed and by epoch."""
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(samples))


def shards(order: Tensor, batch_size: int, *, rank: int, size: int) -> Iterator[tuple[Tensor, int]]:
    """For each global batch of `order`: this rank's indices, and the whole batch's length.

    Nothing is padded or dropped, so a rank's part of the last batch may be empty.
    """
    for batch in order.split(batch_size):
        yield batch[rank::size], len(batch)
