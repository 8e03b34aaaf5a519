"""`gradwire train`, run as a user runs it."""

import json
import math
import os
import pty
import re
import socket
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file

from gradwire.data import SAMPLE, open_splits
from gradwire.launch import Command, WorkerError, supervise
from gradwire.models.lenet import LeNet
from gradwire.train.config import Config
from gradwire.train.setup import prepare
from gradwire.train.shards import epoch_order, shards

TRAIN = [sys.executable, "-m", "gradwire", "train"]
VERSION_1 = Path(__file__).parent / "fixtures" / "run-v1"


def write_set(folder, **counts):
    """The first images of the sample, with labels from 1."""
    splits = open_splits(SAMPLE)
    for split, count in counts.items():
        source = splits.train if split == "train" else splits.validation
        for role, values in (("images", source.images[:, 0]), ("labels", source.labels + 1)):
            array = values[:count].byte().numpy()
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{role}.idx").write_bytes(header + array.tobytes())
    return folder


def family(pid):
    found = [pid]
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                found.append(int(status.parent.name))
    return found


def listeners(pids):
    """The addresses at which `pids` accept TCP connections, in /proc's hexadecimal."""
    sockets = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    sockets.add(os.readlink(descriptor))
    tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@pytest.fixture(scope="module")
def bare_run(tmp_path_factory):
    folder, logs = tmp_path_factory.mktemp("cwd"), tmp_path_factory.mktemp("logs")
    addresses, deadline = set(), time.monotonic() + 280
    with (logs / "out").open("w") as out, (logs / "err").open("w") as err:
        process = subprocess.Popen(TRAIN, cwd=folder, stdout=out, stderr=err)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            addresses |= listeners(family(process.pid))
            time.sleep(0.25)
    finally:
        process.kill()
    assert (process.wait(), (logs / "err").read_text()) == (0, "")
    return (logs / "out").read_text(), addresses, folder


@pytest.mark.timeout(300)
def test_the_bare_command_learns_and_writes_nothing(bare_run):
    out, _, folder = bare_run
    assert torch.cuda.is_available() or "with 2 workers" in out
    assert float(re.findall(r"Epoch\[\d\] Validation-accuracy=(\S+)", out)[-1]) > 0.8
    line = r"^Epoch\[0\] Batch \[20-40\]\tSpeed: \d+\.\d\d samples/sec\taccuracy=0\.\d{6}\t"
    assert len(re.findall(line, out, re.MULTILINE)) == 1
    assert list(folder.iterdir()) == []


@pytest.mark.timeout(300)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_machine_listens_on_loopback_only(bare_run):
    assert bare_run[1] == {f"{int.from_bytes(socket.inet_aton('127.0.0.1'), sys.byteorder):08X}"}


@pytest.fixture(scope="module")
def uneven_run(tmp_path_factory):
    """Three workers under torchrun. Batches of 16 split 6, 5, 5, and the last splits 1, 1, 0."""
    data = write_set(tmp_path_factory.mktemp("data"), train=50, test=17)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = (
        f"torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port {port}"
    )
    flags = "--batch-size 16 --epochs 2 --lr 0.02 --seed 5 --device cpu --kvstore dist_sync"
    command = [sys.executable, "-m", *torchrun.split(), *TRAIN[1:], *flags.split()]
    subprocess.run([*command, "--data", data, "--out", data / "run"], timeout=110, check=True)
    return data


