"""Receive buffers, reused because fresh memory costs a page fault every 4 KiB."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor


class Inbox:
    """Memory that is cut into `rows`, one for each sender."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.rows: Sequence[Tensor] = ()
        self._memory = torch.empty(capacity, dtype=torch.uint8, device="cpu")
        self._form: tuple[int, int, torch.dtype] | None = None

    def cut(self, rows: int, elements: int, dtype: torch.dtype) -> None:
        if self._form != (rows, elements, dtype):
            self._form = rows, elements, dtype
            used = self._memory[: rows * elements * dtype.itemsize]
            self.rows = used.view(dtype).view(rows, elements).unbind()


class Inboxes:
    """It never holds more inboxes than have been in use at one time."""

    def __init__(self) -> None:
        self._free: list[Inbox] = []
        self._lock = threading.Lock()

    def take(self, rows: int, elements: int, dtype: torch.dtype) -> Inbox:
        nbytes = rows * elements * dtype.itemsize
        with self._lock:
            # The smallest that fits, or else one that is too small and makes way.
            inbox = min(self._free, key=lambda x: (x.capacity < nbytes, x.capacity), default=None)
            if inbox is not None:
                self._free.remove(inbox)
        with torch.inference_mode(False):
            if inbox is None or inbox.capacity < nbytes:
                inbox = Inbox(nbytes)
            inbox.cut(rows, elements, dtype)
        return inbox

    def give_back(self, inbox: Inbox) -> None:
        with self._lock:
            self._free.append(inbox)
