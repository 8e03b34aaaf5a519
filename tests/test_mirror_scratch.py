"""The forecast follows the scratch space of whichever kernels this processor runs."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradwire
from gradwire.bench.activations.measuring import peak_bytes
from gradwire.compat import recording
from gradwire.memory import report, scratch
from oracle import Custom
from test_mirror import assert_same, once, outcome


@pytest.fixture(autouse=True)
def _nothing_measured(monkeypatch):
    monkeypatch.setattr(scratch, "_measured", {})
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def chain(kind, channels, *args, **options):
    layers = [(kind(channels, channels, *args, **options), nn.GELU()) for _ in range(3)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def channels_last():
    return chain(nn.Conv2d, 128, 3, padding=1).to(memory_format=torch.channels_last)


def bfloat16_matmuls():
    return chain(nn.Linear, 256).bfloat16()


def wide_lstm():
    return Custom(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(256, 256, 2))


#: A model, and the shape of its input.
CASES = {
    "few channels": (lambda: chain(nn.Conv2d, 2, 3, padding=1), (8, 2, 48, 48)),
    "strided": (lambda: chain(nn.Conv2d, 20, 3, stride=2), (8, 20, 32, 32)),
    "depthwise": (lambda: chain(nn.Conv2d, 20, 3, groups=20), (8, 20, 24, 24)),
    "grouped": (lambda: chain(nn.Conv2d, 12, 5, dilation=2, groups=2), (4, 12, 48, 48)),
    "transposed": (lambda: chain(nn.ConvTranspose2d, 6, 2, stride=2), (8, 6, 8, 8)),
    "1-d": (lambda: chain(nn.Conv1d, 5, 5), (8, 5, 1000)),
    "3-d": (lambda: chain(nn.Conv3d, 4, 3, padding=1), (2, 4, 16, 16, 16)),
    "float64": (lambda: chain(nn.Conv2d, 4, 3).double(), (4, 4, 32, 32)),
    "channels last": (channels_last, (2, 128, 8, 8)),
    "bfloat16 matmuls": (bfloat16_matmuls, (64, 256)),
    "wide LSTM": (wide_lstm, (20, 8, 256)),
}


def forecast_over_peak(build, shape, level="cheap"):
    model = gradwire.mirror(Custom(lambda self, x: self.net(x).mean(), net=build()), level)
    x = torch.randn(shape, dtype=next(model.parameters()).dtype)
    model(x).backward()
    return report(model).peak_bytes / peak_bytes(lambda: model(x).backward())


@pytest.mark.parametrize("case", CASES)
def test_the_forecast_covers_the_peak_closely(case):
    for threads in (1, 2, 4):
        torch.set_num_threads(threads)
        assert 1 <= forecast_over_peak(*CASES[case]) <= 1.5, threads


@pytest.mark.slow
def test_the_forecast_holds_with_an_older_instruction_set():
    # oneDNN reads the variable once in a process. Processors other than x86 ignore it.
    code = f"from {__name__} import *; print(*(forecast_over_peak(*c) for c in CASES.values()))"
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    ratios = dict(zip(CASES, map(float, output.split()), strict=True))
    assert {case: ratio for case, ratio in ratios.items() if not 1 <= ratio <= 1.5} == {}


def test_a_dropped_tensor_counts_while_forward_still_refers_to_it():
    def forward(self, x):
        hidden = self.layer(x)
        skips = [hidden * factor for factor in range(2, 10)]
        return sum(skip.sin().mean() for skip in skips[:4]) + hidden.repeat(8, 1).mean()

    assert 1 <= forecast_over_peak(lambda: Custom(forward, layer=nn.Linear(8, 64)), (2048, 8)) < 1.5


def test_each_distinct_call_is_measured_once(monkeypatch):
    calls, allocations = [], recording.cpu_allocations
    monkeypatch.setattr(recording, "cpu_allocations", lambda: calls.append(1) or allocations())
    build, shape = CASES["few channels"]
    for _ in range(2):
        gradwire.mirror(build())(torch.randn(shape))
        # Forward and backward, for the first layer, whose input needs no gradient, and the rest.
        assert len(calls) == 4


@pytest.mark.parametrize("case", ["strided", "bfloat16 matmuls"])
def test_measuring_changes_no_bit_and_is_hidden_from_other_modes(case):
    build, shape = CASES[case]
    model = build()
    x = torch.randn(shape, dtype=next(model.parameters()).dtype)
    assert_same(outcome(model, [x], once, gradwire.mirror), outcome(model, [x], once))
    scratch._measured.clear()
    flops = []
    for level in ("off", "cheap"):
        with FlopCounterMode(display=False) as counter:
            gradwire.mirror(model, level)(x)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0 and scratch._measured


def test_a_first_pass_under_a_profiler_has_the_same_forecast():
    torch.set_num_threads(3)
    build, shape = CASES["grouped"]
    model, x = build(), torch.randn(shape)
    twin = gradwire.mirror(copy.deepcopy(model))
    with torch.profiler.profile(profile_memory=True) as profiler:
        twin(x)
    names = {event.name for event in profiler.events()}
    assert "aten::convolution" in names and "aten::convolution_backward" not in names
    scratch._measured.clear()
    gradwire.mirror(model)(x)
    assert report(twin) == report(model)


def test_forward_runs_where_backward_has_no_kernel(monkeypatch):
    def missing(*_):
        raise RuntimeError("could not create a primitive descriptor")

    monkeypatch.setattr(scratch, "_convolution_gradients", missing)
    build, shape = CASES["strided"]
    model, x = build(), torch.randn(shape)
    expected = model(x)
    assert torch.equal(gradwire.mirror(model)(x), expected) and not recording.is_profiling()
