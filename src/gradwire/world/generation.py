"""This rank's place in an elastic job, which holds for one generation of ranks.

An elastic job has no default process group. While it is open, the present generation answers for
that group: it gives the rank and the size, and links are opened among its ranks.
"""

import threading
from collections.abc import Callable
from itertools import count

import torch.distributed as dist

from gradwire.errors import PeerError, UsageError


class Generation:
    """A set of ranks that train together until one leaves or another comes.

    All share its `name`. `connect` gives a new connection to a store that all of them reach.
    """

    def __init__(
        self, name: str, rank: int, size: int, connect: Callable[[], dist.Store], silence: float
    ) -> None:
        self.rank, self.size, self.connect, self.silence = rank, size, connect, silence
        #: It has no backend, and only stands for these ranks.
        self.group = dist.ProcessGroup(dist.HashStore(), rank, size)
        #: Why it has ended, once it has.
        self.ending: str | None = None
        self._name, self._links = name, count()
        self._listeners: list[Callable[[PeerError], None]] = []
        self._lock = threading.Lock()

    def name_link(self) -> str:
        """A fresh name. It is the same on all ranks, since they open links in one order."""
        return f"{self._name}-{next(self._links)}"

    def on_end(self, listener: Callable[[PeerError], None]) -> None:
        with self._lock:
            if self.ending is None:
                return self._listeners.append(listener)
        return listener(PeerError(self.ending))

    def end(self, reason: str) -> None:
        """Any thread may call it. The first reason counts."""
        with self._lock:
            self.ending = self.ending or reason
            listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener(PeerError(self.ending))

    def check(self) -> None:
        if self.ending is not None:
            raise PeerError(self.ending)


class ElasticState:
    """What the rest of gradwire knows of the elastic job of this process."""

    def __init__(self) -> None:
        self.is_open = False
        self.generation: Generation | None = None

    def present(self) -> Generation:
        if self.generation is None:
            raise UsageError(
                "An elastic job has ranks only while job.run() calls your function.\n"
                "Do this inside that function."
            )
        return self.generation


elastic = ElasticState()
