"""The chunked loss equals a linear layer and the stock loss, to rounding."""

import pytest
import torch
from torch.nn import functional as F

from gradwire import chunked_cross_entropy, models
from gradwire.bench.activations.measuring import peak_bytes
from gradwire.compat import recording
from gradwire.errors import UsageError


def stock(hidden, weight, target, bias=None, chunk_size=None, **options):
    logits = F.linear(hidden, weight, bias)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def problem(shape=(5, 7), dtype=torch.float64, classes=11):
    torch.manual_seed(0)
    sizes = (*shape, 6), (classes, 6), (classes,)
    hidden, weight, bias = (torch.randn(size).to(dtype).requires_grad_() for size in sizes)
    return hidden, weight, torch.randint(classes, shape), bias


def results(function, inputs, **options):
    leaves = [each for each in inputs if each is not None and each.requires_grad]
    loss = function(*inputs, **options)
    upstream = torch.arange(3.0, 3 + loss.numel()).view(loss.shape).to(loss.dtype)
    first = torch.autograd.grad(loss, leaves, upstream, retain_graph=True)
    return loss, first, torch.autograd.grad(loss, leaves, 2 * upstream)


def assert_equal(inputs, tolerance=1e-12, **options):
    pair = [results(function, inputs, **options) for function in (chunked_cross_entropy, stock)]
    torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_values_and_gradients(reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    for shape in [(5, 7), (1,), (), (0, 3)]:
        for size in (None, 1, 4):
            assert_equal(problem(shape), chunk_size=size, ignore_index=3, **options)
    hidden, weight, target, bias = problem()
    assert_equal((hidden, weight, torch.full_like(target, -100), bias), **options)
    assert_equal((hidden.detach(), weight, target, None), **options)
    assert_equal((hidden.transpose(0, 1), weight.detach(), target.T, bias), **options)
    assert_equal((hidden * 1e4, weight, target, bias), 1e-8, **options)


def test_double_backward_with_a_tied_weight():
    _, weight, target, bias = problem()
    found = []
    for function in (chunked_cross_entropy, stock):
        loss = function(weight[target.flip(0)].tanh(), weight, target, bias, ignore_index=2)
        first = torch.autograd.grad(loss**2, (weight, bias), create_graph=True)
        found.append([*first, *torch.autograd.grad(first[0].square().sum(), (weight, bias))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("emulated", [False, True])
def test_half_precision(dtype, emulated, monkeypatch):
    monkeypatch.setattr(recording, "cpu_emulates", lambda _: emulated)
    assert_equal(problem(dtype=dtype), 0.05, chunk_size=2)
    with torch.autocast("cpu", dtype):
        assert_equal(problem(dtype=torch.float32), 0.05, chunk_size=2)


def test_the_logits_are_never_all_there():
    inputs = problem((4096,), torch.float32, classes=512)
    logits = 4096 * 512 * 4
    assert peak_bytes(lambda: stock(*inputs).backward()) > 2 * logits
    assert (
        peak_bytes(lambda: chunked_cross_entropy(*inputs, chunk_size=256).backward()) < logits / 8
    )


@pytest.mark.parametrize("name", models.TRANSLATORS)
def test_a_translator_scores_itself(name):
    torch.manual_seed(0)
    model = models.TRANSLATORS[name](30, 40).eval()
    source, target, wanted = torch.randint(1, 30, (3, 2, 5))
    wanted[0, 3:] = 0
    logits, (loss, guesses) = model(source, target), model(source, target, wanted)
    torch.testing.assert_close(loss, F.cross_entropy(logits.mT, wanted, ignore_index=0))
    assert torch.equal(guesses, logits.argmax(2).masked_fill(wanted == 0, -1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.nn.Linear(6, 11)}, "pass its .weight"),
        ({"weight": torch.ones(6, 11).double()}, r"\(classes, width\)"),
        ({"weight": torch.ones(11, 6)}, "one floating-point type"),
        ({"bias": torch.ones(3).double()}, r"needs \(11,\)"),
        ({"bias": torch.ones(11, device="meta")}, "Move it"),
        ({"target": torch.ones(5, 7)}, "class numbers"),
        ({"target": torch.ones(35).long()}, r"needs \(5, 7\)"),
        ({"target": torch.full((5, 7), 11)}, "11 is out of bounds"),
        ({"target": torch.full((5, 7), -1)}, "ignore_index"),
        ({"reduction": "max"}, "mean, sum, none"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"chunk_size": 0}, "positive"),
    ],
)
def test_refusals(change, message):
    given = dict(zip(("hidden", "weight", "target", "bias"), problem(), strict=True))
    with pytest.raises(UsageError, match=message):
        chunked_cross_entropy(**given | change)
