"""`gradwire train --elastic` and `--balance`, with workers that are killed, stopped or slow."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fleet import Fleet, wait_for

import commands
from commands import records, summary, weights
from gradwire import cli
from gradwire.train import trainer
from ranks import patched

MODEL = "own_code:smooth"
FLAGS = f"--model {MODEL} --batch-size 40 --epochs 2 --lr 0.02"


def command(log, *, out, flags=FLAGS, signals=(), seconds_a_sample=0.0):
    """`signals` maps steps to what this worker sends itself in their backward pass."""
    backward, train, signals = trainer.Trainer._backward, trainer.Trainer.train, dict(signals)

    def slowly(self, tensors, running):
        time.sleep(seconds_a_sample * len(tensors[0]))
        log(samples=len(tensors[0]))
        if log.step in signals:
            os.kill(os.getpid(), signals.pop(log.step))
        return backward(self, tensors, running)

    def logged(self, epoch, batch, step):
        with contextlib.closing(train(self, epoch, batch, step)) as steps:
            for made, each in enumerate(steps, step + 1):
                log(step=made, size=trainer.world.place()[1])
                # Hold the run back until the test has done what it wants.
                time.sleep(0.1 * (log.folder / "slow").exists())
                yield each

    with patched(trainer.Trainer, "_backward", slowly), patched(trainer.Trainer, "train", logged):
        sys.exit(cli.main(["train", "--device", "cpu", *flags.split(), "--out", str(out)]))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    commands.train(f"{FLAGS} --out {{}}", out, workers=1)
    return out


def assert_same_run(out, unbroken):
    found, expected = weights(out), weights(unbroken)
    assert max((found[n] - expected[n]).norm() / expected[n].norm() for n in expected) < 1e-5
    for ours, theirs in zip(records(out, "epoch"), records(unbroken, "epoch"), strict=True):
        assert all(ours[key] == theirs[key] for key in ("step", "train_samples", "val_samples"))
        assert ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=1e-5)
        # A lost rank takes its training losses since the last reading with it.
        assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=0.2)
    steps = [[record["step"] for record in records(each, "steps")] for each in (out, unbroken)]
    assert steps[0] == sorted(set(steps[0])) and len(steps[0]) >= len(steps[1]) - 2


@pytest.mark.slow
def test_rank_0_dies_and_rejoins_and_its_duties_pass_to_another_folder(tmp_path, unbroken):
    (tmp_path / "slow").touch()
    with Fleet(command, tmp_path, 2, flags=f"{FLAGS} --elastic") as job:
        first = job.start(0, out=tmp_path / "a", signals={25: signal.SIGKILL})
        second = job.start(1, out=tmp_path / "b")
        job.wait_for_steps([second], size=1, count=2)
        assert (tmp_path / "b/checkpoint.safetensors").exists()
        back = job.start(0, out=tmp_path / "a")
        job.wait_for_steps([second, back], size=2, count=1)
        (tmp_path / "slow").unlink()
        assert [second.status(), back.status()] == [0, 0], second.output + back.output
    assert f"Training {MODEL}" in first.output and "Finished" in second.output
    assert "lost rank 0 of 2" in second.output and back.output.startswith("Joined after step")
    assert not (tmp_path / "a/summary.json").exists()
    assert_same_run(tmp_path / "b", unbroken)


def test_a_frozen_rank_0_loses_a_shared_folder_and_a_signalled_one_leaves(tmp_path, unbroken):
    out, flags = tmp_path / "run", f"{FLAGS} --elastic --silence 1.5"
    with Fleet(command, tmp_path, 3, out=out, flags=flags) as job:
        frozen, stays, leaves = job.start_all(
            seat0={"signals": {8: signal.SIGSTOP}}, seat2={"signals": {30: signal.SIGTERM}}
        )
        assert leaves.status() == 128 + signal.SIGTERM and stays.status() == 0, stays.output
        before = {path.name: path.read_bytes() for path in out.iterdir()}
        frozen.signal(signal.SIGCONT)
        assert frozen.status() == 3 and "no majority" in frozen.output
    assert before == {path.name: path.read_bytes() for path in out.iterdir()}
    assert summary(out)["workers"] == 1
    assert_same_run(out, unbroken)


def test_without_a_majority_a_worker_saves_and_a_new_job_begins_from_there(tmp_path, unbroken):
    with Fleet(command, tmp_path, 2, flags=f"{FLAGS} --elastic --silence 1") as job:
        senior = job.start(0, out=tmp_path / "a", signals={12: signal.SIGSTOP})
        junior = job.start(1, out=tmp_path / "b")
        wait_for(lambda: senior.last("step") == 12, "step 12")
        time.sleep(1.5)
        senior.kill()
        assert junior.status() == 3 and "Saved step 1" in junior.output, junior.output
        assert junior.last("size") == 2
        again = [job.start(0, out=tmp_path / "a"), job.start(1, out=tmp_path / "b")]
        assert [member.status() for member in again] == [0, 0], again[1].output
    assert "Resuming after step 1" in again[1].output
    assert_same_run(tmp_path / "b", unbroken)


def test_balance_follows_the_speeds_and_learns_the_same(tmp_path, unbroken):
    flags = f"{FLAGS} --balance"
    with Fleet(command, tmp_path, 2, out=tmp_path / "run", flags=flags) as job:
        quick = job.start(0, flags=f"{flags} --max-samples 25")
        slow = job.start(1, seconds_a_sample=0.008)
        assert [quick.status(), slow.status()] == [0, 0], quick.output
    sizes = [
        [line["samples"] for line in each.log() if "samples" in line] for each in (quick, slow)
    ]
    assert sizes[1][0] == 20 and sorted(sizes[1])[len(sizes[1]) // 2] < 12
    assert max(sizes[0]) <= 25 and len(sizes[0]) > len(sizes[1])
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--elastic --shard weights", "--elastic cannot shard"),
        ("--elastic --shard-optimizer", "--elastic cannot shard"),
        ("--balance --kvstore dist_async", "--balance needs all workers to step together"),
        ("--min-workers 2", "Add --elastic"),
        ("--elastic --silence nan", "--silence must be at least"),
        ("--elastic --min-workers 3 --workers 2", "is more than the 2 workers"),
    ],
)
def test_refusals(flags, words, capsys):
    assert cli.main(["train", *flags.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_local_workers_go_on_without_one(tmp_path, unbroken):
    words = [*commands.TRAIN, *FLAGS.split(), "--elastic", "--out", tmp_path]
    with subprocess.Popen(
        words, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout.readline().startswith("Training")
        with open(f"/proc/{run.pid}/task/{run.pid}/children") as children:
            os.kill(int(children.read().split()[1]), signal.SIGKILL)
        assert "It goes on with 1 rank" in run.stdout.read()
    assert run.returncode == 0
    assert_same_run(tmp_path, unbroken)
