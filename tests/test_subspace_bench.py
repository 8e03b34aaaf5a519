"""The rows `hadamard` and `projection`, at sizes too small to mean anything."""

import json
from functools import partial
from pathlib import Path

import pytest

from gradwire import cli
from gradwire.bench import heats
from gradwire.bench.projections import step, transforms
from gradwire.errors import GradwireError
from gradwire.subspace import hadamard

FIXTURE = Path(__file__).parent / "fixtures" / "bench-projections-v1.json"


def test_both_rows_run_and_save_format_1(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(transforms, "run", partial(transforms.run, powers=(6, 9)))
    monkeypatch.setattr(step, "run", partial(step.run, dim=50, batch=1, pixels=8))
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
    heat = heats.Heat(title="", seconds=heats.race(contenders, 0), ratios=[("bb", "a")])
    assert calls == ["a", "bb", "a", "bb", "bb", "a", "a", "bb"]
    assert "bb / a: 2.000 (2.000-2.000)" in heat.describe()


def test_a_wrong_transform_is_not_timed(monkeypatch):
    monkeypatch.setattr(hadamard, "compiled", lambda: None)
    monkeypatch.setattr(hadamard, "by_matmuls", lambda values: values)
    with pytest.raises(GradwireError, match="torch alone is wrong"):
        next(transforms.run(0.01, [4]))


@pytest.mark.parametrize("more", ["lenet", "--rate=1gbit", "--real", "--loopback", "--seconds=0"])
def test_flags_that_do_not_apply_are_refused(more, capsys):
    assert cli.main(["bench", "hadamard", more]) == 2
    assert ("their own" if more == "lenet" else "--seconds") in capsys.readouterr().err
