"""Tagged point-to-point messages on a Gloo context of gradwire's own.

The context is not registered with `torch.distributed`. So its messages cannot mix with the
user's collectives, and transfers in flight outlive `destroy_process_group()`.
"""

from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import compat
from gradwire.errors import PeerError

# A Gloo wait that times out closes healthy connections too, so deadlines are kept in Python.
_FOREVER = timedelta(days=3650)


class Tag(IntEnum):
    """What a message is for. Messages with one tag arrive in order."""

    NEVER = 0
    STATUS = 1
    GOODBYE = 2
    SETUP = 3
    ROLL_CALL = 4
    NORM = 5
    PROFILE = 6
    BUFFERS = 7
    PAYLOAD = 8
    POST = 9
    BROADCAST = 10
    VOTE = 11
    #: The first of the tags that `hashed` gives.
    HASHED = 64

    @staticmethod
    def hashed(number: int) -> int:
        """The tag for any whole number, such as a checksum."""
        return Tag.HASHED + number % (2**31 - Tag.HASHED)


class ConnectionLost(PeerError):
    """Gloo reported an error on the connection to `peer`, or in a collective if that is None."""

    def __init__(self, peer: int | None, cause: Exception) -> None:
        super().__init__(str(cause))
        self.peer = peer


class Message(NamedTuple):
    """A send or a receive in flight. Keep it until it has been waited on, which works once."""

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
        self.bytes_sent = 0
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))

    def send(self, tensor: Tensor, peer: int, tag: int) -> Message:
        """Start a send. Its bytes leave once the peer has posted the receive."""
        self.bytes_sent += tensor.nbytes
        return self._post("send", tensor, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Message:
        """Post a receive. A larger message aborts the process, so a tag must imply its size."""
        return self._post("recv", tensor, peer, tag)

    def broadcast(self, tensor: Tensor) -> Message:
        """Start Gloo's tree broadcast from rank 0."""
        options = dist.BroadcastOptions()
        options.timeout = _FOREVER
        return Message(self._gloo.broadcast([tensor], options), None)

    def hang_up(self) -> None:
        """Close the connections and wake every thread that waits on them."""
        for peer in self.peers:
            with suppress(RuntimeError):
                never = self.receive(torch.empty(1, dtype=torch.uint8), peer, Tag.NEVER)
                never.work.wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Give up the context, once the threads that used it have ended."""
        self._gloo = None

    def _post(self, operation: str, tensor: Tensor, peer: int, tag: int) -> Message:
        try:
            if (gloo := self._gloo) is None:
                raise RuntimeError("It has been closed.")
            with compat.unprofiled():
                return Message(getattr(gloo, operation)([tensor], peer, tag), peer)
        except RuntimeError as error:
            raise ConnectionLost(peer, error) from error
