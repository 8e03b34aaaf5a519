"""One global batch, as this rank's micro-batches with their weights."""

import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradwire.engine.batch_weights import Factor
from gradwire.engine.table import parameters_of
from gradwire.errors import UsageError
from gradwire.loading.dealer import Deal
from gradwire.optimizer import DistributedOptimizer


class GlobalBatch:
    """Iterate over it, once, for this rank's micro-batches. There may be none.

    While the loop has one, backward weighs it so that the ranks' average is the gradient of the
    mean loss over the whole batch. Only the last one's backward is averaged.
    """

    def __init__(
        self,
        deal: Deal,
        rank: int,
        loaded: Iterator[Any],
        optimizers: Sequence[DistributedOptimizer],
    ) -> None:
        #: Every rank's count of samples, and this rank's.
        self.shares, self.samples = deal.shares, deal.shares[rank]
        self._sizes, self._left = list(map(len, deal.pieces)), len(deal.pieces)
        self._loaded, self._optimizers = loaded, optimizers
        self._pieces: weakref.ref[Generator[Any]] | None = None

    def __len__(self) -> int:
        """This rank's count of micro-batches."""
        return len(self._sizes)

    def __iter__(self) -> Generator[Any]:
        if self._pieces is not None:
            raise UsageError("A global batch gives its micro-batches once.\nKeep those you need.")
        self._pieces = weakref.ref(pieces := self._weighted())
        return pieces

    def _weighted(self) -> Generator[Any]:
        if not self._sizes:
            _join_backward(self._optimizers)
        for size in self._sizes:
            piece = next(self._loaded)
            self._left -= 1
            with ExitStack() as stack:
                factor = size * len(self.shares) / sum(self.shares)
                for optimizer in self._optimizers:
                    if factor != 1:
                        optimizer.set_batch_weight(Factor(factor))
                        stack.callback(optimizer.set_batch_weight, Factor(1))
                    if self._left:
                        stack.enter_context(optimizer.no_sync())
                yield piece

    def close(self) -> int:
        """Returns how many micro-batches the loop has left unread."""
        close_if_alive(self._pieces)
        return self._left


def close_if_alive(reference: weakref.ref[Generator[Any]] | None) -> None:
    if reference is not None and (generator := reference()) is not None:
        generator.close()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.count = len(params)
        return torch.zeros((), device=params[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


def _join_backward(optimizers: Sequence[DistributedOptimizer]) -> None:
    """A rank with no sample makes an empty pass, so that it too has the averages to clip."""
    params = [param for each in optimizers for param in parameters_of(each) if param.requires_grad]
    if params and torch.is_grad_enabled():
        _NoGradient.apply(*params).backward()
