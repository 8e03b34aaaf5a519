"""A lasting connection to a TCPStore whose process may die, freeze or be cut off.

A call to a TCPStore has no deadline, so each is made on a thread that may stay stuck. A plain
connection beside it carries nothing, and ends as soon as the server's process does. That shows a
death at once, and tells it from a cut link.
"""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

_CONNECT_SECONDS, _RETRY_SECONDS = 1.0, 0.2
#: A dying process may still accept a connection, just after it has closed the last.
_DYING_MILLISECONDS = 200
#: The kernel gives up an idle connection after 4 seconds in which the other host is silent.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3}
_NO_VALUE = "-"


def serve(listener: socket.socket) -> dist.TCPStore:
    """A store on a socket of our own. Left to itself, TCPStore listens on every interface."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    descriptor = listener.detach()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )


def connect(host: str, port: int, seconds: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=timedelta(seconds=seconds), wait_for_workers=False)


def read(store: dist.Store, key: str) -> bytes:
    """The value, or nothing. Unlike `get`, it takes one round trip and never waits for the key."""
    found = store.compare_set(key, _NO_VALUE, _NO_VALUE)
    return b"" if found == _NO_VALUE.encode() else found


class StoreClient:
    """Calls `visit` with the store again and again, each time after the seconds that it returned.

    It calls `refused` when the host says that nothing listens, and tries again until it is closed.
    """

    def __init__(
        self,
        host: str,
        port: int,
        visit: Callable[[dist.Store], float],
        refused: Callable[[], None] = lambda: None,
    ) -> None:
        self._address, self._visit, self._refused = (host, port), visit, refused
        self._closed, self._bell = threading.Event(), threading.Event()
        self._plain: socket.socket | None = None
        self._threads: list[threading.Thread] = []
        self._spawn(self._keep_open)

    def hurry(self) -> None:
        """Make the next visit now."""
        self._bell.set()

    def close(self) -> None:
        self._closed.set()
        self._bell.set()
        if (plain := self._plain) is not None:
            with suppress(OSError):
                plain.shutdown(socket.SHUT_RDWR)

    def join(self, seconds: float) -> None:
        for thread in self._threads:
            thread.join(seconds)

    def _spawn(self, job: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=job, args=args, name="gradwire-client", daemon=True)
        self._threads = [each for each in self._threads if each.is_alive()] + [thread]
        thread.start()

    def _keep_open(self) -> None:
        doubt = 0
        while not self._closed.is_set():
            try:
                plain = socket.create_connection(self._address, _CONNECT_SECONDS)
            except (OSError, UnicodeError) as error:
                if isinstance(error, ConnectionRefusedError):
                    self._refused()
                self._closed.wait(_RETRY_SECONDS)
                continue
            with plain, suppress(OSError):
                plain.settimeout(None)
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in _KEEP_ALIVE.keys() & vars(socket).keys():
                    plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])
                self._plain = plain
                if not self._closed.is_set():
                    self._spawn(self._keep_visiting, plain, doubt)
                    plain.recv(1)
            self._plain, doubt = None, _DYING_MILLISECONDS

    def _keep_visiting(self, plain: socket.socket, doubt: int) -> None:
        with suppress(RuntimeError, OSError, ValueError):
            ended, store = select.poll(), None
            ended.register(plain, select.POLLIN)
            ended.poll(doubt)
            while self._plain is plain and not ended.poll(0):
                self._bell.clear()
                store = store or connect(*self._address, _CONNECT_SECONDS)
                self._bell.wait(self._visit(store))
        with suppress(OSError):
            plain.shutdown(socket.SHUT_RDWR)
