"""Lossy routes: error feedback, equal bits on all ranks, overflow, and saving."""

import contextlib
import io
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire
from gradwire.errors import UsageError
from gradwire.plan import planner
from oracle import Custom, forced, sgd
from ranks import patched

CODECS = ["bf16", "fp16", "2bit"]
LAYOUTS = [(2, "auto"), (3, "sliced"), (3, "two_levels"), (4, "two_levels")]
SHAPES = [(3,), (40, 33), (700,), (5, 4, 3, 3), (1,)]


@contextlib.contextmanager
def wrapped(group, mode, compression, model, make=sgd):
    slices = patched(planner, "_CODED_SLICE_BYTES", 4096 if make is plain_sgd else 2**16)
    with forced(mode, group.rank()) as options, slices:
        options |= {"process_group": group, "compression": compression}
        yield gradwire.DistributedOptimizer(make(model.parameters()), model, **options)


def slopes(step, rank):
    """Tensors side by side differ a millionfold in size."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in SHAPES]
    return [each * 1e3 ** (number % 3 - 1) for number, each in enumerate(drawn)]


def linear_model():
    model = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)
    model[3].data = model[3].data.contiguous(memory_format=torch.channels_last)
    return model


def plain_sgd(params):
    return torch.optim.SGD(params, 1.0)


def is_used(number, step):
    return number != 2 or step % 3 == 0


def descend(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        pairs = enumerate(zip(model, slopes(step, rank), strict=True))
        sum(
            (p * slope.to(p.device)).sum() for n, (p, slope) in pairs if is_used(n, step)
        ).backward()
        norm = optimizer.clip_grad_norm_(1e9)
        if step % 4 == 0:
            grads = [p.grad.flatten() for p in model if p.grad is not None]
            torch.testing.assert_close(norm, torch.cat(grads).norm())
        optimizer.step()


def summed(group, mode, compression, steps, saved=None):
    model = linear_model()
    with wrapped(group, mode, compression, model, plain_sgd) as optimizer:
        if saved is not None:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        descend(model, optimizer, group.rank(), steps)
        if mode != "auto" and len(steps) > 10:
            assert optimizer.stats().deferred_parameters, "clipping must leave the overlap"
        optimizer.consolidate_state_dict()
    return model.state_dict(), optimizer.state_dict()


def assert_nothing_lost(weights, state, ranks_by_step):
    """The weights hold every mean gradient, less what the residuals still owe."""
    for number in range(len(SHAPES)):
        means = [
            torch.stack([slopes(step, rank)[number] for rank in range(size)]).mean(0)
            for step, size in enumerate(ranks_by_step)
            if is_used(number, step)
        ]
        owed, size = state["gradwire"]["residuals"][str(number)].mean(0), 1e3 ** (number % 3 - 1)
        torch.testing.assert_close(
            owed - weights[str(number)], sum(means), rtol=0, atol=2e-5 * size
        )
        assert owed.abs().max() < 4 * size


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize(("size", "mode"), LAYOUTS)
def test_what_is_left_out_is_owed_and_all_ranks_agree(ranks, size, mode, compression):
    first, *others = ranks.run(summed, size, mode, compression, range(16))
    for weights, state in others:
        torch.testing.assert_close(weights, first[0], rtol=0, atol=0)
        residuals = state["gradwire"]["residuals"], first[1]["gradwire"]["residuals"]
        torch.testing.assert_close(*residuals, rtol=0, atol=0)
    assert first[1]["gradwire"]["residuals"]["1"].any()
    assert_nothing_lost(*first, [size] * 16)


@pytest.mark.parametrize(("size", "mode"), [(3, "sliced"), (4, "two_levels")])
def test_other_ranks_go_on_from_the_mean_residual(ranks, size, mode):
    saved = ranks.run(summed, 2, "auto", "2bit", range(5))[0]
    result = ranks.run(summed, size, mode, "2bit", range(5, 9), saved)[0]
    assert_nothing_lost(*result, [2] * 5 + [size] * 4)


def reconnecting(group, how):
    model, extra = linear_model(), nn.Parameter(torch.ones(300))
    with wrapped(group, "sliced", "2bit", model, plain_sgd) as optimizer:
        descend(model, optimizer, group.rank(), range(5))
        before = optimizer.stats()
        if how == "add_param_group":
            optimizer.add_param_group({"params": [extra]})
        else:
            options = {"process_group": group, "compression": "2bit"}
            _other = gradwire.DistributedOptimizer(plain_sgd([extra]), model, **options)
            assert _other.stats().bytes_sent == 0
        assert optimizer.stats().bytes_sent >= before.bytes_sent > 0
        assert optimizer.stats().wait_seconds >= before.wait_seconds > 0
        descend(model, optimizer, group.rank(), range(5, 9))
        optimizer.consolidate_state_dict()
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("how", ["add_param_group", "second optimizer"])
def test_residuals_and_totals_outlive_the_connections(ranks, how):
    assert_nothing_lost(*ranks.run(reconnecting, 3, how)[0], [3] * 9)


def test_a_state_of_version_1_loads(ranks):
    saved = torch.load(Path(__file__).parent / "fixtures" / "compression-v1.pt", weights_only=True)
    assert_nothing_lost(*ranks.run(summed, 2, "auto", "2bit", range(5, 7), saved)[0], [2] * 7)


def learner():
    torch.manual_seed(0)
    layers = nn.Embedding(4000, 16), nn.Linear(16, 200), nn.Tanh(), nn.Linear(200, 200)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(200, 5))


def learn(model, optimizer, rank, steps):
    for step in steps:
        words = torch.randint(20, (8,), generator=torch.Generator().manual_seed(10 * step + rank))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words), words % 5)
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
    return loss.item()


def learnt(group, mode, compression, breaks=()):
    saved, done = None, 0
    for stop in [*breaks, 24]:
        with wrapped(group, mode, compression, model := learner()) as optimizer:
            if saved is not None:
                weights, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
                model.load_state_dict(weights)
                optimizer.load_state_dict(state)
            loss, done = learn(model, optimizer, group.rank(), range(done, stop)), stop
            stats = optimizer.stats()
            optimizer.consolidate_state_dict()
            torch.save((model.state_dict(), optimizer.state_dict()), saved := io.BytesIO())
    return model.state_dict(), loss, stats


@pytest.mark.parametrize("compression", CODECS)
def test_it_learns_and_no_plan_or_resume_changes_a_bit(ranks, compression):
    weights, loss, stats = ranks.run(learnt, 3, "sliced", compression)[0]
    assert loss < 0.05
    assert (stats.routes["0.weight"], stats.routes["5.bias"]) == ("rows", compression)
    assert stats.routes["3.weight"] == ("2bit" if compression == "2bit" else "factors")
    for mode, breaks in (("inline", ()), ("baseline", (1, 2, 3, 4, 15))):
        other = ranks.run(learnt, 3, mode, compression, breaks)[0][0]
        torch.testing.assert_close(other, weights, rtol=0, atol=0)


def sent(group, compression):
    model = Custom(lambda self, x: self.weight * x, weight=nn.Parameter(torch.zeros(2**20)))
    inner = sgd(model.parameters())
    optimizer = gradwire.DistributedOptimizer(
        inner, model, process_group=group, compression=compression
    )
    model(torch.randn(2**20)).sum().backward()
    optimizer.step()
    optimizer.synchronize()
    with pytest.warns(match="consolidate_state_dict") if compression else warnings.catch_warnings():
        assert "gradwire" not in optimizer.state_dict()
    return optimizer.stats().bytes_sent


def test_both_directions_are_compressed_and_an_ungathered_state_warns(ranks):
    exact, *lossy = (ranks.run(sent, 4, each)[0] for each in (None, *CODECS))
    assert [round(exact / each) for each in lossy] == [2, 2, 15]


def overflowing(group, mode, compression):
    model, scaler = linear_model(), torch.amp.GradScaler("cpu", init_scale=1.0, backoff_factor=0.5)
    moved = []
    with wrapped(group, mode, compression, model, plain_sgd) as optimizer:
        for step in range(8):
            before, gradients = model[1].detach().clone(), slopes(step, group.rank())
            if step == 5 and group.rank() == 1:
                gradients[0][0], gradients[1] = float("inf"), gradients[1] * 1e12
            optimizer.zero_grad()
            scaler.scale(
                sum((p * g).sum() for p, g in zip(model, gradients, strict=True))
            ).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append((model[1] - before).abs().max().item())
    return moved, scaler.get_scale(), all(p.isfinite().all() for p in model)


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize(("size", "mode"), [(2, "sliced"), (3, "two_levels")])
def test_an_overflow_on_one_rank_skips_a_step_and_leaves_no_trace(ranks, size, mode, compression):
    for moved, scale, finite in ranks.run(overflowing, size, mode, compression):
        assert [0 < each < 10 for each in moved] == [step != 5 for step in range(8)]
        assert (moved[5], scale, finite) == (0, 0.5, True)


def mixed_types(group):
    types = [torch.float64, torch.bfloat16, torch.float16, torch.complex64]
    model = nn.ParameterList(torch.zeros(600, dtype=dtype) for dtype in types)
    with wrapped(group, "sliced", "2bit", model, plain_sgd) as optimizer:
        for _ in range(4):
            optimizer.zero_grad()
            sum(p.sum().real.float() for p in model).mul(group.rank()).backward()
            optimizer.step()
    return [p.real.float().unique().tolist() for p in model], optimizer.stats().routes


def test_any_type_of_parameter(ranks):
    values, routes = ranks.run(mixed_types, 2)[0]
    assert (values, list(routes.values())) == ([[-2.0]] * 4, ["2bit"] * 3 + ["dense"])


def test_an_unknown_compression_is_refused():
    with pytest.raises(UsageError, match="Choose from None, bf16, fp16, 2bit"):
        gradwire.DistributedOptimizer(sgd((m := learner()).parameters()), m, compression="1bit")
