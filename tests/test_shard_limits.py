"""What `shard` holds and sends, what it starts from, and what it refuses."""

import copy
import gc
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradwire
from gradwire.comm.gloo import GlooExchange
from gradwire.comm.joining import Topology
from gradwire.comm.link import poll
from gradwire.engine.table import Record, Spec
from gradwire.errors import PeerError, UsageError
from gradwire.plan.prefetch import ReadOrder, worth_holding
from gradwire.shards import ownership
from oracle import forced, loss_of, mlp, sgd
from ranks import in_a_child, patched

LAYER = 256 * 256 * 4


def stack(layers=16):
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(layers)))


def wrap(group, model, inner=None, **options):
    inner = inner or torch.optim.AdamW(model.parameters())
    return gradwire.DistributedOptimizer(inner, model, process_group=group, timeout=20, **options)


def whole_bytes(model):
    with torch._C.DisableTorchFunction():
        return sum(param.untyped_storage().nbytes() for param in model.parameters())


def measured(group, mode, options, passes=1):
    """The bytes of a steady step, and the most bytes of weights and of whole gradients."""
    model, weights, grads, alive, sent = stack(), [], [], [], 0

    def note(param):
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(param.grad.untyped_storage()))
        grads.append(LAYER * sum(not each.expired() for each in alive))
        weights.append(whole_bytes(model))

    for param in model.parameters() if passes == 1 else ():
        param.register_post_accumulate_grad_hook(note)
    with forced(mode, group.rank(), 2**16) as given:
        optimizer = wrap(group, model, shard=given["shard"], **options)
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(passes - 1):
                with optimizer.no_sync():
                    model(torch.ones(2, 256)).sum().backward()
            model(torch.ones(2, 256)).sum().backward()
            dist.barrier(group)
            before, sent = sent, optimizer.stats().bytes_sent
            dist.barrier(group)
            optimizer.step()
    state = sum(v.nbytes for each in optimizer.state.values() for v in each.values())
    return (sent - before) / (16 * LAYER), max(weights, default=0), max(grads, default=0), state


@pytest.mark.parametrize(
    ("level", "options", "passes", "most"),
    [
        ("gradients", {}, 1, 1.0),
        ("gradients", {}, 3, 1.0),
        ("weights", {}, 1, 1.5),
        ("weights", {"weight_memory": 8 * LAYER}, 1, 1.25),
        ("weights", {"weight_memory": 16 * LAYER}, 3, 1.0),
        ("weights", {"compression": "bf16"}, 1, 0.75),
    ],
)
def test_bytes_and_memory(ranks, level, options, passes, most):
    for sent, weights, grads, state in ranks.run(measured, 4, f"{level}/sliced", options, passes):
        # DDP sends 1.5 times the gradients from each of 4 ranks.
        assert most * 0.85 < sent / 1.5 < most * 1.001
        assert level == "gradients" or weights <= options.get("weight_memory", 3 * LAYER)
        assert grads <= 11 * LAYER
        assert state == pytest.approx((3 if "compression" in options else 2) * 4 * LAYER, rel=0.01)


def across_hosts(group):
    model, crossed = stack(), []
    with forced("weights/two_levels", group.rank(), 2**16):
        optimizer = wrap(group, model, shard="weights")
    data = optimizer._DistributedOptimizer__strategy._shards.link.data
    send = data.send

    def counted(tensor, peer, tag):
        crossed.append(tensor.nbytes * (peer % 2 != group.rank() % 2))
        return send(tensor, peer, tag)

    with patched(data, "send", counted), torch.no_grad():
        dist.barrier(group)
        for layer in model:
            layer(torch.ones(2, 256))
            dist.barrier(group)
    return sum(crossed)


def test_a_weight_crosses_the_network_once_for_a_host(ranks):
    # The first two are fetched again, for a next forward.
    assert 16 <= sum(ranks.run(across_hosts, 4)) / LAYER <= 18


def narrow(group, level, dtype):
    torch.manual_seed(0)
    model = nn.Linear(256, 256).to(dtype)
    nn.init.ones_(model.weight)
    optimizer = wrap(
        group, model, torch.optim.SGD(model.parameters(), 2**-12), shard=level, compression="bf16"
    )
    for _ in range(32):
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
    return model.weight.detach().clone()


