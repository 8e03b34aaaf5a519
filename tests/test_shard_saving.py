"""Checkpoints of a sharded run: by parts, on one rank alone, and through a kill."""

import copy
import io
import math
import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from test_shards import Net
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import commands
import gradwire
from gradwire.errors import UsageError
from gradwire.shards import spread
from oracle import forced
from ranks import context, patched

LEVELS = {"none": {}, "optimizer": {"shard_optimizer": True}}
LEVELS |= {level: {"shard": level} for level in ("gradients", "weights")}


def build(group, level, name="AdamW", **options):
    model = Net()
    inner = getattr(torch.optim, name)(model.parameters(), 0.01)
    options |= LEVELS[level] | {"process_group": group, "timeout": 20}
    return model, gradwire.DistributedOptimizer(inner, model, **options)


def train(model, optimizer, steps):
    """Every rank has the same batches, so the result does not depend on their number."""
    for step in steps:
        optimizer.zero_grad()
        model(torch.randint(50, (5,), generator=torch.Generator().manual_seed(step)), 2).backward()
        optimizer.step()


def by_parts(group, level, name, options, folder, steps):
    with forced("weights/auto", group.rank(), 2048):
        model, optimizer = build(group, level, name, **options)
        if steps[0]:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder, process_group=group)
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        train(model, optimizer, steps)
        if folder and not steps[0]:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=folder, process_group=group)
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize(
    ("name", "saved", "loaders"),
    [
        ("AdamW", (4, "weights"), [(2, "weights"), (3, "gradients"), (1, "none")]),
        ("NAdam", (2, "optimizer"), [(4, "optimizer"), (2, "weights")]),
        ("AdamW", (2, "none"), [(3, "weights")]),
        ("Adafactor", (2, "gradients"), [(3, "weights"), (1, "none")]),
    ],
)
def test_any_number_of_ranks_loads_what_each_rank_wrote(ranks, tmp_path, name, saved, loaders):
    expected = ranks.run(by_parts, 1, "none", name, {}, None, range(6))[0]
    ranks.run(by_parts, *saved, name, {}, tmp_path, range(3))
    sizes = [path.stat().st_size for path in tmp_path.glob("*.distcp")]
    assert len(sizes) == saved[0] and (name == "Adafactor" or max(sizes) < 1.5 * min(sizes))
    for loader in loaders:
        for found in ranks.run(by_parts, *loader, name, {}, tmp_path, range(3, 6)):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("level", ["gradients", "weights"])
