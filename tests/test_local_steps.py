"""Local steps, against one process that plays all hosts with the plainest form of the rule."""

import contextlib
import copy
import os
import random
import time
from pathlib import Path

import fleet
import pytest
import torch
import torch.distributed as dist
from fleet import Fleet
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector

import commands
import gradwire
from gradwire.errors import UsageError
from gradwire.local.settings import LocalSettings
from gradwire.plan.schedule import part_bounds
from gradwire.train.recipe import Recipe
from oracle import forced, on
from ranks import logged

H, STEPS = 6, 27


@given(st.integers(1, 600))
def test_each_fragment_leaves_once_a_round_evenly_and_is_back_before_its_next_turn(steps):
    settings = LocalSettings(steps)
    turns = [step for step in range(1, 2 * steps + 1) if settings.due(step) is not None]
    assert [settings.due(step) for step in turns] == [*range(settings.fragments)] * 2
    gaps = torch.tensor(turns).diff()
    assert gaps.max() - gaps.min() <= 1 and gaps.max() <= settings.delay <= steps


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 48), nn.Linear(48, 2)).double()


def loss_of(model, rank, step):
    inputs = torch.randn(
        5, 8, generator=torch.Generator().manual_seed(100 * step + rank), device="cpu"
    )
    inputs = inputs.double().to(next(model.parameters()).device)
    return (model(inputs) - inputs[:, :2]).square().mean()


def oracle(hosts, settings, skips=()):
    """`skips` has pairs of a host's first rank and a step at which it does not update."""
    models = [build() for _ in hosts]
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    shares = torch.tensor([len(host) / sum(map(len, hosts)) for host in hosts], dtype=torch.float64)
    anchor = parameters_to_vector(models[0].parameters()).detach()
    momentum, flights = torch.zeros_like(anchor), {}
    bounds = part_bounds(len(anchor), settings.fragments, 256)

    def exchange(step, last):
        weights = torch.stack([parameters_to_vector(m.parameters()).detach() for m in models])
        for due in [each for each in flights if each == step or last]:
            part, sent, (rate, mu) = flights.pop(due)
            change = anchor[part] - shares @ sent
            momentum[part] = mu * momentum[part] + change
            anchor[part] -= rate * (change + mu * momentum[part])
            weights[:, part] = anchor[part] + settings.kept * (weights[:, part] - sent)
        if not last and (number := settings.due(step)) is not None:
            part, outer = (
                slice(*bounds[number : number + 2]),
                settings.outer((step - 1) // settings.steps),
            )
            flights[step + settings.delay] = part, weights[:, part].clone(), outer
        for model, own in zip(models, weights, strict=True):
            nn.utils.vector_to_parameters(own, model.parameters())
        return shares @ weights

    for step in range(1, STEPS + 1):
        for host, model, optimizer in zip(hosts, models, optimizers, strict=True):
            sum(loss_of(model, rank, step) / len(host) for rank in host).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.7)
            if (host[0], step) not in skips:
                optimizer.step()
            optimizer.zero_grad()
        exchange(step, False)
    return exchange(STEPS, True)


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach().cpu()


