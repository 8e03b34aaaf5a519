"""DDP's weights under torch.compile, with the updates still put off and nothing compiled twice."""

import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import config
from torch.utils.checkpoint import checkpoint

from gradwire.engine import compiling, guard
from oracle import CLASS, Custom, Job, Scripts, check, forced, in_turns, loss_of, mlp, sgd, train
from ranks import patched

script = Scripts()
CASES = [(2, "sliced"), (2, CLASS + "collective"), (2, CLASS + "auto")]


class Tied(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.embed, self.blocks = nn.Linear(12, 12), nn.ModuleList([mlp(), mlp()])
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return F.linear(x, self.embed.weight.t())


def steadily(job, net, optimizer, steps=8, **loop):
    """Graphs are cut though the model is small, and only the first step may compile."""
    with patched(compiling, "_LEAST_PIECE_BYTES", 1000):
        train(job, net, optimizer, steps=1, **loop)
    with config.patch(error_on_recompile=True):
        train(job, net, optimizer, steps=steps - 1, **loop)


@script()
def whole_after_wrapping(job):
    net, optimizer = job.wrap(model := Tied(), sgd(model.parameters(), 0.02))
    steadily(job, torch.compile(net, backend="aot_eager"), optimizer)
    return model


@script()
def whole_before_wrapping_as_one_graph(job):
    compiled = torch.compile(model := Tied(), backend="aot_eager", fullgraph=True)
    steadily(job, *job.wrap(compiled, sgd(model.parameters(), 0.02)))
    return model


@script()
def each_block(job):
    model = Tied()
    for place, block in enumerate(model.blocks):
        model.blocks[place] = torch.compile(block, backend="aot_eager", fullgraph=True)
    steadily(job, *job.wrap(model, sgd(model.parameters(), 0.02)))
    return model


@script()
def with_checkpoints_and_clipping(job):
    compiled = torch.compile(model := Tied(checkpointed=True), backend="aot_eager", fullgraph=True)
    net, optimizer = job.wrap(compiled, sgd(model.parameters(), 0.02))
    for step, x in enumerate(job.batches()):
        with config.patch(error_on_recompile=step > 0):
            loss_of(net, x).backward()
        job.see(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return model


@script()
def a_graph_from_before_wrapping(job):
    compiled = torch.compile(model := Tied(), backend="aot_eager")
    loss_of(compiled, torch.ones(6, 12)).backward()
    train(job, *job.wrap(compiled, sgd(model.parameters(), 0.02)), steps=10)
    return model


@script()
def from_the_middle_of_a_run(job):
    model = Custom(lambda self, x: self.body(x), body=mlp())
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    train(job, net, optimizer)
    model.compile(backend="aot_eager", fullgraph=True)
    steadily(job, net, optimizer, steps=3)
    return model


@script()
def eager_reads_and_compiled_evaluation_between_steps(job):
    compiled = torch.compile(model := Tied(), backend="aot_eager")

    @torch.no_grad()
    def after(step):
        if step % 3 == 0:
            job.see(model.blocks[1][2].weight)
        if step % 3 == 1 and job.rank == 0:
            job.see(compiled(torch.ones(step, 12)))

    train(job, *job.wrap(compiled, sgd(model.parameters(), 0.02)), after=after, steps=9)
    return model


@script()
def a_graph_break(job):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)

    model = Custom(forward, first=mlp(), second=mlp())
    steadily(job, *job.wrap(torch.compile(model, backend="eager"), sgd(model.parameters())))
    return model


@script(overlaps=None)
def a_compiled_optimizer(job):
    model = mlp()
    net, optimizer = job.wrap(model, torch.optim.SGD(model.parameters(), 0.1))
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for x in job.batches():
        optimizer.zero_grad()
        loss_of(net, x).backward()
        step()
    return model


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CASES, 2))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)


def on_inductor(job):
    compiled = torch.compile(model := mlp(), fullgraph=True)
    steadily(job, *job.wrap(compiled, sgd(model.parameters())))
    return model


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.timeout(300)
def test_inductor(ranks):
    (stats,) = check(ranks, on_inductor, 2, CLASS + "sliced")
    assert stats.deferred_parameters == 6


def pieces(group, as_class):
    """For each piece of the last forward: whether the last layer's weight was still guarded."""
    guarded, model = [], nn.Sequential(*(nn.Linear(12, 12) for _ in range(6)))

    def backend(graph, _):
        return lambda *args: guarded.append(guard.is_protected(model[5].weight)) or graph(*args)

    with forced("collective", group.rank()) as options:
        job = Job(group, options, as_class=as_class)
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        net = torch.compile(net, backend=backend)
        with patched(compiling, "_LEAST_PIECE_BYTES", 1000):
            train(job, net, optimizer)
        guarded.clear()
        net(torch.ones(6, 12))
    return guarded


@pytest.mark.parametrize("as_class", [False, True])
def test_each_piece_of_a_graph_waits_for_its_own_weights_alone(ranks, as_class):
    for guarded in ranks.run(pieces, 2, as_class):
        assert len(guarded) >= 3 and guarded[0] and not guarded[-1]


def compilers_warnings(group, as_class, buffers):
    torch.compiler.reset()
    model = nn.Sequential(mlp(), nn.BatchNorm1d(12, track_running_stats=buffers))
    with forced("sliced", group.rank()) as options, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        job = Job(group, options, as_class=as_class)
        net, optimizer = job.wrap(model, sgd(model.parameters()))
        train(job, torch.compile(net, backend="eager"), optimizer)
    return [str(each.message) for each in seen if each.category is UserWarning]


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("as_class", [False, True])
def test_the_compiler_has_nothing_to_say_about_gradwires_code(ranks, as_class, buffers):
    assert ranks.run(compilers_warnings, 2, as_class, buffers) == [[], []]
