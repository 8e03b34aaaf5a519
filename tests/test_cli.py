"""The command line: help without torch, and one clear message for bad input."""

import subprocess
import sys

import pytest
import torch

from gradwire.cli import main


@pytest.mark.parametrize("words", [[], ["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "gradwire", *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "gradwire.cli" in imported
    assert not {"torch", "numpy"} & imported


def refusal(capfd, *words):
    try:
        status = main(["train", *map(str, words)])
    except SystemExit as stop:
        status = stop.code
    out, err = capfd.readouterr()
    assert (status, out, err.count("error:")) == (2, "", 1)
    return err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--workers", "0"], "--workers must be at least 1"),
        (["--epochs", "-1"], "--epochs must be at least 1"),
        (["--epochs", "many"], "--epochs: invalid int value"),
        (["--lr", "nan"], "--lr must be a positive number"),
        (["--lr", "1e99"], "--lr must be a positive number"),
        (["--seed", "-1"], "--seed must be at least 0"),
        (["--batch-size", "2", "--workers", "3"], "Raise it to at least 3"),
        (["--model", "lenet6"], "Choose from: mlp, lenet"),
        (["--kv-store", "nosuch"], "dist_device_sync"),
        (["--data", "no/such/folder"], "Cannot open no/such/folder"),
        (["--data", __file__], "holds no data set"),
        (["--val-data", "no/such/file"], "Cannot open no/such/file"),
        (["--resume"], "Add --out DIR"),
        (["--resume", "--overwrite", "--out", "run"], "Give one"),
        (["--accumulate", "0"], "--accumulate must be at least 1"),
        (["--clip", "-1"], "--clip must be a number from 0 up"),
        (["--out", ""], "the path is empty"),
        (["--out", f"{__file__}/run"], "Choose another --out"),
    ],
)
def test_bad_flags(capfd, words, message):
    # Two workers, so that a machine with one GPU also refuses before it joins a job.
    assert message in refusal(capfd, "--workers", 2, *words)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu(capfd):
    assert "Use --device cpu" in refusal(capfd, "--device", "cuda")


@pytest.mark.parametrize(
    "name", ["checkpoint.safetensors", "metrics.jsonl", "model.safetensors", "summary.json"]
)
def test_a_run_is_never_overwritten(capfd, tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert "already holds a run" in refusal(capfd, "--workers", 2, "--out", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "precious"}
