"""One page at its server: its values, its optimizer states, and the requests that wait for it."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwire.comm import codecs
from gradwire.errors import GradwireError
from gradwire.kvstore import tensor_ops
from gradwire.kvstore.pages import MOST_SLOTS, Page
from gradwire.kvstore.transport import Header
from gradwire.kvstore.update_rules import REPLACE, UpdateRule
from gradwire.updater import State


class Received(NamedTuple):
    """A request as its server gets it. `parts` are its tensors, as bytes."""

    worker: int
    header: Header
    parts: Sequence[Tensor]


class Waiter(NamedTuple):
    """A request for slots `start` to `stop`, once each has reached the count in `needs`."""

    request: Received
    start: int
    stop: int
    needs: np.ndarray


class ServedPage:
    """The values of a page, and all else that its server keeps for it."""

    def __init__(self, page: Page, workers: int, device: torch.device) -> None:
        self.page, self.pushes = page, PushQueue(page, workers)
        self.flat = torch.empty(page.capacity, dtype=page.dtype, device=device)
        #: For each slot: its value in its own shape, and its optimizer's state.
        self.values: list[Tensor] = []
        self.states: list[State] = []
        #: By operation and slot: the number of the latest call that has changed it.
        self._calls: dict[tuple[str, int], int] = {}
        #: Which call of `save_optimizer_states` saw these states, if no update has come since.
        self.saved: tuple[int, list[State]] = 0, []
        self.waiters: list[Waiter] = []
        #: In an asynchronous store: whose request is next, and each worker's requests.
        self.turns: deque[int] = deque()
        self.queued: list[deque[Received]] = [deque() for _ in range(workers)]

    def open_slot(self) -> Tensor:
        """The memory of the page's next slot."""
        slot = len(self.values)
        self.values.append(self.span(slot, slot + 1).view(self.page.slots[slot].shape))
        self.states.append({})
        return self.values[-1]

    def span(self, start: int, stop: int) -> Tensor:
        return self.flat[self.page.bounds[start] : self.page.bounds[stop]]

    def decode(self, request: Received) -> Tensor:
        """The values of a push: flat, or sparse in the shape of its one slot."""
        header, parts, page = request.header, request.parts, self.page
        if len(parts) == 2:
            shape, ids = page.slots[header["start"]].shape, parts[1].view(torch.int32).long()
            return tensor_ops.by_rows(
                ids, parts[0].view(page.dtype).view(len(ids), *shape[1:]), shape
            )
        if (codec := header.get("codec")) is None:
            return parts[0].view(page.dtype)
        count = page.bounds[header["stop"]] - page.bounds[header["start"]]
        return codecs.named(codec).decompress(parts[0], count, page.dtype)

    def update(
        self, start: int, stop: int, pushes: Sequence[Tensor], rule: UpdateRule, extra: Any = None
    ) -> None:
        """Apply the sum of `pushes` to slots `start` to `stop`."""
        self.saved = 0, []
        if any(push.is_sparse for push in pushes):
            pushes = [p if p.is_sparse else p.view(self.page.slots[start].shape) for p in pushes]
        total, bounds = tensor_ops.total(pushes, self.flat.device), self.page.bounds
        if rule is REPLACE:
            self.span(start, stop).copy_(total.to_dense().view(-1))
            return
        for slot in range(start, stop):
            key, stored, pushed = self.page.slots[slot].key, self.values[slot], total
            if not total.is_sparse:
                low, high = (bounds[at] - bounds[start] for at in (slot, slot + 1))
                pushed = total.view(-1)[low:high].view(stored.shape)
            try:
                rule.apply(key, pushed, stored, self.states[slot], extra)
            except Exception as error:
                raise GradwireError(f"The update of key {key!r} failed with {error!r}") from error

    def is_new(self, kind: str, slot: int, call_number: int) -> bool:
        """Whether this is the first worker to make call `call_number` of `kind` on the slot."""
        if new := call_number > self._calls.get((kind, slot), 0):
            self._calls[kind, slot] = call_number
        return new


class Push(NamedTuple):
    """The values of slots `start` to `stop`: flat, or sparse for a single slot."""

    start: int
    stop: int
    values: Tensor


class PushQueue:
    """The pushes to one page of a synchronous store, held until every worker's has arrived.

    A slot's round is made of each worker's oldest push to it. Workers may group and order their
    keys as they like, so a push that covers many slots may be used in several pieces.
    """

    def __init__(self, page: Page, workers: int) -> None:
        slots = 1 if page.cut else MOST_SLOTS
        #: Each worker's pushes to each slot, which an asynchronous store counts too.
        self.pushed = np.zeros((workers, slots), np.int64)
        #: Each slot's completed rounds.
        self.done = np.zeros(slots, np.int64)
        self._page = page
        self._waiting: list[list[Push]] = [[] for _ in range(workers)]

    def add(self, worker: int, push: Push) -> Iterator[tuple[int, int, Sequence[Tensor]]]:
        """Take in a push. Yields the slots of each round that it completes, and their values."""
        self._waiting[worker].append(push)
        self.pushed[worker, push.start : push.stop] += 1
        span = slice(push.start, push.stop)
        ready = (self.pushed[:, span].min(axis=0) > self.done[span]).tolist()
        start = push.start
        while start < push.stop:
            if not ready[start - push.start]:
                start += 1
                continue
            stop = push.start + [*ready, False].index(False, start - push.start)
            places = []
            for pushes in self._waiting:
                place, stop = _oldest(pushes, start, stop)
                places.append(place)
            pairs = zip(self._waiting, places, strict=True)
            values = [self._take(pushes, place, start, stop) for pushes, place in pairs]
            self.done[start:stop] += 1
            yield start, stop, values
            start = stop

    def _take(self, pushes: list[Push], place: int, start: int, stop: int) -> Tensor:
        push, bounds = pushes[place], self._page.bounds
        if (push.start, push.stop) == (start, stop):
            return pushes.pop(place).values
        low, high = (bounds[slot] - bounds[push.start] for slot in (start, stop))
        rest = Push(push.start, start, push.values[:low]), Push(stop, push.stop, push.values[high:])
        pushes[place : place + 1] = [part for part in rest if part.start < part.stop]
        return push.values[low:high]


def _oldest(pushes: Sequence[Push], start: int, stop: int) -> tuple[int, int]:
    """The place of the oldest push to slot `start`, and up to which slot it is the oldest."""
    for place, push in enumerate(pushes):
        if push.start <= start < push.stop:
            return place, min(stop, push.stop)
        if start < push.start < stop:
            stop = push.start
    raise AssertionError("A slot that is ready has a push from every worker.")
