"""Rows, flags and their checks."""

import subprocess
import sys
from dataclasses import replace
from inspect import signature
from pkgutil import resolve_name

import pytest

from gradwire import errors
from gradwire.bench import network, runner, scenarios
from gradwire.bench.case import Case, format_rate, least_bytes, parse_rate
from gradwire.bench.rows import DEFAULT_ROW, ROWS, select
from gradwire.cli import main


@pytest.fixture
def no_running(monkeypatch):
    monkeypatch.setattr(runner, "run_local", lambda case: pytest.fail(f"{case.name} started"))


def test_rates():
    assert [parse_rate(text) for text in ("1gbit", "2.5Gbit", "80mbit")] == [1e9, 2.5e9, 8e7]
    assert [format_rate(rate) for rate in (2.5e9, 8e7)] == ["2.5 Gbit/s", "80 Mbit/s"]


def test_least_bytes():
    assert [least_bytes(100, hosts) for hosts in (1, 2, 4)] == [0, 100, 150]


def test_a_row_keeps_its_name_only_while_it_keeps_its_case():
    assert select([], {}) == [ROWS[DEFAULT_ROW]]
    assert select(["lenet"], {"seconds": 5, "baseline": False})[0].name == "lenet"
    assert select(["lenet"], {"batch": 8})[0].name == "lenet (changed)"
    assert select([], {"model": "vgg19"})[0].name == "custom"


def test_each_link_makes_a_case():
    cases = select(["lenet", "lenet-loopback"], {"hosts": (2, 1)}, rates=[1e8, 1e9])
    assert [(case.rate, case.wire_ratio) for case in cases] == [(1e8, None), (1e9, None)] * 2


def test_loopback_is_one_host():
    for case in [*select([], {}, loopback=True), *select([], {"hosts": (4,)})]:
        assert (case.hosts, case.shaped) == ((4,), False)
    assert select(["lenet-loopback"], {"hosts": (1, 1)})[0].shaped


def test_compile_flag_gives_the_compiled_row():
    (case,) = select(["resnet50"], {"compile": True})
    assert replace(case, name="resnet50-compile") == ROWS["resnet50-compile"]


def test_only_paced_cases_are_titled_paced():
    assert all(("paced" in case.title) == case.paced for case in ROWS.values())
    assert "our clipping" in Case(clip="ours").title


def test_list_names_every_row_without_importing_torch():
    code = (
        "import sys; from gradwire.cli import main; "
        "main(['bench', '--list']); assert 'torch' not in sys.modules"
    )
    listing = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    others = [*scenarios.ROWS, "activations"]
    assert [line.split()[0] for line in listing.splitlines()] == [*ROWS, *others]


def test_every_scenario_has_its_function_and_its_flags():
    for row in scenarios.ROWS.values():
        parameters = list(signature(resolve_name(f"gradwire.bench.{row.function}")).parameters)
        assert parameters[: 1 + bool(row.hosts)] == ["group"] * bool(row.hosts) + ["settings"]
        assert "seconds" in scenarios.FLAGS[row.kind]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet", "gradwire bench --list"),
        ("--model alexnet", "Choose from lenet"),
        ("--rate 100", "as in 500mbit"),
        ("--rate 0gbit", "above 0"),
        ("--rate 1kbit", "at least 1mbit"),
        ("--rate 1gbit --loopback", "Give one"),
        ("--wire-ratio nan", "finite"),
        ("--hosts 2x2", "Give numbers"),
        ("--hosts 1", "two ranks or more"),
        ("--hosts 2,0", "a rank on every host"),
        ("--hosts 4 --rate 1gbit", "no link to shape"),
        ("--loopback --congestion cubic", "for a shaped link"),
        ("--seconds 900", "10 minutes"),
        ("--ddp-class --clip ours", "--clip stock"),
        ("translator --declared", "Drop --declared"),
        ("lenet --compile --buckets 0.5", "larger --buckets"),
        ("--batch 4", "has no batch"),
        ("lenet --paced-step 1", "Add --paced"),
        ("--json missing/out.json", "Cannot write"),
        ("--plot out.txt", ".png"),
        ("--loopback --plot out.png", "no bandwidth to plot"),
        ("--from missing.json", "Cannot read"),
        ("lenet --from a.json", "runs nothing"),
        ("lenet activations", "a command of their own"),
        ("balance store-priority", "a command of their own"),
        ("balance --seconds 900", "10 minutes"),
        ("store-priority --hosts 2,2", "one rank on each"),
        ("async-accuracy --epochs 0", "above 0"),
        ("local-steps --delay -1", "0 to 1000 ms"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    words, message, no_running, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"), [("--rate 1gbit", "job's own"), ("resnet50-memory", "fresh processes")]
)
def test_a_launcher_rules_out_shaping_and_memory(words, message, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_missing_matplotlib_names_the_extra(no_running, capsys, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    assert main(["bench", "--plot", "out.png"]) == 2
    assert capsys.readouterr().err.endswith(
        "pip install '.[plot]'\nAnywhere else, run: pip install 'matplotlib>=3.8'\n"
    )


def test_missing_tc_names_the_package(capsys, monkeypatch):
    monkeypatch.setattr(
        network.shutil, "which", lambda tool, path=None: {"tc": None}.get(tool, tool)
    )
    assert main(["bench"]) == 2
    assert "iproute2" in capsys.readouterr().err


def test_refused_namespaces_name_the_alternatives(capsys, monkeypatch, tmp_path):
    refusing = tmp_path / "unshare"
    refusing.write_text("#!/bin/sh\necho 'Operation not permitted' >&2\nexit 1\n")
    refusing.chmod(0o755)
    monkeypatch.setattr(network.shutil, "which", lambda tool, path=None: str(refusing))
    assert main(["bench"]) == 2
    error = capsys.readouterr().err
    assert "Operation not permitted" in error
    assert "--loopback" in error
