"""How the ranks agree on each generation. It uses neither a clock nor a network.

Each rank publishes a `Note`. From the notes that it can read, it finds its side: the ranks that all
hear each other, taken in order of seniority. The first of a side proposes it as the next
generation, which is formed once all of its members have accepted it.

Two generations never train at once, since a rank accepts only one that has a majority of the last.
A rank may not know whether a roster that it accepted was formed, so it asks for a majority of each
of those too. This is dynamic voting (Yeger Lotem, Keidar and Dolev, 1997). Half is a majority if it
has the most senior rank.

A rank that was seen to die is not counted, so that one of two can go on. That rests on a lease: a
rank leaves another out only after its note has shown so for `lease` seconds. So a rank that dies
within that time of a note which had this one on its side has not helped to form a rival.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Roster:
    """The members of a generation, as tokens in the order of their ranks."""

    job: str
    name: str
    number: int
    members: tuple[str, ...]
    #: The number of the generation that it follows, or 0 if it begins the job.
    follows: int
    #: The ranks that any member has seen die.
    dead: tuple[str, ...]

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        lists = {name: tuple(fields[name]) for name in ("members", "dead")}
        return cls(**{**fields, **lists})

    def outvotes(self, earlier: "Roster") -> bool:
        """Whether it has a majority of the members of `earlier` that may be alive."""
        voters = [token for token in earlier.members if token not in self.dead]
        votes = 2 * sum(token in self.members for token in voters)
        return votes > len(voters) or (votes == len(voters) > 0 and voters[0] in self.members)


@dataclass(frozen=True, kw_only=True)
class Note:
    """What a rank tells the others."""

    #: A rank that is left out takes a new one, and comes back as a newcomer.
    token: str
    #: RANK and WORLD_SIZE, as the process was started.
    seat: int
    seats: int
    #: The epoch and the position that it loaded. The job begins from the furthest.
    progress: tuple[int, ...] = ()
    #: The last generation that it knows was formed, and the rosters that it has accepted since.
    formed: Roster | None = None
    accepted: tuple[Roster, ...] = ()
    #: Whether it trains in `formed`; waits for a generation; has not stopped training in time.
    running: bool = False
    ready: bool = False
    late: bool = False
    hears: tuple[str, ...] = ()
    side: tuple[str, ...] = ()
    seen_to_die: tuple[str, ...] = ()

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        plain: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()
        }
        plain["formed"] = plain["formed"] and Roster.parse(plain["formed"])
        plain["accepted"] = tuple(map(Roster.parse, plain["accepted"]))
        return cls(**plain)

    def fields(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def rosters(self) -> tuple[Roster, ...]:
        return (self.formed, *self.accepted) if self.formed else self.accepted

    @property
    def highest(self) -> int:
        return self.rosters[-1].number if self.rosters else 0

    def backs(self, token: str) -> bool:
        """Whether this rank is bound by its lease not to leave `token` out."""
        listed = all(token in roster.members for roster in self.rosters)
        return bool(self.rosters) and listed and token in self.side


@dataclass
class View:
    """What a rank has learnt of the others."""

    #: The notes of those that have answered lately.
    notes: dict[str, Note] = field(default_factory=dict)
    #: Those whose hosts say that they are gone, and those of them that went within the lease.
    gone: Collection[str] = ()
    seen_to_die: Collection[str] = ()


def new_token() -> str:
    return secrets.token_hex(6)


class Agreement:
    """One rank's part. `note` must be published after each call. A generation has `least` ranks."""

    def __init__(self, note: Note, *, least: int, lease: float) -> None:
        self.note, self._least, self._lease = note, least, lease
        #: Why the last generation ended, and why no next one has been formed.
        self.ending = self.obstacle = ""
        #: Whether no next one can be, since all that it lacks are gone.
        self.hopeless = False
        #: Whether this rank should end the generation, as its rank 0, so that another can join.
        self.admits = False
        #: The token that this rank had when it began the job from its own state, if it did.
        self.founder: str | None = None
        self._off_side: dict[str, float] = {}

    def stop(self, reason: str) -> None:
        """Leave the running generation."""
        if self.note.running:
            self.note, self.ending = replace(self.note, running=False), reason

    def advance(self, view: View, now: float) -> None:
        self._learn(view.notes.values())
        self.admits = False
        me, latest = self.note, _latest(self.note, view.notes.values())
        notes = {t: n for t, n in view.notes.items() if _same_job(n, latest) and not n.late}
        known = {token for roster in me.rosters for token in roster.members}
        dead = known.intersection((*me.seen_to_die, *view.seen_to_die))
        me = notes[me.token] = replace(
            me, hears=tuple(sorted(notes)), seen_to_die=tuple(sorted(dead))
        )
        self.note = notes[me.token] = replace(me, side=_side(notes, latest))
        self._off_side = {t: self._off_side.get(t, now) for t in known - set(self.note.side)}
        out = {t for t, at in self._off_side.items() if t in view.gone or now - at >= self._lease}
        if self.note.running:
            if reason := self._why_over(notes, view, out):
                self.stop(reason)
        elif self.note.ready:
            self._negotiate(notes, latest, view, leased=out != self._off_side.keys())
            self._learn(view.notes.values())

    def _learn(self, others: Collection[Note]) -> None:
        """Take in which generations have been formed, with this rank or without it."""
        me = self.note
        for at, roster in reversed(list(enumerate(me.accepted))):
            signed = {me.token} | {note.token for note in others if roster in note.rosters}
            if signed.issuperset(roster.members) or any(roster == note.formed for note in others):
                starts = me.ready and roster is me.accepted[-1]
                me = replace(me, formed=roster, accepted=me.accepted[at + 1 :], running=starts)
                self.note = me = replace(me, ready=me.ready and not starts)
                if not roster.follows and roster.members[0] == me.token:
                    self.founder = me.token
                break
        latest = _latest(me, others)
        if latest is None or not me.rosters or me.token in latest.members:
            return
        if latest.number > max(roster.follows for roster in me.rosters):
            self.stop("The other ranks went on without this one.")
            new = Note(token=new_token(), seat=me.seat, seats=me.seats, ready=me.ready)
            self.note = replace(new, late=me.late)

    def _why_over(self, notes: Mapping[str, Note], view: View, out: Collection[str]) -> str | None:
        me, roster = self.note, self.note.formed
        assert roster is not None
        ranks = list(enumerate(roster.members))
        for rank, token in ranks:
            if token in view.gone:
                return f"Rank {rank} is gone."
        for rank, token in ranks:
            if token in out:
                return f"Rank {rank} does not answer."
        for rank, token in ranks:
            note = notes.get(token, me)
            if note.highest > roster.number or (note.formed == roster and not note.running):
                return f"Rank {rank} has stopped training."
        coming = any(notes[token].ready for token in me.side if token not in roster.members)
        self.admits = coming and me.token == roster.members[0]
        return None

    def _negotiate(
        self, notes: Mapping[str, Note], latest: Roster | None, view: View, *, leased: bool
    ) -> None:
        me, follows = self.note, latest.number if latest else 0
        side = [notes[token] for token in me.side]
        wanted = Roster(
            job=latest.job if latest else new_token(),
            name=new_token(),
            number=1 + max(follows, *(note.highest for note in side), 0),
            members=me.side,
            follows=follows,
            dead=tuple(sorted({token for note in side for token in note.seen_to_die})),
        )
        self.obstacle = self._obstacle(wanted, side)
        lacking = () if latest is None or wanted.outvotes(latest) else latest.members
        self.hopeless = bool(lacking) and all(t in me.side or t in view.gone for t in lacking)
        if self.obstacle or leased:
            return
        offer = side[0].accepted[-1] if side[0].accepted else None
        current = offer is not None and (offer.members, offer.follows) == (me.side, follows)
        if side[0] is me:
            if offer is None or not current or not all(_may_accept(n, offer) for n in side):
                self.note = replace(me, accepted=(*me.accepted, wanted))
        elif offer is not None and current and offer not in me.accepted and _may_accept(me, offer):
            self.note = replace(me, accepted=(*me.accepted, offer))

    def _obstacle(self, wanted: Roster, side: list[Note]) -> str:
        if self.note.token not in wanted.members:
            return "This rank reaches some of the other ranks, but not all."
        if not wanted.follows:
            seats = min(side, key=lambda note: note.seat).seats
            if absent := sorted(set(range(seats)) - {note.seat for note in side}):
                who = f"rank {absent[0]} has" if len(absent) == 1 else f"ranks {absent} have"
                return f"No running job was found, and {who} not come to begin one of {seats}."
        for earlier in (each for note in side for each in _binding(note, wanted)):
            if not wanted.outvotes(earlier):
                here = sum(token in wanted.members for token in earlier.members)
                return (
                    f"This rank reaches {here} of the last {len(earlier.members)} ranks, which is "
                    "no majority. The others may be training."
                )
        if len(side) < self._least:
            return f"There are {len(side)} ranks, and the job needs at least {self._least}."
        if not all(note.ready for note in side):
            return "A rank has not yet come back from its work."
        return ""


