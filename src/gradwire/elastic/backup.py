"""The one copy of the weights that an elastic job keeps."""

import ctypes
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from gradwire import compat

# A smaller tensor is copied sooner than another thread gets the GIL back.
_LEAST_ASIDE_BYTES = 1 << 19


class Backup:
    """Guards must be off while its methods run."""

    def __init__(self) -> None:
        #: By index. They stay allocated from step to step.
        self.copies: dict[int, Tensor] = {}
        self._pool = ThreadPoolExecutor(1, "gradwire-backup")
        self._copying: Future[None] | None = None

    def take(self, weights: Mapping[int, Tensor], *, in_backward: bool) -> None:
        """In backward, large weights on the host are copied beside it, until the pass ends."""
        self.finish()
        if weights.keys() != self.copies.keys():
            self.copies = {}
            self.copies = {index: torch.empty_like(weight) for index, weight in weights.items()}
        now, aside = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
        for index, weight in weights.items():
            copy = self.copies[index]
            large = in_backward and weight.is_cpu and weight.nbytes >= _LEAST_ASIDE_BYTES
            plain = large and weight.stride() == copy.stride()
            (aside if plain else now).append((copy, weight))
        if aside:
            moves = [(copy.data_ptr(), each.data_ptr(), copy.nbytes) for copy, each in aside]
            self._copying = self._pool.submit(_move, moves)
            compat.after_this_backward(self.finish)
        if now:
            compat.copy_all([copy for copy, _ in now], [weight for _, weight in now])

    def finish(self) -> None:
        copying, self._copying = self._copying, None
        if copying is not None:
            copying.result()

    def close(self) -> None:
        self._pool.shutdown()
        self.copies = {}


def _move(moves: Sequence[tuple[int, int, int]]) -> None:
    """torch's own copy would start a second team of threads beside that of backward."""
    for move in moves:
        ctypes.memmove(*move)
