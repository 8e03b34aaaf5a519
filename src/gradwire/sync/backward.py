"""Follows backward passes: when a gradient is complete, and when the outermost pass ends."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from gradwire import compat


class Listener(Protocol):
    def before_gradient(self, number: int, grad: Tensor | None) -> Tensor | None:
        """Return a tensor to accumulate it in place of `grad`."""

    def after_gradient(self, number: int) -> None: ...


class Hooks:
    """Hooks around the accumulation of each parameter's gradient, while `listener` lives.

    They sit on the autograd node, as DDP's do. So the user's hooks on the tensor run first,
    whenever they were added, and `torch.autograd.grad` does not set them off.
    """

    def __init__(self, params: Sequence[Tensor], listener: Listener) -> None:
        self._listener = weakref.ref(listener)
        self._params = params
        self._nodes: dict[int, Node] = {}
        self._handles: list[RemovableHandle] = []
        for number in range(len(params)):
            self.attach(number)

    def attach(self, number: int) -> None:
        """Hook a parameter, unless it is hooked. A trip to another device replaces its node."""
        param, listener = self._params[number], self._listener
        if not (param.is_floating_point() or param.is_complex()):
            return
        # A frozen parameter may thaw later, and keeps its node if that is held.
        trainable = param.requires_grad
        param.requires_grad_(True)
        with torch.inference_mode(False), torch.enable_grad():
            node = get_gradient_edge(param).node
        param.requires_grad_(trainable)
        if self._nodes.get(number) is node:
            return

        def before(grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
            alive = listener()
            changed = None if alive is None else alive.before_gradient(number, grads[0])
            return None if changed is None else (changed,)

        def after(*_: Any) -> None:
            if (alive := listener()) is not None:
                alive.after_gradient(number)

        self._nodes[number] = node
        self._handles += [node.register_prehook(before), node.register_hook(after)]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._nodes.clear()


class EndOfBackward:
    """Calls `callback` when the outermost running backward pass ends.

    Only autograd holds this object, so a dead weak reference to it shows that the pass raised.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._handles: list[RemovableHandle] = []
        compat.after_this_backward(self)

    def __call__(self) -> None:
        # A reentrant checkpoint runs a pass inside a node of the outer one. The outer pass can
        # only be joined from one of its own nodes, so wait for those that come next.
        outer = compat.running_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if following:
            self._handles = [node.register_prehook(self._rejoin) for node in following]
        else:
            self._callback()

    def _rejoin(self, _: Any) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        if handles:
            compat.after_this_backward(self)
