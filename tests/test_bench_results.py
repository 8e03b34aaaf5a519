"""From raw blocks to figures, text, JSON and plots."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from gradwire.bench import report, results
from gradwire.bench.case import MIB, Case
from gradwire.bench.results import Block, LinkLoad, Result, Timings
from gradwire.bench.rounds import paired_ratio
from gradwire.bench.summary import summarize
from gradwire.cli import main
from gradwire.errors import UsageError


def record(name, step_times):
    blocks = [
        Block(steps=2, seconds=[2 * time - 0.1, 2 * time + 0.1], sent=[1e7, 1.1e7])
        for time in step_times
    ]
    peer = name.startswith("DDP")
    stats = None if peer else {"plan": "sliced", "reason": "The link is slow"}
    return Timings(name=name, peer=peer, blocks=blocks, identical_weights=True, stats=stats)


def result(rate=1e8):
    return Result(
        case=Case(hosts=(1, 1), rate=rate, wire_ratio=None),
        link=LinkLoad(rate=rate, compute_seconds=0.5, gradient_bytes=10**7),
        machine=results.machine(1),
        sweep={"DDP default": 1.1, "DDP 4 MiB view": 1.3},
        records=[
            record("gradwire", [1.0, 2.0, 0.5]),
            record("DDP default", [1.5, 3.0, 0.75]),
            record("DDP 4 MiB view", [1.25, 2.5, 0.625]),
        ],
        peak_bytes={},
    )


@pytest.mark.parametrize(("rounds", "t"), [(2, 12.706), (6, 2.571), (10, 2.262), (30, 2.045)])
def test_interval_is_students_on_log_ratios(rounds, t):
    ratio = paired_ratio([2 * math.exp(0.1), 2 * math.exp(-0.1)] * (rounds // 2), [1.0] * rounds)
    assert ratio.value == pytest.approx(2)
    assert math.log(ratio.high / 2) == pytest.approx(t * 0.1 / math.sqrt(rounds - 1), rel=2e-3)
    assert ratio.low * ratio.high == pytest.approx(4)


def test_ratio_is_against_the_better_measured_peer_and_cancels_drift():
    summary = summarize(result())
    ours = summary.standings[0]
    assert summary.best_peer.record.name == "DDP 4 MiB view"
    ratio = ours.against_best_peer
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((1.25, 1.25, 1.25))
    assert (ours.fastest, ours.step_seconds, ours.slowest) == pytest.approx((0.5, 1, 2))


def test_limit_is_the_longer_of_compute_and_wire():
    assert summarize(result(1e8)).limit_seconds == pytest.approx(0.8)
    assert summarize(result(1e9)).limit_seconds == pytest.approx(0.5)


def test_report_shows_the_figures_and_says_paced():
    text = report.describe(result())
    (line,) = [line for line in text.splitlines() if line.startswith("gradwire ")]
    cells = "gradwire 1000.0 500.0-2000.0 1.250 1.250-1.250 1.250 9.54 10.5 1.100"
    assert line.split() == cells.split()
    assert "figures are paced" in text


def test_memory_report_compares_the_largest_peaks():
    peaks = {"DDP default": [500 * MIB, 510 * MIB], "gradwire": [522 * MIB, 505 * MIB]}
    row = replace(result(), case=Case(memory=True), records=[], peak_bytes=peaks)
    assert report.describe(row).endswith("+12.0 MiB")


def test_different_weights_fail_the_command(tmp_path, capsys):
    row = result()
    row.records[0] = replace(row.records[0], identical_weights=False)
    results.save(tmp_path / "a.json", [row])
    assert main(["bench", "--from", str(tmp_path / "a.json")]) == 1
    assert "different weights under gradwire" in capsys.readouterr().out


def test_results_of_version_1_open_whole():
    (result,) = results.load(Path(__file__).parent / "fixtures" / "bench-v1.json")
    ours = summarize(result).standings[0]
    assert (result.case.model, ours.record.name) == ("vgg19", "gradwire")
    assert ours.against_best_peer.value == pytest.approx(1.297, abs=1e-3)


def test_saved_results_load_merge_and_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results.save(tmp_path / "a.json", [result(1e9)])
    results.save(tmp_path / "b.json", [result(1e8)])
    assert main(["bench", "--from", "a.json", "b.json", "--json=c.json", "--plot=c.svg"]) == 0
    assert results.load(tmp_path / "c.json") == [result(1e9), result(1e8)]
    picture = (tmp_path / "c.svg").read_text()
    for label in ("paced resnet50", "gradwire", "best DDP", "limit", "1,000"):
        assert label in picture


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nonsense", "does not hold"),
        ("[]", "does not hold"),
        ('{"version": 1, "rows": [{}]}', "does not hold"),
        (json.dumps({"version": 99}), "version 99"),
    ],
)
def test_foreign_files_are_refused(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        results.load(tmp_path / "a.json")
