"""Counts a host's steps, and sends and applies each fragment in its turn."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import compat, signals
from gradwire.comm import collectives, joining
from gradwire.comm.channel import Tag
from gradwire.comm.collectives import AllGather, Packed
from gradwire.comm.lane import Task
from gradwire.comm.link import Link
from gradwire.engine import sharing, snapshot
from gradwire.engine.collector import Collector
from gradwire.engine.table import Named
from gradwire.errors import UsageError
from gradwire.health.local import LocalChecks
from gradwire.local import fragments
from gradwire.local.settings import LocalSettings

VERSION = 1


class _Flight(NamedTuple):
    """A fragment on its way: the step that applies it, its round, and the ranks' vitals."""

    due: int
    number: int
    round: int
    vitals: AllGather | None


class Rounds:
    """Making one is a collective call. `buffers` gives those that follow rank 0's.

    `host_group` has the ranks that average at every step, unless this rank steps alone.
    """

    def __init__(
        self,
        link: Link,
        group: dist.ProcessGroup,
        named: Named,
        buffers: Callable[[], Sequence[Tensor]],
        settings: LocalSettings,
        kvstore: str,
        compression: str | None,
    ) -> None:
        self.link, self.settings, self.named, self._buffers = link, settings, named, buffers
        # A collective on the device would hold up those within the host for as long as it travels.
        where = "dist_sync" if kvstore == "auto" else kvstore
        used = {param.device for _, param in named}
        self.exchange = sharing.open_exchange(link, used, where, compression)
        topology = self.exchange.topology
        #: The ranks that train together. On a single host, each trains alone.
        self.hosts = topology.hosts if topology.two_levels else [(r,) for r in range(link.size)]
        self._host = next(at for at, ranks in enumerate(self.hosts) if link.rank in ranks)
        own = self.hosts[self._host]
        self.host_group = joining.part_of(group, link, own) if len(own) > 1 else None
        self.checks = LocalChecks(link.rank, self.hosts, settings.steps)
        #: Whether a step follows each backward pass, or at least the next one.
        self.syncing, self.armed = True, False
        self._steps, self._flights = 0, deque[_Flight]()
        #: Rank 0's buffers on their way, with the step that applies them.
        self._following: tuple[int, Tensor, Task | None] | None = None
        #: Whether the weights have anchors; a pass awaits its step; and that step was skipped.
        self._anchored = self._passed = self._skipped = False
        self._trainable: list[bool] = []
        self._cut()
        self._collector = Collector([param for _, param in named], self)
        #: What the link had sent and waited before the first step.
        self.before = link.data.bytes_sent, link.waited
        self._unhook = weakref.finalize(self, self._collector.remove)

    @property
    def awaits_step(self) -> bool:
        return self._passed

    def before_backward(self) -> None:
        """GradScaler skips a step on one host alone. It must still count, or hosts fall apart."""
        params = self._collector.params
        self._collector.skipped = range(len(params))
        if self._passed and not any(p.grad is not None and p.grad.any() for p in params):
            self._passed, self._skipped = False, True

    def before_gradient(self, index: int, grad: Tensor | None) -> None: ...

    def after_gradient(self, index: int) -> None: ...

    def after_backward(self) -> None:
        """The weights may change now, which they may not as a pass begins."""
        if self._skipped:
            self.count_step()
        with compat.unguarded():
            trainable = [param.requires_grad for _, param in self.named]
        if trainable != self._trainable:
            self._passed = False
            self.end_round()
            self._cut()
        self.before_step()
        self._passed, self.armed = self._passed or self.syncing or self.armed, False

    def before_step(self) -> None:
        """Anchors are taken late, so that a script may load weights after it has wrapped them."""
        if not self._anchored:
            with self._working():
                for fragment in self._fragments:
                    fragment.drop_anchor()
            self._anchored = True

    def count_step(self) -> None:
        self.before_step()
        self._passed = self._skipped = False
        self._steps += 1
        self.link.count_steps(self._steps)
        with self._working():
            self._apply(until=self._steps)
            number = self.settings.due(self._steps)
            if number is not None and number < len(self._fragments):
                self._send(number, self._steps + self.settings.delay)
            if self._steps % self.settings.steps == 0:
                self._send_buffers()

    def end_round(self) -> None:
        """Give all ranks equal weights and buffers. This is a collective call."""
        self._catch_up()
        with self._working():
            self._apply(until=None)
            for number in range(len(self._fragments)) if self._anchored else ():
                self._send(number, 0)
            self._apply(until=None, plainly=True)
            collectives.broadcast(self.link, self._buffers(), "called consolidate_state_dict()")
        self._anchored = False

    def gather_state(self, optimizer: Any) -> dict[str, Any]:
        """A collective call, which changes no later result. `optimizer` is the host's state.

        Rank 0 gets all hosts' and ranks' parts, and the others only their own.
        """
        self._catch_up()
        link, in_round = self.link, self._anchored
        with self._working():
            for flight in self._flights:
                self._fragments[flight.number].land()
            self._land_buffers()
            states = [each.state(in_round=in_round) for each in self._fragments]
            parts = {kind: [each[kind] for each in states] for kind in ("all", "host", "rank")}
            buffers = list(self._buffers()) if in_round else []
            host = {"fragments": parts["host"], "buffers": buffers, "optimizer": optimizer}
            leads = link.rank == self.hosts[self._host][0]
            mine = {"rank": parts["rank"], "host": host}
            ranks = snapshot.gather_at_first(link, mine if leads else mine | {"host": None})
        return {
            "version": VERSION,
            "steps": self._steps,
            "form": self._form(),
            "hosts": [list(each) for each in self.hosts],
            "flights": [[flight.due, flight.number, flight.round] for flight in self._flights],
            "buffers": self._following and snapshot.copy(list(self._following[:2])),
            "all": snapshot.copy(parts["all"]),
            "ranks": ranks or {link.rank: snapshot.copy(mine)},
        }

    def load_state(self, state: Mapping[str, Any] | None) -> Any:
        """This is a collective call. Returns the host's optimizer state, if `state` has that."""
        if state is not None and state["version"] > VERSION:
            raise UsageError("This optimizer state is from a later gradwire. Upgrade gradwire.")
        with self._working():
            for flight in self._flights:
                self._fragments[flight.number].land()
            self._land_buffers()
            self._cut()
            self._flights, self._following, self._steps = deque(), None, 0
            self._anchored = self._passed = self._skipped = False
            if state is None or state["form"] != self._form():
                return None
            self._steps, ranks = state["steps"], state["ranks"]
            # Other hosts than before go on from the model's weights, with the outer momentum.
            same = state["hosts"] == [list(each) for each in self.hosts]
            own = ranks.get(self.link.rank) if same else None
            everywhere = all(collectives.all_gather_json(self.link, bool(own), "loaded its state"))
            if own is None or not everywhere:
                for fragment, shared in zip(self._fragments, state["all"], strict=True):
                    fragment.load({"momentum": shared["momentum"]})
                return None
            host = own["host"] or ranks[self.hosts[self._host][0]]["host"]
            for at, fragment in enumerate(self._fragments):
                fragment.load(state["all"][at] | host["fragments"][at] | own["rank"][at])
            for buffer, saved in zip(self._buffers(), host["buffers"], strict=False):
                buffer.copy_(saved)
            self._anchored = any("anchor" in each for each in state["all"])
            self._flights.extend(_Flight._make([*each, None]) for each in state["flights"])
            self._following = state["buffers"] and (*state["buffers"], None)
        return host["optimizer"]

    def close(self, *, wait: bool) -> None:
        self._unhook()
        joining.release(self.link, wait=wait)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Guards stay on, so that reading a weight applies the update that its host has pending."""
        self.link.check()
        with signals.Hold(), self.link.fatal(), torch.inference_mode(False), torch.no_grad():
            yield

    def _catch_up(self) -> None:
        """Count a last step that the scaler may have skipped here, and not on other hosts."""
        if self._passed or self._skipped:
            self.count_step()

    def _cut(self) -> None:
        with self._working():
            self._trainable = [param.requires_grad for _, param in self.named]
            trained = [each for each in self.named if each[1].requires_grad]
            self._fragments = fragments.cut(trained, self.settings.fragments, self.exchange)

    def _form(self) -> list[Any]:
        return [self.settings.steps, [len(each.anchor) for each in self._fragments]]

    def _send(self, number: int, due: int) -> None:
        fragment, link = self._fragments[number], self.link
        mine = self.checks.measure(fragment.anchor, fragment.send(), self._steps, link.waited)
        vitals = AllGather(link, Tag.ROLL_CALL, len(mine), mine.dtype)
        vitals.send(mine, f"sent its changes after step {self._steps}")
        self._flights.append(_Flight(due, number, (self._steps - 1) // self.settings.steps, vitals))

    def _apply(self, until: int | None, *, plainly: bool = False) -> None:
        while self._flights and (until is None or self._flights[0].due <= until):
            _, number, round, vitals = self._flights.popleft()
            outer = None if plainly else self.settings.outer(round)
            self._fragments[number].apply(outer, self.settings.kept)
            if vitals is not None:
                self.checks.judge(vitals.result(), self._steps)
        if self._following and (until is None or self._following[0] <= until):
            self._land_buffers()
            raw = self._following[1]
            if self._host and (packed := self._pack_buffers()).nbytes == len(raw):
                packed.unpack(raw)
            self._following = None

    def _pack_buffers(self) -> Packed:
        """Counters stay a host's own until the round is ended, since rank 0's would be stale."""
        return Packed([each for each in self._buffers() if each.is_floating_point()])

    def _send_buffers(self) -> None:
        if (packed := self._pack_buffers()).nbytes:
            raw = collectives.empty_bytes(packed.nbytes) if self.link.rank else packed.pack()
            task = collectives.start_broadcast(self.link, raw, Tag.hashed(packed.fingerprint()))
            self._following = self._steps + self.settings.delay, raw, task

    def _land_buffers(self) -> None:
        if self._following is not None and (task := self._following[2]) is not None:
            self.link.wait(lambda: task.done)