@pytest.mark.parametrize(
    ("level", "dtype"), [("gradients", torch.float32), ("weights", torch.bfloat16)]
)
def test_masters_keep_steps_that_16_bits_would_lose(ranks, level, dtype):
    for weight in ranks.run(narrow, 2, level, dtype):
        assert (weight == 1 - 2**-7).all()


class Blanks(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(80, 256), nn.BatchNorm1d(256)
        self.attention, self.layers = nn.MultiheadAttention(256, 2), stack(24)
        self.place = nn.Parameter(torch.zeros(80, 256))

    def forward(self, words):
        x = self.norm(self.words(words) + self.place[words])
        return self.layers(self.attention(x, x, x)[0]).square().mean()


def from_meta(group, level, device):
    torch.manual_seed(group.rank())
    with torch.device(device):
        model = Blanks()
    held = []
    reset = nn.Linear.reset_parameters
    with patched(
        nn.Linear, "reset_parameters", lambda m: reset(m) or held.append(whole_bytes(model))
    ):
        optimizer = wrap(group, model, sgd(model.parameters()), shard=level)
    torch.manual_seed(5)
    for weight in (model.place, *model.layers.parameters()):
        nn.init.trunc_normal_(weight, std=0.06)
        held.append(whole_bytes(model))
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.arange(9)).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict()), max(held)


@pytest.mark.parametrize(("size", "level"), [(3, "weights"), (2, "gradients"), (1, "weights")])
def test_a_model_from_the_meta_device_starts_as_rank_zeros_would(ranks, size, level):
    expected, whole = ranks.run(from_meta, 1, None, "cpu")[0]
    for found, held in ranks.run(from_meta, size, level, "meta"):
        torch.testing.assert_close(found, expected)
        assert held < whole / 3 if size == 3 else held == whole


def left_unset(group):
    with torch.device("meta"):
        model = Blanks()
        model.register_buffer("order", torch.arange(3))
    optimizer = wrap(group, model, shard="weights")
    with pytest.raises((UsageError, PeerError), match="Nothing has given values to place, order"):
        model(torch.arange(9)).backward()
    del optimizer


@pytest.mark.parametrize("size", [1, 2])
def test_what_nothing_has_initialized_is_named(ranks, size):
    ranks.run(left_unset, size)


