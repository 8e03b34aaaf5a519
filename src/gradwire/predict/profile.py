"""One worker's step, as the engine's profiler sees it when nothing is sent."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from statistics import median

import torch
from torch import Tensor, nn

from gradwire import heap
from gradwire.comm.joining import Topology
from gradwire.engine import guard
from gradwire.engine.collector import Collector
from gradwire.engine.profiler import LEAST_CONTENTION, Profiler
from gradwire.engine.routes import factors, router, rows
from gradwire.engine.routes.linears import Linears
from gradwire.engine.table import ParameterTable, Record, named_parameters
from gradwire.errors import UsageError
from gradwire.plan.planner import Gradient, Workload
from gradwire.plan.simulation import Pace

# Steps are timed for this long, after one that allocates, and the median counts.
_SECONDS, _LEAST_STEPS, _MOST_STEPS = 3.0, 3, 50
_EVEN_LAYERS = 100
_MOST_JITTER = 0.1


@dataclass(frozen=True)
class Payload:
    """A gradient's size as rows or factors, and the seconds to expand one rank's."""

    nbytes: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    work: Workload
    payloads: dict[int, Payload] = field(default_factory=dict)
    #: The standard deviation of a step's time, as a share of it.
    jitter: float = 0.0
    #: Bytes: of each frozen parameter, of the optimizer's state, and of what forward saves.
    frozen: tuple[int, ...] = ()
    state: int = 0
    activations: int | None = None

    @property
    def seconds(self) -> float:
        pace = self.work.pace
        return pace.forward + pace.backward + pace.update

    @property
    def nbytes(self) -> int:
        return sum(gradient.nbytes for gradient in self.work.gradients)


def assume(parameters: int, seconds: float) -> Profile:
    """Equal float32 layers on an accelerator, whose backward takes twice their forward."""
    count = min(_EVEN_LAYERS, parameters)
    pace = Pace(backward=2 * seconds / 3, forward=seconds / 3, contention=LEAST_CONTENTION)
    gradients = tuple(
        Gradient(
            n, parameters // count, 4, "", pace.backward * (1 - n / count), pace.forward * n / count
        )
        for n in range(count)
    )
    return with_adam(Profile(Workload(gradients, pace)))


def with_adam(profile: Profile) -> Profile:
    """For a step whose optimizer is unknown: Adam keeps two numbers for each weight."""
    return replace(profile, state=2 * profile.nbytes)


def measure(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]
) -> Profile:
    """`loss` runs the forward pass of one batch."""
    heap.keep_warm()
    torch.set_flush_denormal(True)
    table = ParameterTable.of(named_parameters(model, optimizer), ())
    records = [record for record in table.records if record.param.requires_grad]
    profiler, times = Profiler(records, _MOST_STEPS), list[float]()
    with ExitStack() as hooks:
        observer = _Observer(model, records, hooks)
        payloads = observer.payloads(optimizer, loss)
        while len(times) < _LEAST_STEPS or (sum(times) < _SECONDS and len(times) < _MOST_STEPS):
            times.append(observer.time_step(optimizer, loss, profiler))
    jitter = 1.48 * median(abs(each / median(times) - 1) for each in times)
    states = (value for state in optimizer.state.values() for value in state.values())
    return Profile(
        profiler.workload(profiler.medians()),
        payloads,
        min(jitter, _MOST_JITTER),
        frozen=tuple(param.nbytes for param in model.parameters() if not param.requires_grad),
        state=sum(value.nbytes for value in states if isinstance(value, Tensor)),
        activations=_saved_bytes(model, loss),
    )


def _saved_bytes(model: nn.Module, loss: Callable[[], Tensor]) -> int:
    """What forward keeps for backward, beside the weights."""
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout is torch.strided:
            saved[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        loss()
    for param in model.parameters():
        saved.pop(id(param.untyped_storage()), None)
    return sum(storage.nbytes() for storage in saved.values())


@dataclass
class _FirstRead:
    """The keeper of a guard that only notes when its weight is first read."""

    param: Tensor
    clock: Callable[[], float]
    at: float | None = None

    def touched(self, use: guard.Use) -> None:
        self.at = self.clock()
        guard.release(self.param, self)


class _Observer:
    """Stands in for the reducer: it hears of each gradient and each first read."""

    def __init__(self, model: nn.Module, records: list[Record], hooks: ExitStack) -> None:
        self._records, self._linears = records, Linears(model.modules())
        self._gpu = next((r.spec.device for r in records if r.param.is_cuda), None)
        self._ready: dict[int, float] = {}
        hooks.callback(guard.PATCH.hold())
        hooks.callback(Collector((record.param for record in records), self).remove)
        hooks.callback(self._linears.listen, {})

    def payloads(
        self, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]
    ) -> dict[int, Payload]:
        """Makes an untimed step, and returns what could have travelled in fewer bytes."""
        matrices = [r for r in self._records if router.is_matrix(r)]
        matrices = [r for r in matrices if r.spec.nbytes >= router.LEAST_BYTES]
        self._linears.listen({record: record.spec.nbytes for record in matrices})
        optimizer.zero_grad()
        loss().backward()
        if not self._ready:
            raise UsageError("No parameter of the model gets a gradient, so nothing would travel.")
        found = {}
        for record in matrices:
            if (grad := record.param.grad) is None:
                continue
            if id(record.param) not in self._linears.layers:
                if (packed := rows.pack(grad, record.spec.nbytes)) is not None:
                    found[record.index] = Payload(len(packed), 0.0)
            elif (packed := self._linears.payload(record, grad)) is not None:
                _, seconds = factors.probe(record.spec, len(packed), Topology(0, ((0,),)))
                found[record.index] = Payload(len(packed), seconds)
        self._linears.listen({})
        optimizer.step()
        return found

    def time_step(
        self, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor], profiler: Profiler
    ) -> float:
        """Returns the seconds of forward and backward."""
        optimizer.zero_grad()
        reads = {r.index: _FirstRead(r.param, self._clock) for r in self._records}
        for read in reads.values():
            if guard.can_protect(read.param):
                guard.watch(read.param, read)
        started, used = self._clock(), time.process_time()
        try:
            loss().backward()
        finally:
            for read in reads.values():
                guard.release(read.param, read)
        ended, first = self._clock(), min(self._ready.values())
        busy = (time.process_time() - used) / torch.get_num_threads() / (ended - started)
        optimizer.step()
        # A weight whose read went unseen is needed at once.
        needed = {index: (read.at or started) - started for index, read in reads.items()}
        profiler.time_forward(first - started, self._clock() - ended, needed)
        ready = {index: at - first for index, at in self._ready.items()}
        profiler.time_backward(ended - first, ready, 0.0 if self._gpu else busy)
        return ended - started

    def before_backward(self) -> None:
        self._ready = {}

    def before_gradient(self, index: int, grad: Tensor | None) -> None:
        self._linears.prove(self._records[index], grad, grad, 1.0)

    def after_gradient(self, index: int) -> None:
        self._ready[self._records[index].index] = self._clock()

    def after_backward(self) -> None:
        pass

    def _clock(self) -> float:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        return time.perf_counter()
