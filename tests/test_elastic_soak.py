"""Seeded faults of every kind, at any moment, also while the job recovers from the last."""

import os
import random
import signal
import time

import fleet
import pytest
from fleet import Fleet, assert_unbroken

import jobs

SILENCE = 1.5


class Soak:
    """Up to five ranks on their own hosts. `keeper` is never killed, and shows any leak."""

    def __init__(self, job, net, seed):
        self.job, self.net, self.dice = job, net, random.Random(seed)
        self.alive, self.made = job.start_all(), []
        self.keeper = self.alive[1]
        self.settle()

    def settle(self):
        self.job.wait_for_steps(self.alive, size=len(self.alive), count=self.dice.randint(1, 8))

    def strike(self):
        """One fault, or two that overlap. A majority is always left."""
        mend, dice = [], self.dice
        for number in range(dice.choice([1, 1, 2])):
            time.sleep(dice.uniform(0, dice.choice([0.02, 0.2, SILENCE * number])))
            kinds = ["join"] * (len(self.alive) < 5) + ["kill"] * (len(self.alive) > 2)
            if mend and len(self.alive) < 5:
                kinds = ["join"]
            elif not number and len(self.alive) > 2:
                kinds += ["stop", "cut"]
            self.made.append(kind := dice.choice([k for k in kinds if k not in self.made] or kinds))
            mend += getattr(self, kind)() or []
        if mend:
            time.sleep(dice.uniform(0.2, 2) * SILENCE)
            mend[0]()
        self.settle()

    def join(self):
        free = set(range(5)) - {member.seat for member in self.alive}
        self.alive.append(self.job.start(self.dice.choice(sorted(free))))

    def kill(self):
        victim = self.dice.choice([member for member in self.alive if member is not self.keeper])
        self.alive.remove(victim)
        victim.kill()

    def stop(self):
        victim = self.dice.choice(self.alive)
        victim.signal(signal.SIGSTOP)
        return [lambda: victim.process.is_alive() and victim.signal(signal.SIGCONT)]

    def cut(self):
        seat = self.dice.choice(self.alive).seat
        self.net.plug(seat, connected=False)
        return [lambda: self.net.plug(seat, connected=True)]


@pytest.mark.parametrize(
    "faults", [5, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_the_run_is_that_of_one_process(tmp_path, faults):
    options = {"job": {"silence": SILENCE, "timeout": 60}, "loader": {"balance": True}}
    with jobs.hosts(5) as net, Fleet(fleet.train, tmp_path, 4, net=net, **options) as job:
        soak = Soak(job, net, int(os.environ.get("SOAK_SEED", "3")))
        while len(soak.made) < faults:
            soak.strike()
        job.wait_for_steps(soak.alive, size=len(soak.alive), count=8)
        job.go_on()
        found, expected = assert_unbroken(soak.alive)
    assert set(soak.made) == {"kill", "stop", "cut", "join"}
    steps = [line for member in job.members for line in member.log() if "step" in line]
    assert sum(line["deferred"] > 0 for line in steps) > len(steps) / 4
    readings = [line for line in soak.keeper.log() if "kib" in line]
    quarter = max(1, len(readings) // 4)
    early, late = readings[quarter : 2 * quarter], readings[-quarter:]
    growth = {
        name: min(line[name] for line in late) - min(line[name] for line in early)
        for name in ("kib", "threads", "descriptors")
    }
    error = max(float((found[name] - expected[name]).abs().max()) for name in found)
    print(f"\n{len(soak.made)} faults in {found['steps']} steps; {growth=}; {error=:.1e}")
    if faults == 100:
        assert growth["kib"] < 10_000 and growth["threads"] < 20 and growth["descriptors"] < 40
