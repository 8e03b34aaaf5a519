"""Chooses a policy for inputs of one shape, by simulating a trace of a forward pass on them.

The simulation runs the real tracker and replayer on storages that only have a size, so the bytes
that forward keeps and that a replay holds are exact. Gradients and the loss are estimates, as is
scratch space that was not measured.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradwire.errors import UsageError
from gradwire.memory.replay import CallInfo, Replayer, ReplayNode, SavedStorage
from gradwire.memory.sizes import describe
from gradwire.memory.trace import Trace, TracedOp
from gradwire.memory.tracker import SMALL, Policy, StorageTracker

#: The policies of a traced pass.
CHEAP, DEEP = Policy(), Policy(reach=1.5)
_NO_RECURRENT, _ATTENTION = Policy(recurrent=False), Policy(reach=0.5)
_NO_PRODUCTS = Policy(quick=0, recurrent=False)
#: A longer reach keeps fewer values, but replays more and holds more during a replay.
_DEEP_POLICIES = (DEEP, *(Policy(reach=reach) for reach in (2.5, 4, 8, 16)))
#: "cheap" replays recurrent layers if that repeats at most this share of forward's arithmetic.
_CHEAP_SHARE = 1 / 3
#: "cheap" replays quick products only until the peak is this share of the plain peak.
_CHEAP_AIM = 0.52
#: Among deep policies, repeating all of forward counts as this share of the plain peak.
_PRICE = 0.4
#: "deep" must promise at most this share of the peak of "cheap", as forecasts are not exact.
_CLEARLY_LESS = 0.97
#: A quicker plan is preferred if its peak is at most this many times as high.
_AS_GOOD = 1.01
#: A model that would save less than this runs as if it were not mirrored.
_WORTHWHILE = 512 * 1024
#: Tensors below one of these sizes are kept, if that loses at most this share of the saving.
_SIZE_LIMITS, _NEGLIGIBLE = [factor * SMALL for factor in (16, 8, 4, 2)], 0.05
_BISECTIONS = 7

#: A loss outside the model is taken to need this many more tensors like the model's output.
_LOSS_COPIES = 3
#: Room for what the simulation does not see.
_MARGIN = 1.05
#: Moving one byte takes about as long as this many flops, and a call as long as this many bytes.
#: Recording a call takes about as long as replaying it, and tracking a saved tensor half as long.
_FLOPS_A_BYTE, _BYTES_A_CALL = 8, 200_000

#: What autograd saves after one operator, with the number of each storage.
_Saves = list[tuple[int, SavedStorage]]


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The simulated memory and added time of one step under one policy."""

    #: None is plain training.
    policy: Policy | None
    peak: int
    #: The bytes held for backward when forward ends.
    kept: int
    #: The time that recording and replays take, as the bytes that could be moved in that time.
    time: float
    #: The arithmetic of the products that are replayed.
    flops: int
    #: How much it uses of each of a policy's quotas, by name.
    used: dict[str, int]
    #: The count and the bytes of the saved values that are dropped, by the operator that made them.
    dropped: dict[str, tuple[int, int]]


@dataclass(frozen=True)
class MirrorPlan:
    """The forecasts for plain training and for the chosen policy."""

    plain: Forecast
    chosen: Forecast


def for_level(trace: Trace, level: str) -> MirrorPlan:
    simulation = Simulation(trace)
    plain = simulation.run(None)
    best = simulation.run(CHEAP)
    if best.flops > _CHEAP_SHARE * trace.flops:
        best = simulation.run(_NO_RECURRENT)
    if plain.kept - best.kept < _WORTHWHILE:
        best = plain
    else:
        best = _keep_small_tensors(simulation, best, plain)
        best = _lower_quota(simulation, best, max(best.peak, _CHEAP_AIM * plain.peak), "quick")
    if level == "deep":
        price = _PRICE * plain.peak / max(1, trace.flops)
        most = _CLEARLY_LESS * best.peak
        forecasts = map(simulation.run, _DEEP_POLICIES[:3])
        better = [f for f in forecasts if f.peak <= most and plain.kept - f.kept >= _WORTHWHILE]
        if better:
            deep = min(better, key=lambda each: each.peak + price * each.flops)
            deep = _keep_small_tensors(simulation, deep, plain)
            # If only small tensors made it better than "cheap", they are not worth their time.
            if deep.peak <= most:
                # What forward makes last is needed first, so dropping it may not lower the peak.
                best = _lower_quota(simulation, deep, min(most, _AS_GOOD * deep.peak))
    return MirrorPlan(plain, best)


