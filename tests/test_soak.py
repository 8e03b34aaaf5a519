"""Long runs, many ranks and many kills. With `-s -n 0`, pytest shows the figures."""

import gc
import json
import os
import random
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import gradwire
import jobs
from commands import run, train
from oracle import Job, forced
from test_resume import OWN, assert_same_run, saved_step

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
STEPS, KILLS = 20_000, 20
#: The steps after a start in which the link is timed, and the guard learns how weights are read.
UNDEFERRED = 5


def tagger():
    """Rows, factors, dense slices and buffers."""
    return nn.Sequential(
        *(nn.Embedding(2000, 32), nn.Flatten(), nn.Linear(128, 256)),
        *(nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10)),
    )


def learn(job, steps, after=lambda step: None):
    model = tagger()
    net, optimizer = job.wrap(model, torch.optim.AdamW(model.parameters(), eps=1e-4))
    for step in range(1, steps + 1):
        words = torch.randint(2000, (16, 4))
        optimizer.zero_grad()
        F.cross_entropy(net(words), words[:, 0] % 10).backward()
        job.clip(optimizer, 1.0)
        optimizer.step()
        after(step)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = weights.clone()
    dist.broadcast(first, 0)
    assert torch.equal(weights, first)
    return weights


def long_run(rank, folder):
    readings = []

    def read(step):
        assert step <= UNDEFERRED or job.optimizers[0].stats().deferred_parameters
        if step % (STEPS // 10) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]
            readings.append([pages * os.sysconf("SC_PAGESIZE") >> 10, *counts])

    with forced("sliced", rank, 1 << 15) as options:
        job = Job(dist.group.WORLD, options)
        learn(job, STEPS, read)
    (folder / f"readings{rank}").write_text(json.dumps(readings))


def test_memory_threads_and_descriptors_stay_flat(tmp_path):
    endings = jobs.run(long_run, 3, tmp_path, seconds=1100)
    assert [ending.status for ending in endings] == [0] * 3, endings
    for rank in range(3):
        kib, threads, files = zip(
            *json.loads((tmp_path / f"readings{rank}").read_text()), strict=True
        )
        print(f"Rank {rank}: KiB {kib}, threads {threads}, descriptors {files}")
        assert kib[-1] - kib[0] < 2048
        # A question to each peer has a thread for a moment.
        assert max(threads) - min(threads) <= 2
        assert len(set(files)) == 1


def crowd(rank, folder):
    expected = learn(Job(dist.group.WORLD, None), 20)
    for mode in ("auto", "sliced", "two_levels", "collective"):
        with forced(mode, rank, 1 << 15) as options:
            torch.testing.assert_close(learn(Job(dist.group.WORLD, options), 20), expected)
        gc.collect()
    store = gradwire.kvstore.create("dist_sync")
    store.init("key", total := torch.zeros(100_000))
    store.pushpull("key", torch.full_like(total, rank), out=total)
    assert total.eq(28).all()


def test_eight_ranks_give_ddps_weights(tmp_path):
    endings = jobs.run(crowd, 8, tmp_path, seconds=300)
    assert [ending.status for ending in endings] == [0] * 8, endings


def defer_updates(log):
    """In a rank of `gradwire train`: force a sliced plan, and note which steps it defers."""
    step = gradwire.DistributedOptimizer.step

    def noted(optimizer):
        step(optimizer)
        if (stats := optimizer.stats()).steps > UNDEFERRED:
            with log.open("a") as file:
                print(stats.deferred_parameters, file=file)

    gradwire.DistributedOptimizer.step = noted
    # It must stay open until the process ends.
    noted.forcing = forced("sliced", int(os.environ["RANK"]), 1 << 12)
    noted.forcing.__enter__()


@pytest.mark.parametrize(
    "options", ["", "--compression 2bit --mirror", "--compression 2bit --shard-optimizer"]
)
def test_random_kills_change_no_bit(tmp_path, options):
    flags = f"{OWN} --optimizer adam --batch-size 33 --epochs 100 --checkpoint-steps 3 {options}"
    whole, cut, chance, saved = tmp_path / "whole", tmp_path / "cut", random.Random(0), []
    ranks = {"workers": 3, "prepare": partial(defer_updates, tmp_path / "deferred")}
    train(f"{flags} --out {{}}", whole, **ranks)

    def progress():
        return saved_step(cut) if (cut / "checkpoint.safetensors").exists() else 0

    def kill(processes):
        # One kill in four strikes during the start; the others wait until there is progress.
        before, deadline = progress(), time.monotonic() + 60 * (chance.random() < 0.75)
        while progress() == before and time.monotonic() < deadline:
            time.sleep(0.01)
        # A rank that dies before joining is awaited for minutes, unless a launcher ends the rest.
        victims = chance.sample(processes, 3 if progress() == before else chance.randint(1, 3))
        time.sleep(chance.uniform(0, 0.3))
        for process in victims:
            process.kill()

    for _ in range(KILLS):
        result = run(f"{flags} --resume --out {{}}", cut, **ranks, meanwhile=kill)
        assert -9 in result.statuses and set(result.statuses) <= {-9, 3}, result
        saved.append(progress())
    print(f"Steps saved at each kill: {saved}")
    assert saved == sorted(saved) and len(set(saved)) > KILLS // 2
    train(f"{flags} --resume --out {{}}", cut, **ranks)
    # Under --shard-optimizer, step() always makes the whole update.
    deferred = (tmp_path / "deferred").read_text().split()
    assert min(map(int, deferred)) > 0 or "--shard-optimizer" in options
    assert_same_run(cut, whole)
    assert sorted(os.listdir(cut)) == sorted(os.listdir(whole))
