"""Which peers are alive and how far each has come, and the error that names the one at fault.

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
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradwire.comm.channel import Channel, ConnectionLost, Message, Tag

#: Seconds without an answer after which a peer counts as dead.
SILENCE = 7.0
# At one question a second, this many answers last for a peer that holds the GIL for 4 minutes.
_STOCK = 256
_CALLS_KEPT = 16
_STATUS = struct.Struct("<qqqI100s896s")
#: The last call of a rank that stays to serve its peers.
FINISHED = "finished with its shards"
_UNEVEN = (
    "Usual cause: ranks have different numbers of batches. Use gradwire.data.ShardSampler, with "
    "drop_last=True if you cut its batches yourself."
)
_SAME_ORDER = "Call backward(), clip_grad_norm_() and step() on all ranks in the same order."


class Status(NamedTuple):
    """A rank's progress, as it tells its peers."""

    #: Collective calls begun and completed, and optimizer steps taken.
    calls: int = 0
    completed: int = 0
    steps: int = 0
    #: A checksum of the kinds of all its calls, and the latest call in words.
    history: int = 0
    latest: str = "joined"
    error: str = ""


@dataclass
class Peer:
    """What is known of another rank. Times are `time.monotonic()`."""

    rank: int
    status: Status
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

    @property
    def progress(self) -> str:
        steps = self.status.steps
        return f"It last finished step {steps}." if steps else "It has finished no step."


def _left_early(peer: Peer, missed: str) -> str:
    return f"Rank {peer.rank} left the job and has not {missed}. {peer.progress}\n{_UNEVEN}"


class Liveness:
    """Publishes this rank's status and reads the others'. It calls `changed` on news."""

    def __init__(self, channel: Channel, rank: int, changed: Callable[[], None]) -> None:
        self.peers = [Peer(peer, Status()) for peer in channel.peers]
        self.status = Status()
        self.threads: list[threading.Thread] = []
        self._channel, self._rank, self._changed = channel, rank, changed
        #: This rank's status at each of its latest calls.
        self._calls = {0: self.status}
        self._raw = bytearray(_STATUS.size)
        self._message = torch.frombuffer(self._raw, dtype=torch.uint8)
        self._goodbyes: list[Message] | None = None
        self._stocks: list[deque[Message]] = []
        for peer in self.peers:
            stock = deque(channel.send(self._message, peer.rank, Tag.STATUS) for _ in range(_STOCK))
            self._stocks.append(stock)
            self._spawn(self._restock, peer, stock)
            self._spawn(self._listen, peer)

    def publish(self, status: Status) -> None:
        self.status = status
        _STATUS.pack_into(self._raw, 0, *status[:4], status.latest.encode(), status.error.encode())

    def count_call(self, kind: Tag, what: str) -> None:
        calls, completed, steps, history, _, error = self.status
        history = zlib.crc32(bytes([kind]), history)
        self.publish(Status(calls + 1, completed, steps, history, what, error))
        self._calls[calls + 1] = self.status
        self._calls.pop(calls + 1 - _CALLS_KEPT, None)

    def ask(self) -> None:
        """Request a fresh status from each peer that has answered the last request."""
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        for peer in self.peers:
            if peer.asked_at is None and not peer.gone:
                peer.asked_at = time.monotonic()
                self._spawn(self._ask, peer)

    def restart_silence(self) -> None:
        """This process was suspended, so the time since it asked says nothing of the peers."""
        for peer in self.peers:
            peer.asked_at = peer.asked_at and time.monotonic()

    def say_goodbye(self, error: str = "") -> None:
        """Tell the peers, once, that this rank makes no further call."""
        if self._goodbyes is not None:
            return
        self._goodbyes = []
        self.publish(self.status._replace(error=error))
        for peer in self.peers:
            with suppress(ConnectionLost):
                self._goodbyes.append(self._channel.send(self._message, peer.rank, Tag.GOODBYE))

    def forget_messages(self) -> None:
        """The channel has hung up."""
        self._stocks, self._goodbyes = [], []

    def departure(self) -> str | None:
        """Why a wait cannot end, if a peer is gone."""
        step = f" at step {self.status.steps + 1}" if self.status.steps else ""
        # A rank that fails says so first, so one that vanished without a word is the origin.
        if lost := [peer for peer in self.peers if peer.lost_at is not None]:
            first = min(lost, key=lambda peer: peer.lost_at or 0.0)
            return (
                f"Rank {first.rank} died{step}: its connection closed.\nLook at that rank's "
                "output. Usual causes: an exception, or a kill for lack of memory."
            )
        for peer in self.peers:
            if peer.left_at is None and peer.silent:
                return (
                    f"Rank {peer.rank} died or was cut off{step}: it has not answered for "
                    f"{SILENCE:.0f} s.\nCheck that its process is running and its network link "
                    "is up."
                )
        if not (left := [peer for peer in self.peers if peer.left_at is not None]):
            return None
        first = min(left, key=lambda peer: (bool(peer.status.error), peer.left_at or 0.0))
        return first.status.error or _left_early(first, self._missed(first))

    def mismatch(self) -> str | None:
        """Why a wait cannot end, if a peer has made other kinds of call than this rank."""
        for peer in self.peers:
            mine = self._calls.get(peer.status.calls)
            if mine is not None and mine.history != peer.status.history:
                if peer.status.latest == FINISHED:
                    return _left_early(peer, mine.latest)
                if mine.latest == FINISHED:
                    return _left_early(Peer(self._rank, self.status), peer.status.latest)
                return (
                    f"The ranks are out of step: rank {peer.rank} has {peer.status.latest}, where "
                    f"rank {self._rank} has {mine.latest}.\n{_SAME_ORDER} Put a backward pass "
                    "that only some ranks make inside optimizer.no_sync()."
                )
        return None

    def stall(self, waited: float) -> str:
        """Why nothing has arrived for `waited` seconds, though all peers are alive."""
        fewest = min(peer.status.calls for peer in self.peers)
        if fewest >= self.status.calls:
            return (
                f"Nothing has arrived for {waited:.0f} s, though every other rank has made as "
                f"many calls as this one, which last {self.status.latest}.\n{_SAME_ORDER}"
            )
        lines = [
            f"Rank {peer.rank} has not {self._missed(peer)} (waited {waited:.0f} s). "
            f"{peer.progress}"
            for peer in self.peers
            if peer.status.calls == fewest
        ]
        return "\n".join([*lines, f"{_UNEVEN} If that rank is only slow, raise timeout=."])

    def _missed(self, peer: Peer) -> str:
        """The first of this rank's calls that `peer` has not made."""
        return self._calls.get(peer.status.calls + 1, self.status).latest

    def _spawn(self, job: Callable[..., None], *args: object) -> None:
        def run() -> None:
            # `_listen` alone reports a lost connection: it knows whether a goodbye came first.
            with suppress(ConnectionLost):
                job(*args)

        thread = threading.Thread(target=run, name="gradwire-liveness", daemon=True)
        thread.start()
        self.threads.append(thread)

    def _restock(self, peer: Peer, stock: deque[Message]) -> None:
        while True:
            stock.popleft().wait()
            stock.append(self._channel.send(self._message, peer.rank, Tag.STATUS))

    def _read(self, peer: Peer, tag: Tag) -> Status:
        message = torch.empty(_STATUS.size, dtype=torch.uint8)
        self._channel.receive(message, peer.rank, tag).wait()
        *counts, latest, error = _STATUS.unpack(message.numpy().tobytes())
        texts = (text.rstrip(b"\0").decode(errors="ignore") for text in (latest, error))
        return Status._make((*counts, *texts))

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
