"""The restart recipes in examples/, on hosts that are network namespaces.

The tests of Slurm start a real controller and three nodes. They need root, and Debian's packages
slurmctld, slurmd and slurm-client.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch

import jobs
from commands import weights
from gradwire.bench import network

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
FLAGS = "--data own_code:Jittered --batch-size 34 --epochs 3 --device cpu --checkpoint-steps 4"
RESUMED = "Resuming after step 8 of 18"
# If the file `pause` exists, rank 0 renames it to `paused` between the checkpoints of steps 8
# and 12, and waits until the test removes it.
PAUSING_MODEL = """
import time
from pathlib import Path

import own_code
import torch.distributed as dist

PAUSE, PAUSED = (Path(__file__).with_name(name) for name in ("pause", "paused"))


def pause(layer, _):
    if (dist.get_rank(), layer.passes) == (0, 11) and PAUSE.exists():
        PAUSE.rename(PAUSED)
        while PAUSED.exists():
            time.sleep(0.05)


def model(shape, num_classes):
    layers = own_code.noisy(shape, num_classes)
    layers[0].register_forward_pre_hook(pause)
    return layers
"""


class Cluster:
    """Hosts that run commands, lose power and boot. Each has one log in `folder`."""

    def __init__(self, net, folder):
        self.net, self.folder, self.processes = net, folder, []
        (folder / "pausing.py").write_text(PAUSING_MODEL)
        self.flags = ["--model", f"{folder}/pausing.py:model", *FLAGS.split()]
        self.env = os.environ | {"PATH": PATH, "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
        for host in range(len(net.hosts)):
            self._set_card(host)

    def start(self, host, *command, **env):
        with (self.folder / f"host{host}.log").open("a") as log:
            process = subprocess.Popen(
                [*self.net.prefix(host), *map(str, command)],
                cwd=TESTS,
                env=self.env | {name: str(value) for name, value in env.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def run(self, host, *command):
        words = [*self.net.prefix(host), *map(str, command)]
        return subprocess.check_output(words, cwd=TESTS, env=self.env, text=True, timeout=60)

    def log(self, host):
        return (self.folder / f"host{host}.log").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 150
        while not condition():
            logs = (f"{log.name}:\n{log.read_text()[-3000:]}" for log in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(0.2)

    def statuses(self, *processes):
        self.wait_until(lambda: None not in [process.poll() for process in processes])
        return [process.returncode for process in processes]

    def pids(self, host):
        """The living processes on a host, but for the one that keeps its namespace."""
        holder, found = self.net.hosts[host], []
        space = os.readlink(f"/proc/{holder}/ns/net")
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if os.readlink(link) == space:
                    found.append(int(link.parts[2]))
        return [pid for pid in found if pid != holder]

    def workers(self, host):
        """The processes of `gradwire train` on a host, without their loaders."""
        parents = {}
        for pid in self.pids(host):
            with suppress(OSError):
                if "/gradwire\0train\0" in Path(f"/proc/{pid}/cmdline").read_text():
                    status = Path(f"/proc/{pid}/status").read_text()
                    parents[pid] = int(re.search(r"PPid:\t(\d+)", status)[1])
        return [pid for pid, parent in parents.items() if parent not in parents]

    def signal_all(self, host, number):
        for pid in self.pids(host):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self, host):
        # Stopped first, so that no process lives to react to the death of another.
        self.signal_all(host, signal.SIGSTOP)
        while self.pids(host):
            self.signal_all(host, signal.SIGKILL)
            time.sleep(0.05)

    def cut_power(self, host):
        """The other hosts hear nothing, since the link goes before the processes."""
        self.run(host, "ip", "link", "delete", network.INTERFACE)
        self.kill(host)

    def boot(self, host):
        """After `cut_power`: a new namespace, which knows none of the old one's connections."""
        before = self.net.hosts[:]
        del self.net.hosts[host:]
        self.net._add_host(host)
        self.net.hosts += before[host + 1 :]
        self._set_card(host)

    def _set_card(self, host):
        self.run(host, "ip", "link", "set", network.INTERFACE, "address", f"02:00:00:00:00:0{host}")

    def close(self):
        for host in range(len(self.net.hosts)):
            self.kill(host)
        for process in self.processes:
            process.wait()


