"""What the launcher's environment variables say about this process."""

import os
import re
import socket
import struct
from dataclasses import dataclass, replace

from gradwire.errors import UsageError

_DEFAULT_PORT = 29500
#: Where each mpirun gives the number of its processes.
_SIZES = {"openmpi": "OMPI_COMM_WORLD_SIZE", "mvapich": "MV2_COMM_WORLD_SIZE", "mpich": "PMI_SIZE"}
#: Launchers that set these alone do not say how many ranks there are.
_BARE_RANKS = ("PMI_ID", "PMIX_RANK")
_FIX = "Start the script with torchrun, mpirun or srun, or unset {} to run alone."


@dataclass(frozen=True, kw_only=True)
class Job:
    """The ranks meet in `store_file`, else in a file called `local_name`, else at the master."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None
    store_file: str | None = None
    local_name: str | None = None
    master_addr: str | None = None
    master_port: int = _DEFAULT_PORT


def launched() -> bool:
    """Whether a launcher started this process as one rank of a job."""
    return _launcher() is not None


def find_job() -> Job:
    """Read the job from the environment, or raise UsageError if it is described only in part."""
    match _launcher():
        case "torchrun":
            job = _ranks("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            return _meeting_place(job, fix="Set it to the address of rank 0's host.")
        case "openmpi":
            names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
            job = _ranks(*(f"OMPI_COMM_WORLD_{name}" for name in names))
            name = _text("PMIX_NAMESPACE") or _text("OMPI_MCA_ess_base_jobid") or os.getppid()
            fix = "Add `-x MASTER_ADDR=<address of rank 0's host>` to mpirun."
            return _meeting_place(job, local_name=f"openmpi-{name}", fix=fix)
        case "mvapich":
            names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
            job = _ranks(*(f"MV2_COMM_WORLD_{name}" for name in names))
            fix = "Give the launcher MASTER_ADDR=<address of rank 0's host> to pass on."
            return _meeting_place(job, fix=fix)
        case "mpich":
            job = _ranks("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
            fix = "Add `-genv MASTER_ADDR <address of rank 0's host>` to mpirun."
            return _meeting_place(job, local_name=f"mpich-{_pmi_server()}", fix=fix)
        case "slurm":
            return _slurm_job()
        case "unknown":
            name = next(name for name in _BARE_RANKS if _text(name))
            raise UsageError(
                f"{name} shows that a launcher started this process, but not with how many others. "
                f"Set RANK, WORLD_SIZE and MASTER_ADDR for each rank, or unset {name} to run alone."
            )
    return Job(local_rank=0, local_size=1)


def find_elastic_job() -> Job:
    """The same for an elastic job, where RANK may lie beyond the ranks that began it."""
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if _launcher() != "torchrun" or rank is None or not size or rank < size > 1:
        return find_job()
    job = Job(rank=rank, size=size, local_rank=_number("LOCAL_RANK"))
    if rank == 0 and not (_text("GRADWIRE_STORE") or _text("MASTER_ADDR")):
        return job
    # A job of one needs a meeting place too, for the ranks that come later.
    fix = "Set it to the address of a host of the job."
    return replace(_meeting_place(replace(job, size=rank + size + 1), fix=fix), size=size)


def overruled_launcher() -> str | None:
    """The launcher that started several processes, if RANK makes each a job of its own."""
    outer = _outer_launcher()
    alone = _text("RANK") == "0" and _text("WORLD_SIZE") in (None, "1")
    # torchrun itself means it.
    if outer is None or not alone or _text("TORCHELASTIC_RUN_ID"):
        return None
    command, size = ("srun", _slurm_size()) if outer == "slurm" else ("mpirun", _SIZES[outer])
    return None if _text(size) in (None, "1") else command


def _launcher() -> str | None:
    # The innermost launcher counts: torchrun often runs under srun, and mpirun uses srun itself.
    # But some container images set RANK=0, which says nothing against mpirun's ranks.
    if _text("RANK") and overruled_launcher() != "mpirun":
        return "torchrun"
    if (outer := _outer_launcher()) is not None:
        return outer
    # Half a description must fail: otherwise every rank would train alone, unnoticed.
    if _text("WORLD_SIZE") not in (None, "1"):
        return "torchrun"
    return "unknown" if any(_text(name) not in (None, "0") for name in _BARE_RANKS) else None


def _outer_launcher() -> str | None:
    if _text("OMPI_COMM_WORLD_RANK"):
        return "openmpi"
    # srun sets PMI_RANK too, but not MPICH's local rank.
    if _text("PMI_RANK") and (_text("MPI_LOCALRANKID") or not _in_step()):
        return "mpich"
    if _text("MV2_COMM_WORLD_RANK") and not _in_step():
        return "mvapich"
    # `srun --pty bash` with one task is a terminal on a node.
    terminal = _text("SLURM_PTY_PORT") and _text(_slurm_size()) == "1"
    return "slurm" if _in_step() and not terminal else None


def _in_step() -> bool:
    # The shells of sbatch and salloc have SLURM_PROCID and SLURM_NTASKS as well, but their step
    # is absent or has a reserved number near 2**32.
    step = _text("SLURM_STEP_ID") or _text("SLURM_STEPID") or ""
    return step.isdecimal() and int(step) < 0xFFFFFFF0 and _text("SLURM_PROCID") is not None


def _slurm_size() -> str:
    return "SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"


def _typed_at_slurms_terminal() -> bool:
    """An interactive shell gives each command a process group apart from its own."""
    if not _text("SLURM_PTY_PORT"):
        return False
    task = _number("SLURM_TASK_PID")
    try:
        return not task or os.getpgid(task) != os.getpgid(0)
    except OSError:
        return True


def _slurm_job() -> Job:
    job = _ranks("SLURM_PROCID", _slurm_size(), "SLURM_LOCALID", None)
    if _typed_at_slurms_terminal():
        raise UsageError(
            f"`srun --pty` started {job.size} tasks, but only the first has a shell, so the other "
            "ranks would never come.\nStart the command with `srun --overlap` or torchrun, or "
            "unset SLURM_PROCID to run it in this task alone."
        )
    if (_number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES")) == 1:
        job = replace(job, local_size=job.size)
    job_id = _number("SLURM_JOB_ID") or 0
    step = _number("SLURM_STEP_ID") or _number("SLURM_STEPID") or 0
    nodes = _text("SLURM_STEP_NODELIST") or _text("SLURM_JOB_NODELIST")
    # Jobs that share a node need different ports, below the range that the kernel hands out.
    port = 20000 + (job_id * 17 + step) % 10000
    job = replace(job, master_addr=nodes and _first_node(nodes), master_port=port)
    fix = "Export it as the address of the first node before srun."
    return _meeting_place(job, local_name=f"slurm-{job_id}-{step}", fix=fix)


def _first_node(nodes: str) -> str:
    """The first name of a Slurm host list: `gpu[03-05,9],login` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _pmi_server() -> int:
    """The process id of MPICH's launcher, which is all that tells one job from another."""
    descriptor = _number("PMI_FD")
    # A wrapper script may stand between us and the launcher, but it passes the socket on.
    if descriptor is not None and hasattr(socket, "SO_PEERCRED"):
        try:
            with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
                peer = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return int(struct.unpack("3i", peer)[0])
        except OSError:
            pass
    return os.getppid()


