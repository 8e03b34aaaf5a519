"""gradwire's DDP class against torch's, over DDP's whole surface."""

import copy
import gc
import inspect
import io
import logging
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.errors import UsageError
from oracle import (
    CLASS,
    CLASS_CASES,
    Job,
    Scripts,
    check,
    forced,
    in_turns,
    loss_of,
    mlp,
    sgd,
    train,
)
from ranks import logged

script = Scripts()


def normed():
    return nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), mlp())


@script()
def an_optimizer_made_later_and_arguments_that_only_tune(job):
    tuning = {"bucket_cap_mb": 1, "gradient_as_bucket_view": True, "static_graph": True}
    (net,) = job.wrap(mlp(), **tuning)
    assert isinstance(net, DistributedDataParallel)
    assert list(net.state_dict()) == [f"module.{name}" for name in net.module.state_dict()]
    train(job, net, sgd(net.parameters()))
    return net


@script()
def accumulation_by_the_flag(job):
    net, optimizer = job.wrap(model := normed(), sgd(model.parameters(), 0.03))
    for index, x in enumerate(job.batches(21)):
        net.require_backward_grad_sync = index % 3 == 2
        loss_of(net, x).backward()
        job.see(model[1].running_mean)
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@script()
def only_the_forward_decides_whether_a_pass_is_averaged(job):
    net, optimizer = job.wrap(model := mlp(), sgd(model.parameters(), 0.03))
    for x in job.batches():
        with net.no_sync():
            loss = loss_of(net, x)
        loss.backward()
        loss_of(model, 2 * x).backward()
        job.see(model[2].weight.grad)
        loss = loss_of(net, x / 2)
        with net.no_sync():
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _evaluating(job, **options):
    net, optimizer = job.wrap(model := normed(), sgd(model.parameters()), **options)

    @torch.no_grad()
    def after(step):
        job.see(model[1].running_var)
        for _ in range(2 * (step in (2, 5))):
            job.see(net.eval()(torch.ones(2, 12)))
        net.train()

    train(job, net, optimizer, after=after)
    return model


@script()
def buffers_travel_before_each_forward(job):
    return _evaluating(job)


@script()
def buffers_stay_each_ranks_own(job):
    with warnings.catch_warnings(action="ignore"):
        return _evaluating(job, broadcast_buffers=False)


