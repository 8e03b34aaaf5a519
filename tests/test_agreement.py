"""The agreement, among simulated ranks that die, freeze and are cut off at random."""

import json
import random
from dataclasses import replace

import pytest

from gradwire.elastic.agreement import Agreement, Note, View, new_token
from gradwire.elastic.peers import HEARD, LEASE

TICK = 0.02


class Rank:
    """What `Peers` and `Membership` do, with a limit of silence of 1."""

    def __init__(self, seat, seats, least):
        note = Note(token=new_token(), seat=seat, seats=seats)
        self.agreement = Agreement(note, least=least, lease=LEASE)
        self.alive, self.frozen, self.published = True, False, note
        self.answers, self.gone, self.seen_to_die = {}, set(), set()

    def read(self, other, now):
        if other.alive and not other.frozen:
            self.answers[other] = now, other.published
        elif not other.alive and other in self.answers:
            at, note = self.answers.pop(other)
            self.gone.add(note.token)
            if note.backs(self.published.token) and now - at < LEASE:
                self.seen_to_die.add(note.token)

    def advance(self, now, random):
        agreement = self.agreement
        if not agreement.note.running and random.random() < 0.5:
            agreement.note = replace(agreement.note, ready=True)
        notes = {note.token: note for at, note in self.answers.values() if now - at < HEARD}
        agreement.advance(View(notes, self.gone, self.seen_to_die), now)
        if agreement.admits:
            agreement.stop("A rank asks to join.")
        self.published = agreement.note


class Job:
    def __init__(self, seats, seed=0, least=1):
        self.random, self.seats, self.least, self.now = random.Random(seed), seats, least, 0.0
        self.ranks = [Rank(seat, seats, least) for seat in range(seats)]
        #: Pairs in which the first cannot read the second; and the generations that have trained.
        self.cuts, self.trained = set(), []

    def add(self, seat=0):
        self.ranks.append(Rank(seat, self.seats, self.least))
        return self.ranks[-1]

    def isolate(self, *some):
        pairs = [(one, other) for one in some for other in self.ranks if other not in some]
        self.cuts |= {*pairs, *(pair[::-1] for pair in pairs)}

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            awake = [rank for rank in self.ranks if rank.alive and not rank.frozen]
            for rank in self.random.sample(awake, len(awake)):
                for other in self.ranks:
                    reached = other is not rank and (rank, other) not in self.cuts
                    if reached and self.random.random() < 0.7:
                        rank.read(other, self.now)
                rank.advance(self.now, self.random)
                self._check()

    def training(self):
        """The generations that could make a step now."""
        notes = {r.published.token: r.published for r in self.ranks if r.alive and not r.frozen}
        running = {note.formed for note in notes.values() if note.running}
        return [
            roster
            for roster in running
            if all(
                t in notes and notes[t].running and notes[t].formed == roster
                for t in roster.members
            )
        ]

    def members(self):
        by_token = {rank.published.token: rank for rank in self.ranks}
        return [[by_token[token] for token in roster.members] for roster in self.training()]

    def _check(self):
        for roster in self.training():
            last = next((each for each in reversed(self.trained) if each.job == roster.job), None)
            if roster != last:
                # Whatever trains follows all that has trained, and none that it follows goes on.
                assert last is None or roster.follows >= last.number, (last, roster)
                self.trained.append(roster)


def begun(seats, **options):
    job = Job(seats, **options)
    job.run(1)
    assert job.members() == [job.ranks]
    return job


def test_a_job_begins_only_with_all_seats_and_from_the_furthest_checkpoint():
    job = Job(3)
    job.ranks.pop()
    job.run(3)
    assert not job.trained and "rank 2 has not come" in job.ranks[0].agreement.obstacle
    last = job.add(2)
    last.agreement.note = replace(last.agreement.note, progress=(0, 48))
    job.run(1)
    assert job.members() == [[last, *job.ranks[:2]]]
    assert [bool(rank.agreement.founder) for rank in job.ranks] == [False, False, True]


@pytest.mark.parametrize("victim", [0, 1])
def test_either_of_two_goes_on_at_once_when_it_sees_the_other_die(victim):
    job = begun(2)
    job.ranks[victim].alive = False
    job.run(0.2)
    assert job.members() == [[job.ranks[1 - victim]]]


def test_when_two_are_cut_apart_only_the_senior_goes_on_and_the_other_returns_as_a_newcomer():
    job = begun(2)
    (senior, junior), token = job.ranks, job.ranks[1].published.token
    job.isolate(junior)
    job.run(0.8)
    assert len(job.trained) == 1
    job.run(3)
    assert job.members() == [[senior]] and "no majority" in junior.agreement.obstacle
    job.cuts.clear()
    job.run(1)
    assert job.members() == [[senior, junior]] and junior.published.token != token


def test_a_rank_that_thaws_and_finds_all_whom_it_knew_dead_does_not_go_on():
    job = begun(3)
    sleeper, *others = job.ranks
    sleeper.frozen = True
    job.run(2)
    for other in others:
        newcomer = job.add()
        job.run(1)
        other.alive = False
        job.run(1)
    job.isolate(sleeper, *others)
    sleeper.frozen = False
    job.run(3)
    assert job.members() == [[job.ranks[3], newcomer]] and sleeper.agreement.hopeless


def test_under_the_minimum_the_job_waits_for_a_newcomer():
    job = begun(3, least=3)
    job.ranks[0].alive = False
    job.run(2)
    assert not job.training() and "at least 3" in job.ranks[1].agreement.obstacle
    job.add()
    job.run(1)
    assert job.members() == [job.ranks[1:]]


def test_of_two_that_cannot_hear_each_other_the_junior_is_left_out_once():
    job = begun(3)
    job.cuts.add((job.ranks[2], job.ranks[1]))
    job.run(6)
    assert job.members() == [job.ranks[:2]] and len(job.trained) == 2


def test_a_note_travels_as_json():
    job = begun(2)
    job.add()
    for _ in range(20):
        job.run(TICK)
        for note in (rank.published for rank in job.ranks):
            assert Note.parse(json.loads(json.dumps(note.fields()))) == note


@pytest.mark.parametrize("seed", range(12))
def test_no_faults_make_two_sides_train(seed):
    """Without deaths, the job must also be whole again once the faults are over."""
    job, deadly = begun(2 + seed % 4, seed=seed), seed % 3
    dice = job.random
    for _ in range(25):
        alive = [rank for rank in job.ranks if rank.alive]
        one, other = dice.choice(alive), dice.choice(alive)
        match dice.choice(["kill", "add", "freeze", "isolate", "cut", "mend", "mend"]):
            case "kill" if deadly and len(alive) > 1:
                one.alive = False
            case "add" if len(alive) < 5:
                job.add(dice.randrange(job.seats))
            case "freeze":
                one.frozen = True
            case "isolate":
                job.isolate(one, other)
            case "cut":
                job.cuts.add((one, other))
            case "mend":
                job.cuts.clear()
                for rank in alive:
                    rank.frozen = False
        job.run(dice.choice([1, 2, 3, 5, 30, 55]) * TICK)
    job.cuts.clear()
    for rank in job.ranks:
        rank.frozen = False
    job.run(2)
    assert deadly or [set(each) for each in job.members()] == [set(job.ranks)]
