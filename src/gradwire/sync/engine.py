"""Averages a model's gradients: a round for each backward pass, pushed while that pass runs.

As with DDP, every gradient of the model is averaged, whichever optimizer it belongs to. So all
optimizers that share a parameter share one engine. One round is in flight at a time.
"""

import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.channel import Tag
from gradwire.comm.transport import Transport
from gradwire.errors import GradwireError, UsageError
from gradwire.health import remedies
from gradwire.health.judge import Judge
from gradwire.health.probe import GAP_EVERY, Probe
from gradwire.sync import guard
from gradwire.sync.backward import EndOfBackward, Hooks
from gradwire.sync.passes import Pass
from gradwire.sync.roll import PRESENT, SPARSE, mean_weight
from gradwire.sync.round import Round
from gradwire.sync.router import Router
from gradwire.sync.settler import Settler, Slot
from gradwire.sync.tuner import Tuner
from gradwire.sync.weights import Weights

_TUNERS_KEPT = 8


class Engine:
    """`sparse` gives the places in `named` of the parameters that will have sparse gradients."""

    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        transport: Transport,
        *,
        priority: bool,
        sparse: Collection[int],
    ) -> None:
        self.transport, self.link, self._priority = transport, transport.link, priority
        self.settler = Settler(transport)
        self.slots = [Slot(number, *pair, self.settler) for number, pair in enumerate(named)]
        self.slot_of = {id(slot.param): slot for slot in self.slots}
        self.weights = Weights(slot.param for slot in self.slots)
        self.router = Router(self.slots, transport, sparse)
        self.probe = Probe([slot.param for slot in self.slots], self.settler.clock)
        self.judge = Judge(named, self.link.rank)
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
        self._pass: Pass | None = None
        #: The last round, until the router has learnt from it.
        self._unread: Round | None = None
        #: The last round and its step, until the checks have read it.
        self._unjudged: tuple[Round, int] | None = None
        self._unsynced: set[int] = set()
        self._late: set[int] = set()
        self._checked = 0
        self._worked = 0.0
        self._stepped = False
        self._hooks = Hooks([slot.param for slot in self.slots], self)

    def before_gradient(self, number: int, grad: Tensor | None) -> Tensor | None:
        slot, running = self.slots[number], self._pass
        self.settler.settle_all()
        if grad is not None:
            self._judge_reads(slot)
        if running is not None:
            if running.end is not None and running.end() is None:
                self._fail_unfinished()
            running.before_gradient(number)
        elif self.syncing:
            self._pass = self._open()
            self._pass.end = weakref.ref(EndOfBackward(self._close))
        elif self.weights.fresh or self.weights.doubtful:
            self.weights.begin()
        weighed = self.weights.weigh(grad)
        kept = None if self._pass is None else grad if weighed is None else weighed
        self.router.linears.prove(number, slot.param, grad, kept, self.weights.factor)
        return weighed

    def after_gradient(self, number: int) -> None:
        running = self._pass
        with compat.unguarded():
            grad = self.slots[number].param.grad
            if grad is None:
                return
            if running is None or number not in running.tuner.ready:
                self._unsynced.add(number)
            else:
                running.after_gradient(number, grad)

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
        else:
            self._check_skipped_backward()
        self._checked = self.rounds

    def _check_skipped_backward(self) -> None:
        """A rank that skipped backward had no averages yet when the script changed them here."""
        round = self.settler.round
        if self._checked == self.rounds or round is None or round.roll is None:
            return
        with compat.unguarded():
            for number, version in round.versions.items():
                grad = self.slots[number].param.grad
                if grad is None or (not grad.is_sparse and compat.version(grad) != version):
                    self._fail(
                        UsageError(
                            f"Rank {round.roll.in_step[0]} made no backward pass, so it missed a "
                            f"change to the gradient of {self._names[number]}, such as clipping.\n"
                            "Use optimizer.clip_grad_norm_(), or call backward() on every rank."
                        )
                    )

    def count_step(self, number: int) -> None:
        self.steps += 1
        self.weights.reset()
        self.step_number = max(self.step_number, number)
        self.link.count_steps(self.step_number)
        self.settler.stepped_at = self.settler.clock()
        self._stepped = True
        if number % GAP_EVERY == 0 and not self.compiled:
            self.probe.gap.start()

    def synchronize(self) -> None:
        """Settle everything and take all guards off."""
        self.settler.settle_all()
        for slot in self.slots:
            guard.release(slot.param)

    def conclude(self) -> None:
        """Finish the last round, and learn from it. This is a collective call."""
        self.settler.settle_all()
        round, self._unread = self._unread, None
        if round is not None:
            roll = round.wait_for_roll_call()
            self.router.learn(roll, round.routes, self.step_number + 1)
        with compat.unguarded():
            self.review()

    def review(self) -> None:
        """Have the live checks catch up. One rank may call it alone."""
        unjudged, self._unjudged = self._unjudged, None
        if unjudged is not None:
            ranks = unjudged[0].wait_for_roll_call().vitals
            step = unjudged[1] - (self.rounds - 1 - ranks[0].round)
            self.judge.hear(
                ranks, step, partial(remedies.network_bound, self.tuner, self.transport)
            )
        self.judge.confirm()

    def load_routes(self, state: Mapping[str, Any]) -> None:
        self._unread = None
        self.router.load(state)
        self.router.listen(self.router.watched, self.router.shortcuts, compiled=self.compiled)

    def note_compiler(self) -> None:
        """A guard or a hook would break a compiled graph."""
        self.compiled = True
        self.probe.gap.stop()
        self.router.linears.listen({})
        self.synchronize()

    def retire(self) -> None:
        self.synchronize()
        self._hooks.remove()
        self.probe.gap.stop()
        self.router.linears.listen({})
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

    def _open(self) -> Pass:
        self.link.check()
        self.conclude()
        self.weights.begin(partial(mean_weight, self.link, len(self.slots), self.step_number + 1))
        with compat.unguarded():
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
            tuner.offer(self.router.shortcuts)
            routes = {number: self.router.route(number) for number in tuner.routed}
            self.inline = tuner.plan.inline
            self.settler.timed_device = self._gpu if tuner.calibrating else None
            norms = self.clipped and not self.inline
            round = Round(self.transport, tuner.layout, routes, self._names, norms=norms)
        if self.transport.collective:
            # A collective may have to wait before the roll call has been sent.
            self.link.announce(Tag.ROLL_CALL, f"pushed for step {self.step_number + 1}")
        return Pass(round, tuner, self.router, self.slots, self._late, self.probe)

    def _close(self) -> None:
        running, self._pass = self._pass, None
        assert running is not None
        try:
            with compat.plain_modes():
                self._finish_round(running)
        except GradwireError as error:
            self.link.fail(error)
            raise

    def _finish_round(self, running: Pass) -> None:
        round, tuner, settler = running.round, running.tuner, self.settler
        self._measure_backward(running)
        started, used = time.perf_counter(), time.process_time()
        gradients, unsure, rest = running.finish(self._hooks, self.steps)
        rest.answer.report(self.probe.take(self.rounds, self.link.waited))
        round.close(rest, self.step_number + 1)
        self.rounds += 1
        self._unread, self._unjudged = round, (round, self.step_number + 1)
        sparse = self._place(round, unsure, gradients) if unsure else []
        settler.launch(round, ((self.slots[number], grad) for number, grad in gradients.items()))
        exposed = []
        for number, grad in gradients.items():
            bare = self.inline or self.compiled or number in sparse or not guard.can_protect(grad)
            if bare or round.aliases(number, grad):
                exposed.append(self.slots[number])
            else:
                guard.protect(grad, self.slots[number])
        if tuner.calibrating:
            round.wait_for_all()
            settler.clock()  # waits for the GPU
            tuner.wire.append(time.perf_counter() - started)
            tuner.effort.append(time.process_time() - used)
        tuner.count_round(clipped=self.clipped, step=self.step_number + 1)
        self.router.listen(tuner.ready, tuner.routed, compiled=self.compiled)
        settler.settle(exposed)
        for number in sparse:
            if not gradients[number].is_sparse:
                self.slots[number].param.grad = gradients[number].to_sparse(1)

    def _place(self, round: Round, unsure: list[int], gradients: dict[int, Tensor]) -> list[int]:
        """Give a `.grad` to the tensors that lack a dense one here but have one on some rank.

        Returns those that are sparse on every rank, and so end up sparse.
        """
        roll = round.wait_for_roll_call()
        present = [number for number in unsure if roll.flags[number] & PRESENT]
        for number in present:
            if number in round.routes:
                gradients[number] = round.targets[number]
            self.slots[number].param.grad = gradients[number]
        return [number for number in present if roll.all_have(number, SPARSE)]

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

    def _measure_backward(self, running: Pass) -> None:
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
