"""Threads, signal handlers and Ctrl-C meet whole steps, at any moment, and change no bit."""

import copy
import os
import random
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradwire import compat
from gradwire.engine import guard
from oracle import Job, forced, loss_of

STEPS, FIRST_DEFERRED = 40, 4


def make(job):
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(12, 12), nn.Tanh())))
    model[4] = nn.LayerNorm(12)
    return model, *job.wrap(model, torch.optim.AdamW(model.parameters(), 0.01))


def snapshot(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict()["state"])
    moments = [state[number]["exp_avg"] for number in sorted(state)]
    return torch.cat([t.flatten() for t in (*model.state_dict().values(), *moments)])


def by_ddp(group):
    """The state before each step, and after the last. On two ranks, gradwire has DDP's bits."""
    job = Job(group, None)
    model, net, optimizer = make(job)
    states = [snapshot(model, optimizer)]
    for x in job.batches(STEPS):
        optimizer.zero_grad()
        loss_of(net, x).backward()
        optimizer.step()
        states.append(snapshot(model, optimizer))
    return states


def run(group, mode, disturb):
    """`disturb(model, optimizer, x)` makes each of rank 0's later steps. Rank 1 lags at random."""
    expected, chance, deferred = by_ddp(group), random.Random(1), 0
    with forced(mode, group.rank(), 256) as options:
        job = Job(group, options)
        model, _, optimizer = make(job)
        for step, x in enumerate(job.batches(STEPS)):
            if job.rank == 0 and step >= FIRST_DEFERRED:
                disturb(model, optimizer, x, expected)
                deferred += optimizer.stats().deferred_parameters > 0
            else:
                time.sleep(chance.choice([0, 0.002, 0.005]))
                one_step(model, optimizer, x)
        assert torch.equal(snapshot(model, optimizer), expected[-1])
    assert job.rank or mode == "inline" or deferred >= (STEPS - FIRST_DEFERRED) // 2, deferred


def one_step(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    optimizer.step()


def writer_thread(group, mode, seed):
    """A checkpoint writer starts after each step, and ends before the next. DDP allows that."""
    chance, threads, wrong = random.Random(seed), [], []

    def write(model, optimizer, expected, pause):
        time.sleep(pause)
        if not torch.equal(snapshot(model, optimizer), expected):
            wrong.append(optimizer.stats().steps)

    def step(model, optimizer, x, expected):
        time.sleep(chance.uniform(0, 0.002))
        chance.choice([optimizer, model]).zero_grad()
        loss_of(model, x).backward()
        for thread in threads:
            thread.join()
        optimizer.step()
        state = expected[optimizer.stats().steps]
        arguments = (model, optimizer, state), [chance.uniform(0, 0.003) for _ in range(2)]
        threads[:] = [threading.Thread(target=write, args=(*arguments[0], p)) for p in arguments[1]]
        for thread in threads:
            thread.start()

    run(group, mode, step)
    for thread in threads:
        thread.join()
    assert not wrong


READS = [
    lambda p: p.norm(),
    lambda p: p.detach().clone(),
    lambda p: p.data.sum(),
    lambda p: p.new_tensor([1.0]) + torch.Tensor(p).sum(),
    copy.deepcopy,
    repr,
]


def monitor_thread(group, mode, seed):
    """It reads all the time, even during step(). Its values may be torn, but training's are not."""
    chance, stop, errors, threads = random.Random(seed), threading.Event(), [], []

    def monitor(params):
        try:
            while not stop.wait(chance.uniform(0, 0.0005)):
                chance.choice(READS)(chance.choice(params))
        except Exception:
            errors.append(traceback.format_exc())

    def step(model, optimizer, x, _):
        if not threads:
            threads.append(threading.Thread(target=monitor, args=(list(model.parameters()),)))
            threads[0].start()
        one_step(model, optimizer, x)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        run(group, mode, step)
    finally:
        sys.setswitchinterval(interval)
        stop.set()
    assert not errors, errors[0]


class Fuse:
    """Raises a real signal at the `count`th call or return on this thread, in C or in Python."""

    def __init__(self, count):
        self.left = count

    def __enter__(self):
        sys.setprofile(self._tick)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)

    def _tick(self, frame, event, function):
        # Python runs no handler just before a call into C, so none can skip a C `__exit__`.
        # Nor does it between a C `__enter__` and its block, except in 3.14, which has that bug.
        if event == "c_call" or (event == "c_return" and function.__name__ == "__enter__"):
            return
        self.left -= 1
        if self.left == 0:
            signal.raise_signal(signal.SIGUSR1)


