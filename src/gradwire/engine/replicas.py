"""Keeps the ranks' copies of a model the same: checks at the start, and rank 0's weights."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from gradwire.comm import collectives
from gradwire.comm.link import Link
from gradwire.engine import guard
from gradwire.engine.table import Named, Spec
from gradwire.errors import UsageError
from gradwire.subspace.module import Subspace

_WHAT = "received the starting weights"


def check(link: Link, params: Named, settings: Mapping[str, Any]) -> None:
    """Check that the ranks are alike. This is a collective call."""
    for _, param in params:
        # An optimizer that has just been dropped may still have updates pending.
        guard.touch(param)
        if param.grad is not None:
            guard.touch(param.grad)
    _check_alike(link, params, [], settings)


def start_from_first(link: Link, params: Named, model: nn.Module) -> None:
    """Give all ranks rank 0's weights and buffers. This is a collective call."""
    buffers = list(model.named_buffers())
    _check_alike(link, [], buffers, {})
    collectives.broadcast(link, [tensor for _, tensor in [*params, *buffers]], _WHAT)
    for module in model.modules():
        if isinstance(module, Subspace):
            _start_subspace(link, module)


def _start_subspace(link: Link, subspace: Subspace) -> None:
    """Its starting weights are no parameters of it. They travel only if fingerprints differ."""
    mine = [[subspace.projection, subspace.seed], subspace.fingerprint()]
    described = collectives.all_gather_json(link, mine, "described its subspace")
    if any(kind != mine[0] for kind, _ in described):
        raise UsageError(
            "The Subspace's projection and seed differ between ranks: "
            f"{[kind for kind, _ in described]}.\nPass the same ones on every rank."
        )
    if len({fingerprint for _, fingerprint in described}) > 1:
        tensors = subspace.starting_weights()
        named = [(f"{at} of the Subspace's model", each) for at, each in enumerate(tensors)]
        _check_alike(link, named, [], {})
        collectives.broadcast(link, tensors, _WHAT)


def _check_alike(link: Link, params: Named, buffers: Named, settings: Mapping[str, Any]) -> None:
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