def whole_reads(group):
    model = stack(8)
    optimizer = wrap(group, model, shard="weights")
    model(torch.ones(2, 256)).sum().backward()
    grad, weight = model[0].weight.grad, model[5].weight
    ways = [
        torch.clone,
        torch.sum,
        copy.deepcopy,
        torch.Tensor.tolist,
        lambda g: g[0],
        lambda g: g + 1,
    ]
    ways += [lambda g: g.numpy(), lambda g: g.norm(dim=0), lambda g: torch.ones(256, 256).copy_(g)]
    for way in (*ways, lambda g: g.tolist(), lambda g: g.mul_(torch.ones(256)), dist.all_reduce):
        with pytest.raises((UsageError, RuntimeError), match=r"shard_optimizer=True|subclass"):
            way(grad)
    optimizer.step()
    assert "deepcopy" in str(in_a_child(weight.tolist))
    with pytest.raises(UsageError, match="clone"):
        torch.empty(0).set_(weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 1
    dist.broadcast(weight.data, 0, group)
    return weight.sum()


def test_a_whole_read_is_right_or_names_the_cure(ranks):
    first, second = ranks.run(whole_reads, 2)
    assert first == second


def one_rank_misses_the_clip(group):
    model = mlp()
    optimizer = wrap(group, model, shard="gradients")
    if group.rank():
        loss_of(model, torch.ones(2, 12)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(PeerError, match="how often they have been scaled"):
        optimizer.step()


def test_ranks_that_scale_their_parts_unlike_are_stopped(ranks):
    ranks.run(one_rank_misses_the_clip, 2)


@gradwire.per_tensor
class Coupled(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        params = [param for group in self.param_groups for param in group["params"]]
        for param in params:
            param -= param.grad / len(params)


def falsely_declared(group):
    model = stack(4)
    optimizer = wrap(group, model, Coupled(model.parameters()), shard="gradients")
    model(torch.ones(2, 256)).sum().backward()
    with pytest.raises((UsageError, PeerError), match="depends on the others"):
        optimizer.step()


def test_a_false_declaration_is_caught(ranks):
    ranks.run(falsely_declared, 2)


def tied_by_memory(group):
    model = stack(3)
    model[2].weight.data = model[0].weight.data.t()
    with pytest.raises(UsageError, match=r"0\.weight and 2\.weight share memory"):
        wrap(group, model, shard="gradients")


def test_two_parameters_in_one_memory_are_refused(ranks):
    ranks.run(tied_by_memory, 2)


def unwrapped(group):
    model = mlp()
    optimizer = torch.optim.Adafactor(model.parameters())
    net = gradwire.DistributedDataParallel(model, process_group=group, shard="gradients")
    loss_of(net, torch.ones(2, 12)).backward()
    optimizer.step()
    with net.no_sync():
        loss_of(net, torch.ones(2, 12)).backward()
    with pytest.raises(UsageError, match="not averaged"):
        optimizer.step()
    del net
    gc.collect()
    loss_of(model, torch.ones(2, 12)).backward()
    with pytest.raises(UsageError, match="Create a new optimizer"):
        optimizer.step()


def test_a_share_of_the_state_is_never_stepped_as_the_whole(ranks):
    ranks.run(unwrapped, 2)


def dropped(group):
    def ours():
        return {each for each in threading.enumerate() if each.name.startswith("gradwire")}

    before, model = ours(), stack(4)
    optimizer = wrap(group, model, shard="weights")
    with pytest.raises(UsageError, match="differ in shard"):
        wrap(group, model)
    for _ in range(2):
        model(torch.ones(2, 256)).sum().backward()
        optimizer.step()
    state, optimizer = model.state_dict(), None
    total = state["2.weight"].sum()
    wrap(group, model)
    assert model[2].weight.sum() == total and whole_bytes(model) == 4 * LAYER
    del model, state
    assert poll(lambda: gc.collect() is not None and ours() <= before, 10)


def test_weights_outlive_their_optimizer_and_then_nothing_does(ranks):
    ranks.run(dropped, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "all"}, "Choose from None, gradients, weights"),
        ({"shard": True}, "Unknown shard"),
        ({"shard": "weights", "compression": "2bit"}, "residual"),
        ({"shard": "weights", "kvstore": "dist_async"}, "step together"),
        ({"shard": "gradients", "weight_memory": 5}, 'Pass shard="weights"'),
        ({"shard": "weights", "weight_memory": -1}, "positive number of bytes"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        wrap(None, mlp(), **options)


@given(
    st.lists(st.tuples(st.integers(0, 400_000), st.booleans()), min_size=1, max_size=12),
    st.lists(st.integers(1, 3), min_size=2, max_size=3),
)
@settings(max_examples=60, derandomize=True, deadline=None)
def test_each_element_has_one_owner(tensors, per_host):
    ranks = iter(range(sum(per_host)))
    topology = Topology(0, tuple(tuple(next(ranks) for _ in range(n)) for n in per_host))
    link = SimpleNamespace(rank=0, size=topology.size, lane=lambda _: None)
    shard_map = ownership.ShardMap(GlooExchange(link, topology, 0.0, None))
    params = [torch.empty(size, device="meta") for size, _ in tensors]
    records = [Record(at, "", param, Spec.of(param)) for at, param in enumerate(params)]
    shard_map.place(records, lambda _: False)
    shard_map.place([record for record in records if tensors[record.index][1]], lambda _: True)
    for record, (size, whole) in zip(records, tensors, strict=True):
        cut = shard_map.cuts[record]
        edges = [0, *(edge for span in sorted(sum(cut.spans, ())) for edge in span), size]
        assert edges[::2] == edges[1::2] and (len(cut.owners) <= 1 or not whole)


@given(st.lists(st.integers(0, 7), min_size=1), st.lists(st.integers(0, 7)), st.integers(0, 30))
@settings(derandomize=True)
def test_a_pass_that_repeats_is_foreseen(forward, backward, limit):
    order = ReadOrder()
    order.extend(range(8))
    reads = [(each, False) for each in forward] + [(each, True) for each in backward]
    for learnt in (False, True):
        for at, (weight, in_backward) in enumerate(reads):
            order.note(weight, backward=in_backward, training=True)
            if learnt:
                upcoming = order.upcoming(training=True, lasts=lambda _: False)
                held = worth_holding(upcoming, lambda weight: weight + 1, limit)
                to_come = list(dict.fromkeys(each for each, _ in reads[at:]))
                assert held == to_come[: len(held)] and sum(held) + len(held) <= limit
        order.end_pass()
