"""Requests that await their replies."""

import threading
import time
from collections.abc import Callable, Sequence
from itertools import count

from torch import Tensor

from gradwire.comm.link import Link
from gradwire.errors import PeerError
from gradwire.kvstore.post import Header

_ADVICE = (
    "In a synchronous store, every worker must push each key equally often, and push it before it "
    "waits for another key. If that worker is only slow, raise timeout=."
)
_EXPLAINING_SECONDS = 2.0


class Ticket:
    """Each reply takes its `count`, or 1, off `due`. `take` runs on the receiving thread."""

    def __init__(
        self, number: int, due: int, take: Callable[[Header, Sequence[Tensor]], None] | None
    ) -> None:
        self.number, self.due, self.take = number, due, take
        self.error = ""

    @property
    def done(self) -> bool:
        return self.due <= 0 or bool(self.error)


class Tickets:
    def __init__(self, link: Link, timeout: float, expire: Callable[[int], None]) -> None:
        self._link, self._timeout, self._expire = link, timeout, expire
        self._lock, self._numbers = threading.Lock(), count()
        self._open: dict[int, Ticket] = {}

    def issue(
        self, due: int, take: Callable[[Header, Sequence[Tensor]], None] | None = None
    ) -> Ticket:
        ticket = Ticket(next(self._numbers), due, take)
        if due:
            self._open[ticket.number] = ticket
        return ticket

    def answer(self, header: Header, parts: Sequence[Tensor]) -> None:
        if (ticket := self._open.get(header["ticket"])) is None:
            return
        if "error" not in header and ticket.take is not None:
            ticket.take(header, parts)
        with self._lock:
            ticket.error = ticket.error or header.get("error", "")
            ticket.due -= header.get("count", 1)
            if not ticket.done:
                return
            self._open.pop(ticket.number, None)
        self._link.note_progress()

    def wait(self, ticket: Ticket) -> None:
        """Other workers' traffic is no progress of this request, so it has its own deadline."""
        due, since = ticket.due, time.monotonic()

        def ended() -> bool:
            nonlocal due, since
            if ticket.due != due:
                due, since = ticket.due, time.monotonic()
            return ticket.done or time.monotonic() - since > self._timeout

        self._link.wait(ended)
        waited = ""
        if not ticket.done:
            self._expire(ticket.number)
            deadline = time.monotonic() + _EXPLAINING_SECONDS
            self._link.wait(lambda: ticket.done or time.monotonic() > deadline)
            waited = f"Rank {self._link.rank} waited {self._timeout:g} s for the store. "
        if ticket.due > 0 or ticket.error:
            self._open.pop(ticket.number, None)
            ticket.error = ticket.error or "Nothing has arrived."
            advice = (
                "Make the same calls on all workers, or on one."
                if "set_opt" in ticket.error
                else _ADVICE
            )
            raise PeerError(f"{waited}{ticket.error}\n{advice}")
