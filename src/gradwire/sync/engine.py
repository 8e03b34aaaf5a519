"""Averages a model's gradients: a round for each backward pass, pushed while that pass runs.

As with DDP, every gradient of the model is averaged, whichever optimizer it belongs to. So all
optimizers that share a parameter share one engine. One round is in flight at a time.
"""

import time
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from gradwire import internals
from gradwire.errors import GradwireError, UsageError
from gradwire.sync import guard
from gradwire.sync.backward import EndOfBackward, Hooks
from gradwire.sync.round import Round, mean_weight
from gradwire.sync.settler import Settler, Slot
from gradwire.sync.tuner import Tuner
from gradwire.sync.weights import Weights
from gradwire.wire.transport import Transport

_TUNERS_KEPT = 8


@dataclass
class _Pass:
    """A backward pass that is running, and its round."""

    round: Round
    tuner: Tuner
    started: float
    #: The process's processor time at the start.
    used: float = field(default_factory=time.process_time)
    end: weakref.ref[EndOfBackward] | None = None
    #: Each gradient with its version when it was last accumulated, and those already pushed.
    seen: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    pushed: set[int] = field(default_factory=set)
    grown: set[int] = field(default_factory=set)
    ready: dict[int, float] = field(default_factory=dict)


class Engine:
    def __init__(
        self, named: Sequence[tuple[str, Tensor]], transport: Transport, *, priority: bool
    ) -> None:
        self.transport, self.link, self._priority = transport, transport.link, priority
        self.settler = Settler(transport)
        self.slots = [Slot(number, *pair, self.settler) for number, pair in enumerate(named)]
        self.slot_of = {id(slot.param): slot for slot in self.slots}
        self.weights = Weights(slot.param for slot in self.slots)
        self.syncing = True
        self.compiled = self.clipped = False
        #: Rounds closed, calls of any optimizer's `step()`, and the most that one has made.
        self.rounds = self.steps = self.step_number = 0
        self.tuner: Tuner | None = None
        self.inline = False
        self._names = [slot.name for slot in self.slots]
        self._specs = [slot.spec for slot in self.slots]
        self._gpu = next((s.device for s in self._specs if s.device.type == "cuda"), None)
        self._tuners: dict[tuple[int, ...], Tuner] = {}
        self._pass: _Pass | None = None
        self._unsynced: set[int] = set()
        #: Gradients that have been seen to change after they appeared, and so go last.
        self._late: set[int] = set()
        self._worked = 0.0
        self._stepped = False
        self._hooks = Hooks([slot.param for slot in self.slots], self)

    def before_gradient(self, number: int, grad: Tensor | None) -> Tensor | None:
        self.settler.settle_all()
        if grad is not None:
            self._judge_reads(self.slots[number])
        if self._pass is not None:
            self._note_repeat(self._pass, number)
        elif self.syncing:
            self._pass = self._open()
            self._pass.end = weakref.ref(EndOfBackward(self._close))
        elif self.weights.fresh or self.weights.doubtful:
            self.weights.begin()
        return self.weights.weigh(grad)

    def _note_repeat(self, running: _Pass, number: int) -> None:
        if running.end is not None and running.end() is None:
            self._fail_unfinished()
        if number in running.seen:
            self._late.add(number)
            if number in running.pushed and number not in running.grown:
                running.grown.add(number)
                self.slots[number].param.grad = None

    def after_gradient(self, number: int) -> None:
        running = self._pass
        with internals.unguarded():
            grad = self.slots[number].param.grad
            if grad is None:
                return
            if running is None or number not in running.round.layout.slices_of:
                self._unsynced.add(number)
                return
            tuner = running.tuner
            if tuner.measuring:
                running.ready[number] = self.settler.clock() - running.started
            if number in running.pushed:
                return
            running.seen[number] = grad, internals.version(grad)
            if not (tuner.calibrating or tuner.plan.inline or number in self._late):
                self._check(self.slots[number], grad)
                running.pushed.add(number)
                # Gradient mode is on only under create_graph=True.
                with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                    running.round.reduction.offer([(number, grad)])

    def check(self) -> None:
        """Raise if the engine cannot go on. Call it outside backward."""
        self.link.check()
        if self._pass is not None:
            self._fail_unfinished()

    def ensure_round(self, seen: int) -> None:
        """Average now if no backward pass has done so since round `seen`, or since `no_sync()`."""
        self.check()
        if self.rounds == seen or self._unsynced:
            self.settler.settle_all()
            self._pass = self._open()
            self._close()
        elif self.weights.fresh:
            self._fail(
                UsageError(
                    "set_batch_weight() came after backward(), when the gradients had left.\n"
                    "Call it before backward()."
                )
            )

    def count_step(self, number: int) -> None:
        self.steps += 1
        self.weights.reset()
        self.step_number = max(self.step_number, number)
        self.link.count_steps(self.step_number)
        self.settler.stepped_at = self.settler.clock()
        self._stepped = True

    def synchronize(self) -> None:
        """Settle everything and take all guards off."""
        self.settler.settle_all()
        for slot in self.slots:
            guard.release(slot.param)

    def retire(self) -> None:
        self.synchronize()
        self._hooks.remove()
        self.transport.close()

    def _judge_reads(self, slot: Slot) -> None:
        """A gradient proves that forward read the parameter, so the guard must have seen that."""
        if guard.release(slot.param) is None:
            slot.probes += slot.used
        elif slot.deferred:
            self._fail(
                GradwireError(
                    f"Parameter {slot.name} was read by code that gradwire cannot see (such as "
                    "TorchScript or a C++ extension), perhaps before its last update. Earlier "
                    "steps did not read it that way.\nCall optimizer.synchronize() before that "
                    "code, or pass priority=False."
                )
            )
        else:
            slot.unguardable = "is read by code that the guard cannot see"
        slot.used = False

    def _open(self) -> _Pass:
        self.link.check()
        self.weights.begin(partial(mean_weight, self.link, len(self.slots), self.step_number + 1))
        with internals.unguarded():
            key = tuple(
                slot.number
                for slot in self.slots
                if slot.param.requires_grad or slot.number in self._unsynced
            )
            self._unsynced.clear()
            self._measure_forward()
            tuner = self._tuners.pop(key, None) or Tuner(
                self.transport, self._specs, key, self._priority
            )
            self._tuners[key] = self.tuner = tuner
            if len(self._tuners) > _TUNERS_KEPT:
                del self._tuners[next(iter(self._tuners))]
            self.inline = tuner.plan.inline
            self.settler.timed_device = self._gpu if tuner.calibrating else None
            norms = self.clipped and not self.inline
            round = Round(self.transport, tuner.layout, self._names, norms=norms)
        if self.transport.collective:
            # A collective may have to wait before the roll call has been sent.
            self.link.announce(f"pushed for step {self.step_number + 1}")
        return _Pass(round, tuner, self.settler.clock())

    def _close(self) -> None:
        running, self._pass = self._pass, None
        assert running is not None
        try:
            with internals.plain_modes():
                self._finish_round(running)
        except GradwireError as error:
            self.link.fail(error)
            raise

    def _finish_round(self, running: _Pass) -> None:
        round, tuner, settler = running.round, running.tuner, self.settler
        self._measure_backward(running)
        started, used = time.perf_counter(), time.process_time()
        gradients, absent, growth = self._offer_rest(running)
        round.close(absent, growth, self.steps, self.step_number + 1)
        self.rounds += 1
        settler.launch(round, ((self.slots[number], grad) for number, grad in gradients.items()))
        exposed = []
        if self.inline or self.compiled:
            exposed = [self.slots[number] for number in gradients]
        else:
            for number, grad in gradients.items():
                if guard.can_protect(grad) and not round.reduction.aliases(number):
                    guard.protect(grad, self.slots[number])
                else:
                    exposed.append(self.slots[number])
        if absent:
            round.wait_for_roll_call()
            for number in absent:
                if round.present[number]:
                    self.slots[number].param.grad = gradients[number]
        if tuner.calibrating:
            round.wait_for_all()
            settler.clock()  # waits for the GPU
            tuner.wire.append(time.perf_counter() - started)
            tuner.effort.append(time.process_time() - used)
        tuner.count_round(clipped=self.clipped, step=self.step_number + 1)
        settler.settle(exposed)

    def _offer_rest(self, running: _Pass) -> tuple[dict[int, Tensor], set[int], dict[int, Tensor]]:
        """Every tensor of the round, those that stand in for no gradient, and late additions."""
        gradients, absent, growth = {}, set(), {}
        reduction = running.round.reduction
        for number in running.round.layout.slices_of:
            slot = self.slots[number]
            grad = slot.param.grad
            first, version = running.seen.get(number, (None, 0))
            if first is None:
                if grad is not None:
                    self._hooks.attach(number)
            elif number in running.grown:
                if grad is not None:
                    growth[number] = grad
                grad = slot.param.grad = first
            elif grad is not first or internals.version(first) != version:
                self._late.add(number)
                # Views of one tensor share a version, so only a lone gradient proves a change.
                if number in running.pushed and (
                    grad is not first or not reduction.aliases(number)
                ):
                    raise UsageError(
                        f"The gradient of {slot.name} was changed during backward, after it had "
                        "been sent.\nChange it in a hook on that parameter, or after backward()."
                    )
                grad = first if number in running.pushed else grad
            if grad is None:
                absent.add(number)
                grad = slot.spec.empty().zero_()
            gradients[number] = grad
        rest = [(n, grad) for n, grad in gradients.items() if n not in running.pushed]
        for number, grad in rest:
            self._check(self.slots[number], grad)
        reduction.offer(rest)
        return gradients, absent, growth

    def _check(self, slot: Slot, grad: Tensor) -> None:
        spec = slot.spec
        if grad.layout != torch.strided:
            self._fail(
                UsageError(
                    f"The gradient of {slot.name} is sparse. Pass sparse=False to its layer."
                )
            )
        if grad.dtype != spec.dtype or grad.shape != spec.shape or grad.device != spec.device:
            self._fail(
                UsageError(
                    f"Parameter {slot.name} was {spec.dtype} {spec.shape} on {spec.device} when "
                    f"the optimizer was wrapped, but its gradient is {grad.dtype} "
                    f"{tuple(grad.shape)} on {grad.device}.\nMove and cast the model before you "
                    "create the DistributedOptimizer."
                )
            )

    def _measure_forward(self) -> None:
        tuner, settler = self.tuner, self.settler
        stepped, self._stepped = self._stepped, False
        worked, self._worked = settler.working - self._worked, settler.working
        if tuner is None or not stepped or not self._times_hold(tuner):
            return
        forward = settler.clock() - settler.stepped_at
        tuner.forward.append(forward)
        tuner.update.append(worked)
        if not self.inline:
            for number, samples in tuner.needed.items():
                needed = self.slots[number].needed
                samples.append(forward if needed is None else needed)

    def _measure_backward(self, running: _Pass) -> None:
        tuner = running.tuner
        if self._times_hold(tuner):
            backward = self.settler.clock() - running.started
            tuner.backward.append(backward)
            if tuner.calibrating:
                used = (time.process_time() - running.used) / torch.get_num_threads()
                tuner.busy.append(used / max(backward, 1e-6))
            for number, samples in tuner.ready.items():
                late = number in self._late
                samples.append(backward if late else running.ready.get(number, backward))

    def _times_hold(self, tuner: Tuner) -> bool:
        """The host's clock says nothing of a GPU that it does not wait for."""
        return tuner.measuring and (self._gpu is None or self.settler.timed_device is not None)

    def _fail_unfinished(self) -> NoReturn:
        self._fail(
            GradwireError(
                "A backward pass stopped part of the way through, after some gradients had been "
                "sent, so the ranks can no longer agree.\nRestart from a checkpoint. To try a "
                "pass that may fail, run it inside optimizer.no_sync()."
            )
        )

    def _fail(self, error: GradwireError) -> NoReturn:
        self.link.fail(error)
        self.link.check()
        raise error
