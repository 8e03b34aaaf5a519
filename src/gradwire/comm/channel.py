"""Tagged point-to-point messages on a Gloo context of gradwire's own.

The context is not registered with `torch.distributed`. So its messages cannot mix with the
user's collectives, and transfers in flight outlive `destroy_process_group()`.
"""

from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import compat
from gradwire.errors import PeerError

# A Gloo wait that times out closes healthy connections too, so deadlines are kept in Python.
_FOREVER = timedelta(days=3650)


class Tag(IntEnum):
    """What a message is for. Messages with one tag arrive in order; slices count from `DATA`."""

    NEVER = 0
    STATUS = 1
    GOODBYE = 2
    SETUP = 3
    ROLL_CALL = 4
    NORM = 5
    PROFILE = 6
    BUFFER_SHAPES = 7
    PAYLOAD = 8
    POST = 9
    DATA = 64

    @staticmethod
    def of_data(number: int) -> int:
        """The tag for `number`, which may be a hash."""
        return Tag.DATA + number % (2**31 - Tag.DATA)


class ConnectionLost(PeerError):
    """Gloo reported an error on the connection to `peer`, or in a collective if that is None."""

    def __init__(self, peer: int | None, cause: Exception) -> None:
        super().__init__(str(cause))
        self.peer = peer


class Handle(NamedTuple):
    """A message in flight. Keep it until it has been waited on, which works once."""

    work: dist.Work
    peer: int | None

    def wait(self) -> None:
        """Block until the message is through. It holds Ctrl-C, so only daemon threads call it."""
        try:
            self.work.wait(_FOREVER)
        except RuntimeError as error:
            raise ConnectionLost(self.peer, error) from error


class Channel:
    """One connection to each peer, for contiguous CPU tensors."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.peers = tuple(peer for peer in range(size) if peer != rank)
        self.bytes_sent = [0] * size
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))

    def send(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        """Start a send. Its bytes leave once the peer has posted the receive."""
        self.bytes_sent[peer] += tensor.nbytes
        try:
            with compat.unprofiled():
                return Handle(self._gloo.send([tensor], peer, tag), peer)  # type: ignore[attr-defined]
        except RuntimeError as error:
            raise ConnectionLost(peer, error) from error

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        """Post a receive. A larger message aborts the process, so a tag must imply its size."""
        try:
            with compat.unprofiled():
                return Handle(self._gloo.recv([tensor], peer, tag), peer)  # type: ignore[attr-defined]
        except RuntimeError as error:
            raise ConnectionLost(peer, error) from error

    def broadcast(self, tensor: Tensor) -> Handle:
        """Start Gloo's tree broadcast from rank 0."""
        options = dist.BroadcastOptions()
        options.timeout = _FOREVER
        return Handle(self._gloo.broadcast([tensor], options), None)  # type: ignore[attr-defined]

    def hang_up(self) -> None:
        """Close the connections and wake every thread that waits on them."""
        for peer in self.peers:
            with suppress(RuntimeError):
                never = self.receive(torch.empty(1, dtype=torch.uint8), peer, Tag.NEVER)
                never.work.wait(timedelta(milliseconds=1))
