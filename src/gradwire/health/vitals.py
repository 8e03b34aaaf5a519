"""What one rank tells the others about a round."""

import struct
from typing import NamedTuple

#: Parameters take turns to have their weights compared, and each has its turn this often.
TURNS = 20
NONE = -1
_HEAD, _TIMES = struct.Struct("<qdiffIHH"), struct.Struct("<q7fQ")
_FIXED = _HEAD.size + _TIMES.size


class Times(NamedTuple):
    """The seconds of one timed step, by what they were spent on."""

    step: int = NONE
    #: Input before a forward, or NONE if forward was not seen; and between that and backward.
    early_input: float = 0.0
    late_input: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    update: float = 0.0
    waited: float = 0.0
    #: For how long a transfer was in flight, beside all that.
    transfer: float = 0.0
    bytes_sent: int = 0

    @property
    def seconds(self) -> float:
        computing = self.forward + self.backward + self.update
        return max(0.0, self.early_input) + self.late_input + computing + self.waited


class Vitals(NamedTuple):
    #: The round that this is about. A GPU reports one round late, so that nothing waits for it.
    round: int = NONE
    #: A sum over a sample of this rank's own gradients.
    gradients: float = 0.0
    #: The first parameter, in the order of backward, whose own gradient is not finite.
    bad: int = NONE
    #: Seconds since the last round: not waiting for peers, and waiting.
    busy: float = 0.0
    waited: float = 0.0
    #: A number for the cores that this rank may use, their count, and its threads.
    place: int = 0
    cores: int = 0
    threads: int = 0
    #: Those of an earlier step, if one has been timed since the last round.
    times: Times = Times()
    #: A checksum for each parameter whose turn it is.
    weights: bytes = b""

    def pack(self, tensors: int) -> bytes:
        fixed = _HEAD.pack(*self[:-2]) + _TIMES.pack(*self.times)
        return (fixed + self.weights).ljust(size(tensors), b"\0")

    @staticmethod
    def unpack(message: bytes) -> "Vitals":
        times = Times._make(_TIMES.unpack_from(message, _HEAD.size))
        return Vitals._make((*_HEAD.unpack_from(message), times, message[_FIXED:]))


def turn(round: int) -> slice:
    """The parameters whose checksums come with a round. They are taken after the round before."""
    return slice((round - 1) % TURNS, None, TURNS) if round else slice(0)


def size(tensors: int) -> int:
    return _FIXED + 4 * -(-tensors // TURNS)
