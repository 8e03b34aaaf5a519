"""The streams and events of the simulated GPU. A stream is a thread that runs its queue late."""

import contextlib
import functools
import random
import sys
import threading
import time
import traceback
import weakref
from pathlib import Path
from queue import SimpleQueue

import torch
import torch.distributed as dist

from gradwire import devices

_LATENESS = 0.003
_DEADLINE = 60

#: The thread and place of each wait on the host.
waits = []
_local, _streams, _faults = threading.local(), weakref.WeakSet(), []


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._done = threading.Event()

    def record(self, stream=None):
        (stream or current_stream()).put(self._happen)

    def query(self):
        return self._done.is_set()

    def synchronize(self):
        note_wait()
        self.wait_here()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3

    def wait_here(self):
        assert self._done.wait(_DEADLINE), "A stream is stuck."
        if _faults:
            raise _faults.pop()

    def _happen(self):
        self.time = time.perf_counter()
        self._done.set()


class Stream:
    def __init__(self, device=None, priority=0):
        self._queue = SimpleQueue()
        threading.Thread(target=_drain, args=(self._queue,), daemon=True).start()
        weakref.finalize(self, self._queue.put, None)
        _streams.add(self)

    def put(self, work):
        self._queue.put(work)

    def wait_event(self, event):
        self.put(event._done.wait)

    def flush(self):
        (event := Event()).record(self)
        event.wait_here()


def _drain(queue):
    pauses = random.Random(dist.get_rank() if dist.is_initialized() else 0)
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        while True:
            idle = queue.empty()
            if (work := queue.get()) is None:
                return
            if idle:
                time.sleep(pauses.uniform(0, _LATENESS))
            try:
                work()
            except Exception as error:
                _faults.append(error)
            del work


def current_stream(device=None):
    return getattr(_local, "stream", None) or _default_stream()


@contextlib.contextmanager
def stream(chosen):
    before, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = before


def synchronize(device=None):
    note_wait()
    for each in list(_streams):
        each.flush()


def sleep(seconds):
    """A kernel that takes so long."""
    current_stream().put(functools.partial(time.sleep, seconds))


_default_stream = functools.cache(Stream)


def note_wait():
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    plumbing = (torch.__path__[0], str(Path(__file__).with_name("simulated")), devices.__file__)
    code = next((code for code in codes if not code.co_filename.startswith(plumbing)), None)
    place = code and f"{code.co_filename.rsplit('/', 1)[-1]}:{code.co_name}"
    waits.append((threading.current_thread().name, place))
