"""One worker's end of a distributed store, and the calls that involve all servers.

Pushes and pulls go through the `client`. Here are the rarer calls: adding keys, setting the update
rule, moving optimizer states, and waiting for the other workers.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import devices
from gradwire.comm import collectives, joining
from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.kvstore.arguments import Key, KeySpec, spec_of
from gradwire.kvstore.pages import PageTable
from gradwire.kvstore.replies import OnReply, PendingRequests
from gradwire.kvstore.server import FIRST, LAST, Server
from gradwire.kvstore.states import describe_state, rebuild_state
from gradwire.kvstore.transport import Header, Scope, Transport
from gradwire.kvstore.update_rules import MXNetOptimizer, UpdateRule
from gradwire.updater import State

_FINISHED = "finished"
# A request must time out before the link does, because the request's error can name the key.
_MARGIN_SECONDS = 5.0
# A push copies its values, so a worker that outruns its link must wait before memory runs out.
_MOST_BACKLOG_BYTES = 1 << 30


class Endpoint:
    """One worker's link, page table and server. Making one is a collective call.

    It serves until `owner` has been collected and all workers have finished.
    """

    def __init__(
        self, group: dist.ProcessGroup, timeout: float, owner: object, *, asynchronous: bool
    ) -> None:
        self.link = link = joining.open_link(group, timeout + _MARGIN_SECONDS, owner)
        self.asynchronous, self._timeout = asynchronous, timeout
        self.table = PageTable(link.size)
        self.specs: dict[Key, KeySpec] = {}
        self.server = Server(self.table, link.rank, link.size, asynchronous)
        self.pending = PendingRequests(link, timeout, self._expire)
        #: How often this worker has made each kind of call that one worker may make for all.
        #: Servers act on the first worker's n-th call, and ignore the n-th call of the others.
        self._calls = Counter[str]()
        self._heartbeat_at = time.monotonic()
        self.transport = self.server.transport = Transport(link, self._deliver)
        link.parting = self._finish
        first, *others = self._meet("create", "dist_async" if asynchronous else "dist_sync")
        for rank, theirs in enumerate(others, start=1):
            if theirs != first:
                raise UsageError(
                    f"The store's type is {first} on rank 0 but {theirs} on rank {rank}. Use one."
                )

    def check(self) -> None:
        """Raise if a worker has failed, and wait while too many bytes are queued to leave."""
        self.link.check()
        self.link.wait(lambda: self.transport.backlog < _MOST_BACKLOG_BYTES)
        if time.monotonic() - self._heartbeat_at > self._timeout / 4:
            # Workers that have finished keep serving for as long as they hear from this one.
            self._heartbeat_at = time.monotonic()
            self._tell_all({"op": "reply", "id": -1}, FIRST)

    def wait_until_applied(self) -> None:
        """Wait until this worker's pushes have all been applied."""
        self._ask_all({"op": "drain"})

    def barrier(self, call: str = "barrier") -> None:
        self._ask_all({"op": "barrier"})
        self._meet(call)

    def set_rule(self, rule: UpdateRule) -> None:
        """Change the update rule. Earlier pushes of this worker still get the old one."""
        self.wait_until_applied()
        if isinstance(rule, MXNetOptimizer):
            header = self._numbered("optimizer")
            self._ask_all(header | {"optimizer": [rule.name, rule.params]})
            return
        # Code cannot be sent, so each worker gives the rule to its own server.
        call = "set_optimizer" if rule.name else "set_updater"
        self._calls["optimizer"] = max(self._meet(call, self._calls["optimizer"])) + 1
        self.server.set_rule(rule, self._calls["optimizer"])
        self._meet(call)

    def init(self, new: Mapping[Key, Tensor], *, on_device: bool = False) -> None:
        """Add keys with rank 0's values. This is a collective call.

        Pages lie in host memory, or `on_device`: that of the value which their server was given.
        """
        forms = [[key, _describe(tensor)] for key, tensor in new.items()]
        rows = {str(key): len(t.coalesce().values()) for key, t in new.items() if t.is_sparse}
        found = self._meet("init", [forms, rows])
        _require_same_keys([dict(theirs) for theirs, _ in found])
        forms, rows = found[0]
        values = {key: self._broadcast_buffers(new[key], rows.get(str(key))) for key, _ in forms}
        buffers = [part for parts in values.values() for part in parts]
        collectives.broadcast(self.link, buffers, "called init()")
        with self.server.lock:
            for key, parts in values.items():
                self.specs[key] = spec_of(new[key])
                self.table.add(key, self.specs[key])
                self._fill_own_slots(key, parts, new[key].device if on_device else devices.HOST)
        # No worker may push before every server has its pages.
        self._meet("init")

    def overwrite(self, values: Mapping[Key, Tensor]) -> None:
        """Replace stored values, unless another worker has done so for this call."""
        call = self._numbered("set")
        for key, value in values.items():
            flat = value.detach().cpu().contiguous().view(-1)
            for page, place in self.table.locations[key]:
                header = call | {"page": page.number, "start": place}
                part = flat[page.slots[place].start : page.slots[place].stop]
                scope = Scope(page.number, place, place + 1)
                self.transport.send(page.owner, header, [part], scope=scope)
        self._ask_all({"op": "flush"})

    def fetch_states(self) -> dict[Key, State]:
        """The optimizer's states from all servers, as whole tensors."""
        self.wait_until_applied()
        replies: list[tuple[Header, Sequence[Tensor]]] = []
        self._ask_all(self._numbered("dump"), lambda *reply: replies.append(reply))
        found: dict[Key, State] = {}
        for header, parts in (reply for reply in replies if "name" in reply[0]):
            slot, name = self.table.pages[header["page"]].slots[header["start"]], header["name"]
            state, value = found.setdefault(slot.key, {}), rebuild_state(header, parts, slot.shape)
            if not parts or header["single"]:
                state[name] = value
                continue
            if name not in state:
                state[name] = value.new_zeros(self.specs[slot.key].shape)
            state[name].view(-1)[slot.start : slot.stop] = value.view(-1)
        return {key: found[key] for key in self.specs if key in found}

    def load_states(self, states: Mapping[Key, State]) -> None:
        """Replace the states of all keys, unless another worker has done so for this call."""
        self.wait_until_applied()
        call = self._numbered("load")
        for key, locations in self.table.locations.items():
            state = {
                name: value.cpu().contiguous() if isinstance(value, Tensor) else value
                for name, value in states.get(key, {}).items()
            }
            for page, place in locations:
                slot, header = page.slots[place], call | {"page": page.number, "start": place}
                self.transport.send(page.owner, header)
                for name, value in state.items():
                    if getattr(value, "ndim", 0):
                        value = value.view(-1)[slot.start : slot.stop]
                    fields, parts = describe_state(name, value, slot.shape)
                    self.transport.send(page.owner, header | fields, parts)
        self._ask_all({"op": "flush"})

    def close(self) -> None:
        """Serve until all workers have finished, which would otherwise go on in the background."""
        joining.release(self.link, wait=True)

    def _numbered(self, op: str) -> Header:
        """The header for this worker's next call of a kind that one worker may make for all."""
        self._calls[op] += 1
        return {"op": op, "call": self._calls[op]}

    def _meet(self, call: str, mine: Any = None) -> list[Any]:
        """Every worker's JSON value, once all have come to the same call."""
        self.link.check()
        found = collectives.all_gather_json(self.link, [call, mine], f"called {call}()")
        for rank, (theirs, _) in enumerate(found):
            if theirs != call:
                what = "has finished" if theirs == _FINISHED else f"is in {theirs}()"
                raise PeerError(
                    f"Rank {self.link.rank} has called {call}(), but rank {rank} {what}.\n"
                    "All workers must make this call, and in the same order."
                )
        return [value for _, value in found]

    def _tell_all(self, header: Header, priority: float) -> None:
        for worker in range(self.link.size):
            self.transport.send(worker, header, priority=priority)

    def _ask_all(self, header: Header, on_reply: OnReply | None = None) -> None:
        """Send all servers a request, behind this worker's earlier ones, and wait for them."""
        self.link.check()
        request = self.pending.open(self.link.size, on_reply)
        self._tell_all(header | {"id": request.id}, LAST)
        self.pending.wait(request)

    def _deliver(self, worker: int, header: Header, parts: Sequence[Tensor]) -> None:
        try:
            if header["op"] == "reply":
                self.pending.receive(header, parts)
            else:
                self.server.handle(worker, header, parts)
        except GradwireError as error:
            # A value may be half updated, so no worker may go on with this store.
            self.link.fail(error)
            self.link.abandon(f"Rank {self.link.rank} stopped: {error}")
            raise

    def _expire(self, request_id: int) -> None:
        self._tell_all({"op": "expire", "id": request_id}, FIRST)

    def _finish(self) -> None:
        """Tell the servers that this worker pushes no more, and wait for all workers to say so."""
        self.link.check()
        self._tell_all({"op": "leave"}, LAST)
        self._ask_all({"op": "flush"})
        calls = [""]
        while set(calls) != {_FINISHED}:
            found = collectives.all_gather_json(
                self.link, [_FINISHED, None], "finished with the store"
            )
            calls = [call for call, _ in found]

    def _broadcast_buffers(self, value: Tensor, rows: int | None) -> list[Tensor]:
        """CPU tensors for rank 0's value: one, or row numbers and `rows` rows if it is sparse."""
        if self.link.rank == 0:
            value = value.detach().cpu()
            if rows is None:
                return [value]
            value = value.coalesce()
            return [value.indices()[0], value.values()]
        if rows is None:
            return [torch.empty(value.shape, dtype=value.dtype, device="cpu")]
        ids = torch.empty(rows, dtype=torch.int64, device="cpu")
        return [ids, torch.empty(rows, *value.shape[1:], dtype=value.dtype, device="cpu")]

    def _fill_own_slots(self, key: Key, parts: Sequence[Tensor], device: torch.device) -> None:
        """Give this worker's server its share of a first value, from `_broadcast_buffers`."""
        flat = parts[0].reshape(-1)
        for page, place in self.table.locations[key]:
            if page.owner != self.link.rank:
                continue
            slot, stored = page.slots[place], self.server.open_slot(page, device)
            if len(parts) == 1:
                stored.view(-1).copy_(flat[slot.start : slot.stop])
                continue
            stored.zero_()
            mine = (flat >= slot.rows.start) & (flat < slot.rows.stop)
            if stored.numel() and mine.any():
                rows = parts[1][mine].view(int(mine.sum()), -1)[:, slot.columns].to(stored.device)
                stored.view(len(slot.rows), -1)[flat[mine] - slot.rows.start] = rows


def _describe(tensor: Tensor) -> str:
    return f"{'sparse ' if tensor.is_sparse else ''}{tensor.dtype} {tuple(tensor.shape)}"


def _require_same_keys(by_rank: Sequence[Mapping[Key, str]]) -> None:
    first = by_rank[0]
    for rank, theirs in enumerate(by_rank):
        if differing := [key for key in (*first, *theirs) if first.get(key) != theirs.get(key)]:
            one, other = (each.get(differing[0], "not in this init()") for each in (first, theirs))
            raise UsageError(
                f"Key {differing[0]!r} is {one} on rank 0 but {other} on rank {rank}. "
                "Initialise the same keys alike on all workers."
            )