def length_of(work):
    with Fuse(0) as fuse:
        work()
    return -fuse.left


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor])
def test_a_guard_may_come_off_at_any_moment_of_a_read(kind):
    weight, x = kind(torch.ones(3)), torch.arange(3.0)
    keeper = SimpleNamespace(touched=lambda _: guard.release(weight, keeper))

    def read(count):
        with compat.plain_modes():
            guard.protect(weight, keeper)
        with Fuse(count) as fuse:
            assert torch.equal(functional.layer_norm(x, [3], weight), functional.layer_norm(x, [3]))
        assert type(weight) is kind
        return -fuse.left

    with ExitStack() as undo:
        undo.callback(guard.PATCH.hold())
        handler = signal.signal(signal.SIGUSR1, lambda *_: keeper.touched(None))
        undo.callback(signal.signal, signal.SIGUSR1, handler)
        for count in range(read(0)):
            read(count)


def saving_handler(group, mode, seed):
    """The signal comes anywhere in a step: in forward, in an update, in backward, in step()."""
    chance, lengths, saved = random.Random(seed), [], []

    def step(model, optimizer, x, expected):
        def save(*_):
            whole = expected[optimizer.stats().steps]
            saved.append(torch.equal(snapshot(model, optimizer), whole))

        signal.signal(signal.SIGUSR1, save)
        if not lengths:
            return lengths.append(length_of(lambda: one_step(model, optimizer, x)))
        with Fuse(chance.randint(1, lengths[0])):
            return one_step(model, optimizer, x)

    try:
        run(group, mode, step)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert all(saved) and (group.rank() or len(saved) > STEPS // 2), saved


def ctrl_c(group, mode, seed):
    """The script catches it in forward or in step(), saves, and does again what was cut short."""
    chance, lengths, caught = random.Random(seed), {}, []

    def interrupted(name, work):
        if name not in lengths:
            lengths[name] = length_of(work)
            return False
        try:
            with Fuse(chance.randint(1, lengths[name])):
                work()
        except KeyboardInterrupt:
            caught.append(name)
            return True
        return False

    def step(model, optimizer, x, expected):
        steps = optimizer.stats().steps
        optimizer.zero_grad()
        if interrupted("forward", lambda: model(x)) and chance.random() < 0.5:
            assert torch.equal(snapshot(model, optimizer), expected[steps])
        # torch itself can be left in no_grad by an interrupt.
        torch.set_grad_enabled(True)
        loss_of(model, x).backward()
        if interrupted("step", optimizer.step):
            if optimizer.stats().steps == steps:
                optimizer.step()
            if chance.random() < 0.2:
                assert torch.equal(snapshot(model, optimizer), expected[steps + 1])

    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        run(group, mode, step)
        assert signal.getsignal(signal.SIGUSR1) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert group.rank() or min(map(caught.count, ("forward", "step"))) > 5, caught


@pytest.mark.parametrize(
    ("mode", "seed"),
    [("sliced", 0), ("sliced", 1), ("sliced", 2), ("collective", 3), ("inline", 4)],
)
@pytest.mark.parametrize("script", [writer_thread, monitor_thread, saving_handler, ctrl_c])
def test_whole_steps_and_ddps_bits(ranks, script, mode, seed):
    ranks.run(script, 2, mode, seed)


def handler_during_a_long_wait(group):
    """Rank 1 is late, so the signal finds rank 0 waiting for a weight."""
    expected, saved = by_ddp(group), []
    with forced("sliced", group.rank(), 256) as options:
        job = Job(group, options)
        model, _, optimizer = make(job)
        signal.signal(signal.SIGALRM, lambda *_: saved.append(snapshot(model, optimizer)))
        for step, x in enumerate(job.batches(8)):
            time.sleep(0.5 * (step == 6 and job.rank == 1))
            one_step(model, optimizer, x)
            if step == 6 and job.rank == 0:
                assert optimizer.stats().deferred_parameters == 10
                signal.setitimer(signal.ITIMER_REAL, 0.1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        assert torch.equal(snapshot(model, optimizer), expected[8])
    assert job.rank or torch.equal(*saved, expected[7])


def test_a_handler_can_wait_for_the_weight_that_forward_awaits(ranks):
    ranks.run(handler_during_a_long_wait, 2)


def signal_after_a_failed_backward(group):
    job = Job(group, {})
    model, _, optimizer = make(job)
    before = signal.getsignal(signal.SIGINT)
    model[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), optimizer.no_sync():
        loss_of(model, torch.ones(2, 12)).backward()
    assert signal.getsignal(signal.SIGINT) is before


def test_a_backward_pass_that_raises_holds_no_signal_back(ranks):
    ranks.run(signal_after_a_failed_backward, 2)


@pytest.mark.parametrize("mode", ["gradients/sliced", "weights/sliced"])
@pytest.mark.parametrize("disturbed", [writer_thread, monitor_thread, saving_handler, ctrl_c])
def test_the_same_with_shards(ranks, disturbed, mode):
    for seed in range(int(os.environ.get("SEEDS", "1"))):
        ranks.run(disturbed, 2, mode, seed)
