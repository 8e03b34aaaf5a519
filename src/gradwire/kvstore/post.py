"""Messages of any kind, at any time, to any peer: the highest priority leaves first.

Gloo needs a receive of at least the message's size to be posted. So each rank keeps a few of the
largest size posted for each peer, and messages travel in frames that say what they hold. Those few
receives also limit what is in flight to a peer, and so how long an urgent message waits.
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
    """Messages whose scopes overlap keep their order, whatever their priorities."""

    name: int
    start: int
    stop: int


class _Letter(NamedTuple):
    urgency: float
    number: int
    text: bytes
    parts: Sequence[Tensor]
    nbytes: int
    scope: Scope | None


class Post:
    """`deliver` runs on a thread for each peer, and on the caller's for a message to oneself."""

    def __init__(self, link: Link, deliver: Deliver) -> None:
        self._link, self._deliver = link, deliver
        self._outboxes = {peer: _Outbox(link, peer) for peer in link.data.peers}
        for peer, outbox in self._outboxes.items():
            link.serve(outbox.run, outbox.stop)
            link.serve(lambda peer=peer: self._receive(peer))  # type: ignore[misc]

    @property
    def backlog(self) -> int:
        """The bytes that wait to leave."""
        return sum(outbox.nbytes for outbox in self._outboxes.values())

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
            self._outboxes[peer].put(header, raw, priority, scope)

    def _receive(self, peer: int) -> None:
        def post(frame: Tensor) -> tuple[Message, Tensor]:
            return self._link.data.receive(frame, peer, Tag.POST), frame

        posted = deque(post(_frame()) for _ in range(_POSTED))
        while True:
            posted[0][0].wait()
            frame = posted.popleft()[1]
            memory = frame.numpy().data
            (length,) = _LENGTH.unpack_from(memory)
            letters = json.loads(bytes(memory[_LENGTH.size : _LENGTH.size + length]))
            at = _aligned(_LENGTH.size + length)
            used = at + sum(_aligned(size) for _, sizes in letters for size in sizes)
            # A small message must not hold on to a whole frame.
            frame, spare = (
                (frame[:used].clone(), frame) if used < _FULL_BYTES // 2 else (frame, _frame())
            )
            posted.append(post(spare))
            for header, sizes in letters:
                parts = []
                for size in sizes:
                    parts.append(frame[at : at + size])
                    at += _aligned(size)
                self._deliver(peer, header, parts)
            self._link.note_progress()


class _Outbox:
    def __init__(self, link: Link, peer: int) -> None:
        self._link, self._peer = link, peer
        self._changed = threading.Condition()
        self._letters: list[_Letter] = []
        self.nbytes = 0
        self._scoped: dict[int, dict[int, _Letter]] = {}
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
            for earlier in self._scoped.get(scope.name, {}).values() if scope else ():
                assert scope and earlier.scope
                if earlier.scope.start < scope.stop and scope.start < earlier.scope.stop:
                    urgency = max(urgency, earlier.urgency)
            letter = _Letter(urgency, next(self._numbers), text, parts, nbytes, scope)
            heapq.heappush(self._letters, letter)
            self.nbytes += nbytes
            if scope:
                self._scoped.setdefault(scope.name, {})[letter.number] = letter
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        frame = _frame()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._letters or self._stopped)
                if self._stopped:
                    return
                letters = self._take()
            message = _fill(frame, letters)
            del letters
            self._link.data.send(message, self._peer, Tag.POST).wait()

    def _take(self) -> list[_Letter]:
        taken, filled = [], 0
        while (
            self._letters
            and filled < _FULL_BYTES
            and filled + self._letters[0].nbytes <= MOST_BYTES
        ):
            taken.append(letter := heapq.heappop(self._letters))
            filled += letter.nbytes
            if letter.scope:
                del self._scoped[letter.scope.name][letter.number]
        self.nbytes -= filled
        return taken


def _fill(frame: Tensor, letters: Sequence[_Letter]) -> Tensor:
    text = b"[" + b",".join(letter.text for letter in letters) + b"]"
    frame.numpy().data[: _LENGTH.size + len(text)] = _LENGTH.pack(len(text)) + text
    at = _aligned(_LENGTH.size + len(text))
    for letter in letters:
        for part in letter.parts:
            frame[at : at + len(part)].copy_(part)
            at += _aligned(len(part))
    return frame[:at]


def _frame() -> Tensor:
    return torch.empty(_FRAME_BYTES, dtype=torch.uint8, device="cpu")


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
