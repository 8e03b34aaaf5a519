"""This worker's pushes and pulls, as messages to the servers of their pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.codecs import Codec
from gradwire.kvstore import values as arithmetic
from gradwire.kvstore.arguments import Batch, Key
from gradwire.kvstore.node import Node
from gradwire.kvstore.pages import MOST_SLOTS, Stretch
from gradwire.kvstore.post import Header, Scope
from gradwire.kvstore.pulls import Pull, RowPull, WholePull, rows_within
from gradwire.kvstore.server import FIRST

_KEYS_A_MESSAGE = 1000


class Client:
    """One thread uses it at a time."""

    def __init__(self, node: Node) -> None:
        self._node, self._directory = node, node.directory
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
        """Push, pull, or both, of the same keys. `extra` goes to the updater with each push."""
        node, keys = self._node, (values or outs or Batch((), [])).keys
        node.check()
        sums = _summed(values) if values else []
        plan = self._directory.plan(keys, [i for i in _unusual(values) if sums[i].is_sparse])
        pull = WholePull(node.tickets, self._directory, outs, plan) if outs else None
        header: Header = {"op": "data", "push": values is not None, "priority": priority}
        header |= {"ticket": pull.ticket.number} if pull else {}
        header |= {"extra": extra} if extra is not None else {}
        self._order([keys[s.place] for s in plan if s.page.cut and not s.page.slots[0].start])
        flat: tuple[int, Tensor] | None = None
        # The peers' links get busy first, and this worker's own pages are served meanwhile.
        own: list[tuple[Stretch, Header, list[Tensor]]] = []
        with compat.traced("push" if values else "pull"):
            for stretch in plan:
                parts, coded = [], {}
                if values and sums[stretch.place].is_sparse:
                    parts = _rows_of(sums[stretch.place], stretch)
                elif values:
                    if stretch.page.cut and (flat is None or flat[0] != stretch.place):
                        flat = stretch.place, sums[stretch.place].reshape(-1)
                    whole = flat[1] if flat and stretch.page.cut else None
                    parts = [self._dense(sums, whole, stretch, codec, waits)]
                    coded = (
                        {"codec": codec.name}
                        if codec and codec.ratio(stretch.page.dtype) < 1
                        else {}
                    )
                if values and node.asynchronous:
                    self._count(stretch)[:] += 1
                if stretch.page.owner == node.link.rank:
                    own.append((stretch, header | coded, parts))
                else:
                    self._send(stretch, header | coded, parts)
            for letter in own:
                self._send(*letter)
        return pull

    def pull_rows(self, wanted: Sequence[tuple[Key, Tensor, Tensor]], priority: float) -> Pull:
        self._node.check()
        homes = [self._directory.homes[key] for key, _, _ in wanted]
        pairs = [(ids, out) for _, ids, out in wanted]
        pull = RowPull(self._node.tickets, self._directory, pairs, sum(map(len, homes)))
        header = {"op": "data", "push": False, "priority": priority, "ticket": pull.ticket.number}
        self._order(
            [key for (key, _, _), home in zip(wanted, homes, strict=True) if home[0][0].cut]
        )
        for index, ((ids, _), home) in enumerate(zip(pairs, homes, strict=True)):
            for page, slot in home:
                rows = page.slots[slot].rows
                within = (ids[slice(*rows_within(ids, rows))] - rows.start).int()
                self._send(Stretch(page, slot, slot + 1, index), header, [within])
        return pull

    def wait_for_slowest(self, keys: tuple[Key, ...], lead: int) -> None:
        """Until this worker's pushes of `keys` lead no other worker's by more than `lead`."""
        plan = [
            s for s in self._directory.plan(keys) if not s.page.cut or not s.page.slots[0].start
        ]
        asked = [(s, needs) for s in plan if (needs := self._count(s) - lead).max() > 0]
        ticket = self._node.tickets.issue(sum(s.stop - s.start for s, _ in asked))
        for stretch, needs in asked:
            header = {
                "op": "lead",
                "ticket": ticket.number,
                "needs": needs.tolist(),
                "priority": FIRST,
            }
            self._send(stretch, header, [])
        self._node.tickets.wait(ticket)

    def _order(self, keys: list[Key]) -> None:
        for at in range(0, len(keys), _KEYS_A_MESSAGE) if self._node.asynchronous else ():
            header = {"op": "order", "keys": keys[at : at + _KEYS_A_MESSAGE]}
            self._node.post.send(0, header, priority=FIRST)

    def _count(self, stretch: Stretch) -> np.ndarray:
        if stretch.page.number not in self._pushes:
            self._pushes[stretch.page.number] = np.zeros(
                1 if stretch.page.cut else MOST_SLOTS, np.int64
            )
        return self._pushes[stretch.page.number][stretch.start : stretch.stop]

    def _send(self, stretch: Stretch, header: Header, parts: Sequence[Tensor]) -> None:
        page, start, stop, index = stretch
        header = header | {"page": page.number, "start": start, "stop": stop, "index": index}
        self._node.post.send(
            page.owner, header, parts, header["priority"], Scope(page.number, start, stop)
        )

    def _dense(
        self,
        sums: list[Tensor],
        whole: Tensor | None,
        stretch: Stretch,
        codec: Codec | None,
        waits: bool,
    ) -> Tensor:
        page, start, stop, index = stretch
        if whole is not None:
            values = whole[page.slots[0].start : page.slots[0].stop]
        else:
            join = torch.cat if page.vectors else compat.join
            values = join(sums[index : index + stop - start])
        if codec is None or codec.ratio(page.dtype) >= 1:
            # A join of several is a copy already, and the post copies what goes to this worker.
            private = waits or stop - start > 1 or page.owner == self._node.link.rank
            return (
                values.contiguous()
                if private
                else values.clone(memory_format=torch.contiguous_format)
            )
        if page.number not in self._residuals:
            self._residuals[page.number] = torch.zeros(
                page.capacity, dtype=torch.float32, device="cpu"
            )
        residual = self._residuals[page.number][page.bounds[start] : page.bounds[stop]]
        return codec.compress(values.float(), residual)


def _unusual(values: Batch | None) -> list[int]:
    return sorted(values.odd | values.more.keys()) if values else []


def _summed(values: Batch) -> list[Tensor]:
    """A tensor on the CPU for each key. A list is summed on the device of its first tensor."""
    sums = list(values.first)
    for index in _unusual(values):
        sums[index] = arithmetic.total(values.all_of(index), sums[index].device).cpu()
    return sums


def _rows_of(sparse: Tensor, stretch: Stretch) -> list[Tensor]:
    slot, ids = stretch.page.slots[stretch.start], sparse.indices()[0]
    low, high = rows_within(ids, slot.rows)
    rows = sparse.values()[low:high].reshape(high - low, sparse.shape[1:].numel())[:, slot.columns]
    return [
        rows.clone(memory_format=torch.contiguous_format),
        (ids[low:high] - slot.rows.start).int(),
    ]
