"""Misuse is refused with its cause, rather than trained on."""

import copy
import gc
import re

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.errors import GradwireError, UsageError
from oracle import Custom, Extension, Job, affine, forced, loss_of, mlp, sgd, train

misuses = []


def misuse(message):
    def collect(script):
        misuses.append(pytest.param(script.__name__, message, id=script.__name__))
        return script

    return collect


def wrapped(job, model):
    return job.wrap(model, sgd(model.parameters()))


@misuse(r"parameter 0.weight is torch.float32 \(24, 12\) .* but .* \(25, 12\) .* on rank 1")
def other_shape(job):
    wrapped(job, mlp(24 + job.rank))


@misuse("parameter 4.weight is torch.float32 .* but torch.float64")
def other_dtype(job):
    model = mlp()
    model[4].to(torch.float64 if job.rank else torch.float32)
    wrapped(job, model)


@misuse("rank 1 has parameter 5.weight and rank 0 does not")
def further_layer(job):
    wrapped(job, mlp().append(nn.Linear(12, 12) if job.rank else nn.Tanh()))


@misuse("parameter 2.bias .*frozen")
def frozen_on_one_rank(job):
    model = mlp()
    model[2].bias.requires_grad_(job.rank == 0)
    wrapped(job, model)


@misuse("2.bias is frozen on rank 1 but not on rank 0")
def frozen_on_one_rank_later(job):
    model = mlp()
    net, optimizer = wrapped(job, model)
    train(job, net, optimizer)
    model[2].bias.requires_grad_(job.rank == 0)
    train(job, net, optimizer)


@misuse("priority is True on rank 0 but False on rank 1")
def other_options(job):
    job.options["priority"] = job.rank == 0
    wrapped(job, mlp())


@misuse("out of step")
def a_step_on_one_rank_alone(job):
    net, optimizer = wrapped(job, mlp())
    for step, x in enumerate(job.batches()):
        loss_of(net, x).backward()
        if step != 5 or job.rank:
            optimizer.step()


@misuse("both DistributedDataParallel and gradwire")
def ddp_passed_in(job):
    wrapped(job, DistributedDataParallel(mlp(), process_group=job.group))


@misuse("both DistributedDataParallel and gradwire")
def ddp_before(job):
    wrapper = DistributedDataParallel(mlp(), process_group=job.group)
    wrapped(job, wrapper.module)


@misuse("both DistributedDataParallel and gradwire")
def ddp_after(job):
    model, _ = wrapped(job, mlp())
    DistributedDataParallel(model, process_group=job.group)


def shard(job, model):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=DeviceMesh.from_group(job.group, "cpu"))


@misuse("both FSDP and gradwire")
def fsdp_before(job):
    wrapped(job, shard(job, mlp()))


@misuse("both FSDP and gradwire")
def fsdp_after(job):
    model, optimizer = wrapped(job, mlp())
    train(job, shard(job, model), optimizer, steps=1)


@misuse("weight was read by code that gradwire cannot see")
def a_raw_pointer_reads_a_weight_after_the_probes(job):
    functions = iter([affine] * 6 + [Extension.apply] * 2)
    weight = nn.Parameter(torch.randn(12, 12))
    model = Custom(lambda self, x: next(functions)(x, self.weight), weight=weight)
    train(job, *wrapped(job, model))


@misuse("Move and cast the model before")
def cast_after_wrapping(job):
    model, optimizer = wrapped(job, mlp())
    train(job, model.double(), optimizer, lambda net, x: loss_of(net, x.double()))


@misuse("weight has no values yet")
def lazy_module(job):
    wrapped(job, nn.LazyLinear(3))


@misuse("Save optimizer.state_dict")
def copying_the_optimizer(job):
    copy.deepcopy(wrapped(job, mlp())[1])


def attempt(group, name):
    with forced("sliced", group.rank()) as options:
        try:
            globals()[name](Job(group, options | {"timeout": 5}))
        except GradwireError as error:
            return str(error)
        finally:
            gc.collect()
    return "no error"


@pytest.mark.parametrize(("name", "message"), misuses)
def test_every_rank_is_told(ranks, name, message):
    for error in ranks.run(attempt, 2, name):
        assert re.search(message, error), error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kvstore": "p3"}, "Choose from auto, dist_sync, dist_device_sync, dist_async"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"timeout": float("nan")}, "positive number of seconds"),
    ],
)
def test_bad_options(options, message):
    model = mlp()
    with pytest.raises(UsageError, match=message):
        gradwire.DistributedOptimizer(sgd(model.parameters()), model, **options)


def test_arguments_in_the_wrong_order_or_wrapped_twice():
    model = mlp()
    optimizer = gradwire.DistributedOptimizer(sgd(model.parameters()), model)
    with pytest.raises(UsageError, match="not Sequential and SGD"):
        gradwire.DistributedOptimizer(model, sgd(model.parameters()))
    with pytest.raises(UsageError, match="only once"):
        gradwire.DistributedOptimizer(optimizer, model)
