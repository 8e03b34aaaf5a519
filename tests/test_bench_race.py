"""The contenders and the way that they are timed, in one process."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from gradwire.bench import race, sharding
from gradwire.bench.case import MIB, Case
from gradwire.bench.contenders import Contender, Ddp, Gradwire, ddp_settings
from gradwire.bench.group import RankGroup
from gradwire.bench.workloads import workload


@pytest.fixture
def everyone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield RankGroup()
    dist.destroy_process_group()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, monotonic=lambda: clock.now)
    clock.process_time = lambda: clock.now / 2
    monkeypatch.setattr(race, "time", clock)
    monkeypatch.setattr("gradwire.bench.rounds.time", clock)
    return clock


class Deferring:
    """A step of 1 s, whose last quarter runs in the next step or in the drain."""

    peer = False

    def __init__(self, name, clock, turns):
        self.name, self.clock, self.turns, self.owed = name, clock, turns, 0.0

    def step(self):
        self.clock.now += self.owed + 0.75
        self.owed = 0.25

    def close(self):
        pass

    def drain(self):
        self.clock.now += self.owed
        self.owed = 0.0
        self.turns.append(self.name)

    def digest(self):
        return b""

    def stats(self):
        return None


def test_rounds_time_whole_periods_in_changing_order_within_the_budget(everyone, clock):
    turns = []
    contenders = [Deferring(name, clock, turns) for name in "abc"]
    records = race.Race(Case(seconds=100), None, everyone).rounds(contenders, 1.0)

    assert 85 < clock.now <= 100
    assert {block.seconds[0] / block.steps for r in records for block in r.blocks} == {1.0}
    assert {block.processor[0] for r in records for block in r.blocks} == {0.5}
    orders = {"".join(turns[start : start + 3]) for start in range(0, len(turns), 3)}
    assert len(orders) > 2
    assert all(sorted(order) == ["a", "b", "c"] for order in orders)


def test_a_small_budget_still_gives_three_rounds(everyone, clock):
    (record,) = race.Race(Case(seconds=1), None, everyone).rounds([Deferring("a", clock, [])], 1.0)
    assert len(record.blocks) == 3


def test_sweep_keeps_the_two_fastest_settings(everyone, clock, monkeypatch):
    def step(self):
        clock.now += costs[self.name]

    costs = {"DDP default": 2, "DDP 1 MiB view": 4, "DDP 4 MiB view": 1, "DDP 9 MiB view": 3}
    monkeypatch.setattr(Ddp, "step", step)
    case = Case(model="lenet", paced=False, buckets=(1, 4, 9))
    times, best = race.Race(case, workload(case), everyone).sweep(100 * MIB)
    assert times == costs
    assert [contender.name for contender in best] == ["DDP 4 MiB view", "DDP default"]


def test_buckets_larger_than_the_model_are_one_setting():
    assert ddp_settings(Case(buckets=(25, 1, 4, 100)), 2 * MIB) == [None, 1, 4]


@pytest.mark.parametrize("setting", [None, 10])
def test_a_paced_model_fills_the_buckets_that_its_real_size_would(everyone, setting):
    def tensors_a_bucket(work, ddp):
        for _ in range(2):
            work.loss(ddp, next(work.batches(0))).backward()
        return [len(bucket.parameters()) for bucket in ddp.reducer._get_zeros_like_grad_buckets()]

    small = Case(model="resnet18", paced_mib=4, paced_step=0.001)
    work = workload(small)
    full = workload(replace(small, paced_mib=4 / work.scale))
    stock = torch.nn.parallel.DistributedDataParallel(full.model(), bucket_cap_mb=setting)
    expected = tensors_a_bucket(full, stock)
    assert len(expected) >= 3
    assert tensors_a_bucket(work, Ddp(small, work, 0, setting).model) == expected


def test_compiled_contenders_share_no_graph(monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda m, **kw: compile_(m, backend=backend, **kw))
    case = Case(model="lenet", paced=False, compile=True, batch=2)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(3):
            contender = Contender(case, workload(case), 0)
            contender.step()
            contender.step()
    assert len(graphs) == 3


def test_the_declared_optimizer_takes_torchs_steps():
    def weights(declared):
        case = Case(model="lenet", paced_mib=0.1, paced_step=0.001, declared=declared)
        contender = Contender(case, workload(case), 0)
        assert isinstance(contender.optimizer, torch.optim.SGD) != declared
        for _ in range(3):
            contender.step()
        return list(contender.model.parameters())

    torch.testing.assert_close(weights(True), weights(False))


def test_scaling_leaves_the_clipped_step_alone():
    def weights(**changes):
        case = Case(model="lenet", paced_mib=0.1, paced_step=0.001, **changes)
        contender = Contender(case, workload(case), 0)
        contender.step()
        return torch.cat([p.detach() for p in contender.model.parameters()])

    clipped = weights(clip="stock")
    torch.testing.assert_close(weights(clip="stock", grad_scaler=True), clipped)
    assert clipped.norm() == pytest.approx(1e-3, rel=1e-3)
    assert weights().norm() > 10 * clipped.norm()


def sharded_weights(group):
    case = Case(model="lenet", paced=False, batch=2, shard="weights", buckets=(0.1,))
    ways = [partial(Ddp, bucket_mib=None), Gradwire, *sharding.fsdp_settings(case)]
    found = []
    for way in ways:
        work = workload(case)
        work.optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.01)
        contender = way(case, work, group.rank())
        for _ in range(3):
            contender.step()
        params = contender.model.parameters()
        found.append([getattr(p, "full_tensor", p.clone)().detach() for p in params])
    return found


def test_fsdp_as_it_is_tuned_here_still_gives_ddps_weights(ranks):
    expected, *others = ranks.run(sharded_weights, 4)[0]
    torch.testing.assert_close(others, [expected] * 3)
