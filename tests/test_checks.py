"""Each live check, on real ranks with the fault injected, and silence without one."""

import logging
import math
import re
import time
from dataclasses import asdict

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire
from gradwire.cores import cores
from gradwire.health import timer
from gradwire.health.breakdown import Breakdown
from gradwire.health.probe import Probe
from gradwire.health.vitals import Times
from jobs import shaped
from oracle import Job, forced
from pauses import Slow

FAULT_AT = 7


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def _train(group, fault, steps, plan=None):
    rank, handler = group.rank(), _Lines()
    logging.getLogger("gradwire").addHandler(handler)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 4))
    inner = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    seeds = {"same data": 0, "same data in pairs": rank // 2}
    data = torch.Generator().manual_seed(seeds.get(fault, rank))
    scaler = torch.amp.GradScaler("cpu", enabled=fault == "overflow")
    last, seen = rank == group.size() - 1, {}
    torch.set_num_threads(len(cores()) + 1 if fault == "threads" else 1)
    try:
        with forced(plan or "inline", rank, 2**16):
            optimizer = gradwire.DistributedOptimizer(inner, model, process_group=group)
            for step in range(1, steps + 1):
                now = step == FAULT_AT and last
                if fault == "slow loader":
                    time.sleep(0.05)
                x, y = torch.randn(8, 300, generator=data), torch.randint(4, (8,), generator=data)
                if fault == "drift" and now:
                    with torch.no_grad():
                        model[0].weight[17, 5] += 1e-4
                if fault == "nan input" and now:
                    x[3, 7] = math.nan
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x), y)
                if fault == "slow rank" and last and step >= FAULT_AT:
                    time.sleep(0.04)
                if fault in ("nan weight", "overflow", "mended") and now:
                    loss = loss + model[0].weight[:, 9].sum() * math.inf
                scaler.scale(loss).backward()
                if fault == "mended":
                    for param in model.parameters():
                        param.grad.nan_to_num_(0, 0, 0)
                scaler.step(optimizer)
                scaler.update()
                if rank == 0:
                    for found in optimizer.findings:
                        seen.setdefault(found.code, step)
            return optimizer.findings, seen, handler.lines
    finally:
        torch.set_num_threads(1)
        logging.getLogger("gradwire").removeHandler(handler)


def _only(results, code):
    """The finding, which all ranks share, and which rank 0 alone has logged once."""
    findings = [[f for f in found if f.code == code] for found, _, _ in results]
    assert len(findings[0]) == 1 and all(each == findings[0] for each in findings), results
    assert [sum(code in line for line in lines) for _, _, lines in results] == [1] + [0] * (
        len(results) - 1
    )
    assert findings[0][0].advice and results[0][1][code] <= FAULT_AT + 30
    return findings[0][0]


@pytest.mark.parametrize(("size", "plan"), [(1, "inline"), (2, "inline"), (3, "sliced")])
def test_a_healthy_run_is_silent(ranks, size, plan):
    assert ranks.run(_train, size, None, 45, plan) == [([], {}, [])] * size


def test_ranks_with_the_same_data_are_named(ranks):
    assert "ranks 0 and 1" in _only(ranks.run(_train, 2, "same data", 8), "duplicate_data").evidence
    found = _only(ranks.run(_train, 3, "same data in pairs", 8, "sliced"), "duplicate_data")
    assert "ranks 0 and 1 were" in found.evidence


@pytest.mark.parametrize("plan", ["inline", "sliced"])
def test_one_drifted_number_names_its_parameter_and_rank(ranks, plan):
    found = _only(ranks.run(_train, 3, "drift", 30, plan), "workers_disagree")
    assert "parameter 0.weight on rank 2 differed" in found.evidence


@pytest.mark.parametrize(("size", "plan"), [(1, "inline"), (2, "inline"), (3, "sliced")])
def test_nan_names_the_first_rank_and_parameter(ranks, size, plan):
    results = ranks.run(_train, size, "nan weight", 10, plan)
    assert f"At step 7, the gradient of 0.weight was NaN or infinite on rank {size - 1}." in (
        _only(results, "nan").evidence
    )
    assert [found.code for found in results[0][0]] == ["nan"]


def test_nan_in_the_very_last_step_is_found(ranks):
    assert (
        "on rank 1" in _only(ranks.run(_train, 2, "nan input", FAULT_AT, "sliced"), "nan").evidence
    )


@pytest.mark.parametrize("fault", ["overflow", "mended"])
def test_an_overflow_that_is_handled_is_silent(ranks, fault):
    for findings, seen, lines in ranks.run(_train, 2, fault, 12, "sliced"):
        # Mending reads each gradient, which costs the overlap.
        others = [line for line in lines if fault != "mended" or "overlap" not in line]
        assert (findings, seen, others) == ([], {}, [])


