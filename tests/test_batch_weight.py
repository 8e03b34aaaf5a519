"""`set_batch_weight` against one process that sees every sample."""

import contextlib

import pytest
import torch

import gradwire
from gradwire.errors import GradwireError, UsageError
from oracle import CASES, forced, loss_of, mlp, sgd

STEPS = 7
#: The samples in each of a rank's accumulated batches, by step. Some steps are even.
COUNTS = [
    [(5, 2), (1, 3), (4, 9), (2, 1)],
    [(3, 3)] * 4,
    [(2, 6), (0, 0), (0, 1), (5, 0)],
    [(4, 0), (7, 1), (1, 1), (0, 0)],
]


def pieces(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return [
        torch.randn(count, 12, generator=generator, device="cpu")
        for count in COUNTS[step % 4][rank]
    ]


def one_batch(model, optimizer, parts):
    optimizer.set_batch_weight(torch.tensor(sum(map(len, parts))))
    optimizer.zero_grad()
    loss_of(model, torch.cat(parts)).backward()


def no_backward_when_empty(model, optimizer, parts):
    optimizer.zero_grad()
    optimizer.set_batch_weight(len(x := torch.cat(parts)))
    if len(x):
        loss_of(model, x).backward()


def accumulating(model, optimizer, parts, sync=False):
    model.zero_grad(set_to_none=False)
    for x in parts:
        with contextlib.nullcontext() if sync or x is parts[-1] else optimizer.no_sync():
            optimizer.set_batch_weight(len(x))
            loss_of(model, x).backward()


def accumulating_in_sync(model, optimizer, parts):
    accumulating(model, optimizer, parts, sync=True)


def one_weight_for_all_passes(model, optimizer, parts):
    optimizer.zero_grad()
    total = sum(map(len, parts))
    with optimizer.no_sync():
        (loss_of(model, parts[0]) * len(parts[0]) / max(total, 1)).backward()
    optimizer.set_batch_weight(total)
    (loss_of(model, parts[1]) * len(parts[1]) / max(total, 1)).backward()


def after_a_skipped_step(model, optimizer, parts):
    one_batch(model, optimizer, [torch.ones(1 + len(parts[0]), 12)])
    if len(set(map(len, parts))) == 1 and len(parts[0]) == 3:
        # All ranks are even at this step, so it needs no weight, and must not inherit one.
        model.zero_grad(set_to_none=False)
        loss_of(model, torch.cat(parts)).backward()
    else:
        accumulating(model, optimizer, parts)


LOOPS = [one_batch, no_backward_when_empty, accumulating, accumulating_in_sync]
LOOPS += [one_weight_for_all_passes, after_a_skipped_step]


def distributed(group, mode):
    results = []
    for loop in LOOPS:
        torch.manual_seed(0)
        model = mlp()
        with forced(mode, group.rank()) as options:
            inner = sgd(model.parameters())
            optimizer = gradwire.DistributedOptimizer(inner, model, process_group=group, **options)
            for step in range(STEPS):
                loop(model, optimizer, pieces(step, group.rank()))
                if step % 2 or loop is no_backward_when_empty:
                    optimizer.clip_grad_norm_(0.3)
                else:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
        results.append(model.state_dict())
    return results


def on_all_samples(size):
    torch.manual_seed(0)
    model = mlp()
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, torch.cat([x for r in range(size) for x in pieces(step, r)])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(("size", "mode"), CASES)
def test_the_gradient_is_the_mean_over_all_samples(ranks, size, mode):
    expected, results = on_all_samples(size), ranks.run(distributed, size, mode)
    for loop, *states in zip(LOOPS, *results, strict=True):
        torch.testing.assert_close(states[0], expected, rtol=0, atol=1e-6, msg=loop.__name__)
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)


def misuse(group, late):
    model = mlp()
    optimizer = gradwire.DistributedOptimizer(sgd(model.parameters()), model, process_group=group)
    with pytest.raises(GradwireError) as caught:
        if group.rank() == 1 and not late:
            optimizer.set_batch_weight(3)
        loss_of(model, torch.ones(3, 12)).backward()
        optimizer.set_batch_weight(3)
        optimizer.step()
    return str(caught.value)


def test_a_weight_on_one_rank_or_after_backward_is_refused(ranks):
    for message in ranks.run(misuse, 2, False):
        assert "Rank 1 has called set_batch_weight() for this step, and rank 0 has not" in message
    assert all("Call it before backward()" in message for message in ranks.run(misuse, 2, True))


@pytest.mark.parametrize("count", [-1, float("nan"), "3", None, torch.ones(2)])
def test_a_weight_is_a_count(count):
    model = mlp()
    with pytest.raises(UsageError, match="number of samples or tokens"):
        gradwire.DistributedOptimizer(sgd(model.parameters()), model).set_batch_weight(count)


def clipping_without_backward(group):
    model = mlp()
    optimizer = gradwire.DistributedOptimizer(sgd(model.parameters()), model, process_group=group)
    with pytest.raises(GradwireError, match="Rank 1 made no backward pass"):
        for _ in range(2):
            no_backward_when_empty(model, optimizer, [torch.ones(1 - group.rank(), 12)])
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()


def test_stock_clipping_that_a_rank_would_miss_is_refused(ranks):
    ranks.run(clipping_without_backward, 2)
