"""DDP's values under `shard`: the other files' scripts, and some about shards themselves."""

import copy
import os
import random

import pytest
import test_batch_weight as weights
import test_same_clipping as clipping
import test_same_compiled as compiled
import test_same_loops as loops
import test_same_models as models
import test_same_optimizers as optimizers
import test_same_reads as reads
import test_same_wrapper as wrapper
import torch
from torch import nn

import gradwire
from oracle import CLASS, Custom, Extension, Scripts, check, forced, loss_of, mlp, sgd, train

script = Scripts()
GRADIENTS = [(2, "gradients/sliced"), (3, "gradients/collective"), (3, "gradients/two_levels")]
WEIGHTS = [(3, "weights/sliced"), (4, "weights/two_levels"), (2, "weights/collective")]
#: They read whole gradients or `optimizer.state`, or step in ways that need all tensors.
UNFIT = {
    *(loops.model_zero_grad_in_place, loops.optimizer_zero_grad_in_place),
    *(loops.accumulation_without_no_sync, clipping.our_clipping),
    *(clipping.one_rank_reads_a_gradient_and_all_clip, clipping.the_norm_before_and_after_clipping),
    *(clipping.gradients_changed_in_other_ways_before_clipping, optimizers.third_party_optimizer),
    *(optimizers.step_hooks_run_once_and_see_averages, optimizers.lbfgs),
    *(optimizers.checkpoint_of_the_optimizer, optimizers.kept_optimizer_state),
    *(reads.every_way_to_read_a_gradient, reads.gradients_written_before_the_step),
    *(reads.kept_gradients, wrapper.zero_redundancy_optimizer, wrapper.an_update_by_hand),
    *(wrapper.uneven_inputs, wrapper.uneven_inputs_divided_by_the_ranks_that_have_some),
}


def norms(model):
    return [param.grad.norm() for param in model.parameters() if param.grad is not None]


