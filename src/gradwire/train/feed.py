"""This rank's batches, loaded in this process or ahead of time in others."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gradwire import devices
from gradwire.errors import GradwireError
from gradwire.train.seeding import Use, seed_all
from gradwire.train.task import Arrays, Split, Task

_TIMEOUT = 600.0


class Piece(NamedTuple):
    """As much of a rank's part of a batch as goes through the model at once. It may be empty."""

    tensors: list[Tensor]
    last: bool


class _Order(NamedTuple):
    indices: list[int]
    last: bool


class _Loading(Dataset[Any]):
    def __init__(self, task: Task, split: Split, seed: int, epoch: int | None) -> None:
        self._task, self._split, self._seed, self._epoch = task, split, seed, epoch

    def __getitem__(self, order: Any) -> tuple[Arrays, bool] | GradwireError:
        indices = self._split.indices[order.indices].tolist()
        if not indices:
            return (), order.last
        seed_all(self._seed, Use.LOADING, self._epoch or 0, indices[0])
        try:
            return self._task.load(self._split.dataset, indices, self._epoch), order.last
        except GradwireError as error:
            # Raised in a loader, it would reach the user wrapped in a traceback.
            return error


class Feed:
    def __init__(
        self, task: Task, device: torch.device, *, pieces: int, loaders: int, seed: int
    ) -> None:
        self._task, self._device = task, device
        self._pieces, self._loaders, self._seed = pieces, loaders, seed

    def __call__(
        self, split: Split, parts: Iterable[list[int]], epoch: int | None
    ) -> Iterator[Piece]:
        """The pieces of each of `parts`, for training in `epoch` or else for validation."""
        loading, orders = _Loading(self._task, split, self._seed, epoch), self._orders(parts)
        for loaded in (
            self._ahead(loading, orders) if self._loaders else map(loading.__getitem__, orders)
        ):
            if isinstance(loaded, GradwireError):
                raise loaded
            arrays, last = loaded
            yield Piece([devices.move(torch.from_numpy(x), self._device) for x in arrays], last)

    def _orders(self, parts: Iterable[list[int]]) -> Iterator[_Order]:
        for part in parts:
            *pieces, last = np.array_split(np.array(part, int), min(self._pieces, len(part) or 1))
            yield from (_Order(piece.tolist(), False) for piece in pieces)
            yield _Order(last.tolist(), True)

    def _ahead(self, loading: _Loading, orders: Iterator[_Order]) -> Iterator[Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            # Arrays come by pipe. Tensors would need /dev/shm, which containers keep small.
            loader = DataLoader(
                loading,
                batch_size=None,
                sampler=orders,
                collate_fn=_unchanged,
                num_workers=self._loaders,
                timeout=_TIMEOUT,
                worker_init_fn=_outlast_signals,
                multiprocessing_context=multiprocessing.get_context("fork"),
            )
            batches = iter(loader)
        try:
            yield from batches
        except RuntimeError as error:
            raise GradwireError(
                f"A loader process failed: {str(error).strip().splitlines()[0]}\n"
                "Usual cause: too little memory. Try fewer --loaders, or 0."
            ) from error


def _unchanged(loaded: Any) -> Any:
    return loaded


def _outlast_signals(_: int) -> None:
    """A scheduler signals every process, but a loader must live until its rank has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def obey_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()
