"""Lets a rank read other ranks' parts on its own, whatever those are doing.

A thread for each peer answers its requests. So ranks may use weights in different orders, and one
may evaluate or save alone. What owners hold changes only inside `changing`, which all ranks enter
together and which begins a new epoch. A request waits until the owner has reached its epoch.

With several ranks on a host, one of them fetches a weight's parts from other hosts for them all.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradwire import devices, signals
from gradwire.comm import collectives
from gradwire.comm.channel import ConnectionLost, Message, Tag
from gradwire.comm.joining import Topology
from gradwire.comm.lane import Task
from gradwire.comm.link import Link
from gradwire.comm.liveness import FINISHED
from gradwire.errors import PeerError

#: The source that has the weights. Only they are relayed, and ready before a change has ended.
WEIGHTS = 0
# Receives of requests stay posted, so that a request needs no round trip.
_STOCK = 16
# The exchange has the tags below these.
_TAGS = 2**29


class Item(NamedTuple):
    """Something of which owners have parts. Its source gives the other numbers their meaning."""

    source: int
    number: int = 0
    detail: int = 0
    stamp: int = 0


class _Request(NamedTuple):
    item: Item
    owner: int
    epoch: int
    tag: int


class ItemSource(Protocol):
    def read(self, item: Item) -> Sequence[Tensor]:
        """This rank's part, as vectors in host memory. Each is one message."""


class Fetch(Task):
    """Requests, and their answers. It calls `then` on the lane's thread."""

    name = "pull"

    def __init__(self, messages: Sequence[Message], then: Callable[[], None] | None) -> None:
        super().__init__(messages)
        self._then = then

    def finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then()


class Service:
    """It lasts as long as its link, and refers to no parameter, so that those can be collected."""

    def __init__(self, link: Link, topology: Topology) -> None:
        self.link, self._topology = link, topology
        self.sources: list[ItemSource] = []
        #: Held to read what owners hold, and to change it.
        self.lock = threading.RLock()
        self.relay = _Relay(self, len(topology.host))
        self._epoch = 0
        #: During a change: the weights that are still being updated, or True for all.
        self._unready: set[int] | bool = False
        self._news, self._stopped = threading.Condition(), False
        self._serials = count()
        self._fetches: deque[Fetch] = deque()
        for peer in link.control.peers:
            link.serve(partial(self._answer, peer), self._stop)
        #: A weak reference to what finishes the last step, if the script drops its optimizer.
        self.finishing: Callable[[], Callable[[], None] | None] = lambda: None
        link.parting = self._part

    def fetch(self, item: Item, places: Mapping[int, Sequence[Tensor]]) -> Fetch:
        """Start to receive each owner's part into `places`. Hold the `lock`."""
        self.link.refuse_fork()
        self.link.check()
        while self._fetches and self._fetches[0].done:
            self._fetches.popleft()
        messages, host = list[Message](), self._topology.host
        relayed = item.source == WEIGHTS and self._topology.two_levels and len(host) > 1
        copies: list[threading.Event] = []
        with self.link.reporting():
            for owner, vectors in places.items():
                server = host[item.number % len(host)] if relayed and owner not in host else owner
                if server == self.link.rank:
                    copies.append(self.relay.copy(item, owner, self._epoch, vectors))
                else:
                    messages += self.request(server, item, owner, self._epoch, vectors)
        fetch = Fetch(messages, partial(self._await, copies))
        self._fetches.append(fetch)
        self.link.submit("pulls", [fetch])
        return fetch

    def request(
        self, server: int, item: Item, owner: int, epoch: int, places: Sequence[Tensor]
    ) -> list[Message]:
        tag = _TAGS + next(self._serials) % _TAGS
        messages = [self.link.data.receive(place, server, tag) for place in places]
        words = torch.tensor([*item, owner, epoch, tag], device=devices.HOST)
        return [*messages, self.link.control.send(words, server, Tag.REQUEST)]

    def reply(self, vectors: Sequence[Tensor], peer: int, tag: int) -> None:
        self.link.submit("replies", [Task(self.link.data.send(v, peer, tag) for v in vectors)])

    def wait(self, fetch: Fetch) -> None:
        self.link.wait(lambda: fetch.done)

    def wait_for_all(self) -> None:
        for fetch in self._fetches.copy():
            self.wait(fetch)

    def meet(self, what: str, number: int = 0, kind: Tag = Tag.CHANGE) -> list[int]:
        """Wait until no rank is reading. Returns each one's `number`. This is a collective call."""
        self.wait_for_all()
        mine = torch.tensor([number], device=devices.HOST)
        return collectives.all_gather(self.link, kind, mine, what)[:, 0].tolist()

    @contextmanager
    def changing(self, what: str, checksum: int = 0, mismatch: str = "") -> Iterator[None]:
        """A block in which owners change their parts. All ranks must enter it, with one checksum.

        Signals wait: once this rank has said that it is here, it may not read until it is through.
        """
        with self.lock, signals.Hold(firm=True):
            try:
                sums = self.meet(what, checksum)
                if odd := [rank for rank, each in enumerate(sums) if each != sums[0]]:
                    raise PeerError(f"Rank {odd[0]} and rank 0 have {what}, but {mismatch}")
                self.relay.clear()
                self._tell(self._epoch + 1, True)
                yield
            except BaseException as error:
                self.link.fail(error)
                raise
            self._tell(self._epoch, False)

    def still_changing(self, indices: Collection[int]) -> None:
        """All other weights may be read again."""
        self._tell(self._epoch, set(indices))

    def _tell(self, epoch: int, unready: set[int] | bool) -> None:
        with self._news:
            self._epoch, self._unready = epoch, unready
            self._news.notify_all()

    def _can_answer(self, request: _Request) -> bool:
        item, unready = request.item, self._unready
        if isinstance(unready, set):
            unready = item.source != WEIGHTS or item.number in unready
        return self._stopped or (self._epoch >= request.epoch and not unready)

    def _answer(self, peer: int) -> None:
        def expect() -> tuple[Tensor, Message]:
            words = torch.empty(len(Item._fields) + 3, dtype=torch.int64, device=devices.HOST)
            return words, self.link.control.receive(words, peer, Tag.REQUEST)

        # The link's own threads report a lost peer, and know whether it left in order.
        with suppress(ConnectionLost):
            stock = deque(expect() for _ in range(_STOCK))
            while True:
                words, message = stock.popleft()
                message.wait()
                stock.append(expect())
                *item, owner, epoch, tag = words.tolist()
                request = _Request(Item(*item), owner, epoch, tag)
                with self._news:
                    self._news.wait_for(partial(self._can_answer, request))
                if self._stopped:
                    return
                if owner == self.link.rank:
                    self.reply(self.sources[request.item.source].read(request.item), peer, tag)
                else:
                    self.relay.ask(
                        request.item, owner, epoch, partial(self.reply, peer=peer, tag=tag)
                    )

    def _await(self, copies: Sequence[threading.Event]) -> None:
        for copy in copies:
            while not (copy.wait(1.0) or self._stopped):
                continue

    def _part(self) -> None:
        """Peers may still be evaluating or saving, so all leave together."""
        self.link.check()
        if (finish := self.finishing()) is not None:
            finish()
        del finish
        self.meet(FINISHED, kind=Tag.GOODBYE)

    def _stop(self) -> None:
        with self._news:
            self._stopped = True
            self._news.notify_all()


