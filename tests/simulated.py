"""A side stream for the CPU. It proves the order of work, and says nothing of speed."""

import random
import threading
import time
from collections import deque
from concurrent.futures import Future

import torch

from gradwire import compat
from gradwire.comm.streams import SideStream


class LateStream(SideStream):
    """Runs its work in order on a thread, later than it was enqueued and differently on each rank.

    So whoever reads a result without joining gets values that are not averaged yet.
    """

    def __init__(self, seed):
        self._random, self._queue, self._lock = random.Random(seed), deque(), threading.Lock()

    def run(self, work):
        done = Future()
        with self._lock:
            self._queue.append((work, done))
            if len(self._queue) == 1:
                threading.Thread(target=self._drain, daemon=True).start()
        return lambda: done.result(timeout=60)

    def _drain(self):
        time.sleep(self._random.uniform(0.001, 0.005))
        while True:
            work, done = self._queue[0]
            try:
                with compat.unguarded(), torch.no_grad():
                    done.set_result(work())
            except BaseException as error:
                done.set_exception(error)
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return
