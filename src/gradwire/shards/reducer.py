"""The reducer under `shard`: a round for each backward pass, which has ended when that returns."""

import weakref
from collections import Counter
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gradwire import compat, devices
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.engine import guard, kept
from gradwire.engine.batch_weights import COUNTED_LATE, BatchWeights
from gradwire.engine.buffers import Buffers
from gradwire.engine.collector import Collector
from gradwire.engine.compiling import CompilerWatch
from gradwire.engine.roll_call import GREW, PRESENT, Entry, Role, RollCall, form, mean_weight
from gradwire.engine.table import Record
from gradwire.errors import UsageError
from gradwire.health.monitor import Monitor
from gradwire.shards import gradients
from gradwire.shards.gradients import ShardedGradient, gradient_of
from gradwire.shards.ledger import GradientShard, NormLedger
from gradwire.shards.model import Shards
from gradwire.shards.round import ShardRound

_CRAMPED_ROUNDS = 2


class ShardReducer:
    """All optimizers and DDP wrappers of the same parameters share one."""

    def __init__(self, shards: Shards, model: nn.Module) -> None:
        self.shards, self.link, self._records = shards, shards.link, shards.table.records
        self._modules = list(model.modules())
        self.buffers = Buffers(shards.exchange)
        #: False inside a DistributedOptimizer's `no_sync()`.
        self.syncing = True
        #: While DDP's class holds any of these, a pass is averaged only if a forward has armed it.
        self.wrappers: weakref.WeakSet[object] = weakref.WeakSet()
        self.armed = False
        #: Rounds closed, and the most steps that one optimizer has made.
        self.rounds = self.step_number = 0
        #: Calls of any DistributedOptimizer's `step` and `clip_grad_norm_`, which ranks compare.
        self.steps = self.clips = 0
        self._open: ShardRound | None = None
        #: How often the room for gradients that wait to leave has been doubled, and for how many
        #: rounds it has been too small.
        self._doublings = self._cramped = 0
        #: Whether any gradient has accumulated under `no_sync()`.
        self._unsynced = False
        #: How often each gradient has been accumulated in this pass, and in the last round's.
        self._arrivals, self._last_arrivals = Counter[int](), Counter[int]()
        #: While autograd accumulates a gradient: its stand-in.
        self._aside: dict[int, Tensor] = {}
        self._undo = undo = ExitStack()
        self._finalizer = weakref.finalize(self, _leave_model, undo, self._records)
        self._finalizer.atexit = False
        self.attach()

    @property
    def in_backward(self) -> bool:
        return self._collector.running

    def attach(self) -> None:
        """Hook the table's parameters, which may have grown."""
        self._undo.close()
        shards, table, undo = self.shards, self.shards.table, self._undo
        params = [record.param for record in self._records]
        self.batch_weights = BatchWeights(params)
        # Within a host, the cores set the link's pace, and rounding only gives them more to do.
        compressible = not (shards.exchange.one_host or shards.settings.narrow) and any(
            record.spec.dtype.itemsize > 2 for record in self._records
        )
        self.monitor = Monitor(
            table.named,
            self._modules,
            [self.link.data],
            self.link.rank,
            table.findings,
            compares=False,
            compressible=compressible,
        )
        self._collector = Collector(params, self)
        for patch in (guard.PATCH, kept.PATCH, gradients.PATCH):
            undo.callback(patch.hold())
        kept.note_earlier_state_dicts(params)
        aside = self.monitor.pause, self.buffers.unwatch
        watch = CompilerWatch(table, self._modules, shards.gates, (shards.gates.open_all, *aside))
        for action in (watch.close, *aside, self._collector.remove):
            undo.callback(action)

    def retire(self) -> None:
        self.end_failed_pass()
        self._finalizer()

    def before_backward(self) -> None:
        self.shards.clock.note_training_thread()
        self.end_failed_pass()
        self.shards.resident.settle_all()
        self._arrivals = Counter()
        syncs = self.syncing and (self.armed or not self.wrappers)
        self.shards.cache.step_follows = syncs
        if syncs:
            with self.link.fatal():
                self._open_round()
        elif self.batch_weights.fresh or self.batch_weights.doubtful:
            self.batch_weights.begin()

    def before_gradient(self, index: int, grad: Tensor | None) -> Tensor | None:
        param = self._records[index].param
        if grad is not None and index in self.shards.gates.active:
            self.shards.gates.judge(index, self.link)
        with compat.unguarded():
            if isinstance(stand_in := param.grad, ShardedGradient):
                self._aside[index], param.grad = stand_in, stand_in.gradient.local
                stand_in.gradient.local = None
        return self.batch_weights.weigh(grad)

    def after_gradient(self, index: int) -> None:
        record, round = self._records[index], self._open
        # Gradient mode is on only under create_graph=True.
        with compat.plain_modes() if torch.is_grad_enabled() else compat.unguarded():
            grad = record.param.grad
            self._put_back(index)
            if grad is None:
                return
            if round is None or record not in round.gradients:
                self._unsynced = True
                return
            with self.link.fatal():
                self._take(record, round.gradients[record])
                self.monitor.sample([record], [_sample(grad)], None)
                del grad
                self._arrivals[index] += 1
                # A weight in several reentrant checkpoints gets a gradient from each.
                if self._arrivals[index] >= self._last_arrivals[index]:
                    round.add(record, self._collector.expects)

    def after_backward(self) -> None:
        self.shards.cache.end_pass()
        if self._open is not None:
            self._close_round(self._open, Role.BACKWARD)

    def ensure_round(self, seen: int) -> None:
        """Average now if no backward pass has done so since round `seen`, or since `no_sync()`."""
        self.shards.clock.note_training_thread()
        self.link.check()
        self.end_failed_pass()
        if self.rounds == seen or self._unsynced:
            self.shards.resident.settle_all()
            with self.link.fatal():
                round = self._open_round()
            self._close_round(round, Role.IN_STEP)
        elif self.batch_weights.fresh:
            self.link.raise_everywhere(UsageError(COUNTED_LATE))

    def refuse_unaveraged(self) -> None:
        """DDP would let each rank step on its own gradients, but here a weight has one owner."""
        with compat.unguarded():
            grads = (record.param.grad for record in self._records if self._unsynced)
            if any(map(_is_unaveraged, grads)):
                raise UsageError(
                    "step() came after a backward pass that was not averaged, and shard cannot "
                    "give each rank its own weights.\nRun the last pass before step() through "
                    "the wrapper, outside no_sync()."
                )

    def end_failed_pass(self) -> None:
        """If the last backward pass raised, finish its round and drop its gradients."""
        with compat.plain_modes():
            for index in list(self._aside):
                self._put_back(index)
        if self._open is not None:
            self._close_round(self._open, Role.FAILED)

    def count_step(self, number: int) -> None:
        self.batch_weights.reset()
        self.step_number = max(self.step_number, number)
        self.link.count_steps(self.step_number)
        self.shards.notices.count_step(by_closure=False)
        self.monitor.after_step(number)

    def follow_first(self, buffers: list[Tensor | None], what: str) -> None:
        """Make some buffers rank 0's. This is a collective call."""
        self.buffers.follow_first(buffers, what, in_round=self._open is not None)

    def _put_back(self, index: int) -> None:
        if (stand_in := self._aside.pop(index, None)) is not None:
            param = self._records[index].param
            assert isinstance(stand_in, ShardedGradient)
            stand_in.gradient.local, param.grad = param.grad, stand_in

    def _take(self, record: Record, gradient: GradientShard) -> None:
        """Move a whole `.grad` behind a stand-in."""
        if (grad := record.param.grad) is not None and not isinstance(grad, ShardedGradient):
            if not record.spec.fits(grad):
                raise self.shards.misfit(record, grad)
            gradient.local, record.param.grad = grad, ShardedGradient.of(gradient)

    def _open_round(self) -> ShardRound:
        shards, step = self.shards, self.step_number + 1
        self.link.check()
        with compat.unguarded():
            trained = [record for record in self._records if record.param.requires_grad]
        if not self.rounds:
            shards.check_initialized()
        self.monitor.review()
        self.batch_weights.begin(partial(mean_weight, shards.exchange, len(self._records), step))
        shards.notices.count_round(sum(record.spec.nbytes for record in trained))
        self.buffers.before_round(overlaps=bool(self.wrappers) and shards.settings.priority)
        with compat.plain_modes():
            found = {
                record: gradient_of(record.param) or GradientShard(record) for record in trained
            }
            for record, gradient in found.items():
                gradient.ledger = None
                self._take(record, gradient)
            self._open = ShardRound(
                shards.exchange, shards.map, found, shards.settings.narrow, self._doublings
            )
        # Backward may have to wait for a peer before the roll call has been sent.
        self.link.announce(Tag.ROLL_CALL, f"pushed for step {step}")
        self._unsynced = False
        return self._open

    def _close_round(self, round: ShardRound, role: Role) -> None:
        shards, step, tensors = self.shards, self.step_number + 1, len(self._records)
        self._open, self.armed, what = None, False, f"pushed for step {step}"
        with self.link.fatal(), compat.plain_modes():
            roll = collectives.AllGather(
                self.link, Tag.ROLL_CALL, form(tensors).itemsize, torch.uint8
            )
            order = collectives.AllGather(self.link, Tag.PROFILE, tensors, torch.int32)
            self._cramped = (self._cramped + 1) * round.wants_more_room
            if self._cramped == _CRAMPED_ROUNDS:
                self._doublings, self._cramped = self._doublings + 1, 0
            round.send_rest()
            arrived = self._collector.arrived if role is Role.BACKWARD else []
            entry = self._entry(round, role)
            entry.note_vitals(self.monitor.report(self.rounds, self.link.waited, arrived))
            roll.send(entry.message(), what)
            places = np.full(tensors, -1, np.int32)
            places[arrived] = np.arange(len(arrived))
            order.send(torch.from_numpy(places), what)
            roll_call = RollCall(roll.result(), self._records)
            round.finish()
            if late := [self._records[index] for index in roll_call.having(GREW)]:
                again = {record: round.gradients[record] for record in late}
                repair = ShardRound(shards.exchange, shards.map, again, shards.settings.narrow)
                repair.send_rest()
                repair.finish()
            shards.map.reorder(order.result()[0].tolist())
            self._publish(round, None if role is Role.FAILED else roll_call)
            self._last_arrivals = self._arrivals
            self.rounds += role is not Role.FAILED
            self.monitor.expect(lambda: roll_call.vitals, step, None)

    def _entry(self, round: ShardRound, role: Role) -> Entry:
        trained = np.array([record.index for record in round.gradients], np.intp)
        entry = Entry(len(self._records), trained, role, steps=self.steps, clips=self.clips)
        for record, gradient in round.gradients.items():
            if gradient.local is not None:
                entry.note_growth(record.index)
            elif record not in round.present:
                entry.note_not_dense(record.index, sparse=False)
        return entry

    def _publish(self, round: ShardRound, roll_call: RollCall | None) -> None:
        """Give a `.grad` to each parameter that has a gradient on some rank."""
        for record, gradient in round.gradients.items():
            if roll_call is None:
                record.param.grad = None
            elif record.param.grad is None and roll_call.any_has(record.index, PRESENT):
                record.param.grad = ShardedGradient.of(gradient)
        ledger = NormLedger(
            self.shards.exchange, list(round.gradients.values()), len(self._records)
        )
        for gradient in round.gradients.values():
            gradient.ledger = ledger


def _leave_model(undo: ExitStack, records: list[Record]) -> None:
    undo.close()
    for record in records:
        if gradient_of(record.param) is not None:
            record.param.grad = None


def _is_unaveraged(grad: Tensor | None) -> bool:
    return (grad.gradient.local if isinstance(grad, ShardedGradient) else grad) is not None


def _sample(grad: Tensor) -> Tensor:
    """On a GPU, the live checks would keep each gradient until backward ends."""
    if grad.layout is torch.strided and devices.has_streams(grad.device):
        return grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32))
    return grad
