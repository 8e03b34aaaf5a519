"""DDP's weights, however the loop calls backward and clears gradients."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus

from oracle import CASES, Scripts, check, in_turns, loss_of, mlp, sgd, train

script = Scripts()


def _clearing(job, clear, **options):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters(), **options))
    for step, x in enumerate(job.batches()):
        loss_of(net, x).backward()
        optimizer.step()
        clear(model, optimizer)
        if step == 5:
            job.see(model[0].weight.grad)
    return model


@script()
def model_zero_grad(job):
    return _clearing(job, lambda model, _: model.zero_grad())


@script()
def model_zero_grad_in_place(job):
    return _clearing(job, lambda model, _: model.zero_grad(set_to_none=False))


@script()
def optimizer_zero_grad_in_place(job):
    return _clearing(job, lambda _, optimizer: optimizer.zero_grad(False), foreach=True)


@script()
def zero_grad_between_forward_and_backward(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for x in job.batches():
        loss = loss_of(net, x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def _accumulating(job, quiet):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters(), 0.03))
    for index, x in enumerate(job.batches(21)):
        last = index % 3 == 2
        with job.no_sync(optimizer) if quiet and not last else contextlib.nullcontext():
            loss_of(net, x).backward()
        if index == 16:
            # Under no_sync() this is the rank's own sum.
            job.see(model[2].weight.grad)
        if last:
            job.clip(optimizer, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model


@script()
def accumulation_with_no_sync(job):
    return _accumulating(job, quiet=True)


@script()
def accumulation_without_no_sync(job):
    return _accumulating(job, quiet=False)


@script()
def two_forwards_and_one_backward(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    train(job, net, optimizer, lambda net, x: loss_of(net, x) + loss_of(net, 2 * x) / 4)
    return model


@script()
def a_discarded_backward(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for step, x in enumerate(job.batches()):
        loss_of(net, 3 * x).backward()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        loss_of(net, x).backward()
        optimizer.step()
    return model


@script()
def gradient_penalty(job):
    model = mlp()

    def loss(net, x):
        out = net(x.requires_grad_())
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return out.square().mean() + slope.square().mean()

    train(job, *job.wrap(model, sgd(model.parameters())), loss)
    return model


@script()
def gan(job):
    forger, critic = mlp(), mlp()
    forge, forger_step = job.wrap(forger, sgd(forger.parameters()))
    judge, critic_step = job.wrap(critic, sgd(critic.parameters()))
    for x in job.batches():
        fake = forge(x.flip(0))
        critic_step.zero_grad()
        softplus(-judge(x)).mean().backward()
        softplus(judge(fake.detach())).mean().backward()
        critic_step.step()
        forger_step.zero_grad()
        softplus(-judge(fake)).mean().backward()
        forger_step.step()
    return nn.ModuleList([forger, critic])


def average_by_hand(job, params):
    """The oracle for loops that DDP cannot run."""
    for param in params if job.options is None else ():
        if param.grad is not None:
            dist.all_reduce(param.grad, group=job.group)
            param.grad /= job.size


def wrap_without_ddp(job, model, *optimizers):
    if job.options is not None:
        return job.wrap_optimizers(model, *optimizers)
    for param in model.parameters():
        dist.broadcast(param.data, 0, group=job.group)
    return optimizers


@script()
def gan_in_one_module_that_freezes_its_critic(job):
    forger, critic = model = nn.ModuleList([mlp(), mlp()])
    forger_step, critic_step = wrap_without_ddp(
        job, model, sgd(forger.parameters()), sgd(critic.parameters())
    )
    for x in job.batches():
        critic.requires_grad_(True)
        critic_step.zero_grad()
        (softplus(-critic(x)) + softplus(critic(forger(x).detach()))).mean().backward()
        average_by_hand(job, critic.parameters())
        critic_step.step()
        critic.requires_grad_(False)
        forger_step.zero_grad()
        softplus(-critic(forger(x))).mean().backward()
        average_by_hand(job, forger.parameters())
        forger_step.step()
    return model


@script()
def unfrozen_later(job):
    model = mlp()
    model[0].requires_grad_(False)
    (optimizer,) = wrap_without_ddp(job, model, sgd(model[2:].parameters()))
    for step, x in enumerate(job.batches(14)):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        average_by_hand(job, model.parameters())
        optimizer.step()
        if step == 4:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})
        if step == 9:
            model[4].requires_grad_(False)
    return model


@script()
def parameters_outside_the_model(job):
    model, first, second = mlp(), nn.Parameter(torch.ones(12)), nn.Parameter(torch.ones(12))
    (optimizer,) = wrap_without_ddp(job, model, sgd([*model.parameters(), first]))
    for step, x in enumerate(job.batches(12)):
        if step == 5:
            optimizer.add_param_group({"params": [second]})
        optimizer.zero_grad()
        loss_of(model, x * first + (second if step >= 5 else 0)).backward()
        average_by_hand(job, [*model.parameters(), first, second])
        optimizer.step()
    return nn.ParameterList([*model.parameters(), first, second])


@script(overlaps=False)
def gradients_set_by_hand(job):
    model = mlp()
    params = list(model.parameters())
    (optimizer,) = wrap_without_ddp(job, model, sgd(params))
    for x in job.batches():
        for param, grad in zip(params, torch.autograd.grad(loss_of(model, x), params), strict=True):
            # The transposed strides differ from the parameter's.
            param.grad = grad.t().contiguous().t()
        average_by_hand(job, params)
        optimizer.step()
    return model


@script()
def one_rank_skips_its_backward(job):
    model = mlp()
    (optimizer,) = wrap_without_ddp(job, model, sgd(model.parameters()))
    for step, x in enumerate(job.batches()):
        optimizer.zero_grad()
        skip = step == 5 and job.rank == 1
        if not skip or job.options is None:
            (loss_of(model, x) * (not skip)).backward()
        average_by_hand(job, model.parameters())
        job.see(job.clip(optimizer, 0.2))
        optimizer.step()
    return model


@script()
def every_backward_under_no_sync(job):
    model = mlp()
    (optimizer,) = wrap_without_ddp(job, model, sgd(model.parameters()))
    for x in job.batches():
        optimizer.zero_grad()
        with optimizer.no_sync() if job.options else contextlib.nullcontext():
            loss_of(model, x).backward()
        average_by_hand(job, model.parameters())
        optimizer.step()
    return model


@script()
def a_new_optimizer_for_the_same_model(job):
    model = mlp()
    for rate in (0.1, 0.02):
        (optimizer,) = wrap_without_ddp(job, model, sgd(model.parameters(), rate))
        job.optimizers = job.optimizers[-1:]
        for x in job.batches(6):
            optimizer.zero_grad()
            loss_of(model, x).backward()
            average_by_hand(job, model.parameters())
            optimizer.step()
    return model


@script()
def the_users_own_collectives(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for x in job.batches():
        optimizer.zero_grad()
        loss = loss_of(net, x)
        loss.backward()
        total = loss.detach().clone()
        dist.all_reduce(total, group=job.group)
        optimizer.step()
        dist.barrier(group=job.group)
        weights = [torch.empty(12, 24) for _ in range(job.size)]
        dist.all_gather(weights, model[4].weight, group=job.group)
        job.see(total, *weights)
    return model


@script()
def gradient_hooks(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    model[2].weight.register_hook(lambda grad: grad * 3)

    def clamp(param):
        param.grad.clamp_(-0.01, 0.01)

    model[4].weight.register_post_accumulate_grad_hook(clamp)
    train(job, net, optimizer)
    return model


@script()
def a_backward_pass_that_raises_on_every_rank_is_skipped(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))

    def try_a_batch(step):
        # DDP cannot go on after such a pass, so the oracle leaves it out.
        if job.options is None or step not in (0, 5, 6):
            return
        # Ranks run out of memory at different places.
        hook = model[2 * ((job.rank + step) % 2)].weight.register_hook(lambda _: 1 / 0)
        optimizer.zero_grad()
        with pytest.raises(ZeroDivisionError):
            loss_of(net, torch.ones(2, 12, device=job.device)).backward()
        hook.remove()

    train(job, net, optimizer, after=try_a_batch, steps=12)
    return model


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CASES, 4))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)
