"""Each live check, on real ranks with the fault injected, and silence without one."""

import logging
import math
import re
import time

import pytest
import torch
from torch import nn

import gradwire
from gradwire.cores import cores
from gradwire.health.probe import Probe
from jobs import shaped
from oracle import forced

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


def _on_a_slow_link(rank):
    model = nn.Conv1d(250, 250, 4)
    optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    for _ in range(16):
        optimizer.zero_grad()
        model(torch.randn(2, 250, 8)).square().mean().backward()
        optimizer.step()
    return [(found.code, found.evidence, found.advice) for found in optimizer.findings]


def test_a_slow_link_is_found_with_the_gain_of_each_remedy(tmp_path):
    ((code, evidence, advice),) = shaped(_on_a_slow_link, 2, 1e8, tmp_path)[0]
    assert code == "network_bound"
    assert 70 < float(re.search(r"([\d,]+) Mbit/s", evidence)[1]) < 160
    gains = dict(re.findall(r"(bf16|2bit|Double|10 times).*: ([\d.]+) times the speed", advice))
    assert float(gains["2bit"]) > float(gains["bf16"]) > 1.5 < float(gains["Double"]) <= 2


def test_more_threads_than_cores(ranks):
    found = _only(ranks.run(_train, 2, "threads", 6), "oversubscribed")
    assert f"OMP_NUM_THREADS={max(1, len(cores()) // 2)}" in found.advice


@pytest.mark.parametrize("shape", [(300, 200), (64, 3000), (3000, 64), (96, 64, 3, 3), (256, 256)])
def test_the_sample_of_a_gradient_meets_every_row_and_column(shape):
    def seen(grad):
        probe = Probe([])
        probe.sample(0, grad)
        return probe.take(0, 0.0, 0.0, [0]).bad == 0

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
