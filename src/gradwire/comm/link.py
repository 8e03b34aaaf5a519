"""This rank's connections to its peers: who they are, waiting with a deadline, and leaving.

Slices travel on one channel and small messages on another, so that a norm never queues behind
gradients in a socket. The caller's thread never waits inside Gloo: it waits on a condition that
the lanes signal, where Ctrl-C, deadlines and news of a dead peer can reach it.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradwire import compat
from gradwire.comm import blame
from gradwire.comm.channel import Channel, ConnectionLost
from gradwire.comm.inboxes import Inboxes
from gradwire.comm.lane import Lane, Task
from gradwire.comm.liveness import Liveness
from gradwire.errors import GradwireError, PeerError

_FIRST_QUESTION = 0.5
_BETWEEN_QUESTIONS = 1.0
_CALLS_KEPT = 16


@dataclass(frozen=True)
class Topology:
    """Where this rank is, and which ranks share each host."""

    rank: int
    hosts: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def host(self) -> tuple[int, ...]:
        """The ranks on this rank's host."""
        return next(host for host in self.hosts if self.rank in host)

    @property
    def two_levels(self) -> bool:
        """Whether ranks on one host sum among themselves before anything crosses the network."""
        return 1 < len(self.hosts) < self.size

    @property
    def parties(self) -> int:
        """How many ranks exchange each slice across the network."""
        return len(self.hosts) if self.two_levels else self.size


