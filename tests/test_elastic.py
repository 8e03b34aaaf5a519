"""Ranks are lost and added at chosen moments, and the result must be that of an unbroken run."""

import contextlib
import os
import signal
import threading
import time
from functools import partial

import fleet
import pytest
import torch
from fleet import Fleet, assert_unbroken, wait_for

import gradwire
import jobs
from gradwire.comm import communicators, gloo, joining
from gradwire.elastic import journal
from gradwire.engine.snapshot import Snapshot
from gradwire.errors import UsageError
from gradwire.world.generation import elastic
from ranks import patched

slow = pytest.mark.slow
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


@contextlib.contextmanager
def watched(log, job):
    """Logs how many of a step's updates had been made when it was cut short."""
    roll_back = journal.Journal.roll_back

    def logging(self):
        roll_back(self)
        log(results=len(self.results))

    with patched(journal.Journal, "roll_back", logging):
        yield


PLACES = {
    "gather": (gloo._Gather, "_send"),
    "coded": (gloo._CodedGather, "_send"),
    "inline": (gloo._Hop, "finish"),
    "collective": (communicators.Communicators, "gather"),
    "transfer": (Snapshot, "parts"),
    "connect": (joining, "_connect_generation"),
    "redo": (journal.Journal, "load_tensor"),
}


@contextlib.contextmanager
def stops_in(place, calls, log, job, *, number=signal.SIGKILL):
    """Signals itself at one of the `calls` that it makes from step 16 on."""
    (owner, name), made = PLACES[place], []
    original = getattr(owner, name)

    def trapped(*args, **kwargs):
        if log.step >= 16:
            made.append(None)
            if len(made) == calls:
                time.sleep(0.1)
                os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    with patched(owner, name, trapped):
        yield


@contextlib.contextmanager
def dies_amid_updates(log, job):
    """Withholds the last gather of step 17, and dies once every rank has called that `step()`."""
    submit, reached = gloo.GlooExchange.submit, threading.Event()

    def withholding(self, window):
        gathers = [hop for hop in self._posted.get("network", ()) if isinstance(hop, gloo._Gather)]
        if log.step == 16 and gathers:
            gathers[-1].ready = reached.set
        submit(self, window)

    def all_stepped():
        return all('"step": 17' in path.read_text() for path in log.folder.glob("log-*"))

    def die():
        wait_for(lambda: reached.is_set() and all_stepped(), "step 17")
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die, daemon=True).start()
    with patched(gloo.GlooExchange, "submit", withholding):
        yield


def lose_first_and_take_it_back(folder, trap, size=3, **options):
    with Fleet(fleet.train, folder, size, trap=watched, **options) as job:
        victim, *rest = job.start_all(seat0={"trap": trap})
        job.wait_for_steps(rest, size=size - 1)
        assert victim.status() == -signal.SIGKILL
        assert rest[0].last("rank") == 0
        results = max(member.last("results") for member in rest)
        rest.append(job.start(0))
        job.wait_for_steps(rest, size=size, count=8)
        job.go_on()
        exact = "compression" not in options.get("wrap", {})
        learner = {k: v for k, v in options.get("learner", {}).items() if k != "device"}
        found = assert_unbroken(rest, exact=exact, **learner)
    assert f"lost rank 0 of {size}" in rest[0].output and "took in 1 more" in rest[0].output
    return rest, results, found


def test_a_step_that_is_cut_short_is_made_again_and_each_tensor_has_one_update(tmp_path):
    rest, results, _ = lose_first_and_take_it_back(tmp_path, dies_amid_updates)
    assert 0 < results < 9, "only some tensors had their update"
    assert all(member.last("deferred") == 9 for member in rest)


@pytest.mark.parametrize(
    ("place", "calls", "options"),
    [
        ("collective", 12, {"mode": "collective", "learner": {"kind": "two", "scaled": True}}),
        ("inline", 2, {"mode": "inline", "learner": {"kind": "coupled"}, "size": 2}),
        pytest.param("gather", 12, {"mode": "two_levels", "size": 4}, marks=slow),
        pytest.param("gather", 12, {"loader": {"balance": True, "max_samples": 5}}, marks=slow),
        pytest.param("gather", 9, {"loader": FORKED, "size": 2}, marks=slow),
        pytest.param("gather", 5, {"learner": {"device": "sim"}}, marks=slow),
        pytest.param(
            "collective", 12, {"mode": "collective", "learner": {"device": "sim"}}, marks=slow
        ),
    ],
    ids=["collective", "coupled", "two_levels", "balanced", "loaders", "staged", "device"],
)
def test_on_each_path(tmp_path, place, calls, options):
    lose_first_and_take_it_back(tmp_path, partial(stops_in, place, calls), **options)


def test_with_compression(tmp_path):
    trap, wrap = partial(stops_in, "coded", 2), {"compression": "bf16"}
    *_, (found, expected) = lose_first_and_take_it_back(tmp_path, trap, wrap=wrap)
    name = "layers.2.weight"
    assert 0 < (found[name] - expected[name]).norm() < 0.02 * expected[name].norm()


@pytest.mark.parametrize("place", ["transfer", "connect", pytest.param("redo", marks=slow)])
def test_a_second_rank_dies_during_the_recovery(tmp_path, place):
    with Fleet(fleet.train, tmp_path, 4) as job:
        first, second, *rest = job.start_all(
            seat0={"trap": dies_amid_updates},
            seat1={"trap": partial(stops_in, place, 1)},
        )
        job.wait_for_steps(rest, size=2)
        assert first.status() == second.status() == -signal.SIGKILL
        job.go_on()
        assert_unbroken(rest)


