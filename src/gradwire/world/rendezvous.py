"""Ranks meet in a store and compare notes, with a deadline that names whoever is missing.

Waits poll from Python: the store's own waits hold Ctrl-C and cannot say who is late.
"""

import json
import secrets
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from gradwire.errors import PeerError
from gradwire.world import stores

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02
_LINGER_SECONDS = 2.0


class Meeting:
    """All `size` ranks, present. Inside the block, `store` holds no keys from an earlier attempt.

    `what` completes "Rank 1 has not ...", and `advice` follows that.
    """

    #: Shared by all ranks, and new for each attempt.
    name: str

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, *, what: str, advice: str
    ) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self._what, self._advice, self._shared = what, advice, 0
        self.restart_clock()

    def __enter__(self) -> Self:
        try:
            self.name = self._call_roll() if self.rank == 0 else self._answer_roll()
        except dist.DistError as error:
            raise stores.lost(self.rank, error) from error
        self.store = dist.PrefixStore(self.name, self.store)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, dist.DistError):
            raise stores.lost(self.rank, error) from error

    def share(self, note: Any) -> list[Any]:
        """Every rank's `note`, in rank order."""
        self._shared += 1
        keys = [f"note{self._shared}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(note))
        return [json.loads(value) for value in self._collect(keys)]

    def restart_clock(self) -> None:
        self._started = time.monotonic()

    def pause(self) -> bool:
        """Sleep between two looks at the store. Returns False once the time is up."""
        waited = time.monotonic() - self._started
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        return waited < self.timeout

    def linger(self) -> None:
        """Before all ranks raise: let the others read why, since rank 0 may serve the store."""
        keys = [f"leaving/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + _LINGER_SECONDS
        with suppress(dist.DistError):
            self.store.set(keys[self.rank], "")
            while self.rank == 0 and not self.store.check(keys) and time.monotonic() < deadline:
                time.sleep(_LONGEST_PAUSE)

    # torchrun keeps its store across restarts, and a killed job leaves its file behind. So rank 0
    # names each attempt, and a rank trusts the name once it sees its own fresh token on the roll.
    def _call_roll(self) -> str:
        attempt = secrets.token_hex(8)
        self.store.set(f"{attempt}/here/0", attempt)
        self.store.set("attempt", attempt)
        tokens = self._collect([f"{attempt}/here/{rank}" for rank in range(self.size)])
        self.store.set(f"{attempt}/roll", " ".join(tokens))
        return attempt

    def _answer_roll(self) -> str:
        store, token, attempt = self.store, secrets.token_hex(8), None
        while True:
            if store.check(["attempt"]) and (latest := store.get("attempt").decode()) != attempt:
                attempt = latest
                store.set(f"{attempt}/here/{self.rank}", token)
            roll = f"{attempt}/roll"
            if attempt and store.check([roll]) and token in store.get(roll).decode():
                return attempt
            if not self.pause():
                raise self._late([f"{attempt}/here/{rank}" for rank in range(self.size)])

    def _collect(self, keys: list[str]) -> list[str]:
        while not self.store.check(keys):
            if not self.pause():
                raise self._late(keys)
        return [value.decode() for value in self.store.multi_get(keys)]

    def _late(self, keys: list[str]) -> PeerError:
        absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
        # Nobody can sign the roll before rank 0 has called it.
        absent = [0] if 0 in absent or not absent else absent
        who = f"Rank {absent[0]} has" if len(absent) == 1 else f"Ranks {str(absent)[1:-1]} have"
        return PeerError(f"{who} not {self._what} (waited {self.timeout:g} s).\n{self._advice}")
