"""The search for the intrinsic dimension: on known curves, and as a command."""

import gc
import json
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commands
from gradwire import cli
from gradwire.subspace import search
from gradwire.subspace.search import SearchOptions
from gradwire.train import intrinsic

FIXTURE = Path(__file__).parent / "fixtures" / "search-v1.json"
OWN = "--data own_code:points --model own_code:noisy"
TRIAL = f"{OWN} --batch-size 64 --epochs 3"
SEARCH = f"{TRIAL} --seeds 2 --tolerance 1 --first-dim 64 --share 0.7"


def steps(edges, asked):
    """Seed k reaches the goal from `edges[k]` on."""

    def measure(dim, seed):
        asked.append((dim, seed))
        return 0.8 if dim is None else 0.73 if dim >= edges[seed] else 0.71

    return measure


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 10**6), min_size=3, max_size=3),
    st.sampled_from([0, 0.1, 1]),
    st.integers(1, 10**7),
)
def test_each_bracket_holds_its_seeds_edge(edges, tolerance, first_dim):
    asked, aim = [], SearchOptions(tolerance=tolerance, first_dim=first_dim)
    finding = search.search(steps(edges, asked), aim, size=10**6)
    for edge, each in zip(edges, finding.brackets, strict=True):
        assert each.short < edge <= each.enough <= max(edge, each.short * (1 + tolerance))
    assert sorted(edges)[1] <= finding.estimate <= sorted(edges)[1] * (1 + tolerance)
    assert finding.low <= min(edges) and max(edges) <= finding.high <= 10**6
    assert len(set(asked)) == len(asked) <= (110 if tolerance == 0 else 60)


@pytest.mark.parametrize(
    ("edges", "words"),
    [
        ((900, 900, 40), "above 500"),
        ((40, 900, 40), "40 (range 39 to beyond the search)"),
        ((1, 1, 1), "direct training has learnt little"),
    ],
)
def test_a_search_that_meets_a_limit_says_so(edges, words):
    asked = []
    finding = search.search(steps(edges, asked), SearchOptions(max_dim=500, tolerance=0), size=1000)
    assert words in search.describe(finding, 1000)
    assert max(dim or 0 for dim, _ in asked) == 500


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    # Each trial looks through all live objects, and those of torch and pytest are many.
    gc.freeze()

    def call(flags, status=0):
        assert cli.main(["intrinsic-dim", "--device", "cpu", *flags.split()]) == status
        return capsys.readouterr()[bool(status)]

    yield call
    gc.unfreeze()


def journal(folder):
    whole = json.loads((Path(folder) / "search.json").read_text())
    return whole["finding"], [(t["dim"], t["seed"], t["accuracy"]) for t in whole["trials"]]


def test_an_interrupted_search_resumes_to_the_same_finding(command, monkeypatch):
    out = command(SEARCH)
    finding, trials = journal("intrinsic-dim")
    assert f"Intrinsic dimension: {finding['estimate']} (range {finding['low']} to" in out
    assert finding["goal"] == pytest.approx(0.7 * (trials[0][2] + trials[1][2]) / 2)
    assert out.count("\nSeed ") == len(trials) and 1 < finding["estimate"] < 484
    assert Path("intrinsic-dim/search.png").read_bytes().startswith(b"\x89PNG")
    assert "already holds a search" in command(SEARCH, 2)

    def interrupt(dim, seed):
        if (dim, seed) == trials[3][:2]:
            raise KeyboardInterrupt
        return ""

    with monkeypatch.context() as patch:
        patch.setattr(search, "trial_name", interrupt)
        command(f"{SEARCH} --overwrite", 130)
    assert journal("intrinsic-dim") == (None, trials[:3])
    assert not Path("intrinsic-dim/search.png").exists()
    monkeypatch.setattr(intrinsic, "find_spec", lambda _: None)
    out = command(f"{OWN} --resume")
    assert out.count("[saved]") == 3 and "pip install '.[plot]'" in out
    assert journal("intrinsic-dim") == (finding, trials)


def as_search():
    gc.freeze()
    main, intrinsic.find_spec = cli.main, lambda _: None
    cli.main = lambda words: main(["intrinsic-dim", *words[1:]])


def test_on_two_workers_a_trial_is_what_gradwire_train_gives(tmp_path):
    flags = f"{TRIAL} --seeds 1 --max-dim 30 --tolerance 1 --out {{}}"
    out = commands.train(flags, tmp_path / "search", prepare=as_search)
    assert out.count("Intrinsic dimension") == 1
    commands.train(f"{TRIAL} --subspace 30 --out {{}}", tmp_path / "run")
    wanted = commands.summary(tmp_path / "run")["val_accuracy"]
    assert journal(tmp_path / "search")[1][1] == (30, 0, wanted)


def test_format_1_resumes_and_refuses_changes(command, monkeypatch):
    monkeypatch.setattr(intrinsic, "find_spec", lambda _: None)
    Path("old").mkdir()
    shutil.copy(FIXTURE, "old/search.json")
    wanted, flags = journal("old"), "--resume --out old"
    for more, message in {
        "": "give --data own_code:points again",
        "--data own_code:points --epochs 2": "has --epochs 1",
        "--data own_code:points --direct-lr 1": "has no --direct-lr",
        "--data own_code:Jittered": "The data or the model differs",
    }.items():
        assert message in command(f"{flags} {more}", 2)
    assert command(f"{flags} --data own_code:points").count("[saved]") == len(wanted[1])
    assert journal("old") == wanted
    odd = FIXTURE.read_text().replace('"epochs": 1', '"epochs": "1"')
    cases = {"": "damaged", "[]": "damaged", odd: "damaged flags", '{"version": 2}': "later"}
    for text, message in cases.items():
        Path("old/search.json").write_text(text)
        assert message in command(flags, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 0", "--seeds must be at least 1"),
        ("--share 90", "at most 1"),
        ("--tolerance nan", "from 0 to 1"),
        ("--direct-lr 0", "--direct-lr must be a positive"),
        ("--model lenet6", "Choose from"),
        ("--data nowhere", "Cannot open nowhere"),
    ],
)
def test_bad_flags(command, flags, message):
    assert message in command(flags, 2)
    assert not Path("intrinsic-dim").exists()
