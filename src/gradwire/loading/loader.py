"""`gradwire.GlobalLoader`: this rank's part of each global batch, exactly weighted."""

import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from gradwire import world
from gradwire.comm import team
from gradwire.data.sampler import ShardSampler, epoch_order
from gradwire.errors import UsageError
from gradwire.loading.balancer import Balancer
from gradwire.loading.batch import GlobalBatch, close_if_alive
from gradwire.loading.dealer import Dealer
from gradwire.optimizer import DistributedOptimizer, averages_all_ranks


class GlobalLoader:
    """Yields the global batches of an epoch. They do not depend on the ranks that are there.

    Args:
        dataset: A data set with a length, the same on all ranks.
        optimizer: The DistributedOptimizer that steps on these batches, or a list of several.
        batch_size: The samples of all ranks together.
        drop_last: Leave out an epoch's last batch if it is short.
        balance: Give each rank a share in proportion to its measured speed.
        max_samples: The most that this rank can take at once. A larger share comes as several
            micro-batches. It may differ between ranks.
        micro_batch_size: Give every micro-batch this size, for code that needs fixed shapes.
        options: For torch's DataLoader, such as `num_workers`, `collate_fn` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        optimizer: DistributedOptimizer | Sequence[DistributedOptimizer],
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        balance: bool = False,
        max_samples: int | None = None,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        _check(dataset, self.optimizers, options)
        _check_sizes(batch_size, max_samples, micro_batch_size)
        #: It checks the seed and a state that is loaded, and gives the format of that state.
        self._sampler = ShardSampler(dataset, shuffle=shuffle, seed=seed)
        self.dataset, self.batch_size = dataset, batch_size
        self._drop_last, self._balance = bool(drop_last), bool(balance)
        self._most, self._unit = max_samples, micro_batch_size
        self._dealer = Dealer(batch_size, micro_batch_size or 1, self._split)
        if options.get("num_workers"):
            options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        try:
            self._loader = DataLoader(dataset, batch_sampler=self._dealer, **options)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"GlobalLoader passes its other options to DataLoader: {error}"
            ) from error
        #: The epoch in progress, or the next one once a pass has ended.
        self.epoch, self._position, self._begun = 0, 0, False
        self._pass: weakref.ref[Generator[GlobalBatch]] | None = None
        self._balancer: tuple[object, Balancer] | None = None
        #: An elastic job's commit. It learns whether a batch comes next.
        self.between_batches: Callable[[bool], None] | None = None

    def __len__(self) -> int:
        """The global batches in a whole epoch."""
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Generator[GlobalBatch]:
        self.end_pass()
        self._pass = weakref.ref(batches := self._batches())
        return batches

    def end_pass(self) -> None:
        """End a pass that an exception has left. Collected later, it would disturb the next."""
        close_if_alive(self._pass)

    def _batches(self) -> Generator[GlobalBatch]:
        if self._begun:
            self.epoch, self._position = self.epoch + 1, 0
        self._begun, (rank, size), dealer = True, world.place(), self._dealer
        identity = self._identity()
        order = epoch_order(self.epoch, **identity)[self._position :]
        balancer = self._balancer_for(rank, size)
        end = len(order) - len(order) % self.batch_size * self._drop_last
        dealer.begin(order[:end], rank, balancer.speeds)
        loaded = self._load() if dealer.batches else iter(())
        balancer.restart()
        for number in range(dealer.batches):
            self._between(deals=True)
            batch = GlobalBatch(dealer.deal(number), rank, loaded, self.optimizers)
            self._position += sum(batch.shares)
            try:
                yield batch
            finally:
                unread = batch.close()
            for _ in range(unread):
                next(loaded)
            dealer.forget(number)
            if self._balance:
                balancer.count_step(dealer, batch.shares)
        del loaded
        self._between(deals=False)
        self.epoch, self._position, self._begun = self.epoch + 1, 0, False

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A position that was loaded for that epoch still holds."""
        self._sampler.set_epoch(epoch)
        if epoch != self.epoch or self._begun:
            self.epoch, self._position, self._begun = int(epoch), 0, False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded. It loads on any number of ranks."""
        return self._sampler.state_dict() | {"epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place, which may be a ShardSampler's."""
        self._sampler.load_state_dict(state)
        self.epoch, self._position, self._begun = state["epoch"], state["position"], False

    def settings(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        own = {"batch_size": self.batch_size, "micro_batch_size": self._unit}
        identity = self._identity()
        identity["the data set's length"] = identity.pop("samples")
        return {**identity, **own, "drop_last": self._drop_last, "balance": self._balance}

    def _identity(self) -> dict[str, Any]:
        state = self._sampler.state_dict()
        return {name: state[name] for name in ("samples", "shuffle", "seed")}

    def _between(self, *, deals: bool) -> None:
        if self.between_batches is not None:
            self.between_batches(deals)

    def _balancer_for(self, rank: int, size: int) -> Balancer:
        ranks = world.all_ranks()
        if self._balancer is None or self._balancer[0] is not ranks:
            team.require_same(self.settings())
            self._balancer = ranks, Balancer(rank, size, self.batch_size, self._unit or 1)
        return self._balancer[1]

    def _load(self) -> Iterator[Any]:
        return iter(self._loader)

    def _split(self, part: list[int]) -> list[list[int]]:
        if self._unit is not None:
            return [part[at : at + self._unit] for at in range(0, len(part), self._unit)]
        return [piece.tolist() for piece in np.array_split(part, self._count_pieces(len(part)))]

    def _count_pieces(self, samples: int) -> int:
        return -(-samples // (self._most or samples))


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    """A loader process shares its rank's sockets, which stay open for as long as it lives."""
    parent = multiprocessing.parent_process()

    def follow_parent() -> None:
        assert parent is not None
        parent.join()
        os._exit(1)

    if users is not None:
        users(number)
    # It comes second, so that it blocks the signals that the user's function has blocked.
    threading.Thread(target=follow_parent, daemon=True).start()


def _check(dataset: object, optimizers: Sequence[Any], options: Mapping[str, Any]) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"GlobalLoader needs a data set with a length, not a {type(dataset).__name__}."
        )
    if not optimizers or not all(isinstance(each, DistributedOptimizer) for each in optimizers):
        raise UsageError(
            "GlobalLoader takes a data set and then a gradwire.DistributedOptimizer, or a list of "
            "them. It weighs each rank's gradient through that."
        )
    if not all(map(averages_all_ranks, optimizers)):
        raise UsageError("GlobalLoader deals to all ranks of the job.\nLeave out process_group.")
    for name in options.keys() & {"sampler", "batch_sampler", "in_order"}:
        raise UsageError(f"GlobalLoader chooses the samples and their order.\nLeave out {name}.")


def _check_sizes(batch_size: int, most: int | None, unit: int | None) -> None:
    sizes = {"batch_size": batch_size, "max_samples": most, "micro_batch_size": unit}
    for name, size in sizes.items():
        if (size is not None or name == "batch_size") and not (isinstance(size, int) and size > 0):
            raise UsageError(f"{name} must be a whole number from 1 up, not {size!r}.")
    if unit is not None and (batch_size % unit or unit > (most or unit)):
        raise UsageError(
            f"micro_batch_size={unit} must divide batch_size={batch_size}, and be at most "
            "max_samples."
        )
