"""The doctor on real logs, which are kept beside the repository."""

import json
from pathlib import Path

import pytest

from gradwire.doctor import comparison, diagnosis
from logs import examine, faults

LOGS = Path(__file__).parents[2] / "shared" / "logs"
MANIFEST = [
    entry | {"path": path.parent / entry["file"]}
    for path in sorted(LOGS.rglob("manifest.json"))
    for entry in json.loads(path.read_text())
]
pytestmark = pytest.mark.skipif(not MANIFEST, reason="the real logs are not in ../shared/logs")


@pytest.mark.parametrize("entry", MANIFEST, ids=lambda entry: entry["file"])
def test_findings_and_facts(entry):
    found = diagnosis.examine([str(entry["path"])])
    # A run that collapses has often diverged too.
    also = {"diverged"} if "collapse" in entry["verdict"] else set()
    assert set(entry["verdict"]) <= faults(found) <= {*entry["verdict"], *also}
    assert all(one.verdict != "unreadable" for one in found)
    facts = diagnosis.as_json(found[-1])["facts"]
    for name, value in entry.get("facts", {}).items():
        percent = name.endswith(("accuracy", "map")) and value > 1
        assert facts[name] == (
            value if value == "nan" else pytest.approx(value / (100 if percent else 1))
        )


@pytest.mark.parametrize(
    "entry", [entry for entry in MANIFEST if not entry["verdict"]], ids=lambda entry: entry["file"]
)
def test_no_part_of_a_healthy_log_gets_a_warning(entry):
    lines = entry["path"].read_text().splitlines(keepends=True)
    for start, stop in ((0, 4), (0, 15), (10, 13), (10, 25), (70, 85), (60, 100)):
        assert not faults(
            examine("".join(lines[start * len(lines) // 100 : stop * len(lines) // 100]))
        )


def _ratios(*names):
    return comparison.as_json(comparison.compare([str(LOGS / f"{name}.log") for name in names]))


def test_p3_against_its_baseline():
    assert _ratios("core-p3-baseline", "core-p3")["ratios"] == {
        "speed": pytest.approx(1.14, abs=0.005),
        "memory": None,
        "energy": None,
    }


def test_mirroring_against_its_baseline():
    expected = {"speed": 0.60, "memory": 0.375, "energy": 1.58}
    assert _ratios("core-mirror-baseline", "core-mirror")["ratios"] == pytest.approx(
        expected, abs=0.005
    )


def test_eight_gpus_against_one():
    compared = _ratios("horovod-mxnet-a100-1gpu", "horovod-mxnet-a100-8gpu")
    assert compared["scaling_efficiency"] == pytest.approx(0.97, abs=0.005)
    assert not compared["findings"]
