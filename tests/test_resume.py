"""Nothing is lost: kills, signals, full disks and second runs into one folder."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import writers
from commands import records, refusal, run, summary, train, weights
from gradwire.train import checkpoint
from gradwire.train.folder import RunFolder

OWN = "--model own_code:noisy --data own_code:Jittered"
#: 174 samples make 6 steps an epoch, and the 19 that are held out make one pass.
NOISY = f"{OWN} --optimizer adam --batch-size 34 --epochs 3 --out {{}}"
PLAIN = "--data own_code:points --batch-size 32 --epochs 3 --out {}"


def saved_step(folder):
    return checkpoint.decode((folder / "checkpoint.safetensors").read_bytes(), "").run["place"][
        "step"
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_run(folder, expected):
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=0)
    for name in ("epoch", "step", "train_loss", "train_samples", "val_loss"):
        found, wanted = ([line[name] for line in records(f, "epoch")] for f in (folder, expected))
        assert found == pytest.approx(wanted, rel=1e-9)
    steps = [line["step"] for line in records(folder, "steps")]
    assert steps == sorted(set(steps))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(NOISY, folder := tmp_path_factory.mktemp("unbroken"))
    return folder


def test_kills_in_training_and_validation_change_no_bit(tmp_path, unbroken):
    # The model's trial is pass 0. Each attempt counts its own passes.
    for fault, step in (("0 1 9", 0), ("1 6 9", 4), ("0 3 9", 6), ("1 5 9", 8)):
        result = run(f"{NOISY} --resume --checkpoint-steps 2", tmp_path, env={"FAULT": fault})
        assert sorted(result.statuses) == [-9, 3]
        assert step - 2 <= saved_step(tmp_path) <= step
    assert "Resuming after step" in train(f"{OWN} --resume --loaders 1 --out {{}}", tmp_path)
    assert_same_run(tmp_path, unbroken)


def die_before_renaming():
    rename, calls = os.replace, []

    def replace(source, target):
        # How often the findings are written depends on how busy the machine is.
        if Path(target).name == "findings.json":
            return rename(source, target)
        calls.append(target)
        if len(calls) == int(os.environ["RENAMES"]):
            os.truncate(source, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(source, target)

    os.replace = replace


@pytest.mark.parametrize("renames", ["1", "3", "6"], ids=["first", "second epoch", "summary"])
def test_a_kill_in_the_middle_of_a_write(tmp_path, unbroken, renames):
    assert (
        run(NOISY, tmp_path, env={"RENAMES": renames}, prepare=die_before_renaming).statuses[0]
        == -9
    )
    train(f"{NOISY} --resume", tmp_path)
    assert_same_run(tmp_path, unbroken)
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize("compression", ["none", "2bit"])
def test_convolutions_and_augmentation_resume_bit_for_bit(tmp_path, compression):
    writers.npz(tmp_path, "train", *writers.noise(40, side=20))
    flags = "--data {} --augment crop-flip --batch-size 8 --epochs 4 --checkpoint-steps 7 --out {}"
    flags += f" --compression {compression}"
    train(flags, tmp_path, tmp_path / "whole")
    run(flags, tmp_path, tmp_path / "cut", env={"RENAMES": "4"}, prepare=die_before_renaming)
    assert "after step 7 of 20" in train("--resume --out {}", tmp_path / "cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(("fault", "step"), [("1 3 15", 4), ("0 6 2", 6), ("1 3 10", 4)])
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, unbroken, fault, step):
    result = run(NOISY, tmp_path, env={"FAULT": fault})
    assert result.statuses == [128 + int(fault.split()[2])] * 2
    assert f"Saved step {step}. Add --resume" in result.out
    assert saved_step(tmp_path) == step
    train(f"{NOISY} --resume", tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_loaders_outlast_a_signal_to_every_process(tmp_path, number):
    def signal_everyone(processes):
        deadline, pids = time.monotonic() + 60, []
        while len(pids) < 2 and time.monotonic() < deadline:
            time.sleep(0.2)
            lists = [Path(f"/proc/{p.pid}/task/{p.pid}/children").read_text() for p in processes]
            pids = " ".join(lists).split()
        time.sleep(0.2)
        for pid in [*map(int, pids), *(process.pid for process in processes)]:
            os.kill(pid, number)

    result = run("--batch-size 2 --loaders 1 --out {}", tmp_path, meanwhile=signal_everyone)
    assert result.statuses == [128 + number] * 2
    assert result.errors == [f"gradwire: stopped by {number.name}\n"] * 2
    assert saved_step(tmp_path) > 0


def test_the_clock_saves_too(tmp_path):
    run(f"{NOISY} --checkpoint-seconds 1e-9", tmp_path, env={"FAULT": "0 6 9"})
    assert saved_step(tmp_path) == 5


@pytest.mark.parametrize("workers", [1, 3])
def test_another_number_of_workers_goes_on(tmp_path, workers):
    train(PLAIN, tmp_path / "whole")
    cut = {"env": {"RENAMES": "4"}, "prepare": die_before_renaming}
    run(f"{PLAIN} --checkpoint-steps 10", tmp_path / "cut", **cut)
    assert "after step 10 of 21" in train(f"{PLAIN} --resume", tmp_path / "cut", workers=workers)
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert [line["train_samples"] for line in records(tmp_path / "cut", "epoch")] == [193] * 3


def small_disk():
    """Room for the first checkpoint, but not for one with Adam's state."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, unbroken):
    result = run(NOISY, tmp_path, prepare=small_disk)
    assert result.statuses == [1, 3]
    assert all("The last checkpoint is intact" in error for error in result.errors)
    assert saved_step(tmp_path) == 0
    train(f"{NOISY} --resume", tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_divergence_keeps_the_last_finite_weights(tmp_path):
    result = run(f"{PLAIN} --lr 1e30 --checkpoint-steps 1", tmp_path)
    assert result.statuses == [1, 1]
    assert "diverged. Lower --lr." in result.errors[0]
    saved = checkpoint.decode((tmp_path / "checkpoint.safetensors").read_bytes(), "")
    assert all(tensor.isfinite().all() for tensor in saved.model.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (NOISY, "Add --resume to go on with it or --overwrite"),
        (f"{NOISY} --resume --batch-size 8", "has --batch-size 34, so it cannot go on"),
        (f"{NOISY} --resume --epochs 2", "past epoch 2 already"),
        (f"{NOISY} --resume --data own_code:points", "The data differs"),
        ("--resume --out {}", "give --model own_code:noisy again"),
    ],
)
def test_a_run_is_left_alone_by_a_command_that_does_not_fit(tmp_path, unbroken, flags, message):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    # A restart by another torchrun has no claim to the folder either.
    assert message in refusal(flags, folder, env={"TORCHELASTIC_RESTART_COUNT": "1"})
    assert contents(folder) == contents(unbroken)


