"""This rank's micro-batches, loaded in this process or ahead of time in others."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from gradwire import devices
from gradwire.cores import cores
from gradwire.errors import GradwireError
from gradwire.loading.loader import GlobalLoader
from gradwire.optimizer import DistributedOptimizer
from gradwire.train.seeding import Purpose, seed_all
from gradwire.train.setup import Setup
from gradwire.train.task import Arrays, LearningTask, Split

_TIMEOUT = 600.0
_MOST_LOADERS = 8


class _BatchDataset(Dataset[Any]):
    """A split that loads whole micro-batches: for training in `epoch`, or else for validation."""

    def __init__(self, task: LearningTask, split: Split, seed: int) -> None:
        self._task, self._split, self._seed = task, split, seed
        self.epoch: int | None = None

    def __len__(self) -> int:
        return len(self._split)

    def __getitems__(self, places: list[int]) -> Arrays | GradwireError:
        indices = self._split.indices[places].tolist()
        seed_all(self._seed, Purpose.LOADING, self.epoch or 0, indices[0])
        try:
            return self._task.load(self._split.dataset, indices, self.epoch)
        except GradwireError as error:
            # Raised in a loader, it would reach the user wrapped in a traceback.
            return error


class BatchLoader(GlobalLoader):
    """A GlobalLoader of one split. Its micro-batches are lists of tensors on the rank's device."""

    def __init__(self, setup: Setup, optimizer: DistributedOptimizer, *, training: bool) -> None:
        config, task, loaders = setup.config, setup.task, _count_loaders(setup)
        self._device, self._training, self._accumulate = setup.device, training, config.accumulate
        ahead = {
            "num_workers": loaders,
            "timeout": _TIMEOUT,
            "worker_init_fn": _outlast_signals,
            "multiprocessing_context": multiprocessing.get_context("fork"),
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            super().__init__(
                _BatchDataset(task, task.train if training else task.validation, config.seed),
                optimizer,
                batch_size=config.batch_size,
                shuffle=training,
                seed=config.seed,
                balance=training and config.balance,
                max_samples=config.max_samples,
                # Arrays come by pipe. Tensors would need /dev/shm, which containers keep small.
                collate_fn=_unchanged,
                **(ahead if loaders else {}),  # type: ignore[arg-type]
            )

        if not training:
            self.optimizers = []

    def seek(self, epoch: int, batch: int) -> None:
        place = {"epoch": epoch, "position": batch * self.batch_size}
        self.load_state_dict(self.state_dict() | place)

    def _count_pieces(self, samples: int) -> int:
        return max(super()._count_pieces(samples), min(self._accumulate, samples))

    def _load(self) -> Iterator[list[Tensor]]:
        self.dataset.epoch = self.epoch if self._training else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loaded = super()._load()
        return map(self._to_device, _explained(loaded) if self._loader.num_workers else loaded)

    def _to_device(self, loaded: Arrays | GradwireError) -> list[Tensor]:
        if isinstance(loaded, GradwireError):
            raise loaded
        return [devices.move(torch.from_numpy(array), self._device) for array in loaded]


def _count_loaders(setup: Setup) -> int:
    """How many processes load batches for this rank."""
    if setup.config.loaders is not None:
        return setup.config.loaders
    if setup.device.type == "cuda":
        return min(_MOST_LOADERS, max(2, len(cores()) // torch.cuda.device_count()))
    # A rank with one thread has no spare core, so a loader would only add copies.
    threads = torch.get_num_threads()
    return min(_MOST_LOADERS, -(-threads // 4)) if setup.task.slow_to_load and threads > 1 else 0


def _explained(loaded: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from loaded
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
