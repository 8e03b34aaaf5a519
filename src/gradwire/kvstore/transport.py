"""Sends messages of any kind, at any time, to any peer. The highest priority leaves first.

Gloo needs a posted receive that is at least as large as the message. So each rank keeps a few
receives of the largest size posted for each peer, and messages travel in frames that list their
contents. Those few receives also limit the bytes in flight, and so an urgent message's wait.
"""

import heapq
import json
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.comm.channel import Message, Tag
from gradwire.comm.link import Link

#: The most that a message's tensors and header may hold together.
MOST_BYTES = (1 << 19) + (1 << 16)
_FRAME_BYTES = MOST_BYTES + (1 << 12)
_FULL_BYTES = 200 << 10
_POSTED = 4
_ALIGNMENT = 16
_LENGTH = struct.Struct("<I")

Header = dict[str, Any]
#: Gets the sender, the header and the tensors' bytes, which it may keep.
Deliver = Callable[[int, Header, Sequence[Tensor]], None]


class Scope(NamedTuple):
    """The slots that a message is about. Messages whose scopes overlap are never reordered."""

    page: int
    start: int
    stop: int


class _QueuedMessage(NamedTuple):
    """A message that waits to leave. The lowest `urgency` goes first, and then the oldest."""

    urgency: float
    number: int
    text: bytes
    parts: Sequence[Tensor]
    nbytes: int
    scope: Scope | None


class Transport:
    """A send queue and a receiving thread for each peer.

    `deliver` runs on those threads, and on the caller's for a message to this rank itself.
    """

    def __init__(self, link: Link, deliver: Deliver) -> None:
        self._link, self._deliver = link, deliver
        self._queues = {peer: _SendQueue(link, peer) for peer in link.data.peers}
        for peer, queue in self._queues.items():
            link.serve(queue.run, queue.stop)
            link.serve(lambda peer=peer: self._receive(peer))  # type: ignore[misc]

    @property
    def backlog(self) -> int:
        """The bytes that wait to leave."""
        return sum(queue.nbytes for queue in self._queues.values())

    def send(
        self,
        peer: int,
        header: Header,
        parts: Sequence[Tensor] = (),
        priority: float = 0.0,
        scope: Scope | None = None,
    ) -> None:
        """Queue a message. `parts` are contiguous CPU tensors, which must not change meanwhile."""
        raw = [part.reshape(-1).view(torch.uint8) for part in parts]
        if peer == self._link.rank:
            self._deliver(peer, header, [part.clone() for part in raw])
        else:
            self._queues[peer].put(header, raw, priority, scope)

    def _receive(self, peer: int) -> None:
        def post(frame: Tensor) -> tuple[Message, Tensor]:
            return self._link.data.receive(frame, peer, Tag.POST), frame

        posted = deque(post(_frame()) for _ in range(_POSTED))
        while True:
            posted[0][0].wait()
            frame = posted.popleft()[1]
            memory = frame.numpy().data
            (length,) = _LENGTH.unpack_from(memory)
            messages = json.loads(bytes(memory[_LENGTH.size : _LENGTH.size + length]))
            at = _aligned(_LENGTH.size + length)
            used = at + sum(_aligned(size) for _, sizes in messages for size in sizes)
            # A small message must not hold on to a whole frame.
            frame, spare = (
                (frame[:used].clone(), frame) if used < _FULL_BYTES // 2 else (frame, _frame())
            )
            posted.append(post(spare))
            for header, sizes in messages:
                parts = []
                for size in sizes:
                    parts.append(frame[at : at + size])
                    at += _aligned(size)
                self._deliver(peer, header, parts)
            self._link.note_progress()


class _SendQueue:
    """The messages for one peer, by priority. Its thread packs them into frames and sends them."""

    def __init__(self, link: Link, peer: int) -> None:
        self._link, self._peer = link, peer
        self._changed = threading.Condition()
        self._messages: list[_QueuedMessage] = []
        self.nbytes = 0
        self._scoped: dict[int, dict[int, _QueuedMessage]] = {}
        self._numbers, self._stopped = count(), False

    def put(
        self, header: Header, parts: Sequence[Tensor], priority: float, scope: Scope | None
    ) -> None:
        sizes = [len(part) for part in parts]
        text = json.dumps([header, sizes]).encode()
        nbytes = len(text) + 1 + sum(map(_aligned, sizes))
        assert nbytes <= MOST_BYTES, header
        with self._changed:
            urgency = -priority
            for earlier in self._scoped.get(scope.page, {}).values() if scope else ():
                assert scope and earlier.scope
                if earlier.scope.start < scope.stop and scope.start < earlier.scope.stop:
                    urgency = max(urgency, earlier.urgency)
            message = _QueuedMessage(urgency, next(self._numbers), text, parts, nbytes, scope)
            heapq.heappush(self._messages, message)
            self.nbytes += nbytes
            if scope:
                self._scoped.setdefault(scope.page, {})[message.number] = message
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        frame = _frame()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._messages or self._stopped)
                if self._stopped:
                    return
                messages = self._take()
            filled = _fill(frame, messages)
            del messages
            self._link.data.send(filled, self._peer, Tag.POST).wait()

    def _take(self) -> list[_QueuedMessage]:
        taken, filled = [], 0
        while (
            self._messages
            and filled < _FULL_BYTES
            and filled + self._messages[0].nbytes <= MOST_BYTES
        ):
            taken.append(message := heapq.heappop(self._messages))
            filled += message.nbytes
            if message.scope:
                del self._scoped[message.scope.page][message.number]
        self.nbytes -= filled
        return taken


def _fill(frame: Tensor, messages: Sequence[_QueuedMessage]) -> Tensor:
    text = b"[" + b",".join(message.text for message in messages) + b"]"
    frame.numpy().data[: _LENGTH.size + len(text)] = _LENGTH.pack(len(text)) + text
    at = _aligned(_LENGTH.size + len(text))
    for message in messages:
        for part in message.parts:
            frame[at : at + len(part)].copy_(part)
            at += _aligned(len(part))
    return frame[:at]


def _frame() -> Tensor:
    return torch.empty(_FRAME_BYTES, dtype=torch.uint8, device="cpu")


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
