"""The guard on a released weight, and on all its views. It stays on for as long as that is sharded.

The dispatcher's trap sees every operator, in forward and in backward, and has the cache make the
weight whole first. The tensors' class sees what reads memory without an operator, such as
`tolist()` and pickling. Custom autograd functions get their weights whole before they run, since
they may pass them on to a kernel of their own.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradwire import compat, signals
from gradwire.compat import checkpoint, dispatch, operators, patches
from gradwire.engine import guard
from gradwire.engine.table import Record
from gradwire.errors import UsageError
from gradwire.shards import ownership
from gradwire.shards.cache import Cache, Weight, weight_of
from gradwire.shards.ownership import Cut
from gradwire.shards.spread import Checkpointable

_TRAP = dispatch.RELEASED
# A tensor keeps its weight, and so the link to the other owners.
_ENTRY = "_gradwire_weight"
_NOT_COMPILED = (
    'Under shard="weights", operators on a released weight run outside compiled graphs. '
    'Leave out fullgraph=True, or use shard="gradients".'
)
_NO_VALUES = operators.ATEN_FORM_ONLY | {"detach", "alias", operators.ATEN_SAME_KIND}


def can_release(record: Record) -> bool:
    """Whether freeing its memory is worth a fetch, and leaves no other tensor without any."""
    param = record.param
    plain = type(param) is nn.Parameter and dispatch.can_trap(param)
    if not plain or record.spec.nbytes < ownership.SMALL_BYTES or compat.aliases(param):
        return False
    return not (param.is_cpu and param.untyped_storage().is_shared())


def release(cache: Cache, record: Record, cut: Cut, values: Tensor) -> None:
    """Give a parameter the guard, and a storage that can be emptied. `values` is our part."""
    # A signal handler must not run while the guard is switched off.
    _TRAP.handle_with(_on_trap, signals.Hold)
    param, plain = record.param, record.spec.empty()
    _TRAP.set(param, plain)
    vars(param)[_ENTRY] = weight = cache.adopt(record, plain, cut, values)
    param.__class__ = _Parameter
    _unpatch[weight] = finalizer = weakref.finalize(weight, _PATCH.hold())
    finalizer.atexit = False


def take_back(weight: Weight) -> None:
    """Inside a change of epoch: if the script has assigned to `.data`, that is the weight now."""
    param, cut = weight.record.param, weight.part.cut
    if weight_of(param) is not weight:
        with _TRAP.disarmed():
            values = cut.take(cut.spec.flatten(param.data))
        weight.allocate()
        _TRAP.set(param, weight.plain)
        weight.cache.replace(weight, cut, values)


def restore(params: Iterable[Tensor]) -> None:
    """Make any released ones among `params` ordinary and whole again."""
    for param in params:
        if _ENTRY in vars(param) and vars(param)[_ENTRY].record.param is param:
            weight: Weight = vars(param)[_ENTRY]
            with _whole([weight]), compat.plain_modes():
                if weight_of(param) is weight:
                    _TRAP.clear(param, weight.plain)
                weight.cache.forget(weight)
                param.__class__ = nn.Parameter
                del vars(param)[_ENTRY]
            _unpatch.pop(weight)()


@contextmanager
def _whole(weights: Sequence[Weight], written: Sequence[Weight] = ()) -> Iterator[None]:
    acquired: list[tuple[Cache, list[Weight]]] = []
    try:
        for cache, own in _by_cache(weights):
            cache.acquire(own, written)
            acquired.append((cache, own))
        yield
    finally:
        for cache, own in acquired:
            cache.release(own)


def _by_cache(weights: Sequence[Weight]) -> list[tuple[Cache, list[Weight]]]:
    caches = dict.fromkeys(weight.cache for weight in weights)
    return [(cache, [each for each in weights if each.cache is cache]) for cache in caches]


def _weights_in(values: Iterable[Any]) -> list[Weight]:
    with compat.unguarded():
        trapped = map(compat.unwrapped, _TRAP.trapped_in(values))
        return list(filter(None, dict.fromkeys(map(weight_of, trapped))))


def _on_trap(
    trapped: list[Tensor], operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AbstractContextManager[object] | None:
    name = operators.name_of(operator)
    if name in _NO_VALUES or not (weights := _weights_in(trapped)):
        return None
    if name == "set_":
        _refuse_sharing()
    places = operators.written_arguments(operator)
    written = _weights_in(args[at] if at < len(args) else kwargs.get(key) for at, key in places)
    # A collective declares no writes, and goes on after it has returned.
    return _whole(weights, weights if name.startswith("c10d") else written)


def _around_function(forward: Callable[[], Any], args: tuple[Any, ...], node: Node) -> Any:
    if not any(isinstance(each, _Released) for each in args):
        return forward()
    with signals.Hold():
        weights = _weights_in(args)

    def before_backward(_: object) -> None:
        for cache, own in _by_cache(weights):
            cache.keep_for_node(own)

    node.register_prehook(before_backward)
    with _whole(weights):
        return forward()


@contextmanager
def _torch_prepared() -> Iterator[None]:
    with patches.functions_watched(_around_function), patches.foreach_for(_CLASSES):
        yield


_PATCH = patches.Patch(_torch_prepared)
_unpatch = weakref.WeakKeyDictionary[Weight, Callable[[], object]]()


def _marked(result: Any) -> Any:
    """Give the views among an operator's results their class."""
    for each in _TRAP.trapped_in([result]):
        if type(each) is Tensor and compat.unwrapped(each) is each and (weight := weight_of(each)):
            spec = weight.record.spec
            is_all = spec.fits(each) and each.stride() == spec.stride and not each.requires_grad
            vars(each)[_ENTRY], each.__class__ = weight, _Entry if is_all else _View
    return result


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.view_as(value) if type(value) in _CLASSES else value