class Link:
    """Channels, lanes and failure handling for one group of ranks."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.data = Channel(dist.PrefixStore("data", store), rank, size, timeout)
        self.control = Channel(dist.PrefixStore("control", store), rank, size, timeout)
        self.inboxes = Inboxes()
        self.waited = 0.0
        #: What to do before closing, while the peers can still be reached.
        self.parting: Callable[[], None] | None = None
        self._services: list[tuple[threading.Thread, Callable[[], None] | None]] = []
        self._store = store
        self._groups: list[dist.ProcessGroup] = []
        self._news = threading.Condition()
        self._progress_at = time.monotonic()
        self._calls = {0: "joined"}
        self._latest = self._completed = self._steps = self._unfinished = 0
        self._fault: BaseException | None = None
        self._error: GradwireError | None = None
        self._lanes: dict[str, Lane] = {}
        self._liveness = Liveness(self.control, self._notify)

    def open_group(self, backend: str) -> dist.ProcessGroup:
        """A group for collectives, apart from the user's, which then never queue behind pulls."""
        store = dist.PrefixStore(f"group{len(self._groups)}", self._store)
        group = compat.private_group(backend, store, self.rank, self.size, self.timeout)
        self._groups.append(group)
        return group

    def lane(self, name: str) -> Lane:
        with self._news:
            if name not in self._lanes:
                self._lanes[name] = Lane(name, self._task_finished, self.fail)
            return self._lanes[name]

    def submit(self, lane: str, tasks: Iterable[Task], window: int = 0) -> None:
        tasks = list(tasks)
        with self._news:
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
        """Something has arrived outside the lanes. This wakes those who wait."""
        with self._news:
            self._progress_at = time.monotonic()
            self._news.notify_all()

    def announce(self, what: str) -> None:
        """Count a call that all ranks make, once its tasks are submitted.

        `what` completes "Rank 1 has not ...", for the error if a peer never makes the call.
        """
        with self._news:
            self._latest += 1
            self._calls[self._latest] = what
            self._calls.pop(self._latest - _CALLS_KEPT, None)
            self._publish()

    def count_steps(self, steps: int) -> None:
        with self._news:
            self._steps = steps
            self._publish()

    def fail(self, fault: BaseException) -> None:
        """Record the first fault, from any thread. Every later wait raises it."""
        with self._news:
            if self._fault is None:
                self._fault = fault
            self._news.notify_all()

    def check(self) -> None:
        """Raise the recorded fault, if there is one."""
        if self._fault is None:
            return
        if self._error is None:
            self._error = self._explain(self._fault)
            text = str(self._error)
            own = not isinstance(self._error, PeerError)
            self._liveness.say_goodbye(f"Rank {self.rank} stopped: {text}" if own else text)
        cause = None if isinstance(self._fault, GradwireError) else self._fault
        raise type(self._error)(*self._error.args) from cause

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Around direct use of a channel: explain a lost connection as a wait would."""
        try:
            yield
        except ConnectionLost as fault:
            self.fail(fault)
            self.check()

    def wait(self, done: Callable[[], object]) -> None:
        """Block until `done()`, a fault, or `timeout` seconds in which no task finishes."""
        if not done():
            started = time.monotonic()
            try:
                with compat.traced("wait"), self._news:
                    self._wait(done, started)
            finally:
                self.waited += time.monotonic() - started
        if not done():
            self.check()

    def abandon(self, reason: str) -> None:
        """Stop waiting for the peers, and tell them why."""
        self.fail(PeerError(reason))
        self._liveness.say_goodbye(reason)

    def close(self) -> None:
        """Deliver what the peers still need from this rank, then end all threads."""
        parting, self.parting = self.parting, None
        if parting is not None and self._fault is None:
            with suppress(GradwireError):
                parting()
        self._drain(time.monotonic() + self.timeout)
        for group in self._groups:
            # NCCL's shutdown waits for work in flight, which a failed peer never finishes.
            if self._fault is None:
                group.shutdown()
            else:
                group.abort()
        self._liveness.say_goodbye()
        with self._news:
            # Closing resets the connections, which may discard a goodbye that is still unread.
            self._news.wait_for(lambda: all(peer.gone for peer in self._liveness.peers), 0.1)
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

    def _wait(self, done: Callable[[], object], started: float) -> None:
        ask_at = started + min(_FIRST_QUESTION, self.timeout / 2)
        peers = self._liveness.peers
        while not done() and self._fault is None:
            now = time.monotonic()
            idle = now - max(started, self._progress_at)
            # A peer that left in order has delivered all that its own calls promised.
            if any(
                peer.gone and (peer.left_at is None or peer.status.error or idle > _FIRST_QUESTION)
                for peer in peers
            ):
                self._fault = PeerError(blame.departure(peers, self._calls, self._steps + 1))
            elif idle >= self.timeout:
                self._fault = PeerError(blame.stall(peers, self._calls, self._steps + 1, idle))
            else:
                if now >= ask_at:
                    self._liveness.ask()
                    ask_at = now + _BETWEEN_QUESTIONS
                self._news.wait(min(0.25, self.timeout - idle))

    def _explain(self, fault: BaseException) -> GradwireError:
        if not isinstance(fault, ConnectionLost):
            if isinstance(fault, GradwireError):
                return fault
            return GradwireError(f"A transfer failed at step {self._steps + 1}: {fault!r}")
        peers = self._liveness.peers
        with self._news:
            # The control channel tells a moment later whether the peer died, failed or left.
            self._news.wait_for(lambda: any(peer.gone for peer in peers), 1.0)
            reason = blame.departure(peers, self._calls, self._steps + 1)
        whom = "a peer" if fault.peer is None else f"rank {fault.peer}"
        return PeerError(
            reason or f"The connection to {whom} broke at step {self._steps + 1}: {fault}"
        )

    def _drain(self, deadline: float) -> None:
        """Wait until each peer has completed this rank's calls, has gone past them, or is gone."""
        peers = self._liveness.peers
        pause = 0.005
        while time.monotonic() < deadline and self._fault is None:
            if any(peer.lost_at or peer.status.error for peer in peers):
                return
            needy = [
                peer
                for peer in peers
                if not peer.gone and peer.status.completed < self._latest >= peer.status.calls
            ]
            served = self._completed == self._latest or any(
                peer.gone and peer.status.calls < self._latest for peer in peers
            )
            if served and not needy:
                return
            self._liveness.ask()
            time.sleep(pause)
            pause = min(2 * pause, _BETWEEN_QUESTIONS)

    def _task_finished(self) -> None:
        with self._news:
            self._unfinished -= 1
            self._progress_at = time.monotonic()
            if not self._unfinished:
                self._publish()
            self._news.notify_all()

    def _publish(self) -> None:
        if not self._unfinished:
            self._completed = self._latest
        self._liveness.publish(self._latest, self._completed, self._steps)

    def _notify(self) -> None:
        with self._news:
            self._news.notify_all()
