"""Starts the reducer that all optimizers with a common parameter share."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradwire import compat, heap
from gradwire.comm import collectives, joining, nccl
from gradwire.comm.codecs import CODECS
from gradwire.comm.exchange import Exchange
from gradwire.comm.gloo import GlooExchange
from gradwire.comm.link import Link
from gradwire.engine import claim, replicas
from gradwire.engine.reducer import Reducer
from gradwire.engine.routes.router import sparse_weights
from gradwire.engine.table import Named, ParameterTable, named_parameters
from gradwire.errors import UsageError


class _Lease:
    """A link stays open while something holds its lease. Guarded tensors never do."""


class Share:
    """One optimizer's hold on a reducer. A later `join` of any that share it replaces that."""

    reducer: Reducer

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        group: dist.ProcessGroup,
        compression: str | None,
    ) -> None:
        self.model, self._optimizer = model, optimizer
        self.process_group, self.compression = group, compression
        #: The reducer's count of rounds at this optimizer's last step.
        self.stepped_at_round = 0
        #: The bytes that had been sent before this optimizer came.
        self.bytes_before = 0
        self._lease: _Lease | None = None

    def join(
        self, kvstore: str, priority: bool, timeout: float, settings: Mapping[str, Any]
    ) -> None:
        """Start a reducer on a new link, with all that earlier ones have learnt. Collective.

        It never reuses a link, because ranks could disagree on whether one is still alive.
        """
        named, lease = named_parameters(self.model, self._optimizer), _Lease()
        for option in ("process_group", "compression"):
            mine = getattr(self, option)
            if claim.lasting(lambda: any(getattr(s, option) != mine for s in _sharing(named))):  # noqa: B023
                raise UsageError(
                    f"Two DistributedOptimizers share parameters but not their {option}.\n"
                    f"Pass the same {option} to both."
                )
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
            replicas.start_from_first(link, table.named, self.model, {**own, **settings})
            exchange = self._open_exchange(link, table, kvstore)
        heap.keep_warm()
        reducer = Reducer(table, exchange, modules, priority)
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
        try:
            self.reducer.gates.open_all()
        finally:
            self._lease = None
            if not any(share.reducer is self.reducer for share in list(_shares)):
                joining.release(self.reducer.link, wait=True)

    def _open_exchange(self, link: Link, table: ParameterTable, kvstore: str) -> Exchange:
        topology, latency = joining.find_topology(link), joining.measure_latency(link)
        if self.compression:
            # Codecs work in host memory.
            return GlooExchange(link, topology, latency, CODECS[self.compression])
        backend = nccl.device_backend(link, {r.spec.device for r in table.records}, kvstore)
        if backend is None:
            return GlooExchange(link, topology, latency, None)
        return nccl.DeviceExchange(link, topology, latency, backend)


_shares: "weakref.WeakKeyDictionary[Share, None]" = weakref.WeakKeyDictionary()


def _sharing(named: Named) -> list[Share]:
    keys = {id(param) for _, param in named}
    return [share for share in list(_shares) if not keys.isdisjoint(share.reducer.table.by_id)]