def _copy(tensor: Tensor) -> Tensor:
    with compat.unguarded():
        return tensor.detach().clone()


def _alias(func: Any, *args: Any, **kwargs: Any) -> Any:
    with _TRAP.disarmed():
        return _marked(func(*args, **kwargs))


def _on_a_copy(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = func(_copy(tensor).requires_grad_(tensor.requires_grad), *args, **kwargs)
    if hasattr(result, "setflags"):
        # A write to this array would not reach the weight.
        result.setflags(write=False)
    return result


def _on_its_kind(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)


def _address(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    with _whole(weights := _weights_in([tensor])):
        # Inside a custom function, the weight is whole for as long as the kernel needs it.
        if not (compat.in_autograd_function() or compat.running_backward() is not None):
            for weight in weights:
                weight.cache.pin(weight, written=False)
        return func(tensor, *args, **kwargs)


def _refuse_sharing(*_: Any) -> NoReturn:
    raise UsageError(
        'Under shard="weights", a weight\'s memory is freed between its uses, so it cannot be '
        "shared by set_() or share_memory_().\nUse a clone() of the weight."
    )


def _zeros_like(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not checkpoint.is_calling():
        return func(tensor, *args, **kwargs)
    # It makes an optimizer's first state by a step on zeros, which need not fill the memory.
    return tensor.new_zeros(()).expand(tensor.shape)


def _new_empty(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Size) and checkpoint.is_staging(tensor, args[0]):
        return _copy(tensor).cpu()
    return func(tensor, *args, **kwargs)


def _copy_from(func: Any, tensor: Tensor, source: Any, *args: Any, **kwargs: Any) -> Any:
    # `load_state_dict` copies a weight onto itself after a checkpoint was loaded in place.
    onto_itself = type(source) is _Entry and type(tensor) is not _View
    if onto_itself and weight_of(tensor) is weight_of(source) is not None:
        return tensor
    return func(tensor, source, *args, **kwargs)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.detach, Tensor.data.__get__, Tensor.data.__set__), _alias),  # type: ignore[attr-defined]
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), _on_a_copy),
    **dict.fromkeys((Tensor.new_tensor, Tensor.new), _on_its_kind),
    **dict.fromkeys((Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage), _address),
    Tensor.share_memory_: _refuse_sharing,
    Tensor.__cuda_array_interface__.__get__: _address,
    torch.zeros_like: _zeros_like,
    Tensor.new_empty: _new_empty,
    Tensor.copy_: _copy_from,
}


class _Released:
    __slots__ = ()

    @classmethod
    @compat.untraced
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            compat.break_graph(_NOT_COMPILED)
        kwargs = kwargs or {}
        if others := [kind for kind in types if kind is not Tensor and kind not in _CLASSES]:
            if any(map(guard.is_guard, others)):
                return NotImplemented
            with signals.Hold(), compat.subclasses_off():
                args, kwargs = _plain(args), {name: _plain(each) for name, each in kwargs.items()}
            return func(*args, **kwargs)
        with signals.Hold(), compat.subclasses_off():
            if func in guard.FREE:
                return func(*args, **kwargs)
            if args and func in _SPECIAL:
                return _SPECIAL[func](func, *args, **kwargs)
            return _marked(func(*args, **kwargs))

    def _ordinary(self: Any, device: torch.device | None = None) -> Any:
        with signals.Hold(), compat.unguarded():
            copy = self.detach().to(device, copy=True)
        if isinstance(self, _Parameter):
            copy = nn.Parameter(copy, requires_grad=False)
        vars(copy).update({name: each for name, each in vars(self).items() if name != _ENTRY})
        return copy.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self._ordinary())

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickle keeps all its tensors until it ends, and they may not fit on a GPU together.
        return self._ordinary(torch.device("cpu")).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._ordinary())


class _Parameter(_Released, nn.Parameter):  # type: ignore[misc]
    def detach(self) -> Tensor:
        # This also holds where `__torch_function__` is off, as in a signal handler it may be.
        with signals.Hold(), compat.subclasses_off():
            alias: Tensor = _alias(Tensor.detach, self)
        # `nn.Parameter(p)` insists that detaching a subclass keeps its class.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            alias.__class__ = _Parameter
        return alias


class _View(_Released, Tensor):  # type: ignore[misc]
    pass


class _Entry(_Released, Checkpointable, Tensor):  # type: ignore[misc]
    """All of a weight, as `state_dict()` hands it out."""

    def own_part(self, *, loading: bool) -> tuple[Cut, Tensor]:
        weight: Weight = vars(self)[_ENTRY]
        with signals.Hold(), compat.plain_modes():
            if weight_of(self) is not weight:
                spec = weight.record.spec
                return Cut.whole(spec, 0, 0, 1), spec.flatten(weight.plain)
            if loading:
                weight.cache.expect_load(weight)
            return weight.part.cut, weight.cache.own_part(weight)

    def note_access(self) -> None:
        vars(self)[_ENTRY].part.copy = None


_CLASSES = (_Parameter, _View, _Entry)
