"""What `torch.compile` and `torch.export` mean for the parameters of a reducer.

The compiler must not trace a guard, so all come off before it starts. If a graph then reads some
of the parameters, they get no more guards. Graphs of other code are left alone.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from gradwire.compat import calls, patches
from gradwire.engine.table import ParameterTable
from gradwire.errors import GradwireError

# One compiled graph yields all gradients at its end, too late for any to overlap. So it is cut.
_LEAST_PIECE_BYTES, _PIECES = 4 * 2**20, 12


class CompilerWatch:
    """Each of `stand_aside` is called before anything is traced."""

    def __init__(
        self,
        table: ParameterTable,
        modules: Iterable[nn.Module],
        stand_aside: Sequence[Callable[[], None]],
    ) -> None:
        self.table, self.stand_aside = table, stand_aside
        table.compiled |= any(map(calls.is_compiled, modules))
        _watches.add(self)
        self._release = _PATCH.hold()

    def close(self) -> None:
        _watches.discard(self)
        self._release()


def _before_tracing() -> None:
    for watch in list(_watches):
        for action in watch.stand_aside:
            with suppress(GradwireError):
                action()


def _piece_bytes(inputs: list[Tensor]) -> int | None:
    keys, most = set(map(id, inputs)), 0
    for table in (watch.table for watch in list(_watches)):
        if not keys.isdisjoint(table.by_id):
            table.compiled = True
            most = max(most, sum(record.spec.nbytes for record in table.records))
    if most <= _LEAST_PIECE_BYTES or not torch.is_grad_enabled():
        return None
    return max(_LEAST_PIECE_BYTES, most // _PIECES)


_watches: "weakref.WeakSet[CompilerWatch]" = weakref.WeakSet()
_PATCH = patches.Patch(partial(patches.compiler_watched, _before_tracing, _piece_bytes))
