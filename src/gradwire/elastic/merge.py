"""Gives all ranks of a new generation one state, by sending each rank what it lacks.

The state is the furthest base of any rank that has been in every generation, with all results that
such ranks have of its step. A rank changes nothing until all that it lacks has arrived. So after a
fault in the middle, it has either its former state or the merged one.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from gradwire import compat, signals
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.link import Link
from gradwire.elastic.journal import Commit, Journal
from gradwire.engine.snapshot import Snapshot
from gradwire.errors import GradwireError
from gradwire.health import checksums

#: What can travel: the base's "state", its "weight"s, "result"s and "settings"; and an index.
Item = tuple[str, int]
_WHAT = "taken part in the change of ranks"


@dataclass(frozen=True)
class Holdings:
    """What one rank has. The checksums also catch a change that a script made on its own."""

    updates: int
    number: int
    weights: list[int]
    frozen: list[bool]
    results: list[int | None]
    settings: list[int]
    #: Whether hosts take local steps, so that no two states can be mixed.
    apart: bool = False


@dataclass(frozen=True)
class MergePlan:
    #: The rank that has each item, and the items that each rank lacks.
    sources: dict[Item, int]
    lacking: list[list[Item]]


def plan(ranks: Sequence[Holdings | None]) -> MergePlan:
    """None stands for a rank whose state must not be used."""
    held = {rank: each for rank, each in enumerate(ranks) if each is not None}
    if not held:
        raise GradwireError(
            "All ranks that had the job's state were lost before they could pass it on.\n"
            "Start all ranks again from the latest checkpoint."
        )
    first = max(held, key=lambda rank: (held[rank].updates, held[rank].number, -rank))
    best = held[first]
    held = {first: best} if best.apart else held
    sources = {("state", 0): first} | {("weight", at): first for at in range(len(best.weights))}
    for rank, each in held.items():
        items = [("result", at) for at, found in enumerate(each.results) if found is not None]
        for item in items + [("settings", number) for number in each.settings]:
            if each.updates == best.updates:
                sources.setdefault(item, rank)

    def has(rank: int, item: Item) -> bool:
        (kind, at), mine = item, held.get(rank)
        if mine is None or kind in ("state", "settings"):
            return rank == sources[item]
        if mine.updates == best.updates and kind == "result":
            return mine.results[at] == held[sources[item]].results[at]
        if mine.updates == best.updates or (
            kind == "weight" and best.frozen[at] and mine.frozen[at]
        ):
            return mine.weights[at] == best.weights[at]
        # A rank that is one update behind has results where the others have their base.
        behind = mine.updates + 1 == best.updates
        return behind and kind == "weight" and mine.results[at] == best.weights[at]

    lacking = [[item for item in sources if not has(rank, item)] for rank in range(len(ranks))]
    return MergePlan(sources, lacking)


def merge(journal: Journal, link: Link | None, *, holds: bool, done: Callable[[], None]) -> None:
    """This is a collective call. `holds` says that this rank's state may be used.

    It calls `done` in the moment when this rank has the merged state.
    """
    if link is None:
        plan([_holdings(journal) if holds else None])
        return done()
    mine = asdict(_holdings(journal)) if holds else None
    ranks = [each and Holdings(**each) for each in collectives.all_gather_json(link, mine, _WHAT)]
    moves = plan(ranks)
    with compat.plain_modes():
        arrived = _exchange(journal, link, moves)
    best = ranks[moves.sources["state", 0]]
    with signals.Hold():
        behind = journal.base.updates < best.updates
        with compat.plain_modes():
            for index in range(len(journal.params)):
                own = journal.results.get(index) if behind else None
                if (snapshot := arrived.pop(("weight", index), own)) is not None:
                    journal.load_tensor(index, snapshot)
        merged = {
            item: arrived.get(item) or _item(journal, item)
            for item in moves.sources
            if item[0] != "weight"
        }
        journal.load(
            Commit(best.number, best.updates, merged["state", 0]),
            {at: each for (kind, at), each in merged.items() if kind == "result"},
            {at: each for (kind, at), each in merged.items() if kind == "settings"},
        )
        done()
    return None


def _holdings(journal: Journal) -> Holdings:
    with compat.plain_modes():
        weights = checksums.of_each(journal.params)
        sums = checksums.of_each([result.tensors[0] for result in journal.results.values()])
    results = dict(zip(journal.results, sums, strict=True))
    return Holdings(
        updates=journal.base.updates,
        number=journal.base.number,
        weights=weights,
        frozen=[not param.requires_grad for param in journal.params],
        results=[results.get(index) for index in range(len(weights))],
        settings=list(journal.settings),
        apart=any(each.options.local for each in journal.strategies),
    )


def _item(journal: Journal, item: Item) -> Snapshot:
    kind, index = item
    if kind == "weight":
        return journal.tensor(index, lambda tensor: tensor)
    if kind == "state":
        return journal.base.state
    return (journal.results if kind == "result" else journal.settings)[index]


def _exchange(journal: Journal, link: Link, moves: MergePlan) -> dict[Item, Snapshot]:
    wanted = sorted({item for items in moves.lacking for item in items})
    offered = {item: _item(journal, item) for item in wanted if moves.sources[item] == link.rank}
    outlines = [[*item, each.outline()] for item, each in offered.items()]
    lacking = set(moves.lacking[link.rank])
    arrived = {
        (kind, index): Snapshot.empty(outline)
        for theirs in collectives.all_gather_json(link, outlines, _WHAT)
        for kind, index, outline in theirs
        if (kind, index) in lacking
    }
    parts, messages = {item: each.parts() for item, each in (offered | arrived).items()}, []
    with link.reporting():
        for rank, item in (
            (rank, item) for rank, items in enumerate(moves.lacking) for item in items
        ):
            if (source := moves.sources[item]) == link.rank:
                messages += [link.data.send(part, rank, Tag.STATE) for part in parts[item]]
            elif rank == link.rank:
                messages += [link.data.receive(part, source, Tag.STATE) for part in parts[item]]
    collectives.finish(link, messages, Tag.STATE, _WHAT)
    return arrived
