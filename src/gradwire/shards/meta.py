"""Gives a model from the meta device its memory and its first values, one tensor at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.link import Link
from gradwire.errors import UsageError

_NAMED = 3


class Blank:
    """The tensors that were on the meta device. Floating-point ones hold NaN until they are set."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, device: torch.device) -> None:
        named = [*model.named_parameters(), *model.named_buffers()]
        self.tensors = {name: tensor for name, tensor in named if tensor.is_meta}
        self._model, self._device = model, device
        self._keys = set(map(id, self.tensors.values()))
        self._versions: dict[str, int] = {}
        for tensor in self.tensors.values():
            # Adagrad makes its state at once, and makes it again if there is none.
            optimizer.state.pop(tensor, None)
            made = torch.empty_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                made = nn.Parameter(made, tensor.requires_grad)
            # It is not known yet which of them will be released.
            made.untyped_storage().resize_(0)
            vars(made).update(vars(tensor))
            torch.utils.swap_tensors(tensor, made)

    @staticmethod
    def is_in(model: nn.Module) -> bool:
        return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._keys

    def fill(self, released: set[int]) -> None:
        """Allocate all but the tensors with an `id` in `released`."""
        with compat.plain_modes():
            for name, tensor in self.tensors.items():
                if id(tensor) not in released:
                    tensor.untyped_storage().resize_(tensor.nbytes)
                    tensor.fill_(unset(tensor.dtype))
                    self._versions[name] = compat.version(tensor)

    def initialize(self, link: Link | None) -> None:
        """Call `reset_parameters` as the constructors did, with rank 0's random numbers."""
        with torch.no_grad(), _first_ranks_chance(link, self._device):
            for module in dict.fromkeys(_children_first(self._model)):
                reset = getattr(
                    module, "reset_parameters", getattr(module, "_reset_parameters", None)
                )
                tensors = [*module.parameters(), *module.buffers()] if reset else []
                if reset and tensors and all(tensor in self for tensor in tensors):
                    reset()
        whole_numbers = {n: t for n, t in self.tensors.items() if unset(t.dtype) == 0}
        self._unset = {
            n for n, t in whole_numbers.items() if compat.version(t) == self._versions.get(n)
        }

    def start_alone(self) -> None:
        """All of it, for a rank with no peers and so with no round to check before."""
        self.fill(set())
        self.initialize(None)

        def check(*_: object) -> None:
            hook.remove()
            self.check({})

        hook = self._model.register_forward_pre_hook(check)

    def check(self, parts: dict[int, Tensor]) -> None:
        """Refuse what nothing has set. `parts` has this rank's of released weights, by `id`."""
        now = dict([*self._model.named_parameters(), *self._model.named_buffers()])
        with compat.plain_modes():
            names = [
                name
                for name, tensor in self.tensors.items()
                if now.get(name) is tensor
                and (
                    compat.version(tensor) == self._versions[name]
                    if name in self._unset
                    else parts.get(id(tensor), tensor).isnan().any()
                )
            ]
        if names:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            raise UsageError(
                f"Nothing has given values to {', '.join(names[:_NAMED])}{more}, from the meta "
                "device.\nSet them on all ranks after you create the DistributedOptimizer, load a "
                "checkpoint, or give their module a reset_parameters() method."
            )


def unset(dtype: torch.dtype) -> float:
    return math.nan if dtype.is_floating_point or dtype.is_complex else 0


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


@contextmanager
def _first_ranks_chance(link: Link | None, device: torch.device) -> Iterator[None]:
    """The other ranks get their own generators back afterwards."""
    if link is None:
        yield
        return
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=link.rank != 0):
        states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
        collectives.broadcast(link, states, "received rank 0's random state")
        torch.set_rng_state(states[0])
        for gpu, state in zip(gpus, states[1:], strict=True):
            torch.cuda.set_rng_state(state, gpu)
        yield
