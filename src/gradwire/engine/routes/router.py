"""Learns which gradients can take a route, and has their payloads made.

A matrix is watched for a few rounds while it travels dense. If every rank had a payload each
time, it becomes a shortcut, which the planner may take. A route that then often fails to fit is
given up for a while. All of this follows from the roll calls, so all ranks decide alike.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import nn

from gradwire import compat
from gradwire.comm.exchange import Exchange
from gradwire.engine.roll_call import PRESENT, SPARSE, TRAINABLE, Entry, RollCall
from gradwire.engine.round import Round
from gradwire.engine.routes import payloads
from gradwire.engine.routes.factors import Factors
from gradwire.engine.routes.linears import DTYPES, Linears
from gradwire.engine.routes.route import Route
from gradwire.engine.routes.rows import Rows
from gradwire.engine.table import Record, RouteRecord
from gradwire.plan.planner import Shortcut

#: Rounds of watching. The first does not count, since its forward may have gone unheard.
_WATCHED = 3
#: A smaller matrix shares a slice with others, which costs less than a message of its own.
LEAST_BYTES = 64 * 2**10
#: A payload must start below this share of the dense bytes, which leaves room to grow.
_SHARE = 0.8
#: Each misfit adds this much doubt and each fit takes 1 away. Too much ends the route for a rest.
_MISFIT_DOUBT, _MOST_DOUBT, _REST = 8, 16, 500


class Router:
    """It writes the `route` of each record. `modules` are those of the models."""

    def __init__(
        self, table: Sequence[Record], modules: Sequence[nn.Module], exchange: Exchange
    ) -> None:
        self._table, self._exchange = table, exchange
        average, link = payloads.Averager(exchange.topology), exchange.link
        self.linears = Linears(modules)
        self._rows, self._factors = Rows(average, link), Factors(average, link, self.linears)
        self._routes = {route.flag: route for route in (self._rows, self._factors)}
        #: Why a route is not taken, for the causes that a user can remove.
        self.remark = ""
        self._copies = payloads.copies(exchange.topology)
        #: A payload of this share of a gradient's bytes loads the link as much as the gradient.
        self._break_even = 2 * (1 - 1 / exchange.topology.parties) / self._copies
        sparse = sparse_weights(modules)
        for record in table:
            if record.route is None and is_matrix(record):
                if id(record.param) in sparse:
                    record.route = RouteRecord(_WATCHED, Rows.flag, sparse=True)
                elif record.spec.nbytes >= LEAST_BYTES:
                    record.route = RouteRecord()
        self._survey()

    def route(self, index: int) -> Route:
        """The route that a matrix has, or else the one to try."""
        if flag := self._known[index].route:
            return self._routes[flag]
        return self._factors if id(self._table[index].param) in self.linears.layers else self._rows

    def listen(self, indices: Iterable[int]) -> None:
        """Get ready for the next forward, after which these may need payloads."""
        wanted = [self._table[index] for index in indices if self.route(index) is self._factors]
        self.linears.listen({record: self._most_bytes(record) for record in wanted})

    def stop_listening(self) -> None:
        self.listen(())

    def pack(self, round: Round, entry: Entry) -> None:
        """Make the payloads, before any average overwrites a gradient."""
        for index in (*self.watched, *round.routed):
            record, bucket, route = self._table[index], round.bucket_of(index), self.route(index)
            if bucket is None or (grad := record.param.grad) is None or not record.spec.fits(grad):
                continue
            most = self._most_bytes(record)
            if index in self.watched:
                most *= _SHARE * self._exchange.ratio(grad.dtype)
            payload = route.pack(record, grad, most, unchanged=bucket.is_unchanged(record))
            if payload is not None:
                entry.note_payload(index, route.flag, payload)
                if index in round.routed:
                    round.routed[index].carry(payload)
        if self.watched or round.routed:
            self._factors.sign(entry, record.spec.device)

    def learn(self, roll_call: RollCall, routed: Collection[int], step: int) -> None:
        """Take in a finished round. This is a collective call."""
        changed = False
        for index in sorted(self.watched):
            changed |= roll_call.any_has(index, TRAINABLE) and self._watch(index, roll_call, step)
        for index in routed:
            changed |= self._judge(index, roll_call)
        for index in self._resting:
            self._known[index].rest -= 1
            if not self._known[index].rest:
                self._table[index].route, changed = RouteRecord(), True
        for index in roll_call.having(SPARSE):
            record, known = self._table[index], self._known.get(index, RouteRecord())
            new = not known.sparse and not known.rest and is_matrix(record)
            if new and roll_call.all_have(index, SPARSE):
                record.route, changed = RouteRecord(_WATCHED, Rows.flag, sparse=True), True
        if changed:
            self._survey()

    def state(self) -> dict[str, dict[str, Any]]:
        return {self._table[index].name: asdict(each) for index, each in self._known.items()}

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for record in self._table:
            if record.name in state and is_matrix(record):
                record.route = RouteRecord(**state[record.name])
        self._survey()

    def _survey(self) -> None:
        self._known = known = {r.index: r.route for r in self._table if r.route is not None}
        #: The tensors for which payloads are made, though they travel dense.
        self.watched = {index for index, each in known.items() if each.watched < _WATCHED}
        self._resting = [index for index, each in known.items() if each.rest]
        # Under a lossy codec, the route changes the result, so timing must not decide it.
        lossy = self._exchange.codec is not None
        self.shortcuts = {
            index: Shortcut(index, each.nbytes * self._copies, each.seconds, each.sparse or lossy)
            for index, each in known.items()
            if each.route and index not in self.watched
        }

    def _most_bytes(self, record: Record) -> float:
        return record.spec.nbytes * self._break_even

    def _watch(self, index: int, roll_call: RollCall, step: int) -> bool:
        """Returns whether the watching has ended."""
        record, known, route = self._table[index], self._known[index], self.route(index)
        known.watched += 1
        if known.watched > 1 and roll_call.any_has(index, PRESENT):
            if not route.fits(roll_call, index):
                if roll_call.all_have(index, route.flag):
                    self.remark = "the ranks' processors, threads or torch versions differ"
                record.route = RouteRecord(_WATCHED)
                return True
            known.route, known.nbytes = route.flag, max(known.nbytes, *roll_call.sizes(index))
        if known.watched == _WATCHED and known.route:
            seconds = route.try_out(record, known.nbytes, what := f"begun backward for step {step}")
            if seconds is None:
                known.route, self.remark = 0, "the ranks round a product differently"
            elif self._exchange.on_stream:
                # The planner knows NCCL's bandwidth, but payloads go by Gloo.
                seconds += payloads.time_transfer(self._exchange.link, known.nbytes, what)
            known.seconds = seconds or 0.0
        return known.watched == _WATCHED

    def _judge(self, index: int, roll_call: RollCall) -> bool:
        """Returns whether the route has been given up."""
        known = self._known[index]
        if not known.route or self.route(index).fits(roll_call, index):
            known.doubt = max(0, known.doubt - 1)
            return False
        known.doubt += _MISFIT_DOUBT
        if known.doubt > _MOST_DOUBT:
            self._table[index].route = RouteRecord(_WATCHED, rest=_REST)
        return known.doubt > _MOST_DOUBT


def sparse_weights(modules: Iterable[nn.Module]) -> set[int]:
    """The `id` of each weight whose layer is known to give a sparse gradient."""
    tables = (each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {id(compat.own_parameter(table, "weight")) for table in tables if table.sparse}


def is_matrix(record: Record) -> bool:
    spec = record.spec
    rowwise = len(spec.shape) == 2 and spec.elements and spec.stride == (spec.shape[1], 1)
    return bool(rowwise) and spec.dtype in DTYPES
