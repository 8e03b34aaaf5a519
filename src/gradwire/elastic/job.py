"""`gradwire.ElasticJob`: calls the user's function in each generation of ranks."""

import gc
import logging
import math
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from gradwire import updater, world
from gradwire.choices import LEAST_SILENCE, SILENCE
from gradwire.comm import joining, team
from gradwire.compat import recovery
from gradwire.elastic import directory
from gradwire.elastic.agreement import Roster
from gradwire.elastic.journal import Journal
from gradwire.elastic.membership import Membership
from gradwire.elastic.merge import merge
from gradwire.engine.table import Spec
from gradwire.errors import PeerError, UsageError
from gradwire.loading.loader import GlobalLoader
from gradwire.optimizer import strategy_of
from gradwire.strategies.elastic import Elastic
from gradwire.subspace.module import Subspace
from gradwire.world.generation import Generation, elastic
from gradwire.world.job import find_elastic_job

T = TypeVar("T")

#: The same ranks may fail this often at one step. After that, the fault is the script's.
_ATTEMPTS = 3
_COLLECT_AT = 5


class _Fault(NamedTuple):
    roster: Roster
    reason: str
    at: float

    def describe(self, now: Roster) -> str:
        before, size = self.roster.members, len(now.members)
        lost = [str(rank) for rank, token in enumerate(before) if token not in now.members]
        came = len(set(now.members) - set(before))
        changes = [f"lost rank {', '.join(lost)} of {len(before)}"] * bool(lost)
        changes += [f"took in {came} more"] * bool(came)
        what = " and ".join(changes) or f"was interrupted ({self.reason.splitlines()[0]})"
        return (
            f"gradwire: The job {what}. It goes on with {size} rank{'s' * (size > 1)}, after "
            f"{time.monotonic() - self.at:.1f} s."
        )


