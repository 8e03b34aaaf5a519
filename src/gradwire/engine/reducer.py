"""The reducer: a round for each backward pass, whose gradients leave while that pass runs.

As with DDP, every gradient of the model is averaged, whichever optimizer it belongs to. So all
optimizers that share a parameter share one reducer. One round is in flight at a time.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from gradwire import compat
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange
from gradwire.engine import guard, residuals
from gradwire.engine.batch_weights import BatchWeights
from gradwire.engine.clock import Clock
from gradwire.engine.collector import Collector
from gradwire.engine.compiling import CompilerWatch
from gradwire.engine.gates import Gates
from gradwire.engine.layout import Layout
from gradwire.engine.roll_call import Entry, mean_weight
from gradwire.engine.round import Round
from gradwire.engine.routes.router import Router
from gradwire.engine.table import ParameterTable
from gradwire.engine.tuner import Tuner
from gradwire.errors import GradwireError, UsageError
from gradwire.health.monitor import Monitor

_TUNERS_KEPT = 8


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
        self.clock = Clock(self.link)
        self.gates = Gates(self.clock)
        self.router = Router(table.records, modules, exchange)
        self.monitor = Monitor(table.named, modules, self.clock.now, self.link.rank, table.findings)
        self.batch_weights = BatchWeights(params)
        self.syncing, self.clipped = True, False
        #: Rounds closed, calls of any optimizer's `step()`, and the most that one has made.
        self.rounds = self.steps = self.step_number = 0
        self.tuner: Tuner | None = None
        #: Whether the latest round's plan is inline.
        self.inline = False
        self._tuners: dict[tuple[int, ...], Tuner] = {}
        self._arranged: Layout | None = None
        #: The round of the running backward pass, and the last one until it has been concluded.
        self._open: Round | None = None
        self._unconcluded: Round | None = None
        #: Gradients that have accumulated under `no_sync()`, or outside the plan.
        self._unsynced: set[int] = set()
        self._collector = Collector(params, self)
        self._gpu = next((param.device for param in params if param.is_cuda), None)
        self._stepped, self._worked = False, 0.0
        # The link may close after this object is gone, so nothing here refers to it.
        aside = self.gates.open_all, self.router.stop_listening, self.monitor.pause
        undo = ExitStack()
        undo.callback(guard.PATCH.hold())
        undo.callback(CompilerWatch(table, modules, aside).close)
        for action in (*aside, self._collector.remove):
            undo.callback(action)
        self.link.parting = self._undo = undo.close
        self.listen()

    @property
    def round(self) -> Round | None:
        """The latest round whose backward pass has ended."""
        return self.gates.round

    def before_backward(self) -> None:
        self.clock.note_training_thread()
        self._fail_if_unfinished()
        self._settle_all()
        if self.syncing:
            with self._fatal():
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
        accumulated = None if round is None else grad if weighed is None else weighed
        self.router.linears.prove(record, grad, accumulated, self.batch_weights.factor)
        return weighed

    def after_gradient(self, index: int) -> None:
        record, round = self._records[index], self._open
        # Gradient mode is on only under create_graph=True.
        with compat.plain_modes() if torch.is_grad_enabled() else compat.unguarded():
            if round is not None and (grad := record.param.grad) is not None:
                if self._ready is not None:
                    self._ready[index] = self.clock.now() - self._began[0]
                round.add(record, grad)

    def after_backward(self) -> None:
        if self._open is not None:
            self._close_round(self._open, in_step=False)

    def ensure_round(self, seen: int) -> Round:
        """Average now if no backward pass has done so since round `seen`, or since `no_sync()`."""
        self.clock.note_training_thread()
        self.link.check()
        self._fail_if_unfinished()
        if self.rounds == seen or self._unsynced:
            self._settle_all()
            with self._fatal():
                round = self._open_round()
            self._close_round(round, in_step=True)
        elif self.batch_weights.fresh:
            self.link.raise_everywhere(
                UsageError(
                    "set_batch_weight() came after backward(), when the gradients had left.\n"
                    "Call it before backward()."
                )
            )
        assert self.round is not None
        with self._fatal(), compat.unguarded():
            self.round.check_nobody_missed_a_change()
        return self.round

    def count_step(self, number: int) -> None:
        self.steps += 1
        self.batch_weights.reset()
        self.step_number = max(self.step_number, number)
        self.link.count_steps(self.step_number)
        self.clock.stepped_at, self._stepped = self.clock.now(), True
        if not self.table.compiled:
            self.monitor.after_step(number)

    def synchronize(self) -> None:
        """Settle everything and take all guards off. Any thread may call it."""
        self.link.check()
        if not self._collector.running and self.clock.in_training:
            self._fail_if_unfinished()
        self.gates.open_all()

    def conclude(self) -> None:
        """Finish the last round, and learn from it. This is a collective call."""
        self._settle_all()
        round, self._unconcluded = self._unconcluded, None
        if round is not None:
            self.router.learn(round.wait_for_roll_call(), round.routed, self.step_number + 1)
        self.monitor.review()

    def retire(self) -> None:
        """Finish what is pending, and leave the model as it was."""
        self._settle_all()
        self._undo()

    def forget_plans(self) -> None:
        """Residuals or routes are about to be loaded."""
        self._settle_all()
        self._unconcluded = self._arranged = None

    def listen(self) -> None:
        """Get the routes ready for the next forward."""
        router, tuner = self.router, self.tuner
        routed = router.shortcuts if tuner is None or self._arranged is None else tuner.routed
        router.listen(() if self.table.compiled else (*router.watched, *routed))

    def _settle_all(self) -> None:
        if (round := self.round) is not None:
            round.settle_all()
            if round.take_overflow():
                # The step is void, and so is what the codec left out of it.
                residuals.clear(self._records)

    def _open_round(self) -> Round:
        step, router = self.step_number + 1, self.router
        self.link.check()
        self.conclude()
        self.batch_weights.begin(partial(mean_weight, self.link, len(self._records), step))
        self._time_forward()
        self.tuner = tuner = self._find_tuner()
        tuner.offer(router.shortcuts)
        if tuner.layout is not self._arranged:
            residuals.arrange(tuner.layout, self.exchange)
            self._arranged = tuner.layout
        self.inline = tuner.plan.inline
        self.clock.timed_device = self._gpu if tuner.calibrating else None
        self._open = round = Round(
            self._records,
            self.exchange,
            self.clock,
            tuner.layout,
            {index: router.route(index) for index in tuner.routed},
            self.monitor.sample,
            # A watched gradient must stay this rank's own until its payload has been measured.
            held_back=None if self.inline or tuner.calibrating else router.watched,
            squares=self.clipped and not self.inline,
        )
        if self.exchange.on_stream:
            # A collective may have to wait before the roll call has been sent.
            self.link.announce(Tag.ROLL_CALL, f"pushed for step {step}")
        self._ready: dict[int, float] | None = {} if self._times_hold(tuner) else None
        self._began = self.clock.now(), time.process_time()
        if self.inline and not (tuner.measuring or router.watched or self.gates.active):
            self._collector.skipped = (
                tuner.layout.place_of if self.batch_weights.factor == 1 else ()
            )
        return round

    def _close_round(self, round: Round, *, in_step: bool) -> None:
        tuner, step = self.tuner, self.step_number + 1
        assert tuner is not None
        guarded = not (self.inline or self.table.compiled)
        with self._fatal(), compat.plain_modes():
            self._time_backward(tuner)
            started, used = time.perf_counter(), time.process_time()
            entry = Entry(len(self._records), tuner.indices, self.steps, in_step=in_step)
            self.router.pack(round, entry)
            round.send_rest(entry, guarded=guarded)
            arrived = () if in_step else self._collector.arrived
            entry.note_vitals(self.monitor.report(self.rounds, self.link.waited, arrived))
            round.call_roll(entry, f"pushed for step {step}", guarded=guarded)
            self.gates.round = self._unconcluded = round
            self._open, self.rounds = None, self.rounds + 1
            self.monitor.expect(
                lambda: round.wait_for_roll_call().vitals, step, tuner.network_bound
            )
            if len(arrived) < len(tuner.indices):
                self._hook_new_nodes(set(tuner.indices.tolist()).difference(arrived))
            if tuner.calibrating:
                round.wait(round.buckets)
                self.clock.now()  # waits for the GPU
                tuner.time_link(time.perf_counter() - started, time.process_time() - used)
            tuner.count_round(clipped=self.clipped, step=step)
            self.listen()
            round.settle_exposed()

    def _find_tuner(self) -> Tuner:
        with compat.unguarded():
            unsynced, self._unsynced = self._unsynced, set()
            key = tuple(
                [r.index for r in self._records if r.param.requires_grad or r.index in unsynced]
            )
        tuner = self._tuners.pop(key, None)
        self._tuners[key] = tuner or Tuner(self.exchange, self._records, key, self._priority)
        if len(self._tuners) > _TUNERS_KEPT:
            del self._tuners[next(iter(self._tuners))]
        return self._tuners[key]

    def _hook_new_nodes(self, silent: set[int]) -> None:
        """A gradient that no hook announced may have come through a node that is not hooked."""
        for index in silent:
            if self._records[index].param.grad is not None and index not in self.gates.active:
                self._collector.attach(index)

    def _time_forward(self) -> None:
        clock, tuner = self.clock, self.tuner
        stepped, self._stepped = self._stepped, False
        worked, self._worked = clock.worked - self._worked, clock.worked
        if tuner is not None and stepped and self._times_hold(tuner):
            tuner.time_forward(clock.now() - clock.stepped_at, worked, self.gates.needed)

    def _time_backward(self, tuner: Tuner) -> None:
        if self._ready is not None:
            ready = {
                index: at for index, at in self._ready.items() if not self._records[index].late
            }
            seconds, used = self.clock.now() - self._began[0], time.process_time() - self._began[1]
            tuner.time_backward(seconds, used, ready)

    def _times_hold(self, tuner: Tuner) -> bool:
        """The host's clock says nothing of a GPU that it does not wait for."""
        return tuner.measuring and (self._gpu is None or self.clock.timed_device is not None)

    def _fail_if_unfinished(self) -> None:
        if self._open is not None:
            self.link.raise_everywhere(
                GradwireError(
                    "A backward pass stopped part of the way through, after some gradients had "
                    "been sent, so the ranks can no longer agree.\nRestart from a checkpoint. To "
                    "try a pass that may fail, run it inside optimizer.no_sync()."
                )
            )

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """An error in this block leaves the ranks out of step, so it is raised on all of them."""
        try:
            yield
        except BaseException as error:
            self.link.fail(error)
            if isinstance(error, GradwireError):
                self.link.check()
            raise
