"""The store where a job's ranks first meet: a file, or a server at rank 0."""

import atexit
import os
import re
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from gradwire.errors import PeerError, UsageError
from gradwire.world.job import Job

# A store outlives its process groups, so that a rank which joins again finds the others there.
_stores: dict[Job, dist.Store] = {}
atexit.register(_stores.clear)


def open_store(job: Job, timeout: float) -> dist.Store:
    if job not in _stores:
        try:
            _stores[job] = _open(job, timeout)
        except dist.DistError as error:
            raise lost(job.rank, error) from error
    return _stores[job]


def lost(rank: int, error: Exception) -> PeerError:
    return PeerError(
        f"Rank {rank} lost the job's store while joining: "
        f"{str(error).splitlines()[0]}\nUsual cause: rank 0 failed. See its output."
    )


def server_of(store: dist.Store) -> str | None:
    """The name of the host that serves a store, unless it is a file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def stays_on_loopback(job: Job) -> bool:
    """Whether rank 0 listens on loopback alone.

    Some schedulers give rank 0 the master's name as `localhost`, though its peers are elsewhere.
    """
    address = job.master_addr or ""
    if job.local_size is None:
        return address.startswith("127.")
    return job.local_size == job.size and (address == "localhost" or address.startswith("127."))


def file_of(job: Job) -> str | None:
    """The file in which the ranks meet, unless they meet at the master."""
    if job.local_name:
        return str(_private_folder() / re.sub(r"[^\w.-]", "_", job.local_name))
    if (path := job.store_file) and (
        not os.access(Path(path).parent, os.W_OK) or Path(path).is_dir()
    ):
        raise UsageError(
            f"GRADWIRE_STORE={path} cannot be written. "
            "Name a file in a folder that all ranks can write to."
        )
    return path


def _open(job: Job, timeout: float) -> dist.Store:
    if job.size == 1:
        return dist.HashStore()
    if (path := file_of(job)) is not None:
        return dist.FileStore(path, job.size)
    assert job.master_addr is not None
    if job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _serve(job.master_addr, job.master_port, timeout, local=stays_on_loopback(job))
    return _connect(job.rank, job.master_addr, job.master_port, timeout)


def _serve(address: str, port: int, timeout: float, *, local: bool) -> dist.Store:
    try:
        # Left to itself, TCPStore listens on every interface whatever the address.
        descriptor = socket.create_server((address, port)).detach() if local else None
        return dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=descriptor,
        )
    except (OSError, dist.DistError) as error:
        raise UsageError(
            f"Rank 0 cannot listen at {address}:{port}: {str(error).splitlines()[0]}\n"
            "Set MASTER_ADDR to this host's address and MASTER_PORT to a free port."
        ) from error


def _connect(rank: int, address: str, port: int, timeout: float) -> dist.Store:
    deadline = time.monotonic() + timeout
    # TCPStore retries by itself, but prints a C++ stack trace each time.
    while True:
        try:
            socket.create_connection((address, port), min(timeout, 5.0)).close()
        except (OSError, UnicodeError) as error:
            time.sleep(0.02)
            if time.monotonic() < deadline:
                continue
            raise PeerError(
                f"Rank {rank} cannot reach rank 0 at {address}:{port} from host "
                f"{socket.gethostname()} (waited {timeout:g} s): {error}\nCheck that rank 0 has "
                "started, that MASTER_ADDR and MASTER_PORT are the same on all ranks, and that no "
                "firewall closes that port."
            ) from error
        return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))


def _private_folder() -> Path:
    """A folder that all of this user's ranks find unaided, and that nobody else can write to."""
    folder = Path(tempfile.gettempdir()) / f"gradwire-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise UsageError(f"Other users can write to {folder}. Remove it, or set TMPDIR.")
    return folder
