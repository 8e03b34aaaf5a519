"""Chooses slices and the one order in which all ranks transfer them. Pure: no torch, no clock.

The link is one resource that carries a transfer at a time. Pushes go first, in the order in
which backward makes their gradients, because clipping waits for all of them. Pulls fill the
link's idle time and then follow, those that the next forward needs soonest going first. The
same simulation predicts the step time, which picks among slice sizes.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradwire.wire.schedule import Kind, Piece, Schedule, Slice, Transfer

KIB, MIB = 2**10, 2**20
SLICE_BYTES = (128 * KIB, 256 * KIB, 512 * KIB, 1 * MIB, 2 * MIB, 4 * MIB, 8 * MIB)
# Packing copies a tensor in and out. Above this size, that costs more than a message.
_PACK_BYTES = 512 * KIB
_INLINE_BYTES = 8 * MIB
# More slices than this cost more to plan than they can gain.
_MOST_SLICES = 4096

# Processor time, from profiles on a 2 GHz Xeon. Only their order of magnitude matters.
_SECONDS_A_TRANSFER = 100e-6
_SECONDS_A_PEER = 60e-6
_SECONDS_A_GUARD = 30e-6
_SECONDS_A_COPIED_BYTE = 0.25e-9


@dataclass(frozen=True)
class Gradient:
    """A tensor to average. `ready` counts from the first gradient of backward, and `needed`
    from the end of `step()`, both in seconds of computing. Tensors of one `kind` can be packed.
    """

    number: int
    elements: int
    itemsize: int
    kind: str = ""
    ready: float = 0.0
    needed: float = 0.0

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


@dataclass(frozen=True)
class Workload:
    """`backward` ends at the last gradient; `forward` lasts from `step()` to the next first one.

    `update` is the optimizer's time for all gradients, and `clipped` puts a barrier before it.
    """

    gradients: tuple[Gradient, ...]
    backward: float = 0.0
    forward: float = 0.0
    update: float = 0.0
    clipped: bool = False


@dataclass(frozen=True)
class Network:
    """`parties` exchange each slice, each with `bandwidth` bytes a second of its own."""

    parties: int
    bandwidth: float
    latency: float
    two_levels: bool = False


@dataclass(frozen=True)
class Plan:
    """An inline plan sends everything when backward ends, and waits for it there."""

    schedule: Schedule
    slice_bytes: int
    inline: bool
    seconds: float


@dataclass(frozen=True)
class _Load:
    nbytes: int
    ready: float
    needed: float
    packed: bool


def first_plan(work: Workload, parties: int) -> Plan:
    """A plan that needs no measurement. It assumes gigabit Ethernet, and never swaps."""
    guess = Network(parties, 125e6, 1e-4, two_levels=True)
    total = sum(gradient.nbytes for gradient in work.gradients)
    return sliced_plan(work, guess, max(2 * MIB, total // _MOST_SLICES), priority=True)


def best_plan(work: Workload, network: Network, *, priority: bool) -> Plan:
    """The plan with the shortest predicted step. Equal inputs give equal plans."""
    return min(candidates(work, network, priority=priority), key=lambda plan: plan.seconds)


def candidates(work: Workload, network: Network, *, priority: bool) -> Iterator[Plan]:
    total = sum(gradient.nbytes for gradient in work.gradients)
    if total <= _INLINE_BYTES:
        yield inline_plan(work, network)
    smallest = min(SLICE_BYTES[-1], total // _MOST_SLICES)
    for slice_bytes in SLICE_BYTES:
        if slice_bytes >= smallest:
            yield sliced_plan(work, network, slice_bytes, priority=priority)


def inline_plan(work: Workload, network: Network) -> Plan:
    """One all-reduce for each kind of tensor."""
    groups: dict[str, list[Gradient]] = {}
    for gradient in work.gradients:
        groups.setdefault(gradient.kind, []).append(gradient)
    slices = [tuple(Piece(g.number, 0, g.elements) for g in group) for group in groups.values()]
    loads = [_Load(sum(g.nbytes for g in gs), work.backward, 0.0, True) for gs in groups.values()]
    order, seconds = _simulate(loads, work, network, priority=False, barrier=False)
    total = sum(load.nbytes for load in loads)
    return Plan(Schedule(tuple(slices), order, total), total, True, seconds)


def sliced_plan(work: Workload, network: Network, slice_bytes: int, *, priority: bool) -> Plan:
    slices = cut(work, slice_bytes)
    by_number = {gradient.number: gradient for gradient in work.gradients}
    loads = []
    for pieces in slices:
        members = [by_number[piece.tensor] for piece in pieces]
        nbytes = members[0].itemsize * sum(piece.stop - piece.start for piece in pieces)
        needed = min(g.needed for g in members) if priority else 0.0
        loads.append(_Load(nbytes, max(g.ready for g in members), needed, len(pieces) > 1))
    order, seconds = _simulate(loads, work, network, priority=priority, barrier=work.clipped)
    # Enough to keep the link busy while a thread waits for a core, and no more: a deep queue
    # delays the small messages that clipping waits for.
    window = max(3 * slice_bytes, min(int(network.bandwidth * 0.02), 16 * MIB))
    seconds += _SECONDS_A_GUARD * len(work.gradients)
    return Plan(Schedule(slices, order, window), slice_bytes, False, seconds)


def cut(work: Workload, slice_bytes: int) -> tuple[Slice, ...]:
    """Cut large tensors and pack small ones, in the order in which the slices become ready."""
    slices: list[Slice] = []
    packs: dict[str, list[Gradient]] = {}
    filled: dict[str, int] = {}

    def close(kind: str) -> None:
        slices.append(tuple(Piece(g.number, 0, g.elements) for g in packs.pop(kind)))
        del filled[kind]

    for gradient in sorted(work.gradients, key=lambda g: (g.ready, -g.number)):
        kind = gradient.kind
        if gradient.nbytes > min(slice_bytes // 2, _PACK_BYTES):
            count = -(-gradient.nbytes // slice_bytes)
            ends = [gradient.elements * part // count for part in range(count + 1)]
            slices += [(Piece(gradient.number, *ends[at : at + 2]),) for at in range(count)]
            continue
        # A pack waits for its last gradient and holds up its first reader, so it stays brief.
        if kind in packs and (
            filled[kind] + gradient.nbytes > slice_bytes
            or gradient.ready - packs[kind][0].ready > max(work.backward / 8, 1e-3)
        ):
            close(kind)
        packs.setdefault(kind, []).append(gradient)
        filled[kind] = filled.get(kind, 0) + gradient.nbytes
    for kind in list(packs):
        close(kind)
    ready = {gradient.number: gradient.ready for gradient in work.gradients}
    return tuple(sorted(slices, key=lambda pieces: max(ready[p.tensor] for p in pieces)))


def _simulate(
    loads: Sequence[_Load], work: Workload, network: Network, *, priority: bool, barrier: bool
) -> tuple[tuple[Transfer, ...], float]:
    """The order of transfers for slices in order of readiness, and the step time that it gives."""
    parties = network.parties
    overhead = _SECONDS_A_TRANSFER + _SECONDS_A_PEER * (parties - 1)
    order: list[Transfer] = []
    landed = [0.0] * len(loads)
    summing: list[tuple[float, int]] = []
    summed: list[tuple[float, int]] = []
    now = pushed_at = 0.0
    pushed = 0
    while pushed < len(loads) or summing or summed:
        while summing and summing[0][0] <= now:
            index = heapq.heappop(summing)[1]
            heapq.heappush(summed, (loads[index].needed, index))
        can_push = pushed < len(loads) and loads[pushed].ready <= now
        if can_push and (priority or not summed):
            index, pushed = pushed, pushed + 1
            kind = Kind.SWAP if _swaps(loads[index], network, overhead) else Kind.PUSH
        elif summed:
            index, kind = heapq.heappop(summed)[1], Kind.PULL
        else:
            times = [summing[0][0]] if summing else []
            now = min(times + [load.ready for load in loads[pushed : pushed + 1]])
            continue
        order.append(Transfer(kind, index))
        share = parties - 1 if kind == Kind.SWAP else (parties - 1) / parties
        now += max(overhead, loads[index].nbytes * share / network.bandwidth)
        landed[index] = now + network.latency
        if kind != Kind.PULL:
            pushed_at = landed[index]
        if kind == Kind.PUSH:
            heapq.heappush(summing, (landed[index], index))

    total = max(1, sum(load.nbytes for load in loads))
    clock = max(work.backward, pushed_at + network.latency if barrier else 0.0)
    computed = 0.0
    for index in sorted(range(len(loads)), key=lambda i: (loads[i].needed, landed[i])):
        needed = min(loads[index].needed, work.forward)
        clock = max(clock + needed - computed, landed[index])
        clock += work.update * loads[index].nbytes / total
        computed = needed
    copied = 2 * sum(load.nbytes for load in loads if load.packed)
    costs = overhead * len(order) + _SECONDS_A_COPIED_BYTE * copied
    return tuple(order), clock + work.forward - computed + costs


def _swaps(load: _Load, network: Network, overhead: float) -> bool:
    """Whether saving a hop is worth the further bytes, and summing the whole slice."""
    parties = network.parties
    further = load.nbytes * (parties - 1) * (1 - 2 / parties)
    summing = load.nbytes * (parties - 1) * _SECONDS_A_COPIED_BYTE
    return not network.two_levels and further / network.bandwidth + summing < overhead
