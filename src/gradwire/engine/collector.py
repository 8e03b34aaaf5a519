"""Hooks into autograd: when a backward pass begins and ends, and when each gradient is complete."""

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from gradwire import compat, signals


class Listener(Protocol):
    def before_backward(self) -> None:
        """The first gradient of a pass is about to be accumulated."""

    def before_gradient(self, index: int, grad: Tensor | None) -> Tensor | None:
        """Return a tensor to accumulate it in place of `grad`."""

    def after_gradient(self, index: int) -> None: ...

    def after_backward(self) -> None:
        """The outermost pass has ended. It is not called for one that raised."""


class Collector:
    """Hooks around the accumulation of each parameter's gradient, while `listener` lives.

    They sit on the autograd node, as DDP's do. So the user's hooks on the tensor run first,
    whenever they were added, and `torch.autograd.grad` does not set them off.
    """

    def __init__(self, params: Iterable[Tensor], listener: Listener) -> None:
        self.params: list[Tensor] = []
        #: The indices of the gradients of the latest pass, in their order.
        self.arrived: list[int] = []
        #: The gradients of which the listener need not hear, for the rest of this pass.
        self.skipped: Container[int] = ()
        self._listener = weakref.ref(listener)
        self._pass: weakref.ref[_Pass] | None = None
        # By index: the parameter's node, and another that leads to it. A node that only Python
        # holds makes forward take the GIL under a lock, which deadlocks with a thread that reads.
        self._nodes: dict[int, tuple[Node, Node]] = {}
        self._handles: list[RemovableHandle] = []
        self.extend(params)

    @property
    def running(self) -> bool:
        return self._pass is not None and self._pass() is not None

    def extend(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self.params.append(param)
            self.attach(len(self.params) - 1)

    def attach(self, index: int) -> None:
        """Hook a parameter, unless it is hooked. A trip to another device replaces its node."""
        param = self.params[index]
        if not (param.is_floating_point() or param.is_complex()):
            return
        # A frozen parameter may thaw later, and keeps its node if that is held.
        trainable = param.requires_grad
        param.requires_grad_(True)
        with torch.inference_mode(False), torch.enable_grad():
            holder: Any = param.view_as(param).grad_fn
        param.requires_grad_(trainable)
        node = holder.next_functions[0][0]
        if index in self._nodes and self._nodes[index][0] is node:
            return

        @compat.untraced
        def before(grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
            if index in self.skipped:
                self.arrived.append(index)
                return None
            return self._before(index, grads[0])

        @compat.untraced
        def after(inputs: Any, outputs: Any) -> None:
            if index not in self.skipped and (listener := self._listener()) is not None:
                listener.after_gradient(index)

        self._nodes[index] = node, holder
        self._handles += [node.register_prehook(before), node.register_hook(after)]

    def expects(self, index: int) -> bool:
        """Whether the innermost running pass reaches a parameter. A nested one may still do so."""
        return index in self._nodes and compat.will_run(self._nodes[index][0])

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._nodes.clear()

    def _before(self, index: int, grad: Tensor | None) -> tuple[Tensor] | None:
        if (listener := self._listener()) is None:
            return None
        if not self.running:
            self.arrived = []
            self._pass = weakref.ref(_Pass(self._after_backward), self._forget_pass)
            listener.before_backward()
        self.arrived.append(index)
        changed = listener.before_gradient(index, grad)
        return None if changed is None else (changed,)

    def _after_backward(self) -> None:
        try:
            if (listener := self._listener()) is not None:
                listener.after_backward()
        finally:
            self._forget_pass(None)

    def _forget_pass(self, _: object) -> None:
        self._pass, self.skipped = None, ()


class _Pass:
    """A running backward pass. It calls `callback` when the outermost one ends.

    Only autograd holds this object, so it dies with a pass that raises. Signals wait until then:
    under DDP too, no handler runs in the middle of a pass.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._hold = callback, signals.Hold()
        self._handles: list[RemovableHandle] = []
        self._join()

    @compat.untraced
    def __call__(self) -> None:
        # A reentrant checkpoint runs a pass inside a node of the outer one. The outer pass can
        # only be joined from one of its own nodes, so wait for those that come next.
        outer = compat.running_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        try:
            if following:
                self._handles = [node.register_prehook(self._rejoin) for node in following]
            else:
                self._callback()
        finally:
            self._hold.release()

    def __del__(self) -> None:
        self._hold.release()

    def _join(self) -> None:
        compat.after_this_backward(self)
        self._hold.__enter__()

    def _rejoin(self, _: Any) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        if handles:
            self._join()
