"""Ranks that die, stall, raise or leave: the others say who, and nobody hangs."""

import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire
import jobs
from gradwire.comm import gloo
from oracle import Job, forced, loss_of, mlp, sgd, train


def loop(rank, mode, fault=None, steps=12, timeout=30):
    """Trains, and calls `fault()` straight after step 6. Returns the model."""
    with forced(mode, rank) as options:
        job = Job(dist.group.WORLD, options | {"timeout": timeout})
        model = mlp()
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        train(job, net, optimizer, after=lambda step: step == 5 and fault and fault(), steps=steps)
    return model


def killed(rank, folder, mode, orphan):
    def die():
        if orphan and not os.fork():
            # A loader's worker outlives its parent for a while, and holds the sockets open.
            while folder.exists() and not (folder / "ending0").exists():
                time.sleep(0.1)
            os._exit(0)
        jobs.mark(folder)
        os.kill(os.getpid(), signal.SIGKILL)

    loop(rank, mode, die if rank == 1 else None, timeout=600)


@pytest.mark.parametrize(
    ("mode", "orphan"),
    [
        *((mode, False) for mode in ("inline", "sliced", "collective", "two_levels")),
        ("weights/two_levels", False),
        ("sliced", True),
    ],
)
def test_a_dead_rank_raises_on_the_others_within_ten_seconds(tmp_path, mode, orphan):
    for ending in jobs.run(killed, 3, tmp_path, mode, orphan, awaited=[0, 2])[::2]:
        assert ending.error.startswith("PeerError: Rank 1 died"), ending
        assert jobs.since_mark(tmp_path, ending) < 10
        assert ending.status == 1, ending


def stalling(rank, folder, mode):
    def stall():
        jobs.mark(folder)
        time.sleep(60)

    loop(rank, mode, stall if rank == 1 else None, timeout=2)


@pytest.mark.parametrize("mode", ["inline", "sliced", "collective", "two_levels", "weights/sliced"])
def test_a_stalled_rank_is_named_at_the_timeout(tmp_path, mode):
    for ending in jobs.run(stalling, 3, tmp_path, mode, awaited=[0, 2])[::2]:
        assert "Rank 1 has not pushed for step 7" in ending.error, ending
        assert "It last finished step 6" in ending.error
        assert 1.5 < jobs.since_mark(tmp_path, ending) < 8
        assert ending.status == 1, ending


def slow_holding_the_gil(rank, folder):
    import ctypes

    # PyDLL keeps the GIL, as a long call into a careless extension does.
    loop(rank, "sliced", (lambda: ctypes.PyDLL(None).sleep(9)) if rank else None)


@pytest.mark.slow
def test_a_rank_that_is_only_slow_is_not_declared_dead(tmp_path):
    assert [ending.status for ending in jobs.run(slow_holding_the_gil, 2, tmp_path)] == [0, 0]


def short_of_batches(rank, folder, mode, barrier):
    loop(rank, mode, steps=7 if rank == 1 else 9, timeout=2)
    if barrier:
        dist.barrier()


@pytest.mark.parametrize(
    ("mode", "barrier"),
    [("sliced", True), ("sliced", False), ("auto", False), ("gradients/sliced", False)],
)
def test_a_rank_that_runs_out_of_batches_is_named(tmp_path, mode, barrier):
    ending = jobs.run(short_of_batches, 2, tmp_path, mode, barrier)[0]
    assert "Rank 1" in ending.error, ending
    assert "not pushed for step 8" in ending.error
    assert "different numbers of batches" in ending.error


def extra_backward(rank, folder, mode, buffers):
    with forced(mode, rank) as options:
        job = Job(dist.group.WORLD, options | {"timeout": 600})
        model = mlp().append(nn.BatchNorm1d(12, track_running_stats=buffers))
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        for step, x in enumerate(job.batches(12)):
            optimizer.zero_grad()
            loss_of(net, x).backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            if step == 6 and rank == 0:
                jobs.mark(folder)
                net(x).sum().backward()


@pytest.mark.parametrize(
    ("mode", "buffers"), [("sliced", False), ("inline", True), ("collective", False)]
)
def test_an_extra_backward_pass_on_one_rank_is_named_at_once(tmp_path, mode, buffers):
    for ending in jobs.run(extra_backward, 3, tmp_path, mode, buffers):
        assert "out of step" in ending.error and "rank 0 has pushed" in ending.error, ending
        assert jobs.since_mark(tmp_path, ending) < 10