@script()
def accumulating_and_zeroing_in_place(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for step, x in enumerate(job.batches()):
        (optimizer if step % 2 else model).zero_grad(set_to_none=step == 5)
        loss_of(net, x).backward()
        with job.no_sync(optimizer):
            loss_of(net, x.cos()).backward()
        loss_of(net, x.sin()).backward()
        job.see(*norms(model))
        optimizer.step()
    return model


@script()
def every_kind_of_clipping(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for x in job.batches():
        optimizer.zero_grad()
        loss_of(net, x).backward()
        job.see(job.clip(optimizer, 0.4))
        for param in model.parameters():
            param.grad.data.div_(1.5)
        if job.rank == 1:
            job.see(*norms(model), model[0].weight.grad.detach().norm(2))
        for order in (1, torch.inf):
            job.see(nn.utils.clip_grad_norm_(model.parameters(), 2 / order + 0.03, order))
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        job.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        model[4].bias.grad = torch.ones(12)
        optimizer.step()
    return model


@script(overlaps=None, tolerance=1e-4)
def each_rank_takes_the_layers_in_its_own_order(job):
    chance = random.Random(job.rank)

    def forward(self, x):
        for layer in chance.sample(list(self.layers), chance.randint(2, 5)):
            x = x + layer(x).tanh()
        return x

    model = Custom(forward, layers=nn.ModuleList(mlp() for _ in range(6)))
    inner = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4)
    train(job, *job.wrap(model, inner, find_unused_parameters=True))
    return model


@script(tolerance=2e-3)
def muon_beside_adamw(job):
    model = mlp(32)
    matrices = [model[2].weight, model[4].weight]
    rest = [param for param in model.parameters() if all(param is not each for each in matrices)]
    net, *both = job.wrap(model, torch.optim.AdamW(rest, eps=1e-4), torch.optim.Muon(matrices))
    for x in job.batches():
        model.zero_grad()
        loss_of(net, x).backward()
        for optimizer in both:
            optimizer.step()
    return model


@script(tolerance=1e-4)
def adafactor(job):
    model = mlp()
    train(job, *job.wrap(model, torch.optim.Adafactor(model.parameters())))
    return model


@script()
def adapters_on_frozen_weights(job):
    def forward(self, x):
        for layer, (down, up) in zip(self.base, self.adapters, strict=True):
            x = x + layer(x) + up(down(x))
        return x

    pairs = (nn.ModuleList([nn.Linear(12, 2), nn.Linear(2, 12)]) for _ in range(3))
    base = nn.ModuleList(mlp() for _ in range(3)).requires_grad_(False)
    model = Custom(forward, base=base, adapters=nn.ModuleList(pairs))
    train(job, *job.wrap(model, sgd(model.adapters.parameters(), 0.01)))
    return model


@script()
def mirrored(job):
    model = nn.Sequential(mlp(), nn.LayerNorm(12), nn.GELU(), mlp(), nn.GELU(), mlp())
    if job.options is not None:
        gradwire.mirror(model, "deep")
    train(job, *job.wrap(model, sgd(model.parameters())))
    return model


@script(overlaps=None)
def a_kernel_that_takes_a_raw_pointer(job):
    weight = nn.Parameter(torch.randn(12, 12))
    model = Custom(lambda m, x: m.net(Extension.apply(x, m.weight)), weight=weight, net=mlp())
    train(job, *job.wrap(model, sgd(model.parameters())))
    return model


@script(overlaps=None)
def one_rank_swaps_in_other_weights_and_back(job):
    model = mlp()
    other = copy.deepcopy(model)

    @torch.no_grad()
    def evaluate(step):
        if job.rank == 0:
            kept = [param.data if step % 2 else param.clone() for param in model.parameters()]
            for values in (other.parameters(), kept):
                for param, value in zip(model.parameters(), values, strict=True):
                    setattr(param, "data", value.data) if step % 2 else param.copy_(value)
                job.see(model(reads.PROBE))

    train(job, *job.wrap(model, sgd(model.parameters())), after=evaluate)
    return model


def _cases():
    """This file's scripts run at both levels. For the others, levels and paths take turns."""
    modules = loops, models, clipping, optimizers, reads, wrapper
    borrowed = [each for module in modules for each in module.script if each not in UNFIT]
    for at, training in enumerate([*script, *borrowed]):
        layouts = [GRADIENTS[at % 3], WEIGHTS[at % 3]]
        if os.environ.get("EVERY_MODE"):
            layouts = GRADIENTS + WEIGHTS
        elif training not in script:
            layouts = [layouts[training in reads.script or at % 2]]
        for size, mode in layouts:
            yield size, CLASS * (training in wrapper.script) + mode, training
    for training in script:
        yield 2, CLASS + "weights/sliced", training
    yield 2, "weights/baseline", loops.accumulation_with_no_sync
    yield 2, "gradients/sliced", compiled.whole_before_wrapping_as_one_graph


@pytest.mark.parametrize(
    ("size", "mode", "training"), sorted(_cases(), key=lambda c: c[2].__name__)
)
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)


def compiled_around_released_weights(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    train(job, torch.compile(net, backend="aot_eager"), optimizer)
    return model


def test_a_compiled_model_runs_right_with_released_weights(ranks):
    check(ranks, compiled_around_released_weights, 2, "weights/sliced")


def weighted(group, mode):
    torch.manual_seed(0)
    model = weights.mlp()
    with forced(mode, group.rank()) as options:
        inner = sgd(model.parameters())
        optimizer = gradwire.DistributedOptimizer(inner, model, process_group=group, **options)
        for step in range(weights.STEPS):
            model.zero_grad(set_to_none=step % 2 == 0)
            for number, x in enumerate(weights.pieces(step, group.rank())):
                optimizer.set_batch_weight(len(x))
                if number or step % 3 == 0:
                    loss_of(model, x).backward()
                else:
                    with optimizer.no_sync():
                        loss_of(model, x).backward()
            optimizer.clip_grad_norm_(0.3)
            optimizer.step()
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("mode", ["gradients/sliced", "weights/collective"])
def test_batch_weights(ranks, mode):
    for state in ranks.run(weighted, 3, mode):
        torch.testing.assert_close(state, weights.on_all_samples(3), rtol=2e-5, atol=2e-5)
