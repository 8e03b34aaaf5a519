"""`shard_optimizer=True`: each rank updates its part of every parameter, and sends that to all.

Gradients are averaged as always, so `.grad`, clipping and GradScaler work unchanged. A rank's part
follows from the parameter's size alone, and not from the tuned slices, so no state ever moves.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.link import Link
from gradwire.comm.reduction import Spec, flatten
from gradwire.plan.schedule import part_bounds
from gradwire.sync import pieces
from gradwire.sync.pieces import State

OPTION = "shard_optimizer=True"
# Kernels may round the end of a vector otherwise than its body, so parts keep the body's stride.
_ALIGNMENT = 64


class Shards:
    """`optimizer.state` holds this rank's part of each parameter's state, as vectors."""

    def __init__(self, optimizer: Optimizer, rank: int, size: int) -> None:
        self._optimizer, self._rank, self._size = optimizer, rank, size
        self.whole = pieces.Whole(optimizer)
        self._keep_own(optimizer)
        optimizer.register_load_state_dict_post_hook(self._keep_own)

    def step(self, link: Link, step: int) -> None:
        """The gradients must be settled. This is a collective call."""
        optimizer, moved = self._optimizer, []
        pieces.check(optimizer, OPTION)
        with compat.plain_modes():
            numbers = {id(param): number for number, param in enumerate(self._params())}
            for group in optimizer.param_groups:
                mine = []
                for param in group["params"]:
                    if param.grad is None and not param.requires_grad:
                        continue
                    spec, span = Spec.of(param), self._spans(numbers[id(param)], param)
                    moved.append((param, flatten(param.data, spec), span))
                    if param.grad is not None and len(part := moved[-1][1][span[self._rank]]):
                        grad = flatten(param.grad.to_dense(), spec)[span[self._rank]]
                        mine.append((part, grad, optimizer.state[param]))
                pieces.step(optimizer, pieces.settings(group), mine)
            self._share(
                link, [(flat, span) for _, flat, span in moved], f"called step() for step {step}"
            )
            for param, flat, _ in moved:
                if flat.data_ptr() != param.data_ptr():
                    param.data.copy_(flat.as_strided(param.shape, Spec.of(param).stride))
            torch.autograd.graph.increment_version([p for p, _, _ in moved if p.grad is not None])
        compat.mark_stepped(optimizer)

    def gather(self, link: Link) -> dict[Tensor, State]:
        """Every parameter's whole state, in host memory. This is a collective call."""
        params, what = list(self._params()), "called consolidate_state_dict()"
        own = [self._optimizer.state.get(param, {}) for param in params]
        with compat.plain_modes():
            described = collectives.all_gather_json(
                link, [_described(state) for state in own], what
            )
            whole: dict[Tensor, State] = {}
            shared = []
            for number, (param, *by_rank) in enumerate(zip(params, *described, strict=True)):
                spec, span = Spec.of(param), self._spans(number, param)
                for name, (dtype, single) in next(filter(None, by_rank), {}).items():
                    kind = getattr(torch, dtype) if dtype else None
                    if kind is None or single is not None:
                        value = (
                            single
                            if kind is None
                            else torch.tensor(single, dtype=kind, device="cpu")
                        )
                    else:
                        flat = torch.empty(spec.elements, dtype=kind, device="cpu")
                        if own[number]:
                            flat[span[self._rank]] = own[number][name]
                        shared.append((flat, span))
                        value = flat.as_strided(spec.shape, spec.stride)
                    whole.setdefault(param, {})[name] = value
            self._share(link, shared, what)
        return whole

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self._optimizer.param_groups for param in group["params"])

    def _spans(self, number: int, param: Tensor) -> list[slice]:
        """Each rank's elements. Ranks take turns at the tensors that are too small to cut."""
        bounds = part_bounds(param.numel(), self._size, _ALIGNMENT)
        parts = ((rank + number) % self._size for rank in range(self._size))
        return [slice(bounds[part], bounds[part + 1]) for part in parts]

    def _share(self, link: Link, flats: Sequence[tuple[Tensor, list[slice]]], what: str) -> None:
        by_rank = [[flat[span[rank]] for flat, span in flats] for rank in range(self._size)]
        with compat.traced("pull"):
            collectives.all_gather_into(link, by_rank, what)

    def _keep_own(self, optimizer: Optimizer) -> None:
        """Cut a whole state, as it has been loaded, down to this rank's part."""
        with compat.plain_modes():
            for number, param in enumerate(self._params()):
                state, span = optimizer.state.pop(param, {}), self._spans(number, param)[self._rank]
                if state and span.stop > span.start:
                    optimizer.state[param] = {
                        name: _copy(value)
                        if pieces.is_single(name, value)
                        else flatten(value.to_dense(), Spec.of(param))[span].clone()
                        for name, value in state.items()
                    }


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _described(state: State) -> dict[str, tuple[str, object]]:
    """For each entry: its dtype if it is a tensor, and its value if it is a single number."""
    return {
        name: (
            str(value.dtype).removeprefix("torch."),
            value.item() if pieces.is_single(name, value) else None,
        )
        if isinstance(value, Tensor)
        else ("", value)
        for name, value in state.items()
    }
