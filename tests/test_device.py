"""NCCL's form of the exchange, on Gloo and a simulated stream: its order, bytes and memory."""

import weakref

import pytest
import test_same_clipping as clipping
import test_same_loops as loops
import torch
from simulated import LateStream
from torch import nn

import gradwire
import jobs
from gradwire.bench import network
from oracle import check, forced
from ranks import patched

SCRIPTS = [*loops.script[::3], *clipping.script[::4]]


@pytest.mark.parametrize(("size", "mode"), [(2, "device"), (4, "device_two_levels")])
@pytest.mark.parametrize("training", SCRIPTS)
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)


def train(steps, group, after):
    """Returns the weights as one vector."""
    torch.manual_seed(rank := group.rank())
    model = nn.Sequential(*(nn.Linear(255, 255) for _ in range(4)))
    with forced("device", rank, 1 << 16) as options:
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = gradwire.DistributedOptimizer(sgd, model, process_group=group, **options)
        for step in range(steps):
            optimizer.zero_grad()
            model(torch.randn(300, 255)).square().mean().backward()
            optimizer.step()
            after(step)
        optimizer.close()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def skipping_joins(group, until):
    run, steps = LateStream.run, []

    def forgetful(self, work):
        join = run(self, work)
        return join if len(steps) >= until else lambda: None

    with patched(LateStream, "run", forgetful):
        return train(6, group, steps.append)


def test_a_missing_wait_is_caught(ranks):
    assert torch.equal(*ranks.run(skipping_joins, 2, 0))
    assert not torch.equal(*ranks.run(skipping_joins, 2, 4))


def buffers_held(group):
    buffers, held, made = weakref.WeakValueDictionary(), [], []

    def adopt(self, buffer):
        buffers[len(made)] = buffer
        made.append(len(held))

    def count(step):
        held.append(sum(buffer.nbytes for buffer in buffers.values()))

    with patched(LateStream, "adopt", adopt):
        gradients = train(20, group, count).nbytes
    return max(held) / gradients, max(made)


def test_buffers_persist_and_hold_one_copy_of_the_gradients(ranks):
    for share, last_made_at in ranks.run(buffers_held, 2):
        assert 0.99 < share < 1.02 and last_made_at < 13


def on_two_hosts(rank, folder):
    gradwire.init()
    sent = {}

    def count(step):
        sent[step] = network.sent_bytes()[network.INTERFACE]

    gradients = train(24, torch.distributed.group.WORLD, count).nbytes
    (folder / f"share{rank}").write_text(str((sent[23] - sent[3]) / 20 / gradients))


def test_more_ranks_on_a_host_send_no_more_across_the_network(tmp_path):
    shares = []
    for each in (1, 2):
        (folder := tmp_path / str(each)).mkdir()
        with jobs.hosts(2) as net:
            net.hosts *= each
            endings = jobs.run(on_two_hosts, 2 * each, folder, net=net)
        assert not any(ending.status for ending in endings), endings
        shares.append(float((folder / "share0").read_text()))
    assert shares[0] > 1 and shares[1] == pytest.approx(shares[0], rel=0.1)