@pytest.fixture
def cluster(tmp_path):
    with jobs.hosts(2) as net, closing(Cluster(net, tmp_path)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights from plain torchrun on two hosts. A run on one host rounds differently."""
    folder = tmp_path_factory.mktemp("unbroken")
    with jobs.hosts(2) as net, closing(Cluster(net, folder)) as cluster:
        launcher = ["torchrun", "--nnodes=2", "--master-addr=10.0.0.1"]
        command = ["-m", "gradwire", "train", *cluster.flags, "--out", folder / "run"]
        agents = [cluster.start(n, *launcher, f"--node-rank={n}", *command) for n in (0, 1)]
        assert cluster.statuses(*agents) == [0, 0], cluster.log(0)
    return weights(folder / "run")


def torchrun(cluster, host, *flags, **env):
    """Starts the recipe on a host. The hosts share no run folder."""
    command = ["bash", EXAMPLES / "restart_torchrun.sh", *cluster.flags, *flags]
    place = {"NNODES": 2, "NODE_RANK": host, "MASTER_ADDR": "10.0.0.1"}
    return cluster.start(host, *command, "--out", cluster.folder / f"run{host}", **place | env)


def endings(cluster, host):
    """The exit statuses of a host's workers, over all attempts."""
    return list(map(int, re.findall(r"ended attempt \d+ with status (\d+)", cluster.log(host))))


def torchrun_until_paused(cluster, *flags):
    (cluster.folder / "pause").touch()
    scripts = [torchrun(cluster, host, *flags) for host in (0, 1)]
    cluster.wait_until((cluster.folder / "paused").exists)
    return scripts


@pytest.mark.parametrize(
    ("host", "fault"), [(0, "kill"), (0, "power"), (0, "long power"), (0, "shutdown"), (1, "power")]
)
def test_torchrun_survives_the_loss_of_a_host(cluster, unbroken, host, fault):
    scripts = torchrun_until_paused(cluster)
    if fault == "kill":
        cluster.kill(host)
    elif fault == "shutdown":
        cluster.signal_all(host, signal.SIGTERM)
    else:
        cluster.cut_power(host)
    (cluster.folder / "paused").unlink()
    cluster.wait_until(lambda: not cluster.pids(host))
    if fault == "long power":
        cluster.wait_until(lambda: "ended attempt 1" in cluster.log(1))
        time.sleep(10)
    if "power" in fault:
        cluster.boot(host)
    scripts[host] = torchrun(cluster, host)
    assert cluster.statuses(*scripts) == [0, 0], cluster.log(1 - host)
    # A host that shuts down lets its worker save first.
    step = re.search(r"Saved step (\d+)\.", cluster.log(0))[1] if fault == "shutdown" else 8
    assert f"Resuming after step {step} of 18" in cluster.log(0)
    torch.testing.assert_close(weights(cluster.folder / "run0"), unbroken, rtol=0, atol=0)
    assert not (cluster.folder / "run1").exists()


def test_torchrun_survives_the_loss_of_host_0_before_the_ranks_meet(cluster, unbroken):
    scripts = [torchrun(cluster, host) for host in (0, 1)]
    cluster.wait_until(lambda: cluster.workers(1))
    cluster.cut_power(0)
    cluster.boot(0)
    assert cluster.statuses(torchrun(cluster, 0), scripts[1]) == [0, 0], cluster.log(1)
    torch.testing.assert_close(weights(cluster.folder / "run0"), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("host", [0, 1])
def test_torchrun_survives_the_loss_of_a_worker(cluster, unbroken, host):
    scripts = torchrun_until_paused(cluster, "--loaders=1")
    os.kill(*cluster.workers(host), signal.SIGKILL)
    (cluster.folder / "paused").unlink()
    assert cluster.statuses(*scripts) == [0, 0], cluster.log(0)
    assert RESUMED in cluster.log(0)
    torch.testing.assert_close(weights(cluster.folder / "run0"), unbroken, rtol=0, atol=0)


def test_torchrun_ends_a_finished_run_again(cluster, unbroken):
    for _ in range(2):
        assert cluster.statuses(torchrun(cluster, 0), torchrun(cluster, 1)) == [0, 0]
    assert "Resuming after step 18 of 18" in cluster.log(0)
    assert endings(cluster, 0) == endings(cluster, 1) == [0, 0]
    torch.testing.assert_close(weights(cluster.folder / "run0"), unbroken, rtol=0, atol=0)


FAILURES = pytest.mark.parametrize(
    ("flag", "status", "message"),
    [("--epochs=0", 2, "--epochs must be at least 1"), ("--lr=1e30", 1, "training has diverged")],
    ids=["usage", "diverged"],
)


@FAILURES
def test_torchrun_does_not_repeat_a_failure(cluster, flag, status, message):
    scripts = [torchrun(cluster, host, flag) for host in (0, 1)]
    assert cluster.statuses(*scripts) == [1, 1], cluster.log(1)
    assert message in cluster.log(0)
    assert endings(cluster, 0) == endings(cluster, 1) == [status]


def damage(folder):
    folder.mkdir()
    (folder / "checkpoint.safetensors").write_text("not a checkpoint")


def test_torchrun_does_not_repeat_an_error_that_only_rank_0_has(cluster):
    damage(cluster.folder / "run0")
    scripts = [torchrun(cluster, n, NPROC_PER_NODE=2, MAX_RESTARTS=5 * (1 - n)) for n in (0, 1)]
    assert cluster.statuses(*scripts) == [1, 1], cluster.log(0)
    assert "is damaged" in cluster.log(0) and "attempt 2" not in cluster.log(0)
    assert 2 in endings(cluster, 0) and 3 in endings(cluster, 1)


def test_torchrun_gives_up_after_its_restarts(cluster):
    script = torchrun(cluster, 0, MAX_RESTARTS=1)
    for attempts in (1, 2):
        cluster.wait_until(lambda: cluster.workers(0))
        os.kill(*cluster.workers(0), signal.SIGKILL)
        cluster.wait_until(lambda count=attempts: len(endings(cluster, 0)) == count)
    assert cluster.statuses(script) == [1]
    assert endings(cluster, 0) == [137, 137]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_signal_to_the_torchrun_recipe_saves_and_stops(cluster, number):
    script = torchrun(cluster, 0, "--epochs=100000", NNODES=1)
    cluster.wait_until(lambda: "Epoch[1]" in cluster.log(0))
    script.send_signal(number)
    assert cluster.statuses(script) == [1]
    assert "Saved step" in cluster.log(0)
    assert endings(cluster, 0) == [128 + number]
    assert cluster.pids(0) == []


CONTROLLER = 3
# The nodes are named by their addresses, since the hosts have no name service.
SLURM_CONF = """
ClusterName=test
SlurmctldHost={controller}(10.0.0.4)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
# A requeued job waits for this long.
AuthInfo=cred_expire=5
SlurmdTimeout=15
MessageTimeout=4
KillWait=10
SchedulerParameters=sched_interval=1
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=10.0.0.[1-3] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


class RootNetwork(network.VirtualNetwork):
    """Has no user namespace, in which slurmd may not set a job's groups."""

    def _make_switch(self):
        self._user = []
        return self._hold(["unshare", "--net"])


class Slurm(Cluster):
    """Three nodes and a controller, which run one job on two of the nodes."""

    def start_daemons(self):
        conf = self.folder / "slurm.conf"
        name = os.uname().nodename.partition(".")[0]
        conf.write_text(SLURM_CONF.format(controller=name, folder=self.folder))
        self.env["SLURM_CONF"] = str(conf)
        self.start(CONTROLLER, "slurmctld", "-D")
        for host in range(CONTROLLER):
            self.start(host, "slurmd", "-D", "-N", f"10.0.0.{host + 1}")
        self.wait_until(lambda: self.run(CONTROLLER, "sinfo", "-ho", "%D %t") == "3 idle\n")

    def submit(self, *flags):
        options = ["--nodes=2", f"--output={self.folder}/job.log"]
        recipe = [EXAMPLES / "restart_slurm.sbatch", *self.flags, *flags]
        self.run(CONTROLLER, "sbatch", *options, *recipe, "--out", self.folder / "run")

    def submit_until_paused(self):
        (self.folder / "pause").touch()
        self.submit()
        self.wait_until((self.folder / "paused").exists)
        assert self.job()["NodeList"] == "10.0.0.[1-2]"

    def job(self):
        return dict(re.findall(r"(\w+)=(\S+)", self.run(CONTROLLER, "scontrol", "show", "job")))

    def ending(self):
        """The job's last state, its exit status and its number of restarts."""
        self.wait_until(lambda: self.job()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED"))
        job = self.job()
        return job["JobState"], int(job["ExitCode"].partition(":")[0]), int(job["Restarts"])

    def output(self):
        return (self.folder / "job.log").read_text()


@pytest.fixture
def slurm(tmp_path_factory):
    if os.geteuid() or not all(shutil.which(n, path=PATH) for n in ("slurmctld", "slurmd", "srun")):
        pytest.skip("needs root and Slurm")
    # A short path, since slurmd makes sockets under it.
    folder = tmp_path_factory.mktemp("slurm")
    with RootNetwork(4) as net, closing(Slurm(net, folder)) as slurm:
        slurm.start_daemons()
        yield slurm


@pytest.mark.parametrize(
    ("host", "fault"), [(0, "kill"), (0, "power"), (0, "shutdown"), (1, "power")]
)
def test_slurm_replaces_a_lost_node(slurm, unbroken, host, fault):
    slurm.submit_until_paused()
    if fault == "kill":
        slurm.kill(host)
    elif fault == "shutdown":
        slurm.signal_all(host, signal.SIGTERM)
    else:
        slurm.cut_power(host)
    (slurm.folder / "paused").unlink()
    assert slurm.ending()[:2] == ("COMPLETED", 0), slurm.output()
    assert slurm.job()["NodeList"] == ("10.0.0.[2-3]", "10.0.0.[1,3]")[host]
    assert ("Resuming after step" if fault == "shutdown" else RESUMED) in slurm.output()
    torch.testing.assert_close(weights(slurm.folder / "run"), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["killed", "frozen", "warned"])
def test_slurm_requeues_after_a_worker_stops(slurm, unbroken, fault):
    slurm.submit_until_paused()
    if fault == "warned":
        # As --signal does before the time limit.
        slurm.run(CONTROLLER, "scancel", "--signal=USR1", slurm.job()["JobId"])
    else:
        os.kill(*slurm.workers(0), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    (slurm.folder / "paused").unlink()
    assert slurm.ending() == ("COMPLETED", 0, 1), slurm.output()
    assert ("Saved step" if fault == "warned" else RESUMED) in slurm.output()
    torch.testing.assert_close(weights(slurm.folder / "run"), unbroken, rtol=0, atol=0)


@FAILURES
def test_slurm_does_not_repeat_a_failure(slurm, flag, status, message):
    slurm.submit(flag)
    assert slurm.ending() == ("FAILED", status, 0), slurm.output()
    assert message in slurm.output()


def test_slurm_does_not_repeat_an_error_that_only_rank_0_has(slurm):
    damage(slurm.folder / "run")
    slurm.submit()
    assert slurm.ending() == ("FAILED", 2, 0), slurm.output()
    assert "is damaged" in slurm.output()


def test_slurm_gives_up_after_its_restarts(slurm):
    slurm.env |= {"MAX_RESTARTS": "1", "FAULT": "0 1 9"}
    slurm.submit()
    assert slurm.ending() == ("FAILED", 3, 1), slurm.output()


def test_slurm_does_not_requeue_a_cancelled_job(slurm):
    slurm.submit_until_paused()
    slurm.run(CONTROLLER, "scancel", slurm.job()["JobId"])
    (slurm.folder / "paused").unlink()
    state, _, restarts = slurm.ending()
    assert (state, restarts) == ("CANCELLED", 0)
    assert "Saved step" in slurm.output()
