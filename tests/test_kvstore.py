"""The store, against one process that sums everything, and its refusals."""

import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from gradwire import kvstore
from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.kvstore import pages
from gradwire.kvstore.arguments import KeySpec

FIXTURE = Path(__file__).parent / "fixtures" / "store-states-v1.safetensors"
SHAPES = [
    (),
    (0,),
    (7,),
    (5, 3),
    (40, 9),
    (300_001,),
    (700, 130),
    (2, 150_000),
    (3, 4, 5000),
    (11,),
]


def _value(key, rank, round, dtype=torch.float32):
    generator = torch.Generator().manual_seed(hash((key, rank, round)))
    return torch.randint(-8, 9, SHAPES[key], generator=generator).to(dtype) / 4


def _create(group, kind="dist_sync", **options):
    return kvstore.create(kind, process_group=group, **{"timeout": 20, **options})


def _add(_, pushed, stored):
    stored.add_(pushed.to_dense())


SETTINGS = {
    "none": lambda store: None,
    "sgd": lambda store: store.set_optimizer("sgd", learning_rate=0.1, momentum=0.9, wd=0.01),
    "adam": lambda store: store.set_optimizer("adam", learning_rate=0.1, clip_gradient=1.5),
    "torch": lambda store: store.set_optimizer(torch.optim.Adagrad, lr=0.1),
    "updater": lambda store: store.set_updater(_add),
}


def _any_order(group, setting):
    """Each worker groups, orders and ranks its pushes in its own way, and may run a round ahead."""
    keys, draw = list(range(len(SHAPES))), random.Random(group.rank())
    with _create(group) as store, kvstore.create("local") as oracle:
        for each, rank in ((store, store.rank), (oracle, 0)):
            SETTINGS[setting](each)
            each.init(keys, [_value(key, rank, -1) for key in keys])
        checks = []
        for round in range(4):
            order = keys if round == store.rank else draw.sample(keys, len(keys))
            while order:
                cut = draw.randint(1, len(order))
                values = [_value(key, store.rank, round) for key in order[:cut]]
                store.push(order[:cut], values, priority=draw.randint(-3, 3))
                for value in values:
                    value.fill_(torch.nan)
                order = order[cut:]
            oracle.push(keys, [[_value(k, r, round) for r in range(group.size())] for k in keys])
            found, expected = ([torch.empty(SHAPES[key]) for key in keys] for _ in range(2))
            oracle.pull(keys, expected)
            checks.append(
                (store.pull(keys, found, draw.randint(-3, 3), async_op=True), found, expected)
            )
        for handle, found, expected in checks:
            handle.wait()
            assert handle.is_completed()
            torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("setting", SETTINGS)
def test_workers_push_in_any_order(ranks, setting):
    ranks.run(_any_order, 3, setting)


def _noise(rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank))


def _sums(group):
    with _create(group) as store:
        for key, dtype in enumerate((torch.float32, torch.bfloat16)):
            first, second, third = pushes = [_noise(rank, 100_000).to(dtype) for rank in range(3)]
            store.init(key, out := torch.zeros_like(first))
            # The first rank's push arrives last.
            time.sleep(0.02 * (store.rank == 0))
            store.pushpull(key, pushes[store.rank], out)
            assert torch.equal(out, (first.float() + second + third).to(dtype))
            assert not torch.equal(out, third + second + first)


def test_sums_follow_the_ranks_order_and_round_half_precision_once(ranks):
    ranks.run(_sums, 3)


def _error_feedback(group):
    """Two keys share a page and one is cut, so residuals start and end inside a codec's blocks."""
    sizes = [7, 300, 70_001]
    with _create(group) as store:
        store.set_gradient_compression({"type": "2bit", "threshold": 0.5})
        store.init([0, 1, 2], [torch.zeros(size) for size in sizes])
        owed = [torch.zeros(group.size(), size) for size in sizes]
        for step, keys in enumerate(([0, 1, 2], [1], [2, 1, 0], [0, 1, 2])):
            pushes = {
                key: torch.stack([_noise(9 * step + r, sizes[key]) for r in range(group.size())])
                for key in keys
            }
            outs = [pushes[key][store.rank].clone() for key in keys]
            store.pushpull(keys, outs)
            for key, out in zip(keys, outs, strict=True):
                owed[key] += pushes[key]
                sent = 0.5 * owed[key].sign() * (owed[key].abs() >= 0.5)
                owed[key] -= sent
                assert torch.equal(out, sent.sum(0))


