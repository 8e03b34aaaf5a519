"""DDP's weights, whatever the optimizer and the schedule."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim

from gradwire.grains import GRAINS, Grain
from oracle import CASES, Scripts, check, in_turns, loss_of, mlp, sgd, train

script = Scripts()


@script()
def momentum_past_the_second_plan(job):
    model = mlp()
    train(job, *job.wrap(model, sgd(model.parameters())), steps=16)
    return model


@script()
def adamw_in_groups(job):
    model = mlp()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "lr": 0.03},
    ]
    train(job, *job.wrap(model, optim.AdamW(groups, lr=0.01, foreach=True)))
    return model


# Muon orthogonalises in bfloat16, which magnifies rounding.
@script(tolerance=2e-3)
def muon_beside_adamw(job):
    model = mlp()
    muon = optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.01)
    adamw = optim.AdamW([p for p in model.parameters() if p.ndim == 1], lr=0.01)
    net, *optimizers = job.wrap(model, muon, adamw)
    for x in job.batches():
        loss_of(net, x).backward()
        for optimizer in optimizers:
            job.see(job.clip(optimizer, 0.1))
            optimizer.step()
            optimizer.zero_grad()
    return model


@script(overlaps=True)
def two_optimizers_on_the_same_parameters(job):
    model = mlp()
    net, one, two = job.wrap(model, sgd(model.parameters()), sgd(model[2].parameters(), 0.03))
    for x in job.batches():
        model.zero_grad()
        loss_of(net, x).backward()
        one.step()
        two.step()
    return model


@script()
def scheduler_before_wrapping_with_a_tensor_rate(job):
    model = mlp()
    inner = optim.Adam(model.parameters(), lr=torch.tensor(0.02))
    scheduler = optim.lr_scheduler.ExponentialLR(inner, 0.5)
    train(job, *job.wrap(model, inner), after=lambda _: scheduler.step())
    return model


@script()
def settings_changed_in_place(job):
    model = mlp()
    betas, rate = [0.9, 0.99], np.array(0.02)
    inner = optim.Adam(model.parameters(), lr=rate)
    inner.param_groups[0]["betas"] = betas

    def after(_):
        rate[...] *= 0.7
        betas[0] -= 0.05

    train(job, *job.wrap(model, inner), after=after)
    return model


class Dial(float):
    """A number whose value lies elsewhere."""

    value = 0.1

    def __neg__(self):
        return -self.value


@script(overlaps=False)
def a_setting_that_cannot_be_copied(job):
    model, rate = mlp(), Dial(0.1)
    after = lambda step: setattr(rate, "value", 0.1 / (2 + step))  # noqa: E731
    train(job, *job.wrap(model, sgd(model.parameters(), rate)), after=after)
    return model


@script(overlaps=False)
def a_parameter_listed_twice(job):
    model = mlp()
    inner = sgd(model.parameters(), 0.02)
    inner.param_groups[0]["params"].append(model[0].bias)
    train(job, *job.wrap(model, inner))
    return model


@script()
def scheduler_after_wrapping(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9)
    train(job, net, optimizer, after=lambda _: scheduler.step())
    return model


class Normalised(optim.SGD):
    """Counts steps by group and divides by the norm of all gradients, so it cannot be split."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            norm = torch.cat([p.grad.flatten() for p in group["params"]]).norm()
            for p in group["params"]:
                p -= group["lr"] / group["steps"] * p.grad / norm


@script(overlaps=False)
def third_party_optimizer(job):
    model = mlp()
    train(job, *job.wrap(model, Normalised(model.parameters(), lr=0.3)))
    return model


@script(overlaps=False)
def step_hooks_run_once_and_see_averages(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))

    def add_hooks(step):
        if step == 4:
            optimizer.register_step_pre_hook(lambda *_: job.see(model[0].weight.grad))
            optimizer.register_step_post_hook(lambda *_: job.see(model[4].weight))

    train(job, net, optimizer, after=add_hooks)
    return model


@script()
def closure(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for x in job.batches():

        def evaluate(x=x):
            optimizer.zero_grad()
            loss = loss_of(net, x)
            loss.backward()
            return loss

        job.see(optimizer.step(evaluate))
    return model


@script(overlaps=False, tolerance=1e-9)
def lbfgs(job):
    model = mlp().double()
    inner = optim.LBFGS(model.parameters(), lr=0.2, max_iter=3, tolerance_change=0)
    net, optimizer = job.wrap(model, inner)
    for x in job.batches(3):

        def evaluate(x=x):
            optimizer.zero_grad()
            loss = loss_of(net, x.double())
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return model


@script()
def checkpoint_of_the_optimizer(job):
    model = mlp()
    inner = optim.AdamW(model.parameters(), lr=0.01)
    net, optimizer = job.wrap(model, inner)
    saved = {}

    def after(step):
        if step == 3:
            saved.update(copy.deepcopy(optimizer.state_dict()))
            job.see(saved["state"][0]["exp_avg"])
        if step == 4:
            job.see(inner.state[model[4].weight]["exp_avg"])
        if step == 5:
            job.see(copy.deepcopy(inner).state_dict()["state"][2]["exp_avg_sq"])
        if step == 6:
            # `saved` stays alive, which must not cost the overlap.
            inner.load_state_dict(saved)

    train(job, net, optimizer, after=after, steps=9)
    return model


@script()
def kept_optimizer_state(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    kept = {}

    def after(step):
        if step == 3:
            kept.update(optimizer.state_dict()["state"])
        job.see(*(entry["momentum_buffer"] for entry in kept.values()))

    train(job, net, optimizer, after=after)
    return model


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CASES, 4))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)


def every_splittable_class(job):
    models = nn.ModuleList()
    for cls in (cls for cls, grain in GRAINS.items() if grain is not Grain.MODEL):
        model = nn.Sequential(*(nn.Linear(12, 12, bias=False) for _ in range(3)))
        train(job, *job.wrap(model, cls(model.parameters(), lr=0.01)))
        models.append(model)
    return models


def test_every_listed_optimizer_can_be_split(ranks):
    stats = check(ranks, every_splittable_class, 2, "collective")
    assert [each.deferred_parameters for each in stats] == [3] * 13
