"""What one rank tells the others about a round."""

import struct
from typing import NamedTuple

#: Parameters take turns to have their weights compared, and each has its turn this often.
TURNS = 20
NONE = -1
_HEAD = struct.Struct("<qdifffIHH")


class Vitals(NamedTuple):
    #: The round that this is about. A GPU reports one round late, so that nothing waits for it.
    round: int = NONE
    #: A sum over a sample of this rank's own gradients.
    gradients: float = 0.0
    #: The first parameter, in the order of backward, whose own gradient is not finite.
    bad: int = NONE
    #: Seconds since the last round: not waiting for peers; waiting; before forward, if measured.
    busy: float = 0.0
    waited: float = 0.0
    gap: float = NONE
    #: A number for the cores that this rank may use, their count, and its threads.
    place: int = 0
    cores: int = 0
    threads: int = 0
    #: A checksum for each parameter whose turn it is.
    weights: bytes = b""

    def pack(self, tensors: int) -> bytes:
        return _HEAD.pack(*self[:-1]) + self.weights.ljust(size(tensors) - _HEAD.size, b"\0")

    @staticmethod
    def unpack(message: bytes) -> "Vitals":
        return Vitals._make((*_HEAD.unpack_from(message), message[_HEAD.size :]))


def size(tensors: int) -> int:
    return _HEAD.size + 4 * -(-tensors // TURNS)
