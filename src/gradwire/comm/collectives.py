"""The collectives beside the exchange of gradients: all-gathers and broadcasts on a link.

All ranks must make these calls in one order. Each takes `what`, which completes the sentence
"Rank 1 has not ..." if a rank never makes the call.
"""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.comm.channel import Message, Tag
from gradwire.comm.lane import Task
from gradwire.comm.link import Link

_CONTROL_LANE, _LATE_LANE, _BYTES_LANE = "control", "norms", "payloads"
_CHUNK_BYTES = 4 * 2**20


class AllGather(Task):
    """Every rank's small vector, as the rows of `rows`.

    Making one posts its receives, so an early one spares the peers a round trip.
    """

    def __init__(self, link: Link, kind: Tag, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.rows = torch.empty(link.size, length, dtype=dtype, device="cpu")
        self._link, self._kind = link, kind
        self._tag = Tag.hashed(self.rows.nbytes * Tag.HASHED + kind)
        self._then: Callable[[Tensor], None] | None = None
        self._rows = self.rows.unbind()
        with link.reporting():
            for peer in link.control.peers:
                self.messages.append(link.control.receive(self._rows[peer], peer, self._tag))

    def send(
        self, mine: Tensor, what: str | None, then: Callable[[Tensor], None] | None = None
    ) -> None:
        """Send this rank's vector, without waiting. `then` gets the rows, on the lane's thread.

        With no `what`, it is part of a call that has been announced, and any thread may send it.
        """
        link, self._then = self._link, then
        row = self._rows[link.rank].copy_(mine)
        with link.reporting():
            self.messages += [link.control.send(row, to, self._tag) for to in link.control.peers]
        link.submit(_CONTROL_LANE if what else _LATE_LANE, [self])
        if what:
            link.announce(self._kind, what)

    def finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then(self.rows)

    def result(self) -> Tensor:
        _wait(self._link, self)
        return self.rows


class AllGatherBytes(Task):
    """Every rank's bytes, in `parts`. All ranks know the `sizes`, of which any may be 0.

    It travels with the gradients, and starts with `start_gathers`.
    """

    def __init__(self, link: Link, mine: Tensor | None, sizes: Sequence[int]) -> None:
        super().__init__()
        self._link, self._sizes = link, sizes
        self.parts: list[Tensor | None] = [None] * link.size
        self.parts[link.rank] = mine
        self.nbytes = sum(sizes)
        #: Called on the lane's thread once all parts are here.
        self.then: Callable[[], None] | None = None

    def expect(self) -> None:
        for peer in self._link.data.peers:
            if self._sizes[peer]:
                self.parts[peer] = part = empty_bytes(self._sizes[peer])
                self.messages.append(self._link.data.receive(part, peer, Tag.PAYLOAD))

    def start(self) -> None:
        data, mine = self._link.data, self.parts[self._link.rank]
        if mine is not None:
            self.messages += [data.send(mine, peer, Tag.PAYLOAD) for peer in data.peers]

    def finish(self) -> None:
        self.done, then, self.then = True, self.then, None
        if then is not None:
            then()


def start_gathers(link: Link, gathers: Sequence[AllGatherBytes], window: int) -> None:
    link.submit(_BYTES_LANE, gathers, window)


def all_gather(link: Link, kind: Tag, mine: Tensor, what: str) -> Tensor:
    """Every rank's vector, one a row. They must have one length."""
    call = AllGather(link, kind, len(mine), mine.dtype)
    call.send(mine, what)
    return call.result()


def all_gather_json(link: Link, mine: Any, what: str) -> list[Any]:
    """Every rank's JSON value."""
    text = json.dumps(mine).encode()
    longest = int(all_gather(link, Tag.SETUP, torch.tensor([len(text)], device="cpu"), what).max())
    padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(row.numpy().tobytes()) for row in all_gather(link, Tag.SETUP, padded, what)]


