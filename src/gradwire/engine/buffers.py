"""Gives all ranks rank 0's buffers in each step, as DDP does. No rank waits for its GPU.

Rank 0 tells the others the form of its buffers, and which `Way` they come by.

Collectives on the device run in order, so a broadcast after backward would hold up the next forward
until every gradient had landed. So rank 0 sends a copy early, ahead of the gathers, and watches its
buffers from then on. If anything has touched them by the time that they are due, it sends again.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.collectives import Packed
from gradwire.comm.exchange import Exchange
from gradwire.comm.lane import Task
from gradwire.comm.link import Link
from gradwire.comm.nccl import DeviceExchange
from gradwire.engine import guard, kept
from gradwire.errors import PeerError

_LANE = "buffers"


class Way(IntEnum):
    MESSAGE = 0
    COLLECTIVE = 1
    EARLY = 2


class Buffers:
    def __init__(self, exchange: Exchange) -> None:
        self._link = exchange.link
        self._exchange = exchange if isinstance(exchange, DeviceExchange) else None
        #: The buffers and their bytes, if they have gone by the device since the last round.
        self._last: tuple[Sequence[Tensor], int] | None = None
        self._early: tuple[Tensor, devices.Event] | None = None
        #: On rank 0: each buffer of the early copy with its version, until one is touched.
        self._watched: list[tuple[Tensor, int]] = []

    def before_round(self, *, overlaps: bool) -> None:
        last, self._last, self._early = self._last, None, None
        self.unwatch()
        if last is not None and self._exchange is not None and overlaps:
            self._exchange.before_gathers(lambda: self._send_early(*last))

    def touched(self, use: guard.Use) -> None:
        self.unwatch()

    def unwatch(self) -> None:
        watched, self._watched = self._watched, []
        for buffer, _ in watched:
            guard.release(buffer, self)

    def follow_first(self, buffers: Iterable[Tensor | None], what: str, *, in_round: bool) -> None:
        """This is a collective call. Rank 0 does not wait."""
        with compat.plain_modes():
            dense = [each for each in buffers if each is not None and each.layout == torch.strided]
            way, early, self._early = self._choose(dense, in_round), self._early, None
            self.unwatch()
            link, packed, places = self._link, Packed(dense), {each.device for each in dense}
            device = places.pop() if len(places) == 1 else devices.HOST
            notice = torch.tensor([form := packed.fingerprint(), way], device=devices.HOST)
            told = collectives.start_broadcast(link, notice, Tag.BUFFERS)
            if way is Way.MESSAGE:
                raw, delivered = self._start_message(packed, device, Tag.hashed(form))
            link.announce(Tag.BUFFERS, what)
            if link.rank:
                link.wait(lambda: told.done)
                way = self._hear(notice, form, way, what)
            if way is not Way.MESSAGE:
                self._last = dense, packed.nbytes
                raw, sent = (
                    early if early and way is Way.EARLY else self._send(packed, packed.nbytes)
                )
            if link.rank and way is Way.MESSAGE:
                link.wait(lambda: delivered.done)
                packed.unpack(devices.move(raw, device))
            elif link.rank:
                link.confirm(sent)
                link.join(sent)
                packed.unpack(raw)

    def _choose(self, buffers: Sequence[Tensor], in_round: bool) -> Way:
        """Inside a round, ranks have launched different numbers of collectives."""
        exchange = self._exchange
        if exchange is None or in_round or {each.device for each in buffers} != {exchange.device}:
            return Way.MESSAGE
        then = [(id(buffer), version) for buffer, version in self._watched]
        same = then and then == [(id(each), compat.version(each)) for each in buffers]
        return Way.EARLY if same else Way.COLLECTIVE

    def _hear(self, notice: Tensor, form: int, expected: Way, what: str) -> Way:
        theirs, way = notice.tolist()
        if theirs != form or (way == Way.MESSAGE) != (expected is Way.MESSAGE):
            self._link.raise_everywhere(
                PeerError(
                    f"The buffers of rank {self._link.rank} no longer have the shapes of rank 0's, "
                    f"as it has {what}.\nKeep a cache whose size depends on the batch in a plain "
                    "attribute, not in a buffer."
                )
            )
        return Way(way)

    def _start_message(self, packed: Packed, device: torch.device, tag: int) -> tuple[Tensor, Task]:
        link = self._link
        raw = collectives.empty_bytes(packed.nbytes) if link.rank else packed.pack(device)
        if raw.is_cpu:
            return raw, collectives.start_broadcast(link, raw, tag)
        link.submit(_LANE, [task := _Send(link, devices.Download(raw), tag)])
        return raw, task

    def _send(self, packed: Packed | None, nbytes: int) -> tuple[Tensor, devices.Event]:
        assert self._exchange is not None
        if packed is None or self._link.rank:
            raw = torch.empty(nbytes, dtype=torch.uint8, device=self._exchange.device)
        else:
            raw = packed.pack(self._exchange.device)
        return raw, self._exchange.broadcast(raw)

    def _send_early(self, buffers: Sequence[Tensor], nbytes: int) -> None:
        """All ranks launch it, with the bytes that they last agreed on."""
        assert self._exchange is not None
        device = self._exchange.device
        with compat.plain_modes():
            usable = self._link.rank == 0 and sum(each.nbytes for each in buffers) == nbytes
            usable = usable and all(each.device == device and _can_watch(each) for each in buffers)
            self._early = self._send(Packed(buffers) if usable else None, nbytes)
            with guard.lock:
                self._watched = [(each, compat.version(each)) for each in buffers if usable]
                for buffer in {id(each): each for each, _ in self._watched}.values():
                    guard.watch(buffer, self)


def _can_watch(buffer: Tensor) -> bool:
    """An alias from `state_dict()` shares the buffer's version, so a change through it shows."""
    plain = guard.can_protect(buffer) and not buffer.is_inference()
    return plain and kept.aliases_of(buffer) is not None


class _Send(Task):
    """Sends bytes to all peers, once they have come down from the GPU."""

    def __init__(self, link: Link, raw: devices.Download, tag: int) -> None:
        super().__init__()
        self._control, self._raw, self._tag = link.control, raw, tag

    def finish(self) -> None:
        raw = self._raw.wait()
        for message in [self._control.send(raw, to, self._tag) for to in self._control.peers]:
            message.wait()
