"""The reducer: a round for each backward pass, whose gradients leave while that pass runs.

As with DDP, every gradient of the model is averaged, whichever optimizer it belongs to. So all
optimizers that share a parameter share one reducer. One round is in flight at a time.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, devices
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange
from gradwire.engine import causes, clock, guard, kept, notices, residuals
from gradwire.engine.batch_weights import COUNTED_LATE, BatchWeights
from gradwire.engine.buffers import Buffers
from gradwire.engine.causes import Cause
from gradwire.engine.collector import Collector
from gradwire.engine.compiling import CompilerWatch
from gradwire.engine.gates import Gates
from gradwire.engine.layout import Layout
from gradwire.engine.roll_call import Entry, Role, mean_weight
from gradwire.engine.round import Round
from gradwire.engine.routes.router import Router
from gradwire.engine.table import ParameterTable, Record
from gradwire.engine.timing import Timing
from gradwire.engine.tuner import Tuner
from gradwire.errors import UsageError
from gradwire.health.monitor import Monitor

#: For how many rounds the owners go on publishing norms, after the script last asked for one.
_NORM_ROUNDS = 100


class Reducer:
    """It lasts as long as its link. What must last longer is in `table`."""

    def __init__(
        self,
        table: ParameterTable,
        exchange: Exchange,
        modules: Sequence[nn.Module],
        priority: bool,
    ) -> None:
        self.table, self.exchange, self.link = table, exchange, exchange.link
        self._records, self._priority = table.records, priority
        params = [record.param for record in table.records]
        self._device = devices.home(record.spec.device for record in table.records)
        self.clock = clock.for_device(self.link, self._device)
        self.notices = notices.Notices(speaks=self.link.rank == 0, said=table.said)
        self.gates = Gates(self.clock, self.notices)
        self.router = Router(table.records, modules, exchange)
        senders, rank = [self.link.data], self.link.rank
        self.monitor = Monitor(table.named, modules, senders, rank, table.findings)
        self._buffers = Buffers(exchange)
        self.batch_weights = BatchWeights(params)
        #: False inside a DistributedOptimizer's `no_sync()`.
        self.syncing = True
        #: While DDP's class holds any of these, a pass is averaged only if a forward has armed it.
        self.wrapper_shares: weakref.WeakSet[object] = weakref.WeakSet()
        self.armed = False
        #: What to multiply the next round's averages by.
        self.factor = 1.0
        #: Called as each backward pass begins, when no update is pending.
        self.before_pass: Callable[[], None] = lambda: None
        #: Rounds closed, and the most steps that one optimizer has made.
        self.rounds = self.step_number = 0
        #: Calls of any DistributedOptimizer's `step` and `clip_grad_norm_`, which ranks compare.
        self.steps = self.clips = 0
        #: Whether the latest round's plan is inline.
        self.inline = False
        self._timing = Timing(exchange, table.records, self.clock, priority)
        self._arranged: Layout | None = None
        #: The round of the running backward pass, and the last one until it has been concluded.
        self._open: Round | None = None
        self._unconcluded: Round | None = None
        #: Gradients that have accumulated under `no_sync()`, or outside the plan.
        self._unsynced: set[int] = set()
        #: Until which round this rank wants norms, and whether any rank does.
        self._norms_until, self._norms_wanted = -1, False
        #: cuDNN makes these gradients as views of one buffer, which no guard could cover.
        recurrent = {id(p) for m in modules if isinstance(m, nn.RNNBase) for p in m.parameters()}
        self._recurrent = {table.by_id[key].index for key in recurrent & table.by_id.keys()}
        self._collector = Collector(params, self)
        # The link may close after this object is gone, so nothing here refers to it.
        aside: tuple[Callable[[], None], ...] = (
            self.gates.open_all,
            self.router.stop_listening,
            self.monitor.pause,
        )
        aside += (self._buffers.unwatch,)
        undo = ExitStack()
        undo.callback(guard.PATCH.hold())
        undo.callback(kept.PATCH.hold())
        kept.note_earlier_state_dicts(params)
        undo.callback(CompilerWatch(table, modules, self.gates, aside).close)
        for action in (self.gates.unwatch_all, *aside, self._collector.remove):
            undo.callback(action)
        self.link.parting = self._undo = undo.close
        self.listen()

    @property
    def tuner(self) -> Tuner | None:
        return self._timing.tuner

    @property
    def in_backward(self) -> bool:
        return self._collector.running

    @property
    def round(self) -> Round | None:
        """The latest round whose backward pass has ended."""
        return self.gates.round

    def before_backward(self) -> None:
        self.clock.note_training_thread()
        self.end_failed_pass()
        self.settle_all()
        self.before_pass()
        self.monitor.check_weights()
        if self.syncing and (self.armed or not self.wrapper_shares):
            with self.link.fatal():
                self._open_round()
        elif self.batch_weights.fresh or self.batch_weights.doubtful:
            self.batch_weights.begin()

    def before_gradient(self, index: int, grad: Tensor | None) -> Tensor | None:
        record, round = self._records[index], self._open
        bucket = None if round is None else round.bucket_of(index)
        if bucket is not None:
            bucket.before_gradient(record)
        elif grad is not None:
            self._unsynced.add(index)
        if grad is not None and index in self.gates.active:
            self.gates.judge(index, self.link)
        weighed = self.batch_weights.weigh(grad)
        if weighed is None and index in self._recurrent and grad is not None:
            weighed = (
                grad.clone() if grad.layout is torch.strided and compat.aliases(grad) else None
            )
        accumulated = None if round is None else grad if weighed is None else weighed
        self.router.linears.prove(record, grad, accumulated, self.batch_weights.factor)
        return weighed

    def after_gradient(self, index: int) -> None:
        record, round = self._records[index], self._open
        # Gradient mode is on only under create_graph=True.
        with compat.plain_modes() if torch.is_grad_enabled() else compat.unguarded():
            if round is not None and (grad := record.param.grad) is not None:
                self._timing.note_gradient(index)
                round.add(record, grad)

    def after_backward(self) -> None:
        if self._open is not None:
            self._close_round(self._open, Role.BACKWARD)

    def ensure_round(self, seen: int) -> Round:
        """Average now if no backward pass has done so since round `seen`, or since `no_sync()`."""
        self.clock.note_training_thread()
        self.link.check()
        self.end_failed_pass()
        if self.rounds == seen or self._unsynced:
            self.settle_all()
            with self.link.fatal():
                round = self._open_round()
            self._close_round(round, Role.IN_STEP)
        elif self.batch_weights.fresh:
            self.link.raise_everywhere(UsageError(COUNTED_LATE))
        assert self.round is not None
        with self.link.fatal(), compat.unguarded():
            self.round.check_nobody_missed_a_change()
        return self.round

    def join_round(self) -> None:
        """Take part in a round with zeros, for a rank that has run out of batches."""
        self.end_failed_pass()
        self.settle_all()
        grads = [record.param.grad for record in self._records]
        for record in self._records:
            record.param.grad = None
        with self.link.fatal():
            round = self._open_round()
        self._close_round(round, Role.JOINED)
        self.settle_all()
        for record, grad in zip(self._records, grads, strict=True):
            record.param.grad = grad

    def end_failed_pass(self) -> None:
        """If the last backward pass raised, finish its round. The roll call shows if all did."""
        round, self._open, tuner = self._open, None, self.tuner
        if round is not None and tuner is not None:
            with self.link.fatal(), compat.plain_modes():
                round.abandon(self._entry(tuner, Role.FAILED), "ended a failed backward pass")
                self.monitor.report(self.rounds, self.link.waited, ())
                residuals.clear(self._records)

    def follow_first(self, buffers: Iterable[Tensor | None], what: str) -> None:
        """Make some buffers rank 0's. This is a collective call."""
        self._buffers.follow_first(buffers, what, in_round=self._open is not None)

    def why_whole(self, optimizer: Optimizer) -> Cause | None:
        """Why the whole update must happen inside `step()`, if it must."""
        if not self._priority:
            return causes.NO_PRIORITY
        if self.round is None:
            return causes.UNAVERAGED
        return causes.INLINE if self.inline else causes.of_optimizer(optimizer)

    def count_step(self, number: int, *, by_closure: bool = False) -> None:
        self.batch_weights.reset()
        self.step_number = max(self.step_number, number)
        self.link.count_steps(self.step_number)
        self.notices.count_step(by_closure=by_closure)
        self._timing.note_step()
        self.monitor.after_step(number)

    def synchronize(self) -> None:
        """Settle everything and take the guards off the weights. Any thread may call it."""
        self.link.check()
        self.gates.open_all()

    def conclude(self) -> None:
        """Finish the last round, and learn from it. This is a collective call."""
        self.end_failed_pass()
        self.settle_all()
        round, self._unconcluded = self._unconcluded, None
        if round is not None:
            roll_call = round.wait_for_roll_call()
            self.router.learn(roll_call, round.routed, self.step_number + 1)
            self._norms_wanted = roll_call.wants_norms
            if round.norms_asked:
                self._norms_until = self.rounds + _NORM_ROUNDS
        self.monitor.review()

    def retire(self) -> None:
        """Finish what is pending, and leave the model as it was."""
        self.end_failed_pass()
        self.settle_all()
        self._undo()

    def give_up(self) -> list[Record]:
        """The same after the link has failed. Returns the weights whose update was dropped."""
        rounds, self._open = filter(None, (self.round, self._open)), None
        dropped = [record for round in rounds for record in round.give_up()]
        self._undo()
        self.exchange.drop_buffers()
        return dropped

    def forget_plans(self) -> None:
        """Residuals or routes are about to be loaded."""
        self.settle_all()
        self._unconcluded = self._arranged = None

    def listen(self) -> None:
        """Get the routes ready for the next forward."""
        router, tuner = self.router, self.tuner
        routed = router.shortcuts if tuner is None or self._arranged is None else tuner.routed
        router.listen(() if self.table.compiled else (*router.watched, *routed))

    def settle_all(self) -> None:
        """Apply what is pending. Unlike `synchronize`, it leaves the gates to be judged."""
        if (round := self.round) is not None:
            round.settle_all()
            self.gates.unwatch_all()
            if (overflowed := round.take_overflow()) is not None:
                # Such a step is void, and so is what the codec left out of it.
                residuals.clear(self._records, overflowed)

    def _open_round(self) -> Round:
        step, router = self.step_number + 1, self.router
        self.link.check()
        self.conclude()
        self.batch_weights.begin(partial(mean_weight, self.exchange, len(self._records), step))
        settled = self.tuner is not None and not (self.tuner.calibrating or self.inline)
        self.notices.count_round(self._arranged.nbytes if settled and self._arranged else 0)
        unsynced, self._unsynced = self._unsynced, set()
        tuner = self._timing.end_forward(self.gates.needed, unsynced)
        tuner.offer(router.shortcuts)
        if tuner.layout is not self._arranged:
            self.exchange.drop_buffers()
            residuals.arrange(tuner.layout, self.exchange)
            self._arranged = tuner.layout
        self.inline = tuner.plan.inline
        streams = not (self.inline or tuner.calibrating)
        self._buffers.before_round(overlaps=streams and self._priority)
        self._open = round = Round(
            self._records,
            self.exchange,
            self.clock,
            tuner.layout,
            {index: router.route(index) for index in tuner.routed},
            self.monitor.sample,
            device=self._device,
            # A watched gradient must stay this rank's own until its payload has been measured.
            held_back=router.watched if streams else None,
            publishing=streams and self._priority and self._norms_wanted,
        )
        if self.exchange.on_stream:
            # A collective may have to wait before the roll call has been sent.
            self.link.announce(Tag.ROLL_CALL, f"pushed for step {step}")
        self._timing.begin_backward()
        if self.inline and not (tuner.measuring or router.watched or self.gates.active):
            self._collector.skipped = tuner.layout.place_of if self.batch_weights.neutral else ()
        return round

    def _close_round(self, round: Round, role: Role) -> None:
        tuner, step = self.tuner, self.step_number + 1
        assert tuner is not None
        guarded = not self.inline
        with self.link.fatal(), compat.plain_modes():
            self._timing.end_backward(tuner)
            entry = self._entry(tuner, role)
            self.router.pack(round, entry)
            round.send_rest(entry, guarded=guarded)
            arrived = self._collector.arrived if role is Role.BACKWARD else ()
            entry.note_vitals(self.monitor.report(self.rounds, self.link.waited, arrived))
            round.call_roll(entry, f"pushed for step {step}", guarded=guarded)
            self.gates.round = self._unconcluded = round
            self._open, self.rounds, self.armed = None, self.rounds + 1, False
            self.monitor.expect(
                lambda: round.wait_for_roll_call().vitals, step, tuner.network_bound
            )
            if len(arrived) < len(tuner.indices):
                self._hook_new_nodes(set(tuner.indices.tolist()).difference(arrived))
            self._timing.report(tuner, round)
            tuner.count_round(clipped=self.rounds <= self._norms_until, step=step)
            self.listen()
            round.settle_exposed()
            factor, self.factor = self.factor, 1.0
            if factor != 1:
                round.scale(self._records, factor)
            if tuner.just_settled:
                self.notices.tell_plan(tuner)

    def _entry(self, tuner: Tuner, role: Role) -> Entry:
        calls = {"steps": self.steps, "clips": self.clips}
        wanted = self.rounds <= self._norms_until
        return Entry(len(self._records), tuner.indices, role, **calls, wants_norms=wanted)

    def _hook_new_nodes(self, silent: set[int]) -> None:
        """A gradient that no hook announced may have come through a node that is not hooked."""
        for index in silent:
            if self._records[index].param.grad is not None and index not in self.gates.active:
                self._collector.attach(index)
