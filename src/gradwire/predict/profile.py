"""Times a step on one worker: when each gradient is ready, and when each weight is needed."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import heap
from gradwire.comm.joining import Topology
from gradwire.engine.routes import factors, linears, payloads, rows
from gradwire.engine.table import Spec
from gradwire.errors import UsageError
from gradwire.plan.planner import Gradient, Workload
from gradwire.plan.simulation import Pace

# Steps are timed for this long, after one that allocates, and the median counts.
_SECONDS, _LEAST_STEPS, _MOST_STEPS = 3.0, 3, 50
_LEAST_PAYLOAD_BYTES = 64 * 2**10
_EVEN_LAYERS = 100
_MOST_JITTER = 0.1
#: The share of the transfers' work that training loses when an accelerator does the arithmetic.
IDLE_CORES = 0.2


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
    pace = Pace(backward=2 * seconds / 3, forward=seconds / 3, contention=IDLE_CORES)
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
    with ExitStack() as hooks:
        timer = _Timer(model, hooks)
        timer.step(optimizer, loss)
        steps: list[_Step] = []
        started = time.perf_counter()
        while len(steps) < _LEAST_STEPS or (
            time.perf_counter() - started < _SECONDS and len(steps) < _MOST_STEPS
        ):
            steps.append(timer.step(optimizer, loss))
    backward = median(step.backward for step in steps)
    gradients = tuple(
        Gradient(
            number,
            param.numel(),
            param.itemsize,
            str(param.dtype),
            median(step.ready.get(number, backward) for step in steps),
            median(step.needed.get(number, 0.0) for step in steps),
        )
        for number, param in enumerate(timer.params)
    )
    busy = IDLE_CORES if timer.gpu else median(step.busy for step in steps)
    pace = Pace(
        backward=backward,
        forward=median(step.forward for step in steps),
        update=median(step.update for step in steps),
        contention=min(1.0, max(IDLE_CORES, busy)),
    )
    times = [step.forward + step.backward for step in steps]
    jitter = 1.48 * median(abs(each / median(times) - 1) for each in times)
    states = (value for state in optimizer.state.values() for value in state.values())
    return Profile(
        Workload(gradients, pace),
        timer.payloads(),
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
class _Step:
    ready: dict[int, float] = field(default_factory=dict)
    needed: dict[int, float] = field(default_factory=dict)
    forward: float = 0.0
    backward: float = 0.0
    update: float = 0.0
    busy: float = 1.0


class _Timer:
    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        self.params = [param for param in model.parameters() if param.requires_grad]
        self.gpu = next((param.device for param in self.params if param.is_cuda), None)
        self._numbers = {id(param): number for number, param in enumerate(self.params)}
        self._step = _Step()
        #: For each weight, the bytes of the factors of each of its uses by a linear layer.
        self._uses: dict[int, list[int]] = {}
        for number, param in enumerate(self.params):
            hooks.enter_context(
                param.register_post_accumulate_grad_hook(partial(self._ready, number))
            )
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(self._needed))

    def step(self, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> _Step:
        self._step, self._uses = (step := _Step()), {}
        started, used = self._clock(), time.process_time()
        optimizer.zero_grad()
        loss().backward()
        if not step.ready:
            raise UsageError("No parameter of the model gets a gradient, so nothing would travel.")
        ended, first = self._clock(), min(step.ready.values())
        step.busy = (time.process_time() - used) / torch.get_num_threads() / (ended - started)
        optimizer.step()
        step.forward, step.backward, step.update = (
            first - started,
            ended - first,
            self._clock() - ended,
        )
        step.ready = {number: at - first for number, at in step.ready.items()}
        step.needed = {number: at - started for number, at in step.needed.items()}
        return step

    def payloads(self) -> dict[int, Payload]:
        """What could travel in fewer bytes, judged by the last step."""
        found = {}
        for number, param in enumerate(self.params):
            grad, uses = param.grad, self._uses.get(number, [])
            if grad is None or param.ndim != 2 or param.nbytes < _LEAST_PAYLOAD_BYTES:
                continue
            if len(uses) == 1 and 0 < uses[0] < param.nbytes and param.dtype in linears.DTYPES:
                _, seconds = factors.probe(Spec.of(param), uses[0], Topology(0, ((0,),)))
                found[number] = Payload(uses[0], seconds)
            elif not any(uses) and (packed := rows.pack(grad, param.nbytes)) is not None:
                found[number] = Payload(len(packed), 0.0)
        return found

    def _clock(self) -> float:
        if self.gpu is not None:
            torch.cuda.synchronize(self.gpu)
        return time.perf_counter()

    def _ready(self, number: int, _: Tensor) -> None:
        self._step.ready[number] = self._clock()

    def _needed(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        now = self._clock()
        # Attention reads the weights of its output layer without calling that.
        for param in module.parameters(recurse=isinstance(module, nn.MultiheadAttention)):
            if (number := self._numbers.get(id(param))) is None:
                continue
            self._step.needed.setdefault(number, now)
            nbytes = 0
            if type(module) is nn.Linear and inputs and param.ndim == 2:
                samples = inputs[0].numel() // max(1, module.in_features)
                nbytes = payloads.size_of(
                    *(samples * size * param.itemsize for size in param.shape)
                )
            self._uses.setdefault(number, []).append(nbytes)
