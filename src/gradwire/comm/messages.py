"""Small collective calls on a link: all-gathers and broadcasts."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire.comm.channel import Handle, Tag
from gradwire.comm.lane import Task
from gradwire.comm.link import Link

#: The lane of every call in this module. Its tasks end in the order of the calls.
CONTROL = "control"


class Gather(Task):
    """Every rank's vector, as the rows of `rows`. `then` gets them on the lane's thread.

    Making one posts its receives, so an early one spares the peers a round trip.
    """

    def __init__(self, link: Link, tag: Tag, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.rows = torch.empty(link.size, length, dtype=dtype, device="cpu")
        self._link, self._tag = link, tag
        self._then: Callable[[Tensor], None] | None = None
        self._rows = self.rows.unbind()
        with link.reporting():
            for peer in link.control.peers:
                self.handles.append(link.control.receive(self._rows[peer], peer, tag))

    def offer(self, mine: Tensor, what: str, then: Callable[[Tensor], None] | None = None) -> None:
        """Send this rank's vector, without waiting. `what` is for `Link.announce`."""
        link, self._then = self._link, then
        row = self._rows[link.rank].copy_(mine)
        with link.reporting():
            self.handles += [link.control.send(row, peer, self._tag) for peer in link.control.peers]
        link.submit(CONTROL, [self])
        link.announce(what)

    def finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then(self.rows)

    def result(self) -> Tensor:
        self._link.wait(lambda: self.done)
        return self.rows


def gather(link: Link, tag: Tag, mine: Tensor, what: str) -> Tensor:
    """Every rank's vector, one a row. They must have one length."""
    call = Gather(link, tag, len(mine), mine.dtype)
    call.offer(mine, what)
    return call.result()


def gather_json(link: Link, mine: Any, what: str) -> list[Any]:
    """Every rank's JSON value."""
    text = json.dumps(mine).encode()
    longest = int(gather(link, Tag.SETUP, torch.tensor([len(text)], device="cpu"), what).max())
    padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(row.numpy().tobytes()) for row in gather(link, Tag.SETUP, padded, what)]


def broadcast(link: Link, tensor: Tensor, what: str) -> None:
    """Overwrite a large CPU tensor with rank 0's."""
    task = track(link, [link.data.broadcast(tensor)])
    link.announce(what)
    link.wait(lambda: task.done)


def from_first(link: Link, tensor: Tensor, tag: int) -> Task:
    """Start to overwrite a small CPU tensor with rank 0's. The caller announces the call."""
    control = link.control
    with link.reporting():
        if link.rank == 0:
            handles = [control.send(tensor, peer, tag) for peer in control.peers]
        else:
            handles = [control.receive(tensor, 0, tag)]
    return track(link, handles)


def track(link: Link, handles: list[Handle]) -> Task:
    """A task that is done when `handles` are."""
    task = Task(handles)
    link.submit(CONTROL, [task])
    return task
