"""The whole command over shaped links, and what it leaves behind."""

import json
import os
import select
import subprocess
import sys
import time
import timeit
from pathlib import Path

import pytest

import gradwire
import jobs
from gradwire.bench.elastic.jobs import StepEnd
from gradwire.bench.elastic.rows import stall
from gradwire.bench.network import VirtualNetwork
from gradwire.cli import main
from gradwire.comm import team


@pytest.fixture(scope="module", autouse=True)
def namespaces():
    with jobs.hosts(1):
        pass


@pytest.mark.slow
def test_uneven_hosts_end_to_end(tmp_path, capsys):
    words = (
        "bench --hosts 2,1 --model lenet --paced-mib 1 --paced-step 0.03 --clip ours "
        "--rate 200mbit --buckets 0.5 --seconds 1"
    )
    assert main([*words.split(), "--json", str(tmp_path / "out.json")]) == 0
    assert "figures are paced" in capsys.readouterr().out

    document = json.loads((tmp_path / "out.json").read_text())
    (row,) = document["rows"]
    assert document["version"] == 1
    assert row["link"]["rate"] == 2e8
    assert row["machine"]["torch"].startswith("2.")
    records = {record["name"]: record for record in row["records"]}
    assert set(records) == {"gradwire", "gradwire priority=False", *row["sweep"]}
    assert set(row["sweep"]) == {"DDP default", "DDP 0.5 MiB view"}
    assert records["gradwire"]["stats"]["steps"] > 13

    # Two hosts must each send the gradients once. A ring of three ranks sends 4/3 of them.
    least = row["link"]["gradient_bytes"]
    for record in records.values():
        assert record["identical_weights"]
        assert len(record["blocks"]) == 3
        for block in record["blocks"]:
            assert (len(block["seconds"]), len(block["sent"])) == (3, 2)
            assert all(least <= sent < 1.5 * least for sent in block["sent"])
            assert not record["peer"] or min(block["sent"]) >= 4 / 3 * least


def test_both_ends_of_a_link_are_shaped():
    with VirtualNetwork(2) as net:
        code = f"from gradwire.bench.network import shape; shape(1, {net.switch}, 8e7)"
        subprocess.run([*net.prefix(1), sys.executable, "-c", code], check=True, timeout=30)
        for prefix, shaped in ((net.prefix(0), 0), (net.prefix(1), 1), (net._enter(net.switch), 1)):
            show = [*prefix, "sh", "-c", "PATH=$PATH:/usr/sbin:/sbin tc qdisc show"]
            assert subprocess.check_output(show, text=True, timeout=30).count("80Mbit") == shaped


def test_namespaces_end_with_a_killed_owner():
    code = (
        "from gradwire.bench.network import VirtualNetwork; "
        "net = VirtualNetwork(2); print(net.switch, *net.hosts, flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as owner:
        try:
            assert select.select([owner.stdout], [], [], 30)[0]
            spaces = [Path(f"/proc/{int(pid)}/ns/net") for pid in owner.stdout.readline().split()]
            assert len({space.readlink() for space in spaces}) == 3
        finally:
            owner.kill()
    deadline = time.monotonic() + 10
    while any(space.exists() for space in spaces) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(space.exists() for space in spaces)


@pytest.mark.slow
def test_a_row_of_the_store(tmp_path, capsys):
    words = ["bench", "store-small-keys", "--rate", "2gbit", "--seconds", "0.1"]
    assert main([*words, "--json", str(tmp_path / "out.json")]) == 0
    assert capsys.readouterr().out.count("many keys / one key: ") == 2
    document = json.loads((tmp_path / "out.json").read_text())
    heat = document["rows"][0]["heats"][1]
    # 4 MB cannot cross that link sooner, but for the shaper's burst.
    assert document["version"] == 1 and min(heat["seconds"]["one key"]) > 0.012
    assert main([*words, "--hosts", "2,2"]) == main([*words, "--clip", "ours"]) == 2


def round_trips(rank, folder):
    gradwire.init()
    times = [timeit.timeit(team.barrier, number=2) for _ in range(4)]
    (folder / f"seconds{rank}").write_text(str(min(times)))


@pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="needs /dev/net/tun")
def test_a_delay_lengthens_each_round_trip(tmp_path):
    with jobs.hosts(2, delay_ms=40) as net:
        assert not any(each.status for each in jobs.run(round_trips, 2, tmp_path, net=net))
    assert float((tmp_path / "seconds0").read_text()) > 0.039


def connections(rank, folder):
    gradwire.init()
    team.barrier()
    show = f"PATH=$PATH:/usr/sbin:/sbin ss -tinHO dst 10.0.0.{2 - rank}"
    (folder / f"sockets{rank}").write_text(subprocess.check_output(show, shell=True, text=True))
    team.barrier()


def test_both_ends_of_each_connection_have_the_chosen_congestion_control(tmp_path):
    with jobs.hosts(2, congestion="reno") as net:
        assert not any(each.status for each in jobs.run(connections, 2, tmp_path, net=net))
    for rank in range(2):
        lines = (tmp_path / f"sockets{rank}").read_text().splitlines()
        assert lines and all("reno" in line.split() for line in lines)


def test_a_congestion_control_that_the_kernel_lacks_is_refused(capsys):
    assert main(["bench", "--congestion", "Qubic"]) == 2
    assert "'qubic'. Load its module, or give --congestion one of reno" in capsys.readouterr().err


def test_a_stall_is_what_a_fault_adds_to_the_steps_around_it():
    ends = [(1, 3), (2, 3), (3, 3), (5.25, 2), (6.75, 2), (8.25, 2), (9.75, 2)]
    steps = [StepEnd(at, number, size, 0) for number, (at, size) in enumerate(ends)]
    assert stall(steps, 3.5) == stall(steps, 2.5) == 0.75
