"""What all ranks agree on before a round: the slices, and the order of their transfers."""

import zlib
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple


class Piece(NamedTuple):
    """Elements `start` to `stop` of a tensor, counted in memory order."""

    tensor: int
    start: int
    stop: int


#: One piece of a large tensor, or several whole small ones of one dtype and device. Under a codec,
#: each small one is padded to whole blocks.
Pieces = tuple[Piece, ...]


class Kind(IntEnum):
    #: Each part of the slice goes to its owner, which sums.
    REDUCE = 0
    #: Owners send the sums back.
    GATHER = 1
    #: Every rank sends the whole slice and sums for itself: one hop instead of two.
    ALL_REDUCE = 2

    def weigh(self, nbytes: int, parties: int) -> int:
        """What a transfer of a slice counts for in the window."""
        return nbytes * parties if self == Kind.ALL_REDUCE else nbytes


class Transfer(NamedTuple):
    kind: Kind
    slice: int


@dataclass(frozen=True)
class Schedule:
    """Each slice has an all-reduce, or a reduce and a later gather.

    `window` bounds the bytes in flight.
    """

    slices: tuple[Pieces, ...]
    order: tuple[Transfer, ...]
    window: int

    @cached_property
    def fingerprint(self) -> int:
        """Goes into the tags, so that ranks with different schedules never mix messages."""
        return zlib.crc32(repr((self.slices, self.order)).encode())


def length(pieces: Pieces) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def part_bounds(elements: int, parts: int, block: int = 1) -> list[int]:
    """Where each of some nearly equal parts starts, at a multiple of `block`, and the end."""
    blocks = -(-elements // block)
    return [min(elements, blocks * part // parts * block) for part in range(parts + 1)]
