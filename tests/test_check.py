"""`gradwire check`: its verdicts on made-up results, and whole runs between namespaces."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from itertools import permutations

import pytest
import torch

import gradwire
import jobs
from gradwire.bench import contenders, network
from gradwire.check import inventory, links, report, trial, verdict
from gradwire.check.results import AllReduce, Interface, LinkSpeed, Rank, Results, Speed, Weights
from gradwire.cli import main
from ranks import patched


def host(rank, **changes):
    cards = {"eth0": f"10.0.0.{rank + 1}/24", "docker0": "172.17.0.1/16", "lo": "127.0.0.1/8"}
    fields = {
        "host_name": f"gpu{rank}",
        "device": "cuda",
        "device_name": "A100",
        "gpu_id": f"id{rank}",
        "cores": 8,
        "versions": {"torch": "2.13.0", "python": "3.11.7"},
        "interface": "eth0",
        "address": f"10.0.0.{rank + 1}",
        "interfaces": [
            Interface(name=name, addresses=[address], mtu=1500, rate=None)
            for name, address in cards.items()
        ],
    }
    return Rank(rank=rank, host=rank, **fields | changes)


def cluster(count=3, rate=lambda source, target: 9e9, third=None, **changes):
    found = [
        LinkSpeed(source=one, target=other, interface="eth0", in_use=True, rate=rate(one, other))
        for one, other in permutations(range(count), 2)
    ]
    ranks = [host(rank, **(third or {}) if rank == 2 else {}) for rank in range(count)]
    return Results(ranks=ranks, links=found, **changes)


WEIGHTS = {"model": "m", "gradient_bytes": 4, "steps": 16, "deferred": 1, "parameters": 1}
WEIGHTS |= {"largest_difference": 0.5, "error": 0.0, "sequences": 4, "same_on_all_ranks": True}
SPEED = {"compute_seconds": 1, "ddp": "DDP", "ddp_seconds": 1, "gradwire_seconds": 1, "rounds": 3}


@pytest.mark.parametrize(
    ("results", "problem", "words"),
    [
        (cluster(rate=lambda *ends: 9e8 if 1 in ends else 9e9), True, "link of gpu1 (rank 1)"),
        (cluster(2, lambda source, _: 9e7 if source else 9e8), True, "from gpu1 (rank 1) to gpu0"),
        (cluster(rate=lambda *_: 9e7), False, "All links are slow"),
        (cluster(third={"versions": {"torch": "2.11.0"}}), True, "2.11.0 on gpu2 (rank 2)"),
        (cluster(third={"device_name": "T4"}), False, "T4 on gpu2"),
        (cluster(third={"congestion_control": "bbr"}), False, "BBR on gpu2 (rank 2). "),
        (cluster(third={"device": "cpu"}), True, "kind of device"),
        (cluster(third={"gpu_id": "id0"}), False, "share a GPU"),
        (cluster(all_reduce=AllReduce(backend="NCCL", rate=9e8)), True, "NCCL reaches 900 Mbit/s"),
        (cluster(weights=Weights(**WEIGHTS | {"error": 0.01})), True, "differ from DDP's"),
        (cluster(weights=Weights(**WEIGHTS | {"same_on_all_ranks": False})), True, "different"),
        (cluster(speed=Speed(**SPEED, ratio=0.8, low=0.7, high=0.9)), False, "0.80 times"),
        (Results(failure="Rank 1 \x1b[2J has not come.\nStart it."), True, "\\x1b[2J has not come"),
    ],
)
def test_each_fault_is_named(results, problem, words):
    (finding,) = findings = verdict.judge(results)
    assert finding.is_problem == problem and finding.fix
    text = report.as_text(results, findings)
    assert words in text and text.endswith("1 problem found." if problem else "all is well.")
    assert json.loads(report.as_json(results, findings))["ok"] != problem


def test_congestion_control_counts_only_between_hosts():
    ranks = [replace(host(rank, congestion_control="bbr"), host=0) for rank in range(2)]
    assert verdict.judge(Results(ranks=ranks)) == []
    assert verdict.judge(cluster(third={"congestion_control": "cubic"})) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_congestion_control_is_that_of_a_new_socket():
    with socket.socket() as fresh:
        used = fresh.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")
    assert inventory._describe(0, 0, torch.device("cpu")).congestion_control == used.decode()


def test_fast_links_may_differ():
    results = cluster(rate=lambda *ends: 8e9 if 1 in ends else 3e10)
    results.speed = Speed(**SPEED, ratio=0.9, low=0.8, high=1.0)
    results.weights = Weights(**WEIGHTS)
    assert verdict.judge(results) == []


@pytest.mark.parametrize("count", range(2, 10))
def test_rounds_hold_each_pair_once_and_each_host_once_a_round(count):
    schedule = list(links.rounds(range(count)))
    assert sorted(p for pairs in schedule for p in pairs) == list(permutations(range(count), 2))
    assert all(len({end for pair in pairs for end in pair}) == 2 * len(pairs) for pairs in schedule)


def test_only_subnets_that_join_all_hosts_are_tried():
    def with_card(rank, address):
        card = Interface(name="ib0", addresses=[address], mtu=None, rate=None)
        return replace(host(rank), interfaces=[*host(rank).interfaces, card])

    first = with_card(0, "10.1.0.1/24")
    assert links.other_subnets([first, with_card(1, "10.2.0.2/24")]) == []
    found = links.other_subnets([first, with_card(1, "10.1.0.2/24")])
    assert found == [{0: ("ib0", "10.1.0.1"), 1: ("ib0", "10.1.0.2")}]


def measured(rank, folder, switch, rates):
    gradwire.init()
    if rates[rank]:
        network.shape(rank, switch, rates[rank])
    ranks = inventory.take(torch.device("cpu"))
    results = Results(ranks=ranks, links=links.measure(ranks, rank))
    (folder / f"report{rank}").write_text(report.as_json(results, verdict.judge(results)))


def problems(folder):
    findings = json.loads((folder / "report0").read_text())["findings"]
    return [f"{each['cause']} {each['fix']}" for each in findings if each["is_problem"]]


@pytest.mark.slow
def test_a_slow_host_is_named(tmp_path):
    with jobs.hosts(3) as net:
        endings = jobs.run(measured, 3, tmp_path, net.switch, [2e8, 1e7, 2e8], net=net)
    assert not any(ending.status for ending in endings), endings
    (problem,) = problems(tmp_path)
    assert "(rank 1), on wire0, is slow" in problem


def test_a_faster_interface_is_named(tmp_path):
    with jobs.hosts(2) as net:
        commands = [(0, f"link add fast0 type veth peer name fast0 netns {net.hosts[1]}")]
        commands += [(n, f"address add 10.1.0.{n + 1}/24 dev fast0") for n in (0, 1)]
        commands += [(n, "link set fast0 up") for n in (0, 1)]
        for number, command in commands:
            path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
            subprocess.run([*net.prefix(number), "ip", *command.split()], check=True, env=path)
        endings = jobs.run(measured, 2, tmp_path, net.switch, [2e7, 2e7], net=net)
    assert not any(ending.status for ending in endings), endings
    (problem,) = problems(tmp_path)
    assert "Gloo uses wire0" in problem and "NCCL_SOCKET_IFNAME to fast0" in problem


def command(rank, folder, flags, switch=None):
    with open(folder / f"report{rank}", "w") as output:
        os.dup2(output.fileno(), 1)
    if switch is not None:
        network.shape(rank, switch, 1e8)
    raise SystemExit(main(["check", "--device", "cpu", *flags.split()]))


def test_a_sound_job_passes(tmp_path):
    with jobs.hosts(2) as net:
        flags = "--seconds 0.1 --json"
        endings = jobs.run(command, 2, tmp_path, flags, net.switch, net=net, seconds=100)
    assert [(ending.status, ending.output) for ending in endings] == [(0, "")] * 2
    found = json.loads((tmp_path / "report0").read_text())
    assert (found["version"], found["ok"], (tmp_path / "report1").read_text()) == (1, True, "")
    assert [each["address"] for each in found["ranks"]] == ["10.0.0.1", "10.0.0.2"]
    assert [0 < link["rate"] < 2e8 for link in found["links"]] == [True] * 2
    assert found["weights"]["error"] < 1e-4
    assert found["speed"]["low"] <= found["speed"]["ratio"] <= found["speed"]["high"]


def absent(rank, folder):
    if rank == 0:
        command(rank, folder, "--timeout 1")


def test_a_rank_that_never_comes_is_named(tmp_path):
    started = time.monotonic()
    with jobs.hosts(2) as net:
        assert jobs.run(absent, 2, tmp_path, net=net)[0].status == 1
    assert "Problem: Rank 1 has not joined" in (tmp_path / "report0").read_text()
    assert time.monotonic() - started < 30


def with_a_wrong_step(rank, folder):
    gradwire.init()
    step = contenders.Gradwire.step

    def slightly_short(self):
        self.optimizer.param_groups[0]["lr"] *= 0.999
        step(self)

    short = patched(contenders.Gradwire, "step", slightly_short)
    with short, patched(trial, "_WIDTHS", {"cpu": [64]}):
        weights = trial.DdpTrial("cpu", 1e9, 1).compare_weights()
    assert weights.same_on_all_ranks and weights.error > verdict.MOST_ERROR, weights


def test_a_small_error_in_the_weights_is_seen(tmp_path):
    assert [ending.error for ending in jobs.run(with_a_wrong_step, 2, tmp_path)] == ["", ""]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check --seconds nan", "--seconds is nan"),
        ("check --timeout 0", "--timeout is 0"),
        ("bench paced-resnet50 --device cuda", "Add --real"),
        ("bench resnet50-memory --device cuda", "Drop --device"),
        *[(f"{name} --device cuda", "needs a GPU") for name in ("check", "bench")],
    ],
)
def test_bad_flags_are_refused(capsys, words, message):
    if "GPU" in message and torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
