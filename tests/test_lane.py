"""Which thread starts a lane's tasks, and in which order."""

import threading
from queue import SimpleQueue

import pytest

from gradwire.comm.lane import Lane, Task


class Gated(Task):
    nbytes = 1

    def __init__(self, number, gate, starts):
        super().__init__()
        self.number, self.ready, self._starts = number, gate.is_set, starts

    def start(self):
        self._starts.append((self.number, threading.current_thread()))


@pytest.mark.parametrize("how", ["pump", "nudge"])
def test_a_nudge_leaves_the_start_to_the_lanes_thread(how):
    gate, starts, ends = threading.Event(), [], SimpleQueue()
    lane = Lane("test", lambda: ends.put("finished"), ends.put)
    lane.submit([Gated(number, gate, starts) for number in range(3)], window=8)
    assert not starts
    gate.set()
    getattr(lane, how)()
    assert [ends.get(timeout=10) for _ in range(3)] == ["finished"] * 3
    lane.stop()
    lane.thread.join(10)
    starter = lane.thread if how == "nudge" else threading.current_thread()
    assert starts == [(number, starter) for number in range(3)]
    assert ends.empty()
