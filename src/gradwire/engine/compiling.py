"""What `torch.compile` and `torch.export` mean for the parameters of a reducer.

The compiler must not trace a guard, so all come off while it works. A graph that reads some of the
parameters is cut into pieces, and each piece waits for its own inputs. Graphs of other code are
left alone.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import compat
from gradwire.compat import calls, patches
from gradwire.engine import guard
from gradwire.engine.gates import Gates
from gradwire.engine.table import ParameterTable
from gradwire.errors import GradwireError

# One graph needs all weights at its start, and yields all gradients at its end. So it is cut.
_LEAST_PIECE_BYTES, _PIECES = 2**20, 16


class CompilerWatch:
    """Each of `stand_aside` is called before anything is traced."""

    def __init__(
        self,
        table: ParameterTable,
        modules: Iterable[nn.Module],
        gates: Gates,
        stand_aside: Sequence[Callable[[], None]],
    ) -> None:
        self.table, self.gates, self.stand_aside = table, gates, stand_aside
        table.compiled |= any(map(calls.is_compiled, modules))
        _watches.add(self)
        self._release = _PATCH.hold()

    def close(self) -> None:
        _watches.discard(self)
        self._release()


class _Listener:
    """It hears the compiler for all reducers."""

    def __init__(self) -> None:
        #: The `id` of each weight and gradient, as the latest compilation began.
        self._ours: set[int] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        watches = list(_watches)
        for action in (action for watch in watches for action in watch.stand_aside):
            with suppress(GradwireError):
                action()
        rounds = [watch.gates.round for watch in watches if watch.gates.round is not None]
        for round in rounds:
            round.unwatch(round.watched, for_good=False)
        with compat.unguarded():
            params = [record.param for watch in watches for record in watch.table.records]
            self._ours = {id(t) for param in params for t in (param, param.grad) if t is not None}
        try:
            yield
        finally:
            for round in rounds:
                round.watch(round.buckets)

    def is_guarded(self, tensor: Tensor) -> bool:
        return id(tensor) in self._ours

    def plain_class(self, tensor: object) -> type:
        return guard.unguarded_class(tensor)

    def piece_bytes(self, inputs: list[Tensor]) -> int | None:
        keys, most = set(map(id, inputs)), 0
        for table in (watch.table for watch in list(_watches)):
            if not keys.isdisjoint(table.by_id):
                table.compiled = True
                trained = (r.spec.nbytes for r in table.records if r.param.requires_grad)
                most = max(most, sum(trained))
        if most <= _LEAST_PIECE_BYTES or not torch.is_grad_enabled():
            return None
        return max(_LEAST_PIECE_BYTES, most // _PIECES)

    def open(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return [guard.opened(each) if guard.is_protected(each) else each for each in tensors]


_watches: "weakref.WeakSet[CompilerWatch]" = weakref.WeakSet()
_PATCH = patches.Patch(lambda: patches.compiler_watched(_Listener()))
