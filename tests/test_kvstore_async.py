"""`dist_async`, in the store and in DistributedOptimizer; priorities; workers that leave or die."""

import copy
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import commands
import gradwire
import jobs
from gradwire import kvstore
from gradwire.errors import UsageError
from oracle import loss_of, mlp


def _counting_store(group=None, **options):
    store = kvstore.create("dist_async", process_group=group, timeout=20, **options)
    store.set_optimizer("sgd", learning_rate=1, rescale_grad=-1)
    return store


def _race(group):
    shapes = [(5,), (900, 700), (3, 3)]
    with _counting_store(group) as store:
        store.init([0, 1, 2], [torch.zeros(shape) for shape in shapes])
        ones, outs = [torch.ones(s) for s in shapes], [torch.empty(s) for s in shapes]
        for step in range(1, 41):
            store.push([0, 1, 2], ones, priority=step % 3)
            store.pull([2, 1, 0], outs[::-1], priority=step % 5)
            assert all(step <= out.min() == out.max() for out in outs), "lost or torn"
        store.barrier()
        store.pull([0, 1, 2], outs)
        assert all(out.eq(40 * group.size()).all() for out in outs)


def test_racing_pushes_are_neither_lost_nor_torn(ranks):
    ranks.run(_race, 4)


def _without_the_other(group):
    """Rank 1 does nothing until rank 0 is through, and then finds all of it."""
    with _counting_store(group) as store:
        out = torch.zeros(200_000)
        store.init(0, out)
        for _ in range(10 * (store.rank == 0)):
            store.pushpull(0, torch.ones(200_000), out)
        dist.barrier(group)
        store.pull(0, out)
        assert out.eq(10).all()


def test_no_worker_waits_for_another(ranks):
    ranks.run(_without_the_other, 2)


def _lead(group, bound, width):
    rank, leads = group.rank(), []
    with _counting_store(group, max_staleness=bound) as store:
        store.init(0, counts := torch.zeros(2, width))
        mine = torch.zeros(2, width).index_fill_(0, torch.tensor(rank), 1)
        for _ in range(8):
            time.sleep(0.03 * rank)
            store.pushpull(0, mine, counts)
            leads.append(int(counts[rank, -1] - counts[1 - rank, -1]))
        # A worker at a barrier holds nobody back.
        for _ in range(5 * rank):
            store.pushpull(0, mine, counts)
        store.barrier()
    return max(leads)


@pytest.mark.parametrize(("bound", "width"), [(0, 1), (2, 1), (2, 100_000)])
def test_max_staleness_bounds_the_lead(ranks, bound, width):
    assert ranks.run(_lead, 2, bound, width)[0] == bound


def _leaves_early(rank, folder):
    store, out = _counting_store(max_staleness=1), torch.zeros(200_000)
    store.init(0, out)
    time.sleep(0.5 * rank)
    for _ in range(1 + 9 * rank):
        store.pushpull(0, torch.ones(200_000), out)
    assert rank == 0 or out.eq(11).all()


def test_a_worker_that_finishes_early_keeps_serving(tmp_path):
    endings = jobs.run(_leaves_early, 2, tmp_path)
    assert [(ending.status, ending.output) for ending in endings] == [(0, "")] * 2


def _dies(rank, folder, how):
    store, out = _counting_store(), torch.zeros(200_000)
    store.init(0, out)
    for step in range(10**6):
        if rank == 1 and step == 5:
            jobs.mark(folder)
            os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else 1 / 0
        store.pushpull(0, out)


@pytest.mark.parametrize(("how", "message"), [("killed", "died"), ("raises", "ZeroDivisionError")])
def test_a_dead_worker_raises_on_the_others(tmp_path, how, message):
    endings = jobs.run(_dies, 3, tmp_path, how)
    for ending in endings[::2]:
        assert ending.error.startswith("PeerError: Rank 1") and message in ending.error
        assert ending.status == 1


