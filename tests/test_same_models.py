"""DDP's weights, whatever the model is made of."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from oracle import (
    CASES,
    Custom,
    Extension,
    Job,
    Scripts,
    affine,
    check,
    forced,
    in_turns,
    loss_of,
    mlp,
    scripted,
    sgd,
    train,
)

script = Scripts()


def trained(job, model, ddp=None, **loop):
    train(job, *job.wrap(model, sgd(model.parameters()), **(ddp or {})), **loop)
    return model


@script()
def tied_weights(job):
    def forward(self, x):
        hidden = self.again(self.mix(self.words((x.abs() * 4).long())).tanh())
        return F.linear(hidden, self.words.weight).mean(-1)

    model = Custom(forward, words=nn.Embedding(40, 8), mix=nn.Linear(8, 8), again=nn.Linear(8, 8))
    model.again.weight = model.mix.weight
    return trained(job, model)


@script()
def frozen_layer(job):
    model = mlp()
    model[2].requires_grad_(False)
    return trained(job, model)


def _branching(job, takes):
    steps = iter(range(100))

    def forward(self, x):
        return self.trunk(x) + (self.branch(x) if takes(next(steps)) else 0)

    model = Custom(forward, trunk=mlp(), branch=mlp())
    return trained(job, model, {"find_unused_parameters": True}, steps=12)


@script()
def unused_on_one_rank(job):
    return _branching(job, lambda step: job.rank != step % 4)


@script()
def unused_on_all_ranks(job):
    # With weight decay and momentum, a zero gradient is not the same as none.
    return _branching(job, lambda step: step not in (0, 6, 7, 11))


@script()
def ranks_use_layers_in_different_orders(job):
    def forward(self, x):
        for layer in self.layers if job.rank % 2 else reversed(self.layers):
            x = layer(x).tanh()
        return x

    return trained(job, Custom(forward, layers=nn.ModuleList(nn.Linear(12, 12) for _ in range(4))))


@script(tolerance=1e-2)
def mixed_dtypes(job):
    def forward(self, x):
        x = self.wide(self.plain(x).double()).bfloat16()
        x = self.small(self.brain(x).half()).float()
        return (x * self.turn).real

    model = Custom(
        forward,
        plain=nn.Linear(12, 24),
        wide=nn.Linear(24, 24).double(),
        brain=nn.Linear(24, 24).bfloat16(),
        small=nn.Linear(24, 12).half(),
        turn=nn.Parameter(torch.randn(12, dtype=torch.complex64)),
    )
    return trained(job, model)


@script()
def odd_shapes(job):
    def forward(self, x):
        return self.body(x @ self.transposed) * self.scalar + self.nothing.sum() + self.one

    model = Custom(
        forward,
        body=mlp(),
        transposed=nn.Parameter(torch.randn(12, 12).t() / 4),
        scalar=nn.Parameter(torch.randn(())),
        one=nn.Parameter(torch.randn(1, 1)),
        nothing=nn.Parameter(torch.empty(0, 3)),
    )
    return trained(job, model)


@script()
def channels_last_with_batch_norm(job):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1)
    )
    return trained(job, model.to(memory_format=torch.channels_last), shape=(4, 3, 5, 5))


@script()
def attention(job):
    model = nn.TransformerEncoderLayer(12, 2, 16, dropout=0.0, batch_first=True)
    probe = torch.ones(2, 5, 12).cumsum(2).sin()

    def after(step):
        if step % 2:
            # Evaluation takes the fused path, which reads every weight in one call.
            with torch.no_grad():
                job.see(model.eval()(probe))
            model.train()

    return trained(job, model, after=after, shape=(2, 5, 12))


@script()
def lstm(job):
    model = Custom(lambda self, x: self.cells(x)[0], cells=nn.LSTM(12, 12, 2))
    return trained(job, model, shape=(5, 3, 12))


@script()
def weight_norm(job):
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[2])
    return trained(job, model)


def _checkpointed(job, reentrant):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
        return x

    return trained(job, Custom(forward, blocks=nn.ModuleList([mlp(), mlp()])))


@script()
def checkpoints(job):
    return _checkpointed(job, reentrant=False)


@script()
def reentrant_checkpoints(job):
    return _checkpointed(job, reentrant=True)


def _reused(job, times):
    """DDP refuses a weight in two reentrant checkpoints, so it runs them as plain calls."""
    steps = iter(range(100))

    def forward(self, x):
        x = self.first(x)
        for _ in range(times(next(steps))):
            x = checkpoint(self.block, x, use_reentrant=True) if job.options else self.block(x)
        return x

    model = Custom(forward, first=nn.Linear(12, 12), block=mlp())
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for x in job.batches(9):
        optimizer.zero_grad()
        loss_of(net, x).backward()
        job.see(job.clip(optimizer, 0.3))
        optimizer.step()
    return model


@script()
def one_weight_in_two_reentrant_checkpoints(job):
    return _reused(job, lambda _: 2)


@script()
def one_weight_in_three_checkpoints_late_and_on_one_rank(job):
    return _reused(job, lambda step: 3 if step >= 5 and job.rank == job.size - 1 else 1)


@script(overlaps=None)
def gradients_that_are_views_of_one_tensor(job):
    def forward(self, x):
        return self.body(x @ torch.cat([self.left, self.right]) + x @ (self.a + self.b))

    shapes = {"left": (6, 12), "right": (6, 12), "a": (12, 12), "b": (12, 12)}
    parts = {name: nn.Parameter(torch.randn(shape) / 4) for name, shape in shapes.items()}
    return trained(job, Custom(forward, body=mlp(), **parts))


@script(tolerance=2e-3)
def autocast(job):
    def loss(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of(net, x)

    return trained(job, mlp(), loss=loss)


@script(overlaps=False)
def torchscript_module(job):
    return trained(job, scripted(mlp()))


@script()
def torchscript_function(job):
    function = scripted(affine)
    weight = nn.Parameter(torch.randn(12, 12) / 4)
    model = Custom(lambda self, x: self.body(function(x, self.weight)), body=mlp(), weight=weight)
    return trained(job, model)


@script()
def torchscript_function_from_a_later_step(job):
    functions = iter([affine] * 5 + [scripted(affine)] * 3)
    weight = nn.Parameter(torch.randn(12, 12) / 4)
    return trained(job, Custom(lambda self, x: next(functions)(x, self.weight), weight=weight))


@script()
def a_weight_read_by_a_raw_pointer(job):
    weight = nn.Parameter(torch.randn(12, 12) / 4)
    model = Custom(lambda self, x: self.body(Extension.apply(x, self.raw)), body=mlp(), raw=weight)
    return trained(job, model)


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CASES, 4))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)


def buffers_after_each_step(group):
    with forced("sliced", group.rank()) as options:
        job = Job(group, options)
        model = nn.Sequential(nn.BatchNorm1d(12), mlp())
        alone = nn.BatchNorm1d(12)

        def loss(net, x):
            alone(x)
            return loss_of(net, x)

        def after(_):
            job.see(model[0].running_var, alone.running_var)

        trained(job, model, loss=loss, after=after)
    return job.seen[::2], job.seen[1::2]


def test_buffers_are_rank_zeros_after_each_step(ranks):
    results = ranks.run(buffers_after_each_step, 3)
    for rank, (shared, own) in enumerate(results):
        assert torch.equal(torch.stack(shared), torch.stack(results[0][1]))
        assert torch.equal(shared[-1], own[-1]) == (rank == 0)
