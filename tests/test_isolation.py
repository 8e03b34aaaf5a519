"""gradwire leaves other code alone, and leaves nothing behind."""

import gc
import os
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire
import jobs
from gradwire.comm.link import Link
from gradwire.errors import PeerError, UsageError
from oracle import Job, forced, loss_of, mlp, sgd, train
from ranks import in_a_child

TORCHS_STATE = """
import sys, torch, torch._dynamo.output_graph
from torch.nn.modules import module
state = [
    [len(hooks) for name, hooks in vars(module).items() if name.startswith("_global_") and hooks],
    list(torch.utils._foreach_utils._foreach_supported_types),
    list(sys.modules["torch.optim.optimizer"]._foreach_supported_types),
    dict(vars(torch._dynamo.output_graph.OutputGraph)),
    dict(vars(sys.modules.get("torch.jit._recursive", torch.version))),
    list(torch._dynamo.callback_handler.start_callbacks),
    torch.overrides._get_overloaded_args,
    torch._dynamo.convert_frame._compile,
    torch._dynamo.guards.GuardBuilder.TENSOR_MATCH,
    torch.nn.Module._save_to_state_dict,
    len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
    torch.nn.parallel.DistributedDataParallel,
    torch.nn.parallel.DistributedDataParallel._active_ddp_module,
]
"""


def torchs_state():
    exec(TORCHS_STATE, scope := {})
    return scope["state"]


def test_importing_patches_nothing():
    code = f"{TORCHS_STATE}\nbefore = state\nfrom gradwire import *\n{TORCHS_STATE}"
    subprocess.run([sys.executable, "-c", f"{code}\nassert state == before"], check=True)


def resources():
    return [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]


def comes_true(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def hang_up_last():
    """The peer's connections end while this rank's threads still wait on them."""
    say_goodbye = Link._say_goodbye
    Link._say_goodbye = lambda *args: (say_goodbye(*args), time.sleep(0.2))


def ending(rank, folder, how):
    if rank == 1:
        hang_up_last()
    # Autograd starts its threads in the first backward pass.
    torch.ones(1, requires_grad=True).backward()
    before, models = (torchs_state(), resources()), []
    for options in (
        {},
        {"compression": "2bit"},
        {"shard_optimizer": True},
        {"shard": "gradients"},
        *[{"shard": "weights"}] * (how == "close"),
        {"kvstore": "dist_async"},
    ):
        with forced("sliced", rank) as forcing:
            job = Job(dist.group.WORLD, forcing | options)
            models.append(model := mlp(200))
            net, optimizer = job.wrap(model, inner := sgd(model.parameters()))
            train(job, net, optimizer)
        assert torchs_state() != before[0]
        assert optimizer.stats().deferred_parameters or options.keys() - {"compression"}
        if how == "close":
            optimizer.close()
            assert torchs_state() == before[0]
        else:
            del job, optimizer
        assert comes_true(lambda: (torchs_state(), resources()) == before), (options, resources())
        dist.barrier()  # A rank that exits closes one of its peer's sockets.
        assert type(inner) is torch.optim.SGD
        assert {type(param) for param in model.parameters()} == {nn.Parameter}
        assert not any(vars(param) for param in model.parameters())
        assert not any("_compiled_call_impl" in vars(module) for module in model.modules())
        # The model is an ordinary one again: this rank's gradient stays its own.
        if rank == 0:
            loss_of(model, torch.ones(2, 12)).backward()
    weights = [weakref.ref(model[0].weight) for model in models]
    torch.save(models[0].state_dict(), folder / f"{how}{rank}")
    job = optimizer = inner = net = model = models = None
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_closing_or_dropping_an_optimizer_finishes_its_step_and_undoes_everything(tmp_path):
    for how in ("close", "drop"):
        (folder := tmp_path / how).mkdir()
        endings = jobs.run(ending, 2, folder, how)
        assert [each.status for each in endings] == [0, 0], [each.error for each in endings]
    first, *others = map(torch.load, sorted(tmp_path.glob("*/[cd]*[01]")))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def dropping_a_wrapper(rank, folder):
    torch.ones(1, requires_grad=True).backward()
    before = torchs_state(), resources()
    with forced("sliced", rank) as options:
        job, model = Job(dist.group.WORLD, options, as_class=True), mlp(200)
        train(job, *job.wrap(model, optimizer := sgd(model.parameters())))
    assert job.optimizers[0].stats().deferred_parameters
    del job
    assert comes_true(lambda: (torchs_state(), resources()) == before), resources()
    dist.barrier()
    assert type(optimizer) is torch.optim.SGD
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    torch.save(model.state_dict(), folder / f"weights{rank}")


def test_dropping_a_ddp_wrapper_finishes_its_step_and_undoes_everything(tmp_path):
    endings = jobs.run(dropping_a_wrapper, 2, tmp_path)
    assert [each.status for each in endings] == [0, 0], endings[0].output
    torch.testing.assert_close(*map(torch.load, tmp_path.glob("weights*")), rtol=0, atol=0)


def closing_one_of_two(group):
    with forced("sliced", group.rank()) as options:
        job = Job(group, options)
        model = mlp()
        net, one, two = job.wrap(model, sgd(model[0].parameters()), sgd(model[2:].parameters()))
        train(job, net, one)
        one.close()
        one.close()
        train(job, net, two)
    with pytest.raises(UsageError, match="has been closed"):
        one.step()
    assert (one.stats().steps, one.findings, len(one.state_dict()["state"])) == (8, [], 2)
    assert group.size() == 1 or two.stats().deferred_parameters
    return model.state_dict()


@pytest.mark.parametrize("size", [1, 2])
def test_a_closed_optimizer_still_reports_and_another_goes_on(ranks, size):
    states = ranks.run(closing_one_of_two, size)
    torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)


