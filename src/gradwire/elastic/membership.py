"""Runs the agreement on a thread, which ends each generation and begins the next."""

import json
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradwire.elastic import directory, peers, store_client
from gradwire.elastic.agreement import Agreement, Note, Roster, new_token
from gradwire.elastic.peers import Peers, now
from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.world.generation import Generation
from gradwire.world.job import Job

#: Seconds between two readings of a peer: soon after a change, later while waiting, and at rest.
_QUICK, _WAITING, _RESTING = 0.004, 0.05, 0.25
_QUICK_FOR = 0.5


class Membership:
    """Ranks whose `identity` differs are of other jobs. `progress` is what this rank has loaded."""

    def __init__(
        self,
        job: Job,
        host: str,
        identity: Mapping[str, Any],
        progress: tuple[int, ...],
        *,
        least: int,
        silence: float,
        timeout: float,
    ) -> None:
        self._identity = json.loads(json.dumps(identity))
        self._silence, self._timeout = silence, timeout
        note = Note(token=new_token(), seat=job.rank, seats=job.size, progress=progress)
        self._agreement = Agreement(note, least=least, lease=peers.LEASE * silence)
        self._news, self._turn = threading.Event(), threading.Condition()
        self._changed_at = self._stopped_at = now()
        #: The running generation, and the token under which this rank is in it.
        self._generation: Generation | None = None
        self._roster: Roster | None = None
        self._token = note.token
        #: The token under which this rank last got the job's state.
        self._holder: str | None = None
        self._addresses: dict[str, str] = {}
        self._finished = self._closed = False
        self._error: BaseException | None = None
        self._peers = Peers(host, silence, self._note_news, self._pause)
        self._peers.publish(note, self._identity, finished=False)
        self._directory = directory.Directory(
            job, host, self._peers.address, self._peers.learn, self._seeking
        )
        self._earliest = now() + directory.SECONDS_TO_FILL * self._directory.is_served
        self._thread = threading.Thread(target=self._run, name="gradwire-membership", daemon=True)
        self._thread.start()

    @property
    def holds_state(self) -> bool:
        """Whether this rank has had the job's state, and has been in every generation since."""
        return self._agreement.note.token in (self._holder, self._agreement.founder)

    @property
    def admits(self) -> bool:
        """Whether a rank waits for this one to end the generation."""
        return self._agreement.admits

    @property
    def roster(self) -> Roster:
        """That of the latest generation that this rank was given."""
        assert self._roster is not None
        return self._roster

    def note_state(self) -> None:
        """This rank has got the state of its generation."""
        self._holder = self._token

    def leave(self, reason: str) -> str:
        """End the generation. Returns why it ended, which may have been known before."""
        with self._turn:
            self._advance()
            self._agreement.stop(reason)
            self._advance()
        return self._agreement.ending

    def next_generation(self, *, finishing: bool = False) -> Generation | None:
        """Wait for it. A rank that is `finishing` gets None once another has finished the job."""
        started = doomed = now()
        with self._turn:
            self._generation = None
            while self._generation is None:
                if self._peers.has_finished(self._identity):
                    if finishing:
                        return None
                    raise PeerError("The other ranks have finished the job without this one.")
                self._check_identity()
                agreement, waited = self._agreement, now() - started
                if not agreement.note.ready and now() >= self._earliest:
                    agreement.note = replace(agreement.note, ready=True, late=False)
                    self._note_news()
                doomed = doomed if agreement.hopeless else now()
                # By then, a rank that hangs has said that it is late, and has been left out.
                patience = self._timeout + 2 * self._silence * bool(agreement.note.formed)
                if waited > patience or now() - doomed > self._silence:
                    raise self._give_up(waited)
                self._turn.wait(_WAITING)
            return self._generation

    def close(self, *, finished: bool) -> None:
        with self._turn:
            self._finished = finished
            self._advance()
            # A rank that lost the last message of the job must learn that it is over.
            self._turn.wait_for(lambda: not finished or self._all_finished(), self._silence)
            self._closed = True
        self._note_news()
        self._thread.join()
        self._directory.close()
        self._peers.close()

    def _run(self) -> None:
        while not self._closed:
            self._news.wait(self._pause())
            self._news.clear()
            with self._turn:
                try:
                    self._peers.tend(self._timeout + self._silence)
                    self._advance()
                except Exception as error:
                    self._error = error
                    if self._generation is not None:
                        self._generation.end(f"The agreement among the ranks failed: {error!r}")
                    return

    def _advance(self) -> None:
        agreement, before = self._agreement, self._agreement.note
        if before.running or before.ready:
            self._stopped_at = now()
        elif now() - self._stopped_at > self._timeout:
            agreement.note = replace(before, late=True)
        agreement.advance(self._peers.view(self._identity), now())
        note = agreement.note
        heard = self._peers.heard()
        self._addresses |= {answer.note.token: address for address, answer in heard.items()}
        self._peers.publish(note, self._identity, finished=self._finished)
        if self._generation is not None and not note.running:
            self._generation.end(agreement.ending)
        elif note.formed is not None and note.running and note.formed != self._roster:
            self._begin(note.formed)
        if note != before:
            self._note_news()
        self._turn.notify_all()

    def _begin(self, roster: Roster) -> None:
        self._roster, self._token = roster, self._agreement.note.token
        first = self._addresses.get(roster.members[0], self._peers.address)
        self._addresses = {}
        connect = partial(store_client.connect, *peers.place_of(first), self._silence + 20)
        rank, size = roster.members.index(self._token), len(roster.members)
        self._generation = Generation(roster.name, rank, size, connect, self._silence)

    def _note_news(self) -> None:
        resting, self._changed_at = now() - self._changed_at > _QUICK_FOR, now()
        self._news.set()
        if resting:
            self._peers.hurry()

    def _seeking(self) -> bool:
        return not self._agreement.note.running

    def _pause(self) -> float:
        quick = now() - self._changed_at < _QUICK_FOR
        if self._seeking() or self._finished:
            return _QUICK if quick else min(_WAITING, self._silence / 16)
        return min(_WAITING if quick else _RESTING, self._silence / 16)

    def _all_finished(self) -> bool:
        heard = self._peers.heard().values()
        return all(each.finished for each in heard if each.note.token in self.roster.members)

    def _check_identity(self) -> None:
        if self._error is not None:
            raise GradwireError(f"The agreement among the ranks failed: {self._error!r}")
        if self._agreement.note.formed is not None:
            return
        for address, answer in self._peers.heard().items():
            theirs, mine, me = answer.identity, self._identity, self._agreement.note
            # Among ranks that wait to begin a job, the lowest RANK says what job it is.
            if theirs != mine and (answer.note.formed or answer.note.seat < me.seat):
                name = next(k for k in (*mine, *theirs) if mine.get(k) != theirs.get(k))
                raise UsageError(
                    f"This rank is of another job than the one at {peers.place_of(address)[0]}: "
                    f"{name} is {mine.get(name)} here, and {theirs.get(name)} there.\nStart it "
                    "with the same command, model and data, or give it another meeting place."
                )

    def _give_up(self, waited: float) -> PeerError:
        if self._agreement.note.formed is not None:
            advice = "Once all ranks have stopped, start them again from the latest checkpoint."
        else:
            advice = (
                "Check that the other ranks run, with the same GRADWIRE_STORE, or with MASTER_ADDR "
                "naming a host of the job. Across hosts, GRADWIRE_STORE needs MASTER_ADDR or "
                "GLOO_SOCKET_IFNAME too."
            )
        obstacle = self._agreement.obstacle or "The ranks did not agree on who is there."
        return PeerError(f"{obstacle} This rank waited {waited:.0f} s.\n{advice}")
