"""Learns which gradients could travel as rows or as factors, and makes their payloads.

A matrix is watched for a few rounds while it travels dense. If every rank had a payload each
time, it becomes a shortcut, which the planner may take. A route that then often fails to fit is
given up for a while. All of this follows from the roll calls, so all ranks decide alike.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from gradwire import compat
from gradwire.comm import collectives, factors, payloads, rows
from gradwire.comm.reduction import Spec
from gradwire.comm.transport import Transport
from gradwire.plan.planner import Shortcut
from gradwire.sync.linears import Linears, Wanted
from gradwire.sync.roll import PRESENT, SPARSE, Roll, Route
from gradwire.sync.settler import Slot

#: Rounds of watching. The first only begins the listening for the next forward.
_WATCHED = 3
#: A smaller matrix shares a slice with others, which costs less than a message of its own.
_LEAST_BYTES = 64 * 2**10
#: A payload must start below this share of the dense bytes, which leaves room to grow.
_SHARE = 0.8
#: Each misfit adds this much doubt and each fit takes 1 away. Too much ends the route for a rest.
_MISFIT_DOUBT, _MOST_DOUBT, _REST = 8, 16, 500
_SECONDS_A_SCANNED_BYTE = 0.08e-9


@dataclass
class _Record:
    watched: int = 0
    #: The route's flag, or 0 while there is none.
    route: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    sparse: bool = False
    doubt: int = 0
    rest: int = 0


class Router:
    """`sparse` names the tensors whose layers are known to give sparse gradients."""

    def __init__(
        self, slots: Sequence[Slot], transport: Transport, sparse: Collection[int]
    ) -> None:
        self._slots, self._transport = slots, transport
        self.linears = Linears()
        #: Why a route is not taken, for the causes that a user can remove.
        self.remark = ""
        parties = transport.topology.parties
        self._copies = payloads.copies(transport.topology)
        #: A payload of this share of a gradient's bytes loads the link as much as the gradient.
        self._break_even = 2 * (1 - 1 / parties) / self._copies
        self._records = {
            slot.number: _Record()
            for slot in slots
            if _is_matrix(slot) and slot.spec.nbytes >= _LEAST_BYTES
        }
        self._trials: dict[tuple[Spec, int], tuple[int, float]] = {}
        for number in sparse:
            if _is_matrix(slots[number]):
                self._records[number] = _Record(_WATCHED, Route.ROWS, sparse=True)
        self._survey()

    def route(self, number: int) -> Route:
        return Route(self._records[number].route)

    def listen(self, numbers: Collection[int], routed: Collection[int], *, compiled: bool) -> None:
        """Get ready for the next forward, if it trains `numbers` and routes `routed`."""
        heard = [n for n in self.watched if n in numbers] + list(routed)
        self.linears.listen(
            {
                id(self._slots[n].param): Wanted(n, self._most_bytes(n))
                for n in heard
                if self._records[n].route != Route.ROWS and not compiled
            }
        )

    def pack(self, number: int, grad: Tensor, *, unchanged: bool) -> tuple[Route, Tensor] | None:
        """This rank's payload, if it has one. `unchanged` is since its accumulation."""
        route, most = self._records[number].route, self._most_bytes(number)
        if number in self.watched:
            most *= _SHARE * self._transport.ratio(grad.dtype)
        if route == Route.FACTORS or (not route and number in self.linears.seen):
            proven = unchanged and not grad.is_sparse and grad.is_contiguous()
            payload = self.linears.payload(number, grad) if proven else None
            return None if payload is None or len(payload) > most else (Route.FACTORS, payload)
        payload = rows.pack(grad, most)
        return None if payload is None else (Route.ROWS, payload)

    def learn(self, roll: Roll, routed: Collection[int], step: int) -> None:
        """Take in a finished round. This is a collective call."""
        changed = False
        for number in sorted(n for n in self.watched if roll.flags[n]):
            changed |= self._watch(number, roll, step)
        for number in routed:
            changed |= self._judge(number, roll)
        for number in self._resting:
            self._records[number].rest -= 1
            if not self._records[number].rest:
                self._records[number], changed = _Record(), True
        for number, flags in enumerate(roll.flags):
            if flags & SPARSE and self._may_be_sparse(number, roll):
                self._records[number], changed = _Record(_WATCHED, Route.ROWS, sparse=True), True
        if changed:
            self._survey()

    def state(self) -> dict[str, dict[str, Any]]:
        named = {self._slots[number].name: asdict(each) for number, each in self._records.items()}
        return {name: {**each, "route": int(each["route"])} for name, each in named.items()}

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for slot in self._slots:
            if slot.name in state and _is_matrix(slot):
                self._records[slot.number] = _Record(**state[slot.name])
        self._survey()

    def _survey(self) -> None:
        records, lossy = self._records, self._transport.residuals is not None
        #: The tensors for which payloads are made, though they travel dense.
        self.watched = {number for number, each in records.items() if each.watched < _WATCHED}
        self._resting = [number for number, each in records.items() if each.rest]
        # Under a lossy codec, the route changes the result, so timing must not decide it.
        self.shortcuts = {
            number: Shortcut(number, each.nbytes * self._copies, each.seconds, each.sparse or lossy)
            for number, each in records.items()
            if each.route and number not in self.watched
        }

    def _most_bytes(self, number: int) -> float:
        return self._slots[number].spec.nbytes * self._break_even

    def _watch(self, number: int, roll: Roll, step: int) -> bool:
        record = self._records[number]
        record.watched += 1
        if record.watched > 1 and roll.flags[number] & PRESENT:
            route = next((route for route in Route if roll.fits(number, route)), 0)
            if not route or record.route not in (0, route):
                if roll.all_have(number, Route.FACTORS):
                    self.remark = "the ranks' processors, threads or torch versions differ"
                self._records[number] = _Record(_WATCHED)
                return True
            record.route, record.nbytes = route, max(record.nbytes, *roll.sizes(number))
        if record.watched == _WATCHED and record.route:
            self._try_out(number, record, step)
        return record.watched == _WATCHED

    def _try_out(self, number: int, record: _Record, step: int) -> None:
        spec, transport = self._slots[number].spec, self._transport
        if record.route == Route.ROWS:
            record.seconds = spec.nbytes * _SECONDS_A_SCANNED_BYTE
            return
        if (spec, record.nbytes) not in self._trials:
            with compat.plain_modes():
                self._trials[spec, record.nbytes] = factors.probe(
                    spec, record.nbytes, transport.topology
                )
        mine = self._trials[spec, record.nbytes]
        trials = collectives.all_gather_json(
            transport.link, mine, f"begun backward for step {step}"
        )
        checksums, seconds = zip(*trials, strict=True)
        record.seconds = max(seconds)
        if len(set(checksums)) > 1:
            record.route, self.remark = 0, "the ranks round a product differently"

    def _judge(self, number: int, roll: Roll) -> bool:
        record = self._records[number]
        if not record.route or roll.fits(number, Route(record.route)):
            record.doubt = max(0, record.doubt - 1)
            return False
        record.doubt += _MISFIT_DOUBT
        if record.doubt > _MOST_DOUBT:
            self._records[number] = _Record(_WATCHED, rest=_REST)
        return record.doubt > _MOST_DOUBT

    def _may_be_sparse(self, number: int, roll: Roll) -> bool:
        record = self._records.get(number, _Record())
        new = not record.sparse and not record.rest
        return new and _is_matrix(self._slots[number]) and roll.all_have(number, SPARSE)


def _is_matrix(slot: Slot) -> bool:
    spec = slot.spec
    rowwise = len(spec.shape) == 2 and spec.elements and spec.stride == (spec.shape[1], 1)
    return bool(rowwise) and spec.dtype in factors.DTYPES
