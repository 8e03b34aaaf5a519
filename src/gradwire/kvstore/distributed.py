"""A store over all workers. There is no other process: each worker serves a share of the keys."""

import threading
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import Tensor

from gradwire import compat, heap
from gradwire.errors import UsageError
from gradwire.kvstore.arguments import Batch, Key
from gradwire.kvstore.client import Client
from gradwire.kvstore.endpoint import Endpoint
from gradwire.kvstore.replies import Pull
from gradwire.kvstore.store import Handle, KVStore
from gradwire.kvstore.update_rules import UpdateRule
from gradwire.updater import State


class DistributedStore(KVStore):
    """The public calls on top of this worker's `Endpoint` and `Client`."""

    def __init__(
        self, type: str, group: dist.ProcessGroup, timeout: float, max_staleness: int | None
    ) -> None:
        super().__init__(type, group.rank(), group.size())
        heap.keep_warm()
        with compat.plain_modes():
            self._endpoint = Endpoint(group, timeout, self, asynchronous=type == "dist_async")
        self._client, self._staleness = Client(self._endpoint), max_staleness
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
            self._endpoint.barrier()

    def close(self) -> None:
        if not self._closed:
            super().close()
            self._endpoint.close()

    def _abandon(self, reason: str) -> None:
        self._endpoint.link.abandon(reason)

    def _current(self) -> UpdateRule:
        return self._endpoint.server.rule

    def _init(self, new: Mapping[Key, Tensor]) -> None:
        self._endpoint.init(new, on_device=self.type == "dist_device_sync")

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

    def _held(self, pull: Pull | None) -> Handle:
        if pull is None:
            return Handle()
        pull.store = self
        return pull

    def _keep_within_bound(self, keys: tuple[Key, ...]) -> None:
        if self._staleness is not None:
            self._client.wait_for_slowest(keys, self._staleness)

    def _use(self, rule: UpdateRule) -> None:
        with compat.plain_modes():
            self._endpoint.set_rule(rule)

    def _states(self) -> dict[Key, State]:
        with compat.plain_modes():
            return self._endpoint.fetch_states()

    def _load(self, found: Mapping[Key, State]) -> None:
        self._endpoint.load_states(found)