@pytest.mark.parametrize("size", [1, 2])
def test_compression_keeps_each_keys_residual(ranks, size):
    ranks.run(_error_feedback, size)


def test_adam_follows_mxnets_formula():
    store, weight = kvstore.create(), torch.tensor([1.0, -2.0], dtype=torch.float64)
    store.set_optimizer(
        "Adam", learning_rate=0.1, wd=0.5, rescale_grad=2, clip_gradient=3, epsilon=0.1
    )
    store.init(0, weight)
    mean = variance = 0
    for step in (1, 2, 3):
        pushed = torch.tensor([2.0, 0.25], dtype=torch.float64) * step
        grad = (2 * pushed + 0.5 * weight).clamp(-3, 3)
        mean, variance = 0.9 * mean + 0.1 * grad, 0.999 * variance + 0.001 * grad**2
        rate = 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        weight = weight - rate * mean / (variance.sqrt() + 0.1)
        store.pushpull(0, pushed)
        torch.testing.assert_close(pushed, weight)


def test_a_factory_gives_torchs_own_steps():
    store, weight = kvstore.create("device"), torch.ones(3, requires_grad=True)
    store.set_optimizer(lambda params: torch.optim.AdamW(params, lr=0.1))
    store.init("w", weight)
    optimizer, out = torch.optim.AdamW([weight], lr=0.1), torch.nn.Parameter(torch.empty(3))
    for step in range(3):
        weight.grad = torch.arange(3.0) - step
        store.pushpull("w", weight.grad, out)
        optimizer.step()
        assert torch.equal(out, weight)


def _odd_tensors(group):
    with _create(group, "dist_device_sync") as store:
        for key, dtype in enumerate((torch.bfloat16, torch.float64, torch.int32, torch.complex64)):
            for name, shape in ((f"small {key}", (6, 4)), (f"large {key}", (400, 300))):
                value = torch.arange(shape[0] * shape[1]).remainder(50).view(shape).to(dtype)
                store.init(name, torch.zeros_like(value))
                turned = value.T.contiguous().T
                outs = [torch.empty_like(turned), torch.empty_like(value), value.to_sparse(1) * 0]
                store.pushpull(name, [turned, value], outs)
                assert all(torch.equal(out.to_dense(), 2 * group.size() * value) for out in outs)
        with torch.inference_mode():
            out = torch.ones(6, 4, dtype=torch.float64)
            store.pushpull("small 1", out)
        assert out.eq(group.size()).all()
        store.pushpull([], [])


def test_types_strides_and_several_outs(ranks):
    ranks.run(_odd_tensors, 2)


def _sparse_rows(group, kind, shape):
    draw = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=draw) * (torch.arange(shape[0]) % 2)[:, None]
    with _create(group, kind) as store, kvstore.create() as oracle:
        for each in (store, oracle):
            each.set_optimizer("sgd", learning_rate=0.5, momentum=0.9 * (kind == "dist_sync"))
            each.init("table", start.to_sparse(1))
        for _ in range(3):
            ids = torch.randint(shape[0], (group.size(), 4), generator=draw)
            rows = torch.randn(group.size(), 4, shape[1], generator=draw)
            pushes = [
                torch.sparse_coo_tensor(i[None], r, shape, check_invariants=True)
                for i, r in zip(ids, rows, strict=True)
            ]
            store.push("table", pushes[store.rank])
            oracle.push("table", pushes)
            store.barrier()
            wanted = [[0, shape[0] - 1, 0], ids[store.rank], []]
            found, expected = ([torch.zeros(shape).to_sparse() for _ in wanted] for _ in range(2))
            store.row_sparse_pull("table", out=found, row_ids=wanted)
            oracle.row_sparse_pull("table", out=expected, row_ids=wanted)
            torch.testing.assert_close(found, expected)
            store.barrier()


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
@pytest.mark.parametrize("shape", [(9, 4), (5000, 64), (2, 140_000)])
def test_sparse_rows(ranks, kind, shape):
    ranks.run(_sparse_rows, 3, kind, shape)


def _steps(store, setting, rounds, path, *, save):
    keys = [2, 4, 6]
    SETTINGS[setting](store)
    store.init(keys, [_value(key, 0, -1) for key in keys])
    if not save:
        store.load_optimizer_states(path)
    for round in rounds:
        outs = [_value(key, 0, round) * (store.rank == 0) for key in keys]
        store.pushpull(keys, outs)
    if save and store.rank == store.num_workers - 1:
        store.save_optimizer_states(path)
    return outs


def _steps_on_ranks(group, setting, rounds, path, save):
    with _create(group) as store:
        return _steps(store, setting, rounds, path, save=save)


