"""`gradwire predict`. How near it comes to a measurement is a benchmark's business."""

import json

import pytest
import torch
from torch import nn

from gradwire.cli import main
from gradwire.predict import profile, scaling


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS", 0.0)
    yield
    torch.set_flush_denormal(False)


def _predict(capsys, flags):
    assert main(["predict", *flags.split(), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    return found, {(p["workers"], p["compression"]): p for p in found["predictions"]}


def test_a_slow_link_sets_the_step(capsys):
    found, rows = _predict(capsys, "--parameters 25M --step 0.05 --workers 1,2,8,1024 --rate 1gbit")
    assert found["gradient_bytes"] == 1e8 and rows[1, None]["speedup"] == 1
    for workers in (2, 8):
        wire = 2 * (workers - 1) / workers * 1e8 / 125e6
        assert wire < rows[workers, None]["step_seconds"] < 1.2 * wire
        assert rows[workers, "bf16"]["step_seconds"] < 0.6 * rows[workers, None]["step_seconds"]
    assert rows[1024, None]["step_seconds"] > rows[8, None]["step_seconds"]


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        ("--parameters 25M --step 1 --rate 25gbit", "Yes: 8 workers"),
        ("--parameters 100M --step 0.5 --rate 1gbit", "The network takes longer"),
        ("--parameters 20k --step 0.0002 --rate 25gbit", "The model is too small to gain"),
        ("--parameters 1.3B --step 0.3 --rate 25gbit", "A faster link would not help"),
    ],
)
def test_the_verdict_comes_first(capsys, flags, answer):
    assert main(["predict", *flags.split()]) == 0
    assert answer in capsys.readouterr().out.splitlines()[0]


def test_workers_on_one_host_share_its_link():
    step = profile.assume(25_000_000, 0.05)
    apart, together = (scaling.Cluster(8, per_host, 1e9, 2e-4) for per_host in (1, 4))
    ratio = scaling.step_seconds(step, together, None) / scaling.step_seconds(step, apart, None)
    assert ratio == pytest.approx(1 / 1.75, rel=0.1)


@pytest.mark.parametrize(
    ("memory", "level"),
    [
        ("16GiB", "none"),
        ("12 GiB", "optimizer"),
        ("7gb", "gradients"),
        ("4000MiB", "weights"),
        ("1G", None),
    ],
)
def test_the_least_sharding_that_fits_is_named(capsys, memory, level):
    assert main(["predict", "--parameters", "1B", "--step", "9", "--memory", memory, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (
        found["fits"] == level
        and ("least sharding" if level else "No sharding") in found["verdict"]
    )
    for each, ideal, sent in zip(
        found["sharding"], (16, 9, 5.5, 2), (1, 1.5, 1, 1.45), strict=True
    ):
        assert ideal <= each["memory_bytes"] / 1e9 < ideal + 0.7
        assert each["step_seconds"] == pytest.approx(sent * 7e9 / 119e6, rel=0.15)


def tied_and_not(shape):
    return nn.Sequential(nn.Embedding(5000, 64), nn.Flatten(), nn.Linear(64 * shape[0], 512))


def test_a_measured_step_has_an_order_and_shortcuts():
    model, words = tied_and_not((4,)), torch.randint(5000, (8, 4))
    step = profile.measure(model, torch.optim.SGD(model.parameters()), lambda: model(words).sum())
    table, weight, _ = step.work.gradients
    assert table.ready > weight.ready and table.needed < weight.needed
    assert step.activations == words.nbytes + 8 * 256 * 4
    assert step.payloads[0].nbytes < 33 * 300 and step.payloads[1].nbytes == 64 + 8 * 768 * 4


def test_own_and_built_in_models(capsys):
    own = f"--model {__file__}:tied_and_not --input 4 --words 5000 --step 0.1"
    found, rows = _predict(capsys, own)
    assert found["step_seconds"] == pytest.approx(0.1) and rows[8, None]["speedup"] > 4
    assert _predict(capsys, "--model lenet --batch 2 --clip")[0]["gradient_bytes"] > 1e5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give either --model"),
        ("--model lenet --workers 1025", "at most 1,024"),
        ("--model lenet --workers 0", "from 1 up"),
        ("--model lenet --rate fast", "not a link rate"),
        ("--model lenet --rate 0gbit", "above 0"),
        ("--model nope", "no model 'nope'"),
        ("--parameters many --step 1", "as in 25M"),
        ("--model lenet --memory lots", "--memory cannot be"),
        ("--parameters 1M", "needs --step"),
        ("--parameters 1M --step nan", "above 0"),
        (f"--model {__file__}:tied_and_not --input 4", "failed on samples of shape"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert main(["predict", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_local_steps_are_ranked_with_an_h_for_the_link(capsys):
    words = ["predict", "--parameters", "25M", "--step", "0.1", "--workers", "4", "--json"]
    found = []
    for rate in ("100mbit", "1gbit"):
        assert main([*words, "--rate", rate]) == 0
        found.append(json.loads(capsys.readouterr().out))
    (slow, slow_2bit), (quick, _) = (each["local_steps"] for each in found)
    wire_steps = 1.5 * 100e6 * 8 / 100e6 / 0.1
    assert wire_steps < slow["local_steps"] < 1.5 * wire_steps
    assert slow["local_steps"] / quick["local_steps"] == pytest.approx(10, rel=0.1)
    assert slow_2bit["local_steps"] < slow["local_steps"] / 10 and slow["efficiency"] > 0.9
    assert f"local_steps={slow['local_steps']}, whose result is not DDP's" in found[0]["verdict"]
