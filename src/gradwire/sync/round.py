"""One averaging of the model's gradients: what a backward pass outside `no_sync()` starts.

Dense gradients are pushed as they appear, in the belief that each appears once. When backward
ends, the roll call shows what else must travel. A tensor with a route goes as payloads if every
rank has one. If not, it joins a second, exact reduction, which also carries whatever a gradient
grew by after its push, as a weight in two reentrant checkpoints does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import collectives, factors, rows
from gradwire.comm.channel import Tag
from gradwire.comm.collectives import AllGather
from gradwire.comm.reduction import Layout, Reduction, Spec
from gradwire.comm.transport import Transport
from gradwire.plan import planner
from gradwire.sync.roll import GREW, PRESENT, SPARSE, Answer, Roll, Route, form


def describe(
    number: int, spec: Spec, ready: float = 0.0, needed: float = 0.0, ratio: float = 1.0
) -> planner.Gradient:
    """A tensor as the planner sees it, in words that are the same on every rank."""
    kind = f"{spec.dtype} on {spec.device.type}"
    return planner.Gradient(number, spec.elements, spec.dtype.itemsize, kind, ready, needed, ratio)


@dataclass
class Remainder:
    """What a rank has, when backward ends, besides the tensors of the dense reduction."""

    answer: Answer
    growth: dict[int, Tensor] = field(default_factory=dict)
    #: The gradients that have a route, and the payloads of those that fit it.
    routed: dict[int, Tensor] = field(default_factory=dict)
    payloads: dict[int, Tensor] = field(default_factory=dict)
    kernels: int = 0
    in_step: bool = False


class Round:
    """Offer gradients, close the round, then take and collect them as they land.

    `routes` lists the tensors that are not in `layout`, in the order of their payloads.
    """

    def __init__(
        self,
        transport: Transport,
        layout: Layout,
        routes: Mapping[int, Route],
        names: Sequence[str],
        *,
        norms: bool,
    ) -> None:
        self._transport, self._names = transport, names
        self._link, self.layout, self.routes = transport.link, layout, routes
        self._call = AllGather(self._link, Tag.ROLL_CALL, form(len(names)).itemsize, torch.uint8)
        self.reduction = transport.reduce(layout, norms=norms)
        #: Known after the roll call, as are the fields below.
        self.roll: Roll | None = None
        self.grown: dict[int, Tensor] = {}
        #: Where the average of each routed tensor will be, until it is.
        self.targets: dict[int, Tensor] = {}
        #: The version of each gradient as it landed, if some rank took part from inside a step.
        self.versions: dict[int, int] = {}
        self._exchanges: dict[int, collectives.AllGatherBytes] = {}
        self._repair: Reduction | None = None
        self._threads = 0

    def close(self, mine: Remainder, step_name: int) -> None:
        """Send the roll call."""
        self._threads = torch.get_num_threads()
        message = mine.answer.message(mine.kernels, mine.in_step)
        what = f"pushed for step {step_name}"
        if self._transport.collective:
            # A repair would be a collective call, and only this thread may make those.
            self._call.send(message, what)
            self._read(mine, self._call.result())
        else:
            self._call.send(message, what, then=lambda table: self._read(mine, table))

    def wait_for_roll_call(self) -> Roll:
        self._link.wait(lambda: self.roll is not None)
        assert self.roll is not None
        return self.roll

    def aliases(self, number: int, grad: Tensor) -> int:
        """How many aliases of a gradient exist outside this round."""
        # A repair may or may not hold one by now, so a misfit may count as having one.
        return compat.aliases(grad) if number in self.routes else self.reduction.aliases(number)

    def wait_for_all(self) -> None:
        self.wait_for_roll_call()
        self._link.wait(lambda: self._repaired() and self.reduction.finished)
        self._link.wait(lambda: all(task.done for task in self._exchanges.values()))

    def take(self, wanted: int) -> list[int]:
        """Wait for some tensors to land, and leave their averages in them."""
        self.wait_for_roll_call()
        if wanted in self.targets:
            self._link.wait(lambda: self._has_arrived(wanted))
            return [self._expand(wanted)]
        self._link.wait(lambda: self._dense_landed() or any(map(self._has_arrived, self.targets)))
        if not self._dense_landed():
            # Time that would go into waiting goes into a product.
            return [self._expand(next(filter(self._has_arrived, self.targets)))]
        numbers = self.reduction.take(wanted)
        self.reduction.collect(numbers)
        if self._repair is not None:
            self._repair.collect([number for number in numbers if number in self.grown])
        return numbers

    def complete(self, number: int, grad: Tensor) -> None:
        """Finish the average of a tensor that has been taken."""
        assert self.roll is not None
        if (growth := self.grown.get(number)) is not None:
            grad.add_(growth)
        if not self.roll.flags[number] & PRESENT:
            self.reduction.unused(number, grad)
        elif self.roll.in_step and not grad.is_sparse:
            self.versions[number] = compat.version(grad)

    def _repaired(self) -> bool:
        return self._repair is None or self._repair.finished

    def _dense_landed(self) -> bool:
        return bool(self.reduction.landed) and (not self.grown or self._repaired())

    def _has_arrived(self, number: int) -> bool:
        return self._exchanges[number].done if number in self._exchanges else self._repaired()

    def _expand(self, number: int) -> int:
        target, transport = self.targets.pop(number), self._transport
        if (task := self._exchanges.pop(number, None)) is None:
            assert self._repair is not None
            self._repair.collect([number])
        elif self.routes[number] == Route.ROWS:
            rows.average(task.parts, transport.topology, target, transport.scratch)
        else:
            factors.average(
                task.parts, transport.topology, target, transport.scratch, self._threads
            )
        return number

    def _read(self, mine: Remainder, table: Tensor) -> None:
        roll, specs = Roll(table, self._names), self.layout.specs
        for number, flags in enumerate(roll.flags):
            if flags & GREW:
                growth = mine.growth.get(number)
                self.grown[number] = specs[number].zeros() if growth is None else growth
        misfits = {}
        for number, route in self.routes.items():
            if not roll.flags[number] & PRESENT:
                continue
            fits, own = roll.fits(number, route), mine.routed.get(number)
            if fits and roll.all_have(number, SPARSE):
                target = specs[number].zeros(torch.sparse_coo)
            else:
                target = specs[number].zeros() if own is None else own.to_dense()
            self.targets[number] = target
            if fits:
                payload = mine.payloads.get(number)
                self._exchanges[number] = collectives.AllGatherBytes(
                    self._link, payload, roll.sizes(number)
                )
            else:
                misfits[number] = target
        if self._exchanges:
            collectives.start_gathers(
                self._link, [*self._exchanges.values()], self.layout.schedule.window
            )
        if exact := self.grown | misfits:
            work = planner.Workload(tuple(describe(number, specs[number]) for number in exact))
            plan = planner.first_plan(work, self._transport.topology.parties)
            self._repair = self._transport.reduce(self._transport.layout(plan.schedule, specs))
            self._repair.offer(exact.items())
        self.roll = roll
