"""Chooses slices and the one order in which all ranks transfer them. Pure: no torch, no clock.

It cuts the gradients in several ways, simulates steps with each, and takes the shortest.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gradwire.plan.schedule import Kind, Piece, Pieces, Schedule, Transfer, length, part_bounds
from gradwire.plan.simulation import Load, Network, Outcome, Pace, simulate

KIB, MIB = 2**10, 2**20
SLICE_BYTES = (128 * KIB, 256 * KIB, 512 * KIB, 1 * MIB, 2 * MIB, 4 * MIB, 8 * MIB)
# Packing copies a tensor in and out. Above this size, that costs more than a message.
_PACK_BYTES = 512 * KIB
# An inline plan loses all the wire time, so it is only tried where that is little: for a small
# model, for one of tiny tensors, or where the wire takes a small share of the computing time.
_INLINE_BYTES, _TINY_BYTES, _INLINE_SHARE = 8 * MIB, 32 * KIB, 0.2
# A coded slice's size, before coding. A part of it stays in the cache through the codec's passes.
_CODED_SLICE_BYTES = 2 * MIB
# A codec that leaves less than `_THIN` of the bytes makes messages so small that their number is
# the cost. Its slices grow up to `_MOST_GROWTH` times, as long as `_FEWEST_GROWN` slices remain.
_THIN, _MOST_GROWTH, _FEWEST_GROWN = 1 / 8, 4, 8
# More slices than this cost more to plan than they can gain.
_MOST_SLICES = 4096
# The window keeps the link busy for this long while a thread waits for a core, and no longer:
# the first layer's gradient and the norm queue behind whatever is in flight.
_WINDOW_SECONDS = 0.012
# A shortcut's hooks and messages take the processor as long as this many transfers.
_SHORTCUT_TRANSFERS = 3
# Its cost is certain. Some of the link time that it saves would have overlapped with computing,
# and the first steps, which time the link, make a fast one seem slower than it is.
_SURE_SHARE = 2 / 3


@dataclass(frozen=True)
class Gradient:
    """A tensor to average. `ready` counts from the first gradient of backward, and `needed`
    from the end of `step()`, both in seconds of computing. Tensors of one `kind` can be packed.
    A codec leaves `ratio` of its bytes.
    """

    index: int
    elements: int
    itemsize: int
    kind: str = ""
    ready: float = 0.0
    needed: float = 0.0
    ratio: float = 1.0

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


@dataclass(frozen=True)
class Shortcut:
    """Another route for a gradient: `sent` bytes over the busiest link, and `seconds` of work."""

    index: int
    sent: int
    seconds: float
    forced: bool = False


@dataclass(frozen=True)
class Workload:
    """`routed` gradients travel by their shortcuts. Under a codec, `block` is a block's length."""

    gradients: tuple[Gradient, ...]
    pace: Pace = field(default_factory=Pace)
    routed: tuple[tuple[Gradient, Shortcut], ...] = ()
    block: int = 0

    def taking(self, shortcuts: Iterable[Shortcut]) -> "Workload":
        taken = {shortcut.index: shortcut for shortcut in shortcuts}
        ordered = sorted(self.gradients, key=lambda g: (g.needed, g.index))
        routed = tuple((g, taken[g.index]) for g in ordered if g.index in taken)
        dense = tuple(gradient for gradient in self.gradients if gradient.index not in taken)
        return replace(self, gradients=dense, routed=routed)


@dataclass(frozen=True)
class Plan:
    """An inline plan sends everything when backward ends, and waits for it there.

    `seconds` is the predicted step at the measured pace, and `expected` the mean over its drifts.
    """

    schedule: Schedule
    slice_bytes: int
    inline: bool
    seconds: float
    expected: float