def learn(group, mode, options, device="cpu", habit=""):
    rank, dice = group.rank(), random.Random(group.rank())
    with on(device, group, default=False), forced(mode.removeprefix("class-"), rank) as forcing:
        options = {"local_steps": H, "process_group": group, **forcing, **options}
        net = model = build(rank).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        if mode.startswith("class-"):
            net = owner = gradwire.DistributedDataParallel(model, **options)
        else:
            optimizer = owner = gradwire.DistributedOptimizer(optimizer, model, **options)
        net = torch.compile(net, backend="aot_eager") if habit == "compiled" else net
        scaler = torch.amp.GradScaler("cpu", enabled=habit == "overflows")
        for step in range(1, STEPS + 1):
            time.sleep(dice.choice([0, 0, 0.005]))
            spoiled = habit == "overflows" and rank == 1 and step in (4, 5, 6, STEPS)
            scaler.scale(loss_of(net, rank, step) * (torch.inf if spoiled else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.7)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
            if habit == "overflows":
                dist.barrier(group)
        apart, stats = weights_of(model), owner.stats()
        owner.consolidate_state_dict()
        together = weights_of(model)
        owner.consolidate_state_dict()
        assert torch.equal(together, weights_of(model))
        return apart, together, stats, [found.code for found in owner.findings]


@pytest.mark.parametrize(
    ("mode", "size", "options", "device", "habit"),
    [
        ("auto", 3, {}, "cpu", ""),
        ("auto", 2, {"local_steps": 1, "outer_lr": 0.7, "outer_momentum": 0.9}, "cpu", ""),
        ("two_levels", 3, {}, "cpu", ""),
        ("class-two_levels", 4, {"local_steps": 11}, "cpu", ""),
        ("class-auto", 2, {}, "cpu", "compiled"),
        ("collective_two_levels", 4, {}, "cpu", ""),
    ],
    ids=["three", "H=1", "hosts", "class", "compiled", "collectives"],
)
def test_the_weights_are_the_oracles(ranks, mode, size, options, device, habit):
    hosts = [range(0, size, 2), range(1, size, 2)] if "two" in mode else [[r] for r in range(size)]
    results = ranks.run(learn, size, mode, options, device, habit)
    given = {"local_steps": H} | options
    expected = oracle(hosts, LocalSettings(*given.values()))
    for rank, (apart, together, stats, codes) in enumerate(results):
        torch.testing.assert_close(together, expected, rtol=1e-6, atol=1e-9)
        assert torch.equal(together, results[0][1])
        assert torch.equal(apart, results[0][0]) == (rank in hosts[0])
        assert not {"workers_disagree", "duplicate_data", "nan"} & set(codes)
        assert stats.steps == STEPS and stats.plan.startswith(f"local steps: {len(hosts)} replicas")
    if "two" in mode:
        assert results[0][2].deferred_parameters
    else:
        each_step = 2 * (size - 1) / size * expected.nbytes
        assert stats.bytes_sent == pytest.approx(STEPS / given["local_steps"] * each_step, rel=0.15)


@pytest.mark.parametrize("mode", ["auto", "class-auto"])
def test_a_host_whose_scaler_skips_steps_keeps_the_others_pace(ranks, mode):
    first, second = ranks.run(learn, 2, mode, {}, "cpu", "overflows")
    expected = oracle([[0], [1]], LocalSettings(H), [(1, step) for step in (4, 5, 6, STEPS)])
    assert torch.equal(first[1], second[1]) and (first[2].steps, second[2].steps) == (
        STEPS,
        STEPS - 4,
    )
    # A skipped step counts at the end of the next backward pass.
    assert (first[1] - expected).norm() < 0.05 * (expected - weights_of(build())).norm()


def test_compression_sends_less_and_makes_up_for_what_it_leaves_out(ranks):
    first, second = ranks.run(learn, 2, "auto", {"compression": "2bit", "local_steps": 2})
    expected = oracle([[0], [1]], LocalSettings(2))
    assert (
        torch.equal(first[1], second[1]) and first[2].bytes_sent < STEPS / 2 * expected.nbytes / 20
    )
    assert (first[1] - expected).norm() < 0.25 * (expected - weights_of(build())).norm()


def with_norms(group, mode, options, stop, saved):
    """It saves after step `stop`, or else resumes from `saved`, and returns all that it has."""
    rank, state = group.rank(), None
    with forced(mode, rank) as forcing:
        model = nn.Sequential(nn.BatchNorm1d(8), build(rank + bool(saved))).double()
        options = {"local_steps": H, "process_group": group, **forcing, **options}
        adam = torch.optim.Adam(model.parameters(), 0.01)
        optimizer = gradwire.DistributedOptimizer(adam, model, **options)
        if saved:
            optimizer.load_state_dict(saved[1])
            model.load_state_dict(saved[0])
        for step in range(stop + 1 if saved else 1, STEPS + 1):
            model[1][0].requires_grad_(step > 3)
            loss_of(model, rank, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == stop:
                with pytest.warns(match="consolidate_state_dict"):
                    optimizer.state_dict()
                optimizer.consolidate_state_dict()
                state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        optimizer.consolidate_state_dict()
        optimizer.close()
    return state, model.state_dict()


@pytest.mark.parametrize(
    ("mode", "options"), [("auto", {}), ("two_levels", {"compression": "2bit"})]
)
def test_a_run_resumes_bit_for_bit_from_rank_0s_state_and_on_other_ranks(ranks, mode, options):
    unbroken = ranks.run(with_norms, 3, mode, options, 14, None)
    saved, expected = unbroken[0]
    for _, found in (*unbroken, *ranks.run(with_norms, 3, mode, options, 14, saved)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    (_, first), (_, second) = ranks.run(with_norms, 2, mode, options, 14, saved)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["0.num_batches_tracked"] == STEPS
    assert not torch.equal(first["1.0.weight"], saved[0]["1.0.weight"])


def test_a_state_of_version_1_opens(ranks):
    saved = torch.load(Path(__file__).parent / "fixtures/local-steps-v1.pt")
    (_, found), _ = ranks.run(with_norms, 2, "auto", {"compression": "2bit"}, 14, saved["state"])
    torch.testing.assert_close(found["1.3.weight"], saved["final"], rtol=0.05, atol=0.005)


def faulty(group, fault):
    rank, model = group.rank(), build()
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = gradwire.DistributedOptimizer(sgd, model, local_steps=2, process_group=group)
    if (fault, rank) == ("workers_disagree", 1):
        model.load_state_dict(build(1).state_dict())
    with logged() as lines, contextlib.closing(optimizer):
        for step in range(18):
            time.sleep(0.05 * ((fault, rank) == ("straggler", 1)))
            spoiled = (fault, rank, step) == ("nan", 1, 3)
            loss = loss_of(model, rank * (fault != "duplicate_data"), step)
            (loss * (torch.nan if spoiled else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {found.code: found.evidence for found in optimizer.findings}, len(lines)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan", "rank 1"),
        ("duplicate_data", "ranks 0 and 1"),
        ("workers_disagree", "rank 1 began a round"),
        ("straggler", "rank 1 takes"),
    ],
)
def test_the_live_checks_still_name_a_fault(ranks, fault, words):
    (found, lines), (second, _) = ranks.run(faulty, 2, fault)
    assert lines and words in (second if fault == "nan" else found)[fault] and fault in found


def test_train_ends_with_the_same_bits_whenever_it_saves_and_resumes(tmp_path):
    flags = "--model mlp --batch-size 200 --epochs 2 --local-steps 7 --compression 2bit --out {}"
    assert "Finished 50 steps" in commands.run(flags, tmp_path / "a").out
    stopped = commands.run(f"{flags} --checkpoint-steps 9", tmp_path / "b", prepare=die_at_step_30)
    assert all(stopped.statuses)
    assert "Resuming after step 27" in commands.run("--resume --out {}", tmp_path / "b").out
    torch.testing.assert_close(*(commands.weights(tmp_path / n) for n in "ab"), rtol=0, atol=0)
    assert commands.summary(tmp_path / "a")["val_accuracy"] > 0.7


def die_at_step_30():
    rate = Recipe.rate
    Recipe.rate = lambda self, step: os._exit(9) if step == 30 else rate(self, step)


def test_an_elastic_job_takes_local_steps(tmp_path):
    options = {"wrap": {"local_steps": 4}, "mode": "two_levels"}
    with Fleet(fleet.train, tmp_path, 3, **options) as job:
        victim, *rest = job.start_all()
        job.wait_for_steps([victim], size=3, count=10)
        victim.kill()
        job.wait_for_steps(rest, size=2)
        rest.append(job.start(0))
        job.wait_for_steps(rest, size=3, count=10)
        job.go_on()
        first, *others = (member.result() for member in rest)
    expected = fleet.unbroken(int(first["numbers"][3]))
    for name in (name for name in first if name.startswith("layers")):
        assert all(torch.equal(first[name], other[name]) for other in others)
    model, (inputs, labels), losses = fleet.Net().double(), fleet.data().tensors, []
    for state in (first, expected):
        model.load_state_dict(state, strict=False)
        losses.append(nn.functional.cross_entropy(model(inputs), labels))
    assert first["steps"] == expected["steps"] and losses[0] < losses[1] + 0.15


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"local_steps": 0}, "local_steps must be"),
        ({"local_steps": 2.5}, "local_steps must be"),
        ({"outer_lr": 0.7}, "Add local_steps"),
        ({"local_steps": 2, "outer_momentum": 1}, "below 1"),
        ({"local_steps": 2, "shard": "weights"}, "whole model of its own"),
        ({"local_steps": 2, "kvstore": "dist_async"}, "whole model of its own"),
    ],
)
def test_refusals(options, words):
    model = build()
    with pytest.raises(UsageError, match=words):
        gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters()), model, **options)
