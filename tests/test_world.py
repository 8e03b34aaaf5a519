"""gradwire.init(): the launchers' variables, the rendezvous, and real ranks."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import ip_interface

import pytest
import torch

from gradwire import world
from gradwire.errors import PeerError, UsageError
from gradwire.launch import Command, supervise
from gradwire.world import host_id, interfaces, launched, network, stores
from gradwire.world.job import Job, find_job, overruled_launcher

PREFIXES = ("RANK", "WORLD_", "LOCAL_", "MASTER_", "OMPI_", "PMI", "MPI_", "SLURM_", "GLOO_")
PREFIXES += ("MV2_", "TORCHELASTIC_")
TORCHRUN = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1234"
OPENMPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_NNODES=2"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4"


@pytest.fixture(autouse=True)
def export(monkeypatch):
    for name in [name for name in os.environ if name.startswith(PREFIXES)]:
        monkeypatch.delenv(name)

    def export(text):
        for pair in text.split():
            monkeypatch.setenv(*pair.split("="))

    return export


@pytest.mark.parametrize(
    ("variables", "master"),
    [
        (TORCHRUN, "head"),
        (f"{SBATCH} SLURM_STEP_ID=0 {TORCHRUN}", "head"),
        (f"{SBATCH} SLURM_STEP_ID=0 {OPENMPI} MASTER_ADDR=head", "head"),
        (f"{SBATCH} SLURM_STEP_ID=0 {MPICH} MASTER_ADDR=head", "head"),
        (f"{SRUN} SLURM_STEP_NODELIST=gpu[03-05,9],login", "gpu03"),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1-2]n[7,9] PMI_RANK=3 PMI_SIZE=4", "r1n7"),
        (f"{SRUN} SLURM_STEP_NODELIST=a,b MASTER_ADDR=head WORLD_SIZE=4", "head"),
        (f"{SRUN} SLURM_STEP_NODELIST=a SLURM_PTY_PORT=9 SLURM_TASK_PID=0{{pid}}", "a"),
        (f"RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 {OPENMPI} MASTER_ADDR=head", "head"),
        (f"RANK=0 {MPICH} MASTER_ADDR=head", "head"),
        (OPENMPI.replace("OMPI", "MV2") + " MASTER_ADDR=head", "head"),
    ],
)
def test_the_innermost_launcher_describes_the_job(export, variables, master):
    export(variables.format(pid=os.getpid()))
    job = find_job()
    assert launched()
    assert (job.rank, job.size, job.local_rank, job.master_addr) == (3, 4, 1, master)


@pytest.mark.parametrize(
    "variables",
    [
        *("", "RANK=", SBATCH, f"{SBATCH} SLURM_STEP_ID=4294967290"),
        f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=9 PMIX_RANK=0",
    ],
)
def test_no_launcher_and_a_slurm_shell_run_alone(export, variables):
    export(variables)
    assert not launched()
    assert find_job().size == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0", "RANK is set but WORLD_SIZE is not.*unset RANK"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
        ("RANK=one WORLD_SIZE=2", "RANK='one' is not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be below WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        (f"{TORCHRUN} MASTER_PORT=70000", "MASTER_PORT=70000 is not a port"),
        (f"{TORCHRUN} LOCAL_RANK=2", "LOCAL_WORLD_SIZE=2 must be above LOCAL_RANK=2"),
        (OPENMPI, "-x MASTER_ADDR"),
        (MPICH, "-genv MASTER_ADDR"),
        (f"{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=9", "`srun --pty` started 4 tasks"),
        ("PMI_ID=1", "PMI_ID shows that a launcher started this process"),
    ],
)
def test_a_half_described_job_is_refused(export, variables, message):
    export(variables)
    with pytest.raises(UsageError, match=message):
        find_job()


def test_ranks_of_srun_that_train_alone_say_so(export, caplog):
    export(f"{SRUN} RANK=0 WORLD_SIZE=1")
    assert find_job().size == 1
    world._warn_if_others_were_started.__wrapped__()
    assert "srun started several processes, but each trains alone" in caplog.text
    export("TORCHELASTIC_RUN_ID=7")
    assert overruled_launcher() is None


@pytest.mark.parametrize(
    ("address", "local_size", "local"),
    [
        ("localhost", 2, True),
        ("localhost", None, False),
        ("127.0.0.1", None, True),
        ("127.0.0.1", 1, False),
        ("head", 2, False),
    ],
)
def test_the_store_stays_on_loopback_for_one_host(address, local_size, local):
    job = Job(size=2, master_addr=address, local_size=local_size)
    assert stores.stays_on_loopback(job) == local


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("", ""),
        ("eth", "eth0 eth10"),
        ("=eth1,ib0", "ib0"),
        ("^docker,lo", "eth0 eth10 ib0"),
        ("^=eth0", "docker0 eth10 ib0"),
    ],
)
def test_nccls_choice_of_interfaces(setting, allowed):
    assert network.named_for_nccl(["docker0", "eth0", "eth10", "ib0"], setting) == allowed.split()


def test_an_unknown_interface_is_refused(export):
    export("GLOO_SOCKET_IFNAME=nosuch0")
    with pytest.raises(UsageError, match=r"nosuch0 .* choose from: .*lo"):
        network.check_chosen_interface()


def test_the_users_interface_is_kept(export):
    export("GLOO_SOCKET_IFNAME=eth7")
    network.use_loopback()
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth7"


@pytest.mark.skipif(sys.byteorder != "little", reason="the table is a little-endian machine's")
def test_the_interface_comes_from_the_routing_table():
    header = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"
    default = "wlan0 00000000 0101A8C0 0003 0 0 600 00000000 0 0 0\n"
    subnet = "eth1 0002000A 00000000 0001 0 0 700 00FFFFFF 0 0 0\n"
    six = f"fd{'0' * 30} 40 {'0' * 32} 00 {'0' * 32} 00000100 00000001 00000000 00000001 ib0\n"
    routes = interfaces.parse_routes(header + default + subnet + six)
    ways = [interfaces.towards(to, routes) for to in ("10.0.2.9", "10.0.3.9", "fd00::7", "fd01::")]
    assert ways == ["eth1", "wlan0", "ib0", None]


@pytest.mark.parametrize(("cards", "chosen"), [(["eth1"], "eth1"), (["eth1", "wlan0"], "")])
def test_with_no_master_only_a_lone_interface_is_chosen(monkeypatch, cards, chosen):
    found = {name: [ip_interface(f"10.0.{at}.1/24")] for at, name in enumerate(cards)}
    monkeypatch.setattr(interfaces, "addresses", lambda: found)
    monkeypatch.setattr(network, "_address_of_name", lambda: "127.0.1.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    network.use_route_to([])
    assert os.environ["GLOO_SOCKET_IFNAME"] == chosen


def meet(job, note, timeout=30):
    with world.meet(job, timeout) as meeting:
        return meeting.share(note)


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("store", ["file", "tcp"])
def test_a_restart_does_not_see_the_last_attempt(tmp_path, free_port, store):
    job = Job(size=3, master_addr="127.0.0.1", master_port=free_port)
    if store == "file":
        job = Job(size=3, store_file=str(tmp_path / "store"))
    with ThreadPoolExecutor(3) as pool:
        for attempt in range(3):
            notes = [{"rank": rank, "attempt": attempt} for rank in range(3)]
            seen = [pool.submit(meet, replace(job, rank=r), notes[r]) for r in (2, 1, 0)]
            assert [future.result() for future in seen] == [notes] * 3


def test_the_deadline_names_who_is_missing(tmp_path, free_port):
    with pytest.raises(PeerError, match="Ranks 1, 2 have not joined"):
        meet(Job(size=3, store_file=str(tmp_path / "a")), {}, timeout=0.2)
    with pytest.raises(PeerError, match="Rank 0 has not joined"):
        meet(Job(rank=1, size=3, store_file=str(tmp_path / "b")), {}, timeout=0.2)
    with pytest.raises(PeerError, match=f"cannot reach rank 0 at 127.0.0.1:{free_port}"):
        meet(Job(rank=1, size=2, master_addr="127.0.0.1", master_port=free_port), {}, timeout=0.2)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = Job(size=2, master_addr="127.0.0.1", master_port=server.getsockname()[1])
        with pytest.raises(UsageError, match="MASTER_PORT to a free port"):
            meet(job, {})


RANK = """
import json, os, sys, torch, torch.distributed as dist, gradwire
from gradwire.world import host_id

