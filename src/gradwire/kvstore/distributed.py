"""A store over all workers. There is no other process: each worker serves a share of the keys."""

import threading
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import Tensor

from gradwire import compat, heap
from gradwire.errors import UsageError
from gradwire.kvstore import stocking
from gradwire.kvstore.arguments import Batch, Key
from gradwire.kvstore.client import Client
from gradwire.kvstore.node import Node
from gradwire.kvstore.store import Handle, KVStore
from gradwire.kvstore.updaters import Updater
from gradwire.updater import State


class DistributedStore(KVStore):
    def __init__(
        self, type: str, group: dist.ProcessGroup, timeout: float, max_staleness: int | None
    ) -> None:
        super().__init__(type, group.rank(), group.size())
        heap.keep_warm()
        with compat.plain_modes():
            self._node = Node(group, timeout, self, asynchronous=type == "dist_async")
        self._client, self._staleness = Client(self._node), max_staleness
        self._sending = threading.Lock()

    @staticmethod
    def check_staleness(max_staleness: object, type: str) -> None:
        if max_staleness is None:
            return
        if type != "dist_async":
            raise UsageError(
                f'max_staleness is for "dist_async", and {type!r} has none. Leave it out.'
            )
        if (
            not isinstance(max_staleness, int)
            or isinstance(max_staleness, bool)
            or max_staleness < 0
        ):
            raise UsageError(
                f"max_staleness must be a whole number from 0 up, not {max_staleness!r}."
            )

    def barrier(self) -> None:
        super().barrier()
        with compat.plain_modes():
            self._node.barrier()

    def close(self) -> None:
        if not self._closed:
            super().close()
            self._node.close()

    def _abandon(self, reason: str) -> None:
        self._node.link.abandon(reason)

    def _current(self) -> Updater:
        return self._node.server.updater

    def _init(self, new: Mapping[Key, Tensor]) -> None:
        stocking.init(self._node, new, on_device=self.type == "dist_device_sync")

    def _exchange(
        self, values: Batch | None, outs: Batch | None, priority: float, waits: bool
    ) -> Handle:
        if values and outs and self._staleness is not None:
            # The bound is checked between the two, or a bound of 0 would let a pull run ahead.
            self._exchange(values, None, priority, False)
            values = None
        self._keep_within_bound((values or outs or Batch((), [])).keys)
        with self._sending:
            pull = self._client.exchange(values, outs, priority, waits=waits, codec=self._codec)
        return self._held(pull)

    def _pull_rows(self, wanted: Sequence[tuple[Key, Tensor, Tensor]], priority: float) -> Handle:
        self._keep_within_bound(tuple(dict.fromkeys(key for key, _, _ in wanted)))
        with self._sending:
            return self._held(self._client.pull_rows(wanted, priority))

    def _held(self, pull: Handle | None) -> Handle:
        handle = pull or Handle()
        # The store must not close while a pull can still be waited for.
        vars(handle)["_store"] = self
        return handle

    def _keep_within_bound(self, keys: tuple[Key, ...]) -> None:
        if self._staleness is not None:
            self._client.wait_for_slowest(keys, self._staleness)

    def _use(self, updater: Updater) -> None:
        with compat.plain_modes():
            self._node.use(updater)

    def _states(self) -> dict[Key, State]:
        with compat.plain_modes():
            return stocking.fetch_states(self._node)

    def _load(self, found: Mapping[Key, State]) -> None:
        stocking.load_states(self._node, found)
