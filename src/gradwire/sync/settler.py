"""Gradients in flight, and the work that waits for each: clipping, the update, zeroing.

To settle a parameter is to wait for its average and do that work. Whatever else has landed by
then is settled in the same batch, so waiting time goes into useful updates.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.reduction import Spec
from gradwire.comm.transport import Transport
from gradwire.sync import guard
from gradwire.sync.round import Round
from gradwire.sync.update import Update

#: A parameter's update is put off only after the guard has seen this many forwards read it.
PROBES = 2


class Slot:
    """One parameter. It is the keeper of the guards on that parameter and on its gradient."""

    def __init__(self, number: int, name: str, param: Tensor, settler: "Settler") -> None:
        self.number, self.name, self.param, self.settler = number, name, param, settler
        self.spec = Spec.of(param)
        #: The gradient in flight, and what is to happen when it lands, in this order.
        self.grad: Tensor | None = None
        self.scale: Tensor | None = None
        self.update: tuple[Update, int] | None = None
        self.zero = False
        #: Whether the last step put off the update, and whether the model has used it since.
        self.deferred = self.used = False
        self.probes = 0
        #: Why the update may never be put off, if it may not.
        self.unguardable: str | None = None
        #: Seconds of computing from the last step to the first read.
        self.needed: float | None = None

    @property
    def trusted(self) -> bool:
        return self.probes >= PROBES

    def touched(self, tensor: Tensor, *, copying: bool) -> None:
        settler = self.settler
        if tensor is not self.param:
            settler.settle([self])
            return
        if self.needed is None:
            self.needed = settler.clock() - settler.stepped_at
        if self.update is not None:
            settler.settle([self])
        settler.join_stream()
        # An EMA update or an evaluation proves nothing about the reads of a training forward.
        self.used = not copying and (torch.is_grad_enabled() or compat.in_autograd_function())
        if self.used or self.trusted:
            guard.release(tensor)

    def zero_later(self, tensor: Tensor) -> bool:
        with self.settler.lock:
            if tensor is self.grad:
                self.zero = True
            return tensor is self.grad


class Settler:
    """Guarded tensors keep it alive, so a step completes even if its optimizer is dropped."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.lock = threading.RLock()
        self.flying: dict[int, Slot] = {}
        self.round: Round | None = None
        #: Seconds spent on landed gradients, the optimizer's included.
        self.working = 0.0
        self.stepped_at = 0.0
        #: A CUDA device to wait for before reading the clock, while times are being measured.
        self.timed_device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None

    def clock(self) -> float:
        """Seconds, not counting those spent waiting for peers or settling."""
        if self.timed_device is not None:
            torch.cuda.synchronize(self.timed_device)
        return time.perf_counter() - self.transport.link.waited - self.working

    def launch(self, round: Round, gradients: Iterable[tuple[Slot, Tensor]]) -> None:
        """Take over a closed round. The last one must be settled."""
        self.round = round
        for slot, grad in gradients:
            slot.grad = grad
            self.flying[slot.number] = slot
            if grad.is_cuda:
                self._stream = torch.cuda.current_stream(grad.device)

    def settle_all(self) -> None:
        if self.flying:
            self.settle(list(self.flying.values()))

    def settle(self, slots: Iterable[Slot]) -> None:
        with self.lock:
            wanted = [slot for slot in slots if slot.grad is not None]
            if not wanted:
                return
            assert self.round is not None
            with compat.plain_modes(), self._on_stream(), self.timed():
                for slot in wanted:
                    while slot.grad is not None:
                        with compat.traced("pull"):
                            landed = self.round.take(slot.number)
                        self._finish([self.flying[number] for number in landed])
            self.join_stream()

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = self.clock()
        try:
            yield
        finally:
            self.working += self.clock() - started

    def join_stream(self) -> None:
        """Order the reader's CUDA stream after the one that settles."""
        if self._stream is not None:
            reader = torch.cuda.current_stream(self._stream.device)
            if reader != self._stream:
                reader.wait_stream(self._stream)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with torch.cuda.stream(self._stream):
                yield

    def _finish(self, slots: list[Slot]) -> None:
        assert self.round is not None
        landed = [(slot, slot.grad) for slot in slots if slot.grad is not None]
        try:
            for slot, grad in landed:
                self.round.complete(slot.number, grad)
            _scale(landed)
            _update(landed)
            if zeroed := [grad for slot, grad in landed if slot.zero]:
                compat.zero_all(zeroed)
        except Exception as error:
            self.transport.link.fail(error)
            raise
        finally:
            for slot, grad in landed:
                if slot.update is not None:
                    slot.update[0].count_off()
                slot.grad = slot.scale = slot.update = None
                slot.zero = False
                del self.flying[slot.number]
                guard.release(grad)


def _scale(landed: list[tuple[Slot, Tensor]]) -> None:
    batches: dict[Tensor, list[Tensor]] = {}
    for slot, grad in landed:
        if slot.scale is not None:
            batches.setdefault(slot.scale, []).append(grad)
    for scale, grads in batches.items():
        compat.multiply_all(grads, scale.item())


def _update(landed: list[tuple[Slot, Tensor]]) -> None:
    batches: dict[Update, list[tuple[int, Tensor]]] = {}
    present = []
    try:
        for slot, grad in landed:
            if slot.update is not None:
                update, group = slot.update
                batches.setdefault(update, []).append((group, slot.param))
                # zero_grad() has usually come between step() and now.
                present.append((slot.param, slot.param.grad))
                slot.param.grad = grad
        for update, members in batches.items():
            update.apply(members)
    finally:
        for param, own in present:
            param.grad = own