@pytest.mark.parametrize("setting", ["sgd", "adam", "torch"])
def test_states_load_on_another_worker_count(ranks, tmp_path, setting):
    ranks.run(_steps_on_ranks, 3, setting, [0, 1], tmp_path / "three", True)
    _steps(kvstore.create(), setting, [0, 1], tmp_path / "one", save=True)
    expected = _steps(kvstore.create(), setting, [2], tmp_path / "one", save=False)
    fresh = _steps(kvstore.create(), setting, [2], tmp_path / "other", save=True)
    assert not torch.allclose(expected[0], fresh[0])
    for found in ranks.run(_steps_on_ranks, 2, setting, [2], tmp_path / "three", False):
        torch.testing.assert_close(found, expected)


def _late_save(group, folder):
    with _create(group) as store:
        _steps(store, "sgd", [0], folder / "early", save=True)
        for rank in (1, 0):
            if store.rank == rank == 0:
                store.save_optimizer_states(folder / "late")
            if store.rank == rank:
                SETTINGS["sgd"](store)
            dist.barrier(group)


def test_a_slow_worker_saves_what_a_quick_one_has_since_discarded(ranks, tmp_path):
    ranks.run(_late_save, 2, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "late"), load_file(tmp_path / "early"))


def test_states_of_format_1_still_load():
    store, out = kvstore.create(), torch.zeros(2)
    store.set_optimizer("sgd", learning_rate=1, momentum=0.5)
    store.init("w", out)
    store.load_optimizer_states(FIXTURE)
    store.pushpull("w", out)
    assert out.tolist() == [-0.5, -1.0]