def first_plan(work: Workload, parties: int) -> Plan:
    """A plan that needs no measurement. It can fill a fast link, and so time any."""
    guess = Network(parties, 25e9 / 8, 1e-4, two_levels=True)
    if work.block:
        return coded_plan(work, guess, priority=True, inline=False)
    total = sum(gradient.nbytes for gradient in work.gradients)
    slice_bytes = max(2 * MIB, _most_in_flight(total) // 4, total // _MOST_SLICES)
    return sliced_plan(work, guess, slice_bytes, priority=True)


def pays(shortcut: Shortcut, gradient: Gradient, network: Network) -> bool:
    """Whether a shortcut's work, messages and wait for the roll call cost less than it saves."""
    saved = 2 * network.share(Kind.REDUCE) * gradient.nbytes - shortcut.sent
    cost = shortcut.seconds + network.latency + _SHORTCUT_TRANSFERS * network.overhead
    return cost < _SURE_SHARE * saved / network.bandwidth


def best_plan(work: Workload, network: Network, *, priority: bool) -> Plan:
    """The plan with the shortest expected step. Equal inputs give equal plans."""
    return min(candidates(work, network, priority=priority), key=lambda plan: plan.expected)


def candidates(work: Workload, network: Network, *, priority: bool) -> Iterator[Plan]:
    total = sum(gradient.nbytes for gradient in work.gradients)
    if work.block:
        for inline in (False, True) if total <= _INLINE_BYTES else (False,):
            yield coded_plan(work, network, priority=priority, inline=inline)
        return
    largest = min(_most_in_flight(total) // 2, SLICE_BYTES[-1])
    # The window sets the length of the queue, so slices far below it only add messages.
    smallest = min(largest // 2, max(total // _MOST_SLICES, _window(total, network) // 3))
    wire = 2 * network.share(Kind.REDUCE) * total / network.bandwidth
    brief = wire < _INLINE_SHARE * (work.pace.forward + work.pace.backward + work.pace.update)
    # Between two parties an all-reduce sends no more than a reduce and a gather, only sooner.
    for eager in (False, True) if network.parties == 2 else (False,):
        if total <= max(_INLINE_BYTES, _TINY_BYTES * len(work.gradients)) or brief:
            yield inline_plan(work, network, eager=eager)
        for slice_bytes in SLICE_BYTES:
            if smallest <= slice_bytes <= largest:
                yield sliced_plan(work, network, slice_bytes, priority=priority, eager=eager)


def inline_plan(work: Workload, network: Network, *, eager: bool = False) -> Plan:
    """Everything leaves when backward ends: one slice for each kind of tensor, if that is small."""
    total = sum(gradient.nbytes for gradient in work.gradients)
    end = work.pace.backward
    late = replace(work, gradients=tuple(replace(g, ready=end) for g in work.gradients))
    if total <= _INLINE_BYTES:
        slices, window = cut(late, 2 * _INLINE_BYTES, _INLINE_BYTES), total * network.parties
    else:
        window = _most_in_flight(total)
        slices = cut(late, min(window // 2, SLICE_BYTES[-1]))
    loads = [
        replace(load, first=_first(load.nbytes, network, eager))
        for load in _loads(late, slices, priority=False)
    ]
    order, *times = _simulate(work, loads, network, window, priority=False, guards=0)
    return Plan(Schedule(slices, order, window), total, True, *times)


def sliced_plan(
    work: Workload, network: Network, slice_bytes: int, *, priority: bool, eager: bool = False
) -> Plan:
    slices = cut(work, slice_bytes)
    loads = [
        replace(load, first=_first(load.nbytes, network, eager))
        for load in _loads(work, slices, priority)
    ]
    if priority and loads and _worth_a_hop(loads[-1].nbytes, network):
        loads[-1] = replace(loads[-1], first=Kind.ALL_REDUCE)
    window = max(2 * slice_bytes, _window(sum(load.nbytes for load in loads), network))
    guards = len(work.gradients)
    order, *times = _simulate(work, loads, network, window, priority=priority, guards=guards)
    return Plan(Schedule(slices, order, window), slice_bytes, False, *times)


def coded_plan(work: Workload, network: Network, *, priority: bool, inline: bool) -> Plan:
    """A slice's owner rounds its sum, so slices follow from the tensors alone.

    Each has a reduce and a gather. Only their order is tuned, which changes no result.
    """
    timeless = tuple(replace(gradient, ready=0.0) for gradient in work.gradients)
    total = sum(gradient.nbytes for gradient in timeless)
    usual = max(_CODED_SLICE_BYTES * max(1, network.parties // 2), total // _MOST_SLICES)
    thin = sum(gradient.nbytes for gradient in timeless if gradient.ratio < _THIN)
    growth = max(1, min(_MOST_GROWTH, thin // (_FEWEST_GROWN * usual)))
    slice_bytes, pack_bytes = growth * usual, _PACK_BYTES * min(2, growth)
    slices = cut(Workload(timeless, block=work.block), slice_bytes, pack_bytes)
    loads = _loads(work, slices, priority and not inline)
    if inline:
        loads = [replace(load, ready=work.pace.backward) for load in loads]
    largest = max((load.nbytes for load in loads), default=0)
    window = max(2 * largest, _window(sum(load.nbytes for load in loads), network))
    guards = 0 if inline else len(work.gradients)
    order, *times = _simulate(work, loads, network, window, priority=priority, guards=guards)
    return Plan(Schedule(slices, order, window), slice_bytes, inline, *times)


def _loads(work: Workload, slices: Sequence[Pieces], priority: bool) -> list[Load]:
    by_index = {gradient.index: gradient for gradient in work.gradients}
    loads = []
    for pieces in slices:
        members = [by_index[piece.tensor] for piece in pieces]
        nbytes = round(members[0].itemsize * members[0].ratio * length(pieces))
        ready = max(g.ready for g in members)
        needed = min(g.needed for g in members) if priority else 0.0
        loads.append(Load(nbytes, ready, needed, len(pieces) > 1, Kind.REDUCE))
    return loads


def _simulate(
    work: Workload,
    loads: Sequence[Load],
    network: Network,
    window: int,
    *,
    priority: bool,
    guards: int,
) -> Outcome:
    """The order of the slices' transfers, and the step's time with the routed gradients too."""
    places = sorted(range(len(loads)), key=lambda index: loads[index].ready)
    pace, everything = work.pace, [loads[index] for index in places]
    for gradient, shortcut in work.routed:
        nbytes, needed = shortcut.sent // (network.parties - 1), gradient.needed * priority
        everything.append(
            Load(nbytes, pace.backward + network.latency, needed, False, Kind.ALL_REDUCE)
        )
        pace = replace(pace, update=pace.update + shortcut.seconds)
    outcome = simulate(everything, pace, network, window, priority=priority, guards=guards)
    order = tuple(Transfer(kind, places[at]) for kind, at in outcome.order if at < len(places))
    return outcome._replace(order=order)


def cut(work: Workload, slice_bytes: int, pack_bytes: int = _PACK_BYTES) -> tuple[Pieces, ...]:
    """Cut large tensors and pack small ones, in the order in which the slices become ready."""
    slices: list[Pieces] = []
    packs: dict[str, list[Gradient]] = {}
    filled: dict[str, int] = {}
    block = work.block or 1

    def close(kind: str) -> None:
        members = packs.pop(kind)
        step = block if len(members) > 1 else 1
        slices.append(tuple(Piece(g.index, 0, g.elements + -g.elements % step) for g in members))
        del filled[kind]

    for gradient in sorted(work.gradients, key=lambda g: (g.ready, -g.index)):
        kind = gradient.kind
        if gradient.nbytes > min(slice_bytes // 2, pack_bytes):
            count = -(-gradient.nbytes // slice_bytes)
            ends = part_bounds(gradient.elements, count, block)
            slices += [(Piece(gradient.index, *ends[at : at + 2]),) for at in range(count)]
            continue
        # A pack waits for its last gradient and holds up its first reader, so it stays brief.
        if kind in packs and (
            filled[kind] + gradient.nbytes > slice_bytes
            or gradient.ready - packs[kind][0].ready > max(work.pace.backward / 8, 1e-3)
        ):
            close(kind)
        packs.setdefault(kind, []).append(gradient)
        filled[kind] = filled.get(kind, 0) + gradient.nbytes
    for kind in list(packs):
        close(kind)
    ready = {gradient.index: gradient.ready for gradient in work.gradients}
    return tuple(sorted(slices, key=lambda pieces: max(ready[p.tensor] for p in pieces)))


def _window(total: int, network: Network) -> int:
    covered = network.bandwidth * (_WINDOW_SECONDS + 2 * network.latency)
    return min(int(covered / network.share(Kind.REDUCE)), _most_in_flight(total))


def _most_in_flight(total: int) -> int:
    """Receives are posted for two windows, which must stay small beside the gradients."""
    return min(max(4 * MIB, total // 6), 32 * MIB)


def _worth_a_hop(nbytes: int, network: Network) -> bool:
    """Whether to all-reduce the last slice, which forward would await through two full queues."""
    further = nbytes * (network.share(Kind.ALL_REDUCE) - 2 * network.share(Kind.REDUCE))
    return further < network.bandwidth * _WINDOW_SECONDS / 2 and not network.two_levels


def _first(nbytes: int, network: Network, eager: bool) -> Kind:
    """An all-reduce, if one transfer less is worth a larger sum and, unless `eager`, more bytes."""
    further = nbytes * (network.share(Kind.ALL_REDUCE) - network.share(Kind.REDUCE))
    cost = network.summing(Kind.ALL_REDUCE, nbytes) - network.summing(Kind.REDUCE, nbytes)
    cost += 0.0 if eager else further / network.bandwidth
    return Kind.ALL_REDUCE if cost < network.overhead and not network.two_levels else Kind.REDUCE
