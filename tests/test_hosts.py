"""Faults of the network between hosts, which are network namespaces here."""

import os
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire
import jobs
from gradwire.bench import network
from oracle import forced


def ip(command):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    subprocess.run(["ip", *command.split()], check=True, timeout=20, env={"PATH": path})


def on_loopback(rank, folder):
    if rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gradwire.init()


def test_loopback_is_refused_between_hosts(tmp_path):
    with jobs.hosts(2) as net:
        for ending in jobs.run(on_loopback, 2, tmp_path, net=net):
            assert ending.error.startswith("UsageError: The host of rank 1 has no address"), ending


def unreachable(rank, folder, silently):
    if silently:
        # Packets to a card that does not exist vanish, as they do at a firewall.
        ip(f"neighbour replace 10.0.0.{2 - rank} lladdr 02:00:00:00:00:01 dev {network.INTERFACE}")
    else:
        ip(f"route add unreachable 10.0.0.{2 - rank}")
    gradwire.init(timeout=4 if silently else 300)


@pytest.mark.parametrize("silently", [False, True])
def test_every_rank_raises_if_hosts_cannot_connect(tmp_path, silently):
    with jobs.hosts(2) as net:
        for ending in jobs.run(unreachable, 2, tmp_path, silently, net=net):
            assert "met the other ranks but cannot connect to them" in ending.error, ending
            assert "GLOO_SOCKET_IFNAME" in ending.error
            assert ending.status == 1, ending


def third_is_behind_a_firewall(rank, folder):
    for peer in (1, 2) if rank == 2 else (3,):
        ip(f"neighbour replace 10.0.0.{peer} lladdr 02:00:00:00:00:01 dev {network.INTERFACE}")
    gradwire.init(timeout=8)


def test_the_host_that_cannot_be_reached_is_named(tmp_path):
    with jobs.hosts(3) as net:
        for ending in jobs.run(third_is_behind_a_firewall, 3, tmp_path, net=net):
            assert "(rank 2) at 10.0.0.3 on wire0 does not answer" in ending.error, ending
            assert "(rank 1)" not in ending.error


def with_a_group_of_its_own(rank, folder, clue):
    """As after NCCL: the group works, and nothing has told Gloo which interface to use."""
    ip("link add dead0 type veth peer name dead1")
    ip(f"address add 10.7.0.{rank + 1}/24 dev dead0")
    ip("link set dead0 up")
    if clue == "IPv6":
        ip(f"address flush dev {network.INTERFACE}")
        ip(f"address add fd00::{rank + 1}/64 dev {network.INTERFACE} nodad")
    store = dist.FileStore(os.environ["GRADWIRE_STORE"], 2)
    # With no backend for the CPU, the ranks can only meet in the store.
    dist.init_process_group("cuda:gloo", store=store, rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]
    clues = {"hint": ("NCCL_SOCKET_IFNAME", "^dead,lo"), "IPv6": ("MASTER_ADDR", "fd00::1")}
    os.environ.update([clues.get(clue, ("MASTER_ADDR", "10.0.0.1"))])
    for _ in range(2):
        model = nn.Linear(1, 1, bias=False)
        optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        model(torch.tensor([2.0 * rank])).backward()
        assert model.weight.grad.item() == 1
        optimizer.close()


@pytest.mark.parametrize("clue", ["hint", "route", "IPv6"])
def test_a_link_finds_its_interface(tmp_path, clue):
    if clue == "IPv6" and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("needs IPv6")
    with jobs.hosts(2) as net:
        endings = jobs.run(with_a_group_of_its_own, 2, tmp_path, clue, net=net)
    assert [ending.status for ending in endings] == [0, 0], endings


def master_calls_itself_localhost(rank, folder):
    del os.environ["GRADWIRE_STORE"], os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["MASTER_ADDR"] = "10.0.0.1" if rank else "localhost"
    assert gradwire.init(timeout=20).size == 2
    dist.barrier()


def test_the_master_may_call_itself_localhost(tmp_path):
    with jobs.hosts(2) as net:
        endings = jobs.run(master_calls_itself_localhost, 2, tmp_path, net=net)
    assert [ending.status for ending in endings] == [0, 0], endings


def cut_off(rank, folder, switch, options):
    gradwire.init()
    network.shape(rank, switch, 2e8)
    dist.barrier()
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))

    def cut(_):
        # Later layers' gradients are on the wire by now, and the first has yet to leave.
        time.sleep(0.005)
        ip(f"link set {network.INTERFACE} down")
        jobs.mark(folder)

    defers = options["mode"] in ("sliced", "collective") and "shard_optimizer" not in options
    with forced(options.pop("mode"), rank, 1 << 16) as forcing:
        sgd = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = gradwire.DistributedOptimizer(
            sgd, model, **forcing | options | {"timeout": 600}
        )
        for step in range(10_000):
            if (rank, step) == (1, 6):
                assert optimizer.stats().deferred_parameters or not defers
                model[0].weight.register_hook(cut)
            optimizer.zero_grad()
            model(torch.randn(512, 256)).square().mean().backward()
            optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sliced"},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"mode": "inline"},
                {"mode": "collective"},
                {"mode": "sliced", "compression": "2bit"},
                {"mode": "sliced", "shard_optimizer": True},
                {"mode": "auto", "kvstore": "dist_async"},
            )
        ),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_link_cut_in_mid_step_ends_every_rank(tmp_path, options):
    with jobs.hosts(3) as net:
        endings = jobs.run(cut_off, 3, tmp_path, net.switch, options, net=net)
    for rank, ending in enumerate(endings):
        whom = "" if rank == 1 else "1 died or was cut off"
        assert ending.error.startswith(f"PeerError: Rank {whom}"), ending
        assert "network link" in ending.error
        assert jobs.since_mark(tmp_path, ending) < 12
        assert ending.status == 1, ending
