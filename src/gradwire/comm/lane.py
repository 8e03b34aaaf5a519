"""Runs tasks in a fixed order, with a bounded number of bytes in flight.

The thread that makes a task possible can start it, which saves a wake-up, or leave that to the
lane's own thread. The lane's thread waits for messages and finishes tasks.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue

import torch

from gradwire import compat, timeline
from gradwire.comm.channel import Message


class Task:
    """Some messages, and what to do when they are through."""

    #: What the task counts for in the lane's window.
    nbytes = 0
    #: Its name in a profile of all threads.
    name = ""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages = list(messages)
        self.done = False

    def expect(self) -> None:
        """Post receives. This comes well before `start`, so that peers need not wait to send."""

    def ready(self) -> bool:
        """Whether `start` may be called."""
        return True

    def start(self) -> None:
        """Post sends."""

    def finish(self) -> None:
        """Use what arrived. This runs on the lane's thread."""


_NUDGE = Task()


class Lane:
    """An ordered queue of tasks. It calls `finished` after each, and `failed` if one raises."""

    def __init__(
        self, name: str, finished: Callable[[], None], failed: Callable[[BaseException], None]
    ) -> None:
        self._window = 0
        self._finished, self._failed = finished, failed
        self._lock = threading.Lock()
        self._queued: deque[Task] = deque()
        self._expected: deque[Task] = deque()
        self._started: SimpleQueue[Task | None] = SimpleQueue()
        self._expected_bytes = self._started_bytes = self._finished_bytes = 0
        self._stale = self._halted = False
        self._broken: Task | None = None
        self.thread = threading.Thread(target=self._run, name=f"gradwire-{name}", daemon=True)
        self.thread.start()

    def submit(self, tasks: Sequence[Task], window: int = 0) -> None:
        """Append tasks. Another one starts only while fewer than `window` bytes are in flight."""
        self._window = window
        self._queued.extend(tasks)
        self.pump()

    def pump(self) -> None:
        """Start whatever can start, or leave that to a thread which is already at it."""
        self._stale = True
        while self._stale and not self._halted and self._lock.acquire(blocking=False):
            try:
                self._stale = False
                self._advance()
            except BaseException as error:
                # A task that is half started cannot be tried again, not even after Ctrl-C.
                self._halted = True
                self._failed(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                self._lock.release()

    def nudge(self) -> None:
        """Have the lane's thread start what can start, once it is free."""
        self._started.put(_NUDGE)

    def stop(self) -> None:
        """End the thread after the tasks that have started."""
        self._started.put(None)

    def forget_tasks(self) -> None:
        """The connections are closed. Tasks that a fault has left would keep them allocated."""
        with self._lock:
            self._halted = True
            left = [self._broken, *self._queued, *self._expected]
        while not (self.thread.is_alive() or self._started.empty()):
            left.append(self._started.get())
        for task in () if self.thread.is_alive() else filter(None, left):
            task.messages = []

    def _advance(self) -> None:
        while not self._halted:
            while self._queued and self._expected_bytes <= self._window:
                task = self._queued.popleft()
                self._expected.append(task)
                self._expected_bytes += task.nbytes
                task.expect()
            full = self._started_bytes - self._finished_bytes >= max(1, self._window)
            if full or not self._expected or not self._expected[0].ready():
                return
            task = self._expected[0]
            task.start()
            self._expected.popleft()
            self._expected_bytes -= task.nbytes
            self._started_bytes += task.nbytes
            self._started.put(task)

    def _run(self) -> None:
        with compat.unguarded(), torch.no_grad():
            while (task := self._started.get()) is not None:
                if task is _NUDGE:
                    self.pump()
                    continue
                started = time.perf_counter()
                try:
                    with compat.traced(task.name):
                        while task.messages:
                            task.messages[-1].wait()
                            task.messages.pop()
                        task.finish()
                except BaseException as error:
                    # Gloo may still write to the task's buffers.
                    self._broken = task
                    self._failed(error)
                    return
                timeline.note_transfer(started)
                task.done = True
                self._finished_bytes += task.nbytes
                # The task must not keep a gradient's memory while this thread sleeps.
                del task
                self.pump()
                self._finished()
