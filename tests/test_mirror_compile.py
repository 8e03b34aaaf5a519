"""Compiled code is not mirrored. It keeps its gradients, and one warning or error says so."""

import contextlib
import warnings

import pytest
import torch
from test_mirror_model import X, peak, stack
from torch import nn
from torch.nn import functional as F

import gradwire
from gradwire.errors import UsageError
from gradwire.memory import mirroring, report
from oracle import Custom
from test_mirror import assert_same, once, outcome

FIX = "activation_memory_budget"


@pytest.fixture(autouse=True)
def _nothing_compiled_or_said():
    torch.compiler.reset()
    mirroring._warn_once.cache_clear()


@contextlib.contextmanager
def mirror_warnings():
    """Yields a list that, on exit, has the text of each of mirror's warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += (str(each.message) for each in caught if "gradwire.mirror" in str(each.message))


def compiled(model, backend="eager"):
    return torch.compile(model, backend=backend, fullgraph=True)


def own_class():
    return Custom(lambda self, x: self.layers(x), layers=stack(1))


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def inside_a_compiled_model(model):
    return compiled(Custom(lambda self, x: self.inner(x), inner=model))


def twice(net, inputs):
    return once(net, inputs) + once(net, inputs)


@pytest.mark.parametrize("build", [lambda: stack(1), own_class])
@pytest.mark.parametrize("compile", [compiled, compiled_in_place, inside_a_compiled_model])
def test_compiling_a_mirrored_model_warns_once(build, compile):
    model = build()
    with mirror_warnings() as texts:
        found = outcome(model, [X], twice, lambda net: compile(gradwire.mirror(net)))
    assert_same(found, outcome(model, [X], twice))
    assert len(texts) == 1 and "no effect" in texts[0] and FIX in texts[0]


@pytest.mark.parametrize("compile", [compiled, compiled_in_place])
def test_a_compiled_model_cannot_be_mirrored_and_has_no_report(compile):
    for use in (gradwire.mirror, report):
        with pytest.raises(UsageError, match=FIX):
            use(compile(stack(1)))


def test_no_warning_where_no_saving_is_lost():
    model = gradwire.mirror(own_class())
    with mirror_warnings() as texts:
        with torch.no_grad():
            compiled(model)(X)
        torch.export.export(model, (X,))
        compiled(stack(1))(X)
        gradwire.mirror(model, "deep")(X)
        compiled(gradwire.mirror(model, "off"))(X)
    assert not texts


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_memory_is_saved_outside_a_compiled_part(backend):
    part = compiled(lambda x: F.gelu(x.sin()), backend)
    model = Custom(lambda self, x: self.layers(part(self.first(x))), first=nn.Linear(32, 32))
    model.layers = stack()
    expected, plain = outcome(model, [X], twice), peak(model, X)
    with mirror_warnings() as texts:
        assert peak(gradwire.mirror(model), X) < 0.7 * plain
        model(X[:300])
    assert len(texts) == 1 and "only outside the compiled parts" in texts[0] and FIX in texts[0]
    model.zero_grad()
    with mirror_warnings():
        assert_same(outcome(model, [X], twice, gradwire.mirror), expected)


def test_the_setting_that_the_warnings_name_saves_memory():
    model, peaks = stack(3), []
    for share in (1.0, 0.5):
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=share):
            peaks.append(peak(compiled(model, "aot_eager"), X))
    assert peaks[1] < 0.85 * peaks[0]