def all_gather_into(link: Link, by_rank: Sequence[Sequence[Tensor]], what: str) -> None:
    """Overwrite each rank's list of tensors with that rank's own. The lists have one length."""
    calls: deque[tuple[AllGatherBytes, list[Packed]]] = deque()
    for span in _chunks([sum(t.nbytes for t in each) for each in zip(*by_rank, strict=True)]):
        packs = [Packed(own[span]) for own in by_rank]
        mine = packs[link.rank].pack() if packs[link.rank].nbytes else None
        calls.append((AllGatherBytes(link, mine, [pack.nbytes for pack in packs]), packs))
        start_gathers(link, [calls[-1][0]], 2 * _CHUNK_BYTES)
    link.announce(Tag.PAYLOAD, what)
    while calls:
        call, packs = calls.popleft()
        _wait(link, call)
        for rank, part in enumerate(call.parts):
            if rank != link.rank and part is not None:
                packs[rank].unpack(part)


def broadcast(link: Link, tensors: Sequence[Tensor], what: str) -> None:
    """Overwrite `tensors` with rank 0's. They may be many and large."""
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
    for span in _chunks([tensor.nbytes for tensor in tensors]):
        packed = Packed(tensors[span])
        raw = packed.pack() if link.rank == 0 else empty_bytes(packed.nbytes)
        finish(link, [link.data.broadcast(raw)], Tag.BROADCAST, what)
        if link.rank != 0:
            packed.unpack(raw)


def start_broadcast(link: Link, tensor: Tensor, tag: int) -> Task:
    """Start to overwrite a small CPU tensor with rank 0's. The caller announces the call."""
    control = link.control
    with link.reporting():
        if link.rank == 0:
            return track(link, [control.send(tensor, peer, tag) for peer in control.peers])
        return track(link, [control.receive(tensor, 0, tag)])


def track(link: Link, messages: list[Message]) -> Task:
    """A task that is done when `messages` are through."""
    task = Task(messages)
    link.submit(_CONTROL_LANE, [task])
    return task


def finish(link: Link, messages: list[Message], kind: Tag, what: str) -> None:
    """Wait for this rank's messages of a call that all ranks make."""
    task = track(link, messages)
    link.announce(kind, what)
    _wait(link, task)


def empty_bytes(nbytes: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


class Packed:
    """Tensors of any dtype and device, as one run of bytes."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for tensor in tensors:
            # Writing through `.data` leaves alone the version that a live graph has saved.
            groups.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
        # Wide elements go first, which keeps every group aligned.
        self._groups = sorted(groups.values(), key=lambda group: -group[0].itemsize)
        self._sizes = [sum(tensor.nbytes for tensor in group) for group in self._groups]
        self.nbytes = sum(self._sizes)

    def fingerprint(self) -> int:
        forms = [(group[0].dtype, [tensor.shape for tensor in group]) for group in self._groups]
        return zlib.crc32(repr(forms).encode())

    def pack(self, device: torch.device = devices.HOST) -> Tensor:
        with torch.inference_mode(False):
            raw = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        for group, part in self._parts(raw):
            part.copy_(compat.join(group))
        return raw

    def unpack(self, raw: Tensor) -> None:
        for group, part in self._parts(raw):
            compat.copy_all(group, compat.split_like(part.to(group[0].device), group))

    def _parts(self, raw: Tensor) -> Iterator[tuple[list[Tensor], Tensor]]:
        for group, part in zip(self._groups, raw.split(self._sizes), strict=True):
            if len(part):
                yield group, part.view(group[0].dtype)


def _wait(link: Link, task: Task) -> None:
    link.wait(lambda: task.done)


def _chunks(sizes: Sequence[int]) -> Iterator[slice]:
    """Runs of a list of byte counts that each add up to about one chunk."""
    start = filled = 0
    for stop, size in enumerate(sizes, start=1):
        filled += size
        if filled >= _CHUNK_BYTES or (filled and stop == len(sizes)):
            yield slice(start, stop)
            start, filled = stop, 0
