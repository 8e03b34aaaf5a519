"""Buffers for receives, reused because fresh memory costs a page fault every 4 KiB."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.comm.collectives import empty_bytes


class Inbox:
    """Memory for receives, cut into `rows`, one for each sender."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._memory = capacity, empty_bytes(capacity)
        self.form: tuple[int, int, torch.dtype] | None = None
        self.rows: Sequence[Tensor] = ()

    def cut(self, rows: int, elements: int, dtype: torch.dtype) -> None:
        self.form = rows, elements, dtype
        used = self._memory[: rows * elements * dtype.itemsize]
        self.rows = used.view(dtype).view(rows, elements).unbind()


class Inboxes:
    """A pool that never holds more inboxes than have been in use at one time."""

    def __init__(self) -> None:
        self._free: list[Inbox] = []
        self._lock = threading.Lock()

    def take(self, rows: int, elements: int, dtype: torch.dtype) -> Inbox:
        nbytes, form = rows * elements * dtype.itemsize, (rows, elements, dtype)
        with self._lock:
            if self._free and self._free[-1].form == form:
                return self._free.pop()
            # The smallest that fits, or else one that is too small and makes way.
            inbox = min(self._free, key=lambda x: (x.capacity < nbytes, x.capacity), default=None)
            if inbox is not None:
                self._free.remove(inbox)
        if inbox is None or inbox.capacity < nbytes:
            inbox = Inbox(nbytes)
        if inbox.form != form:
            inbox.cut(*form)
        return inbox

    def give_back(self, inbox: Inbox) -> None:
        with self._lock:
            self._free.append(inbox)
