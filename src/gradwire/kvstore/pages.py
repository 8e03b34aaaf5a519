"""Where each key is stored. Every worker computes the same table from the order of `init`.

A page is what one worker serves as a unit. A large key is cut into pages, which are dealt to the
workers in turn. Small keys that were initialised one after another share a page, so that a call
with many of them costs a few messages and a few copies.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from gradwire.kvstore.arguments import Key, KeySpec
from gradwire.plan.schedule import part_bounds

PAGE_BYTES = 256 << 10
#: A larger key is cut, and a shared page holds this much.
SMALL_BYTES = 128 << 10
#: This limit makes a page's row numbers, float32 state and codes fit in a message too.
_MOST_ELEMENTS = 64 << 10
MOST_SLOTS = 256
_PLANS_KEPT = 4096


class Slot(NamedTuple):
    """The part of a key in one page: elements `start` to `stop`, as rows or as part of one row."""

    key: Key
    start: int
    stop: int
    shape: tuple[int, ...]
    rows: range
    columns: slice


@dataclass
class Page:
    """The layout of one page, without its values. `owner` is the rank that serves it."""

    number: int
    owner: int
    dtype: torch.dtype
    #: Whether it is one of several pages of a large key. Then it has one slot.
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


class SlotRange(NamedTuple):
    """Slots `start` to `stop` of a page. The first belongs to the call's key at index `place`."""

    page: Page
    start: int
    stop: int
    place: int


class PageTable:
    """All pages, and the slots of each key in them."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.pages: list[Page] = []
        #: For each key: its pages, each with its slot there.
        self.locations: dict[Key, list[tuple[Page, int]]] = {}
        self._open: dict[torch.dtype, Page] = {}
        self._plans: dict[tuple[tuple[Key, ...], tuple[int, ...]], list[SlotRange]] = {}

    def add(self, key: Key, spec: KeySpec) -> None:
        count, shape = spec.shape.numel(), tuple(spec.shape)
        if count * spec.dtype.itemsize > SMALL_BYTES:
            self.locations[key] = []
            for slot in _cut(key, spec, self._workers):
                page = self._page(spec.dtype, slot.stop - slot.start, cut=True)
                page.add(slot)
                self.locations[key].append((page, 0))
            return
        last = self._open.get(spec.dtype)
        if not last or last.bounds[-1] + count > last.capacity or len(last.slots) == MOST_SLOTS:
            capacity = min(2 * SMALL_BYTES // spec.dtype.itemsize, _MOST_ELEMENTS)
            last = self._open[spec.dtype] = self._page(spec.dtype, capacity, cut=False)
        self.locations[key] = [(last, len(last.slots))]
        last.add(Slot(key, 0, count, shape, range(shape[0] if shape else 0), slice(None)))

    def plan(self, keys: tuple[Key, ...], apart: Collection[int] = ()) -> list[SlotRange]:
        """The ranges that cover `keys`. Keys at the indices in `apart` get ranges of their own."""
        name = keys, tuple(apart)
        if (plan := self._plans.get(name)) is None:
            if len(self._plans) > _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[name] = self._plan(keys, apart)
        return plan

    def _plan(self, keys: Sequence[Key], apart: Collection[int]) -> list[SlotRange]:
        plan: list[SlotRange] = []
        for index, key in enumerate(keys):
            for page, slot in self.locations[key]:
                last = plan[-1] if plan and index not in apart and index - 1 not in apart else None
                if last and last.page is page and last.stop == slot:
                    plan[-1] = last._replace(stop=slot + 1)
                else:
                    plan.append(SlotRange(page, slot, slot + 1, index))
        return plan

    def _page(self, dtype: torch.dtype, capacity: int, *, cut: bool) -> Page:
        number = len(self.pages)
        self.pages.append(Page(number, number % self._workers, dtype, cut, capacity))
        return self.pages[-1]


def _cut(key: Key, spec: KeySpec, workers: int) -> list[Slot]:
    """Nearly equal slots, the same number for each worker, cut between rows where possible."""
    rows, *rest = spec.shape
    width, most = math.prod(rest), min(PAGE_BYTES // spec.dtype.itemsize, _MOST_ELEMENTS)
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
