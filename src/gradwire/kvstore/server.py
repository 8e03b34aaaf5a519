"""Serves this worker's pages to all workers. Requests are handled one at a time, and none blocks.

In a synchronous store, a slot is updated when every worker has pushed to it, and a pull waits for
the round of its worker's last push. In an asynchronous one, each push is an update. Rank 0 then
gives the requests for a key with several pages one order, which all its pages follow. So a pull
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
from gradwire.kvstore.pages import Directory, Page
from gradwire.kvstore.post import Header, Post
from gradwire.kvstore.rounds import Push
from gradwire.kvstore.shelf import Request, Shelf, Waiter
from gradwire.kvstore.states import describe_state, rebuild_state
from gradwire.kvstore.updaters import REPLACE, Named, Updater

#: The priority of what others wait for, and of what must come after everything else.
FIRST, LAST = math.inf, -math.inf


class Server:
    post: Post

    def __init__(self, directory: Directory, rank: int, workers: int, asynchronous: bool) -> None:
        self._directory, self._rank, self._workers = directory, rank, workers
        self._asynchronous = asynchronous
        self.lock = threading.RLock()
        self.shelves: dict[int, Shelf] = {}
        #: Requests come on several threads, and their work on a GPU must have one order.
        self._stream = devices.Stream.current(devices.HOST)
        self.updater: Updater = REPLACE
        #: Which call of `set_optimizer` or `set_updater` that came from.
        self.edition = 0
        self._present = list(range(workers))
        #: How many barriers each worker has come to.
        self._barriers = [0] * workers
        #: For each worker: how many of its pushes have yet to be applied. And who waits for that.
        self._unapplied = [0] * workers
        self._settling: list[Request] = []
        self._handlers: dict[str, Callable[[Request], None]] = {
            "data": self._data,
            "order": self._order,
            "turn": self._turn,
            "lead": self._lead,
            "flush": self._acknowledge,
            "barrier": self._barrier,
            "settle": self._settle,
            "optimizer": self._set_named,
            "dump": self._dump,
            "load": self._load,
            "set": self._set,
            "expire": self._expire,
            "leave": self._leave,
        }

    def open_slot(self, page: Page, device: torch.device) -> Tensor:
        """A page lies on the device of its first key."""
        with self.lock:
            if page.number not in self.shelves:
                self.shelves[page.number] = Shelf(page, self._workers, device)
            if devices.has_streams(device) and not devices.has_streams(self._stream.device):
                self._stream = devices.Stream.current(device)
            return self.shelves[page.number].open_slot()

    def use(self, updater: Updater, edition: int) -> None:
        with self.lock:
            self.updater, self.edition = updater, edition
            for shelf in self.shelves.values():
                shelf.states = [{} for _ in shelf.states]

    def handle(self, worker: int, header: Header, parts: Sequence[Tensor]) -> None:
        with self.lock, self._stream.entered():
            self._handlers[header["op"]](Request(worker, header, parts))
            for request in [r for r in self._settling if not self._unapplied[r.worker]]:
                self._settling.remove(request)
                self._acknowledge(request)

    def _reply(self, request: Request, parts: Sequence[Tensor] = (), **fields: Any) -> None:
        header = {"op": "reply", "ticket": request.header["ticket"], **fields}
        parts = [part.cpu() for part in parts]
        self.post.send(request.worker, header, parts, request.header.get("priority", FIRST))

    def _acknowledge(self, request: Request) -> None:
        self._reply(request)

    def _data(self, request: Request) -> None:
        """A push, a pull, or both."""
        shelf, header = self.shelves[request.header["page"]], request.header
        if header["push"]:
            self._unapplied[request.worker] += header["stop"] - header["start"]
        if self._asynchronous and shelf.page.cut:
            shelf.queued[request.worker].append(request)
            self._take_turns(shelf)
        else:
            self._serve(shelf, request)

    def _serve(self, shelf: Shelf, request: Request) -> None:
        header, worker, rounds = request.header, request.worker, shelf.rounds
        start, stop = header["start"], header["stop"]
        if header["push"] and self._asynchronous:
            with compat.traced("update"):
                shelf.update(
                    start, stop, [shelf.decode(request)], self.updater, header.get("extra")
                )
            rounds.pushed[worker, start:stop] += 1
            self._unapplied[worker] -= stop - start
        elif header["push"]:
            for low, high, pushes in rounds.add(worker, Push(start, stop, shelf.decode(request))):
                with compat.traced("update"):
                    shelf.update(low, high, pushes, self.updater)
                self._unapplied = [count - (high - low) for count in self._unapplied]
        if "ticket" in header and self._asynchronous:
            self._send_values(shelf, request, start, stop, {})
        elif "ticket" in header:
            # The request must not keep a push's frame alive.
            pull = request._replace(parts=()) if header["push"] else request
            shelf.waiters.append(
                Waiter(pull, start, stop, rounds.pushed[worker, start:stop].copy())
            )
        self._wake(shelf, start, stop)

    def _wake(self, shelf: Shelf, start: int, stop: int) -> None:
        """Answer those who wait for slots in this range, as far as that is possible now."""
        rounds, left = shelf.rounds, []
        copies: dict[tuple[int, int], Tensor] = {}
        for waiter in shelf.waiters:
            if waiter.stop <= start or stop <= waiter.start:
                left.append(waiter)
                continue
            span = slice(waiter.start, waiter.stop)
            counts = rounds.done[span]
            if self._asynchronous:
                # A worker that waits at a barrier would never catch up.
                mine = self._barriers[waiter.request.worker]
                running = [rank for rank in self._present if self._barriers[rank] <= mine]
                counts = rounds.pushed[running or slice(None), span].min(axis=0)
            met = counts >= waiter.needs
            edges = [0, *(np.flatnonzero(met[1:] != met[:-1]) + 1).tolist(), len(met)]
            for low, high in pairwise(edges):
                part = Waiter(
                    waiter.request, span.start + low, span.start + high, waiter.needs[low:high]
                )
                if met[low] and self._asynchronous:
                    self._reply(part.request, count=high - low)
                elif met[low]:
                    self._send_values(shelf, part.request, part.start, part.stop, copies)
                elif len(self._present) == self._workers or not self._refuse(
                    shelf, part, gone=True
                ):
                    left.append(part)
        shelf.waiters = left

    def _send_values(
        self,
        shelf: Shelf,
        request: Request,
        start: int,
        stop: int,
        copies: dict[tuple[int, int], Tensor],
    ) -> None:
        if request.parts and not request.header["push"]:
            values = shelf.values[start][request.parts[0].view(torch.int32).long()]
        elif request.worker == self._rank:
            values = shelf.span(start, stop)
        else:
            if (start, stop) not in copies:
                copies[start, stop] = shelf.span(start, stop).to(devices.HOST, copy=True)
            values = copies[start, stop]
        index = request.header["index"] + start - request.header["start"]
        self._reply(
            request, [values], page=shelf.page.number, start=start, count=stop - start, index=index
        )

    def _refuse(self, shelf: Shelf, waiter: Waiter, *, gone: bool) -> bool:
        """Fail a request if it waits for a worker that is `gone`, or else for one that is not."""
        behind = shelf.rounds.pushed[:, waiter.start : waiter.stop] < waiter.needs
        ranks = [
            r for r in np.flatnonzero(behind.any(axis=1)).tolist() if (r in self._present) != gone
        ]
        if not ranks or (gone and self._asynchronous):
            return False
        slot = waiter.start + int(behind[ranks[0]].argmax())
        key, theirs = shelf.page.slots[slot].key, shelf.rounds.pushed[ranks[0], slot]
        mine = shelf.rounds.pushed[waiter.request.worker, slot]
        text = f"Rank {ranks[0]} has {'finished, and had ' * gone}pushed key {key!r} {theirs} times"
        self._reply(waiter.request, error=f"{text}, and rank {waiter.request.worker} {mine} times.")
        return True

    def _order(self, request: Request) -> None:
        for worker in range(self._workers):
            header = {"op": "turn", "keys": request.header["keys"], "worker": request.worker}
            self.post.send(worker, header, priority=FIRST)

    def _turn(self, request: Request) -> None:
        keys: list[Key] = request.header["keys"]
        for page, _ in (home for key in keys for home in self._directory.homes[key]):
            if page.owner == self._rank:
                self.shelves[page.number].turns.append(request.header["worker"])
                self._take_turns(self.shelves[page.number])

    def _take_turns(self, shelf: Shelf) -> None:
        while shelf.turns and shelf.queued[shelf.turns[0]]:
            self._serve(shelf, shelf.queued[shelf.turns.popleft()].popleft())

    def _lead(self, request: Request) -> None:
        """Answer once every worker that is still there has pushed these slots often enough."""
        shelf, start, stop = (
            self.shelves[request.header["page"]],
            request.header["start"],
            request.header["stop"],
        )
        shelf.waiters.append(Waiter(request, start, stop, np.array(request.header["needs"])))
        self._wake(shelf, start, stop)

    def _settle(self, request: Request) -> None:
        """Answer once the worker's pushes have all been applied."""
        self._settling.append(request)
        self._refuse_settling()

    def _refuse_settling(self) -> None:
        gone = [rank for rank in range(self._workers) if rank not in self._present]
        for request in list(self._settling) if gone and not self._asynchronous else ():
            for shelf in self.shelves.values():
                needs = shelf.rounds.pushed[request.worker]
                if self._refuse(shelf, Waiter(request, 0, len(needs), needs), gone=True):
                    self._settling.remove(request)
                    break

    def _set_named(self, request: Request) -> None:
        """Each worker's n-th call is the same call, so a slow worker's resets nothing."""
        edition, updater = request.header["edition"], Named(*request.header["optimizer"])
        if edition > self.edition:
            self.use(updater, edition)
        elif edition == self.edition and getattr(self.updater, "params", None) != updater.params:
            text = f"Call {edition} of set_optimizer differs on rank {request.worker}."
            return self._reply(request, error=text)
        return self._reply(request)

    def _dump(self, request: Request) -> None:
        """A slow worker gets what a quick one saved, even if that has since replaced the states."""
        for shelf in self.shelves.values():
            if shelf.saved[0] != request.header["edition"]:
                shelf.saved = request.header["edition"], list(shelf.states)
            for slot, state in enumerate(shelf.saved[1]):
                for name, value in state.items():
                    header, parts = describe_state(name, value, whole=shelf.values[slot])
                    self._reply(
                        request, parts, count=0, page=shelf.page.number, start=slot, **header
                    )
        self._reply(request)

    def _load(self, request: Request) -> None:
        """One entry of a slot's state. The first of an edition clears the rest."""
        header = request.header
        shelf, slot = self.shelves[header["page"]], header["start"]
        if shelf.is_new("load", slot, header["edition"]):
            shelf.states[slot] = {}
        if "name" in header and shelf.is_new(f"load {header['name']}", slot, header["edition"]):
            value = rebuild_state(header, request.parts, shelf.values[slot].shape)
            # torch's optimizers keep their count of steps on the host.
            beside = request.parts and not header["single"]
            shelf.states[slot][header["name"]] = value.to(shelf.flat.device) if beside else value

    def _set(self, request: Request) -> None:
        shelf, slot = self.shelves[request.header["page"]], request.header["start"]
        if shelf.is_new("set", slot, request.header["edition"]):
            shelf.span(slot, slot + 1).copy_(request.parts[0].view(shelf.page.dtype))

    def _expire(self, request: Request) -> None:
        """A worker has waited long enough, and wants to know what for."""
        ticket = request.worker, request.header["ticket"]
        settling = [r for r in self._settling if (r.worker, r.header["ticket"]) == ticket]
        for shelf in self.shelves.values():
            needs = shelf.rounds.pushed[request.worker]
            waiters = [*shelf.waiters, *(Waiter(r, 0, len(needs), needs) for r in settling)]
            for waiter in waiters:
                if (waiter.request.worker, waiter.request.header["ticket"]) == ticket:
                    self._refuse(shelf, waiter, gone=False)

    def _barrier(self, request: Request) -> None:
        self._barriers[request.worker] += 1
        for shelf in self.shelves.values() if self._asynchronous else ():
            self._wake(shelf, 0, len(shelf.values))
        self._reply(request)

    def _leave(self, request: Request) -> None:
        self._present.remove(request.worker)
        for shelf in self.shelves.values():
            self._wake(shelf, 0, len(shelf.values))
        self._refuse_settling()