@pytest.mark.parametrize("damage", [lambda b: b[:-50], lambda b: b[:-1] + b"\x55", lambda b: b""])
def test_a_damaged_checkpoint_is_refused(tmp_path, unbroken, damage):
    path = shutil.copytree(unbroken, tmp_path / "run") / "checkpoint.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert f"{path} is damaged" in refusal(f"{NOISY} --resume", path.parent)


def test_a_finished_run_stays_or_is_extended_or_replaced(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    train(f"{NOISY} --resume", folder)
    assert_same_run(folder, unbroken)
    train(f"{NOISY} --resume --epochs 4", folder)
    assert (summary(folder)["steps"], len(records(folder, "epoch"))) == (24, 4)
    train(f"{NOISY} --overwrite", folder)
    assert_same_run(folder, unbroken)
    assert (folder / "notes.txt").read_text() == "mine"


def test_two_runs_never_share_a_folder(tmp_path):
    held = RunFolder(tmp_path)
    assert "Another run is using" in refusal(f"{PLAIN} --resume", tmp_path, prepare=impatient)
    held.close()


def impatient():
    from gradwire.train import folder

    folder._LOCK_SECONDS = 0.1


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    fixture = Path(__file__).parent / "fixtures" / "run-v2"
    folder = shutil.copytree(fixture / "stopped", tmp_path / "run")
    flags = "--resume --model own_code:noisy --data {} --out {}"
    assert "after step 3 of 9" in train(flags, fixture / "data.npz", folder)
    torch.testing.assert_close(weights(folder), weights(fixture / "finished"), rtol=0, atol=1e-4)
    assert summary(folder).keys() >= summary(fixture / "finished").keys()
