"""Predicts a step's memory under a policy, from a trace.

The real ledger and replayer run on blocks that only have a size, so what is kept and what a replay
holds are exact. Gradients and the loss are estimates, as is scratch space that was not measured.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gradwire.memory.ledger import Ledger, Policy
from gradwire.memory.replay import Claim, Kind, Node, Replayer
from gradwire.memory.trace import Event, Trace

#: A loss outside the model is taken to need this many more tensors like the model's output.
_LOSS_COPIES = 3
#: Room for what the simulation does not see.
_MARGIN = 1.05
#: About this much arithmetic takes as long as moving one byte, and a call as long as this many.
_FLOPS_A_BYTE, _BYTES_A_CALL = 8, 200_000


@dataclass(frozen=True, kw_only=True)
class Forecast:
    #: None is plain training.
    policy: Policy | None
    peak: int
    #: The bytes held for backward when forward ends.
    kept: int
    #: The time that replays take, in no particular unit.
    effort: float
    #: The arithmetic of the matmuls and convolutions that are replayed.
    flops: int
    #: How much it uses of each of a policy's quotas, by name.
    used: dict[str, int]
    #: The count and the bytes of the saved values that are dropped, by the operator that made them.
    dropped: dict[str, tuple[int, int]]


class _Meter:
    def __init__(self) -> None:
        self.now = self.peak = 0
        self.effort = 0.0
        self.flops = 0

    def touch(self, nbytes: int) -> None:
        self.peak = max(self.peak, self.now + nbytes)


class _Block:
    __slots__ = ("__weakref__", "_meter", "_nbytes")

    def __init__(self, nbytes: int, meter: _Meter | None) -> None:
        """With no meter it was there before the step, as weights are."""
        self._nbytes, self._meter = nbytes, meter
        if meter is not None:
            meter.touch(nbytes)
            meter.now += nbytes

    def nbytes(self) -> int:
        return self._nbytes

    def __del__(self) -> None:
        if self._meter is not None:
            self._meter.now -= self._nbytes


@dataclass
class _Step:
    kind: Kind
    sizes: list[int]
    scratch: int
    meter: _Meter

    def run(self, inputs: Sequence[_Block]) -> list[_Block]:
        moved = sum(self.sizes) + sum(each.nbytes() for each in inputs)
        self.meter.effort += _BYTES_A_CALL + moved + self.kind.flops / _FLOPS_A_BYTE
        self.meter.flops += self.kind.flops
        if self.kind.overwrites:
            return [inputs[0]]
        outputs = [_Block(size, self.meter) for size in self.sizes]
        self.meter.touch(self.scratch)
        return outputs


class Simulation:
    def __init__(self, trace: Trace) -> None:
        self._trace, events = trace, trace.events
        self._made = {number for event in events for number in event.made}
        last: dict[int, int] = {}
        #: The first event to give each storage a gradient. Backward reaches it last.
        self._first: dict[int, int] = {}
        for at, event in enumerate(events):
            for number in (*event.reads, *event.writes, *event.made, *event.saves):
                last[number] = at
            for number, _ in event.gradients:
                self._first.setdefault(number, at)
        #: The storages that the model's own code lets go of after each event.
        self._ends: dict[int, list[int]] = defaultdict(list)
        for number in self._made - trace.in_use:
            # A variable can outlive its last use, as a skip connection does.
            self._ends[max(trace.freed.get(number, 0), last[number])].append(number)

    def run(self, policy: Policy | None) -> Forecast:
        meter = _Meter()

        def copy(block: _Block) -> _Block:
            return _Block(block.nbytes(), meter)

        blocks = {
            number: _Block(size, None)
            for number, size in enumerate(self._trace.sizes)
            if number not in self._made
        }
        book = Ledger(policy or Policy(quota=0), copy)
        claims = self._forward(blocks, book, meter)
        dropped = self._dropped(claims)
        kept = meter.now
        self._backward(claims, Replayer(copy), meter)
        peak = int(meter.peak * _MARGIN)
        return Forecast(
            policy=policy,
            peak=peak,
            kept=kept,
            effort=meter.effort,
            flops=meter.flops,
            used={"quota": book.spent, "quick": book.quick},
            dropped=dropped,
        )

    def _forward(
        self, blocks: dict[int, _Block], book: Ledger, meter: _Meter
    ) -> list[list[tuple[int, Claim]]]:
        trace, sizes = self._trace, self._trace.sizes
        claims = []
        for at, event in enumerate(trace.events):
            before = {number: book.value(blocks[number]) for number in event.writes}
            deriving = any(kind.overwrites for kind, _, _ in event.recipes)
            for number in event.writes:
                book.write(blocks[number], deriving=deriving)
            blocks |= {number: _Block(sizes[number], meter) for number in event.made}
            meter.touch(event.scratch.forward)
            for kind, inputs, outputs in event.recipes:
                made = [0 if each is None else sizes[each] for each in outputs]
                step = _Step(kind, made, event.scratch.forward, meter)
                values = [before.get(each) or book.value(blocks[each]) for each in inputs]
                book.derive(step, values, [None if n is None else blocks[n] for n in outputs])
            claims.append([(number, _save(book, blocks[number])) for number in event.saves])
            for number in self._ends.get(at, ()):
                del blocks[number]
        in_use = {id(block) for block in blocks.values()}
        book.seal(lambda block: id(block) in in_use)
        book.close()
        return claims

    def _dropped(self, claims: list[list[tuple[int, Claim]]]) -> dict[str, tuple[int, int]]:
        counts: Counter[str] = Counter()
        nbytes: Counter[str] = Counter()
        for number, claim in dict(pair for saved in claims for pair in saved).items():
            if (node := claim.node).step is not None:
                counts[name := _label(node)] += 1
                nbytes[name] += self._trace.sizes[number]
        return {name: (counts[name], size) for name, size in nbytes.most_common()}

    def _backward(
        self, claims: list[list[tuple[int, Claim]]], replayer: Replayer, meter: _Meter
    ) -> None:
        trace = self._trace
        # A scalar among the outputs is taken to be the loss.
        scalar = any(nbytes <= 8 for nbytes in trace.returned.values())
        starts = {} if scalar else trace.returned
        meter.touch(_LOSS_COPIES * max(starts.values(), default=0))
        gradients = {number: _Block(nbytes, meter) for number, nbytes in starts.items()}
        for at in reversed(range(1, len(trace.events))):
            event = trace.events[at]
            # An operator's inputs are saved just before it, and its results just after.
            results = {*event.made, *event.writes}
            claims[at] = [pair for pair in claims[at] if pair[0] in results]
            _fetch(replayer, [pair for pair in claims[at - 1] if pair[0] in event.reads])
            _fetch(replayer, claims[at])
            self._differentiate(event, gradients, meter)
            for number in event.made:
                gradients.pop(number, None)
            for number, _ in event.gradients:
                if number not in self._made and self._first[number] == at:
                    gradients.pop(number, None)
            claims[at] = []

    def _differentiate(self, event: Event, gradients: dict[int, _Block], meter: _Meter) -> None:
        sizes = self._trace.sizes
        results = [gradients[n] for n in (*event.made, *event.writes) if n in gradients]
        fresh = []
        for number, nbytes in event.gradients:
            if event.name in ("add", "add_") and results and results[0].nbytes() == sizes[number]:
                # A sum passes its gradient on as it is, and only adding it to another takes room.
                meter.touch(nbytes if number in gradients else 0)
                gradients.setdefault(number, results[0])
                continue
            fresh.append(_Block(nbytes, meter))
            if number not in gradients:
                # Weights may be slices of one flat storage.
                whole = sizes[number] > nbytes and number in self._made
                gradients[number] = _Block(sizes[number], meter) if whole else fresh[-1]
        if fresh:
            meter.touch(event.scratch.backward)


def _save(book: Ledger, block: _Block) -> Claim:
    if block.nbytes() >= book.policy.smallest:
        return book.save(block)
    node = Node(0)
    node.keep(block)
    return Claim(node)


def _fetch(replayer: Replayer, claims: list[tuple[int, Claim]]) -> None:
    for _, claim in claims:
        replayer.fetch(claim.node, again=False)


def _label(node: Node) -> str:
    """The operator that made a value. Scaling a mask in place leaves it a mask."""
    assert node.step is not None
    kind = node.step.kind
    first = node.inputs[0].step if kind.overwrites else None
    return first.kind.name if first and first.kind.name == "dropout mask" else kind.name
