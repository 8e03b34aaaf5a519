"""The graph of values that backward needs, and the recomputation of the dropped ones.

References point one way, from autograd's saved tensors to nodes and from a node to its inputs.
So memory is freed as backward goes, or when the graph is discarded, with no garbage collection.
This module does not use tensors, so that the simulation can run it on storages with only a size.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from gradwire.errors import GradwireError

#: An intermediate result that a later replay needs too is cached if it took a product, or a chain
#: of this many operators.
_WORTH_CACHING = 4

#: An untyped storage, or the simulation's stand-in. It has `nbytes()`.
Storage = Any


class OpCost(Enum):
    """How slow an operator call is to run again."""

    #: One pass over memory, or little more.
    LIGHT = auto()
    #: A matmul or convolution with so little arithmetic that it is nearly as quick.
    QUICK = auto()
    #: A batched matmul with a short inner dimension.
    NARROW = auto()
    #: Any other matmul or convolution.
    HEAVY = auto()
    #: A fused recurrent layer, which saves a workspace many times the size of its output.
    RECURRENT = auto()


@dataclass(frozen=True, slots=True)
class CallInfo:
    """What planning needs to know of one call of an operator."""

    name: str
    cost: OpCost = OpCost.LIGHT
    #: Whether the result overwrites the first input.
    in_place: bool = False
    flops: int = 0
    #: Whether torch picks one of several libraries for it.
    has_backends: bool = False


class Replayable(Protocol):
    """An operator call that can be made again."""

    info: CallInfo

    def run(self, inputs: Sequence[Storage]) -> Sequence[Storage]: ...


class ChangeCheck(Protocol):
    """A check for in-place changes of one tensor."""

    def changed(self) -> bool:
        """Whether the tensor has been changed since this check was made."""


class ReplayNode:
    """The content of one storage at one time. It has `data`, or a `call` that recomputes it."""

    __slots__ = (
        *("__weakref__", "call", "check", "data", "inputs", "order", "output", "saved"),
        *("siblings", "users"),
    )

    def __init__(self, order: int) -> None:
        #: A node that forward made later has a higher number.
        self.order = order
        self.data: Storage | None = None
        #: Set while `data` is the forward pass's own storage, which the user may still change.
        self.check: ChangeCheck | None = None
        self.call: Replayable | None = None
        self.inputs: Sequence[ReplayNode] = ()
        #: Which of the outputs of `call` this node is, and the nodes of all those outputs.
        self.output = 0
        self.siblings: Sequence[weakref.ref[ReplayNode]] = ()
        #: Whether autograd has saved it.
        self.saved = False
        #: How many nodes have been given this one as an input.
        self.users = 0

    def keep(self, data: Storage, check: ChangeCheck | None = None) -> None:
        self.data, self.check, self.call, self.inputs = data, check, None, ()


class SavedStorage:
    """Autograd's reference to a storage. After a write, `node` is the new content."""

    __slots__ = ("__weakref__", "node")

    def __init__(self, node: ReplayNode) -> None:
        self.node = node


class Replayer:
    """Recomputes the dropped values of one forward pass."""

    def __init__(self, copy: Callable[[Storage], Storage]) -> None:
        self._copy = copy
        # Each device's backward has a thread of its own.
        self._lock = threading.RLock()
        #: Nodes that were recomputed in a retained graph. They have both data and a call.
        self._cached: list[weakref.ref[ReplayNode]] = []

    def evict(self, after: int = -1) -> None:
        """Drop the cached data of the nodes whose order is above `after`."""
        with self._lock:
            nodes = [node for ref in self._cached if (node := ref()) is not None]
            for node in nodes:
                if node.order > after and node.call is not None:
                    node.data = None
            self._cached = [weakref.ref(node) for node in nodes if node.order <= after]

    def fetch(self, target: ReplayNode, *, retain: bool) -> Storage:
        """The data of `target`. `retain` says that the graph may serve another backward pass."""
        with self._lock:
            if target.data is None:
                self._recompute(target, retain)
            return target.data

    def _recompute(self, target: ReplayNode, retain: bool) -> None:
        todo, uses = _missing(target)
        temporary: dict[ReplayNode, Storage] = {}
        depths: dict[ReplayNode, int] = {}
        while todo:
            node = todo.pop()
            call, inputs = node.call, node.inputs
            if call is not None and node.data is None:
                temporary[node] = self._run(node, call, temporary, uses, retain)
                depth = _WORTH_CACHING if call.info.flops else 1
                depth += max([depths.get(each, 0) for each in inputs], default=0)
                if node is target or (
                    depth >= _WORTH_CACHING and (node.saved or node.users > uses[node])
                ):
                    self._store(node, temporary.pop(node), retain)
                else:
                    depths[node] = depth
            for each in inputs:
                uses[each] -= 1
                if uses[each] <= 0:
                    del uses[each]
                    temporary.pop(each, None)

    def _run(
        self,
        node: ReplayNode,
        call: Replayable,
        temporary: dict[ReplayNode, Storage],
        uses: dict[ReplayNode, int],
        retain: bool,
    ) -> Storage:
        given = [temporary[each] if each in temporary else _data(each) for each in node.inputs]
        if call.info.in_place and (node.inputs[0] not in temporary or uses[node.inputs[0]] > 1):
            given[0] = self._copy(given[0])
        outputs = call.run(given)
        for ref in node.siblings:
            if (other := ref()) not in (None, node) and other.saved and other.data is None:
                self._store(other, outputs[other.output], retain)
        return outputs[node.output]

    def _store(self, node: ReplayNode, data: Storage, retain: bool) -> None:
        if retain:
            node.data = data
            self._cached.append(weakref.ref(node))
        else:
            node.keep(data)


def _missing(target: ReplayNode) -> tuple[list[ReplayNode], dict[ReplayNode, int]]:
    """The nodes to recompute, in reverse order, and how many of them read each node."""
    found = [target]
    uses: dict[ReplayNode, int] = {}
    for node in found:
        for each in node.inputs:
            uses[each] = uses.get(each, 0) + 1
            if uses[each] == 1 and each.data is None:
                found.append(each)
    return sorted(found, key=lambda node: -node.order), uses


def _data(node: ReplayNode) -> Storage:
    if node.check is not None and node.check.changed():
        raise GradwireError(
            "One of the variables needed for gradient computation has been modified by an inplace "
            "operation: gradwire.mirror needs it to recompute a dropped activation. Usual cause: "
            "optimizer.step() or a custom kernel changed it before backward. "
            "Change it after backward, or change a clone."
        )
    return node.data