class _Relayed:
    def __init__(self, vectors: Sequence[Tensor], readers: int) -> None:
        self.vectors, self.readers = vectors, readers
        #: Who waits for the vectors, or None once they are here.
        self.waiting: list[Callable[[Sequence[Tensor]], None]] | None = []


class _Relay:
    """Parts from other hosts. Each stays until all ranks here have had it, or room is needed."""

    def __init__(self, service: Service, readers: int) -> None:
        self._service, self._readers = service, readers
        #: The bytes to keep at most, and what gives the memory for an owner's part of a weight.
        self.limit = 0
        self.allocate: Callable[[Item, int], Sequence[Tensor]] | None = None
        self._kept: OrderedDict[object, _Relayed] = OrderedDict()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()

    def copy(self, item: Item, owner: int, epoch: int, places: Sequence[Tensor]) -> threading.Event:
        """For this rank itself."""
        copied = threading.Event()

        def deliver(vectors: Sequence[Tensor]) -> None:
            for place, vector in zip(places, vectors, strict=True):
                place.copy_(vector)
            copied.set()

        self.ask(item, owner, epoch, deliver)
        return copied

    def ask(
        self, item: Item, owner: int, epoch: int, deliver: Callable[[Sequence[Tensor]], None]
    ) -> None:
        assert self.allocate is not None
        key, service = (item, owner, epoch), self._service
        with self._lock:
            if new := key not in self._kept:
                self._kept[key] = _Relayed(self.allocate(item, owner), self._readers)
            part = self._kept[key]
            part.readers -= 1
            if not part.readers:
                del self._kept[key]
            while sum(v.nbytes for each in self._kept.values() for v in each.vectors) > self.limit:
                self._kept.popitem(last=False)
            if (waiting := part.waiting) is not None:
                waiting.append(deliver)
        if new:
            messages = service.request(owner, item, owner, epoch, part.vectors)
            service.link.submit("relays", [Fetch(messages, partial(self._landed, part))])
        elif waiting is None:
            deliver(part.vectors)

    def _landed(self, part: _Relayed) -> None:
        with self._lock:
            waiting, part.waiting = part.waiting, None
        for deliver in waiting or ():
            deliver(part.vectors)
