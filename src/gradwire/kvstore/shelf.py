"""One page at the worker that serves it: its values, its optimizer states, and who waits for it."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwire.comm import codecs
from gradwire.errors import GradwireError
from gradwire.kvstore import values as arithmetic
from gradwire.kvstore.pages import Page
from gradwire.kvstore.post import Header
from gradwire.kvstore.rounds import Rounds
from gradwire.kvstore.updaters import REPLACE, Updater
from gradwire.updater import State


class Request(NamedTuple):
    worker: int
    header: Header
    parts: Sequence[Tensor]


class Waiter(NamedTuple):
    """A request for slots `start` to `stop`, once each has reached the count in `needs`."""

    request: Request
    start: int
    stop: int
    needs: np.ndarray


class Shelf:
    def __init__(self, page: Page, workers: int, device: torch.device) -> None:
        self.page, self.rounds = page, Rounds(page, workers)
        self.flat = torch.empty(page.capacity, dtype=page.dtype, device=device)
        #: For each slot: its value in its own shape, and its optimizer's state.
        self.values: list[Tensor] = []
        self.states: list[State] = []
        #: For each slot: the latest `load` and `set` that it has had.
        self.editions: dict[tuple[str, int], int] = {}
        #: Which call of `save_optimizer_states` saw these states, if no update has come since.
        self.saved: tuple[int, list[State]] = 0, []
        self.waiters: list[Waiter] = []
        #: In an asynchronous store: whose request is next, and each worker's requests.
        self.turns: deque[int] = deque()
        self.queued: list[deque[Request]] = [deque() for _ in range(workers)]

    def open_slot(self) -> Tensor:
        """The memory of the page's next slot."""
        slot = len(self.values)
        self.values.append(self.span(slot, slot + 1).view(self.page.slots[slot].shape))
        self.states.append({})
        return self.values[-1]

    def span(self, start: int, stop: int) -> Tensor:
        return self.flat[self.page.bounds[start] : self.page.bounds[stop]]

    def decode(self, request: Request) -> Tensor:
        """The values of a push: flat, or sparse in the shape of its one slot."""
        header, parts, page = request.header, request.parts, self.page
        if len(parts) == 2:
            shape, ids = page.slots[header["start"]].shape, parts[1].view(torch.int32).long()
            return arithmetic.by_rows(
                ids, parts[0].view(page.dtype).view(len(ids), *shape[1:]), shape
            )
        if (codec := header.get("codec")) is None:
            return parts[0].view(page.dtype)
        count = page.bounds[header["stop"]] - page.bounds[header["start"]]
        return codecs.named(codec).decompress(parts[0], count, page.dtype)

    def update(
        self, start: int, stop: int, pushes: Sequence[Tensor], updater: Updater, extra: Any = None
    ) -> None:
        """Apply the sum of `pushes` to slots `start` to `stop`."""
        self.saved = 0, []
        if any(push.is_sparse for push in pushes):
            pushes = [p if p.is_sparse else p.view(self.page.slots[start].shape) for p in pushes]
        total, bounds = arithmetic.total(pushes, self.flat.device), self.page.bounds
        if updater is REPLACE:
            self.span(start, stop).copy_(total.to_dense().view(-1))
            return
        for slot in range(start, stop):
            key, stored, pushed = self.page.slots[slot].key, self.values[slot], total
            if not total.is_sparse:
                low, high = (bounds[at] - bounds[start] for at in (slot, slot + 1))
                pushed = total.view(-1)[low:high].view(stored.shape)
            try:
                updater.apply(key, pushed, stored, self.states[slot], extra)
            except Exception as error:
                raise GradwireError(f"The update of key {key!r} failed with {error!r}") from error

    def is_new(self, kind: str, slot: int, edition: int) -> bool:
        """Whether no other worker has made this change yet. It counts as made from now on."""
        if new := edition > self.editions.get((kind, slot), 0):
            self.editions[kind, slot] = edition
        return new
