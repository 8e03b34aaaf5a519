"""Starts the reducer that all optimizers and DDP wrappers with a common parameter share."""

import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradwire import compat, devices, heap
from gradwire.comm import collectives, joining, nccl
from gradwire.comm.codecs import CODECS
from gradwire.comm.exchange import Exchange
from gradwire.comm.gloo import GlooExchange
from gradwire.comm.link import Link
from gradwire.comm.staging import StagedExchange
from gradwire.engine import claim, replicas
from gradwire.engine.reducer import Reducer
from gradwire.engine.routes.router import sparse_weights
from gradwire.engine.table import Named, ParameterTable, Record
from gradwire.errors import UsageError


class _Lease:
    """A link stays open while something holds its lease. Guarded tensors never do."""


class Share:
    """A hold on a reducer. A later `join` of any that share it replaces that.

    A `wrapper` is DDP's class. It has made the ranks' weights equal, and arms each backward pass.
    """

    reducer: Reducer

    def __init__(
        self,
        model: nn.Module,
        group: dist.ProcessGroup,
        compression: str | None,
        *,
        wrapper: bool = False,
    ) -> None:
        self.model, self.wrapper = model, wrapper
        self.process_group, self.compression = group, compression
        #: The reducer's count of rounds at this optimizer's last step.
        self.stepped_at_round = 0
        #: The bytes that had been sent before this optimizer came.
        self.bytes_before = 0
        self._lease: _Lease | None = None

    def join(
        self,
        named: Named,
        kvstore: str,
        priority: bool,
        timeout: float,
        settings: Mapping[str, Any],
    ) -> None:
        """Start a reducer on a new link, with all that earlier ones have learnt. Collective.

        It never reuses a link, because ranks could disagree on whether one is still alive.
        """
        lease = _Lease()
        for option in ("process_group", "compression"):
            if claim.lasting(partial(self._differs, named, option)):
                raise UsageError(
                    "Two DistributedOptimizers or wrappers share parameters but not their "
                    f"{option}.\nPass the same {option} to both."
                )
        # A wrapper that has been dropped must be gone on all ranks, since it sends the buffers.
        claim.lasting(lambda: any(share.wrapper for share in _sharing(named)))
        shares = _sharing(named)
        earlier = {share.reducer.link.name: share.reducer for share in shares}
        for reducer in earlier.values():
            reducer.retire()
        link = joining.open_link(self.process_group, timeout, owner=lease)
        with compat.plain_modes():
            # An optimizer that has been dropped may linger on some ranks. It hands nothing on.
            everywhere = collectives.all_gather_json(link, list(earlier), "named its optimizers")
            kept = [earlier[name] for name in everywhere[0] if all(name in e for e in everywhere)]
            table = ParameterTable.of(named, [reducer.table for reducer in kept])
            modules = list(dict.fromkeys(m for s in (self, *shares) for m in s.model.modules()))
            own, sparse = {"kvstore": kvstore, "priority": priority}, sparse_weights(modules)
            own["compression"] = self.compression
            own["The list of embeddings with sparse=True"] = [
                n for n, p in named if id(p) in sparse
            ]
            replicas.check(link, table.named, {**own, **settings})
            # An elastic job has given its ranks one set of weights, which need not be rank 0's.
            if not (self.wrapper or link.recoverable):
                replicas.start_from_first(link, table.named, self.model)
            used = {record.spec.device for record in table.records}
            exchange = open_exchange(link, used, kvstore, self.compression)
        heap.keep_warm()
        reducer = Reducer(table, exchange, modules, priority)
        reducer.wrapper_shares.update(share for share in (self, *shares) if share.wrapper)
        link.waited = sum(each.link.waited for each in kept)
        link.data.bytes_sent = sum(each.link.data.bytes_sent for each in kept)
        if self._lease is None:
            self.bytes_before = link.data.bytes_sent
        for share in (*shares, self):
            share.reducer, share.stepped_at_round, share._lease = reducer, 0, lease
        _shares[self] = None

    def leave(self) -> None:
        """Apply what is pending. The last optimizer to leave also closes the link."""
        _shares.pop(self, None)
        self.reducer.wrapper_shares.discard(self)
        try:
            self.reducer.gates.open_all()
            self.reducer.gates.unwatch_all()
        finally:
            self._lease = None
            if not any(share.reducer is self.reducer for share in list(_shares)):
                joining.release(self.reducer.link, wait=True)

    def give_up(self) -> list[Record]:
        """Leave a reducer whose link has failed. Returns the weights whose update was dropped."""
        _shares.pop(self, None)
        return self.reducer.give_up()

    def _differs(self, named: Named, option: str) -> bool:
        return any(getattr(each, option) != getattr(self, option) for each in _sharing(named))


def open_exchange(
    link: Link,
    used: Collection[torch.device],
    kvstore: str,
    compression: str | None,
    *,
    for_shards: bool = False,
) -> Exchange:
    """The exchange for tensors on the devices `used`. This is a collective call."""
    topology, latency = joining.find_topology(link), joining.measure_latency(link)
    codec = CODECS[compression] if compression else None
    if (backend := nccl.device_backend(link, used, kvstore)) is not None:
        if for_shards:
            # With two levels, only each host's first rank would own anything.
            topology = joining.Topology(link.rank, (tuple(range(link.size)),))
        return nccl.DeviceExchange(link, topology, latency, codec, backend, next(iter(used)))
    kind = StagedExchange if any(map(devices.has_streams, used)) else GlooExchange
    return kind(link, topology, latency, codec)


_shares: "weakref.WeakKeyDictionary[Share, None]" = weakref.WeakKeyDictionary()


def _sharing(named: Named) -> list[Share]:
    keys = {id(param) for _, param in named}
    return [share for share in list(_shares) if not keys.isdisjoint(share.reducer.table.by_id)]


def is_shared(named: Named) -> bool:
    """Whether any of these parameters belongs to a reducer."""
    return bool(_sharing(named))
