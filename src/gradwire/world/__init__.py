"""Joining a job: who this process is, and the default process group that goes with it.

`job` reads what the launcher says. The ranks meet in one of the `stores`, and compare notes there
(`rendezvous`). The notes settle the network interface (`connecting`, `network`) and the backend
before any process group exists, so that every rank makes the same choice.
"""

import atexit
import logging
import math
import os
import sys
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist

from gradwire.errors import UsageError
from gradwire.world import connecting, network, stores
from gradwire.world.generation import elastic
from gradwire.world.job import Job, find_job, overruled_launcher
from gradwire.world.job import launched as launched
from gradwire.world.network import host_id as host_id
from gradwire.world.rendezvous import Meeting


@dataclass(frozen=True, kw_only=True)
class World:
    """This process's place in the job. The `local_` fields count the ranks on this host."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device


_world: World | None = None


def init(*, timeout: float = 300.0) -> World:
    """Join the job that torchrun, mpirun or srun started, or run alone.

    A default process group that already exists is adopted, and a second call returns the same
    World. The local CUDA device, if there is one, becomes the current device. `timeout` is how
    many seconds to wait for the other ranks to arrive.
    """
    global _world
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout}.")
    if elastic.is_open:
        raise UsageError(
            "gradwire.ElasticJob takes the place of gradwire.init(), and has no fixed ranks.\n"
            "Leave init() out, and use job.device, job.rank and job.size."
        )
    if not dist.is_initialized():
        _world = _join(find_job(), timeout)
    elif _world is None or (_world.rank, _world.size) != (dist.get_rank(), dist.get_world_size()):
        _world = _adopt()
    return _world


def place() -> tuple[int, int]:
    """This process's rank and the job's size, whether or not it has joined yet."""
    if (group := all_ranks()) is not None:
        return group.rank(), group.size()
    job = find_job()
    return job.rank, job.size


def all_ranks() -> dist.ProcessGroup | None:
    """The group of the whole job, if this process has joined one."""
    if elastic.is_open:
        return elastic.present().group
    return dist.group.WORLD if dist.is_initialized() else None


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")


def order_nccl_launches() -> None:
    """Have NCCL start the kernels of all communicators in the order of their launches.

    Only then does it promise that two cannot deadlock. It reads this once, at its first launch.
    """
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def survive_nccl_errors() -> None:
    """Leave a failed collective to gradwire. By default, torch's watchdog ends the process."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


def require_gpu() -> None:
    """For a command that was given `--device cuda`."""
    if not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, and PyTorch sees none. Use --device cpu.")


def group_to_use(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group to work with, which is all ranks by default, or None if this rank is alone."""
    if not dist.is_initialized():
        if not launched():
            return None
        # Under a launcher, going on alone would silently train separate models.
        init()
    if dist.get_world_size() == 1:
        _warn_if_others_were_started()
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"Rank {dist.get_rank()} is not in process_group.\n"
            "Create the DistributedOptimizer or the store only on the ranks of that group."
        )
    return group if group.size() > 1 else None


def device_for(model: torch.nn.Module) -> torch.device:
    """Where a model's tensors on the meta device belong: with its others, or on this rank's GPU."""
    tensors = (*model.parameters(), *model.buffers())
    if (device := next((each.device for each in tensors if not each.is_meta), None)) is not None:
        return device
    if torch.get_default_device().type not in ("cpu", "meta"):
        return torch.get_default_device()
    return init().device if dist.is_initialized() else select_device(0)


def meet(job: Job, timeout: float) -> Meeting:
    """The meeting of all of a job's ranks."""
    advice = "Usual cause: a rank failed at start-up or was never started. See its output."
    if job.rank == 0 and not job.store_file and stores.stays_on_loopback(job):
        advice += f" Ranks on other hosts cannot come while MASTER_ADDR is {job.master_addr} here."
    store = dist.PrefixStore("gradwire", stores.open_store(job, timeout))
    what = f"joined this job of {job.size}"
    return Meeting(store, job.rank, job.size, timeout, what=what, advice=advice)


def _join(job: Job, timeout: float) -> World:
    network.check_chosen_interface()
    if job.size == 1:
        _warn_if_others_were_started()
    with meet(job, timeout) as meeting:
        hosts = connecting.connect_hosts(meeting, job.master_addr, strict=True)
        if len(set(hosts)) == 1:
            network.use_loopback()
        local_rank, local_size = job.local_rank, job.local_size
        if local_rank is None or local_size is None:
            local_rank = hosts[: job.rank].count(hosts[job.rank])
            local_size = hosts.count(hosts[job.rank])
        device = select_device(local_rank)
        gpus = meeting.share(gpu_id(device))

    # NCCL refuses two ranks on one GPU, and Gloo can carry CUDA tensors.
    own_gpus = len(set(gpus) - {None}) == job.size
    backend = "cpu:gloo,cuda:nccl" if own_gpus and dist.is_nccl_available() else "gloo"
    if backend != "gloo":
        order_nccl_launches()
    try:
        dist.init_process_group(backend, store=meeting.store, rank=job.rank, world_size=job.size)
    except RuntimeError as error:
        raise connecting.cannot_connect(job.rank, error) from error
    atexit.register(_leave, os.getpid())
    return World(
        rank=job.rank, size=job.size, local_rank=local_rank, local_size=local_size, device=device
    )


def _adopt() -> World:
    """Describe the user's own group without communicating: one rank alone may be asking."""
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        job = find_job()
    except UsageError:
        # The user's group works, so the variables that we would have needed do not matter.
        job = Job()
    described = (job.rank, job.size) == (rank, size)
    local_rank = job.local_rank if described and job.local_rank is not None else rank
    local_size = job.local_size if described and job.local_size is not None else size
    if described and job.local_size == size:
        network.use_loopback()
    if torch.cuda.is_available() and torch.cuda.current_device() != 0:
        device = torch.device("cuda", torch.cuda.current_device())  # The user has chosen.
    else:
        device = select_device(local_rank)
    return World(rank=rank, size=size, local_rank=local_rank, local_size=local_size, device=device)


@cache
def _warn_if_others_were_started() -> None:
    if (launcher := overruled_launcher()) is not None:
        logging.getLogger("gradwire").warning(
            "gradwire: %s started several processes, but each trains alone, since RANK is set for "
            "a job of one. For one job, unset RANK and WORLD_SIZE.",
            launcher,
        )


def select_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def gpu_id(device: torch.device) -> str | None:
    """An index is not enough: Slurm can show each task a different GPU as number 0."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _leave(pid: int) -> None:
    if os.getpid() != pid or not dist.is_initialized():
        return
    # NCCL's shutdown waits for the other ranks, which never come after an uncaught error here.
    if hasattr(sys, "last_value") and "nccl" in dist.get_backend():
        return
    dist.destroy_process_group()
