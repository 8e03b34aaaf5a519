"""`gradwire train`: what it learns, on any data, model and number of workers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import writers
from commands import records, refusal, run, summary, train, weights
from gradwire.data import SAMPLE
from gradwire.launch import threads_each
from gradwire.models.lenet import LeNet
from gradwire.train import recipe
from gradwire.train.config import Config
from gradwire.train.setup import prepare

FIXTURES = Path(__file__).parent / "fixtures"
POINTS = "--data own_code:points"


def fashion(split, count):
    dataset = writers.both_splits(SAMPLE)[split]
    return np.stack([dataset.pixels[index][0] for index in range(count)]), dataset.labels[:count]


@pytest.fixture(scope="module")
def uneven_run(tmp_path_factory):
    """Three workers. Batches of 16 split 6, 5, 5, and the last splits 1, 1, 0."""
    data = tmp_path_factory.mktemp("data")
    for split, (images, labels) in {"train": fashion(0, 50), "test": fashion(1, 17)}.items():
        writers.idx(data, split, images, labels + 1)
    flags = "--batch-size 16 --epochs 2 --lr 0.02 --seed 5 --kv-store dist_sync --data {} --out {}"
    train(flags, data, data / "run", workers=3)
    return data / "run"


def test_three_workers_match_a_plain_loop(uneven_run):
    (pixels, labels), (unseen, truth) = (map(torch.tensor, fashion(*s)) for s in ((0, 50), (1, 17)))
    mean, std = pixels.float().mean(), pixels.float().std(correction=0)
    torch.manual_seed(5)
    model = LeNet()
    sgd = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=5e-4, nesterov=True)
    orders = [torch.tensor(np.random.default_rng([5, epoch]).permutation(50)) for epoch in (0, 1)]
    for step, batch in enumerate(batch for order in orders for batch in order.split(16)):
        sgd.param_groups[0]["lr"] = 0.02 * min(1, 2 - step / 4)
        sgd.zero_grad()
        F.cross_entropy(model((pixels[batch, None] - mean) / std), labels[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        sgd.step()
    torch.testing.assert_close(weights(uneven_run), dict(model.state_dict()), rtol=0, atol=1e-5)

    result, logits = summary(uneven_run), model((unseen[:, None] - mean) / std)
    assert (result["steps"], result["train_samples"], result["val_samples"]) == (8, 50, 17)
    assert result["val_accuracy"] == pytest.approx((logits.argmax(1) == truth).sum().item() / 17)
    assert result["val_loss"] == pytest.approx(F.cross_entropy(logits, truth).item(), abs=1e-4)


def test_the_files_keep_the_fields_of_version_1(uneven_run):
    old = FIXTURES / "run-v1"
    with safe_open(uneven_run / "model.safetensors", "pt") as model:
        metadata = [model.metadata(), json.loads((old / "model-metadata.json").read_text())]
    new_model, old_model = ({k: json.loads(v) for k, v in each.items()} for each in metadata)
    written = [*records(uneven_run, "epoch"), summary(uneven_run), new_model]
    lines = (old / "metrics.jsonl").read_text().splitlines()
    for now, then in zip(written, [*map(json.loads, lines), summary(old), old_model], strict=True):
        assert now["version"] == 2
        for name, value in then.items():
            assert type(now[name]) is type(value)
            if not isinstance(value, float) and name not in ("version", "data"):
                assert now[name] == (pytest.approx(value) if isinstance(value, list) else value)


def photographs(folder):
    """Smooth colour images of mixed sizes, whose class is their strongest colour."""
    rng = np.random.default_rng(0)
    for number in range(45):
        image = (
            rng.integers(120, size=(3, 3, 3), dtype="uint8").repeat(6 + number % 4, 0).repeat(8, 1)
        )
        image[..., number % 3] += 100
        (folder / str(number % 3)).mkdir(exist_ok=True)
        (folder / str(number % 3) / f"{number}.jpg").write_bytes(writers.encoded(image, "JPEG"))
    return "--model mlp --lr 0.01 --data {}", "augmentation: crop-flip"


def sentences(folder):
    rng = np.random.default_rng(0)
    lines = [rng.integers(5, size=rng.integers(1, 9)).tolist() for _ in range(45)]
    for side, words in (("de", "null eins zwei drei vier"), ("en", "zero one two three four")):
        text = "".join(" ".join(words.split()[n] for n in line) + "\n" for line in lines)
        (folder / f"train.{side}").write_text(text)
    return "--model own_code:translator --optimizer sgd --lr 0.5 --data {}", "9 target words"


@pytest.mark.parametrize("write", [photographs, sentences])
def test_workers_accumulation_and_loaders_change_only_rounding(tmp_path, write):
    (data := tmp_path / "data").mkdir()
    flags, note = write(data)
    outs = []
    for workers, more in ((1, ""), (2, "--accumulate 3"), (3, "--loaders 1")):
        outs.append(tmp_path / str(workers))
        command = f"{flags} {more} --batch-size 10 --epochs 3 --out {{}}"
        assert note in train(command, data, outs[-1], workers=workers)
    for out in outs[1:]:
        torch.testing.assert_close(weights(out), weights(outs[0]), rtol=0, atol=2e-5)
        for name in ("train_loss", "val_loss", "val_accuracy", "train_samples", "val_samples"):
            assert summary(out)[name] == pytest.approx(summary(outs[0])[name], abs=1e-5)
    first, *_, last = records(outs[0], "epoch")
    assert (last["train_samples"], last["val_samples"]) == (41, 4)
    assert last["train_loss"] < 0.97 * first["train_loss"]


def test_ranks_get_small_pieces_their_own_randomness_and_a_share_of_threads(tmp_path):
    flags = f"{POINTS} --model own_code:Spy --batch-size 64 --accumulate 4 --epochs 2"
    train(flags, env={"SPY": str(tmp_path), "OMP_NUM_THREADS": ""})
    calls = [line.split() for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    sizes, threads, draws = zip(*calls, strict=True)
    assert (sum(map(int, sizes)), max(map(int, sizes))) == (2 * 193, 8)
    assert max(map(int, threads)) <= threads_each(2)
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "AdamW", "rmsprop"])
def test_each_optimizer_learns_at_its_own_rate(tmp_path, optimizer):
    flags = f"{POINTS} --optimizer {optimizer} --batch-size 32 --epochs 8 --out {{}}"
    assert "(chosen for batch size 32)" in train(flags, tmp_path, workers=1)
    assert summary(tmp_path)["val_accuracy"] > 0.75


@pytest.mark.parametrize("tags", [True, False])
def test_records_with_several_labels(tmp_path, tags):
    rng = np.random.default_rng(0)
    colours = rng.integers(2, size=(120, 3))
    images = (colours[:, None, None] * 150 + rng.integers(99, size=(120, 4, 4, 3))).astype("uint8")
    labels = colours if tags else np.column_stack([colours[:, 0] + 1, rng.random(120)])
    writers.recordio(tmp_path, "a", images[:100], labels[:100])
    writers.recordio(tmp_path, "b", images[100:], labels[100:])
    flags = "--model mlp --batch-size 20 --data {} --val-data {}"
    out = train(flags, tmp_path / "set_a.rec", tmp_path / "set_b.rec", workers=1)
    assert ("3 tags" if tags else "2 classes (each image's first label)") in out
    assert "100.00% correct on 20 validation images" in out


def test_held_out_samples_are_not_trained_on_and_follow_the_seed(tmp_path):
    writers.npz(tmp_path, "all", *writers.noise(40, side=4))
    tasks = [
        prepare(Config(data=str(tmp_path), seed=s), torch.device("cpu")).task for s in (0, 0, 1)
    ]
    first, again, other = (task.validation.indices.tolist() for task in tasks)
    assert (len(first), again == first, other == first) == (4, True, False)
    assert sorted([*first, *tasks[0].train.indices]) == list(range(40))


@given(st.integers(1, 8192), st.integers(10, 10**6), st.sampled_from(["sgd", "adam"]))
def test_the_recipe_scales_warms_up_and_decays(batch, samples, optimizer):
    config = Config(model="lenet", optimizer=optimizer, batch_size=batch, epochs=8)
    plan, double = (
        recipe.choose(replace(config, batch_size=n), samples) for n in (batch, 2 * batch)
    )
    assert plan.lr <= double.lr <= 2.02 * plan.lr
    assert plan.warmup > 0 or min(batch, samples) <= 256
    rates = [plan.rate(step) for step in (0, plan.warmup, plan.steps - 1)]
    assert 0 < rates[0] <= rates[1] == plan.lr
    assert 0 < rates[2] < plan.lr / 3
    plain = recipe.choose(replace(config, lr=1.6, warmup=0, schedule="constant"), samples)
    assert {plain.rate(step) for step in (0, 1, plain.steps - 1)} == {1.6}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model nosuch.module:net", "No module named 'nosuch'"),
        ("--model own_code:nosuch", "own_code.py has no 'nosuch'"),
        ("--model own_code.py:broken", "ZeroDivisionError"),
        ("--model own_code:needy", "needs the argument 'depth'. It may take any of: classes"),
        ("--model own_code:narrow", "gives (2, 2), but this data needs logits of shape (2, 4)"),
        ("--data own_code:tokens", "has a label for each token. gradwire train learns one class"),
        ("--languages de-en", "--languages chooses among files"),
        ("--model own_code:misfit", "failed on inputs of shape (2, 6)"),
        ("--model own_code:points", "gave tuple, not an nn.Module"),
        ("--model resnet-18", "cannot classify inputs of shape (6,). Choose from: mlp."),
        ("--val-data own_code:narrow", "gave Linear. Return a data set"),
        ("--augment flip", "Yield uint8 images"),
    ],
)
def test_own_code_that_does_not_fit(tmp_path, flags, message):
    assert message in refusal(f"{POINTS} {flags} --out {{}}", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_labels_that_could_only_score_zero_are_refused(tmp_path):
    images, labels = writers.noise(9, side=4)
    writers.recordio(tmp_path, "train", images, labels)
    writers.recordio(tmp_path, "val", images, labels + 10)
    assert "exactly 0" in refusal("--data {}", tmp_path)
    assert "record 3: the label 7.5" in refusal("--data {}", FIXTURES / "recordio/single.rec")


def test_damage_that_a_loader_meets_is_one_message(tmp_path):
    writers.class_folders(tmp_path, "train", *writers.noise(9, side=4))
    writers.class_folders(tmp_path, "val", *writers.noise(200, side=4))
    (cut := tmp_path / "val/class0/00001.bmp").write_bytes(cut.read_bytes()[:60])
    result = run("--model mlp --loaders 1 --data {}", tmp_path)
    assert result.statuses == [3, 2]
    assert result.errors[1].startswith(f"gradwire: error: {cut}, offset 60: ")
    assert "Traceback" not in "".join(result.errors)


def test_ranks_with_different_data_are_refused(tmp_path):
    for seed in (0, 1):
        writers.npz(tmp_path, str(seed), *writers.noise(9, side=4, seed=seed))
    by_rank = {rank: ["--data", f"{tmp_path}/{rank}.npz"] for rank in (0, 1)}
    message = refusal("--out {}", tmp_path / "run", workers=2, by_rank=by_rank)
    assert "Rank 1 and rank 0 differ in their data" in message
    assert not (tmp_path / "run").exists()