def for_budget(trace: Trace, budget: int) -> MirrorPlan:
    """The quickest plan whose peak fits."""
    simulation = Simulation(trace)
    plain = simulation.run(None)
    if plain.peak <= budget:
        return MirrorPlan(plain, plain)
    least = plain.peak
    fitting = []
    for policy in (_NO_PRODUCTS, _NO_RECURRENT, CHEAP, _ATTENTION, *_DEEP_POLICIES):
        forecast = simulation.run(policy)
        least = min(least, forecast.peak)
        if forecast.peak <= budget:
            forecast = _keep_small_tensors(simulation, forecast, plain, budget)
            fitting.append(_lower_quota(simulation, forecast, budget))
            if policy is _NO_PRODUCTS:
                break
    if not fitting:
        raise UsageError(
            f"No plan fits a budget of {describe(budget)}: the least that these inputs need is "
            f"{describe(least, up=True)} ({least} bytes), and plain training needs "
            f"{describe(plain.peak)}. Raise the budget, or use a smaller batch."
        )
    return MirrorPlan(plain, min(fitting, key=lambda each: each.time))


def _keep_small_tensors(
    simulation: "Simulation", best: Forecast, plain: Forecast, budget: float = math.inf
) -> Forecast:
    """Keep small tensors if that costs little memory. They are as slow to record as large ones."""
    assert best.policy is not None

    def loses_little(other: Forecast) -> bool:
        lost = max(other.peak - best.peak, other.kept - best.kept)
        return other.peak <= budget and lost <= _NEGLIGIBLE * (plain.kept - best.kept)

    for limit in _SIZE_LIMITS:
        # The policy also serves smaller inputs, so tensors of half the size must still be dropped.
        if loses_little(simulation.run(replace(best.policy, smallest=2 * limit))):
            other = simulation.run(replace(best.policy, smallest=limit))
            # A lower limit saves more on another branch, so a small gain is not taken.
            return other if loses_little(other) and other.time < 0.9 * best.time else best
    return best


def _lower_quota(
    simulation: "Simulation", best: Forecast, budget: float, name: str = "quota"
) -> Forecast:
    """Lower one of the policy's quotas as far as the budget allows."""
    policy = best.policy
    assert policy is not None
    low, high = 0.0, float(best.used[name])
    for attempt in range(_BISECTIONS if high else 0):
        quota: Any = (low + high) // 2 if attempt else 0
        forecast = simulation.run(replace(policy, **{name: quota}))
        if forecast.peak > budget:
            low = quota
        else:
            high = quota
            best = min(best, forecast, key=lambda each: each.time)
            if not quota:
                break
    return best


class _Usage:
    """The bytes that a simulated step has allocated, and what mirroring has cost it."""

    def __init__(self) -> None:
        self.now = self.peak = 0
        self.time = 0.0
        self.flops = 0

    def touch(self, nbytes: int) -> None:
        """Allocate `nbytes` and free them again."""
        self.peak = max(self.peak, self.now + nbytes)


class _FakeStorage:
    """A storage with only a size. Without a `usage` it is older than the step, as weights are."""

    __slots__ = ("__weakref__", "_nbytes", "_usage")

    def __init__(self, nbytes: int, usage: _Usage | None) -> None:
        self._nbytes, self._usage = nbytes, usage
        if usage is not None:
            usage.touch(nbytes)
            usage.now += nbytes

    def nbytes(self) -> int:
        return self._nbytes

    def __del__(self) -> None:
        if self._usage is not None:
            self._usage.now -= self._nbytes


@dataclass
class _FakeCall:
    """An operator call that only allocates its results and counts its time."""

    info: CallInfo
    sizes: list[int]
    scratch: int
    usage: _Usage

    def run(self, inputs: Sequence[_FakeStorage]) -> list[_FakeStorage]:
        moved = sum(self.sizes) + sum(each.nbytes() for each in inputs)
        self.usage.time += _BYTES_A_CALL + moved + self.info.flops / _FLOPS_A_BYTE
        self.usage.flops += self.info.flops
        if self.info.in_place:
            return [inputs[0]]
        outputs = [_FakeStorage(size, self.usage) for size in self.sizes]
        self.usage.touch(self.scratch)
        return outputs


