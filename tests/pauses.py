"""A training loop with delays planted in the parts of a step."""

import time

import simulated_streams as streams
import torch
from torch import nn

import gradwire
from oracle import CLASS, Job, forced, on

DELAY = 0.03


class Slow(torch.autograd.Function):
    """It calls one function in forward, and another in backward."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        forward()
        ctx.pause = backward
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.pause()
        return grad, None, None


class Net(nn.Module):
    def __init__(self, forward, backward):
        super().__init__()
        self.first, self.last, self.pauses = (
            nn.Linear(40, 40),
            nn.Linear(40, 40),
            (forward, backward),
        )

    def forward(self, x):
        return self.last(Slow.apply(self.first(x), *self.pauses))


def planted(group, mode, device, delays):
    """`delays` has a multiple of DELAY for some places. Only step 5 is timed, and slow."""
    step, sleep = 0, streams.sleep if device == "sim" else time.sleep

    def pause(place):
        if step == 5 and (place != "last rank" or group.rank() == group.size() - 1):
            sleep(DELAY * delays.get(place, 0))

    @gradwire.per_tensor
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            pause("update")
            for param in self.param_groups[0]["params"]:
                param -= 0.01 * param.grad

    plan = mode.removeprefix(CLASS)
    # With peers, the times ride on the next roll call, and are read in the round after it.
    steps = 6 if group.size() == 1 or plan == "async" else 7
    special = {"optimizer": {"shard_optimizer": True}, "async": {"kvstore": "dist_async"}}
    path = forced("auto" if plan in special else plan, group.rank(), 4096)
    with on(device, group), path as options:
        job = Job(group, options | special.get(plan, {}), device, as_class=CLASS in mode)
        model = Net(lambda: pause("forward"), lambda: pause("backward"))
        kind = Descent if "update" in delays else torch.optim.SGD
        net, optimizer = job.wrap(model, kind(model.parameters(), {} if kind is Descent else 0.01))
        for step, x in enumerate(job.batches(steps, (200, 40)), start=1):
            pause("input")
            optimizer.zero_grad()
            loss = net(x).square().mean()
            pause("late input")
            pause("last rank")
            loss.backward()
            optimizer.step()
            if device == "sim" and step > 4:
                streams.synchronize()
        return job.optimizers[0].stats()


def check_each_part(ranks, size, mode, device):
    """A sleep lasts at least as long as asked. The upper bounds only exclude forward's delay."""
    delays = {"input": 1, "late input": 2, "forward": 4, "backward": 1}
    results = ranks.run(planted, size, mode, device, delays)
    for rank, stats in enumerate(results):
        known = [rank] if mode == "async" else range(size)
        assert [own.rank for own in stats.breakdown.ranks] == list(known)
        for own in stats.breakdown.ranks:
            assert 1.1 * DELAY < own.input_seconds < 7 * DELAY, own
            assert own.forward_seconds > 3.9 * DELAY, own
            assert 0.9 * DELAY < own.backward_seconds < 5 * DELAY, own
            assert (own.overlap is not None) == (len(known) > 1), own
    assert any(stats.breakdown.ranks[0].bytes_sent for stats in results) == (size > 1)
    assert mode == "async" or results[0].breakdown == results[-1].breakdown
