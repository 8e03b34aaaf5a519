"""`step()`: put off the update of every parameter that can wait, and make the others now."""

from collections import Counter
from dataclasses import dataclass

from torch.optim import Optimizer

from gradwire import compat
from gradwire.sync import guard, update
from gradwire.sync.engine import Engine
from gradwire.sync.settler import Slot

_PROBING = "is still being probed for reads that the guard cannot see"


@dataclass(frozen=True)
class Outcome:
    """How many parameters a step put off, and why it did not put off the rest."""

    deferred: int
    reason: str


def members(engine: Engine, optimizer: Optimizer) -> list[tuple[int, Slot]]:
    """The optimizer's parameters, each with the number of its group."""
    return [
        (group, engine.slot_of[id(param)])
        for group, settings in enumerate(optimizer.param_groups)
        for param in settings["params"]
    ]


def why_baseline(engine: Engine, optimizer: Optimizer, priority: bool) -> str | None:
    """Why the whole update must happen inside `step()`, if it must."""
    if not priority:
        return "priority=False"
    if engine.compiled:
        return "torch.compile is in use, and a guard would break its graphs"
    if (reason := update.why_whole(optimizer)) is not None:
        return reason
    if engine.inline:
        return "the plan is inline"
    if update.state_is_kept(optimizer):
        return "something holds optimizer.state"
    return None


def prepare_whole_step(engine: Engine, optimizer: Optimizer) -> None:
    """Get the optimizer's gradients ready for its own `step()`."""
    slots = [slot for _, slot in members(engine, optimizer)]
    engine.settler.settle(slots)
    for slot in slots:
        guard.release(slot.param)
        slot.needed, slot.deferred, slot.used = 0.0, False, False


def split_step(engine: Engine, optimizer: Optimizer) -> Outcome:
    settler = engine.settler
    record = update.Update(optimizer)
    now: list[tuple[int, Slot]] = []
    watched: list[Slot] = []
    reasons: dict[str, str] = {}
    counts: Counter[str] = Counter()
    with settler.lock, compat.unguarded():
        everyone = members(engine, optimizer)
        settler.settle([slot for _, slot in everyone if slot.update or slot.zero])
        for group, slot in everyone:
            if slot.param.grad is None:
                continue
            reason = _why_now(slot, optimizer)
            slot.deferred, slot.used = reason is None, False
            slot.needed = None if reason in (None, _PROBING) else 0.0
            if reason is None:
                slot.update = record, group
                record.pending += 1
                guard.protect(slot.param, slot)
                continue
            guard.release(slot.param)
            now.append((group, slot))
            reasons.setdefault(reason, slot.name)
            counts[reason] += 1
            if reason == _PROBING:
                watched.append(slot)
        deferred = record.pending
        if deferred:
            guard.protect_optimizer(optimizer, settler.settle_all)
    if now:
        settler.settle([slot for _, slot in now])
        with settler.timed():
            record.apply((group, slot.param) for group, slot in now)
    for slot in watched:
        guard.protect(slot.param, slot)
    compat.mark_stepped(optimizer)
    notes = [
        f"{name} {reason}" + (f" (and {counts[reason] - 1} more)" if counts[reason] > 1 else "")
        for reason, name in reasons.items()
    ]
    return Outcome(deferred, "; ".join(notes))


def _why_now(slot: Slot, optimizer: Optimizer) -> str | None:
    param = slot.param
    if slot.unguardable is not None:
        return slot.unguardable
    if slot.grad is not param.grad or slot.update is not None:
        return "had landed by then, since a gradient was read or has an alias"
    if not guard.can_protect(param):
        return "is a tensor subclass"
    if compat.aliases(param) or (param.is_cpu and param.is_shared()):
        return "shares its memory with another tensor, such as a kept state_dict()"
    if compat.holders(param) > 0:
        return "is held by a TorchScript module or by a graph that is still alive"
    if update.state_is_kept_for(optimizer, param):
        return "has optimizer state that something else holds"
    return None if slot.trusted else _PROBING
