"""The rows that compare fewer bytes: their peers, and the row of whole trainings."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import jobs
import writers
from gradwire.bench import report, results, worker
from gradwire.bench.contenders import Ddp
from gradwire.bench.group import RankGroup
from gradwire.bench.rows import ROWS
from gradwire.bench.workloads import workload


def peers_gradients(rank, folder):
    case = replace(ROWS["lenet"], compression="bf16", batch=2)
    (hooked := Ddp(case, workload(case), rank, 1)).step()
    assert all(torch.equal(p.grad, p.grad.bfloat16().float()) for p in hooked.model.parameters())
    case = replace(ROWS["translator-sparse"], batch=1)
    (sparse := Ddp(case, workload(case), rank, 25)).step()
    assert sparse.model.module.source.weight.grad.is_sparse


def test_ddp_gets_its_hook_and_its_sparse_embeddings(tmp_path):
    assert [ending.error for ending in jobs.run(peers_gradients, 2, tmp_path)] == ["", ""]


def trainings(rank, folder):
    changes = {"data": str(folder / "data"), "batch": 4, "seeds": 1, "epochs": 3, "seconds": 1.0}
    case = replace(ROWS["lenet-2bit-accuracy"], hosts=(2,), wire_ratio=None, **changes)
    results.save(folder / f"{rank}.json", [worker.measure_speed(case, RankGroup())])


def test_the_accuracy_row_trains_in_three_ways(tmp_path):
    images, labels = writers.noise(81, side=16)
    images = images // 2 + (120 * np.eye(3, dtype="uint8"))[labels][:, None, None]
    (tmp_path / "data").mkdir()
    writers.npz(tmp_path / "data", "train", images[1:], labels[1:])
    writers.npz(tmp_path / "data", "test", images[::4], labels[::4])
    assert [ending.error for ending in jobs.run(trainings, 2, tmp_path)] == ["", ""]
    (result,) = results.load(tmp_path / "0.json")
    assert result.consistent
    names = [each.name for each in result.trainings]
    assert names == ["gradwire", "gradwire 2bit", "DDP PowerSGD rank 4"]
    for each in result.trainings:
        assert each.accuracy == pytest.approx(1.0)
        assert 0 < each.seconds_to_goal <= each.seconds
    assert "100.00" in report.describe(result)
