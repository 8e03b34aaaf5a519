"""Which peers are alive, and how far each has come.

Every rank keeps a stock of sends of its status posted to each peer. Gloo's own thread releases
one, with the status of that moment, whenever the peer posts a receive. So a rank answers even
while it holds the GIL for minutes, and silence means that the process or its link is gone. That
covers a dead rank whose forked loader children keep its sockets open.

One more receive from each peer stays posted. It yields the peer's last status if the peer leaves
or fails, and raises as soon as the connection breaks.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwire.comm.channel import Channel, ConnectionLost, Handle, Tag

#: Seconds without an answer after which a peer counts as dead.
SILENCE = 7.0
# At one question a second, this many answers last for a peer that holds the GIL for 4 minutes.
_STOCK = 256
_COUNTERS = struct.Struct("<qqq")
_STATUS_BYTES = 1024


@dataclass(frozen=True)
class Status:
    """A rank's progress: collective calls begun and completed, steps taken, and its error."""

    calls: int = 0
    completed: int = 0
    steps: int = 0
    error: str = ""

    @staticmethod
    def parse(message: Tensor) -> "Status":
        raw = message.numpy().tobytes()
        error = raw[_COUNTERS.size :].rstrip(b"\0").decode(errors="ignore")
        calls, completed, steps = _COUNTERS.unpack_from(raw)
        return Status(calls, completed, steps, error)


@dataclass
class Peer:
    """What is known of another rank. Times are `time.monotonic()`."""

    rank: int
    status: Status = field(default_factory=Status)
    asked_at: float | None = None
    left_at: float | None = None
    lost_at: float | None = None

    @property
    def silent(self) -> bool:
        asked_at = self.asked_at
        return asked_at is not None and time.monotonic() - asked_at > SILENCE

    @property
    def gone(self) -> bool:
        return self.left_at is not None or self.lost_at is not None or self.silent


class Liveness:
    """Publishes this rank's status and reads the others'. It calls `changed` on news."""

    def __init__(self, channel: Channel, changed: Callable[[], None]) -> None:
        self.peers = [Peer(rank) for rank in channel.peers]
        self.threads: list[threading.Thread] = []
        self._channel, self._changed = channel, changed
        self._raw = bytearray(_STATUS_BYTES)
        self._status = torch.frombuffer(self._raw, dtype=torch.uint8)
        self._goodbyes: list[Handle] | None = None
        self._stocks: list[deque[Handle]] = []
        for peer in self.peers:
            stock = deque(channel.send(self._status, peer.rank, Tag.STATUS) for _ in range(_STOCK))
            self._stocks.append(stock)
            self._spawn(self._restock, peer, stock)
            self._spawn(self._listen, peer)

    def publish(self, calls: int, completed: int, steps: int) -> None:
        _COUNTERS.pack_into(self._raw, 0, calls, completed, steps)

    def ask(self) -> None:
        """Request a fresh status from each peer that has answered the last request."""
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        for peer in self.peers:
            if peer.asked_at is None and not peer.gone:
                peer.asked_at = time.monotonic()
                self._spawn(self._ask, peer)

    def say_goodbye(self, error: str = "") -> None:
        """Tell the peers, once, that this rank makes no further call."""
        if self._goodbyes is not None:
            return
        self._goodbyes = []
        text = error.encode()[: _STATUS_BYTES - _COUNTERS.size]
        self._raw[_COUNTERS.size : _COUNTERS.size + len(text)] = text
        for peer in self.peers:
            with suppress(ConnectionLost):
                self._goodbyes.append(self._channel.send(self._status, peer.rank, Tag.GOODBYE))

    def _spawn(self, job: Callable[..., None], *args: object) -> None:
        def run() -> None:
            # `_listen` alone reports a lost connection: it knows whether a goodbye came first.
            with suppress(ConnectionLost):
                job(*args)

        thread = threading.Thread(target=run, name="gradwire-liveness", daemon=True)
        thread.start()
        self.threads.append(thread)

    def _restock(self, peer: Peer, stock: deque[Handle]) -> None:
        while True:
            stock.popleft().wait()
            stock.append(self._channel.send(self._status, peer.rank, Tag.STATUS))

    def _read(self, peer: Peer, tag: Tag) -> Status:
        message = torch.empty(_STATUS_BYTES, dtype=torch.uint8)
        self._channel.receive(message, peer.rank, tag).wait()
        return Status.parse(message)

    def _ask(self, peer: Peer) -> None:
        status = self._read(peer, Tag.STATUS)
        if peer.left_at is None:
            peer.status = status
        peer.asked_at = None
        self._changed()

    def _listen(self, peer: Peer) -> None:
        try:
            peer.status = self._read(peer, Tag.GOODBYE)
            peer.left_at = time.monotonic()
        except ConnectionLost:
            peer.lost_at = time.monotonic()
        self._changed()
