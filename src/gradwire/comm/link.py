"""This rank's connections to its peers, and the one way in which gradwire waits for them.

Gradients travel on one channel and small messages on another, so that a norm never queues behind
gradients in a socket. The caller's thread never waits inside Gloo. It waits in `Link.wait`, where
signals, deadlines and news of a dead peer can reach it.
"""

import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from gradwire import compat, devices, signals, timeline
from gradwire.comm.channel import Channel, ConnectionLost, Tag, hang_up
from gradwire.comm.lane import Lane, Task
from gradwire.comm.liveness import Liveness
from gradwire.compat import dispatch
from gradwire.errors import GradwireError, PeerError, UsageError

#: Seconds: between a waiting thread's looks at the peers, before it asks them, and between asks.
_TICK, _FIRST_QUESTION, _BETWEEN_QUESTIONS = 0.25, 0.5, 1.0
_BACKEND_MARGIN = 10.0
_EVENT_PAUSE = 1e-4
_FORKED = (
    "A forked process cannot wait for other ranks.\nCall optimizer.synchronize() before the fork, "
    'and train in the parent. With shard="weights", give the child a copy.deepcopy() of the model.'
)

T = TypeVar("T")


class Link:
    """Channels, lanes and failure handling for one group of ranks. All share its `name`."""

    def __init__(self, name: str, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.name, self.rank, self.size, self.timeout = name, rank, size, timeout
        with _background():
            self.data = Channel(dist.PrefixStore("data", store), rank, size, timeout, bulk=True)
            self.control = Channel(dist.PrefixStore("control", store), rank, size, timeout)
        #: Whether training goes on after a fault, so that nothing may use a transfer's result
        #: before the host knows that it is whole.
        self.recoverable = False
        #: Seconds for which the training thread has waited.
        self.waited = 0.0
        #: A context around each such wait, which adds to `waited`. A GPU's clock replaces it.
        self.waiting: Callable[[], AbstractContextManager[object]] = self._host_waiting
        #: The threads on which the link's error has been raised.
        self.told: set[int] = set()
        self.before_abort: Callable[[], None] = lambda: None
        #: What to do before closing, while the peers can still be reached.
        self.parting: Callable[[], None] | None = None
        #: The links among the same ranks, which all fail when one finds a rank silent.
        self.siblings: weakref.WeakSet[Link] = weakref.WeakSet()
        self._services: list[tuple[threading.Thread, Callable[[], None] | None]] = []
        # A forked child shares the sockets, and anything that it sent would corrupt them.
        self._store, self._pid = store, os.getpid()
        self._groups: dict[dist.ProcessGroup, str] = {}
        self._lanes: dict[str, Lane] = {}
        self._lock = threading.RLock()
        #: The queue on which each waiting thread sleeps, and what it waits for.
        self._waiters: dict[SimpleQueue[None], Callable[[], object]] = {}
        self._progress_at = time.monotonic()
        self._unfinished = 0
        self._fault: BaseException | None = None
        self._error: GradwireError | None = None
        self._liveness = Liveness(self.control, rank, self._wake_all)

    def open_group(
        self, backend: str, name: str, ranks: Sequence[int], device: torch.device
    ) -> dist.ProcessGroup:
        """A group of some `ranks`, apart from the user's, whose calls never queue behind ours."""
        store = dist.PrefixStore(f"group/{name}/{ranks[0]}", self._store)
        # The backend's own deadline must come after the link's, which can name a rank.
        place, timeout = (ranks.index(self.rank), len(ranks)), self.timeout + _BACKEND_MARGIN
        made = aside(partial(compat.private_group, backend, device, store, *place, timeout))
        made.add_done_callback(lambda _: self.note_progress())
        self.wait(made.done)
        if (error := made.exception()) is not None:
            self.raise_everywhere(ConnectionLost(None, error))
        self._groups[made.result()] = backend
        return made.result()

    def abort_groups(self) -> None:
        """End the collectives that a failed peer will never finish."""
        with self._lock:
            groups, self._groups = self._groups, {}
        if groups:
            self.before_abort()
        for group, backend in groups.items():
            group.abort()
            if backend == "gloo":
                hang_up(group)

    def lane(self, name: str) -> Lane:
        with self._lock:
            if name not in self._lanes:
                with _background():
                    self._lanes[name] = Lane(name, self._task_finished, self.fail)
            return self._lanes[name]

    def submit(self, lane: str, tasks: Sequence[Task], window: int = 0) -> None:
        with self._lock:
            self._unfinished += len(tasks)
        self.lane(lane).submit(tasks, window)

    def serve(self, job: Callable[[], None], stop: Callable[[], None] | None = None) -> None:
        """Run `job` on a thread until the link closes, which calls `stop`."""

        def run() -> None:
            try:
                with compat.unguarded(), torch.no_grad():
                    job()
            except BaseException as error:
                self.fail(error)

        thread = threading.Thread(target=run, name="gradwire-service", daemon=True)
        self._services.append((thread, stop))
        thread.start()

    def note_progress(self) -> None:
        """Something has arrived. This wakes the threads that waited for it."""
        self._progress_at = time.monotonic()
        for bell, done in self._waiters.copy().items():
            if done():
                bell.put(None)

    def announce(self, kind: Tag, what: str) -> None:
        """Count a call that all ranks make, once its tasks are submitted.

        `what` completes "Rank 1 has not ...", for the error if a peer never makes the call.
        """
        with self._lock:
            self._liveness.count_call(kind, what)
            self._publish()

    def count_steps(self, steps: int) -> None:
        with self._lock:
            self._liveness.publish(self._liveness.status._replace(steps=steps))

    def fail(self, fault: BaseException) -> None:
        """Record the first fault, from any thread. Every later wait raises it."""
        with self._lock:
            self._fault = self._fault or fault
        self._wake_all()

    def check(self) -> None:
        """Raise the recorded fault, if there is one."""
        if self._fault is None:
            return
        if self._error is None:
            self._error = self._explain(self._fault)
            text = str(self._error)
            own = not isinstance(self._error, PeerError)
            self._say_goodbye(f"Rank {self.rank} stopped: {text}" if own else text)
        self.told.add(threading.get_ident())
        cause = None if isinstance(self._fault, GradwireError) else self._fault
        raise type(self._error)(*self._error.args) from cause

    def raise_everywhere(self, error: BaseException) -> NoReturn:
        """Raise an error after which the ranks cannot go on, and have the peers quote it."""
        self.fail(error)
        self.check()
        raise error

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """An error in this block leaves the ranks out of step, so it is raised on all of them."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            if isinstance(error, GradwireError):
                self.check()
            raise

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Around direct use of a channel: explain a lost connection as a wait would."""
        try:
            yield
        except ConnectionLost as fault:
            self.raise_everywhere(fault)

    def wait(self, done: Callable[[], object], *, counted: bool = True) -> None:
        """Block until `done()`, a fault, or `timeout` seconds in which nothing arrives.

        Any thread may call `done`. No lock is held meanwhile, so a signal handler may wait too.
        """
        if done():
            return
        self.refuse_fork()
        bell, started = SimpleQueue[None](), time.monotonic()
        try:
            self._waiters[bell] = done
            with compat.traced("wait"), self.waiting() if counted else nullcontext():
                self._sleep(bell, done, started)
        finally:
            self._waiters.pop(bell, None)
        if not done():
            self.check()

    def refuse_fork(self) -> None:
        """Fail the link if this is a forked child."""
        if os.getpid() != self._pid:
            self.fail(UsageError(_FORKED))

    def join(self, event: devices.Event) -> None:
        """Make the caller's stream wait for a transfer on another. The host goes on."""
        if not event.done:
            with self.waiting():
                event.join()

    def confirm(self, event: devices.Event) -> None:
        """If the link is recoverable, wait on the host until a collective has ended well."""
        if not self.recoverable:
            return
        if not event.done:
            with self.waiting():
                while not event.done and self._fault is None:
                    time.sleep(_EVENT_PAUSE)
        # A collective also ends when it is aborted.
        self.check()

    def abandon(self, reason: str) -> None:
        """Stop waiting for the peers, and tell them why."""
        self.fail(PeerError(reason))
        self._say_goodbye(reason)

    def close(self) -> None:
        """Deliver what the peers still need from this rank, then end all threads."""
        parting, self.parting = self.parting, None
        if parting is not None:
            with suppress(GradwireError):
                parting()
        self._drain(time.monotonic() + self.timeout)
        # NCCL's shutdown waits for work in flight, which a failed peer never finishes.
        if self._fault is not None:
            self.abort_groups()
        for group in self._groups:
            group.shutdown()
        self._say_goodbye("")
        # Closing resets the connections, which may discard a goodbye that is still unread.
        poll(lambda: all(peer.gone for peer in self._liveness.peers), 0.1)
        self.fail(GradwireError("This optimizer or store has been closed."))
        for lane in self._lanes.values():
            lane.stop()
        for stop in filter(None, (stop for _, stop in self._services)):
            stop()
        self.data.hang_up()
        self.control.hang_up()
        # A thread that wakes while the interpreter shuts down aborts the process.
        deadline = time.monotonic() + 2.0
        threads = [lane.thread for lane in self._lanes.values()] + self._liveness.threads
        for thread in [*threads, *(thread for thread, _ in self._services)]:
            thread.join(max(0.0, deadline - time.monotonic()))
        # Gloo's threads and sockets last as long as anything refers to its contexts.
        self._groups.clear()
        self._liveness.forget_messages()
        for lane in self._lanes.values():
            lane.forget_tasks()
        if isinstance(self._fault, ConnectionLost):
            # A peer hung up first, and the frames that noticed it hold posted receives.
            traceback.clear_frames(self._fault.__traceback__)
        self.data.close()
        self.control.close()

    @contextmanager
    def _host_waiting(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            with timeline.during(timeline.Phase.WAIT):
                yield
        finally:
            self.waited += time.monotonic() - started

    def _sleep(self, bell: SimpleQueue[None], done: Callable[[], object], started: float) -> None:
        liveness = self._liveness
        ask_at, before = started + min(_FIRST_QUESTION, self.timeout / 2), started
        while not done() and self._fault is None:
            now = time.monotonic()
            if now - before > 2 * _BETWEEN_QUESTIONS:
                liveness.restart_silence()
            if (reason := self._why_hopeless(now - max(started, self._progress_at))) is not None:
                silent = any(peer.silent for peer in liveness.peers)
                for link in (self, *(self.siblings if silent else ())):
                    link.fail(PeerError(reason))
                return
            if now >= ask_at:
                liveness.ask()
                ask_at = now + _BETWEEN_QUESTIONS
            before = now
            with suppress(Empty):
                bell.get(timeout=min(_TICK, self.timeout / 2))
            if now > started + _TICK:
                with dispatch.all_guards_on():
                    signals.deliver()

    def _why_hopeless(self, idle: float) -> str | None:
        liveness = self._liveness
        # A peer that left in order has delivered all that its own calls promised.
        if any(
            peer.gone and (peer.left_at is None or peer.status.error or idle > _FIRST_QUESTION)
            for peer in liveness.peers
        ):
            return liveness.departure()
        if idle > _FIRST_QUESTION and (mismatch := liveness.mismatch()):
            return mismatch
        return liveness.stall(idle) if idle >= self.timeout else None

    def _explain(self, fault: BaseException) -> GradwireError:
        if isinstance(fault, ConnectionLost):
            # The control channel tells a moment later whether the peer died, failed or left.
            poll(lambda: any(peer.gone for peer in self._liveness.peers), 1.0)
            whom = "a peer" if fault.peer is None else f"rank {fault.peer}"
            return PeerError(
                self._liveness.departure() or f"The connection to {whom} broke: {fault}"
            )
        if isinstance(fault, GradwireError):
            return fault
        return GradwireError(f"Step {self._liveness.status.steps + 1} failed: {fault!r}")

    def _drain(self, deadline: float) -> None:
        """Wait until each peer has completed this rank's calls, has gone past them, or is gone."""
        liveness, pause = self._liveness, 0.005
        peers, calls = liveness.peers, liveness.status.calls
        while time.monotonic() < deadline and self._fault is None:
            if any(peer.lost_at or peer.status.error for peer in peers) or liveness.mismatch():
                return
            needy = any(not p.gone and p.status.completed < calls >= p.status.calls for p in peers)
            never = any(peer.gone and peer.status.completed < calls for peer in peers)
            if not needy and (liveness.status.completed == calls or never):
                return
            liveness.ask()
            time.sleep(pause)
            pause = min(2 * pause, _BETWEEN_QUESTIONS)

    def _task_finished(self) -> None:
        with self._lock:
            self._unfinished -= 1
            if not self._unfinished:
                self._publish()
        self.note_progress()

    def _publish(self) -> None:
        if not self._unfinished:
            status = self._liveness.status
            self._liveness.publish(status._replace(completed=status.calls))

    def _say_goodbye(self, error: str) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._liveness.say_goodbye(error)

    def _wake_all(self) -> None:
        for bell in self._waiters.copy():
            bell.put(None)


@contextmanager
def _background() -> Iterator[None]:
    """Threads that start in this block get a fair share of a core, but never interrupt another.

    Otherwise each packet's wake-up preempts training, or a thread that holds the GIL or one of
    Gloo's locks. This is Linux's SCHED_BATCH, which a new thread inherits.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def aside(connect: Callable[[], T]) -> Future[T]:
    """Call `connect` on a thread. Gloo holds its caller until every peer has come."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(connect())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gradwire-connect", daemon=True).start()
    return future


def poll(done: Callable[[], bool], seconds: float) -> bool:
    """Whether `done()` comes true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.002)
    return done()
