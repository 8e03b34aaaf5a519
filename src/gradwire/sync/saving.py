"""The state of a lossy run beside the optimizer's own: every rank's residuals, and the routes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.reduction import Spec
from gradwire.errors import UsageError
from gradwire.sync.engine import Engine
from gradwire.sync.settler import Slot

#: Its key in the optimizer's `state_dict()`.
KEY = "gradwire"
VERSION = 1
_WINDOW = 8 * 2**20


def gather(engine: Engine, slots: Sequence[Slot]) -> dict[str, Any] | None:
    """Residuals have a parameter's shape after a first dimension for the ranks. Collective."""
    link, residuals = engine.link, engine.transport.residuals
    if residuals is None:
        return None
    engine.conclude()
    with compat.plain_modes():
        flats = residuals.tensors()
        mine = {
            slot: flats[slot.number].view(torch.uint8) for slot in slots if slot.number in flats
        }
        tasks = [
            collectives.AllGatherBytes(link, flat, [len(flat)] * link.size)
            for flat in mine.values()
        ]
        collectives.start_gathers(link, tasks, _WINDOW)
        link.announce(Tag.PAYLOAD, "called consolidate_state_dict()")
        found = {}
        for slot in mine:
            task, spec = tasks.pop(0), slot.spec
            link.wait(lambda: task.done)  # noqa: B023
            ranks = [each.view(torch.float32) for each in task.parts if each is not None]
            found[slot.name] = torch.stack([r.as_strided(spec.shape, spec.stride) for r in ranks])
    return {"version": VERSION, "residuals": found, "routes": engine.router.state()}


def warn_if_owed(engine: Engine) -> None:
    if engine.transport.residuals is not None and engine.rounds:
        warnings.warn(
            "This state_dict() lacks the residuals of compression, so a run that resumes from it "
            "will differ slightly. Call optimizer.consolidate_state_dict() on all ranks first.",
            stacklevel=3,
        )


def load(engine: Engine, slots: Sequence[Slot], state: Mapping[str, Any] | None) -> None:
    """Without a state, the residuals start from zero. On other ranks, from their mean."""
    link, residuals = engine.link, engine.transport.residuals
    assert residuals is not None
    if state is not None and state["version"] > VERSION:
        raise UsageError("This optimizer state is from a later gradwire. Upgrade gradwire.")
    engine.settler.settle_all()
    saved, same = state["residuals"] if state else {}, True
    with compat.plain_modes():
        for slot in slots:
            if (ranks := saved.get(slot.name)) is None:
                residuals.load(slot.number, None)
                continue
            if ranks.shape[1:] != slot.spec.shape:
                raise UsageError(
                    f"The saved residual of {slot.name} has shape {tuple(ranks.shape[1:])}, not "
                    f"{slot.spec.shape}. Load the state of the same model."
                )
            same = len(ranks) == link.size
            spec = Spec(slot.spec.shape, slot.spec.stride, torch.float32, torch.device("cpu"))
            values = spec.empty().copy_(ranks[link.rank] if same else ranks.float().mean(0))
            residuals.load(slot.number, values.as_strided((spec.elements,), (1,)), mean=not same)
    # With other ranks, payloads have other sizes and limits.
    if state is not None and same:
        engine.load_routes(state["routes"])
