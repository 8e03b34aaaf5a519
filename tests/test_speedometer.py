"""The Speedometer in a loop of the user's own."""

import json
import sys
import types

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradwire
import jobs
from gradwire.errors import UsageError
from gradwire.world import gauges


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def zone(root, number, name, microjoules):
    (folder := root / f"intel-rapl:{number}").mkdir(parents=True, exist_ok=True)
    for file, value in {
        "name": name,
        "energy_uj": microjoules,
        "max_energy_range_uj": 10**8,
    }.items():
        (folder / file).write_text(f"{value}\n")


def uneven_loop(rank, folder):
    gauges._POWERCAP = folder / f"powercap{rank}"
    zone(gauges._POWERCAP, 0, "package-0", 0)
    ballast = torch.ones(100_000_000 * (rank == 1))
    with gradwire.Speedometer(folder / "out", every=2) as meter:
        for step in range(3):
            zone(gauges._POWERCAP, 0, "package-0", (step + 1) * 10**6)
            samples, loss = [(6, 1.0), (2, 5.0), (0, float("nan"))][rank]
            reading = meter.update(samples, loss=torch.tensor(loss + step), lr=0.1 * step)
            assert (reading is None) == (step != 1)
        meter.flush()
        meter.log(val_loss=torch.tensor(float("inf")))
    del ballast


def test_a_reading_covers_the_whole_job(tmp_path):
    assert [ending.error for ending in jobs.run(uneven_loop, 3, tmp_path)] == [""] * 3
    first, second, own = lines(tmp_path / "out")
    assert (first["step"], first["samples"], first["loss"], first["lr"]) == (2, 16, 2.5, 0.1)
    assert (second["step"], second["samples"], second["loss"]) == (3, 8, 4.0)
    assert first["samples_per_sec"] == 16 / first["seconds"]
    assert first["peak_memory_bytes"] > 4e8
    # The three ranks share one processor.
    assert (first["energy_joules"], first["energy_of"]) == (2.0, ["cpu"])
    assert own == {"version": 2, "kind": "epoch", "epoch": 0, "step": 3, "val_loss": "inf"}


def test_alone_it_prints_mxnets_line_and_estimates_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gauges, "_POWERCAP", tmp_path / "none")
    with gradwire.Speedometer(tmp_path, every=2, tensorboard=True) as meter:
        meter.start_epoch(3)
        meter.update(4, weight=10, loss=1.0)
        reading = meter.update(4, weight=30, loss=3.0)
    assert torch.cuda.is_initialized() or not {"energy_joules", "power_watts"} & reading.keys()
    speed = f"{reading['samples_per_sec']:.2f}"
    line = f"Epoch[3] Batch [0-2]\tSpeed: {speed} samples/sec\tloss=2.500000\n"
    assert capsys.readouterr().out == line
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("steps/loss")
    assert (event.step, event.value) == (2, 2.5)


def test_rapl_counts_packages_alone_and_wraps_around(tmp_path, monkeypatch):
    monkeypatch.setattr(gauges, "_POWERCAP", tmp_path)
    zones = {0: "package-0", 1: "package-1", "0:0": "core", 2: "psys"}
    for number, name in zones.items():
        zone(tmp_path, number, name, 99 * 10**6)
    energy = gauges.Energy()
    for number, name in zones.items():
        zone(tmp_path, number, name, 2 * 10**6)
    assert [joules for key, joules in energy.joules().items() if "cpu" in key] == [3.0, 3.0]
    (tmp_path / "intel-rapl:1" / "energy_uj").unlink()
    assert not [key for key in energy.joules() if "cpu" in key]


def test_nvml_is_asked_by_uuid(monkeypatch):
    millijoules = {"GPU-abc": 1000}
    nvml = types.SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda name: name,
        nvmlDeviceGetTotalEnergyConsumption=millijoules.__getitem__,
        NVMLError=KeyError,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(gauges, "gpu_id", lambda _: "abc")
    energy = gauges.Energy()
    millijoules["GPU-abc"] = 3500
    assert energy.joules()["gpu GPU-abc"] == 2.5
    millijoules.clear()
    assert "gpu GPU-abc" not in energy.joules()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradwire.Speedometer(every=0), "every must be"),
        (lambda: gradwire.Speedometer(tensorboard=True), "out must be the folder"),
        (lambda: gradwire.Speedometer().update(2, loss=torch.ones(2)), "loss must be one number"),
        (lambda: gradwire.Speedometer().update(2, step=1), "Rename that metric"),
        (lambda: gradwire.Speedometer().update(-2), "0 or more"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()
