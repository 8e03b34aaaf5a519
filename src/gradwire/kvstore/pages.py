"""Where each key lives. Every worker works this out alike, from the order of `init`.

A page is what one worker serves as a unit. A large key is cut into pages, which go round the
workers. Small keys that were initialised one after another share a page, so that a call with
many of them costs a few messages and a few copies.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from gradwire.kvstore.arguments import Entry, Key
from gradwire.plan.schedule import part_bounds

PAGE_BYTES = 256 << 10
#: A larger key is cut, and a shared page holds this much.
SMALL_BYTES = 128 << 10
#: So that a page's row numbers, its float32 state and its codes fit in a message too.
_MOST_ELEMENTS = 64 << 10
MOST_SLOTS = 256
_PLANS_KEPT = 4096


class Slot(NamedTuple):
    """Elements `start` to `stop` of a key: some of its rows, or some columns of one row."""

    key: Key
    start: int
    stop: int
    shape: tuple[int, ...]
    rows: range
    columns: slice


@dataclass
class Page:
    number: int
    owner: int
    dtype: torch.dtype
    #: Whether it is one of several pages of a key. Then it has one slot.
    cut: bool
    capacity: int
    #: Whether all its slots have one dimension. Those are joined and split in half the time.
    vectors: bool = True
    slots: list[Slot] = field(default_factory=list)
    #: Where each slot starts in the page, and where the last one ends.
    bounds: list[int] = field(default_factory=lambda: [0])

    def add(self, slot: Slot) -> None:
        self.slots.append(slot)
        self.vectors &= len(slot.shape) == 1
        self.bounds.append(self.bounds[-1] + slot.stop - slot.start)


class Stretch(NamedTuple):
    """Slots `start` to `stop` of a page, which belong to a call's keys from `place` on."""

    page: Page
    start: int
    stop: int
    place: int


class Directory:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.pages: list[Page] = []
        #: For each key: its pages, each with its slot there.
        self.homes: dict[Key, list[tuple[Page, int]]] = {}
        self._open: dict[torch.dtype, Page] = {}
        self._plans: dict[tuple[tuple[Key, ...], tuple[int, ...]], list[Stretch]] = {}

    def add(self, key: Key, entry: Entry) -> None:
        count, shape = entry.shape.numel(), tuple(entry.shape)
        if count * entry.dtype.itemsize > SMALL_BYTES:
            self.homes[key] = []
            for slot in _cut(key, entry, self._workers):
                page = self._page(entry.dtype, slot.stop - slot.start, cut=True)
                page.add(slot)
                self.homes[key].append((page, 0))
            return
        last = self._open.get(entry.dtype)
        if not last or last.bounds[-1] + count > last.capacity or len(last.slots) == MOST_SLOTS:
            capacity = min(2 * SMALL_BYTES // entry.dtype.itemsize, _MOST_ELEMENTS)
            last = self._open[entry.dtype] = self._page(entry.dtype, capacity, cut=False)
        self.homes[key] = [(last, len(last.slots))]
        last.add(Slot(key, 0, count, shape, range(shape[0] if shape else 0), slice(None)))

    def plan(self, keys: tuple[Key, ...], apart: Collection[int] = ()) -> list[Stretch]:
        """The stretches that cover `keys`. Those at the places `apart` share none."""
        name = keys, tuple(apart)
        if (plan := self._plans.get(name)) is None:
            if len(self._plans) > _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[name] = self._plan(keys, apart)
        return plan

    def _plan(self, keys: Sequence[Key], apart: Collection[int]) -> list[Stretch]:
        plan: list[Stretch] = []
        for index, key in enumerate(keys):
            for page, slot in self.homes[key]:
                last = plan[-1] if plan and index not in apart and index - 1 not in apart else None
                if last and last.page is page and last.stop == slot:
                    plan[-1] = last._replace(stop=slot + 1)
                else:
                    plan.append(Stretch(page, slot, slot + 1, index))
        return plan

    def _page(self, dtype: torch.dtype, capacity: int, *, cut: bool) -> Page:
        number = len(self.pages)
        self.pages.append(Page(number, number % self._workers, dtype, cut, capacity))
        return self.pages[-1]


def _cut(key: Key, entry: Entry, workers: int) -> list[Slot]:
    """Nearly equal slots, as many for each worker, that end where rows end if they can."""
    rows, *rest = entry.shape
    width, most = math.prod(rest), min(PAGE_BYTES // entry.dtype.itemsize, _MOST_ELEMENTS)
    if width <= most and rows >= workers:
        parts = -(-rows // (most // width))
        bounds = part_bounds(rows, min(rows, parts + -parts % workers))
        return [
            Slot(key, low * width, high * width, (high - low, *rest), range(low, high), slice(None))
            for low, high in pairwise(bounds)
        ]
    parts = -(-width // most)
    return [
        Slot(
            key,
            row * width + low,
            row * width + high,
            (1, high - low),
            range(row, row + 1),
            slice(low, high),
        )
        for row in range(rows)
        for low, high in pairwise(part_bounds(width, parts + -parts % workers))
    ]