def test_three_workers_match_a_plain_loop(uneven_run):
    splits = open_splits(uneven_run)
    pixels = splits.train.images.float()
    mean, std = pixels.mean(), pixels.std(correction=0)
    torch.manual_seed(5)
    model = LeNet()
    sgd = torch.optim.SGD(
        model.parameters(), lr=0.02, momentum=0.9, nesterov=True, weight_decay=5e-4
    )
    batches = [b for epoch in (0, 1) for b in epoch_order(50, seed=5, epoch=epoch).split(16)]
    for step, batch in enumerate(batches):
        sgd.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 8))
        sgd.zero_grad()
        F.cross_entropy(model((pixels[batch] - mean) / std), splits.train.labels[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        sgd.step()
    weights = load_file(uneven_run / "run" / "model.safetensors")
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-5)

    summary = json.loads((uneven_run / "run" / "summary.json").read_text())
    logits, labels = model((splits.validation.images - mean) / std), splits.validation.labels
    assert (summary["steps"], summary["train_samples"], summary["val_samples"]) == (8, 50, 17)
    assert summary["val_accuracy"] == (logits.argmax(1) == labels).sum().item() / 17
    assert summary["val_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-4)


def test_the_files_keep_the_fields_of_version_1(uneven_run):
    def read(folder, metadata):
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        summary = json.loads((folder / "summary.json").read_text())
        return [*map(json.loads, lines), summary, {k: json.loads(v) for k, v in metadata.items()}]

    with safe_open(uneven_run / "run" / "model.safetensors", "pt") as model:
        written = read(uneven_run / "run", model.metadata())
    fixed = read(VERSION_1, json.loads((VERSION_1 / "model-metadata.json").read_text()))
    for now, then in zip(written, fixed, strict=True):
        assert now["version"] == 1
        for name in then.keys() - {"data", "seconds", "samples_per_sec"}:
            inexact = isinstance(then[name], float | list)
            assert now[name] == (pytest.approx(then[name], rel=0.01) if inexact else then[name])
        assert now.keys() >= then.keys()


def test_a_terminal_gets_a_bar_and_divergence_a_message(tmp_path):
    write_set(tmp_path, train=40)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [*TRAIN, "--data", tmp_path, "--workers", "1", "--lr", "1e30", "--batch-size", "8"]
    try:
        result = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE, timeout=100)
        os.write(theirs, b"<end>")
        screen = b""
        while b"<end>" not in screen:
            screen += os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
    assert re.search(rb"Epoch 0: +0%\|.*\| 0/5 ", screen)
    assert b"36 training and 4 held-out images" in screen
    assert result.returncode == 1
    assert re.fullmatch(rb"gradwire: error: .*diverged\. Lower --lr\.\n", result.stderr)


def test_ranks_with_different_data_are_refused(tmp_path):
    commands = []
    for rank in (0, 1):
        (tmp_path / str(rank)).mkdir()
        data = write_set(tmp_path / str(rank), train=40 + rank)
        argv = [*TRAIN, "--data", str(data), "--out", str(tmp_path / "run")]
        commands.append(Command(argv, {"RANK": str(rank), "WORLD_SIZE": "2"}))
    with pytest.raises(WorkerError, match="Rank 1 and rank 0 differ in their data") as caught:
        supervise(commands, timeout=100)
    assert caught.value.status == 2
    assert not (tmp_path / "run").exists()


def test_held_out_images_are_not_trained_on(tmp_path):
    setup = prepare(Config(data=write_set(tmp_path, train=40)), workers=2)
    images = torch.cat([setup.train.images, setup.validation.images])
    assert (len(setup.validation), len(images), len(images.unique(dim=0))) == (4, 40, 40)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_shards_split_each_batch_without_overlap(size):
    order = epoch_order(23, seed=1, epoch=0)
    assert sorted(order.tolist()) == list(range(23))
    assert not order.equal(epoch_order(23, seed=1, epoch=1))
    assert not epoch_order(23, seed=0, epoch=1).equal(order)
    ranks = [shards(order, 10, rank=rank, size=size) for rank in range(size)]
    for batch, *parts in zip(order.split(10), *ranks, strict=True):
        assert sorted(torch.cat([part for part, _ in parts]).tolist()) == sorted(batch.tolist())
        assert {count for _, count in parts} == {len(batch)}


def test_lenet_has_caffes_size_and_adapts():
    assert sum(parameter.numel() for parameter in LeNet().parameters()) == 431_080
    assert LeNet((3, 16, 33), classes=7)(torch.zeros(2, 3, 16, 33)).shape == (2, 7)