def test_a_straggler_is_named(ranks):
    results = ranks.run(_train, 3, "slow rank", 32)
    assert "rank 2 takes" in _only(results, "straggler").evidence
    assert [found.code for found in results[0][0]] == ["straggler"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_slow_loader_is_found(ranks, size):
    results = ranks.run(_train, size, "slow loader", 26)
    assert "between step() and the next forward" in _only(results, "input_bound").evidence
    assert [found.code for found in results[0][0]] == ["input_bound"]


class _Busy(nn.Linear):
    def __init__(self, pause):
        super().__init__(8, 8)
        self.pause = pause

    def forward(self, x):
        self.pause()
        return super().forward(x)


class _Augmentation(nn.Module):
    def forward(self, x, pause):
        pause()
        return x


def _spending(group, on, as_class):
    """Most of each timed step goes into one thing."""
    step, job = 0, Job(group, {}, as_class=as_class)

    def pause(place=on):
        time.sleep(0.04 * (place == on and timer.is_timed(step)))

    model, other = nn.Linear(8, 8), _Busy(pause)
    net, optimizer = job.wrap(model, torch.optim.SGD(model.parameters(), 0.01))
    if on == "generator":
        other, second = job.wrap(other, torch.optim.SGD(other.parameters(), 0.01))
    for step, x in enumerate(job.batches(21, (4, 8)), start=1):
        x = _Augmentation()(x, lambda: pause("augmentation"))
        with torch.no_grad():
            x = other(x) if on in ("teacher", "generator") else x
        loss = Slow.apply(net(x), lambda: pause("loss"), lambda: pause("loss")).square().mean()
        pause("loading after forward")
        loss.backward()
        optimizer.step()
        if on == "generator" and step % 2:
            other(x).sum().backward()
            second.step()
    found = [found for each in job.optimizers for found in each.findings]
    return [each.evidence for each in found if each.code == "input_bound"]


@pytest.mark.parametrize(
    ("size", "on", "as_class"), [(1, "teacher", False), (2, "generator", True), (2, "loss", False)]
)
def test_another_model_or_a_heavy_loss_is_not_input(ranks, size, on, as_class):
    assert ranks.run(_spending, size, on, as_class) == [[]] * size


@pytest.mark.parametrize(
    ("size", "on", "where"),
    [
        (2, "loading after forward", "between forward and backward on ranks 0 and 1"),
        (1, "augmentation", "between step() and the next forward on rank 0"),
    ],
)
def test_loading_is_found_wherever_it_happens(ranks, size, on, where):
    for (evidence,) in ranks.run(_spending, size, on, True):
        assert where in evidence


def _disagreements(job):
    return [f for f in job.optimizers[0].findings if f.code == "workers_disagree"]


def _perturbing(group, how, as_class, restores):
    job, model = Job(group, {}, as_class=as_class), nn.Linear(12, 4)
    net, optimizer = job.wrap(model, inner := torch.optim.SGD(model.parameters(), 0.01))
    for x in job.batches(23):
        home = [param.detach().clone() for param in model.parameters()]
        if how != "noise":
            with job.no_sync(optimizer):
                net(x).square().mean().backward()
        for param in model.parameters():
            param.data.add_(torch.randn_like(param) if how == "noise" else param.grad, alpha=0.05)
        optimizer.zero_grad()
        net(x).square().mean().backward()
        for param, value in zip(model.parameters(), home if restores else (), strict=False):
            param.data = value
        (inner if how == "ascent, with the inner step" else optimizer).step()
        optimizer.zero_grad()
    return _disagreements(job)


@pytest.mark.parametrize(
    ("how", "as_class"),
    [("ascent", False), ("ascent", True), ("ascent, with the inner step", False), ("noise", True)],
)
def test_weights_may_differ_during_a_pass_as_under_sam(ranks, how, as_class):
    assert ranks.run(_perturbing, 2, how, as_class, True) == [[], []]
    assert all(ranks.run(_perturbing, 2, how, as_class, False))


def _searching(group, as_class, cured):
    job, model = Job(group, {}, as_class=as_class), nn.Linear(12, 4)
    # One trial a step keeps the ranks in step, whatever their losses.
    lbfgs = torch.optim.LBFGS(model.parameters(), 9, 1, 2, line_search_fn="strong_wolfe")
    net, optimizer = job.wrap(model, lbfgs)
    for x in job.batches(12):

        def closure(x=x):
            optimizer.zero_grad()
            (loss := (net(x) - x[:, :4]).square().mean()).backward()
            if cured:
                dist.all_reduce(loss := loss.detach() / job.size, group=group)
            return loss

        optimizer.step(closure)
        if found := _disagreements(job):
            return found[0].advice
    return None


@pytest.mark.parametrize("as_class", [False, True])
def test_a_line_search_is_named_and_its_cure_works(ranks, as_class):
    assert "LBFGS's line search" in ranks.run(_searching, 2, as_class, False)[0]
    assert ranks.run(_searching, 2, as_class, True) == [None, None]


def _renorming(group, max_norm):
    job, model = Job(group, {}), nn.Embedding(100, 8, max_norm=max_norm)
    net, optimizer = job.wrap(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(22):
        net(torch.tensor([2 * step + job.rank])).sum().backward()
        optimizer.step()
        if max_norm is None:
            model.weight.data.renorm_(2, 0, 1.0)
    return [found.advice for found in _disagreements(job)]


def test_an_embeddings_max_norm_is_named_and_its_cure_works(ranks):
    (advice,) = ranks.run(_renorming, 2, 1.0)[0]
    assert "Embedding(max_norm=1.0)" in advice and "renorm_(2, 0, 1.0)" in advice
    assert ranks.run(_renorming, 2, None) == [[], []]


def _joining(group):
    job, model = (
        Job(group, {}, as_class=True),
        nn.Sequential(*(nn.Linear(12, 12) for _ in range(9))),
    )
    net, optimizer = job.wrap(model, torch.optim.SGD(model.parameters(), 0.01))
    for _ in range(3):
        with net.join():
            for x in job.batches(2 + 3 * job.rank):
                net(x).sum().backward()
                optimizer.step()
    return _disagreements(job)


def test_a_rank_that_has_joined_early_does_not_disagree(ranks):
    assert ranks.run(_joining, 2) == [[], []]


def _on_a_slow_link(rank):
    model = nn.Conv1d(250, 250, 4)
    optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    for _ in range(16):
        optimizer.zero_grad()
        model(torch.randn(2, 250, 8)).square().mean().backward()
        optimizer.step()
    findings = [(found.code, found.evidence, found.advice) for found in optimizer.findings]
    return findings, asdict(optimizer.stats().breakdown)


def test_a_slow_link_is_found_with_the_gain_of_each_remedy(tmp_path):
    ((code, evidence, advice),), step = shaped(_on_a_slow_link, 2, 1e8, tmp_path)[0]
    assert code == "network_bound"
    assert 70 < float(re.search(r"([\d,]+) Mbit/s", evidence)[1]) < 160
    gains = dict(re.findall(r"(bf16|2bit|Double|10 times).*: ([\d.]+) times the speed", advice))
    assert float(gains["2bit"]) > float(gains["bf16"]) > 1.5 < float(gains["Double"]) <= 2
    step = Breakdown.from_json(step)
    assert all(f"{each.action}: {each.gain:.2f} times" in advice for each in step.remedies[:4])
    for own in step.ranks:
        assert own.link_wait_seconds > own.seconds / 2 and own.overlap < 0.5
        assert own.bytes_sent == pytest.approx(1e6, rel=0.2)


def test_more_threads_than_cores(ranks):
    found = _only(ranks.run(_train, 2, "threads", 6), "oversubscribed")
    assert f"OMP_NUM_THREADS={max(1, len(cores()) // 2)}" in found.advice


@pytest.mark.parametrize("shape", [(300, 200), (64, 3000), (3000, 64), (96, 64, 3, 3), (256, 256)])
def test_the_sample_of_a_gradient_meets_every_row_and_column(shape):
    def seen(grad):
        probe = Probe([])
        probe.sample(0, grad)
        return probe.take(0, 0.0, Times(), [0]).bad == 0

    assert not seen(torch.ones(shape))
    for dimension in (0, 1):
        for index in range(0, shape[dimension], 1 + shape[dimension] // 40):
            assert seen(torch.ones(shape).index_fill_(dimension, torch.tensor(index), math.nan))


def _profile(group, every_thread):
    torch.manual_seed(group.rank())
    model = nn.Linear(300, 200)
    inner = torch.optim.SGD(model.parameters(), lr=0.01)
    config = torch.profiler._ExperimentalConfig(profile_all_threads=every_thread)
    with forced("sliced", group.rank(), 2**16):
        optimizer = gradwire.DistributedOptimizer(inner, model, process_group=group)
        with torch.profiler.profile(experimental_config=config) as profile:
            for _ in range(8):
                model(torch.randn(400, 300)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return [(event.name, event.thread) for event in profile.events() if "gradwire" in event.name]


def test_a_trace_names_pushes_pulls_and_waits(ranks):
    names = {name for events in ranks.run(_profile, 2, False) for name, _ in events}
    assert names == {f"gradwire.{name}" for name in ("push", "pull", "wait", "update")}
    assert len({thread for _, thread in ranks.run(_profile, 2, True)[0]}) > 1
