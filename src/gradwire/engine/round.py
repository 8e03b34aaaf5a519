"""A round: one averaging of the model's gradients, from backward until every bucket is done.

Buckets leave as they fill, in the belief that each gradient appears once. When backward ends, the
roll call shows what else must travel. A tensor with a route goes as payloads if every rank has
one. If not, it joins the repair: a second, exact exchange, which also carries any growth of
gradients that had left.

To settle a bucket is to wait until it has landed, and run its queued operations. Any thread may
do so. The wait holds no lock and changes nothing. The work that follows holds the guards' lock
and keeps signals back, so it happens whole or not at all.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from gradwire import compat, devices, signals
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange
from gradwire.engine import guard, norms, residuals
from gradwire.engine.bucket import Bucket, BucketPhase, DenseBucket, Observer, Operation, post
from gradwire.engine.clock import Clock
from gradwire.engine.gradients import GradientKeeper
from gradwire.engine.layout import Layout, describe
from gradwire.engine.notices import users_line
from gradwire.engine.roll_call import GREW, PRESENT, SPARSE, Entry, RollCall, form
from gradwire.engine.routes.route import Route, RoutedBucket
from gradwire.engine.table import Record
from gradwire.errors import GradwireError, UsageError
from gradwire.plan import planner


class Round:
    """Making one posts its transfers. `routes` has the tensors that are not in `layout`.

    If it is `publishing`, the owners publish each tensor's norm ahead of the gathers.
    """

    def __init__(
        self,
        table: Sequence[Record],
        exchange: Exchange,
        clock: Clock,
        layout: Layout,
        routes: Mapping[int, Route],
        observe: Observer,
        *,
        device: torch.device,
        held_back: Collection[int] | None,
        publishing: bool,
    ) -> None:
        self._table, self._exchange, self._clock, self._layout = table, exchange, clock, layout
        self._link, self._arrivals = exchange.link, deque[Bucket]()
        size = form(len(table)).itemsize
        self._call = collectives.AllGather(self._link, Tag.ROLL_CALL, size, torch.uint8)
        publishing = publishing and bool(layout.slices)
        self._norms = norms.Norms(exchange, layout, table) if publishing else None
        #: The gradients whose norms come from the owners' parts. Each keeps a guard until its step.
        self.watched = {*layout.place_of, *routes} if publishing else set()
        #: Whether the script has asked for a norm, and where it first waited for a gradient.
        self.norms_asked, self.read_at = False, ""
        inspect = self._norms.published.inspect if self._norms else None
        self.dense = post(
            layout, exchange, self._arrivals, observe, held_back=held_back, inspect=inspect
        )
        self.routed = {
            index: RoutedBucket(table[index], route, self._arrivals, observe)
            for index, route in routes.items()
        }
        self.buckets: list[Bucket] = [*self.dense, *self.routed.values()]
        self.roll_call: RollCall | None = None
        self._repair: list[DenseBucket] = []
        self._growth: dict[int, Tensor] = {}
        self._exposed: list[Bucket] = []
        self._landed: list[Bucket] = []
        #: The buckets that were settled only because they landed while another was awaited.
        self.unasked: set[Bucket] = set()
        #: The version of each gradient as it landed, if some rank took part from inside a step.
        self._versions: dict[int, int] = {}
        #: The stream of backward, on which all work on the gradients then runs.
        self._stream = devices.Stream.current(device)
        self._coded_totals: list[Tensor] = []
        self._working = self._checked = False

    @property
    def pending(self) -> bool:
        return any(bucket.phase is BucketPhase.PENDING for bucket in self.buckets)

    def bucket_of(self, index: int) -> Bucket | None:
        place = self._layout.place_of.get(index)
        return self.routed.get(index) if place is None else self.dense[place]

    def add(self, record: Record, grad: Tensor) -> None:
        """Take a gradient that has just been accumulated."""
        if (bucket := self.bucket_of(record.index)) is not None and bucket.add(record, grad):
            with compat.traced("push"):
                self._exchange.advance(busy=True)

    def send_rest(self, entry: Entry, *, guarded: bool) -> None:
        """Backward has ended. `guarded` says that the averages may land after it has returned."""
        with compat.traced("push"):
            for bucket in self.buckets:
                bucket.close(entry, guarded=guarded)
            self._exchange.advance()

    def call_roll(self, entry: Entry, what: str, *, guarded: bool) -> None:
        """Send the roll call, and guard the gradients."""
        self._stream = devices.Stream.current(self._stream.device)
        if self._exchange.on_stream:
            # A repair would be a collective call, and only this thread may make those.
            self._call.send(entry.message(), what)
            self._read_roll_call(self._call.result())
        else:
            self._call.send(entry.message(), what, then=self._read_on_stream)
        for bucket in self.buckets:
            sparse = bool(bucket.unsure) and self._place_unsure(bucket)
            with guard.lock:
                if sparse or not (guarded and bucket.protect(self._keeper_for)):
                    self._exposed.append(bucket)
        if guarded:
            guard.register(self)

    def settle_exposed(self) -> None:
        """Settle the buckets that have no guard, before backward returns."""
        self.settle(self._exposed)
        for record in (record for bucket in self._exposed for record in bucket.unsure):
            grad = record.param.grad
            if grad is not None and not grad.is_sparse and self._is_sparse(record):
                record.param.grad = grad.to_sparse(1)
        self.watch(self._exposed)

    def abandon(self, entry: Entry, what: str) -> None:
        """Backward has failed. See the transfers through, since peers have posted theirs."""
        for bucket in self.buckets:
            bucket.abandon()
        self._exchange.advance()
        self.call_roll(entry, what, guarded=False)
        self.wait(self.buckets)
        self._exchange.join_all()
        for bucket in self.buckets:
            bucket.release()

    def give_up(self) -> list[Record]:
        """The link has failed. Settle what has landed, and drop the rest with its operations.

        Returns the weights whose update was dropped.
        """
        with suppress(GradwireError):
            self.settle([bucket for bucket in self.buckets if self.has_landed([bucket])])
        with signals.Hold(), guard.lock, compat.plain_modes():
            operations = {each for bucket in self.buckets for each, _ in bucket.queue}
            for bucket in self.buckets:
                bucket.release()
            self.unwatch(self.watched)
            return [record for operation in operations for record in operation.cancel()]

    def watch(self, buckets: Iterable[Bucket]) -> None:
        """Put a guard on the watched gradients of settled buckets."""
        with guard.lock:
            for bucket in buckets if self.watched else ():
                for record in (r for r in bucket.records if r.index in self.watched):
                    if (grad := record.param.grad) is not None and guard.can_protect(grad):
                        guard.watch(grad, self._keeper_for(bucket, record))

    def unwatch(self, indices: Iterable[int], *, for_good: bool = True) -> None:
        """Take the guard off these gradients, as soon as they are settled."""
        with guard.lock, compat.unguarded():
            for index in self.watched.intersection(indices) if self.watched else ():
                keeper = guard.keeper_of(grad := self._table[index].param.grad)
                if isinstance(keeper, GradientKeeper) and keeper.bucket.phase is BucketPhase.DONE:
                    guard.release(grad, keeper)  # type: ignore[arg-type]
                if for_good:
                    self.watched.remove(index)

    def note_read(self) -> None:
        self.read_at = self.read_at or users_line()

    def squares(self, grads: Mapping[Record, Tensor]) -> Tensor:
        """Each gradient's sum of squares, as a vector. It waits for as little as it can."""
        records, known = list(grads), self._published_among(grads)
        buckets = [self.bucket_of(record.index) for record in records]
        with compat.unguarded():
            pairs = enumerate(zip(records, buckets, strict=True))
            here = [at for at, (r, b) in pairs if not (r in known and b and b.carries(r))]
        self.settle(filter(None, (buckets[at] for at in here)))
        with compat.plain_modes():
            measured = norms.squares([grads[records[at]] for at in here])
            if self._norms is None or not known:
                return measured
            return self._norms.answer(records, known, here, measured)

    def note_change(self, records: Iterable[Record], factor: float | Tensor | None) -> None:
        """Each gradient is multiplied by `factor`, or with None changed in some other way."""
        if self._norms is not None:
            self._norms.note_change(records, factor)

    def wait_for_roll_call(self) -> RollCall:
        self._clock.wait(lambda: self.roll_call is not None)
        assert self.roll_call is not None
        return self.roll_call

    def has_landed(self, buckets: Iterable[Bucket]) -> bool:
        """Whether settling these buckets would not wait."""
        return self.roll_call is not None and all(b.landed for b in (*self._repair, *buckets))

    def wait(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self._clock.wait(partial(self.has_landed, [bucket]))

    def settle_all(self) -> None:
        self.settle(self.buckets)

    def settle(self, buckets: Iterable[Bucket]) -> None:
        """Others with work queued are settled as they land, so no time goes into mere waiting."""
        wanted = deque(bucket for bucket in buckets if bucket.phase is BucketPhase.PENDING)
        if wanted and self._link.recoverable and self._exchange.on_stream:
            for bucket in (*self._repair, *wanted):
                bucket.confirm()
        while wanted:
            self._clock.wait(partial(self._has_work, wanted[0]))
            self._finish(wanted)
            while wanted and wanted[0].phase is BucketPhase.DONE:
                wanted.popleft()
        self._stream.join()

    def scale(self, records: Sequence[Record], factor: float | Tensor) -> None:
        """Multiply each `.grad`: now, or when its average has landed."""
        operation = Operation(lambda _, grads: devices.multiply(grads, factor))
        self.note_change(records, factor)
        with guard.lock:
            now = {}
            for record in records:
                bucket = self.bucket_of(record.index)
                if bucket is not None and bucket.carries(record):
                    bucket.enqueue(operation, record)
                elif record.param.grad is not None:
                    now[record] = record.param.grad
            if now:
                operation.run(list(now), list(now.values()))

    def check_nobody_missed_a_change(self) -> None:
        """A rank that skipped backward had no averages yet when the script changed them here.

        Only the first call checks, since that rank has joined the round by then.
        """
        checked, self._checked = self._checked, True
        for index, version in () if checked else list(self._versions.items()):
            record, roll_call = self._table[index], self.wait_for_roll_call()
            grad = record.param.grad
            if grad is None or (not grad.is_sparse and compat.version(grad) != version):
                raise UsageError(
                    f"Rank {roll_call.in_step[0]} made no backward pass, so it missed a change "
                    f"to the gradient of {record.name}, such as clipping.\n"
                    "Use optimizer.clip_grad_norm_(), or call backward() on every rank."
                )

    def take_overflow(self) -> Tensor | None:
        """Once: whether an average that came through the codec was not finite, if any came."""
        totals, self._coded_totals = self._coded_totals, []
        with compat.plain_modes():
            return ~torch.stack(totals).isfinite().all() if totals else None

    def _published_among(self, records: Iterable[Record]) -> set[Record]:
        """Those whose squares follow from the owners' numbers. Every rank finds the same."""
        if (ledger := self._norms) is None:
            return set()
        dense = self.watched.difference(self.routed, self.wait_for_roll_call().having(GREW))
        self._clock.wait(lambda: ledger.published.arrived)
        with compat.plain_modes():
            return ledger.known(record for record in records if record.index in dense)

    def _has_work(self, wanted: Bucket) -> bool:
        return self.has_landed(()) and (bool(self._arrivals) or wanted.landed)

    def _keeper_for(self, bucket: Bucket, record: Record) -> guard.Keeper:
        return GradientKeeper(self, bucket, record)

    def _is_sparse(self, record: Record) -> bool:
        roll_call = self.wait_for_roll_call()
        return roll_call.any_has(record.index, SPARSE) and roll_call.all_have(record.index, SPARSE)

    def _place_unsure(self, bucket: Bucket) -> bool:
        """Give a `.grad` to the tensors that lack a dense one here but have one on some rank.

        Returns whether any is sparse on every rank, and so ends up sparse.
        """
        for record in bucket.unsure:
            if self.wait_for_roll_call().any_has(record.index, PRESENT):
                record.param.grad = bucket.grads[record.index]
        return any(map(self._is_sparse, bucket.unsure))

    def _read_on_stream(self, rows: Tensor) -> None:
        """It runs on the control lane's thread, since peers need the payloads of an idle rank."""
        with self._stream.entered():
            self._read_roll_call(rows)

    def _read_roll_call(self, rows: Tensor) -> None:
        roll_call, exchange = RollCall(rows, self._table), self._exchange
        for index in roll_call.having(GREW):
            bucket = self.dense[self._layout.place_of[index]]
            own = bucket.growth.get(index)
            self._growth[index] = self._table[index].spec.empty().zero_() if own is None else own
        exact, gathers = dict(self._growth), []
        for index, routed in self.routed.items():
            if isinstance(way := routed.resolve(roll_call, self._link), Tensor):
                exact[index] = way
            elif way is not None:
                gathers.append(way)
        if gathers:
            collectives.start_gathers(self._link, gathers, self._layout.schedule.window)
        if exact:
            work = planner.Workload(tuple(describe(self._table[index]) for index in exact))
            schedule = planner.first_plan(work, exchange.topology.parties).schedule
            self._repair = post(
                Layout(schedule, self._table, exchange, lossy=False), exchange, deque()
            )
            for repair in self._repair:
                repair.send({record.index: exact[record.index] for record in repair.records})
            exchange.advance()
        self.roll_call = roll_call

    def _finish(self, wanted: Sequence[Bucket]) -> None:
        stream = self._stream.entered()
        with signals.Hold(), guard.lock, compat.plain_modes(), stream, self._clock.working():
            ready = self._take_ready(wanted)
            if self._working:
                self._link.raise_everywhere(GradwireError("An update stopped part of the way."))
            self._working = True
            try:
                with compat.traced("pull"):
                    self._unpack(ready)
                _run_operations(ready)
            except BaseException as error:
                self._link.fail(error)
                raise
            for bucket in ready:
                bucket.release(self.watched)
            self._working = False

    def _take_ready(self, wanted: Sequence[Bucket]) -> list[Bucket]:
        """The landed buckets that are wanted, or that have work queued."""
        self._landed += [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        # Finishing makes a stream wait for the bucket, so there only the wanted ones do.
        eager, needed = not self._exchange.on_stream, set(wanted)
        found = [b for b in self._landed if b in needed or (eager and b.queue)]
        if wanted[0].landed:
            found.append(wanted[0])
        ready = dict.fromkeys(bucket for bucket in found if bucket.phase is BucketPhase.PENDING)
        self._landed = [bucket for bucket in self._landed if bucket not in ready]
        self.unasked.update(ready.keys() - needed)
        return list(ready)

    def _unpack(self, buckets: Sequence[Bucket]) -> None:
        roll_call = self.wait_for_roll_call()
        repairs, self._repair = self._repair, []
        for bucket in (*repairs, *buckets):
            bucket.unpack()
        for repair in repairs:
            repair.release()
        for bucket in buckets:
            for index in self._growth.keys() & bucket.grads.keys():
                bucket.values(index).add_(self._growth.pop(index))
            unused = {r for r in bucket.unsure if not roll_call.any_has(r.index, PRESENT)}
            if isinstance(bucket, DenseBucket) and bucket.layout.coded:
                self._coded_totals += bucket.coded_totals
                for record in unused:
                    average = bucket.values(record.index)
                    residuals.give_back(record, average, bucket.layout, self._exchange)
            for record in bucket.records if roll_call.in_step else ():
                if record not in unused and not (grad := bucket.values(record.index)).is_sparse:
                    self._versions[record.index] = compat.version(grad)


def _run_operations(buckets: Sequence[Bucket]) -> None:
    """Each operation runs once for all the buckets, which lets it use foreach kernels."""
    work: dict[Operation, tuple[list[Record], list[Tensor]]] = {}
    for bucket in buckets:
        for operation, record in bucket.queue:
            records, grads = work.setdefault(operation, ([], []))
            records.append(record)
            grads.append(bucket.values(record.index))
    for operation in sorted(work, key=lambda operation: operation.order):
        operation.run(*work[operation])