def forking_after_a_failure(group):
    with forced("sliced", group.rank()) as options:
        job = Job(group, options)
        models = [mlp() for _ in range(5)]
        for model in models:
            train(job, *job.wrap(model, sgd(model.parameters())))
        # Rank 0 steps on gradients that will never come.
        for model, optimizer in zip(models[1:], job.optimizers[1:], strict=True):
            if job.rank == 0:
                loss_of(model, torch.ones(2, 12)).backward()
                optimizer.step()
            dist.barrier(group)
            if job.rank == 1:
                optimizer.close()
        train(job, models[0], job.optimizers[0])
        assert job.optimizers[0].stats().deferred_parameters
        reads = [in_a_child(model[0].bias.tolist) for model in models]
        assert reads[0] == models[0][0].bias.tolist()
        assert job.rank or all(isinstance(each, PeerError) for each in reads[1:])
        train(job, models[0], job.optimizers[0])


def test_a_forked_child_reads_present_weights_though_other_optimizers_have_failed(ranks):
    ranks.run(forking_after_a_failure, 2)


def exporting(group, mode, strict):
    """After probing steps, deferred ones, and the fourth, which times the loader."""
    with forced(mode, group.rank()) as options:
        job = Job(group, options)
        model, x = mlp(200), torch.ones(2, 12)
        net, optimizer = job.wrap(model, sgd(model.parameters(), 0.01))

        def after(step):
            if job.rank == 0 and step in (0, 3, 5, 7):
                exported = torch.export.export(model, (x,), strict=strict)
                assert torch.equal(exported.module()(x), model(x))
                del exported
                gc.collect()

        train(job, net, optimizer, after=after, steps=10)
    return optimizer.stats().deferred_parameters


@pytest.mark.parametrize(
    ("size", "mode", "strict"), [(1, "auto", True), (2, "sliced", True), (2, "sliced", False)]
)
def test_export_works_after_any_step(ranks, size, mode, strict):
    assert ranks.run(exporting, size, mode, strict)[-1] == (6 if size > 1 else 0)


def compiling_another_model(group):
    graphs = []
    other = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
    other = torch.compile(other, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with forced("sliced", group.rank(), 2**20) as options:
        job = Job(group, options)
        model = mlp(1100)
        net, optimizer = job.wrap(model, sgd(model.parameters(), 0.001))
        train(
            job,
            net,
            optimizer,
            after=lambda step: step > 2 and other(torch.ones(2, 1024)),
            steps=10,
        )
    return len(graphs), optimizer.stats()


def test_compiling_another_model_changes_neither(ranks):
    for graphs, stats in ranks.run(compiling_another_model, 2):
        assert (graphs, stats.deferred_parameters, stats.routes["2.weight"]) == (1, 6, "factors")


def speedometer_without_an_optimizer(rank, folder):
    before = resources()
    with gradwire.Speedometer(every=1, quiet=True) as meter:
        assert meter.update(1 + rank)["samples"] == 3
    dist.destroy_process_group()
    assert comes_true(lambda: resources() < before)


def test_the_jobs_own_link_ends_with_its_process_group(tmp_path):
    endings = jobs.run(speedometer_without_an_optimizer, 2, tmp_path)
    assert [each.status for each in endings] == [0, 0], endings[0].output
