"""Pins the private torch APIs behind sharded gradients and released weights."""

import contextlib

import pytest
import torch
from test_compat_scripts import unscale
from torch import nn, optim
from torch.distributed.fsdp import FSDPModule
from torch.utils.flop_counter import FlopCounterMode

from gradwire import compat
from gradwire.compat import dispatch, operators, patches
from ranks import exit_code_of


class Hollow(torch.Tensor):
    """Notes each operator, and runs it on ones."""

    __torch_function__ = compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        first = args[0][0] if isinstance(args[0], list) else args[0]
        first.seen.append(operator)
        if operators.written_arguments(operator):
            return first if operator._schema.returns else None
        ones = [torch.ones(3)] if isinstance(args[0], list) else torch.ones(3)
        return operator(ones, *args[1:], **(kwargs or {}))


def dispatched(action):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = grad = compat.hollow(Hollow, (3,), (1,), weight.dtype, weight.device)
    grad.seen = []
    with patches.foreach_for([Hollow]):
        action(weight)
    return set(map(operators.name_of, grad.seen))


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_and_zeroing_reach_the_dispatcher_by_known_names(foreach):
    by_norm = dispatched(lambda w: nn.utils.clip_grad_norm_(w, 0.1, foreach=foreach))
    assert by_norm - set(operators.ATEN_NORMS) == {operators.ATEN_MULTIPLYING[foreach]} < by_norm
    by_value = dispatched(lambda w: nn.utils.clip_grad_value_(w, 0.1, foreach=foreach))
    assert by_value and by_value <= set(operators.ATEN_ELEMENTWISE)
    zeroing = dispatched(lambda w: optim.SGD([w], foreach=foreach).zero_grad(False))
    assert zeroing == {operators.ATEN_ZEROING[foreach]}


def test_unscaling_and_dividing_reach_it_by_known_names():
    assert dispatched(unscale) == {operators.ATEN_UNSCALE}
    assert dispatched(lambda w: w.grad.div_(2)) == {operators.ATEN_DIVIDING[0]}


def test_operators_that_need_no_values_exist_and_write_nothing():
    for name in (*operators.ATEN_FORM_ONLY, operators.ATEN_SAME_KIND):
        assert not operators.written_arguments(getattr(torch.ops.aten, name).default)
    assert operators.written_arguments(torch.ops.aten.add.out) == [(3, "out")]
    assert operators.name_of(torch.ops.c10d.send.default) == "c10d::send"


def test_lists_are_added_in_place():
    tensors = [torch.ones(1), torch.ones(2)]
    compat.add_all(tensors, tensors)
    assert compat.join(tensors).tolist() == [2, 2, 2]


def test_the_tensor_inside_torch_funcs_wrappers_is_found():
    x, found = torch.ones(2, 2), []
    torch.vmap(torch.func.grad(lambda row: found.append(compat.unwrapped(row)) or row.sum()))(x)
    assert found[0] is x is compat.unwrapped(x)


def test_a_graph_is_broken_with_a_reason():
    def broken(x):
        compat.break_graph("our own reason")
        return x + 1

    with pytest.raises(Exception, match="our own reason"):
        torch.compile(broken, backend="eager", fullgraph=True)(torch.ones(1))


def test_fsdp_can_gather_in_the_background():
    class Noting:
        def _set_unshard_async_op(self, async_op):
            self.async_op = async_op

    compat.gather_in_background(root := Noting())
    assert root.async_op and callable(FSDPModule._set_unshard_async_op)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Inherited(Double):
    pass


class WithContextApart(Double):
    @staticmethod
    def forward(x, factor=2):
        return factor * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


@pytest.mark.parametrize("function", [Double, Inherited, WithContextApart])
def test_a_custom_function_is_watched_even_through_an_earlier_alias(function):
    def around(forward, args, node):
        node.register_prehook(lambda _: seen.append("backward"))
        seen.append(any(each is x for each in args))
        return forward()

    double, forward, seen = function.apply, function.forward, []
    x = torch.ones((), requires_grad=True)
    with patches.functions_watched(around):
        (y := double(x)).backward()
        assert (y, x.grad, seen) == (2, 2, [True, "backward"])
        assert torch.compile(lambda x: function.apply(x), backend="eager", fullgraph=True)(x) == 2
    seen.clear()
    assert double(x) == 2 and not seen and function.forward is forward


def trapping():
    names, trap = [], dispatch.RELEASED

    def handler(_, operator, *__):
        names.append(operators.name_of(operator))
        return contextlib.nullcontext()

    trap.handle_with(handler)
    weight = nn.Parameter(torch.ones(2))
    with compat.plain_modes():
        trap.set(weight, weight.detach())
    names.clear()
    with FlopCounterMode(display=False):
        weight.sin()
    with trap.disarmed():
        weight.cos()
        with dispatch.all_guards_on():
            weight.tan()
    assert names == ["sin", "tan"] and isinstance(trap, dispatch.Trap)


def test_a_trap_works_under_a_mode_and_is_armed_again_for_a_users_code():
    # A process has one handler, so this takes a fresh one.
    assert exit_code_of(trapping) == 0