def _refusals(group, kind, folder):
    good, store = torch.ones(2, 3), _create(group, kind)
    store.init(["a", "b", "ints", "rows"], [good, good, good.int(), good.to_sparse(1)])
    calls = [
        (lambda: store.push(["b", "a"], [good, torch.ones(3, 2)]), r"'a' has shape \(2, 3\)"),
        (lambda: store.push("a", [good, good.double()]), "'a' has dtype torch.float32"),
        (lambda: store.pushpull("a", good, out=torch.ones(6)), "'a' has shape"),
        (lambda: store.pull("a", good.half()), "'a' has dtype"),
        (lambda: store.pull("a"), "out of key 'a' is NoneType"),
        (lambda: store.push("a", []), "value of key 'a' is list"),
        (lambda: store.push(["a", "b"], [good]), "2 keys, but value is a list of 1"),
        (lambda: store.push("c", good), "'c' has not been initialised"),
        (lambda: store.push(0, good), "keys are str"),
        (lambda: store.push(1.5, good), "an int or a str"),
        (lambda: store.push("a", good, priority="high"), "priority must be a number"),
        (lambda: store.push("rows", good.to_sparse()), r"to_sparse\(1\)"),
        (lambda: store.init("a", good), "initialised already"),
        (lambda: store.broadcast("c", good, torch.ones(1)), "'c' has shape"),
        (lambda: store.row_sparse_pull("rows", good.clone(), row_ids=[2]), "no row 2"),
        (lambda: store.row_sparse_pull("rows", good.clone(), row_ids=[0.5]), "whole numbers"),
        (lambda: store.row_sparse_pull("rows", good.clone()), "whole numbers"),
        (lambda: store.set_optimizer("nadam"), "Unknown optimizer"),
        (lambda: store.set_optimizer("sgd", lr=0.1), "It takes learning_rate"),
        (lambda: store.set_optimizer(torch.optim.SGD([good])), "a name or a factory"),
        (lambda: store.set_optimizer(torch.optim.LBFGS), "LBFGS needs more"),
        (lambda: store.save_optimizer_states(folder / "states"), "no optimizer"),
        (lambda: store.set_gradient_compression({"kind": "2bit"}), "Give compression as"),
    ]
    for call, message in calls:
        with pytest.raises(UsageError, match=message):
            call()
    outs = [good * 2, good * 3]
    store.pushpull(["a", "b"], outs)
    assert [out[0, 0] / store.num_workers for out in outs] == [2, 3]
    store.set_optimizer("sgd")
    for call, message in [
        (lambda: store.push("ints", good.int()), "needs floats"),
        (lambda: store.load_optimizer_states(__file__), "not a file from save_optimizer_states"),
        (lambda: store.load_optimizer_states(folder / "missing"), "Cannot read"),
        (lambda: store.load_optimizer_states(FIXTURE), "Initialise that key first"),
        (lambda: store.save_optimizer_states(folder / "no" / "states"), "Cannot write"),
        (lambda: store.close() or store.pull("a", good), "has been closed"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.parametrize(("kind", "size"), [("device", 1), ("dist_sync", 2)])
def test_bad_calls_leave_the_store_usable(ranks, tmp_path, kind, size):
    ranks.run(_refusals, size, kind, tmp_path)


def test_types():
    assert [kvstore.create(name).type for name in ("NCCL", "horovod")] == ["device", "dist_sync"]
    with pytest.raises(UsageError, match="local, device, dist_sync, dist_device_sync, dist_async"):
        kvstore.create("dist_p3")
    with pytest.raises(UsageError, match="max_staleness is for"):
        kvstore.create("dist_sync", max_staleness=1)
    with pytest.raises(UsageError, match='Create a "device" store'):
        kvstore.create().set_gradient_compression({"type": "2bit"})
    store = kvstore.create("dist_async")
    store.init(0, torch.ones(1))
    with pytest.raises(UsageError, match="set_optimizer or set_updater first"):
        store.push(0, torch.ones(1))


@pytest.mark.parametrize("kind", ["local", "device"])
def test_nothing_is_aliased(kind):
    store, first, pushed, out = kvstore.create(kind), torch.ones(2), torch.ones(2), torch.ones(2)
    store.init(0, first)
    store.pushpull(0, pushed.mul_(5), out)
    first.zero_(), pushed.zero_(), out.zero_()
    store.pull(0, out)
    assert (first.sum(), pushed.sum(), out.tolist()) == (0, 0, [5, 5])


def _out_of_step(group):
    rank, one = group.rank(), torch.ones(1)
    with _create(group, timeout=0.7 if rank == 0 else 20) as store:
        with pytest.raises(
            UsageError, match=r"Key 0 is torch.float32 \(1,\) on rank 0 but .*\(2,\)"
        ):
            store.init(0, torch.ones(1 + rank))
        with pytest.raises(PeerError, match=r"init\(\)"):
            store.init(0, one) if rank else store.barrier()
        store.init([0, 1] if rank else [1, 0], [one, one])
        if rank == 0:
            with pytest.raises(
                PeerError, match="Rank 1 has pushed key 1 0 times, and rank 0 1 times"
            ):
                store.pushpull(1, one)
        dist.barrier(group)
        if rank == 0:
            with pytest.raises(
                PeerError, match="Rank 1 has finished, and had pushed key 0 0 times"
            ):
                store.pushpull(0, one)
            with pytest.raises(PeerError, match="rank 1 has finished"):
                store.barrier()


def test_workers_that_are_out_of_step_get_an_error_and_no_hang(ranks):
    ranks.run(_out_of_step, 2)


def _failing_updater(group):
    store = _create(group)
    store.set_updater(lambda *_: 1 / 0)
    store.init("w", torch.ones(1))
    with pytest.raises(GradwireError, match="update of key 'w' failed with ZeroDivisionError"):
        store.pushpull("w", torch.ones(1))


def test_an_updater_that_fails_stops_all_workers(ranks):
    ranks.run(_failing_updater, 3)


def _one_after_another(group):
    for number in range(4):
        store, out = _create(group), torch.ones(1)
        store.init(0, out)
        time.sleep(0.02 * (number == group.rank()))
        store.pushpull(0, out * number, out)
        assert out == number * group.size()


def test_stores_one_after_another(ranks):
    ranks.run(_one_after_another, 3)


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.sampled_from([1, 2, 3, 70, 1000, 200_000]), max_size=2), max_size=6),
    st.integers(2, 9),
    st.sampled_from([torch.uint8, torch.float32, torch.float64]),
)
def test_pages_cover_each_key_once_and_all_workers_share_a_large_one(shapes, workers, dtype):
    table = pages.PageTable(workers)
    for key, shape in enumerate(s for s in map(torch.Size, shapes) if s.numel() < 10**8):
        table.add(key, KeySpec(shape, dtype, False))
        slots = [page.slots[place] for page, place in table.locations[key]]
        assert [0, *(s.stop for s in slots)] == [*(s.start for s in slots), shape.numel()]
        assert all(torch.Size(slot.shape).numel() == slot.stop - slot.start for slot in slots)
        if shape.numel() * dtype.itemsize > pages.SMALL_BYTES:
            assert len({page.owner for page, _ in table.locations[key]}) == workers
    assert all(page.bounds[-1] * dtype.itemsize <= pages.PAGE_BYTES for page in table.pages)
