"""DDP's weights under clipping and GradScaler, with the updates still put off."""

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

from oracle import CASES, Custom, Scripts, check, in_turns, loss_of, mlp, sgd

script = Scripts()


@script()
def our_clipping(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for step, x in enumerate(job.batches()):
        optimizer.zero_grad()
        loss_of(net, x).backward()
        if step == 4 and job.rank == 0:
            job.see(model[2].weight.grad)
        if step == 5:
            model[0].weight.grad = None
            model[4].weight.grad = torch.ones_like(model[4].weight)
        job.see(job.clip(optimizer, 100.0 if step == 3 else 0.2))
        if step == 6:
            job.see(job.clip(optimizer, 0.1), model[0].bias.grad)
        optimizer.step()
    return model


@script()
def stock_clipping(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model[2:].parameters()))
    for x in job.batches():
        model.zero_grad()
        loss_of(net, x).backward()
        job.see(nn.utils.clip_grad_norm_(model.parameters(), 0.2, foreach=True))
        optimizer.step()
    return model


def _scaled(job, clip, **options):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters(), **options))
    scaler = torch.amp.GradScaler(job.device, init_scale=1024.0)
    for step, x in enumerate(job.batches()):
        optimizer.zero_grad()
        overflow = step == 5 and job.rank == job.size - 1
        scaler.scale(loss_of(net, x) * (1e38 if overflow else 1)).backward()
        if clip:
            scaler.unscale_(optimizer)
            job.clip(optimizer, 0.2)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    return model


@script()
def grad_scaler_with_fused_sgd_overflows_on_one_rank(job):
    return _scaled(job, clip=False, fused=True)


@script()
def grad_scaler_and_our_clipping(job):
    return _scaled(job, clip=True)


def _changing(job, change, model=None, loss=loss_of, steps=8):
    model = model or mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    job.latest = optimizer
    for step, x in enumerate(job.batches(steps)):
        optimizer.zero_grad()
        loss(net, x).backward()
        change(step, [param for param in model.parameters() if param.grad is not None])
        optimizer.step()
    return model


@script()
def stock_clipping_one_tensor_at_a_time(job):
    return _changing(job, lambda _, ps: job.see(clip_grad_norm_(ps, 0.2, foreach=False)))


@script()
def clipping_by_value(job):
    return _changing(job, lambda step, ps: nn.utils.clip_grad_value_(ps, 0.01, step % 2 == 0))


@script()
def clipping_by_hand(job):
    def clip(_, params):
        norm = sum(param.grad.norm().item() ** 2 for param in params) ** 0.5
        for param in params:
            param.grad *= min(1.0, 0.2 / norm)
            param.grad /= 2

    return _changing(job, clip)


@script()
def one_rank_alone_logs_the_norm(job):
    def log(step, params):
        if job.rank == job.size - 1 and step % 2:
            job.see(nn.utils.get_total_norm([param.grad for param in params]))

    return _changing(job, log)


@script()
def one_rank_reads_a_gradient_and_all_clip(job):
    def clip(step, params):
        if job.rank == 0 and step in (5, 6):
            job.see(params[step % 6].grad)
        job.see(clip_grad_norm_(params, 0.2))

    return _changing(job, clip)


@script(overlaps=None)
def the_norm_before_and_after_clipping(job):
    def clip(step, params):
        for param in params:
            param.grad.div_(3)
        if job.rank == 0 and step in (5, 6):
            job.see(params[step % 6].grad)
        job.see(clip_grad_norm_(params, 0.05))
        if job.rank == 1:
            job.see(nn.utils.get_total_norm([param.grad for param in params]))

    return _changing(job, clip)


@script(overlaps=None)
def gradients_changed_in_other_ways_before_clipping(job):
    def clip(_, params):
        params[0].grad.data.mul_(2)
        params[1].grad.add_(0.01)
        params[2].grad.clamp_(-0.01, 0.01)
        params[3].grad.zero_()
        params[4].grad.mul_(1e-30).mul_(1e-30).mul_(1e30).mul_(1e30)
        params[5].grad = params[5].grad * 3
        job.see(clip_grad_norm_(params, 0.05), job.clip(job.latest, 0.04))

    return _changing(job, clip)


@script(overlaps=False)
def clipping_by_another_norm(job):
    return _changing(job, lambda _, ps: job.see(clip_grad_norm_(ps, 0.05, float("inf"))))


@script()
def clipping_that_begins_late(job):
    return _changing(job, lambda step, ps: step > 4 and job.see(clip_grad_norm_(ps, 0.1)))


@script()
def a_factor_that_changes_after_it_was_applied(job):
    factor = torch.tensor(0.5)

    def scale(_, params):
        torch._foreach_mul_([param.grad for param in params], factor)
        factor.add_(0.1)

    return _changing(job, scale)


@script()
def clipping_with_an_embedding_and_mixed_dtypes(job):
    def forward(self, x):
        return self.wide(self.body(x + self.words((x[:, 0] > 0).long())).double()).float()

    model = Custom(forward, words=nn.Embedding(50, 12), body=mlp(), wide=nn.Linear(12, 12).double())
    return _changing(job, lambda _, ps: job.see(clip_grad_norm_(ps, 0.2)), model)


@script()
def a_norm_that_is_not_finite_raises_on_every_rank(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for step, x in enumerate(job.batches()):
        optimizer.zero_grad()
        (loss_of(net, x) * (float("nan") if (step, job.rank) == (5, 0) else 1)).backward()
        try:
            clip_grad_norm_(model.parameters(), 0.2, error_if_nonfinite=True)
        except RuntimeError:
            job.see(torch.tensor(step))
        else:
            optimizer.step()
    assert job.seen == [5]
    return model


@script()
def one_clip_and_one_scaler_over_two_fused_optimizers(job):
    model = mlp()
    first = optim.AdamW(model[0].parameters(), 0.01, eps=1e-4, fused=True)
    net, *optimizers = job.wrap(model, first, sgd(model[2:].parameters(), fused=True))
    scaler = torch.amp.GradScaler(job.device, init_scale=1024.0, growth_interval=3)
    for step, x in enumerate(job.batches(10)):
        model.zero_grad()
        scaler.scale(loss_of(net, x) * (1e38 if (step, job.rank) == (6, 0) else 1)).backward()
        # The second waits for a gradient that travels as factors. Any that had work queued by
        # then would be settled as they landed, and timing would decide what is deferred.
        for optimizer in reversed(optimizers):
            scaler.unscale_(optimizer)
        norm = clip_grad_norm_(model.parameters(), 0.2)
        job.see(norm.isfinite() if step == 6 else norm, torch.tensor(scaler.get_scale()))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    return model


@script()
def a_scale_that_is_no_power_of_two(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    scaler = torch.amp.GradScaler(job.device, init_scale=1000.0)
    for x in job.batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(net, x)).backward()
        scaler.unscale_(optimizer)
        job.see(clip_grad_norm_(model.parameters(), 0.2))
        scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CASES, 4))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)
