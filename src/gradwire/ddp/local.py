"""What a DDP wrapper holds of gradwire under `local_steps`."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm import joining
from gradwire.ddp.replica import Replica
from gradwire.engine import replicas
from gradwire.engine.gates import Deferral
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.local.rounds import Rounds
from gradwire.strategies import describing
from gradwire.strategies.base import Stats


class LocalReplica(Replica):
    """Its reducer, if it has one, averages within the host."""

    _rounds: Rounds | None = None
    #: Those that DDP would send, if it sends any.
    _buffers: list[Tensor]

    def connect(self) -> None:
        if self._rounds is not None or self._unserved or self._group.size() == 1:
            return
        settings, local = self._settings, self._settings.local()
        assert settings.timeout is not None and local is not None
        link = joining.open_link(self._group, settings.timeout, owner=self)
        with compat.plain_modes():
            same = {"local_steps": repr(local), "compression": settings.compression}
            replicas.check(link, self._named, same)
        self._buffers = buffers = list[Tensor]()
        self._rounds = rounds = Rounds(
            link,
            self._group,
            self._named,
            lambda: buffers,
            local,
            settings.kvstore,
            settings.compression,
        )
        rounds.syncing = False
        if rounds.host_group is None:
            self._watch_alone(link.rank)
        else:
            self._join(rounds.host_group, None)

    def disconnect(self, reason: str) -> None:
        if reason:
            raise UsageError(
                f"local_steps needs gradwire's reducer, but {reason}.\nLeave one of them out."
            )
        rounds, self._rounds = self._rounds, None
        super().disconnect(reason)
        if rounds is not None:
            rounds.close(wait=True)

    def arm(self, factor: float) -> None:
        super().arm(factor)
        if self._rounds is not None:
            self._rounds.armed = True

    def join_round(self) -> None:
        if self._rounds is not None:
            self._rounds.link.raise_everywhere(
                UsageError(
                    "A rank that has run out of batches under join() takes no local steps.\n"
                    "Give all ranks as many batches, or leave local_steps out."
                )
            )

    def follow_first(self, buffers: Sequence[Tensor]) -> bool:
        if self._rounds is None:
            return False
        self._buffers[:] = buffers
        super().follow_first(buffers)
        return True

    def count_step(self, optimizer: Optimizer, outcome: Deferral, *, by_closure: bool) -> None:
        """Several optimizers that follow one backward pass make one step."""
        super().count_step(optimizer, outcome, by_closure=by_closure)
        if self._rounds is not None and self._rounds.awaits_step:
            self._rounds.count_step()

    def consolidate(self) -> None:
        self.synchronize()
        if self._rounds is not None:
            self._rounds.end_round()

    def findings(self) -> list[Finding]:
        own = super().findings()
        return own if self._rounds is None else describing.local_findings(self._rounds, own)

    def stats(self) -> Stats:
        own = super().stats()
        return own if self._rounds is None else describing.local_stats(own, self._rounds)