@script()
def ignored_parameters_and_buffers(job):
    model, job.unshared = normed(), ["0.weight"]
    ignored = [*job.unshared, "1.running_mean"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    train(job, *job.wrap(model, sgd(model.parameters())))
    return model


@script()
def a_parameter_outside_the_wrapper_stays_each_ranks_own(job):
    model, job.unshared = nn.Sequential(mlp(), nn.Linear(12, 12)), ["1.weight", "1.bias"]
    net, optimizer = job.wrap(model[0], optim.AdamW(model.parameters(), 0.01, eps=1e-4))
    train(job, nn.Sequential(net, model[1]), optimizer)
    return model


@script()
def one_optimizer_over_two_wrappers(job):
    model = nn.Sequential(normed(), normed())
    net, optimizer = nn.Sequential(*(job.wrap(each)[0] for each in model)), sgd(model.parameters())
    for x in job.batches():
        loss_of(net, x).backward()
        job.see(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
        optimizer.zero_grad()
    if job.optimizers and job.options["kvstore"] != "auto":
        assert all(each.stats().deferred_parameters for each in job.optimizers)
    return model


def _uneven(job, joining):
    net, optimizer = job.wrap(model := normed(), sgd(model.parameters()))
    for _ in range(2):
        with joining(net):
            train(job, net, optimizer, steps=6 + job.rank)
    return model


@script(overlaps=None)
def uneven_inputs(job):
    # A rank that has joined early makes fewer steps, so its momentum differs from then on.
    job.unshared = dict(normed().named_parameters())
    return _uneven(job, lambda net: net.join())


@script(overlaps=None)
def uneven_inputs_divided_by_the_ranks_that_have_some(job):
    return _uneven(job, lambda net: Join([net], divide_by_initial_world_size=False))


@script()
def a_copy_and_a_pickle_train_on(job):
    if job.size != dist.get_world_size():
        # DDP pickles only with the default group.
        return an_optimizer_made_later_and_arguments_that_only_tune(job)
    net, optimizer = job.wrap(model := mlp(), sgd(model.parameters()), process_group=None)
    train(job, net, optimizer)
    if job.rank == 0:
        job.see(copy.deepcopy(net).module[2].weight)
    torch.save(net, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    job.optimizers = [loaded] if job.optimizers else []
    train(job, loaded, sgd(loaded.parameters()))
    return loaded


@script()
def a_model_wrapped_again(job):
    model = normed()
    for _ in range(2):
        job.forget()
        train(job, *job.wrap(model, sgd(model.parameters())))
    return model


@script(overlaps=None)
def zero_redundancy_optimizer(job):
    (net,) = job.wrap(model := mlp())
    options = {"process_group": job.group, "lr": 0.1, "momentum": 0.9}
    train(job, net, ZeroRedundancyOptimizer(model.parameters(), optim.SGD, **options))
    return model


@script(overlaps=False)
def an_update_by_hand(job):
    (net,) = job.wrap(model := mlp())
    for x in job.batches():
        loss_of(net, x).backward()
        for param in model.parameters():
            param.data -= 0.1 * param.grad.data
        model.zero_grad()
    return model


@script()
def a_step_that_raised_is_no_harm(job):
    net, optimizer = job.wrap(model := mlp(), sgd(model.parameters()))
    train(job, net, optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(job, net, optimizer, steps=2)
    return model


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CLASS_CASES, 3))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)


def accumulating_with_adam(job):
    net, optimizer = job.wrap(model := normed(), optim.AdamW(model.parameters(), 0.01))
    for index, x in enumerate(job.batches(24)):
        net.require_backward_grad_sync = index % 2 == 1
        loss_of(net, x).backward()
        if index % 2 == 1:
            optimizer.step()
            optimizer.zero_grad()
    return net


accumulating_with_adam.tolerance, accumulating_with_adam.overlaps = 0.0, True


@pytest.mark.parametrize("mode", ["inline", "sliced", "collective"])
def test_two_ranks_get_ddps_own_bits(ranks, mode):
    check(ranks, accumulating_with_adam, 2, CLASS + mode)


def test_a_wrapper_on_the_default_group_can_be_copied_and_pickled(ranks):
    check(ranks, a_copy_and_a_pickle_train_on, 4, CLASS + "sliced")


def in_pairs(job):
    pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    model, job.unshared = normed(), dict(normed().named_parameters())
    train(job, *job.wrap(model, sgd(model.parameters()), process_group=pairs[job.rank % 2]))
    return model


def test_subgroups(ranks):
    assert check(ranks, in_pairs, 4, CLASS + "sliced")[0].deferred_parameters


def _halved(group, bucket):
    return default_hooks.allreduce_hook(group, bucket).then(lambda done: done.value() / 2)


def hooked(job, hook=_halved):
    net, optimizer = job.wrap(model := normed(), sgd(model.parameters()))
    with logged() as lines:
        net.register_comm_hook(job.group, hook)
        train(job, net, optimizer)
    said = [line for level, line in lines if level == logging.WARNING]
    assert len(said) == (job.options is not None and job.rank == 0 and hook is _halved)
    assert all("torch's own DDP, because it has the communication hook _halved" in s for s in said)
    return model


def hooked_for_16_bits(job):
    return hooked(job, default_hooks.fp16_compress_hook)


hooked_for_16_bits.tolerance = 2e-3


def test_a_custom_hook_runs_on_torchs_ddp_and_one_line_says_why(ranks):
    (stats,) = check(ranks, hooked, 2, CLASS + "sliced")
    assert (stats.steps, stats.bytes_sent) == (8, 0) and "_halved" in stats.reason


def test_the_hook_for_16_bits_becomes_compression(ranks):
    (stats,) = check(ranks, hooked_for_16_bits, 2, CLASS + "sliced")
    assert "compressed to fp16" in stats.plan and stats.deferred_parameters


def traffic(group):
    sent = []
    for passes in (1, 4):
        with forced("inline", group.rank()) as options:
            job = Job(group, options, as_class=True)
            net, optimizer = job.wrap(model := nn.LayerNorm(12), sgd(model.parameters()))
            for index, x in enumerate(job.batches(6 * passes), 1):
                net.require_backward_grad_sync = index % passes == 0
                loss_of(net, x).backward()
                if index % passes == 0:
                    optimizer.step()
        sent.append(net.stats().bytes_sent)
    return sent


def test_accumulation_sends_once_a_step(ranks):
    assert ranks.run(traffic, 2) == [[6 * 24 * 4] * 2] * 2


def beside_a_distributed_optimizer(job):
    """The adapters use both. Once the wrapper has gone, every pass is averaged again."""
    net, optimizer = job.wrap(model := mlp(), sgd(model.parameters()))
    if job.options is not None:
        (optimizer,) = job.wrap_optimizers(model, optimizer)
    train(job, net, optimizer)
    if job.options is not None:
        job.forget()
        job.optimizers, net = [optimizer], model
        gc.collect()
    train(job, net, optimizer, steps=3)
    return model


def test_a_distributed_optimizer_may_share_the_model(ranks):
    assert check(ranks, beside_a_distributed_optimizer, 2, CLASS + "sliced")[0].deferred_parameters


def refusals(group):
    for options in ({"compression": "8bit"}, {"kvstore": "dist_async"}, {"timeout": -1}):
        with pytest.raises(UsageError, match=next(iter(options))):
            gradwire.DistributedDataParallel(mlp(), process_group=group, **options)
    with pytest.raises(TypeError, match="shard_optimizer"):
        gradwire.DistributedDataParallel(mlp(), process_group=group, shard_optimizer=True)


def test_bad_options_are_refused(ranks):
    ranks.run(refusals, 2)


def test_the_signature_names_ddps_arguments_for_code_that_inspects_it():
    ours, torchs = map(
        inspect.signature, (gradwire.DistributedDataParallel, DistributedDataParallel)
    )
    assert list(ours.parameters)[: len(torchs.parameters)] == list(torchs.parameters)
    assert "compression" in ours.parameters
