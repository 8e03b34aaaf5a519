"""This worker's pushes and pulls, as messages to the servers of their pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.codecs import Codec
from gradwire.kvstore import tensor_ops
from gradwire.kvstore.arguments import Batch, Key
from gradwire.kvstore.endpoint import Endpoint
from gradwire.kvstore.pages import MOST_SLOTS, SlotRange
from gradwire.kvstore.replies import Pull, RowPull, WholePull, rows_within
from gradwire.kvstore.server import FIRST
from gradwire.kvstore.transport import Header, Scope

_KEYS_A_MESSAGE = 1000


class Client:
    """Turns calls into messages, and keeps this worker's residuals. It is not thread-safe."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._table = endpoint, endpoint.table
        #: By page: what compression has left out, and how often each slot has been pushed.
        self._residuals: dict[int, Tensor] = {}
        self._pushes: dict[int, np.ndarray] = {}

    def exchange(
        self,
        values: Batch | None,
        outs: Batch | None,
        priority: float = 0.0,
        *,
        waits: bool = False,
        codec: Codec | None = None,
        extra: Any = None,
    ) -> Pull | None:
        """Push, pull, or both, of the same keys. `extra` goes to the update rule with each push.

        `waits` promises that `values` stay unchanged until the pull is done, which saves a copy.
        """
        endpoint, keys = self._endpoint, (values or outs or Batch((), [])).keys
        endpoint.check()
        sums = _summed(values) if values else []
        plan = self._table.plan(keys, [i for i in _unusual(values) if sums[i].is_sparse])
        pull = WholePull(endpoint.pending, self._table, outs, plan) if outs else None
        header: Header = {"op": "data", "push": values is not None, "priority": priority}
        header |= {"id": pull.request.id} if pull else {}
        header |= {"extra": extra} if extra is not None else {}
        self._order([keys[s.place] for s in plan if s.page.cut and not s.page.slots[0].start])
        # Peers' messages go first, so that the links are busy while this worker serves itself.
        own: list[tuple[SlotRange, Header, list[Tensor]]] = []
        with compat.traced("push" if values else "pull"):
            for span in plan:
                fields, parts = self._payload(sums, span, codec, waits) if values else ({}, [])
                if values and endpoint.asynchronous:
                    self._count(span)[:] += 1
                if span.page.owner == endpoint.link.rank:
                    own.append((span, header | fields, parts))
                else:
                    self._send(span, header | fields, parts)
            for message in own:
                self._send(*message)
        return pull

    def pull_rows(self, wanted: Sequence[tuple[Key, Tensor, Tensor]], priority: float) -> Pull:
        """Each of `wanted` is a key, its sorted row numbers, and an out."""
        self._endpoint.check()
        locations = [self._table.locations[key] for key, _, _ in wanted]
        pairs = [(ids, out) for _, ids, out in wanted]
        pull = RowPull(self._endpoint.pending, self._table, pairs, sum(map(len, locations)))
        header = {"op": "data", "push": False, "priority": priority, "id": pull.request.id}
        self._order(
            [
                key
                for (key, _, _), location in zip(wanted, locations, strict=True)
                if location[0][0].cut
            ]
        )
        for index, ((ids, _), location) in enumerate(zip(pairs, locations, strict=True)):
            for page, slot in location:
                rows = page.slots[slot].rows
                within = (ids[slice(*rows_within(ids, rows))] - rows.start).int()
                self._send(SlotRange(page, slot, slot + 1, index), header, [within])
        return pull

    def wait_for_slowest(self, keys: tuple[Key, ...], lead: int) -> None:
        """Wait until this worker's pushes of `keys` lead no other's by more than `lead`."""
        plan = [s for s in self._table.plan(keys) if not s.page.cut or not s.page.slots[0].start]
        asked = [(s, needs) for s in plan if (needs := self._count(s) - lead).max() > 0]
        request = self._endpoint.pending.open(sum(s.stop - s.start for s, _ in asked))
        for span, needs in asked:
            header = {"op": "lead", "id": request.id, "needs": needs.tolist(), "priority": FIRST}
            self._send(span, header, [])
        self._endpoint.pending.wait(request)

    def _order(self, keys: list[Key]) -> None:
        """In an asynchronous store: ask rank 0 for a turn at keys that have several pages."""
        for at in range(0, len(keys), _KEYS_A_MESSAGE) if self._endpoint.asynchronous else ():
            header = {"op": "order", "keys": keys[at : at + _KEYS_A_MESSAGE]}
            self._endpoint.transport.send(0, header, priority=FIRST)

    def _count(self, span: SlotRange) -> np.ndarray:
        """This worker's pushes to each slot of `span`, as a view that can be changed."""
        if span.page.number not in self._pushes:
            self._pushes[span.page.number] = np.zeros(1 if span.page.cut else MOST_SLOTS, np.int64)
        return self._pushes[span.page.number][span.start : span.stop]

    def _send(self, span: SlotRange, header: Header, parts: Sequence[Tensor]) -> None:
        page, start, stop, index = span
        header = header | {"page": page.number, "start": start, "stop": stop, "index": index}
        self._endpoint.transport.send(
            page.owner, header, parts, header["priority"], Scope(page.number, start, stop)
        )

    def _payload(
        self, sums: list[Tensor], span: SlotRange, codec: Codec | None, waits: bool
    ) -> tuple[Header, list[Tensor]]:
        """The fields and tensors of the message that pushes to `span`."""
        page, start, stop, index = span
        if sums[index].is_sparse:
            return {}, _rows_of(sums[index], span)
        if page.cut:
            if sums[index].ndim != 1:
                # Flattening may copy, so all pages of the key share one result.
                sums[index] = sums[index].reshape(-1)
            values = sums[index][page.slots[0].start : page.slots[0].stop]
        else:
            join = torch.cat if page.vectors else compat.join
            values = join(sums[index : index + stop - start])
        if codec is None or codec.ratio(page.dtype) >= 1:
            # Joining several keys has copied them, and the transport copies what stays here.
            if waits or stop - start > 1 or page.owner == self._endpoint.link.rank:
                return {}, [values.contiguous()]
            return {}, [values.clone(memory_format=torch.contiguous_format)]
        if page.number not in self._residuals:
            self._residuals[page.number] = torch.zeros(
                page.capacity, dtype=torch.float32, device="cpu"
            )
        residual = self._residuals[page.number][page.bounds[start] : page.bounds[stop]]
        return {"codec": codec.name}, [codec.compress(values.float(), residual)]


def _unusual(values: Batch | None) -> list[int]:
    """The indices of the keys that have anything other than one dense CPU tensor."""
    return sorted(values.odd | values.more.keys()) if values else []


def _summed(values: Batch) -> list[Tensor]:
    """A tensor on the CPU for each key. A list is summed on the device of its first tensor."""
    sums = list(values.first)
    for index in _unusual(values):
        sums[index] = tensor_ops.total(values.all_of(index), sums[index].device).cpu()
    return sums


def _rows_of(sparse: Tensor, span: SlotRange) -> list[Tensor]:
    slot, ids = span.page.slots[span.start], sparse.indices()[0]
    low, high = rows_within(ids, slot.rows)
    rows = sparse.values()[low:high].reshape(high - low, sparse.shape[1:].numel())[:, slot.columns]
    return [
        rows.clone(memory_format=torch.contiguous_format),
        (ids[low:high] - slot.rows.start).int(),
    ]
