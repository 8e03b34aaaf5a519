"""Keeps the ranks' copies of a model the same: checks at the start, and rank 0's buffers."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.collectives import Packed
from gradwire.comm.link import Link
from gradwire.comm.reduction import Spec
from gradwire.errors import PeerError, UsageError

Named = Sequence[tuple[str, Tensor]]


def check_alike(link: Link, params: Named, buffers: Named, settings: Mapping[str, Any]) -> None:
    """Raise on every rank if any differs from rank 0 in its tensors or `settings`."""
    tensors = [(f"parameter {name}", _form(param, layout=True)) for name, param in params]
    tensors += [(f"buffer {name}", _form(buffer, layout=False)) for name, buffer in buffers]
    first, *others = collectives.all_gather_json(link, [tensors, settings], "described its model")
    for rank, (their_tensors, their_settings) in enumerate(others, 1):
        if (difference := _difference(first[0], their_tensors, rank)) is not None:
            raise UsageError(
                f"The model differs between ranks: {difference}.\n"
                "Build the same model on every rank."
            )
        for name, value in first[1].items():
            if their_settings[name] != value:
                raise UsageError(
                    f"{name} is {value!r} on rank 0 but {their_settings[name]!r} on rank {rank}.\n"
                    "Create the optimizer in the same way on every rank, and load any checkpoint "
                    "of it on all of them."
                )


def _form(tensor: Tensor, *, layout: bool) -> str:
    form = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device.type}"
    if not layout:
        return form
    if not tensor.is_contiguous():
        strides = zip(tensor.shape, Spec.of(tensor).stride, strict=True)
        form += f" with strides {tuple(step if size > 1 else 0 for size, step in strides)}"
    return form if tensor.requires_grad else f"{form}, frozen"


def _difference(first: list[list[str]], other: list[list[str]], rank: int) -> str | None:
    names = [{name for name, _ in tensors} for tensors in (first, other)]
    for (name, form), (its_name, its_form) in zip_longest(first, other, fillvalue=("", "")):
        if name and name not in names[1]:
            return f"rank 0 has {name} and rank {rank} does not"
        if its_name and its_name not in names[0]:
            return f"rank {rank} has {its_name} and rank 0 does not"
        if name != its_name:
            return f"rank 0 has {name} in the place where rank {rank} has {its_name}"
        if form != its_form:
            return f"{name} is {form} on rank 0 but {its_form} on rank {rank}"
    return None


class Buffers:
    """A model's buffers, including any that its modules replace as they run."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = compat.buffer_tables(model)

    def follow_first(self, link: Link, step: int) -> None:
        """Make the buffers rank 0's. Rank 0 does not wait."""
        if not self._tables:
            return
        found = (buffer for table in self._tables for _, buffer in table.items())
        parcel = Packed([b for b in found if b is not None and b.layout == torch.strided])
        form = parcel.fingerprint()
        theirs = torch.tensor([form], device="cpu")
        message = parcel.pack() if link.rank == 0 else collectives.empty_bytes(parcel.nbytes)
        announced = collectives.start_broadcast(link, theirs, Tag.BUFFERS)
        delivered = collectives.start_broadcast(link, message, Tag.hashed(form))
        link.announce(Tag.BUFFERS, f"called step() for step {step}")
        if link.rank == 0:
            return
        link.wait(lambda: announced.done)
        if theirs.item() != form:
            link.fail(
                PeerError(
                    f"At step {step}, the buffers of rank {link.rank} no longer have the shapes "
                    "of rank 0's.\nKeep a cache whose size depends on the batch in a plain "
                    "attribute, not in a buffer."
                )
            )
        link.wait(lambda: delivered.done)
        parcel.unpack(message)
