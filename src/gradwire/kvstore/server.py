"""Serves this worker's pages to all workers. Requests are handled one at a time, and none blocks.

In a synchronous store, a slot is updated when every worker has pushed to it, and a pull waits for
the round of its worker's last push. In an asynchronous store, each push is an update. There, rank 0
puts the requests for a key with several pages in one order, which all its pages follow. So a pull
never sees a push in some pages and not in others.
"""

import math
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.kvstore.arguments import Key
from gradwire.kvstore.pages import Page, PageTable
from gradwire.kvstore.served_page import Push, Received, ServedPage, Waiter
from gradwire.kvstore.states import describe_state, rebuild_state
from gradwire.kvstore.transport import Header, Transport
from gradwire.kvstore.update_rules import REPLACE, MXNetOptimizer, UpdateRule

#: The priority of what others wait for, and of what must come after everything else.
FIRST, LAST = math.inf, -math.inf


class Server:
    """The pages that this worker owns, and a handler for each kind of request."""

    transport: Transport

    def __init__(self, table: PageTable, rank: int, workers: int, asynchronous: bool) -> None:
        self._table, self._rank, self._workers = table, rank, workers
        self._asynchronous = asynchronous
        self.lock = threading.RLock()
        self.pages: dict[int, ServedPage] = {}
        #: Requests come on several threads, and their work on a GPU must have one order.
        self._stream = devices.Stream.current(devices.HOST)
        self.rule: UpdateRule = REPLACE
        #: Which call of `set_optimizer` or `set_updater` that came from.
        self.call_number = 0
        self._present = list(range(workers))
        #: How many barriers each worker has come to.
        self._barriers = [0] * workers
        #: For each worker: how many slots of its pushes have yet to be applied.
        self._unapplied = [0] * workers
        #: Requests to be answered when their worker has no such slots left.
        self._draining: list[Received] = []
        self._handlers: dict[str, Callable[[Received], None]] = {
            "data": self._data,
            "order": self._order,
            "turn": self._turn,
            "lead": self._lead,
            "flush": self._acknowledge,
            "barrier": self._barrier,
            "drain": self._drain,
            "optimizer": self._set_named,
            "dump": self._dump,
            "load": self._load,
            "set": self._set,
            "expire": self._expire,
            "leave": self._leave,
        }

    def open_slot(self, page: Page, device: torch.device) -> Tensor:
        """The memory of a page's next slot. A page lies on the device of its first key."""
        with self.lock:
            if page.number not in self.pages:
                self.pages[page.number] = ServedPage(page, self._workers, device)
            if devices.has_streams(device) and not devices.has_streams(self._stream.device):
                self._stream = devices.Stream.current(device)
            return self.pages[page.number].open_slot()

    def set_rule(self, rule: UpdateRule, call_number: int) -> None:
        with self.lock:
            self.rule, self.call_number = rule, call_number
            for served in self.pages.values():
                served.states = [{} for _ in served.states]

    def handle(self, worker: int, header: Header, parts: Sequence[Tensor]) -> None:
        with self.lock, self._stream.entered():
            self._handlers[header["op"]](Received(worker, header, parts))
            for request in [r for r in self._draining if not self._unapplied[r.worker]]:
                self._draining.remove(request)
                self._acknowledge(request)

    def _reply(self, request: Received, parts: Sequence[Tensor] = (), **fields: Any) -> None:
        header = {"op": "reply", "id": request.header["id"], **fields}
        parts = [part.cpu() for part in parts]
        self.transport.send(request.worker, header, parts, request.header.get("priority", FIRST))

    def _acknowledge(self, request: Received) -> None:
        self._reply(request)

    def _data(self, request: Received) -> None:
        """A push, a pull, or both."""
        served, header = self.pages[request.header["page"]], request.header
        if header["push"]:
            self._unapplied[request.worker] += header["stop"] - header["start"]
        if self._asynchronous and served.page.cut:
            served.queued[request.worker].append(request)
            self._take_turns(served)
        else:
            self._serve(served, request)

    def _serve(self, served: ServedPage, request: Received) -> None:
        header, worker, queue = request.header, request.worker, served.pushes
        start, stop = header["start"], header["stop"]
        if header["push"] and self._asynchronous:
            with compat.traced("update"):
                served.update(start, stop, [served.decode(request)], self.rule, header.get("extra"))
            queue.pushed[worker, start:stop] += 1
            self._unapplied[worker] -= stop - start
        elif header["push"]:
            for low, high, pushes in queue.add(worker, Push(start, stop, served.decode(request))):
                with compat.traced("update"):
                    served.update(low, high, pushes, self.rule)
                self._unapplied = [count - (high - low) for count in self._unapplied]
        if "id" in header and self._asynchronous:
            self._send_values(served, request, start, stop, {})
        elif "id" in header:
            # The request must not keep a push's frame alive.
            pull = request._replace(parts=()) if header["push"] else request
            served.waiters.append(
                Waiter(pull, start, stop, queue.pushed[worker, start:stop].copy())
            )
        self._wake(served, start, stop)

    def _wake(self, served: ServedPage, start: int, stop: int) -> None:
        """Answer the requests that wait for slots in this range, for those slots that are ready."""
        queue, left = served.pushes, []
        copies: dict[tuple[int, int], Tensor] = {}
        for waiter in served.waiters:
            if waiter.stop <= start or stop <= waiter.start:
                left.append(waiter)
                continue
            span = slice(waiter.start, waiter.stop)
            counts = queue.done[span]
            if self._asynchronous:
                # A worker that waits at a barrier would never catch up.
                mine = self._barriers[waiter.request.worker]
                running = [rank for rank in self._present if self._barriers[rank] <= mine]
                counts = queue.pushed[running or slice(None), span].min(axis=0)
            met = counts >= waiter.needs
            edges = [0, *(np.flatnonzero(met[1:] != met[:-1]) + 1).tolist(), len(met)]
            for low, high in pairwise(edges):
                part = Waiter(
                    waiter.request, span.start + low, span.start + high, waiter.needs[low:high]
                )
                if met[low] and self._asynchronous:
                    self._reply(part.request, count=high - low)
                elif met[low]:
                    self._send_values(served, part.request, part.start, part.stop, copies)
                elif len(self._present) == self._workers or not self._refuse(
                    served, part, gone=True
                ):
                    left.append(part)
        served.waiters = left

    def _send_values(
        self,
        served: ServedPage,
        request: Received,
        start: int,
        stop: int,
        copies: dict[tuple[int, int], Tensor],
    ) -> None:
        if request.parts and not request.header["push"]:
            values = served.values[start][request.parts[0].view(torch.int32).long()]
        elif request.worker == self._rank:
            values = served.span(start, stop)
        else:
            if (start, stop) not in copies:
                copies[start, stop] = served.span(start, stop).to(devices.HOST, copy=True)
            values = copies[start, stop]
        index = request.header["index"] + start - request.header["start"]
        self._reply(
            request, [values], page=served.page.number, start=start, count=stop - start, index=index
        )

    def _refuse(self, served: ServedPage, waiter: Waiter, *, gone: bool) -> bool:
        """Fail a request that waits for another worker's push, and return whether it did.

        With `gone`, only workers that have left count. Without it, only those still present do.
        """
        behind = served.pushes.pushed[:, waiter.start : waiter.stop] < waiter.needs
        ranks = [
            r for r in np.flatnonzero(behind.any(axis=1)).tolist() if (r in self._present) != gone
        ]
        if not ranks or (gone and self._asynchronous):
            return False
        slot = waiter.start + int(behind[ranks[0]].argmax())
        key, theirs = served.page.slots[slot].key, served.pushes.pushed[ranks[0], slot]
        mine = served.pushes.pushed[waiter.request.worker, slot]
        has = "has finished, and had" if gone else "has"
        text = f"Rank {ranks[0]} {has} pushed key {key!r} {theirs} times"
        self._reply(waiter.request, error=f"{text}, and rank {waiter.request.worker} {mine} times.")
        return True

    def _order(self, request: Received) -> None:
        """On rank 0: tell all servers whose request for these keys comes next."""
        for worker in range(self._workers):
            header = {"op": "turn", "keys": request.header["keys"], "worker": request.worker}
            self.transport.send(worker, header, priority=FIRST)

    def _turn(self, request: Received) -> None:
        keys: list[Key] = request.header["keys"]
        for page, _ in (location for key in keys for location in self._table.locations[key]):
            if page.owner == self._rank:
                self.pages[page.number].turns.append(request.header["worker"])
                self._take_turns(self.pages[page.number])

    def _take_turns(self, served: ServedPage) -> None:
        while served.turns and served.queued[served.turns[0]]:
            self._serve(served, served.queued[served.turns.popleft()].popleft())

    def _lead(self, request: Received) -> None:
        """Answer once every worker that is still there has pushed these slots often enough."""
        served = self.pages[request.header["page"]]
        start, stop = request.header["start"], request.header["stop"]
        served.waiters.append(Waiter(request, start, stop, np.array(request.header["needs"])))
        self._wake(served, start, stop)

    def _drain(self, request: Received) -> None:
        """Answer once the worker's pushes have all been applied."""
        self._draining.append(request)
        self._refuse_draining()

    def _refuse_draining(self) -> None:
        gone = [rank for rank in range(self._workers) if rank not in self._present]
        for request in list(self._draining) if gone and not self._asynchronous else ():
            for served in self.pages.values():
                needs = served.pushes.pushed[request.worker]
                if self._refuse(served, Waiter(request, 0, len(needs), needs), gone=True):
                    self._draining.remove(request)
                    break

    def _set_named(self, request: Received) -> None:
        """Set one of MXNet's optimizers. A slow worker's repeat of a call resets no state."""
        call_number, rule = request.header["call"], MXNetOptimizer(*request.header["optimizer"])
        if call_number > self.call_number:
            self.set_rule(rule, call_number)
        elif call_number == self.call_number and getattr(self.rule, "params", None) != rule.params:
            text = f"Call {call_number} of set_optimizer differs on rank {request.worker}."
            return self._reply(request, error=text)
        return self._reply(request)

    def _dump(self, request: Received) -> None:
        """Send the optimizer's states. A slow worker gets those that the first saw in this call."""
        for served in self.pages.values():
            if served.saved[0] != request.header["call"]:
                served.saved = request.header["call"], list(served.states)
            for slot, state in enumerate(served.saved[1]):
                for name, value in state.items():
                    header, parts = describe_state(name, value, served.values[slot].shape)
                    self._reply(
                        request, parts, count=0, page=served.page.number, start=slot, **header
                    )
        self._reply(request)

    def _load(self, request: Received) -> None:
        """Load one entry of a slot's state. The first message of a call clears the old entries."""
        header = request.header
        served, slot = self.pages[header["page"]], header["start"]
        if served.is_new("load", slot, header["call"]):
            served.states[slot] = {}
        if "name" in header and served.is_new(f"load {header['name']}", slot, header["call"]):
            value = rebuild_state(header, request.parts, served.values[slot].shape)
            # torch's optimizers keep their count of steps on the host.
            beside = request.parts and not header["single"]
            served.states[slot][header["name"]] = value.to(served.flat.device) if beside else value

    def _set(self, request: Received) -> None:
        served, slot = self.pages[request.header["page"]], request.header["start"]
        if served.is_new("set", slot, request.header["call"]):
            served.span(slot, slot + 1).copy_(request.parts[0].view(served.page.dtype))

    def _expire(self, request: Received) -> None:
        """Fail a request that has timed out, naming the worker and the key that it waits for."""
        late = request.worker, request.header["id"]
        draining = [r for r in self._draining if (r.worker, r.header["id"]) == late]
        for served in self.pages.values():
            needs = served.pushes.pushed[request.worker]
            waiters = [*served.waiters, *(Waiter(r, 0, len(needs), needs) for r in draining)]
            for waiter in waiters:
                if (waiter.request.worker, waiter.request.header["id"]) == late:
                    self._refuse(served, waiter, gone=False)

    def _barrier(self, request: Received) -> None:
        self._barriers[request.worker] += 1
        for served in self.pages.values() if self._asynchronous else ():
            self._wake(served, 0, len(served.values))
        self._reply(request)

    def _leave(self, request: Received) -> None:
        self._present.remove(request.worker)
        for served in self.pages.values():
            self._wake(served, 0, len(served.values))
        self._refuse_draining()