seen = []
def look():
    world = gradwire.init(timeout=60)
    assert gradwire.init() is world
    total = torch.tensor([dist.get_rank() + 1.0], device=world.device)
    dist.all_reduce(total)
    dist.barrier()
    seen.append([world.rank, world.size, world.local_rank, world.local_size, total.item()])
    return world

exec(sys.argv[1])
report = {"seen": seen, "host": host_id(), "interface": os.environ.get("GLOO_SOCKET_IFNAME")}
os.write(1, (json.dumps(report) + "\\n").encode())
"""


def run_ranks(capfd, script, envs):
    supervise([Command([sys.executable, "-c", RANK, script], env) for env in envs], timeout=100)
    out, err = capfd.readouterr()
    assert err == ""
    reports = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    assert {report["host"] for report in reports} == {host_id()}
    assert {report["interface"] for report in reports} <= {"lo", "lo0"}
    return sorted(report["seen"] for report in reports)


def test_alone_then_adopting_then_destroyed(capfd):
    script = """
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = dist.group.WORLD
look()
assert dist.group.WORLD is group
dist.destroy_process_group()
look()
dist.destroy_process_group()
"""
    assert run_ranks(capfd, script, [{}]) == [[[0, 1, 0, 1, 1.0]] * 2]


def test_ranks_of_mpirun_meet_without_an_address_and_just_end(capfd, tmp_path):
    shared = {"GRADWIRE_STORE": "", "TMPDIR": str(tmp_path), "PMIX_NAMESPACE": "job@1"}
    shared |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    envs = [{**shared, "OMPI_COMM_WORLD_RANK": rank} for rank in "01"]
    seen = run_ranks(capfd, "look(); dist.destroy_process_group(); look()", envs)
    assert seen == [[[rank, 2, rank, 2, 3.0]] * 2 for rank in (0, 1)]
    # Torch removes the file, unless the ranks close it at the very same moment.
    assert {path.name for path in tmp_path.glob("gradwire-*/*")} <= {"openmpi-job_1"}
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("gradwire-*")] == [0o700]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl_only_with_a_gpu_for_each_rank(capfd):
    script = """
world = look()
assert world.device == torch.device("cuda", torch.cuda.current_device())
assert ("nccl" in dist.get_backend()) == (torch.cuda.device_count() >= 2)
"""
    envs = [{"RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    assert run_ranks(capfd, script, envs) == [[[rank, 2, rank, 2, 3.0]] for rank in (0, 1)]