class Simulation:
    """The forward and backward pass of one trace, which can be run under any policy."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._made = {number for op in trace.ops for number in op.made}
        last: dict[int, int] = {}
        #: The first operator to give each storage a gradient. Backward reaches it last.
        self._first: dict[int, int] = {}
        for at, op in enumerate(trace.ops):
            for number in (*op.reads, *op.writes, *op.made, *op.saves):
                last[number] = at
            for number, _ in op.gradients:
                self._first.setdefault(number, at)
        #: The storages that the model's own code stops referring to after each operator.
        self._ends: dict[int, list[int]] = defaultdict(list)
        for number in self._made - trace.in_use:
            # A variable can outlive its last use, as a skip connection does.
            self._ends[max(trace.freed.get(number, 0), last[number])].append(number)

    def run(self, policy: Policy | None) -> Forecast:
        usage = _Usage()

        def copy(storage: _FakeStorage) -> _FakeStorage:
            return _FakeStorage(storage.nbytes(), usage)

        storages = {
            number: _FakeStorage(size, None)
            for number, size in enumerate(self._trace.sizes)
            if number not in self._made
        }
        tracker = StorageTracker(policy or Policy(quota=0), copy)
        saves = self._forward(storages, tracker, usage)
        dropped = self._dropped(saves)
        kept = usage.now
        self._backward(saves, Replayer(copy), usage)
        return Forecast(
            policy=policy,
            peak=int(usage.peak * _MARGIN),
            kept=kept,
            time=usage.time,
            flops=usage.flops,
            used={"quota": tracker.quota_used, "quick": tracker.quick_used},
            dropped=dropped,
        )

    def _forward(
        self, storages: dict[int, _FakeStorage], tracker: StorageTracker, usage: _Usage
    ) -> list[_Saves]:
        sizes = self._trace.sizes
        saves = []
        for at, op in enumerate(self._trace.ops):
            before = {number: tracker.value(storages[number]) for number in op.writes}
            deriving = any(info.in_place for info, _, _ in op.recipes)
            for number in op.writes:
                tracker.write(storages[number], deriving=deriving)
            storages |= {number: _FakeStorage(sizes[number], usage) for number in op.made}
            usage.touch(op.scratch.forward)
            for info, inputs, outputs in op.recipes:
                made = [0 if each is None else sizes[each] for each in outputs]
                if max(made) >= tracker.policy.smallest and tracker.allows(info):
                    usage.time += _BYTES_A_CALL
                call = _FakeCall(info, made, op.scratch.forward, usage)
                values = [before.get(each) or tracker.value(storages[each]) for each in inputs]
                tracker.derive(call, values, [None if n is None else storages[n] for n in outputs])
            saves.append([(number, _save(tracker, storages[number], usage)) for number in op.saves])
            for number in self._ends.get(at, ()):
                del storages[number]
        in_use = {id(storage) for storage in storages.values()}
        tracker.finish(lambda storage: id(storage) in in_use)
        tracker.close()
        return saves

    def _dropped(self, saves: list[_Saves]) -> dict[str, tuple[int, int]]:
        counts: Counter[str] = Counter()
        nbytes: Counter[str] = Counter()
        for number, saved in dict(pair for pairs in saves for pair in pairs).items():
            if saved.node.call is not None:
                counts[name := _label(saved.node)] += 1
                nbytes[name] += self._trace.sizes[number]
        return {name: (counts[name], size) for name, size in nbytes.most_common()}

    def _backward(self, saves: list[_Saves], replayer: Replayer, usage: _Usage) -> None:
        trace = self._trace
        # A scalar among the outputs is taken to be the loss.
        scalar = any(nbytes <= 8 for nbytes in trace.returned.values())
        starts = {} if scalar else trace.returned
        usage.touch(_LOSS_COPIES * max(starts.values(), default=0))
        gradients = {number: _FakeStorage(nbytes, usage) for number, nbytes in starts.items()}
        for at in reversed(range(1, len(trace.ops))):
            op = trace.ops[at]
            # An operator's inputs are saved just before it, and its results just after.
            results = {*op.made, *op.writes}
            saves[at] = [pair for pair in saves[at] if pair[0] in results]
            _fetch(replayer, [pair for pair in saves[at - 1] if pair[0] in op.reads])
            _fetch(replayer, saves[at])
            self._differentiate(op, gradients, usage)
            for number in op.made:
                gradients.pop(number, None)
            for number, _ in op.gradients:
                if number not in self._made and self._first[number] == at:
                    gradients.pop(number, None)
            saves[at] = []

    def _differentiate(
        self, op: TracedOp, gradients: dict[int, _FakeStorage], usage: _Usage
    ) -> None:
        sizes = self._trace.sizes
        results = [gradients[n] for n in (*op.made, *op.writes) if n in gradients]
        fresh = []
        for number, nbytes in op.gradients:
            if op.name in ("add", "add_") and results and results[0].nbytes() == sizes[number]:
                # A sum passes its gradient on as it is, and only adding it to another takes room.
                usage.touch(nbytes if number in gradients else 0)
                gradients.setdefault(number, results[0])
                continue
            fresh.append(_FakeStorage(nbytes, usage))
            if number not in gradients:
                # A slice of an activation gets a gradient for all of it. Weights may be slices of
                # one flat storage, and do not.
                whole = sizes[number] > nbytes and number in self._made
                gradients[number] = _FakeStorage(sizes[number], usage) if whole else fresh[-1]
        if fresh:
            usage.touch(op.scratch.backward)


def _save(tracker: StorageTracker, storage: _FakeStorage, usage: _Usage) -> SavedStorage:
    if storage.nbytes() >= tracker.policy.smallest:
        usage.time += _BYTES_A_CALL / 2
        return tracker.save(storage)
    node = ReplayNode(0)
    node.keep(storage)
    return SavedStorage(node)


def _fetch(replayer: Replayer, saves: _Saves) -> None:
    for _, saved in saves:
        replayer.fetch(saved.node, retain=False)


def _label(node: ReplayNode) -> str:
    """The operator that made a value. A dropout mask that is scaled in place is still a mask."""
    assert node.call is not None
    info = node.call.info
    first = node.inputs[0].call if info.in_place else None
    return first.info.name if first and first.info.name == "dropout mask" else info.name
