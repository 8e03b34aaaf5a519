"""Paced models keep their network's shape and their own time. The clock here is simulated."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gradwire.bench import paced
from gradwire.bench.case import MIB, Case
from gradwire.bench.paced import Layer, PacedModel, trace
from gradwire.bench.workloads import gradient_bytes, workload

OVERSHOOT = 2e-4


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds + OVERSHOOT

    clock = SimpleNamespace(now=100.0, sleep=sleep, perf_counter=lambda: clock.now)
    monkeypatch.setattr(paced, "time", clock)
    return clock


def test_trace_follows_use_not_definition():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first = nn.Linear(3, 5, bias=False), nn.Linear(2, 3)

        def forward(self, x):
            return self.last(self.first(x))

    assert trace(Backwards(), torch.ones(1, 2)) == [Layer((6, 3), 12), Layer((15,), 30)]


@pytest.mark.parametrize(
    ("model", "tensors", "largest_share"),
    [
        ("resnet50", 155, 0.092),
        ("vgg19", 38, 0.715),
        ("deep-transformer", 149, 0.063),
        ("gpt2-small", 148, 50_257 * 768 / 124_439_808),
    ],
)
def test_paced_model_has_the_real_proportions(model, tensors, largest_share):
    built = workload(Case(model=model, paced_mib=8)).model()
    sizes = [p.nbytes for p in built.parameters()]
    assert len(sizes) == tensors
    assert gradient_bytes(built) == pytest.approx(8 * MIB, rel=1e-3)
    assert max(sizes) / sum(sizes) == pytest.approx(largest_share, abs=1e-3)


def test_overshoot_does_not_pile_up_and_backward_takes_twice_forward(clock):
    model = PacedModel([Layer((4,), 1)] * 200, scale=1, seconds=0.3)
    loss = model(torch.tensor(1.0))
    assert clock.now == pytest.approx(100.1, abs=2 * OVERSHOOT)
    loss.backward()
    assert clock.now == pytest.approx(100.3, abs=2 * OVERSHOOT)


def test_a_compiled_model_is_one_graph_with_the_same_times_and_gradients(clock):
    def gradients(wrap):
        model, start = PacedModel([Layer((4, 2), 1)] * 3, scale=1, seconds=0.3), clock.now
        for index, weight in enumerate(model.parameters()):
            nn.init.constant_(weight, index)
        loss = wrap(model)(torch.tensor(1.0))
        assert clock.now == pytest.approx(start + 0.1, abs=2 * OVERSHOOT)
        (2 * loss).backward()
        assert clock.now == pytest.approx(start + 0.3, abs=3 * OVERSHOOT)
        return [weight.grad for weight in model.parameters()]

    found = gradients(lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(found, gradients(lambda model: model))


def test_a_wait_for_weights_comes_first_and_is_not_made_up(clock):
    class OnTheWire(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            late.__class__ = nn.Parameter
            reads.append(clock.now)
            clock.now += 0.05
            return func(*args, **(kwargs or {}))

    reads = []
    model = PacedModel([Layer((4,), 1)] * 10, scale=1, seconds=0.3)
    late = model.layers[4].weight0
    late.__class__ = OnTheWire
    model(torch.tensor(1.0))
    assert reads == [pytest.approx(100.04 + OVERSHOOT)]
    assert clock.now == pytest.approx(reads[0] + 0.05 + 0.06 + OVERSHOOT, abs=1e-6)


def test_making_gradients_counts_inside_the_sleep(clock, monkeypatch):
    def slow_full(*args, full=torch.full):
        clock.now += 0.015
        return full(*args)

    model = PacedModel([Layer((4,), 1)] * 10, scale=1, seconds=0.3)
    monkeypatch.setattr(torch, "full", slow_full)
    model(torch.tensor(1.0)).backward()
    assert clock.now == pytest.approx(100.3, abs=2 * OVERSHOOT)


def test_gradients_differ_between_ranks_and_follow_the_loss_scale(clock):
    work = workload(Case(model="lenet", paced_mib=0.1))

    def gradients(rank, scale):
        model = work.model()
        (scale * work.loss(model, next(work.batches(rank)))).backward()
        return torch.cat([p.grad for p in model.parameters()])

    assert (gradients(0, 1) != gradients(1, 1)).all()
    torch.testing.assert_close(gradients(0, 8), 8 * gradients(0, 1))
