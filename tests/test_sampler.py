"""ShardSampler: disjoint shards, a new order each epoch, and a place that can be resumed."""

import json
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from gradwire import world
from gradwire.data import ShardSampler
from gradwire.errors import UsageError
from ranks import patched

samples, sizes, batches = st.integers(0, 40), st.integers(1, 5), st.integers(1, 7)


def on_ranks(size, function):
    results = []
    for rank in range(size):
        with patched(world, "place", lambda rank=rank: (rank, size)):
            results.append(function())
    return results


def joined(lists):
    return sorted(index for each in lists for index in each)


@given(samples, sizes, st.booleans())
def test_shards_hold_every_sample_once(count, size, shuffle):
    def shard():
        sampler = ShardSampler(range(count), shuffle=shuffle)
        found = list(sampler)
        assert len(sampler) == len(found)
        return found

    assert joined(on_ranks(size, shard)) == list(range(count))


@given(samples, sizes, batches, st.booleans())
def test_loaders_have_equally_many_batches(count, size, batch, drop_last):
    def load():
        sampler = ShardSampler(range(count))
        loader = DataLoader(range(count), batch, sampler=sampler, drop_last=drop_last)
        length, found = len(loader), [each.tolist() for each in loader]
        assert length == len(found)
        assert sampler.epoch == 1 or not count
        return found

    loaded = on_ranks(size, load)
    assert len(set(map(len, loaded))) == 1
    seen = joined(map(joined, loaded))
    assert len(set(seen)) == len(seen)
    if not drop_last:
        assert len(seen) == count - (count % size if count // size % batch == 0 else 0)


@given(samples, sizes, batches)
def test_batches_are_the_same_for_any_number_of_ranks(count, size, batch):
    def parts():
        return list(ShardSampler(range(count), seed=3).batches(batch))

    (whole,) = on_ranks(1, parts)
    assert list(map(joined, zip(*on_ranks(size, parts), strict=True))) == list(map(sorted, whole))
    assert joined(whole) == list(range(count))


def test_each_pass_and_seed_has_its_own_order():
    sampler = ShardSampler(range(50))
    first, cut, third = list(sampler), list(islice(sampler, 20)), list(sampler)
    assert len({tuple(order[:20]) for order in (first, cut, third)}) == 3
    assert list(ShardSampler(range(50), seed=1)) not in (first, third)
    for _ in range(2):
        sampler.set_epoch(2)
        assert list(sampler) == third


@given(st.integers(0, 7), sizes, sizes, st.booleans())
def test_a_place_resumes_on_any_number_of_ranks(taken, before, after, read_ahead):
    def begin():
        sampler = ShardSampler(range(37), seed=4)
        sampler.set_epoch(6)
        seen = list(islice(sampler, 37 if read_ahead else taken))[:taken]
        return seen, json.dumps(sampler.state_dict(taken if read_ahead else None))

    def finish():
        sampler = ShardSampler(range(37), seed=4)
        sampler.load_state_dict(json.loads(state))
        sampler.set_epoch(6)
        return list(sampler), sampler.epoch

    seen, states = zip(*on_ranks(before, begin), strict=True)
    (state,) = set(states)
    rest, epochs = zip(*on_ranks(after, finish), strict=True)
    assert (joined(seen + rest), set(epochs)) == (list(range(37)), {7})


def test_the_launchers_variables_count_before_joining(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    assert list(ShardSampler(range(9), shuffle=False)) == [1, 4, 7]


def test_a_state_of_version_1_loads_and_one_of_other_data_does_not():
    state = {"version": 1, "epoch": 2, "position": 6, "samples": 9, "shuffle": True, "seed": 5}
    sampler = ShardSampler(range(9))
    sampler.load_state_dict(state)
    assert list(sampler) == [1, 2, 7]
    with pytest.raises(UsageError, match="for 9 samples"):
        ShardSampler(range(10)).load_state_dict(state)