def _arrivals(rank):
    store, order = kvstore.create("dist_sync"), []
    # Nothing overtakes the 1 MiB in flight to a peer, so a peer's half of a key is twice that.
    values = {name: torch.ones(1_200_000) for name in "abcd"}
    store.init(list(values), list(values.values()))
    for priorities in ((0, 0, 0, 0), (0, 0, 0, 9)):
        store.barrier()
        handles = {
            name: store.pushpull(name, values[name], priority=priority, async_op=True)
            for name, priority in zip(values, priorities, strict=True)
        }
        arrived = {}
        while len(arrived) < len(handles):
            arrived |= {name: None for name, handle in handles.items() if handle.is_completed()}
            time.sleep(0.002)
        order.append("".join(arrived))
    return order


def test_priority_changes_what_arrives_first(tmp_path):
    for equal, urgent in jobs.shaped(_arrivals, 2, 1.5e8, tmp_path):
        assert equal.index("d") == 3 and urgent.index("d") <= 1


def _wrapped(group, make=lambda params: torch.optim.Adam(params, 0.01), **options):
    torch.manual_seed(0)
    model = mlp(300)
    twin, inner = copy.deepcopy(model), make(model.parameters())
    options |= {"kvstore": "dist_async", "process_group": group, "timeout": 20}
    return (
        model,
        gradwire.DistributedOptimizer(inner, model, **options),
        twin,
        make(twin.parameters()),
    )


def _step(model, optimizer, seed):
    optimizer.zero_grad()
    loss_of(model, torch.randn(6, 12, generator=torch.Generator().manual_seed(seed))).backward()
    optimizer.step()


def _in_turns(group):
    """Ranks that take turns make the steps of one process."""
    model, optimizer, twin, oracle = _wrapped(group)
    for turn in range(7):
        for each in (optimizer, oracle):
            each.param_groups[0]["lr"] *= 0.8
        _step(twin, oracle, turn)
        if turn % group.size() == group.rank():
            optimizer.synchronize()
            _step(model, optimizer, turn)
        dist.barrier(group)
        if turn == 3:
            with pytest.raises(UsageError, match="consolidate_state_dict"):
                optimizer.state_dict()
            optimizer.consolidate_state_dict()
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            torch.testing.assert_close(saved[1]["state"], oracle.state_dict()["state"])
            model, optimizer, *_ = _wrapped(group)
            optimizer.load_state_dict(saved[1])
            model.load_state_dict(saved[0])
    optimizer.consolidate_state_dict()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert "asynchronous" in optimizer.stats().plan and optimizer.stats().bytes_sent > 0


def test_the_optimizer_makes_each_push_an_update_and_resumes(ranks):
    ranks.run(_in_turns, 3)


def _uneven(group, options):
    model, optimizer, *_ = _wrapped(group, lambda p: torch.optim.SGD(p, 0.1), **options)
    x = torch.randn(64, 12)
    before = loss_of(model, x).item()
    for step in range(30 if group.rank() else 10):
        _step(model, optimizer, 100 * group.rank() + step)
    optimizer.consolidate_state_dict()
    assert loss_of(model, x).item() < 0.6 * before
    weights = copy.deepcopy(model.state_dict())
    model[0].weight.data.clamp_(-0.01, 0.01)
    with pytest.raises(UsageError, match=r"0\.weight was changed outside step"):
        _step(model, optimizer, 0)
    return weights


@pytest.mark.parametrize("options", [{}, {"max_staleness": 1}, {"compression": "2bit"}])
def test_ranks_with_unequal_work_learn_and_end_alike(ranks, options):
    torch.testing.assert_close(*ranks.run(_uneven, 2, options), rtol=0, atol=0)


def test_train_asynchronously_and_resume_synchronously(tmp_path):
    commands.train(
        "--model mlp --epochs 1 --kvstore dist_async --max-staleness 2 --out {}", tmp_path
    )
    assert commands.summary(tmp_path)["val_accuracy"] > 0.5
    commands.train("--resume --epochs 2 --kvstore dist_sync --out {}", tmp_path, workers=1)
    assert commands.summary(tmp_path)["val_accuracy"] > 0.6