def stopped(rank, folder):
    """The others wait on two links: the optimizer's, and then the Speedometer's."""
    with gradwire.Speedometer(every=1, quiet=True) as meter:
        meter.update(1)

        def stop():
            jobs.mark(folder)
            os.kill(os.getpid(), signal.SIGSTOP)

        try:
            loop(rank, "sliced", stop if rank == 1 else None, timeout=600)
        finally:
            meter.update(1)


def test_every_wait_shares_the_news_of_a_stopped_rank(tmp_path):
    ending = jobs.run(stopped, 2, tmp_path, awaited=[0])[0]
    assert ending.error.startswith("PeerError: Rank 1 died or was cut off"), ending
    assert jobs.since_mark(tmp_path, ending) < 10


def raising(rank, folder):
    loop(rank, "sliced", (lambda: 1 / 0) if rank == 1 else None, timeout=600)


def test_an_exception_on_one_rank_is_quoted_on_the_others(tmp_path):
    endings = jobs.run(raising, 3, tmp_path)
    assert [ending.status for ending in endings] == [1, 1, 1]
    assert all("Rank 1 stopped with ZeroDivisionError" in each.error for each in endings[::2])


def failing_in_the_background(rank, folder):
    def broken(*_):
        assert threading.current_thread() is not threading.main_thread()
        raise MemoryError("no room for a sum")

    loop(rank, "sliced", (lambda: setattr(gloo, "average", broken)) if rank == 1 else None)


def test_an_error_in_a_background_thread_reaches_every_caller(tmp_path):
    for ending in jobs.run(failing_in_the_background, 2, tmp_path):
        assert "no room for a sum" in ending.error, ending
        assert ending.status == 1


def interrupted(rank, folder):
    def interrupt():
        jobs.mark(folder)
        os.kill(os.getpid(), signal.SIGINT)

    fault = (lambda: time.sleep(60)) if rank else threading.Timer(0.5, interrupt).start
    loop(rank, "sliced", fault, timeout=600)


def test_ctrl_c_ends_a_rank_that_waits_for_another(tmp_path):
    ending = jobs.run(interrupted, 2, tmp_path, awaited=[0], seconds=20)[0]
    assert ending.error.startswith("KeyboardInterrupt"), ending
    assert jobs.since_mark(tmp_path, ending) < 2


def ending_early(rank, folder, mode, destroy):
    model = loop(rank, mode)
    if destroy:
        dist.destroy_process_group()
    if rank == 0:
        # The others are gone by now, with this rank's last update still pending.
        time.sleep(0.5)
        torch.save(model.state_dict(), folder / "weights")


def settled(rank, folder):
    state = loop(rank, "baseline").state_dict()
    if rank == 0:
        torch.save(state, folder / "weights")


@pytest.fixture(scope="module")
def final_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settled")
    jobs.run(settled, 3, folder)
    return torch.load(folder / "weights")


@pytest.mark.parametrize("destroy", [False, True])
@pytest.mark.parametrize("mode", ["sliced", "collective", "two_levels"])
def test_a_script_may_just_end(tmp_path, final_weights, mode, destroy):
    endings = jobs.run(ending_early, 3, tmp_path, mode, destroy)
    said = [re.sub(r"gradwire: The plan has settled.*\n", "", each.output) for each in endings]
    assert [ending.status for ending in endings] == [0] * 3 and not any(said), endings
    torch.testing.assert_close(torch.load(tmp_path / "weights"), final_weights)


def backward_fails(rank, folder, failing, as_class):
    with forced("sliced", rank) as options:
        job = Job(dist.group.WORLD, options, as_class=as_class)
        model = mlp()
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        train(job, net, optimizer)
        if rank in failing:
            hook = model[0].weight.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loss_of(net, torch.ones(2, 12)).backward()
            hook.remove()
        if len(failing) == 1:
            train(job, net, optimizer)


@pytest.mark.parametrize("as_class", [False, True])
def test_training_cannot_go_on_after_half_a_backward_pass_on_one_rank(tmp_path, as_class):
    for ending in jobs.run(backward_fails, 2, tmp_path, [1], as_class):
        assert "stopped part of the way through on rank 1, but not" in ending.error, ending


def test_a_script_may_end_after_a_backward_pass_that_failed_everywhere(tmp_path):
    endings = jobs.run(backward_fails, 2, tmp_path, [0, 1], True, seconds=20)
    assert [(ending.status, ending.output) for ending in endings] == [(0, "")] * 2
