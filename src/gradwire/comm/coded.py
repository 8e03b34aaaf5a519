"""A slice's way through a lossy codec, on whichever device its residual lies.

A rank adds its values to its residual, and sends each owner that part, coded. An owner sums in
float32 and codes the sum. All ranks, the owner too, take the mean from that one message, so they
get the same bits.
"""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from gradwire.comm.codecs import Codec, padded
from gradwire.comm.exchange import Slice


class CodedSlice:
    """Owners are numbered as in `slice.bounds`. The mean is over `ranks` ranks."""

    def __init__(self, slice: Slice, codec: Codec, ranks: int) -> None:
        assert slice.residual is not None
        self._codec, self._residual, self._ranks = codec, slice.residual, ranks
        self._spans = [(padded(low), padded(high)) for low, high in pairwise(slice.bounds)]
        #: The bytes of a message about each owner's part.
        self.sizes = [codec.nbytes(high - low) for low, high in self._spans]

    def owe(self, values: Tensor, *, divided: bool) -> None:
        """Add to the residual. A sum within a host has been `divided` by the number of ranks."""
        self._residual[: len(values)].add_(values, alpha=self._ranks if divided else 1)

    def encode(self, owner: int) -> Tensor:
        part = self._residual[slice(*self._spans[owner])]
        return self._codec.encode(part) if len(part) else part.new_empty(0, dtype=torch.uint8)

    def encode_sum(self, owner: int, messages: Iterable[Tensor]) -> Tensor:
        """What an owner sends to all, given the others' messages to it."""
        total = self._residual[slice(*self._spans[owner])]
        for message in messages if len(total) else ():
            self._codec.add_to(message, total)
        return self.encode(owner)

    def decode_mean(self, owner: int, message: Tensor, whole: Tensor) -> None:
        """Write an owner's part of the mean to its place in `whole`."""
        low, high = self._spans[owner]
        out = whole[low:high]
        direct = out.dtype == torch.float32 and len(out) == high - low
        sums = out if direct else out.new_empty(high - low, dtype=torch.float32)
        if high > low:
            self._codec.decode_times(message, 1 / self._ranks, sums)
            if not direct:
                out.copy_(sums[: len(out)])
