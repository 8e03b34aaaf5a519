"""Puts what the servers send back into the user's tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from gradwire import compat
from gradwire.kvstore import values as arithmetic
from gradwire.kvstore.arguments import Batch
from gradwire.kvstore.pages import Directory, Stretch
from gradwire.kvstore.post import Header
from gradwire.kvstore.store import Handle
from gradwire.kvstore.tickets import Ticket, Tickets


class Pull(Handle):
    """A plain CPU tensor is filled as replies arrive. Any other is filled by `wait`."""

    ticket: Ticket

    def __init__(self, tickets: Tickets, directory: Directory) -> None:
        self._tickets, self._pages = tickets, directory.pages
        self._last_steps: list[Callable[[], None]] = []

    def wait(self) -> None:
        self._tickets.wait(self.ticket)
        with compat.plain_modes():
            while self._last_steps:
                self._last_steps.pop(0)()

    def is_completed(self) -> bool:
        if self.ticket.done and not self.ticket.error:
            self.wait()
        return self.ticket.done


class WholePull(Pull):
    def __init__(
        self, tickets: Tickets, directory: Directory, outs: Batch, plan: Sequence[Stretch]
    ) -> None:
        super().__init__(tickets, directory)
        self._targets = list(outs.first)
        strided = {s.place for s in plan if s.page.cut and not _is_flat(outs.first[s.place])}
        for index in outs.odd | strided | outs.more.keys():
            rest = outs.more.get(index, [])
            if index in outs.odd or index in strided:
                out, rest = outs.first[index], outs.all_of(index)
                self._targets[index] = torch.empty(out.shape, dtype=out.dtype, device="cpu")
            self._last_steps += [
                partial(arithmetic.write, out, self._targets[index]) for out in rest
            ]
        self.ticket = tickets.issue(sum(s.stop - s.start for s in plan), self._take)

    def _take(self, header: Header, parts: Sequence[Tensor]) -> None:
        page, index = self._pages[header["page"]], header["index"]
        values, targets = parts[0].view(page.dtype), self._targets[index : index + header["count"]]
        with torch.inference_mode():
            if page.cut:
                targets[0].view(-1)[page.slots[0].start : page.slots[0].stop].copy_(values)
            elif page.vectors:
                bounds = page.bounds[header["start"] : header["start"] + len(targets) + 1]
                sizes = [high - low for low, high in pairwise(bounds)]
                torch.split_with_sizes_copy(values, sizes, out=targets)
            else:
                compat.copy_all(targets, compat.split_like(values, targets))


class RowPull(Pull):
    """Each of `wanted` is row numbers and an out."""

    def __init__(
        self,
        tickets: Tickets,
        directory: Directory,
        wanted: Sequence[tuple[Tensor, Tensor]],
        due: int,
    ) -> None:
        super().__init__(tickets, directory)
        self._ids = [ids for ids, _ in wanted]
        self._rows = [
            torch.empty(len(ids), *out.shape[1:], dtype=out.dtype, device="cpu")
            for ids, out in wanted
        ]
        for (ids, out), rows in zip(wanted, self._rows, strict=True):
            self._last_steps.append(partial(_write_rows, out, ids, rows))
        self.ticket = tickets.issue(due, self._take)

    def _take(self, header: Header, parts: Sequence[Tensor]) -> None:
        page, index = self._pages[header["page"]], header["index"]
        slot = page.slots[header["start"]]
        low, high = rows_within(self._ids[index], slot.rows)
        if len(parts[0]):
            target = self._rows[index][low:high].view(high - low, -1)[:, slot.columns]
            target.copy_(parts[0].view(page.dtype).view(target.shape))


def rows_within(ids: Tensor, rows: range) -> tuple[int, int]:
    """The part of some sorted row numbers that lies in `rows`."""
    low, high = ids.numpy().searchsorted([rows.start, rows.stop]).tolist()
    return low, high


def _write_rows(out: Tensor, ids: Tensor, rows: Tensor) -> None:
    arithmetic.write(out, arithmetic.by_rows(ids, rows, out.shape))


def _is_flat(out: Tensor) -> bool:
    return out.layout == torch.strided and out.is_contiguous()
