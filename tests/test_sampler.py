"""ShardSampler: disjoint shards, a new order each epoch, and a place that can be resumed."""

import json
import pickle
import weakref
from functools import partial
from itertools import islice, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler
from tqdm import tqdm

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


class Eager(ShardSampler):
    def __iter__(self):
        return super().__iter__()


class Lazy(ShardSampler):
    def __iter__(self):
        yield from super().__iter__()

    def __len__(self):
        return super().__len__()


class Listed(ShardSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


class Tripled(ShardSampler):
    def __iter__(self):
        return (index for index in super().__iter__() for _ in range(3))

    def __len__(self):
        return 3 * super().__len__()


class Unsized(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class Wrapper(Unsized):
    def __len__(self):
        return len(self.inner)


class Counting(Unsized):
    def __len__(self):
        return sum(1 for _ in self.inner)


class Stored(Wrapper):
    def __init__(self, inner):
        self.inner = list(inner)


class Batcher:
    def __init__(self, inner, size):
        self.inner, self.size = inner, size

    def __iter__(self):
        indices = iter(self.inner)
        while batch := list(islice(indices, self.size)):
            yield batch


class OwnBatchSampler(Batcher, BatchSampler):
    pass


class Stream(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def load_all(count, size, batch, drop_last, make):
    """Each rank's batches, from a loader on the sampler that `make` builds for a data set."""

    def load():
        loader = DataLoader(range(count), batch, sampler=make(range(count)), drop_last=drop_last)
        return [each.tolist() for each in loader]

    return on_ranks(size, load)


@pytest.mark.parametrize("make", [Eager, Lazy, Listed, lambda data: Wrapper(ShardSampler(data))])
@given(samples, sizes, batches, st.booleans())
def test_subclasses_and_wrappers_give_the_plain_batches(make, count, size, batch, drop_last):
    def by_hand():
        batcher = BatchSampler(make(range(count)), batch, drop_last)
        length, found = len(batcher), list(batcher)
        assert length == len(found)
        return found

    plain = load_all(count, size, batch, drop_last, ShardSampler)
    assert load_all(count, size, batch, drop_last, make) == plain == on_ranks(size, by_hand)


@pytest.mark.parametrize(
    "make",
    [
        Tripled,
        lambda data: Unsized(ShardSampler(data)),
        lambda data: Stored(ShardSampler(data)),
        lambda data: iter(ShardSampler(data)),
        lambda data: list(ShardSampler(data, drop_last=True)),
        lambda data: ShardSampler(data, shuffle=False, drop_last=True),
    ],
)
@given(samples, sizes, batches, st.booleans())
def test_other_samplers_give_equal_shards(make, count, size, batch, drop_last):
    found = load_all(count, size, batch, drop_last, make)
    assert len({tuple(map(len, each)) for each in found}) == 1
    assert drop_last or len(set(joined(map(joined, found)))) == count - count % size


@pytest.mark.parametrize(
    "make",
    [
        lambda data, sampler: DataLoader(data, batch_sampler=Batcher(sampler, 4)),
        lambda data, sampler: DataLoader(data, batch_sampler=OwnBatchSampler(sampler, 4)),
        lambda data, sampler: DataLoader(data, None, sampler=sampler),
        lambda data, sampler: DataLoader(Stream(sampler), 4),
        lambda data, sampler: DataLoader(data, 4, sampler=sampler, num_workers=1),
    ],
)
@pytest.mark.parametrize("kind", [ShardSampler, Lazy])
def test_any_loader_has_equally_many_batches(make, kind):
    def count():
        return sum(1 for _ in make(range(17), kind(range(17))))

    first, second = on_ranks(2, count)
    assert first == second > 0


def test_the_wrappers_of_lightning_and_accelerate_have_equally_many_batches():
    lightning = pytest.importorskip("lightning.fabric.utilities.distributed")
    accelerate = pytest.importorskip("accelerate.data_loader")

    def counts(count, batch, drop_last):
        rank, size = world.place()
        again = lightning.DistributedSamplerWrapper(Lazy(range(count)), size, rank)
        inner = BatchSampler(Lazy(range(count)), batch, drop_last)
        both = (
            BatchSampler(again, batch, drop_last),
            accelerate.BatchSamplerShard(inner, size, rank),
        )
        found = [sum(1 for _ in each) for each in both]
        assert found == list(map(len, both))
        return tuple(found)

    for size, *case in product((2, 3), range(1, 30), (1, 3, 4), (False, True)):
        assert len(set(on_ranks(size, partial(counts, *case)))) == 1, (size, case)


def test_a_wrapper_that_iterates_for_its_length_keeps_the_epoch():
    plain = load_all(19, 2, 4, False, ShardSampler)
    assert load_all(19, 2, 4, False, lambda data: Counting(ShardSampler(data))) == plain


@pytest.mark.parametrize("kind", [ShardSampler, Eager, Lazy])
def test_a_loop_over_the_sampler_gets_every_sample(kind):
    found = on_ranks(2, lambda: list(tqdm(kind(range(17)), disable=True)))
    assert joined(found) == list(range(17))


def test_the_remainder_can_be_kept_in_a_loader():
    for options in ({"drop_last": False}, {"shuffle": False}):
        found = load_all(17, 2, 4, False, partial(Lazy, **options))
        assert joined(map(joined, found)) == list(range(17))


def test_a_pass_keeps_no_variable_of_the_training_loop_alive():
    class Trainer:
        def fit(self):
            batch = Trainer()
            gone = weakref.ref(batch)
            list(DataLoader(range(9), 2, sampler=Lazy(range(9))))
            len(Wrapper(Lazy(range(9))))
            del batch
            return gone()

    assert Trainer().fit() is None


def test_a_sampler_pickled_without_drop_last_works():
    sampler = ShardSampler(range(9))
    del sampler._drop_last
    assert list(pickle.loads(pickle.dumps(sampler))) == list(ShardSampler(range(9)))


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