def test_masters_resume_bit_for_bit(ranks, tmp_path, level):
    options = {"compression": "bf16"}
    expected = ranks.run(by_parts, 2, level, "AdamW", options, None, range(6))[0]
    ranks.run(by_parts, 2, level, "AdamW", options, tmp_path, range(3))
    for found in ranks.run(by_parts, 2, level, "AdamW", options, tmp_path, range(3, 6)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def saved_in_the_background(group, level, folder):
    with forced("weights/auto", group.rank(), 2048):
        model, optimizer = build(group, level)
        train(model, optimizer, range(3))
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        saving = dcp.async_save(state, checkpoint_id=folder, process_group=group)
        train(model, optimizer, range(3, 6))
        saving.result()
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("level", ["gradients", "weights"])
def test_async_save_keeps_the_state_of_its_own_step(ranks, tmp_path, level):
    expected = ranks.run(saved_in_the_background, 2, level, tmp_path)
    found = ranks.run(by_parts, 2, level, "AdamW", {}, tmp_path, range(3, 6))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def saved_alone(group, level, name):
    """The last rank saves between backward and step, while the others go on and then leave."""
    with forced("weights/auto", group.rank(), 2048):
        model, optimizer = build(group, level, name)
        train(model, optimizer, range(3))
        model(torch.arange(5), 2).backward()
        file = io.BytesIO()
        if group.rank() == group.size() - 1:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
        kept = optimizer.state_dict()
        optimizer.step()
        if level != "none":
            with pytest.raises(UsageError, match="out of date"):
                torch.save(kept, io.BytesIO())
        if group.rank() == group.size() - 1:
            first = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            return [*first, copy.deepcopy(optimizer.state_dict())]
    return None


@pytest.mark.parametrize(("level", "name"), [("gradients", "Adafactor"), ("weights", "AdamW")])
def test_one_rank_saves_an_ordinary_file_alone(ranks, level, name):
    expected, found = (ranks.run(saved_alone, 2, each, name)[1] for each in ("none", level))
    torch.testing.assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        torch.testing.assert_close(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]


def closed(group, level):
    with forced("weights/auto", group.rank(), 2048):
        model, optimizer = build(group, level)
        train(model, optimizer, range(3))
        state = copy.deepcopy(optimizer.state_dict()) if level != "optimizer" else None
        optimizer.load_state_dict(state) if state else None
        train(model, optimizer, range(3, 5))
        optimizer.consolidate_state_dict()
        optimizer.close()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    model(torch.arange(5), 2).backward()
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("level", ["optimizer", "weights"])
def test_closing_leaves_an_ordinary_model_and_the_consolidated_state(ranks, level):
    torch.testing.assert_close(ranks.run(closed, 2, level), ranks.run(closed, 2, "none"))


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
@settings(max_examples=150, derandomize=True)
def test_boxes_cover_a_range_in_order(shape, data):
    numbers = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.numel())) for _ in range(2))
    found = []
    for offsets, sizes in spread.boxes(shape, start, stop):
        box = numbers[tuple(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))]
        assert box.shape == sizes and box.numel()
        found += box.flatten().tolist()
    assert found == list(range(start, stop))


def _killed_while_saving(path, moment):
    def kill(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    owner = {"write_data": dcp.FileSystemWriter, "finish": dcp.FileSystemWriter, "replace": os}
    with patched(owner[moment], moment, kill):
        gradwire.save_checkpoint({"x": torch.tensor(9)}, path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_kill_during_a_save_leaves_the_last_checkpoint(tmp_path):
    path, state = tmp_path / "run" / "last", {"x": torch.tensor(0)}
    for number, moment in enumerate(("write_data", "finish", "replace")):
        gradwire.save_checkpoint({"x": torch.tensor(number)}, path)
        assert len(list(path.parent.iterdir())) == 2
        process = context().Process(target=_killed_while_saving, args=(path, moment))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        dcp.load(state, checkpoint_id=path)
        assert state["x"] == number
    with pytest.raises(UsageError, match="no link that save_checkpoint made"):
        gradwire.save_checkpoint(state, tmp_path)


def saved_together(group, path):
    with forced("weights/auto", group.rank(), 2048):
        model, optimizer = build(group, "weights")
        for step in range(2):
            train(model, optimizer, [step])
            gradwire.save_checkpoint(model.state_dict(), path)
        return copy.deepcopy(model.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_all_ranks_replace_a_checkpoint(ranks, tmp_path):
    expected, found = ranks.run(saved_together, 4, tmp_path / "last")[0], Net().state_dict()
    dcp.load(found, checkpoint_id=tmp_path / "last")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_train_gives_the_same_weights_and_resumes_at_another_level(tmp_path):
    flags = "--model mlp --optimizer adam --batch-size 512 --schedule constant --warmup 0 --out {}"
    commands.train(f"{flags} --epochs 2 --clip 0", tmp_path / "plain")
    commands.train(f"{flags} --epochs 1 --clip 0 --shard weights", tmp_path / "shards")
    commands.train("--resume --epochs 2 --shard gradients --out {}", tmp_path / "shards")
    assert commands.summary(tmp_path / "shards")["shard"] == "gradients"
    found, expected = (commands.weights(tmp_path / name) for name in ("shards", "plain"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