@pytest.mark.parametrize("size", [1, 2])
def test_the_source_dies_while_it_sends_to_a_newcomer(tmp_path, size):
    """With no other source, the newcomer's own weights must not become the job's."""
    with Fleet(fleet.train, tmp_path, size) as job:
        first, *rest = job.start_all(seat0={"trap": partial(stops_in, "transfer", 5)})
        wait_for(lambda: first.last("step", 0) > 16, "step 16")
        newcomer = job.start(size)
        assert first.status() == -signal.SIGKILL
        if not rest:
            assert newcomer.status() == 1 and newcomer.last("step") is None
            assert "were lost before they could pass it on" in newcomer.output
            return
        job.wait_for_steps([*rest, newcomer], size=2)
        job.go_on()
        assert_unbroken([*rest, newcomer])


def test_a_frozen_rank_is_left_out_and_returns_without_its_stale_weights(tmp_path):
    trap = partial(stops_in, "gather", 12, number=signal.SIGSTOP)
    with Fleet(fleet.train, tmp_path, 3, job={"silence": 1.5}) as job:
        sleeper, *rest = job.start_all(seat0={"trap": trap})
        wait_for(lambda: rest[0].last("step", 0) > 15, "step 16")
        job.wait_for_steps(rest, size=2)
        sleeper.signal(signal.SIGCONT)
        job.wait_for_steps([sleeper, *rest], size=3)
        assert sleeper.last("rank") == 2
        job.go_on()
        assert_unbroken([sleeper, *rest])


def test_a_rank_that_is_cut_off_stops_at_its_last_step_and_host_0_rejoins_at_its_own_port(tmp_path):
    env, options = {"MASTER_ADDR": "10.0.0.1"}, {"silence": 1.5, "timeout": 10}
    with (
        jobs.hosts(3) as net,
        Fleet(fleet.train, tmp_path, 2, net=net, env=env, job=options) as job,
    ):
        master, other = job.start_all(seat0={"job": options | {"timeout": 3}})
        job.wait_for_steps([master, other], size=2)
        third = job.start(2, env={"MASTER_ADDR": "10.0.0.2"})
        job.wait_for_steps([master, other, third], size=3)
        net.plug(0, connected=False)
        job.wait_for_steps([other, third], size=2)
        assert master.status() == 1 and "1 of the last 3 ranks" in master.output
        assert master.last("size") == 3
        net.plug(0, connected=True)
        members = [other, third, job.start(0)]
        job.wait_for_steps(members, size=3)
        job.go_on()
        assert_unbroken(members)
    kept = torch.load(tmp_path / f"last-{master.name}")
    expected = fleet.unbroken(steps=int(kept["steps"]))
    weights = [name for name in kept if name.startswith("layers")]
    torch.testing.assert_close(
        *({name: each[name] for name in weights} for each in (kept, expected))
    )


def test_strangers_are_refused_and_under_the_minimum_the_job_waits(tmp_path):
    with Fleet(fleet.train, tmp_path, 2, job={"min_ranks": 2}) as job:
        first, second = job.start_all()
        job.wait_for_steps([first, second], size=2)
        strangers = {
            "the model is": job.start(2, learner={"width": 25}),
            "the job's name is other here": job.start(1, job={"min_ranks": 2, "name": "other"}),
        }
        for words, stranger in strangers.items():
            assert (
                stranger.status() == 1
                and "UsageError: This rank is of another job" in stranger.output
            )
            assert words in stranger.output
        assert "The job" not in first.output
        second.kill()
        time.sleep(0.5)
        third = job.start(1)
        job.wait_for_steps([first, third], size=2)
        job.go_on()
        assert_unbroken([first, third])
    assert {line["size"] for line in first.log() if "size" in line} == {2}


@pytest.fixture
def lone():
    """A job of one rank in this process, and a model for it."""
    yield gradwire.ElasticJob(), torch.nn.Linear(1, 1)
    elastic.is_open = False


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("SGD", {"shard": "gradients"}, "cannot shard"),
        ("SGD", {"shard_optimizer": True}, "cannot shard"),
        ("SGD", {"kvstore": "dist_async"}, "step together"),
        ("LBFGS", {}, "half a step of LBFGS"),
    ],
)
def test_options_that_cannot_be_elastic_are_refused(lone, kind, options, words):
    inner = getattr(torch.optim, kind)(lone[1].parameters())
    with pytest.raises(UsageError, match=words):
        gradwire.DistributedOptimizer(inner, lone[1], **options)


def test_loops_that_could_not_be_undone_are_refused(lone):
    (job, model), threads = lone, threading.active_count()
    optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    loader = gradwire.GlobalLoader(torch.ones(8, 1), optimizer, batch_size=4, max_samples=2)

    def train():
        with pytest.raises(UsageError, match="Load a checkpoint before"):
            optimizer.load_state_dict(optimizer.state_dict())
        for batch in loader:
            for inputs in batch:
                model(inputs).sum().backward()
                optimizer.step()

    for call, words in (
        (gradwire.init, "takes the place of"),
        (optimizer.step, "only inside job.run"),
        (partial(job.run, train, loader, best=0.0), "cannot restore best"),
        (partial(job.run, train, loader), "at most once for each global batch"),
        (partial(job.run, train, loader), "runs once"),
    ):
        with pytest.raises(UsageError, match=words):
            call()
    assert threading.active_count() <= threads
