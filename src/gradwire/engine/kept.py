"""Other ways to a weight or its optimizer state, such as a checkpoint's dict in a variable.

An update can be put off only if every way to its tensors has a guard. What `state_dict()` hands
out is known, so those tensors are guarded along with the weight. Any other alias rules that out.
"""

import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat
from gradwire.compat import patches
from gradwire.engine import guard

#: By the `id` of each weight: the aliases that `state_dict()` has made of it.
_handed_out: dict[int, "weakref.WeakValueDictionary[int, Tensor]"] = {}


def _note(param: Tensor, alias: Tensor) -> None:
    if id(param) not in _handed_out:
        _handed_out[id(param)] = weakref.WeakValueDictionary()
        weakref.finalize(param, _handed_out.pop, id(param), None)
    _handed_out[id(param)][id(alias)] = alias


#: Hold it for as long as an update may be put off.
PATCH = patches.Patch(partial(patches.state_dicts_watched, _note))


def note_earlier_state_dicts(params: Iterable[Tensor]) -> None:
    """Find what `state_dict()` handed out before the patch was held, if a weight has an alias."""
    with compat.unguarded():
        shared = [p for p in params if guard.can_protect(p) and aliases_of(p) is None]
        by_memory = {param.data_ptr(): param for param in shared}
        for each in gc.get_objects() if by_memory else ():
            if type(each) is OrderedDict and hasattr(each, "_metadata"):
                plain = [v for v in each.values() if type(v) is Tensor and guard.can_protect(v)]
                for alias in (alias for alias in plain if alias.data_ptr() in by_memory):
                    _note(by_memory[alias.data_ptr()], alias)


def aliases_of(param: Tensor, unit: Sequence[Tensor] = ()) -> list[Tensor] | None:
    """The other tensors on the memory of a weight, or None unless all of them can be guarded.

    A `unit` has the weight and those beside it. Each of them answers for its own aliases.
    """
    storage = param.untyped_storage()
    if param.is_cpu and storage.is_shared():
        return None
    if not (count := compat.aliases(param)):
        return []
    found = {id(each): _handed_out_of(each) for each in unit or [param]}
    return found[id(param)] if sum(map(len, found.values())) + len(found) - 1 == count else None


def side_by_side(params: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """The groups of weights that each have a range of their own in one buffer."""
    by_storage: dict[int, list[Tensor]] = {}
    for param in params:
        by_storage.setdefault(param.untyped_storage().data_ptr(), []).append(param)
    for group in by_storage.values():
        spans = sorted((each.data_ptr(), each.data_ptr() + extent(each)) for each in group)
        if len(group) > 1 and all(one[1] <= other[0] for one, other in pairwise(spans)):
            yield group


def extent(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize


def _handed_out_of(param: Tensor) -> list[Tensor]:
    known = _handed_out[id(param)].values() if id(param) in _handed_out else ()
    storage = param.untyped_storage()
    return [each for each in known if each.untyped_storage() is storage and _can_guard(each)]


def state_of(optimizer: Optimizer, param: Tensor, *, in_place: bool) -> list[Tensor] | None:
    """The tensors of a weight's state that something else can reach, or None as above.

    `in_place` says that a step changes the state's tensors, and replaces none of its entries.
    """
    states = vars(optimizer)["state"]
    if param not in states:
        return []
    held, state = _references(states, param) > _ALONE, states[param]
    if held and not in_place:
        return None
    names = [name for name in state if isinstance(state[name], Tensor)]
    if any(compat.aliases(state[name]) for name in names):
        return None
    found = [state[name] for name in names if held or _references(state, name) > _ALONE]
    return found if all(map(_can_guard, found)) else None


def whole_state(optimizer: Optimizer) -> bool:
    """Whether someone holds the optimizer's table of state, and could read it past the guard."""
    return _references(vars(optimizer), "state") > _ALONE


def _can_guard(tensor: Tensor) -> bool:
    return guard.can_protect(tensor) and not compat.is_held(tensor)


def _references(holder: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(holder[key])


# What `_references` gives for a value that only its holder refers to.
_ALONE = _references({0: []}, 0)
