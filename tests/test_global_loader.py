"""Global batches: dealt once each, and weighted as one process on the whole batch."""

import time

import fleet
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import gradwire
from gradwire.data.sampler import deal, even_shares
from gradwire.errors import UsageError
from gradwire.loading import shares
from oracle import forced
from ranks import SIZE, logged

speeds = st.lists(st.floats(0.01, 100), min_size=1, max_size=9)


@given(st.integers(1, 500), speeds, st.sampled_from([1, 2, 8]))
def test_shares_add_up_in_whole_units_and_no_move_would_help(samples, speeds, unit):
    found = shares.divide(samples, speeds, unit)
    assert sum(found) == samples and min(found) >= 0
    assert sum(share % unit > 0 for share in found) == (samples % unit > 0)
    assert all(found) or samples < len(speeds) * unit
    slowest = max(range(len(found)), key=lambda rank: found[rank] / speeds[rank])
    if not samples % unit and found[slowest] > max(2, unit):
        moved = min((share + unit) / speed for share, speed in zip(found, speeds, strict=True))
        assert moved >= shares.seconds(found, speeds) * (1 - 1e-9)


@given(st.integers(1, 200), speeds)
def test_each_sample_is_dealt_once_and_equal_ranks_take_turns(samples, speeds):
    batch, size = np.arange(samples) * 3, len(speeds)
    counts = shares.divide(samples, speeds)
    parts = [deal(batch, counts, rank) for rank in range(size)]
    assert list(map(len, parts)) == counts and sorted(np.concatenate(parts)) == batch.tolist()
    even = shares.divide(samples, [1.0] * size)
    assert even == even_shares(samples, size)
    assert all(deal(batch, even, rank) == batch[rank::size].tolist() for rank in range(size))


class Slow(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.data, self.seconds = fleet.data(), seconds

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.data[index]


def learn(group, mode, options, epochs):
    """The last rank loads slowly."""
    rank, learner, seen = dist.get_rank(), fleet.Learner(0), []
    options = options | ({"max_samples": 3 + rank} if options.get("max_samples") else {})
    data = Slow(0.02 * (rank == SIZE - 1) * options.get("balance", 0))
    with forced(mode, rank) as forcing:
        optimizer = gradwire.DistributedOptimizer(*learner.optimizers, learner.model, **forcing)
        learner.optimizers = [optimizer]
        learner.prepare()
        loader = gradwire.GlobalLoader(data, optimizer, batch_size=fleet.BATCH, seed=3, **options)
        for _ in range(epochs):
            for batch in loader:
                seen.append((batch.shares, sizes := []))
                for inputs, labels in batch:
                    learner.backward(inputs, labels)
                    sizes.append(len(labels))
                learner.step()
            learner.counts["epochs"] += 1
        optimizer.consolidate_state_dict()
        state = learner.state()
        optimizer.close()
    return state, seen


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("sliced", {"balance": True, "max_samples": True}),
        ("two_levels", {"balance": True, "micro_batch_size": 2}),
        pytest.param(
            "collective",
            {"balance": True, "num_workers": 1, "multiprocessing_context": "fork"},
            marks=pytest.mark.slow,
        ),
        ("gradients/sliced", {"max_samples": True}),
        ("weights/sliced", {"micro_batch_size": 3}),
        ("inline", {"micro_batch_size": 6}),
    ],
    ids=["capped", "whole micro-batches", "loaders", "sharded", "released", "empty parts"],
)
def test_the_gradient_is_that_of_the_whole_batch(ranks, mode, options):
    results, expected = ranks.run(learn, SIZE, mode, options, 3), fleet.unbroken(3)
    for rank, (state, seen) in enumerate(results):
        torch.testing.assert_close(state, expected, rtol=1e-6, atol=1e-8)
        assert [each for each, _ in seen] == [each for each, _ in results[0][1]]
        assert all(sum(sizes) == each[rank] for each, sizes in seen)
        sizes = {size for _, sizes in seen for size in sizes}
        assert not options.get("max_samples") or max(sizes) <= 3 + rank
        assert "micro_batch_size" not in options or sizes == {options["micro_batch_size"]}
    assert seen[0][0] == [6] * SIZE
    # A loader process hides the slow loading of a step that waits anyway.
    if "num_workers" not in options:
        assert (seen[-2][0][-1] < 6) == ("balance" in options)


def with_a_collective_in_each_step(group):
    model = torch.nn.Linear(10, 1).double()
    optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    with logged() as lines:
        for batch in gradwire.GlobalLoader(fleet.data(), optimizer, batch_size=24, balance=True):
            for inputs, _ in batch:
                model(inputs).sum().backward()
            optimizer.step()
            dist.barrier()
    optimizer.close()
    return sum("cannot tell which rank is slow" in line for _, line in lines)


def test_rank_0_says_when_the_scripts_own_collectives_hide_the_speeds(ranks):
    assert ranks.run(with_a_collective_in_each_step, SIZE) == [1, 0, 0, 0]


def alone(samples=10, **options):
    model = torch.nn.Linear(1, 1)
    optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    return gradwire.GlobalLoader(range(samples), optimizer, **{"batch_size": 4, **options})


def listed(batches):
    return [torch.cat(list(batch)).tolist() for batch in batches]


def test_its_batches_and_its_state_are_a_shard_samplers():
    loader, sampler = alone(seed=5, max_samples=3), gradwire.data.ShardSampler(range(10), seed=5)
    assert listed(loader) == list(sampler.batches(4)) and len(loader) == 3
    assert loader.state_dict() == sampler.state_dict() and loader.epoch == 1
    next(iter(loader))
    resumed = alone()
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == list(sampler.batches(4))[1:]
    assert listed(loader) == listed(resumed) == list(sampler.batches(4))


def test_unread_micro_batches_are_skipped_and_a_short_batch_can_be_dropped():
    loader = alone(shuffle=False, micro_batch_size=2, drop_last=True)
    assert [next(iter(batch)).tolist() for batch in loader] == [[0, 1], [4, 5]] and len(loader) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_samples": 1.5}, "max_samples must be"),
        ({"micro_batch_size": 3}, "must divide"),
        ({"sampler": [0]}, "Leave out sampler"),
        ({"workers": 2}, "passes its other options to DataLoader"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(UsageError, match=words):
        alone(**options)
