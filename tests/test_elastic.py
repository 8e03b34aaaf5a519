"""Ranks are lost and added at chosen moments, and the result must be that of an unbroken run."""

import contextlib
import os
import signal
from functools import partial

import fleet
import pytest
from fleet import Fleet, assert_unbroken

from gradwire.comm import gloo
from gradwire.elastic import journal, merge
from ranks import patched


@contextlib.contextmanager
def watched(log, job):
    """Logs how many of a step's updates had been made when it was cut short."""
    roll_back = journal.Journal.roll_back

    def logging(self):
        roll_back(self)
        log(results=len(self.results))

    with patched(journal.Journal, "roll_back", logging):
        yield


@contextlib.contextmanager
def dies_in_gathers(log, job, *, after, number=signal.SIGKILL):
    """At step 20, once this rank has begun to send `after` of its sums."""
    send, sent = gloo._Gather._send, []
    start = gloo._Reduce._send

    def sending(self):
        if fleet.Member(log.folder, log.name, 0, None).last("step", 0) >= 20:
            sent.append(self)
            if len(sent) == after:
                fleet.time.sleep(0.2)
                os.kill(os.getpid(), number)
        send(self)

    with patched(gloo._Gather, "_send", sending):
        yield


def test_a_step_that_is_cut_short_is_made_again_and_each_tensor_has_one_update(tmp_path):
    with Fleet(fleet.train, tmp_path, 3, trap=watched) as job:
        victim, *rest = job.start_all(seat0={"trap": partial(dies_in_gathers, after=8)})
        job.wait_for_steps(rest, size=2)
        assert victim.status() == -signal.SIGKILL
        back = job.start(0)
        job.wait_for_steps([*rest, back], size=3, count=10)
        job.go_on()
        assert_unbroken([*rest, back])
    for m in [*rest, back]:
        print(
            m.output,
            [l for l in m.log() if "results" in l],
            max(b["at"] - a["at"] for a, b in zip(m.log(), m.log()[1:])),
            m.log()[-3:],
        )
