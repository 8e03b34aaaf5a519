"""What the engine promises beyond DDP's weights: exact bits, no needless waits, true stats."""

import dataclasses
import time
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn

import jobs
from gradwire.engine import guard
from gradwire.plan import planner
from oracle import Job, forced, loss_of, mlp, play, sgd, train
from ranks import patched


def clipped_run(group, mode, slice_bytes, width=64, steps=14):
    dense = patched(planner, "pays", lambda *_: False)
    with forced(mode, group.rank(), slice_bytes) as options, dense:
        job = Job(group, options)
        model = mlp(width)
        net, optimizer = job.wrap(model, torch.optim.AdamW(model.parameters(), 0.01))
        for x in job.batches(steps):
            optimizer.zero_grad()
            loss_of(net, x).backward()
            optimizer.clip_grad_norm_(0.1)
            optimizer.step()
        optimizer.synchronize()
    return model.state_dict(), optimizer.stats()


@pytest.mark.parametrize("size", [3, 4])
def test_no_tuned_choice_changes_a_bit(ranks, size):
    plans = [("auto", 0), ("inline", 0), ("sliced", 1000), ("sliced", 7000), ("baseline", 3000)]
    first, *others = (ranks.run(clipped_run, size, *plan)[0][0] for plan in plans)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_two_hosts_of_two_agree_with_one_level(ranks):
    flat = ranks.run(clipped_run, 4, "sliced", 2000)
    for state, stats in (nested := ranks.run(clipped_run, 4, "two_levels", 2000)):
        torch.testing.assert_close(state, nested[0][0], rtol=0, atol=0)
        torch.testing.assert_close(state, flat[0][0], rtol=1e-4, atol=1e-4)
        assert "within each of 2 hosts first" in stats.plan


def test_stats_count_the_least_bytes_and_explain_the_plan(ranks):
    state, stats = ranks.run(clipped_run, 4, "sliced", 2**17, 512, 20)[0]
    least = 20 * 2 * 3 / 4 * sum(weight.nbytes for weight in state.values())
    assert least <= stats.bytes_sent <= 1.01 * least
    assert (stats.steps, stats.deferred_parameters) == (20, 6)
    assert stats.compute_seconds > 0
    assert stats.wait_seconds > 0
    assert stats.plan.startswith("sliced")
    assert "Mbit/s" in stats.reason
    assert "priority=False" in ranks.run(clipped_run, 2, "baseline", 512)[0][1].reason
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.steps = 0


def ahead_of_the_other_rank(group, folder):
    """Rank 1 makes its last backward pass only after rank 0 has shown what needs no wait."""
    with forced("sliced", group.rank()) as options:
        job = Job(group, options | {"timeout": 10})
        model = mlp()
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        train(job, net, optimizer)
        optimizer.zero_grad()
        loss = loss_of(net, torch.ones(2, 12) * job.rank)
        while job.rank and not (folder / "done").exists():
            time.sleep(0.01)
        loss.backward()
        optimizer.step()
        forms = [(p.shape, p.dtype, p.device, p.numel(), p.grad.shape) for p in model.parameters()]
        assert all(isinstance(param, nn.Parameter) for param in model.parameters())
        optimizer.zero_grad(set_to_none=False)
        model.zero_grad(set_to_none=False)
        model.zero_grad()
        optimizer.stats()
        assert all(map(guard.is_protected, model.parameters()))
        (folder / "done").touch()
        optimizer.synchronize()
        assert {type(param) for param in model.parameters()} == {nn.Parameter}
    return forms, model.state_dict()


def test_metadata_and_zero_grad_do_not_wait(ranks, tmp_path):
    first, second = ranks.run(ahead_of_the_other_rank, 2, tmp_path)
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)


def _take_time(module, inputs, output):
    time.sleep(0.01)
    output.register_hook(lambda _: time.sleep(0.02))


def full_size(job):
    """12 MiB, which no route shrinks, in tensors that are packed, sent whole and cut."""
    widths = [12, 600, 600, 2200, 600, 12]
    model = nn.Sequential(
        *(m for a, b in pairwise(widths) for m in (nn.Conv1d(a, b, 1), nn.Tanh()))
    )
    for layer in model[1::2]:
        layer.register_forward_hook(_take_time)
    net, optimizer = job.wrap(model, sgd(model.parameters(), 0.01))
    for x in job.batches(15, (1, 12, 2)):
        optimizer.zero_grad()
        loss_of(net, x).backward()
        job.see(job.clip(optimizer, 0.5))
        optimizer.step()
    return model


def full_size_both_ways(rank):
    expected, found = (play(dist.group.WORLD, __name__, "full_size", m) for m in ("ddp", "auto"))
    for part in ("state", "seen"):
        torch.testing.assert_close(found[part], expected[part], rtol=2e-5, atol=2e-5)
    return dataclasses.asdict(found["stats"][0])


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_unpatched_planner_defers_a_large_model_and_gives_ddps_weights(tmp_path, size):
    # On loopback, the machine's load would decide between the plans.
    for stats in jobs.shaped(full_size_both_ways, size, 800e6, tmp_path):
        assert stats["plan"].startswith("sliced") and stats["deferred_parameters"] == 10, stats


def compiled_graphs(group):
    torch.compiler.reset()
    graphs = []
    job = Job(group, {})
    model = nn.Sequential(nn.Linear(12, 1024), *(nn.Linear(1024, 1024) for _ in range(3)))
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    net = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)
    train(job, net, optimizer, lambda net, x: net(x).square().mean(), steps=5)
    return len(graphs), model.state_dict()


def test_a_large_compiled_model_is_cut_so_that_pushes_overlap(ranks):
    first, second = ranks.run(compiled_graphs, 2)
    assert 1 < first[0] <= 4
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
