"""Where the ranks of an elastic job find each other: a list of their addresses.

The list lies in GRADWIRE_STORE, or in a store at MASTER_ADDR and MASTER_PORT. No running job needs
it. One rank on each host serves that port, so a newcomer may name any host. And every rank writes
itself in again when the master comes back, so that host too can rejoin with its old command.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from gradwire.elastic import store_client
from gradwire.errors import UsageError
from gradwire.world import network, stores
from gradwire.world.job import Job

_KEY = "gradwire/elastic/addresses"
_SEEKING_SECONDS, _RESTING_SECONDS = 0.05, 1.0
#: A job is begun no sooner, so that one which is running can write itself into a new store.
SECONDS_TO_FILL = 0.5


def own_host(job: Job) -> str:
    """The address at which the other ranks reach this one. Gloo is told to use it too."""
    network.check_chosen_interface()
    if job.master_addr is None or stores.stays_on_loopback(job) or job.master_addr == "localhost":
        network.use_loopback()
        return network.listening_place()[1]
    network.use_route_to(network.resolve(job.master_addr))
    interface, address = network.listening_place()
    if not network.is_reachable(address) and job.local_size != job.size:
        raise UsageError(
            f"This host has no address to give the other hosts: it would listen at {address} on "
            f"{interface}.\nSet GLOO_SOCKET_IFNAME to the interface that reaches them (`ip "
            "address` lists them)."
        )
    return address


class Directory:
    """Lists `address`. `learn` takes those that are listed, and returns those that may be alive.

    While the rank is `seeking` others, the list is read more often.
    """

    def __init__(
        self,
        job: Job,
        host: str,
        address: str,
        learn: Callable[[list[str]], list[str]],
        seeking: Callable[[], bool],
    ) -> None:
        self._address, self._learn, self._seeking = address, learn, seeking
        self._closed, self._port = threading.Event(), job.master_port
        self._host = "" if network.is_reachable(host) else job.master_addr or host
        self._family = socket.AF_INET6 if ":" in (self._host or host) else socket.AF_INET
        path = stores.file_of(job)
        self._store: dist.Store | None = dist.FileStore(path, -1) if path else None
        #: Whether the list can be lost while a job runs.
        self.is_served = path is None and job.master_addr is not None
        self._client = (
            store_client.StoreClient(job.master_addr or "", self._port, self._visit)
            if self.is_served
            else None
        )
        self._thread = threading.Thread(target=self._run, name="gradwire-directory", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._client is not None:
            self._client.close()
            self._client.join(0.2)
        self._thread.join(0.2)
        self._store = None

    def _run(self) -> None:
        listed = False
        while True:
            if self._store is None and self.is_served:
                # Another rank of this host may have the port, until it dies.
                with suppress(OSError):
                    place = self._host, self._port
                    self._store = store_client.serve(
                        socket.create_server(place, family=self._family)
                    )
            # A rank that is frozen while it has the file locked would shut all others out.
            if self._store is not None and (self._seeking() or not listed):
                with suppress(RuntimeError):
                    self._visit(self._store)
                    listed = self._address in self._read(self._store)
            if self._closed.wait(self._pause()):
                return

    def _visit(self, store: dist.Store) -> float:
        listed = self._read(store)
        alive = self._learn(listed)
        if self._address not in listed:
            store.compare_set(_KEY, " ".join(listed), " ".join([*alive, self._address]))
            return 0.0
        return self._pause()

    def _read(self, store: dist.Store) -> list[str]:
        return store_client.read(store, _KEY).decode().split()

    def _pause(self) -> float:
        return _SEEKING_SECONDS if self._seeking() else _RESTING_SECONDS
