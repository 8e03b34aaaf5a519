"""Why an update is made inside `step()` and not put off, with what the user can do about it."""

from typing import NamedTuple

from torch.optim import Optimizer

from gradwire import grains, updater
from gradwire.engine import kept, trial
from gradwire.engine.table import parameters_of


class Cause(NamedTuple):
    """One with no `cure` appears in `stats()`, and is never logged."""

    what: str
    cure: str = ""


PROBING = Cause("a weight is still being probed for reads that the guard cannot see")
READ_UNSEEN = Cause(
    "a weight is read by code that the guard cannot see", "Pass weight.view_as(weight) to that code"
)
LANDED = Cause(
    "a weight had landed by then, since a gradient was read or has an alias",
    "Read gradients less often. Clipping, GradScaler, p.grad.norm() and scaling p.grad in place "
    "keep the overlap, but not by way of .data or .detach()",
)
SUBCLASS = Cause("a weight is a tensor subclass", "Use plain parameters if you can")
ALIASED = Cause(
    "a weight shares its memory with another tensor or process",
    "Clone or delete what you keep of it, such as a view, weight.data or a loaded checkpoint",
)
HELD = Cause(
    "a weight is held by a TorchScript module or by a graph that is still alive",
    "Use torch.compile in place of TorchScript, and do not pass retain_graph=True",
)
STATE_KEPT = Cause(
    "a weight has optimizer state that something else holds",
    "Copy or delete what you keep of optimizer.state or of its state_dict()",
)
WEIGHTS_READ = Cause(
    "the weights are read straight after step(), as by an EMA",
    "Read them less often, or between the next forward and the next step()",
)
NO_PRIORITY = Cause("priority=False")
INLINE = Cause("the plan is inline")
UNAVERAGED = Cause("no backward pass has been averaged")
HOOKS = Cause("the optimizer's step has hooks", "Do their work beside step()")
ARGUMENTS = Cause("step() was given arguments", "Call it without them")


def of_optimizer(optimizer: Optimizer) -> Cause | None:
    """Why a frozen stand-in cannot step the tensors of `optimizer` later, if it cannot."""
    if not grains.is_per_tensor(updater.plain_class(optimizer)):
        name = type(optimizer).__name__
        return Cause(
            f"{name} is not known to update each parameter on its own",
            f"If it does, declare that by gradwire.per_tensor({name}), or by gradwire run "
            f"--per-tensor {name}",
        )
    if (reason := trial.why_unproven(optimizer)) is not None:
        return Cause(reason)
    if (reason := updater.odd_setting(optimizer)) is not None:
        return Cause(reason, "Use plain numbers or tensors as its settings")
    params = parameters_of(optimizer)
    if len(set(map(id, params))) < len(params):
        return Cause("the optimizer lists a parameter twice", "List it once")
    if kept.whole_state(optimizer):
        return Cause("something holds optimizer.state", STATE_KEPT.cure)
    return None
