"""Mirroring with DDP, with DistributedOptimizer, and in both commands."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import commands
import gradwire
from gradwire import cli
from gradwire.bench.activations import measuring, rows
from oracle import Job, forced, sgd, train
from ranks import patched
from test_mirror import replays


def trained(group, mode, level):
    path = forced("auto" if mode == "ddp" else mode, group.rank(), 4096)
    with path as options, replays() as names:
        job = Job(group, None if mode == "ddp" else options)
        block = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout()) for _ in range(4)]
        model = gradwire.mirror(nn.Sequential(*(each for part in block for each in part)), level)
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        train(job, net, optimizer, steps=6, shape=(512, 32))
        deferred = sum(each.stats().deferred_parameters for each in job.optimizers)
        return dict(model.state_dict()), deferred, bool(names)


class Decoder(nn.Module):
    """Its cell is small enough to run outside the recorder."""

    def __init__(self):
        super().__init__()
        self.cell, self.wide = nn.GRUCell(32, 32), nn.Linear(32, 32 * 64)

    def forward(self, x):
        for _ in range(3):
            x = self.cell(self.wide(x).tanh().unflatten(1, (64, 32)).mean(1), x)
        return x


def decoded(group, mode, level):
    with forced(mode, group.rank(), 4096) as options:
        job, model = Job(group, options), Decoder()
        train(
            job, *job.wrap(gradwire.mirror(model, level), sgd(model.parameters())), shape=(64, 32)
        )
        return {name: value.clone() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("mode", ["sliced", "weights/sliced"])
def test_a_cell_outside_the_recorder_still_waits_for_its_weights(ranks, mode):
    expected = ranks.run(decoded, 2, mode, "off")
    torch.testing.assert_close(ranks.run(decoded, 2, mode, "cheap"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["ddp", "sliced"])
def test_ranks_get_the_same_bits_and_keep_their_overlap(ranks, mode):
    expected = ranks.run(trained, 2, mode, "off")
    for level in ("cheap", "deep"):
        for found, plain in zip(ranks.run(trained, 2, mode, level), expected, strict=True):
            torch.testing.assert_close(found[0], plain[0], rtol=0, atol=0)
            assert found[1:] == (plain[1], True) and bool(plain[1]) == (mode == "sliced")


def test_train_gives_the_same_weights_and_reports(tmp_path):
    for part, count in (("train", 32), ("valid", 2)):
        for language in ("de", "en"):
            lines = (" ".join(f"{language}{n * k % 50}" for k in range(15)) for n in range(count))
            (tmp_path / f"{part}.{language}").write_text("\n".join(lines) + "\n")
    flags = "--data {} --model transformer --batch-size 16 --epochs 1 --out {}"
    plain = commands.train(flags, tmp_path, tmp_path / "plain")
    mirrored = commands.train(f"{flags} --mirror", tmp_path, tmp_path / "mirrored")
    assert "Mirroring (cheap) keeps" in mirrored and "Mirroring" not in plain
    weights = [commands.weights(tmp_path / name) for name in ("plain", "mirrored")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert commands.summary(tmp_path / "mirrored")["mirror"] == "cheap"


def test_the_benchmark_measures_saves_and_plots(tmp_path, capsys):
    saved, picture = tmp_path / "rows.json", tmp_path / "rows.png"
    with patched(measuring, "_process_peak", lambda *_: None):
        assert cli.main(f"bench activations tiny --seconds 0.01 --json {saved}".split()) == 0
    table = capsys.readouterr().out
    (result,) = json.loads(saved.read_text())["activations"]
    records = {record["name"]: record for record in result["records"]}
    assert tuple(records) == rows.ROWS["tiny"].contenders
    assert records[rows.DEEP]["peak_bytes"] == records[rows.PLAIN]["peak_bytes"] > 0
    assert all(record["exact"] and len(record["seconds"]) >= 3 for record in records.values())
    assert cli.main(f"bench activations --from {saved} --plot {picture}".split()) == 0
    assert capsys.readouterr().out in table and picture.read_bytes().startswith(b"\x89PNG")


def test_results_of_version_1_open(capsys):
    saved = Path(__file__).parent / "fixtures" / "bench-activations-v1.json"
    assert cli.main(["bench", "activations", "--from", str(saved)]) == 0
    table = capsys.readouterr().out
    assert "tiny: MLP" in table and "1.154  4.51" in table


def test_the_two_measures_of_memory():
    assert measuring.peak_bytes(lambda: [torch.empty(n).shape for n in (1000, 3000, 10)]) == 12000
    assert 50 << 20 < measuring._process_peak(rows.ROWS["tiny"], rows.CHEAP) < 4 << 30


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("huge", "Choose from: lstm"),
        ("--rate 1gbit", "only flags for activations"),
        ("--batch 0", "at least 2"),
        ("--seconds nan", "above 0"),
        ("tiny --from x.json", "runs nothing"),
        (f"--from {__file__}", "does not hold"),
    ],
)
def test_the_benchmark_refuses(flags, message, capsys):
    assert cli.main(["bench", "activations", *flags.split(maxsplit=2)]) == 2
    assert message in capsys.readouterr().err
