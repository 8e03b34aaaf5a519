"""A framework's loop runs on a thread and pauses after each step, so that contenders take turns."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gradwire.bench.workloads import Batch, TrainingWorkload
from gradwire.errors import GradwireError
from gradwire.optimizer import DistributedOptimizer


class Loop:
    """What a framework needs to train. With `ddp` options it uses DDP, and otherwise `ours`."""

    def __init__(
        self,
        work: TrainingWorkload,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        batches: Iterator[Batch],
        *,
        max_norm: float | None,
        ddp: dict[str, Any] | None,
        ours: dict[str, Any],
    ) -> None:
        self.work, self.model, self.optimizer = work, model, optimizer
        self.loader = DataLoader(_Stream(batches), batch_size=None)
        self.max_norm, self.ddp, self.ours = max_norm, ddp, ours
        #: The adapter's optimizer, once training has begun.
        self.wrapped: DistributedOptimizer | None = None
        self._orders: SimpleQueue[bool] = SimpleQueue()
        self._reports: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def step(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._orders.put(True)
        if (error := self._reports.get()) is not None:
            raise error

    def close(self) -> None:
        """Let the framework end its training. This is a collective call."""
        self._orders.put(False)
        self._thread.join()

    def pause(self) -> bool:
        """The framework calls this after each step, and stops if it is false."""
        self._reports.put(None)
        return self._orders.get()

    def fit(self) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        # The setting is a thread's own.
        torch.set_flush_denormal(True)
        try:
            self.fit()
            raise GradwireError("The framework ended its training by itself.")
        except BaseException as error:
            self._reports.put(error)


class _Stream(IterableDataset[Batch]):
    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches
