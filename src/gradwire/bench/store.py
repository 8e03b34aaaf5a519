"""The scenarios of the KVStore and of `dist_async`. Every function is collective."""

import time
from functools import partial

import torch
from torch import Tensor

import gradwire
from gradwire import kvstore
from gradwire.bench.case import Case, least_bytes
from gradwire.bench.contenders import Gradwire
from gradwire.bench.group import RankGroup
from gradwire.bench.learning import RATE, LenetWorkload, decay
from gradwire.bench.rounds import PairedTimes, Turn, timed
from gradwire.bench.scenarios import Measurement, Settings
from gradwire.bench.workloads import workload
from gradwire.models.resnet import ResNet

_SMALL_KEYS, _SMALL_SIZES = 1000, (256, 1024)
_QUEUED_KEYS, _QUEUED_ELEMENTS = 8, 1 << 20
#: In the rows of `dist_async`, the last worker is this many times slower than the others.
_SLOWER = 4
_STORES = ("dist_sync", "dist_async")
_PACED_MIB, _PACED_STEP, _SYNC_STEPS, _BATCH = 2.0, 0.2, 4, 128


def large(group: RankGroup, settings: Settings) -> Measurement:
    group.shape(settings.rate)
    with torch.device("meta"):
        sizes = [param.numel() for param in ResNet(50).parameters()]
    with kvstore.create("dist_sync") as store:
        times = group.race({"pushpull": _pushpull(store, 0, sizes)}, settings.seconds)
    wire = 8 * least_bytes(4 * sum(sizes), group.size) / settings.rate
    comparison = PairedTimes(
        title=f"{len(sizes)} tensors, {4e-6 * sum(sizes):.0f} MB",
        seconds={**times, "the link alone": [wire] * len(times["pushpull"])},
        ratios=[("the link alone", "pushpull")],
    )
    return Measurement([comparison])


def small(group: RankGroup, settings: Settings) -> Measurement:
    group.shape(settings.rate)
    found = []
    for size in _SMALL_SIZES:
        with kvstore.create("dist_sync") as store:
            turns = {
                "many keys": _pushpull(store, 0, [size] * _SMALL_KEYS),
                "one key": _pushpull(store, _SMALL_KEYS, [size * _SMALL_KEYS]),
            }
            times = group.race(turns, settings.seconds / len(_SMALL_SIZES))
        title = f"{_SMALL_KEYS:,} keys of {size:,} floats"
        found.append(PairedTimes(title=title, seconds=times, ratios=[("many keys", "one key")]))
    return Measurement(found)


def _pushpull(store: kvstore.KVStore, first_key: int, sizes: list[int]) -> Turn:
    keys = list(range(first_key, first_key + len(sizes)))
    values: list[Tensor] = [torch.randn(size) for size in sizes]
    store.init(keys, values)
    return partial(
        timed, partial(store.pushpull, keys, values, list(map(torch.empty_like, values)))
    )


def urgent(group: RankGroup, settings: Settings) -> Measurement:
    group.shape(settings.rate)
    values = [torch.zeros(_QUEUED_ELEMENTS) for _ in range(_QUEUED_KEYS)]
    with kvstore.create("dist_sync") as store:
        store.init(list(range(_QUEUED_KEYS)), values)

        def last_arrives(priority: int) -> float:
            started = time.perf_counter()
            priorities = [0] * (_QUEUED_KEYS - 1) + [priority]
            handles = [
                store.pushpull(key, values[key], priority=its, async_op=True)
                for key, its in enumerate(priorities)
            ]
            ended = []
            for handle in filter(None, reversed(handles)):
                handle.wait()
                ended.append(time.perf_counter())
            return ended[0] - started

        turns = {
            "equal priority": partial(last_arrives, 0),
            "higher priority": partial(last_arrives, 1),
        }
        times = group.race(turns, settings.seconds)
    comparison = PairedTimes(
        title=f"Until the last of {_QUEUED_KEYS} keys of {_QUEUED_ELEMENTS >> 18} MiB is back",
        seconds=times,
        ratios=[("equal priority", "higher priority")],
    )
    return Measurement([comparison])


def straggler(group: RankGroup, settings: Settings) -> Measurement:
    """Every worker makes steps for one stretch of time. A batch counts once it has been applied."""
    group.shape(settings.rate)
    pace = _PACED_STEP * (_SLOWER if group.rank == group.size - 1 else 1)
    case = Case(paced_mib=_PACED_MIB, paced_step=pace)
    sync, free = (Gradwire(case, workload(case), group.rank, kvstore=store) for store in _STORES)
    for _ in range(sync.warm_up_steps):
        sync.step()

    def seconds_a_batch(learner: Gradwire) -> float:
        learner.step()
        started, steps = time.perf_counter(), 0
        stretch = _SYNC_STEPS * _SLOWER * _PACED_STEP
        while steps < _SYNC_STEPS if learner is sync else time.perf_counter() - started < stretch:
            learner.step()
            steps += 1
        return 1 / (group.size * group.mean(steps / (time.perf_counter() - started)))

    turns = {
        "dist_sync": partial(seconds_a_batch, sync),
        "dist_async": partial(seconds_a_batch, free),
    }
    comparison = PairedTimes(
        title=f"The job's time a batch; paced ResNet-50 ({_PACED_MIB:g} MiB, {_PACED_STEP:g} s)",
        seconds=group.race(turns, settings.seconds),
        ratios=[_STORES],
    )
    return Measurement([comparison])


def accuracy(group: RankGroup, settings: Settings) -> Measurement:
    """Both ways see equally many samples. Asynchronously, the slow worker sees fewer of them."""
    assert settings.data is not None
    group.shape(settings.rate)
    task, found = LenetWorkload(settings.data, _BATCH // group.size * group.size), {}
    for store in _STORES:
        learner = Gradwire(Case(clip="ours"), task, group.rank, kvstore=store)
        free = store == "dist_async"
        slow = free and group.rank == group.size - 1
        share = (
            group.size / (group.size - 1 + 1 / _SLOWER) / (_SLOWER if slow else 1) if free else 1
        )
        steps = round(settings.epochs * task.steps_an_epoch * share)
        for step in range(steps):
            # As in `gradwire train`: each worker's part of a batch is an update of its own.
            learner.set_rate(RATE * decay(step, steps) / (group.size if free else 1))
            time.sleep(slow * (_SLOWER - 1) * timed(learner.step))
        assert isinstance(learner.optimizer, gradwire.DistributedOptimizer)
        learner.optimizer.consolidate_state_dict()
        found[store] = task.accuracy(learner.model, group)
    lines = (f"{store}: {share:.2%} correct on the test images" for store, share in found.items())
    return Measurement(figures={"accuracy": found}, text="\n".join(lines))
