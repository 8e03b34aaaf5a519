"""The rows `hadamard` and `projection`, at sizes too small to mean anything."""

import json
from functools import partial
from pathlib import Path

import pytest

from gradwire import cli
from gradwire.bench import projections, rounds
from gradwire.bench.scenarios import Settings
from gradwire.errors import GradwireError
from gradwire.subspace import hadamard

FIXTURE = Path(__file__).parent / "fixtures" / "bench-projections-v1.json"


def test_both_rows_run_and_save_format_1(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(projections, "transforms", partial(projections.transforms, powers=(6, 9)))
    monkeypatch.setattr(projections, "step", partial(projections.step, dim=50, batch=1, pixels=8))
    path = tmp_path / "out.json"
    assert not cli.main(["bench", "hadamard", "projection", "--seconds=0.01", f"--json={path}"])
    out = capsys.readouterr().out
    assert out.count("\nbutterfly / gradwire, torch alone: ") == 2
    assert "projection and adjoint / direct step: " in out
    saved, old = (json.loads(each.read_text()) for each in (path, FIXTURE))
    assert saved | {"heats": 0} == old | {"heats": 0}
    assert [heat.keys() for heat in saved["heats"]] == [heat.keys() for heat in old["heats"]]


def test_contenders_take_turns_and_ratios_are_paired():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) or len(name) for name in ("a", "bb")}
    seconds = rounds.interleave(contenders, 0, warm_up=True)
    heat = rounds.PairedTimes(title="", seconds=seconds, ratios=[("bb", "a")])
    assert [sorted(calls[at : at + 2]) for at in range(0, len(calls), 2)] == [["a", "bb"]] * 4
    assert seconds == {"a": [1] * 3, "bb": [2] * 3}
    assert "bb / a: 2.000 (2.000-2.000)" in heat.describe()


def test_a_wrong_transform_is_not_timed(monkeypatch):
    monkeypatch.setattr(hadamard, "compiled", lambda: None)
    monkeypatch.setattr(hadamard, "by_matmuls", lambda values: values)
    with pytest.raises(GradwireError, match="torch alone is wrong"):
        projections.transforms(Settings(row="hadamard", seconds=0.01), [4])


@pytest.mark.parametrize("more", ["lenet", "--rate=1gbit", "--real", "--loopback", "--seconds=0"])
def test_flags_that_do_not_apply_are_refused(more, capsys):
    assert cli.main(["bench", "hadamard", more]) == 2
    assert ("their own" if more == "lenet" else "--seconds") in capsys.readouterr().err