class ElasticJob:
    """A job that goes on when a rank is lost, and takes in ranks that come later.

    Create it in place of `gradwire.init()`, before any DistributedOptimizer.

    Args:
        min_ranks: With fewer ranks than this, the job waits.
        silence: Seconds without an answer, after which the others go on without a rank.
        timeout: Seconds to wait for enough ranks, before raising.
        name: Ranks with another name are refused, as are those with another model.
    """

    def __init__(
        self,
        *,
        min_ranks: int = 1,
        silence: float = SILENCE,
        timeout: float = 300.0,
        name: str = "",
    ) -> None:
        world.check_timeout(timeout)
        if not isinstance(min_ranks, int) or min_ranks < 1:
            raise UsageError(f"min_ranks must be a whole number from 1 up, not {min_ranks!r}.")
        if not isinstance(silence, int | float) or not LEAST_SILENCE <= silence < math.inf:
            raise UsageError(f"silence must be at least {LEAST_SILENCE} seconds, not {silence!r}.")
        if dist.is_initialized() or elastic.is_open:
            raise UsageError(
                "This process has joined a job already, and ElasticJob joins its own.\nCreate one "
                "ElasticJob, and leave out gradwire.init() and init_process_group()."
            )
        self._job = job = find_elastic_job()
        self._host = directory.own_host(job)
        self._least, self._silence, self._timeout = min_ranks, float(silence), timeout
        #: What else must be the same on all ranks, by the name under which an error shows it.
        self.settings: dict[str, Any] = {"the job's name": str(name)}
        #: Gets a line about each change of ranks, on rank 0.
        self.report: Callable[[str], None] = logging.getLogger("gradwire").warning
        #: The GPU of this process, or else the CPU.
        self.device = world.select_device(job.rank if job.local_rank is None else job.local_rank)
        self._generation: Generation | None = None
        self._used, self._failures = False, Counter[object]()
        world.survive_nccl_errors()
        elastic.is_open, elastic.generation = True, None

    @property
    def rank(self) -> int:
        """This rank's number in the present generation. Rank 0 has been there the longest."""
        return (self._generation or elastic.present()).rank

    @property
    def size(self) -> int:
        """How many ranks the present generation has."""
        return (self._generation or elastic.present()).size

    @property
    def id(self) -> str:
        """It is the same in all generations, and new for a job that begins from a checkpoint."""
        return self._membership.roster.job

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be JSON. All ranks must call it, inside `run`."""
        elastic.present()
        return team.gather(value)

    def run(self, function: Callable[[], T], loader: GlobalLoader, /, **state: Any) -> T:
        """Call `function`, which trains on `loader`, until it has returned on all ranks.

        After each change of ranks it is called again, as if a checkpoint had been loaded. That
        holds the loader's place, its optimizers and their models, and `state`: dicts, and objects
        with `state_dict` and `load_state_dict`.
        """
        if self._used:
            raise UsageError("An ElasticJob runs once.\nPut all training into one function.")
        journal = Journal(_strategies(function, loader), {"": loader, **_checked(state, loader)})
        place, self._used, self._loader = loader.state_dict(), True, loader
        with recovery.without_cpp_warnings():
            self._membership = Membership(
                self._job,
                self._host,
                self._identity(journal, loader, state),
                (place["epoch"], place["position"]),
                least=self._least,
                silence=self._silence,
                timeout=self._timeout,
            )
            loader.between_batches = lambda deals: self._commit(journal, deals)
            finished = False
            try:
                result = self._run(function, journal)
                finished = True
            finally:
                loader.between_batches = None
                self._close(journal, finished=finished)
        return result

    def _run(self, function: Callable[[], T], journal: Journal) -> T:
        membership = self._membership
        #: What the function has returned, and the first fault since it was last called.
        returned: list[T] = []
        fault: _Fault | None = None
        while generation := membership.next_generation(finishing=bool(returned)):
            if returned:
                self._roll_back(journal)
            self._generation = elastic.generation = generation
            try:
                returned.clear()
                self._start(journal, generation)
                if fault is not None and generation.rank == 0:
                    self.report(fault.describe(membership.roster))
                fault = None
                result = function()
                for strategy in journal.strategies:
                    strategy.equalize()
                returned.append(result)
                team.barrier()
                break
            except Exception as error:
                if not _comes_from_peers(error):
                    raise
                if generation.ending is None and self._keeps_failing(journal):
                    raise
                reason = membership.leave(str(error))
                fault = fault or _Fault(membership.roster, reason, time.monotonic())
            # A rank that has returned keeps its state, in case the others have finished.
            if not returned:
                self._roll_back(journal)
        return returned[0]

    def _keeps_failing(self, journal: Journal) -> bool:
        place = self._membership.roster.members, journal.base.updates
        self._failures = Counter({place: self._failures[place] + 1})
        return self._failures[place] >= _ATTEMPTS

    def _roll_back(self, journal: Journal) -> None:
        assert self._generation is not None
        self._loader.end_pass()
        journal.roll_back()
        joining.release_all(self._generation.group)

    def _start(self, journal: Journal, generation: Generation) -> None:
        membership, link = self._membership, joining.job_link(self._timeout)
        merge(journal, link, holds=membership.holds_state, done=membership.note_state)
        journal.alone, self._commits = generation.size == 1, 0
        for strategy in journal.strategies:
            strategy.start(generation.group, journal)

    def _commit(self, journal: Journal, deals: bool) -> None:
        self._commits += 1
        if self._commits == _COLLECT_AT and self._membership.roster.follows:
            # The buffers of the last generation lie in cycles. This is not part of the stall.
            gc.collect()
        if not journal.commit(deals=deals):
            return
        if self._membership.admits:
            # With the last update whole, no step has to be made again.
            for strategy in journal.strategies:
                strategy.settle()
            self._membership.leave("A rank asks to join.")
        elastic.present().check()

    def _close(self, journal: Journal, *, finished: bool) -> None:
        generation = self._generation
        try:
            if generation is not None and not finished:
                self._membership.leave("This rank has stopped.")
                self._roll_back(journal)
            elif generation is not None:
                for strategy in journal.strategies:
                    strategy.stop()
                joining.release_all(generation.group, wait=True)
        finally:
            self._membership.close(finished=finished)
            journal.backup.close()
            elastic.is_open, elastic.generation = False, None

    def _identity(
        self, journal: Journal, loader: GlobalLoader, state: Mapping[str, Any]
    ) -> dict[str, Any]:
        strategies = journal.strategies
        forms = [(name, *_form(param)) for name, param in journal.named]
        forms += [(name,) for each in strategies for name, _ in each.model.named_buffers()]
        modules = [module for each in strategies for module in each.model.modules()]
        forms += [(module.fingerprint(),) for module in modules if isinstance(module, Subspace)]
        count, mark = sum(map(torch.numel, journal.params)), zlib.crc32(repr(forms).encode())
        optimizers = [
            f"{updater.plain_class(each.optimizer).__name__} with groups of "
            f"{[len(group['params']) for group in each.optimizer.param_groups]} tensors, kvstore "
            f"{each.options.kvstore}, priority {each.options.priority} and compression "
            f"{each.options.compression}{f', {each.options.local}' * bool(each.options.local)}"
            for each in strategies
        ]
        return {
            **self.settings,
            "the model": f"one of {count:,} weights with form {mark:08x}",
            "the optimizer": ", and ".join(optimizers),
            **loader.settings(),
            "the registered state": sorted(state),
            "min_ranks": self._least,
            "silence": self._silence,
        }


def _comes_from_peers(error: BaseException | None) -> bool:
    """The script, or a library that it uses, may have raised another error over ours."""
    if error is None or isinstance(error, PeerError):
        return error is not None
    return _comes_from_peers(error.__cause__ if error.__suppress_context__ else error.__context__)


def _form(param: torch.Tensor) -> tuple[object, ...]:
    spec = Spec.of(param)
    return tuple(spec.shape), spec.stride, spec.dtype, spec.device.type


def _strategies(function: object, loader: object) -> list[Elastic]:
    if not callable(function) or not isinstance(loader, GlobalLoader):
        raise UsageError(
            "job.run takes a function and then a gradwire.GlobalLoader, not "
            f"{type(function).__name__} and {type(loader).__name__}."
        )
    strategies = [each for each in map(strategy_of, loader.optimizers) if isinstance(each, Elastic)]
    if len(strategies) < len(loader.optimizers):
        raise UsageError(
            "A DistributedOptimizer of this loader is older than the ElasticJob.\n"
            "Create the job first."
        )
    return strategies


def _checked(state: Mapping[str, Any], loader: GlobalLoader) -> dict[str, Any]:
    """Without the loader's own optimizers and models, which the journal keeps in its own way."""
    strategies = list(map(strategy_of, loader.optimizers))
    own = [loader, *loader.optimizers, *(x for s in strategies for x in (s.model, s.optimizer))]
    for name, each in state.items():
        loads = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not (loads or isinstance(each, dict)):
            raise UsageError(
                f"job.run cannot restore {name}, which is a {type(each).__name__}.\nPut it into a "
                "dict, or give it state_dict() and load_state_dict()."
            )
    return {name: each for name, each in state.items() if all(each is not x for x in own)}
