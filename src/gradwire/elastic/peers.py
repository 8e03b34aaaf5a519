"""This rank's store, which holds its note, and what it has read from the stores of the others.

A store answers from a thread of torch's own. So a rank is heard even while it holds the GIL, and
silence means that its process is stopped or its link is cut.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from gradwire.elastic import store_client
from gradwire.elastic.agreement import Note, View
from gradwire.world import network

_VERSION = 1
#: The shares of the limit of silence: until a rank is not heard, and then until it is left out.
HEARD, LEASE = 0.25, 0.75
_CALLERS = "callers"


def now() -> float:
    """Unlike `time.monotonic`, Linux's boot time goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def place_of(address: str) -> tuple[str, int]:
    """An address reads host/port/nonce. The nonce tells apart processes that had one port."""
    host, port, _ = address.split("/")
    return host, int(port)


@dataclass(frozen=True)
class Answer:
    """What a store held, when it was asked `at` that time."""

    at: float
    raw: bytes
    note: Note
    #: What must be the same on all ranks, and whether the rank has finished the job.
    identity: dict[str, Any]
    finished: bool


class Peers:
    """It calls `changed` on news, and reads each store again after `pause()` seconds."""

    def __init__(
        self,
        host: str,
        silence: float,
        changed: Callable[[], None],
        pause: Callable[[], float],
    ) -> None:
        self._silence, self._changed, self._pause = silence, changed, pause
        listener = network.listen(host)
        self.address = f"{host}/{listener.getsockname()[1]}/{secrets.token_hex(4)}"
        self._store: dist.Store | None = store_client.serve(listener)
        self._token, self._published, self._callers_read = "", b"", 0
        self._lock = threading.RLock()
        self._clients: dict[str, tuple[store_client.StoreClient, float]] = {}
        self._answers: dict[str, Answer] = {}
        #: By address: the last answers of ranks that are gone. Then the tokens of some of them.
        self._gone: dict[str, Answer | None] = {}
        self._seen_to_die: set[str] = set()
        self._closed = False

    def publish(self, note: Note, identity: Mapping[str, Any], *, finished: bool) -> None:
        assert self._store is not None
        self._token = note.token
        fields = {"version": _VERSION, "note": note.fields(), "identity": identity}
        raw = json.dumps({**fields, "finished": finished, "peers": sorted(self.heard())}).encode()
        if raw != self._published:
            self._store.set(self.address, raw.decode())
            self._published = raw

    def learn(self, addresses: Iterable[str]) -> list[str]:
        """Start to read these stores. Returns those that are not known to be gone."""
        with self._lock:
            alive = [each for each in addresses if each not in self._gone]
            for address in set(alive) - self._clients.keys() - {self.address}:
                with suppress(ValueError):
                    if not self._closed:
                        self._clients[address] = self._open(address), now()
        return alive

    def tend(self, patience: float) -> None:
        """Call back the ranks that have called. Forget those that are silent past `patience`."""
        assert self._store is not None
        callers = store_client.read(self._store, _CALLERS)
        self.learn(callers[self._callers_read :].decode().split())
        self._callers_read = len(callers)
        with self._lock:
            for address, (_, since) in list(self._clients.items()):
                answer = self._answers.get(address)
                if now() - (answer.at if answer else since) > patience:
                    self._clients.pop(address)[0].close()
                    self._answers.pop(address, None)

    def heard(self) -> dict[str, Answer]:
        """By address."""
        since = now() - HEARD * self._silence
        return {at: answer for at, answer in self._answers.copy().items() if answer.at > since}

    def view(self, identity: Mapping[str, Any]) -> View:
        with self._lock:
            notes = [each.note for each in self.heard().values() if each.identity == identity]
            gone = {each.note.token for each in self._gone.values() if each}
            return View({note.token: note for note in notes}, gone, set(self._seen_to_die))

    def has_finished(self, identity: Mapping[str, Any]) -> bool:
        with self._lock:
            answers = [*self._answers.values(), *self._gone.values()]
        return any(each and each.finished and each.identity == identity for each in answers)

    def hurry(self) -> None:
        for each, _ in self._clients.copy().values():
            each.hurry()

    def close(self) -> None:
        with self._lock:
            self._closed, clients, self._clients = True, self._clients, {}
        for each, _ in clients.values():
            each.close()
        for each, _ in clients.values():
            each.join(0.1)
        self._store = None

    def _open(self, address: str) -> store_client.StoreClient:
        greeted: list[dist.Store] = []

        def visit(store: dist.Store) -> float:
            asked, raw = now(), store_client.read(store, address)
            if not raw:
                self._note_gone(address)
                return self._silence
            if not greeted or greeted[0] is not store:
                store.append(_CALLERS, f"{self.address} ")  # type: ignore[attr-defined]
                greeted[:] = [store]
            self._note_answer(address, asked, raw)
            return self._pause()

        return store_client.StoreClient(*place_of(address), visit, lambda: self._note_gone(address))

    def _note_answer(self, address: str, asked: float, raw: bytes) -> None:
        last = self._answers.get(address)
        if last is not None and last.raw == raw:
            answer = Answer(asked, raw, last.note, last.identity, last.finished)
        elif (fields := json.loads(raw))["version"] == _VERSION:
            note = Note.parse(fields["note"])
            answer = Answer(asked, raw, note, fields["identity"], fields["finished"])
            self.learn(fields["peers"])
        else:
            return
        with self._lock:
            if address in self._clients:
                self._answers[address] = answer
        if last is None or last.raw != raw:
            self._changed()

    def _note_gone(self, address: str) -> None:
        with self._lock:
            if address not in self._clients:
                return
            self._clients.pop(address)[0].close()
            self._gone[address] = last = self._answers.pop(address, None)
            if last and last.note.backs(self._token) and now() - last.at < LEASE * self._silence:
                self._seen_to_die.add(last.note.token)
        self._changed()
