"""The store where ranks first meet, with a deadline that names whoever is missing.

Waits poll from Python: the store's own waits hold Ctrl-C and cannot say who is late.
"""

import atexit
import json
import os
import re
import secrets
import socket
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from gradwire.errors import PeerError, UsageError
from gradwire.world.job import Job

# A store outlives its process groups, so that a rank which joins again finds the others there.
_stores: dict[Job, dist.Store] = {}
atexit.register(_stores.clear)


def cannot_connect(rank: int, cause: object) -> PeerError:
    return PeerError(
        f"Rank {rank} met the other ranks but cannot connect to them: {cause}\n"
        "Usual cause: a firewall, or the wrong network. Set GLOO_SOCKET_IFNAME on each host to the "
        "interface that reaches the others."
    )


class Meeting:
    """All ranks of `job`, present. `store` holds no keys from an earlier attempt."""

    store: dist.Store

    def __init__(self, job: Job, timeout: float) -> None:
        self._job = job
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._shared = 0

    def __enter__(self) -> Self:
        try:
            if self._job not in _stores:
                _stores[self._job] = self._open()
            store = dist.PrefixStore("gradwire", _stores[self._job])
            attempt = self._call_roll(store) if self._job.rank == 0 else self._answer_roll(store)
        except dist.DistError as error:
            raise self._lost(error) from error
        self.store = dist.PrefixStore(attempt, store)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, dist.DistError):
            raise self._lost(error) from error

    def share(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's `note`, in rank order."""
        self._shared += 1
        keys = [f"note{self._shared}/{rank}" for rank in range(self._job.size)]
        self.store.set(keys[self._job.rank], json.dumps(note))
        return [json.loads(value) for value in self._collect(self.store, keys)]

    def try_connecting(self) -> None:
        """Raise on every rank unless Gloo can connect them all.

        Left to itself, a rank whose peer cannot reach it waits five times the process group's
        timeout, which is hours, and holds Ctrl-C meanwhile.
        """
        job, store = self._job, dist.PrefixStore("trial", self.store)
        outcome: list[object] = []

        def connect() -> None:
            try:
                limit = timedelta(seconds=self._timeout)
                outcome.append(dist.ProcessGroupGloo(store, job.rank, job.size, limit))
            except RuntimeError as error:
                outcome.append(error)

        threading.Thread(target=connect, name="gradwire-trial", daemon=True).start()
        self._deadline = time.monotonic() + self._timeout
        told, everyone = False, [f"connected/{rank}" for rank in range(job.size)]
        # A rank that closed its connections early would break those that are still being made.
        while not (told and store.check(everyone)):
            if store.check(["failure"]):
                raise PeerError(store.get("failure").decode())
            if outcome and not told:
                if isinstance(outcome[0], RuntimeError):
                    store.set("failure", str(error := cannot_connect(job.rank, outcome[0])))
                    raise error
                store.set(everyone[job.rank], "")
                told = True
            elif not self._pause():
                raise cannot_connect(job.rank, f"no answer in {self._timeout:g} s")

    # torchrun keeps its store across restarts, and a killed job leaves its file behind. So rank 0
    # names each attempt, and a rank trusts the name once it sees its own fresh token on the roll.
    def _call_roll(self, store: dist.Store) -> str:
        attempt = secrets.token_hex(8)
        store.set(f"{attempt}/here/0", attempt)
        store.set("attempt", attempt)
        tokens = self._collect(store, [f"{attempt}/here/{r}" for r in range(self._job.size)])
        store.set(f"{attempt}/roll", " ".join(tokens))
        return attempt

    def _answer_roll(self, store: dist.Store) -> str:
        token, attempt = secrets.token_hex(8), None
        while True:
            if store.check(["attempt"]) and (latest := store.get("attempt").decode()) != attempt:
                attempt = latest
                store.set(f"{attempt}/here/{self._job.rank}", token)
            roll = f"{attempt}/roll"
            if attempt and store.check([roll]) and token in store.get(roll).decode():
                return attempt
            if not self._pause():
                raise self._late(store, [f"{attempt}/here/{r}" for r in range(self._job.size)])

    def _collect(self, store: dist.Store, keys: list[str]) -> list[str]:
        while not store.check(keys):
            if not self._pause():
                raise self._late(store, keys)
        return [value.decode() for value in store.multi_get(keys)]

    def _pause(self) -> bool:
        time.sleep(0.02)
        return time.monotonic() < self._deadline

    def _late(self, store: dist.Store, keys: list[str]) -> PeerError:
        absent = [r for r, key in enumerate(keys) if not store.check([key])]
        # Nobody can sign the roll before rank 0 has called it.
        absent = [0] if 0 in absent or not absent else absent
        who = f"Rank {absent[0]} has" if len(absent) == 1 else f"Ranks {str(absent)[1:-1]} have"
        return PeerError(
            f"{who} not joined this job of {self._job.size} (waited {self._timeout:g} s).\n"
            "Usual cause: a rank failed at start-up or was never started. See its output."
        )

    def _lost(self, error: Exception) -> PeerError:
        return PeerError(
            f"Rank {self._job.rank} lost the job's store while joining: "
            f"{str(error).splitlines()[0]}\nUsual cause: rank 0 failed. See its output."
        )

    def _open(self) -> dist.Store:
        job = self._job
        if job.size == 1:
            return dist.HashStore()
        if job.local_name:
            name = re.sub(r"[^\w.-]", "_", job.local_name)
            return dist.FileStore(str(_private_folder() / name), job.size)
        if job.store_file:
            if not os.access(Path(job.store_file).parent, os.W_OK) or Path(job.store_file).is_dir():
                raise UsageError(
                    f"GRADWIRE_STORE={job.store_file} cannot be written. "
                    "Name a file in a folder that all ranks can write to."
                )
            return dist.FileStore(job.store_file, job.size)
        assert job.master_addr is not None
        if job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return self._serve(job.master_addr, job.master_port)
        return self._connect(job.master_addr, job.master_port)

    def _serve(self, address: str, port: int) -> dist.Store:
        try:
            # Left to itself, TCPStore listens on every interface whatever the address.
            local = address == "localhost" or address.startswith("127.")
            descriptor = socket.create_server((address, port)).detach() if local else None
            return dist.TCPStore(
                address,
                port,
                is_master=True,
                timeout=timedelta(seconds=self._timeout),
                wait_for_workers=False,
                master_listen_fd=descriptor,
            )
        except (OSError, dist.DistError) as error:
            raise UsageError(
                f"Rank 0 cannot listen at {address}:{port}: {str(error).splitlines()[0]}\n"
                "Set MASTER_ADDR to this host's address and MASTER_PORT to a free port."
            ) from error

    def _connect(self, address: str, port: int) -> dist.Store:
        # TCPStore retries by itself, but prints a C++ stack trace each time.
        while True:
            try:
                socket.create_connection((address, port), min(self._timeout, 5.0)).close()
            except (OSError, UnicodeError) as error:
                if self._pause():
                    continue
                raise PeerError(
                    f"Rank {self._job.rank} cannot reach rank 0 at {address}:{port} "
                    f"(waited {self._timeout:g} s): {error}\nCheck that rank 0 has started, and "
                    "that MASTER_ADDR and MASTER_PORT are the same on all ranks."
                ) from error
            return dist.TCPStore(address, port, timeout=timedelta(seconds=self._timeout))


def _private_folder() -> Path:
    """A folder that all of this user's ranks find unaided, and that nobody else can write to."""
    folder = Path(tempfile.gettempdir()) / f"gradwire-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise UsageError(f"Other users can write to {folder}. Remove it, or set TMPDIR.")
    return folder