def _ranks(rank: str, size: str, local_rank: str, local_size: str | None) -> Job:
    index, count = _number(rank), _number(size)
    if index is None or count is None:
        given, missing = (size, rank) if index is None else (rank, size)
        raise UsageError(f"{given} is set but {missing} is not. {_FIX.format(given)}")
    if index >= count:
        raise UsageError(f"{rank}={index} must be below {size}={count}: ranks count from 0.")
    local_index = _number(local_rank)
    local_count = _number(local_size) if local_size else None
    if local_count is not None and not (local_index or 0) < local_count <= count:
        raise UsageError(
            f"{local_size}={local_count} must be above {local_rank}={local_index or 0} "
            f"and at most {size}={count}."
        )
    return Job(rank=index, size=count, local_rank=local_index, local_size=local_count)


def _meeting_place(job: Job, *, fix: str, local_name: str | None = None) -> Job:
    if job.size == 1:
        return replace(job, master_addr=None)
    address = _text("MASTER_ADDR") or job.master_addr
    if path := _text("GRADWIRE_STORE"):
        return replace(job, store_file=path, master_addr=address)
    if local_name and job.local_size == job.size:
        return replace(job, local_name=local_name, master_addr=None)
    if address is None:
        raise UsageError(f"This job has {job.size} ranks, but MASTER_ADDR is not set. {fix}")
    port = _number("MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise UsageError(f"MASTER_PORT={port} is not a port. Choose one from 1 to 65535.")
    return replace(job, master_addr=address, master_port=port or job.master_port)


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _number(name: str) -> int | None:
    text = _text(name)
    if text is not None and not text.isdecimal():
        raise UsageError(f"{name}={text!r} is not a whole number from 0 up. Correct or unset it.")
    return None if text is None else int(text)
