"""A backward pass that is being averaged: what it has pushed, and what is left when it ends."""

import time
import weakref
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import factors
from gradwire.errors import UsageError
from gradwire.health.probe import Probe
from gradwire.sync.backward import EndOfBackward, Hooks
from gradwire.sync.roll import GREW, PRESENT, SPARSE, TRAINABLE, Answer
from gradwire.sync.round import Remainder, Round
from gradwire.sync.router import Router
from gradwire.sync.settler import Slot
from gradwire.sync.tuner import Tuner


class Pass:
    """`late` is the engine's set of gradients that change after they appear, and so go last."""

    def __init__(
        self,
        round: Round,
        tuner: Tuner,
        router: Router,
        slots: Sequence[Slot],
        late: set[int],
        probe: Probe,
    ) -> None:
        self.round, self.tuner, self.late = round, tuner, late
        self._router, self._slots, self._probe = router, slots, probe
        self.started = slots[0].settler.clock()
        #: The process's processor time at the start.
        self.used = time.process_time()
        self.end: weakref.ref[EndOfBackward] | None = None
        self.ready: dict[int, float] = {}
        #: Each gradient with its version when it was last accumulated, and those already pushed.
        self._seen: dict[int, tuple[Tensor, int]] = {}
        self._pushed: set[int] = set()
        self._grown: set[int] = set()

    def before_gradient(self, number: int) -> None:
        if number in self._seen:
            self.late.add(number)
            if number in self._pushed and number not in self._grown:
                self._grown.add(number)
                self._slots[number].param.grad = None

    def after_gradient(self, number: int, grad: Tensor) -> None:
        tuner, slot = self.tuner, self._slots[number]
        if tuner.measuring:
            self.ready[number] = slot.settler.clock() - self.started
        if number in self._pushed:
            return
        self._seen[number] = grad, compat.version(grad)
        if tuner.calibrating or tuner.plan.inline or number in self.late or grad.is_sparse:
            return
        if number not in self.round.routes and number not in self._router.watched:
            _check(slot, grad)
            self._pushed.add(number)
            if number not in self.round.layout.views:
                # Its average will overwrite it. The others cost less when looked at together.
                self._probe.sample(number, grad)
            # Gradient mode is on only under create_graph=True.
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                self.round.reduction.offer([(number, grad)], busy=True)

    def finish(self, hooks: Hooks, steps: int) -> tuple[dict[int, Tensor], list[int], Remainder]:
        """Offer the rest. Returns where the averages will be, the tensors for which only the
        roll call can tell that, and what else must travel.
        """
        rest = Remainder(Answer(len(self._slots), steps), in_step=self.end is None)
        flags, routes, watched = rest.answer.flags, self.round.routes, self._router.watched
        gradients, unsure = {}, []
        self._probe.sample_rest({number: grad for number, (grad, _) in self._seen.items()})
        for number in self.tuner.numbers:
            slot = self._slots[number]
            grad = self._final(slot, hooks, rest)
            flags[number] |= TRAINABLE
            if grad is not None:
                flags[number] |= PRESENT | SPARSE if grad.is_sparse else PRESENT
                if number not in self._pushed:
                    _check(slot, grad)
                if number in routes or number in watched:
                    self._pack(slot, grad, rest)
            if grad is None or grad.is_sparse:
                unsure.append(number)
                if number not in routes:
                    gradients[number] = slot.spec.zeros() if grad is None else grad.to_dense()
            else:
                gradients[number] = grad
        if routes or watched:
            rest.kernels = factors.kernels(self._slots[next(iter(routes or watched))].spec.device)
        waiting = gradients.keys() - self._pushed - routes.keys()
        self.round.reduction.offer([pair for pair in gradients.items() if pair[0] in waiting])
        return gradients, unsure, rest

    def _final(self, slot: Slot, hooks: Hooks, rest: Remainder) -> Tensor | None:
        number, grad = slot.number, slot.param.grad
        first, version = self._seen.get(number, (None, 0))
        if first is None:
            if grad is not None:
                hooks.attach(number)
        elif number in self._grown:
            if grad is not None:
                rest.growth[number] = grad.to_dense()
                rest.answer.flags[number] |= GREW
            grad = slot.param.grad = first
        elif grad is not first or compat.version(first) != version:
            self.late.add(number)
            if number in self._pushed:
                # Views of one tensor share a version, so only a lone gradient proves a change.
                if grad is not first or not self.round.reduction.aliases(number):
                    raise UsageError(
                        f"The gradient of {slot.name} was changed during backward, after it had "
                        "been sent.\nChange it in a hook on that parameter, or after backward()."
                    )
                grad = first
        return grad

    def _pack(self, slot: Slot, grad: Tensor, rest: Remainder) -> None:
        first, version = self._seen.get(slot.number, (None, 0))
        unchanged = grad is first and compat.version(grad) == version
        if slot.number in self.round.routes:
            rest.routed[slot.number] = grad
        if (found := self._router.pack(slot.number, grad, unchanged=unchanged)) is not None:
            rest.answer.offer(slot.number, *found)
            rest.payloads[slot.number] = found[1]


def _check(slot: Slot, grad: Tensor) -> None:
    spec = slot.spec
    if grad.layout not in (torch.strided, torch.sparse_coo):
        problem = f"The gradient of {slot.name} is {grad.layout}. Make that parameter dense."
    elif grad.dtype != spec.dtype or grad.shape != spec.shape or grad.device != spec.device:
        problem = (
            f"Parameter {slot.name} was {spec.dtype} {spec.shape} on {spec.device} when the "
            f"optimizer was wrapped, but its gradient is {grad.dtype} {tuple(grad.shape)} on "
            f"{grad.device}.\nMove and cast the model before you create the DistributedOptimizer."
        )
    else:
        return
    link = slot.settler.transport.link
    link.fail(UsageError(problem))
    link.check()
