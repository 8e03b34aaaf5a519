"""Refuses a model that DDP or FSDP also wraps: both would act on the same gradients."""

import gc
import weakref
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradwire import compat
from gradwire.compat import ddp
from gradwire.compat.patches import Patch
from gradwire.errors import UsageError

# By name, because importing FSDP takes seconds.
_WRAPPERS = {
    "DistributedDataParallel": "DistributedDataParallel",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
}
_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


def _wrapper_name(module: object) -> str | None:
    if ddp.is_served(module):
        return None
    return next(
        (_WRAPPERS[c.__name__] for c in type(module).__mro__ if c.__name__ in _WRAPPERS), None
    )


def _refusal(wrapper: str) -> UsageError:
    return UsageError(
        f"The model is wrapped by both {wrapper} and gradwire.DistributedOptimizer, and each would "
        f"average its gradients.\nRemove {wrapper}: gradwire takes the plain model."
    )


def lasting(conflict: Callable[[], bool]) -> bool:
    """Whether there is a conflict that is not just with garbage lingering in a cycle."""
    if not conflict():
        return False
    gc.collect()
    return conflict()


class Claim:
    """Marks a model as gradwire's until it is released or collected."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._look()
        # The model itself shows no trace of a DDP wrapper, but that holds its parameters in C++.
        if any(map(compat.is_held, model.parameters())) and lasting(self._inside_ddp):
            raise _refusal("DistributedDataParallel")
        _claims.add(self)
        self._unhook = weakref.finalize(self, _PATCH.hold())

    def release(self) -> None:
        _claims.discard(self)
        self._unhook()

    def check(self) -> None:
        """Notice `fully_shard`, which replaces parameters and sets off no hook."""
        if any(table.get(name) is not param for table, name, param in self._places):
            self._look()

    def holds(self, params: Iterable[Tensor]) -> bool:
        return any(id(param) in self._ids for param in params)

    def _look(self) -> None:
        for module in self._model.modules():
            if (wrapper := _wrapper_name(module)) is not None:
                raise _refusal(wrapper)
        if any(getattr(param, "_fsdp_flattened", False) for param in self._model.parameters()):
            raise _refusal("FSDP")
        tables = [t for t in compat.parameter_tables(self._model) if isinstance(t, dict)]
        self._places = [(table, *entry) for table in tables for entry in table.items()]
        self._ids = {id(param) for param in self._model.parameters()}

    def _inside_ddp(self) -> bool:
        return any(
            issubclass(type(thing), DistributedDataParallel)
            and hasattr(thing, "reducer")
            and not ddp.is_served(thing)
            and self.holds(thing.parameters())
            for thing in gc.get_objects()
        )


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if _claims and child is not None and (wrapper := _wrapper_name(parent)) is not None:
        refuse_if_claimed(child, wrapper)


def refuse_if_claimed(model: nn.Module, wrapper: str) -> None:
    if lasting(lambda: any(claim.holds(model.parameters()) for claim in _claims)):
        raise _refusal(wrapper)


_PATCH = Patch(lambda: nn.modules.module.register_module_module_registration_hook(_on_registration))
