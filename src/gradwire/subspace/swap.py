"""Puts computed weights in the places of a model's parameters, and takes them out again.

`torch.func.functional_call` does that for one forward. But activation checkpointing runs parts of
the forward again during backward, and would silently find the starting weights there. So the
weights go back in when backward reaches the model, and stay until it ends.
"""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from gradwire import compat
from gradwire.errors import GradwireError, UsageError

_MODULE_FIELDS = frozenset(vars(nn.Module()))
# Lists of lists of weights are found, and so are outputs within a few layers of containers.
_ALIAS_DEPTH, _OUTPUT_DEPTH = 2, 8
_LOCK_SECONDS = 600.0


class Swap:
    """One pass's replacement of parameters: `name` is replaced by `weights[index[name]]`."""

    def __init__(
        self, model: nn.Module, index: Mapping[str, int], weights: Sequence[Tensor]
    ) -> None:
        self._weights, self._lock = weights, _locks[model]
        #: Each replacement: a module's dict, a key in it, and the new value.
        self._places: list[tuple[Any, str, Any]] = []
        self._names: dict[int, str] = {}
        self._taken: list[Any] | None = None
        modules = dict(model.named_modules(remove_duplicate=False))
        stand_ins = {}
        for name, at in index.items():
            path, _, key = name.rpartition(".")
            table = compat.parameter_table(modules[path]) if path in modules else {}
            if key not in table or _form(table[key]) != _form(weights[at]):
                raise UsageError(
                    f"The model's {name} has gone, or changed its shape, dtype or device, since "
                    "the Subspace was made.\nChange the model first, or call .to() on the Subspace."
                )
            self._places.append((table, key, weights[at]))
            stand_ins[id(table[key])], self._names[id(table[key])] = weights[at], name
        for fields in map(vars, dict.fromkeys(modules.values())):
            for key in fields.keys() - _MODULE_FIELDS:
                if (value := _replaced(fields[key], stand_ins, _ALIAS_DEPTH)) is not fields[key]:
                    self._places.append((fields, key, value))

    @classmethod
    def begin(cls, model: nn.Module, index: Mapping[str, int], weights: Sequence[Tensor]) -> Self:
        """Put the weights in until `end`. Threads that share the model take turns."""
        lock = _locks.setdefault(model, threading.RLock())
        if not lock.acquire(timeout=_LOCK_SECONDS):
            raise GradwireError(
                f"Another thread has held the Subspace's model for {_LOCK_SECONDS:g} s.\n"
                "Give each thread a model of its own."
            )
        try:
            swap = cls(model, index, weights)
        except BaseException:
            lock.release()
            raise
        swap._put_in()
        return swap

    def end(self) -> None:
        self._take_out()
        self._lock.release()

    def inspect(self, outputs: Any, inputs: Any) -> bool:
        """Whether the pass used checkpoints. Raise if it read a parameter that was swapped out."""
        graph = self._graph(outputs, inputs)
        for node in graph:
            if (name := self._names.get(id(getattr(node, "variable", None)))) is not None:
                raise UsageError(
                    f"The model reads {name} through a closure or a view that it made earlier, "
                    "which a Subspace cannot move.\nRead it from its module in forward."
                )
        return any(map(compat.recomputes, graph))

    def return_for_backward(self, outputs: Any, inputs: Any, *, checkpoints: bool) -> None:
        """Have backward put the weights in again at `outputs`, and at any `checkpoints`.

        A loss on a hidden layer, or on a gradient, reaches those without passing the outputs.
        """
        nodes = _nodes(outputs) - {self._weights[0].grad_fn}
        if checkpoints:
            nodes.update(filter(compat.recomputes, self._graph(outputs, inputs)))
        for node in nodes:
            node.register_prehook(self._on_backward)

    def _graph(self, outputs: Any, inputs: Any) -> set[Any]:
        """The autograd nodes from the inputs and the weights to the outputs."""
        ends = {None, self._weights[0].grad_fn, *_nodes(inputs)}
        seen, pending = set(ends), list(_nodes(outputs))
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [source for source, _ in node.next_functions]
        return seen - ends

    def _put_in(self) -> None:
        self._taken = [table[key] for table, key, _ in self._places]
        for table, key, value in self._places:
            table[key] = value

    def _take_out(self) -> None:
        taken, self._taken = self._taken, None
        for (table, key, _), value in zip(self._places, taken or (), strict=False):
            table[key] = value

    def _on_backward(self, _: object) -> None:
        if self._taken is not None:
            return
        # Backward is done with a later forward of the same model before it starts on this one.
        tables = {id(table) for table, _, _ in self._places}
        for other in list(_in_backward):
            if any(id(table) in tables for table, _, _ in other._places):
                other._after_backward()
        self._put_in()
        _in_backward.add(self)

        def finish() -> None:
            ending()

        # A backward that raises drops its callbacks. The finalizer then takes the weights out.
        ending = weakref.finalize(finish, self._after_backward)
        compat.after_this_backward(finish)

    def _after_backward(self) -> None:
        _in_backward.discard(self)
        self._take_out()


_in_backward: set[Swap] = set()
# Kept outside the modules, which must stay fit to copy and pickle.
_locks: "weakref.WeakKeyDictionary[nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()


def _form(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def _replaced(value: Any, stand_ins: Mapping[int, Tensor], depth: int) -> Any:
    """`value`, or a copy with stand-ins if it is a plain container that holds parameters."""
    if not depth or type(value) not in (list, tuple, dict):
        return stand_ins.get(id(value), value)
    old = list(value.values() if isinstance(value, dict) else value)
    # A vocabulary or a history may be long, and a container of weights starts with one.
    if not old or not isinstance(old[0], Tensor | list | tuple | dict | None):
        return value
    new = [_replaced(each, stand_ins, depth - 1) for each in old]
    if all(ours is theirs for ours, theirs in zip(new, old, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _nodes(values: Any) -> set[Any]:
    """The autograd nodes that made the tensors in `values`."""
    nodes = set()
    for tensor in _tensors(values, _OUTPUT_DEPTH, set()):
        # A view that is changed in place gets a new node, but its base's stays in the graph.
        nodes |= {tensor.grad_fn, compat.base(tensor).grad_fn}
    return nodes - {None}


def _tensors(value: Any, depth: int, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and id(value) not in seen and not callable(value):
        seen.add(id(value))
        if isinstance(value, list | tuple):
            members = [*value]
        elif isinstance(value, Mapping):
            members = [*value.values()]
        else:
            slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
            members = [*getattr(value, "__dict__", {}).values(), *slots]
        for member in members:
            yield from _tensors(member, depth - 1, seen)