def _binding(note: Note, roster: Roster) -> list[Roster]:
    """The rosters of which this rank needs `roster` to have a majority."""
    return [each for each in note.rosters if 0 < roster.follows <= each.number and each != roster]


def _may_accept(note: Note, roster: Roster) -> bool:
    if roster in note.rosters:
        return roster == note.rosters[-1]
    return roster.number > note.highest and all(map(roster.outvotes, _binding(note, roster)))


def _latest(me: Note, others: Iterable[Note]) -> Roster | None:
    """The last generation of this rank's job that any of them knows was formed."""
    formed = [note.formed for note in (me, *others) if note.formed and _same_job(note, me.formed)]
    return max(formed, key=lambda roster: (roster.number, roster.name), default=None)


def _same_job(note: Note, roster: Roster | None) -> bool:
    return note.formed is None or roster is None or note.formed.job == roster.job


def _side(notes: Mapping[str, Note], latest: Roster | None) -> tuple[str, ...]:
    ranks = {token: rank for rank, token in enumerate(latest.members if latest else ())}

    def seniority(note: Note) -> tuple[int, list[int], int, str]:
        behind = [-number for number in note.progress or (0, 0)]
        return ranks.get(note.token, len(ranks)), behind, note.seat, note.token

    side: list[Note] = []
    for note in sorted(notes.values(), key=seniority):
        if all(note.token in other.hears and other.token in note.hears for other in side):
            side.append(note)
    return tuple(note.token for note in side)
