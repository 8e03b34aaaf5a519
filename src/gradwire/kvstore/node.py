"""One worker's end of a distributed store: its link, its server, and the collective calls."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradwire.comm import collectives, joining
from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.kvstore.arguments import Entry, Key
from gradwire.kvstore.pages import Directory
from gradwire.kvstore.post import Header, Post
from gradwire.kvstore.server import FIRST, LAST, Server
from gradwire.kvstore.tickets import Tickets
from gradwire.kvstore.updaters import Named, Updater

_FINISHED = "finished"
# A request's own deadline must come before the link's, since it can name the key.
_MARGIN_SECONDS = 5.0
# A push copies its values, so a worker that outruns its link must wait before memory runs out.
_MOST_BACKLOG_BYTES = 1 << 30


class Node:
    """Making one is a collective call. It serves until `owner` is gone and all workers are done."""

    def __init__(
        self, group: dist.ProcessGroup, timeout: float, owner: object, *, asynchronous: bool
    ) -> None:
        self.link = link = joining.open_link(group, timeout + _MARGIN_SECONDS, owner)
        self.asynchronous, self._timeout = asynchronous, timeout
        self.directory = Directory(link.size)
        self.entries: dict[Key, Entry] = {}
        self.server = Server(self.directory, link.rank, link.size, asynchronous)
        self.tickets = Tickets(link, timeout, self._expire)
        #: How often this worker has made each kind of call that any worker may make for all.
        self.editions = Counter[str]()
        self._heard_at = time.monotonic()
        self.post = self.server.post = Post(link, self._deliver)
        link.parting = self._part
        self.agree("create", "The store's type", "dist_async" if asynchronous else "dist_sync")

    def check(self) -> None:
        """Raise if a worker has failed. Workers that have finished learn that this one has not."""
        self.link.check()
        self.link.wait(lambda: self.post.backlog < _MOST_BACKLOG_BYTES)
        if time.monotonic() - self._heard_at > self._timeout / 4:
            self._heard_at = time.monotonic()
            self.tell_all({"op": "reply", "ticket": -1}, FIRST)

    def meet(self, call: str, mine: Any = None) -> list[Any]:
        """Every worker's JSON value, once all have come to the same call."""
        self.link.check()
        found = collectives.all_gather_json(self.link, [call, mine], f"called {call}()")
        for rank, (theirs, _) in enumerate(found):
            if theirs != call:
                what = "has finished" if theirs == _FINISHED else f"is in {theirs}()"
                raise PeerError(
                    f"Rank {self.link.rank} has called {call}(), but rank {rank} {what}.\n"
                    "All workers must make this call, and in the same order."
                )
        return [value for _, value in found]

    def agree(self, call: str, what: str, mine: Any) -> None:
        first, *others = self.meet(call, mine)
        for rank, theirs in enumerate(others, start=1):
            if theirs != first:
                raise UsageError(
                    f"{what} is {first} on rank 0 but {theirs} on rank {rank}. Use one."
                )

    def settle(self) -> None:
        """Wait until this worker's pushes have all been applied."""
        self.ask_all({"op": "settle"})

    def barrier(self, call: str = "barrier") -> None:
        self.ask_all({"op": "barrier"})
        self.meet(call)

    def use(self, updater: Updater) -> None:
        """Earlier pushes of this worker still get the old updater."""
        self.settle()
        if isinstance(updater, Named):
            self.editions["optimizer"] += 1
            header = {
                "edition": self.editions["optimizer"],
                "optimizer": [updater.name, updater.params],
            }
            return self.ask_all({"op": "optimizer", **header})
        # Code cannot travel, so each worker gives its own server the function.
        call = "set_optimizer" if updater.name else "set_updater"
        self.editions["optimizer"] = max(self.meet(call, self.editions["optimizer"])) + 1
        self.server.use(updater, self.editions["optimizer"])
        self.meet(call)
        return None

    def close(self) -> None:
        """Wait for the end that would otherwise come in the background."""
        joining.release(self.link, wait=True)

    def _deliver(self, worker: int, header: Header, parts: Sequence[Tensor]) -> None:
        try:
            if header["op"] == "reply":
                self.tickets.answer(header, parts)
            else:
                self.server.handle(worker, header, parts)
        except GradwireError as error:
            # A value may be half updated, so no worker may go on with this store.
            self.link.fail(error)
            self.link.abandon(f"Rank {self.link.rank} stopped: {error}")
            raise

    def tell_all(self, header: Header, priority: float) -> None:
        for worker in range(self.link.size):
            self.post.send(worker, header, priority=priority)

    def ask_all(self, header: Header) -> None:
        """The request comes after all of this worker's earlier ones."""
        self.link.check()
        ticket = self.tickets.issue(self.link.size)
        self.tell_all(header | {"ticket": ticket.number}, LAST)
        self.tickets.wait(ticket)

    def _expire(self, ticket: int) -> None:
        self.tell_all({"op": "expire", "ticket": ticket}, FIRST)

    def _part(self) -> None:
        self.link.check()
        self.tell_all({"op": "leave"}, LAST)
        self.ask_all({"op": "flush"})
        calls = [""]
        while set(calls) != {_FINISHED}:
            found = collectives.all_gather_json(
                self.link, [_FINISHED, None], "finished with the store"
            )
            calls = [call for call, _ in found]
