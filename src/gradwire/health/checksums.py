"""Checksums of weights. A sum of whole numbers is exact, so it is the same on any machine."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import devices

# On a GPU, smaller tensors are copied together, which costs less than a launch for each.
_OWN_LAUNCH_BYTES = 4 << 20
_WORDS = {1: torch.int8, 2: torch.int16}


def checksums(tensors: Sequence[Tensor], device: torch.device) -> tuple[list[int], Tensor]:
    """Some places among `tensors`, and their sums as a vector on `device`. The others' are 0."""
    places, sums = [], []
    small = defaultdict[torch.dtype, dict[int, Tensor]](dict)
    for place, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or not tensor.numel():
            continue
        words = _words(tensor)
        joins = devices.has_streams(device) and tensor.device == device and words.ndim == 1
        if joins and words.nbytes < _OWN_LAUNCH_BYTES:
            small[words.dtype][place] = words
        else:
            places.append(place)
            sums.append(devices.move(words.sum(dtype=words.dtype).view(1), device))
    for kind, group in small.items():
        ends = torch.tensor(list(map(len, group.values())), device=devices.HOST).cumsum(0) - 1
        running = torch.cat(list(group.values())).cumsum(0, dtype=kind)
        totals = running.index_select(0, devices.move(ends, device))
        places += group
        sums += [totals[:1], totals[1:] - totals[:-1]]
    return places, torch.cat([torch.zeros(0, dtype=torch.int32, device=device), *sums])


def of_each(tensors: Sequence[Tensor]) -> list[int]:
    """It waits for a GPU, once."""
    places, sums = checksums(tensors, devices.home(tensor.device for tensor in tensors))
    found = dict(zip(places, sums.tolist(), strict=True))
    return [found.get(place, 0) for place in range(len(tensors))]


def _words(tensor: Tensor) -> Tensor:
    """Its bits as whole numbers: a vector, unless its memory has gaps."""
    words = tensor.detach()
    channels_last = words.ndim == 4 and words.is_contiguous(memory_format=torch.channels_last)
    if words.is_contiguous() or channels_last:
        words = words.as_strided((words.numel(),), (1,))
    elif words.itemsize > 4:
        words = words.reshape(-1)
    return words.view(_WORDS.get(words.itemsize, torch.int32))
