"""`shard_optimizer=True` against the default."""

import copy

import pytest
import torch
from torch import nn

import commands
import gradwire
from gradwire.errors import UsageError
from oracle import forced

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"amsgrad": True},
    "AdamW": {"fused": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    **{name: {} for name in ("Adamax", "NAdam", "RAdam", "Rprop", "ASGD", "Adagrad", "Adadelta")},
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 16)
        self.conv = nn.Conv2d(4, 37, 3, padding=1).to(memory_format=torch.channels_last)
        self.head, self.rare, self.frozen = nn.Linear(148, 129), nn.Linear(129, 3), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.frozen.requires_grad_(False)

    def forward(self, words, step):
        hidden = self.head(self.conv(self.words(words).view(-1, 4, 2, 2)).flatten(1)) * self.gain
        return (self.rare(hidden) if step % 3 == 2 else hidden).square().mean()


def _train(group, name, sharded, steps, saved=None, same_data=False, **options):
    model = Net()
    groups = [{"params": [model.gain], "lr": 0.003}, {"params": list(model.parameters())[1:]}]
    inner = getattr(torch.optim, name)(groups, **OPTIMIZERS[name])
    with forced("sliced", group.rank(), 2**14):
        optimizer = gradwire.DistributedOptimizer(
            inner, model, shard_optimizer=sharded, process_group=group, **options
        )
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        scaler = torch.amp.GradScaler("cpu")
        for step in steps:
            draw = torch.Generator().manual_seed(step + 100 * group.rank() * (not same_data))
            optimizer.zero_grad()
            scaler.scale(model(torch.randint(50, (5,), generator=draw), step)).backward()
            scaler.unscale_(optimizer)
            optimizer.clip_grad_norm_(0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.param_groups[1]["lr"] *= 0.9
        held = sum(v.numel() for state in optimizer.state.values() for v in state.values())
        for each in (optimizer, inner) if sharded and group.size() > 1 else ():
            with pytest.raises(UsageError, match="consolidate_state_dict"):
                each.state_dict()
        optimizer.consolidate_state_dict()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict())), held


def _both(group, name, options):
    return [_train(group, name, sharded, range(5), **options) for sharded in (False, True)]


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in OPTIMIZERS), ("Adam", {"compression": "2bit"})]
)
def test_the_same_bits_with_a_third_of_the_state(ranks, name, options):
    for (expected, whole), (found, held) in ranks.run(_both, 3, name, options):
        torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
        torch.testing.assert_close(found[1]["state"], expected[1]["state"], rtol=0, atol=0)
        assert found[1]["param_groups"] == expected[1]["param_groups"]
        assert held == pytest.approx(whole / 3, rel=0.05)


@pytest.mark.parametrize("name", ["NAdam", "SGD"])
def test_a_checkpoint_resumes_on_another_worker_count(ranks, name):
    expected = ranks.run(_train, 1, name, False, range(6), None, True)[0][0]
    saved = ranks.run(_train, 3, name, True, range(3), None, True)[2][0]
    for size, sharded in ((2, True), (2, False), (1, True)):
        found = ranks.run(_train, size, name, sharded, range(3, 6), saved, True)[0][0]
        torch.testing.assert_close(found[0], expected[0])


def _relaid(group, sharded, at):
    model = Net().to(memory_format=torch.contiguous_format)
    inner = torch.optim.Adam(model.parameters(), 0.01)
    optimizer = gradwire.DistributedOptimizer(
        inner, model, shard_optimizer=sharded, process_group=group
    )
    for step in range(8):
        if step == at:
            model.to(memory_format=torch.channels_last)
            model.head.weight.data = model.head.weight.data.t().contiguous().t()
        optimizer.zero_grad()
        model(
            torch.randint(50, (5,), generator=torch.Generator().manual_seed(step)), step
        ).backward()
        optimizer.step()
    optimizer.consolidate_state_dict()
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("at", [0, 5])
def test_a_weight_may_change_its_memory_layout(ranks, at, sharded):
    expected = ranks.run(_relaid, 1, False, at)[0]
    torch.testing.assert_close(ranks.run(_relaid, 2, sharded, at), [expected] * 2)


class Lion(torch.optim.SGD):
    pass


@pytest.mark.parametrize("cls", [torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon, Lion])
@pytest.mark.parametrize("option", [{"shard_optimizer": True}, {"kvstore": "dist_async"}])
def test_other_optimizers_are_refused_by_name(cls, option):
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(UsageError, match=f"{cls.__name__} is not known to treat each element"):
        gradwire.DistributedOptimizer(cls(model.parameters()), model, **option)


def test_train_gives_the_same_weights_and_resumes(tmp_path):
    flags = "--model mlp --optimizer adam --batch-size 512 --schedule constant --warmup 0 --out {}"
    commands.train(f"{flags} --epochs 2", tmp_path / "plain")
    commands.train(f"{flags} --epochs 1 --shard-optimizer", tmp_path / "shards")
    commands.train("--resume --epochs 2 --out {}", tmp_path / "shards")
    assert commands.summary(tmp_path / "shards")["shard_optimizer"]
    found, expected = (commands.weights(tmp_path / name) for name in ("shards", "plain"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
