"""Reduces and gathers on their own, with no model and no autograd."""

import pytest
import torch

from gradwire.comm import joining
from gradwire.comm.exchange import Slice
from gradwire.comm.gloo import GlooExchange
from gradwire.comm.nccl import DeviceExchange
from gradwire.plan.schedule import part_bounds

LENGTHS = [1, 10, 1001]


def values(rank, length):
    return torch.arange(length, dtype=torch.float32) * 12 + 24 * rank


def exchanging(group, kind):
    link = joining.open_link(group, 30, owner=exchanging)
    hosts = ((0, 2), (1,)) if "two_levels" in kind else (tuple(range(link.size)),)
    topology = joining.Topology(link.rank, hosts)
    if "device" in kind:
        exchange = DeviceExchange(link, topology, 0.0, None, "gloo", torch.device("cpu"))
    else:
        exchange = GlooExchange(link, topology, 0.0, None)
    slices = [
        Slice(number, 0, length, torch.float32, part_bounds(length, exchange.topology.parties))
        for number, length in enumerate(LENGTHS)
    ]

    def run(operation, inputs, may_overwrite=None):
        handles = list(map(operation, slices))
        exchange.submit(window=64)
        assert not any(handle.done for handle in handles)
        for handle, tensor in zip(handles, inputs, strict=True):
            handle.supply(tensor, may_overwrite)
        exchange.advance()
        link.wait(lambda: all(handle.done for handle in handles))
        return [handle.result().clone() for handle in handles]

    mine = [values(link.rank, length) for length in LENGTHS]
    means = [values(1, length) for length in LENGTHS]
    torch.testing.assert_close(run(exchange.all_reduce, mine, lambda: False), means)
    torch.testing.assert_close(mine, [values(link.rank, length) for length in LENGTHS])

    # Owners work on their parts between the two, as a sharded optimizer does.
    reduced = run(exchange.reduce, mine)
    for each, result in zip(slices, reduced, strict=True):
        result[slice(*exchange.owned(each, group.rank()))].neg_()
    torch.testing.assert_close(run(exchange.gather, reduced), [-mean for mean in means])
    joining.release(link, wait=True)
    return [exchange.owned(each, group.rank()) for each in slices]


@pytest.mark.parametrize("kind", ["gloo", "two_levels", "device", "device_two_levels"])
def test_owners_can_work_between_a_reduce_and_a_gather(ranks, kind):
    for length, *spans in zip(LENGTHS, *ranks.run(exchanging, 3, kind), strict=True):
        assert sorted(at for span in spans for at in range(*span)) == list(range(length))
