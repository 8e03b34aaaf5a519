"""Decides, while a forward pass runs, which saved values to drop.

A `Value` is the present content of one storage. It has a recipe if a replayable operator made it,
and otherwise is a source. A value is "held" if its data is kept for backward. When autograd saves
a value, it is dropped if the sources that are not held already are clearly smaller than it. Until
then, the value pins its sources, so that they are not freed. One large source may prevent several
drops, as attention keys do. Once those outweigh it, it is held and they are all dropped.

A replay always reads the bytes that forward read. A held source is copied before it is written to,
and when the pass ends if other tensors still use it. Large sources that autograd saved are not
copied at the end: a replay checks their version counter, as autograd does.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gradwire.memory.replay import (
    CallInfo,
    ChangeCheck,
    OpCost,
    Replayable,
    ReplayNode,
    SavedStorage,
    Storage,
)

#: Smaller storages are not worth the bookkeeping.
SMALL = 32 * 1024
#: An input that is this many times smaller than the result is held, even if it has a recipe.
MINOR = 8
#: The most bytes of sources that a drop may newly hold, for each byte that it frees.
_MOST_HELD = 0.75
#: The most bytes that a value may pin, for each of its own.
_MOST_PINNED = 1.25
#: The most calls in a recipe, and the most bytes of intermediate results for each of the value's.
_MOST_CALLS, _MOST_WORK = 32, 12
#: The reach is at least this for a value that only combines heavy results which are replayed
#: anyway, as the output of a gated layer does.
_LEAST_SHARED_REACH = 2.5


@dataclass(frozen=True)
class Policy:
    """How much a forward pass drops."""

    #: Which products a recipe may have. 0 allows none, and less than 1 only narrow ones. From 1
    #: on, it may have one heavy product, or several whose results together are at most this many
    #: times the size of the recipe's result. So the values that stay are the small ones.
    reach: float = 0.0
    #: The bytes of results of quick products that may be replayed, whatever the reach.
    quick: float = math.inf
    #: Whether a fused recurrent layer may be replayed for its workspace, whatever the reach.
    recurrent: bool = True
    #: Storages below this many bytes get no recipe.
    smallest: int = SMALL
    #: With no reach, the bytes to drop. With one, the bytes of results of products to replay.
    quota: float = math.inf


_NOTHING_PINNED: Mapping["Value", Storage] = {}


def _dead() -> None:
    """Acts as a weak reference whose object is gone."""


class Value:
    """The content of one storage between two writes."""

    __slots__ = (
        *("ancestors", "blocked", "call", "check", "heavy", "inputs", "minor", "nbytes", "node"),
        *("order", "output", "pinned", "saved", "siblings", "storage", "version"),
    )

    def __init__(self, storage: Callable[[], Storage | None], nbytes: int, order: int) -> None:
        # Empty containers are shared, since each new one makes Python collect garbage sooner.
        self.storage, self.nbytes, self.order = storage, nbytes, order
        self.node: Callable[[], ReplayNode | None] = _dead
        self.saved: Callable[[], SavedStorage | None] = _dead
        self.check: ChangeCheck | None = None
        #: The version counter that its tensors have if no write went unseen.
        self.version = 0
        self.call: Replayable | None = None
        self.output, self.heavy = 0, False
        self.siblings: list[weakref.ref[ReplayNode]] | None = None
        self.inputs: Sequence[Value] = ()
        #: The inputs to hold even if they have a recipe.
        self.minor: Sequence[Value] = ()
        #: The values between this one and its sources.
        self.ancestors: Sequence[Value] = ()
        self.pinned: Mapping[Value, Storage] = _NOTHING_PINNED
        #: Values that can be dropped once this one is held, each with its other sources.
        self.blocked: tuple[tuple[Value, list[Storage]], ...] = ()

    def is_held(self) -> bool:
        return (node := self.node()) is not None and node.call is None

    def release(self) -> None:
        """Its storage is freed or overwritten, so it keeps no other storage alive."""
        self.storage, self.pinned, self.blocked, self.ancestors = _dead, _NOTHING_PINNED, (), ()


class StorageTracker:
    """The values of one forward pass, by storage."""

    def __init__(self, policy: Policy, copy: Callable[[Storage], Storage]) -> None:
        self.policy, self._copy = policy, copy
        self.order = 0
        self._values: dict[int, Value] = {}
        #: The bytes that count against the policy's `quota` and `quick`.
        self.quota_used = self.quick_used = 0

    def allows(self, info: CallInfo) -> bool:
        """Whether the policy still lets such a call into a recipe."""
        policy = self.policy
        if info.cost is OpCost.QUICK and self.quick_used >= policy.quick:
            return False
        if info.cost in (OpCost.LIGHT, OpCost.QUICK):
            return bool(policy.reach) or self.quota_used < policy.quota
        if info.cost is OpCost.RECURRENT:
            wanted = policy.recurrent
        else:
            wanted = policy.reach >= 1 if info.cost is OpCost.HEAVY else policy.reach > 0
        return wanted and self.quota_used < policy.quota

    def value(self, storage: Storage) -> Value:
        if (value := self._values.get(key := id(storage))) is None:
            self.order += 1
            ref = weakref.ref(storage, partial(self._freed, key))
            value = self._values[key] = Value(ref, storage.nbytes(), self.order)
        return value

    def write(self, storage: Storage, *, deriving: bool = False) -> None:
        """`storage` is about to change. Its new content is a source, unless `derive` follows."""
        if (old := self._values.get(id(storage))) is None:
            return
        self.order += 1
        new = self._values[id(storage)] = Value(old.storage, old.nbytes, self.order)
        if (node := old.node()) is not None and node.data is storage:
            if node.users:
                self._keep_copy(node)
            else:
                old.node = _dead
        if (saved := old.saved()) is not None:
            new.saved, saved.node = old.saved, self._hold(new)
            saved.node.saved = True
        if deriving:
            # The new recipe continues the old one, so the old sources stay pinned.
            old.storage, old.blocked = _dead, ()
        else:
            old.release()

    def derive(
        self, call: Replayable, inputs: Sequence[Value], outputs: Sequence[Storage | None]
    ) -> None:
        """`call` has made `outputs`, which are new or just written."""
        siblings: list[weakref.ref[ReplayNode]] | None = [] if len(outputs) > 1 else None
        for index, storage in enumerate(outputs):
            if storage is not None and storage.nbytes() >= self.policy.smallest:
                value = self.value(storage)
                if not value.is_held() and self._give_recipe(value, call, inputs):
                    value.output, value.siblings = index, siblings
        if call.info.in_place:
            inputs[0].release()

    def save(self, storage: Storage) -> SavedStorage:
        """Autograd needs `storage` for as long as the result lives."""
        value = self.value(storage)
        if (saved := value.saved()) is None:
            saved = SavedStorage(value.node() or self._drop(value) or self._hold(value))
            saved.node.saved = True
            value.saved, value.pinned = weakref.ref(saved), _NOTHING_PINNED
            self._unblock(value)
        return saved

    def finish(self, is_in_use: Callable[[Storage], bool]) -> None:
        """The pass has ended, so writes to storages that are still in use will go unseen."""
        for value in list(self._values.values()):
            storage, node, saved = value.storage(), value.node(), value.saved()
            if storage is None or node is None or not is_in_use(storage):
                continue
            if saved is not None and node.call is not None:
                # Dropping it would free nothing.
                node.keep(storage, value.check)
            if node.users and node.data is storage and (saved is None or value.nbytes < SMALL):
                self.write(storage)

    def close(self) -> None:
        values, self._values = self._values, {}
        for value in values.values():
            value.release()

    def _freed(self, key: int, _: object) -> None:
        if (value := self._values.pop(key, None)) is not None:
            value.release()

    def _keep_copy(self, node: ReplayNode) -> None:
        # If the data has changed already, the check stays, so that a replay refuses the copy.
        changed = node.check is not None and node.check.changed()
        node.keep(self._copy(node.data), node.check if changed else None)

    def _give_recipe(self, value: Value, call: Replayable, inputs: Sequence[Value]) -> bool:
        """Give `value` a recipe, if the policy allows this one and it could save memory."""
        nbytes, policy, cost = value.nbytes, self.policy, call.info.cost
        heavy = cost in (OpCost.HEAVY, OpCost.RECURRENT)
        if not self.allows(call.info):
            return False
        minor = [each for each in inputs if each.nbytes * MINOR <= nbytes]
        if sum(each.nbytes for each in minor if not each.is_held()) * MINOR > nbytes:
            minor = []
        ancestors: set[Value] = set()
        pinned: dict[Value, Storage] = {}
        for each in inputs:
            if each.is_held():
                continue
            if each.call is None or each in minor:
                if (storage := each.storage()) is None:
                    return False
                pinned[each] = storage
            else:
                ancestors.update(each.ancestors)
                ancestors.add(each)
                pinned.update(each.pinned)
        if sum(each.nbytes for each in pinned if not each.is_held()) > _MOST_PINNED * nbytes:
            return False
        work = sum(each.nbytes for each in ancestors if each.node() is None)
        if len(ancestors) >= _MOST_CALLS or work > _MOST_WORK * nbytes:
            return False
        if products := [each for each in ancestors if each.heavy]:
            total = sum(each.nbytes for each in products) + (nbytes if heavy else 0)
            new = heavy or any(each.node() is None for each in products)
            limit = policy.reach if new else max(policy.reach, _LEAST_SHARED_REACH)
            if total > limit * nbytes and (heavy or len(products) > 1):
                return False
        value.call, value.inputs, value.minor, value.heavy = call, inputs, minor or (), heavy
        value.ancestors, value.pinned = tuple(ancestors), pinned
        if cost is OpCost.QUICK:
            self.quick_used += nbytes
        elif cost is not OpCost.LIGHT and policy.reach:
            self.quota_used += nbytes
        return True

    def _hold(self, value: Value) -> ReplayNode:
        node = value.node() or ReplayNode(value.order)
        node.keep(value.storage(), value.check)
        value.node = weakref.ref(node)
        return node

    def _drop(self, value: Value, *, may_wait: bool = True) -> ReplayNode | None:
        """A node that recomputes `value`, or None if that would save too little."""
        if value.call is None or (found := _recipe(value)) is None:
            return None
        replayed, sources, _alive = found
        needed = sum(source.nbytes for source in sources)
        if needed > _MOST_HELD * value.nbytes:
            blocker = max(sources, key=lambda source: source.nbytes)
            if not may_wait or (needed - blocker.nbytes) * MINOR > value.nbytes:
                return None
            freed = value.nbytes + sum(other.nbytes for other, _ in blocker.blocked)
            if needed > _MOST_HELD * freed:
                others = [source.storage() for source in sources if source is not blocker]
                blocker.blocked += ((value, others),)
                return None
        nodes = [self._hold(source) for source in sources]
        nodes += map(_link, sorted(replayed, key=lambda each: each.order))
        if not self.policy.reach:
            self.quota_used += value.nbytes - needed
        for source in sources:
            self._unblock(source)
        return nodes[-1]

    def _unblock(self, source: Value) -> None:
        waiting, source.blocked = source.blocked, ()
        for value, _ in waiting:
            if value.saved() is not None and value.is_held():
                self._drop(value, may_wait=False)


def _recipe(target: Value) -> tuple[list[Value], list[Value], list[ReplayNode]] | None:
    """The values to recompute, the sources to hold, and the existing nodes that they read.

    The caller keeps those nodes alive. The result is None if a source is gone or has changed.
    """
    replayed, seen = [target], {target}
    sources: dict[Value, None] = {}
    nodes = []
    for value in replayed:
        for each in value.inputs:
            if (node := each.node()) is not None:
                nodes.append(node)
                if node.call is None or each not in value.minor or each.storage() is None:
                    continue
            if each.call is None or each in value.minor:
                if each.storage() is None or (each.check and each.check.changed()):
                    return None
                sources[each] = None
            elif each not in seen:
                seen.add(each)
                replayed.append(each)
    return [value for value in replayed if value not in sources], list(sources), nodes


def _link(value: Value) -> ReplayNode:
    """Give `value` a node that recomputes it. All its inputs must have nodes."""
    node = value.node() or ReplayNode(value.order)
    inputs = []
    for each in value.inputs:
        source = each.node()
        assert source is not None
        source.users += 1
        if source.data is not None and source.data is each.storage():
            source.check = each.check
        inputs.append(source)
    node.data, node.check, node.call, node.inputs = None, None, value.call, inputs
    node.output = value.output
    value.node = weakref.ref(node)
    if value.siblings is not None:
        value.siblings.append(value.node)
        node.siblings = value.siblings
    return node
