"""Tagged point-to-point messages on a Gloo context of gradwire's own.

The context is not registered with `torch.distributed`. So its messages cannot mix with the
user's collectives, and transfers in flight outlive `destroy_process_group()`.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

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
    REQUEST = 12
    CHANGE = 13
    STATE = 14
    #: The first of the tags that `hashed` gives.
    HASHED = 64

    @staticmethod
    def hashed(number: int) -> int:
        """The tag for any whole number, such as a checksum."""
        return Tag.HASHED + number % (2**31 - Tag.HASHED)


class ConnectionLost(PeerError):
    """Gloo reported an error on the connection to `peer`, or in a collective if that is None."""

    def __init__(self, peer: int | None, cause: BaseException) -> None:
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
    """Connections to each peer, for contiguous CPU tensors.

    A channel for `bulk` has one for each direction. On a shared one, Gloo's receiving thread spins
    for as long as a sender writes, and each notice of a posted receive queues behind the data.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, *, bulk: bool = False
    ) -> None:
        self.peers = tuple(peer for peer in range(size) if peer != rank)
        self.bytes_sent = 0
        limit = timedelta(seconds=timeout)
        self._contexts: list[Any] = [
            dist.ProcessGroupGloo(dist.PrefixStore(str(number), store), rank, size, limit)
            for number in range(2 if bulk else 1)
        ]
        up, down = self._contexts[0], self._contexts[-1]
        self._sends = {peer: (up if peer > rank else down).send for peer in self.peers}
        self._receives = {peer: (down if peer > rank else up).recv for peer in self.peers}

    def send(self, tensor: Tensor, peer: int, tag: int) -> Message:
        """Start a send. Its bytes leave once the peer has posted the receive."""
        self.bytes_sent += tensor.nbytes
        return _post(self._sends[peer], tensor, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Message:
        """Post a receive. A larger message aborts the process, so a tag must imply its size."""
        return _post(self._receives[peer], tensor, peer, tag)

    def broadcast(self, tensor: Tensor) -> Message:
        """Start Gloo's tree broadcast from rank 0."""
        options = dist.BroadcastOptions()
        options.timeout = _FOREVER
        return Message(self._contexts[0].broadcast([tensor], options), None)

    def hang_up(self) -> None:
        """Close the connections and wake every thread that waits on them."""
        for context in self._contexts:
            hang_up(context)

    def close(self) -> None:
        """Give up the contexts, once the threads that used them have ended."""
        self._contexts = []
        self._sends = self._receives = dict.fromkeys(self.peers, _closed)


def hang_up(context: Any) -> None:
    """Close a Gloo context's connections. `abort` does not, but a receive that times out does."""
    never = torch.empty(1, dtype=torch.uint8, device="cpu")
    for peer in (peer for peer in range(context.size()) if peer != context.rank()):
        with suppress(RuntimeError):
            _post(context.recv, never, peer, Tag.NEVER).work.wait(timedelta(milliseconds=1))


def _post(operation: Callable[..., Any], tensor: Tensor, peer: int, tag: int) -> Message:
    try:
        return Message(compat.unprofiled(operation, [tensor], peer, tag), peer)
    except RuntimeError as error:
        raise ConnectionLost(peer, error) from error


def _closed(*_: object) -> NoReturn:
    raise RuntimeError("It has been closed.")
