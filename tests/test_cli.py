"""The command line: help without torch, and one clear message for bad input."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradwire.cli import _parser, main

SUBCOMMANDS = ("check", "train", "doctor", "compare", "predict", "bench", "intrinsic-dim")


@pytest.mark.parametrize("words", [[], ["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "gradwire", *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "gradwire.cli" in imported
    assert not {"torch", "numpy"} & imported


def commands_in(text):
    """The words of each command that stands on a line of its own."""
    lines = re.findall(r"(?m)^(?:[^`#\n]* )?gradwire ([a-z][^#|`\n]*)", text.replace("\\\n", ""))
    return [line.split() for line in lines if line.split()[0] in SUBCOMMANDS]


@pytest.mark.parametrize("name", ["", *SUBCOMMANDS])
def test_help_ends_in_examples_that_parse(capsys, name):
    with pytest.raises(SystemExit):
        main([*name.split(), "--help"])
    examples = commands_in(capsys.readouterr().out.split("examples:")[1].split("\n\n")[0])
    assert examples and all(_parser().parse_args(words).run for words in examples)


def test_the_manuals_commands_parse():
    root = Path(__file__).parents[1]
    text = "".join(page.read_text() for page in (root / "README.md", *root.glob("docs/*.md")))
    found = commands_in("".join(re.findall(r"(?s)```sh\n(.*?)```", text)))
    assert len(found) > 20 and all(_parser().parse_args(words).run for words in found)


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
