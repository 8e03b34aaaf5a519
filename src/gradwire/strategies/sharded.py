"""`shard_optimizer=True`: each rank updates its part of every parameter, and sends that to all.

Gradients are averaged as always, so `.grad`, clipping and GradScaler work unchanged. A rank's part
follows from the parameter's size alone, and not from the tuned slices, so no state ever moves.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, signals, updater
from gradwire.comm import collectives
from gradwire.comm.link import Link
from gradwire.engine.causes import Cause
from gradwire.engine.gates import Outcome
from gradwire.engine.reducer import Reducer
from gradwire.engine.table import Spec, parameters_of
from gradwire.plan.schedule import part_bounds
from gradwire.strategies.base import Closure, Options, SpreadState, evaluate
from gradwire.strategies.replicated import Replicated
from gradwire.updater import Part, State, Updater

OPTION = "shard_optimizer=True"
_SHARDS = Cause("each rank updates a shard, and then sends it")
# Kernels may round the end of a vector otherwise than its body, so parts keep the body's stride.
_ALIGNMENT = 64
#: The entries of a parameter's state that are one number for all its elements.
_SINGLE = ("step", "mu_product", "eta", "mu")


class Sharded(Replicated):
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup, options: Options
    ) -> None:
        super().__init__(model, optimizer, group, options)
        self._state = SpreadState(optimizer)
        self._shards = _Shards(optimizer, group.rank(), group.size())

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        updater.require_elementwise(self.optimizer, OPTION)
        loss = evaluate(closure, kwargs)
        super().step(None, {})
        return loss

    def consolidate(self) -> None:
        super().consolidate()
        with compat.plain_modes():
            self._state.whole = self._shards.gather(self._share.reducer.link)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._state.whole = None

    def _update(self, reducer: Reducer, kwargs: dict[str, Any]) -> tuple[Outcome, Any]:
        # The weights share a lane with the round's payloads, which must come first everywhere.
        reducer.gates.open_all()
        outcome = reducer.gates.prepare_whole_step(self._groups, _SHARDS)
        self._state.whole = None
        # Until the other ranks' parts are here, the weights belong to two different steps.
        with signals.Hold(firm=True), reducer.clock.working(), compat.plain_modes():
            self._shards.step(reducer.link, self.steps + 1)
        compat.mark_stepped(self.optimizer)
        return outcome, None

    def _inner_state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()


class _Shards:
    """Who owns what. `optimizer.state` holds this rank's part of each parameter's, as vectors."""

    def __init__(self, optimizer: Optimizer, rank: int, size: int) -> None:
        self._optimizer, self._rank, self._size = optimizer, rank, size
        #: By `id`. A weight may change its memory layout, but its state keeps the first order.
        self._specs: dict[int, Spec] = {}
        self._keep_own(optimizer)
        optimizer.register_load_state_dict_post_hook(self._keep_own)

    def step(self, link: Link, step: int) -> None:
        """The gradients must be settled. This is a collective call."""
        optimizer, moved, parts = self._optimizer, [], []
        places = self._places()
        for group, settings in enumerate(optimizer.param_groups):
            for param in settings["params"]:
                if param.grad is None and not param.requires_grad:
                    continue
                spec, spans = places[param]
                moved.append((param, flat := spec.flatten(param.data), spans))
                if param.grad is not None and len(own := flat[spans[self._rank]]):
                    grad = spec.flatten(param.grad.to_dense())[spans[self._rank]]
                    parts.append(Part(own, grad, optimizer.state[param], group))
        Updater.frozen(optimizer).apply(parts)
        flats = [(flat, spans) for _, flat, spans in moved]
        self._share(link, flats, f"called step() for step {step}")
        for param, flat, _ in moved:
            if flat.data_ptr() != param.data_ptr():
                param.data.copy_(places[param][0].unflatten(flat))
        torch.autograd.graph.increment_version([p for p, _, _ in moved if p.grad is not None])

    def gather(self, link: Link) -> dict[Tensor, State]:
        """Every parameter's whole state, in host memory. This is a collective call."""
        places, what = self._places(), "called consolidate_state_dict()"
        own = [self._optimizer.state.get(param, {}) for param in places]
        described = collectives.all_gather_json(link, list(map(_described, own)), what)
        whole: dict[Tensor, State] = {}
        shared = []
        for (param, (spec, spans)), mine, *by_rank in zip(
            places.items(), own, *described, strict=True
        ):
            for name, (dtype, value) in next(filter(None, by_rank), {}).items():
                if dtype and value is not None:
                    value = torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")
                elif dtype:
                    flat = torch.empty(spec.elements, dtype=getattr(torch, dtype), device="cpu")
                    if mine:
                        flat[spans[self._rank]] = mine[name]
                    shared.append((flat, spans))
                    value = spec.unflatten(flat)
                whole.setdefault(param, {})[name] = value
        self._share(link, shared, what)
        return whole

    def _places(self) -> dict[Tensor, tuple[Spec, list[slice]]]:
        """Each parameter's order of elements, and the span of each rank in that."""
        places = {}
        for number, param in enumerate(parameters_of(self._optimizer)):
            if id(param) not in self._specs:
                self._specs[id(param)] = Spec.of(param)
            bounds = part_bounds(param.numel(), self._size, _ALIGNMENT)
            # Ranks take turns at the tensors that are too small to cut.
            parts = ((rank + number) % self._size for rank in range(self._size))
            spans = [slice(bounds[part], bounds[part + 1]) for part in parts]
            places[param] = self._specs[id(param)], spans
        return places

    def _share(self, link: Link, flats: Sequence[tuple[Tensor, list[slice]]], what: str) -> None:
        by_rank = [[flat[spans[rank]] for flat, spans in flats] for rank in range(self._size)]
        with compat.traced("pull"):
            collectives.all_gather_into(link, by_rank, what)

    def _keep_own(self, optimizer: Optimizer) -> None:
        """Cut a whole state, as it has been loaded, down to this rank's part."""
        with compat.plain_modes():
            for param, (spec, spans) in self._places().items():
                state, span = optimizer.state.pop(param, {}), spans[self._rank]
                if state and span.stop > span.start:
                    optimizer.state[param] = {
                        name: updater.copied(
                            value
                            if _is_single(name, value)
                            else spec.flatten(value.to_dense())[span]
                        )
                        for name, value in state.items()
                    }


def _is_single(name: str, value: object) -> bool:
    return name in _SINGLE or not isinstance(value, Tensor)


def _described(state: State) -> dict[str, tuple[str, object]]:
    """For each entry: its dtype if it is a tensor, and its value if it is a single number."""
    return {
        name: (
            str(value.dtype).removeprefix("torch."),
            value.item() if _is_single(name, value) else None,
        )
        if isinstance(value, Tensor)
        else ("", value)
        for name, value in state.items()
    }
