"""Many tensors of any dtype and device, sent as a few large messages."""

import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import messages, payloads
from gradwire.comm.link import Link

_CHUNK_BYTES = 4 * 2**20


def start_from_first(link: Link, tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with rank 0's."""
    for chunk in _chunks([tensor for tensor in tensors if tensor.layout == torch.strided]):
        parcel = Parcel(chunk)
        message = parcel.pack() if link.rank == 0 else parcel.empty()
        messages.broadcast(link, message, "received the starting weights")
        if link.rank != 0:
            parcel.unpack(message)


def from_owners(link: Link, by_rank: Sequence[Sequence[Tensor]], what: str) -> None:
    """Overwrite each rank's list of tensors with that rank's own. The lists have one length."""
    rounds, filled, start = [], 0, 0
    for stop, tensors in enumerate(zip(*by_rank, strict=True), start=1):
        filled += sum(tensor.nbytes for tensor in tensors)
        if filled >= _CHUNK_BYTES or stop == len(by_rank[0]):
            rounds.append([Parcel(own[start:stop]) for own in by_rank])
            filled, start = 0, stop
    tasks: list[payloads.Exchange] = []
    for parcels in rounds:
        mine = parcels[link.rank].pack() if parcels[link.rank].nbytes else None
        tasks.append(payloads.Exchange(link, mine, [parcel.nbytes for parcel in parcels]))
        payloads.exchange(link, tasks[-1:], 2 * _CHUNK_BYTES)
    link.announce(what)
    for parcels in rounds:
        task = tasks.pop(0)
        link.wait(lambda: task.done)  # noqa: B023
        for rank, message in enumerate(task.messages):
            if rank != link.rank and message is not None:
                parcels[rank].unpack(message)


def _chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    chunk: list[Tensor] = []
    filled = 0
    for tensor in tensors:
        chunk.append(tensor)
        filled += tensor.nbytes
        if filled >= _CHUNK_BYTES:
            yield chunk
            chunk, filled = [], 0
    if filled:
        yield chunk


class Parcel:
    """Tensors of any dtype and device, as one message of bytes."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for tensor in tensors:
            # Writing through `.data` leaves alone the version that a live graph has saved.
            groups.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
        # Wide elements go first, which keeps every group aligned.
        self._groups = sorted(groups.values(), key=lambda group: -group[0].itemsize)
        self._sizes = [sum(tensor.nbytes for tensor in group) for group in self._groups]
        self.nbytes = sum(self._sizes)

    def fingerprint(self) -> int:
        forms = [(group[0].dtype, [tensor.shape for tensor in group]) for group in self._groups]
        return zlib.crc32(repr(forms).encode())

    def empty(self) -> Tensor:
        return torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")

    def pack(self) -> Tensor:
        message = self.empty()
        for group, part in self._parts(message):
            part.copy_(compat.join(group))
        return message

    def unpack(self, message: Tensor) -> None:
        for group, part in self._parts(message):
            compat.copy_all(group, compat.split_like(part.to(group[0].device), group))

    def _parts(self, message: Tensor) -> Iterator[tuple[list[Tensor], Tensor]]:
        at = 0
        for group, size in zip(self._groups, self._sizes, strict=True):
            if size:
                yield group, message[at : at + size].view(group[0].dtype)
            at += size
