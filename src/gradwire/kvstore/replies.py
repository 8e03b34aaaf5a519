"""Requests that wait for the servers' replies, and pulls, which write those to tensors."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.link import Link
from gradwire.errors import PeerError
from gradwire.kvstore import tensor_ops
from gradwire.kvstore.arguments import Batch
from gradwire.kvstore.pages import PageTable, SlotRange
from gradwire.kvstore.store import Handle
from gradwire.kvstore.transport import Header

#: Gets a reply's header and tensors, on the thread that received it.
OnReply = Callable[[Header, Sequence[Tensor]], None]

_ADVICE = (
    "In a synchronous store, every worker must push each key equally often, and push it before it "
    "waits for another key. If that worker is only slow, raise timeout=."
)
_EXPLAINING_SECONDS = 2.0


@dataclass
class PendingRequest:
    """A request that is `due` so many more replies. One reply may count for several."""

    id: int
    due: int
    on_reply: OnReply | None
    error: str = ""

    @property
    def done(self) -> bool:
        return self.due <= 0 or bool(self.error)


class PendingRequests:
    """This worker's open requests. `expire` asks the servers what a late one is waiting for."""

    def __init__(self, link: Link, timeout: float, expire: Callable[[int], None]) -> None:
        self._link, self._timeout, self._expire = link, timeout, expire
        self._lock, self._numbers = threading.Lock(), count()
        self._open: dict[int, PendingRequest] = {}

    def open(self, due: int, on_reply: OnReply | None = None) -> PendingRequest:
        request = PendingRequest(next(self._numbers), due, on_reply)
        if due:
            self._open[request.id] = request
        return request

    def receive(self, header: Header, parts: Sequence[Tensor]) -> None:
        if (request := self._open.get(header["id"])) is None:
            return
        if "error" not in header and request.on_reply is not None:
            request.on_reply(header, parts)
        with self._lock:
            request.error = request.error or header.get("error", "")
            request.due -= header.get("count", 1)
            if not request.done:
                return
            self._open.pop(request.id, None)
        self._link.note_progress()

    def wait(self, request: PendingRequest) -> None:
        """Wait for all replies. Only this request's own replies restart its timeout."""
        due, since = request.due, time.monotonic()

        def ended() -> bool:
            nonlocal due, since
            if request.due != due:
                due, since = request.due, time.monotonic()
            return request.done or time.monotonic() - since > self._timeout

        self._link.wait(ended)
        waited = ""
        if not request.done:
            self._expire(request.id)
            deadline = time.monotonic() + _EXPLAINING_SECONDS
            self._link.wait(lambda: request.done or time.monotonic() > deadline)
            waited = f"Rank {self._link.rank} waited {self._timeout:g} s for the store. "
        if request.due > 0 or request.error:
            self._open.pop(request.id, None)
            request.error = request.error or "Nothing has arrived."
            advice = (
                "Make the same calls on all workers, or on one."
                if "set_opt" in request.error
                else _ADVICE
            )
            raise PeerError(f"{waited}{request.error}\n{advice}")


class Pull(Handle):
    """The handle of a pull. Replies go straight into dense CPU tensors, and `wait` fills others."""

    request: PendingRequest
    #: The store, which would close if it were collected while this can still be waited for.
    store: object

    def __init__(self, pending: PendingRequests, table: PageTable) -> None:
        self._pending, self._pages = pending, table.pages
        self._last_steps: list[Callable[[], None]] = []

    def wait(self) -> None:
        self._pending.wait(self.request)
        with compat.plain_modes():
            while self._last_steps:
                self._last_steps.pop(0)()

    def is_completed(self) -> bool:
        if self.request.done and not self.request.error:
            self.wait()
        return self.request.done


class WholePull(Pull):
    """A pull of whole values."""

    def __init__(
        self, pending: PendingRequests, table: PageTable, outs: Batch, plan: Sequence[SlotRange]
    ) -> None:
        super().__init__(pending, table)
        self._targets = list(outs.first)
        strided = {s.place for s in plan if s.page.cut and not _is_flat(outs.first[s.place])}
        for index in outs.odd | strided | outs.more.keys():
            rest = outs.more.get(index, [])
            if index in outs.odd or index in strided:
                out, rest = outs.first[index], outs.all_of(index)
                self._targets[index] = torch.empty(out.shape, dtype=out.dtype, device="cpu")
            self._last_steps += [
                partial(tensor_ops.write, out, self._targets[index]) for out in rest
            ]
        self.request = pending.open(sum(s.stop - s.start for s in plan), self._take)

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
    """A pull of some rows. Each of `wanted` is sorted row numbers, and the tensor to write to."""

    def __init__(
        self,
        pending: PendingRequests,
        table: PageTable,
        wanted: Sequence[tuple[Tensor, Tensor]],
        due: int,
    ) -> None:
        super().__init__(pending, table)
        self._ids = [ids for ids, _ in wanted]
        self._rows = [
            torch.empty(len(ids), *out.shape[1:], dtype=out.dtype, device="cpu")
            for ids, out in wanted
        ]
        for (ids, out), rows in zip(wanted, self._rows, strict=True):
            self._last_steps.append(partial(_write_rows, out, ids, rows))
        self.request = pending.open(due, self._take)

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
    tensor_ops.write(out, tensor_ops.by_rows(ids, rows, out.shape))


def _is_flat(out: Tensor) -> bool:
    return out.layout == torch.strided and out.is_contiguous()
