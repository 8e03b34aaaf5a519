"""Pins what gradwire assumes of torch's private APIs, so that a new torch fails here first."""

import warnings

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from gradwire import compat


def test_aliases_counts_views_and_arrays():
    tensor = torch.zeros(4)
    assert compat.aliases(tensor) == 0
    for alias in (lambda: tensor[1:], lambda: tensor.data, tensor.detach, tensor.numpy):
        kept = alias()
        assert compat.aliases(tensor) == 1
        del kept
    assert compat.aliases(tensor) == 0


def test_holders_counts_live_graphs():
    weight = nn.Parameter(torch.ones(2))
    node = torch.autograd.graph.get_gradient_edge(weight).node
    assert compat.holders(weight) == 0
    loss = weight.square().sum()
    assert compat.holders(weight) == 1
    loss.backward()
    assert compat.holders(weight) == 0
    assert node.variable is weight


def test_a_modules_tables_are_live():
    norm = nn.BatchNorm1d(2)
    holder, weight = compat.buffer_holder(norm), norm.weight * 2
    compat.parameter_table(norm)["weight"], norm.running_mean = weight, torch.ones(2)
    assert norm.weight is weight and holder.running_mean is norm.running_mean
    assert not list(holder.parameters()) and compat.buffer_holder(nn.ReLU()) is None
    assert compat.base(weight[1:]) is compat.base(weight) is weight


def test_version_follows_changes_in_place():
    tensor = torch.zeros(4)
    before = compat.version(tensor)
    tensor[0] = 1
    assert compat.version(tensor) > before


def test_foreach_helpers():
    tensors = [torch.zeros(2), torch.zeros(1, 2)]
    compat.copy_all(tensors, compat.split_like(torch.tensor([3.0, 4, 0, 1]), tensors))
    compat.multiply_all(tensors, 2)
    assert compat.join(tensors).tolist() == [6, 8, 0, 2]
    assert [(n.item(), n.dtype) for n in compat.norms(tensors)[:1]] == [(10, torch.float64)]
    compat.zero_all(tensors)
    assert not compat.join(tensors).any()


def test_plain_modes_clears_the_callers():
    weight = torch.ones(2, 2, requires_grad=True)
    with (
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
        compat.plain_modes(),
    ):
        product = weight @ torch.ones(2, 2)
    assert (product.dtype, product.device.type) == (torch.float32, "cpu")
    assert not product.is_inference()
    assert not product.requires_grad


def test_a_custom_functions_forward_differs_from_no_grad():
    seen = []

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(compat.in_autograd_function())
            return x.clone()

    Look.apply(torch.ones(1, requires_grad=True))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(compat.in_autograd_function())
    assert seen == [True, False, False]


@pytest.mark.parametrize("nested", [False, True])
def test_the_end_of_a_reentrant_backward_lies_inside_a_node(nested):
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    inside = []

    def note(_):
        compat.after_this_backward(lambda: inside.append(compat.running_node() is not None))

    layer.weight.register_hook(note)
    (checkpoint(layer, x, use_reentrant=True) if nested else layer(x)).sum().backward()
    assert inside == [nested]


def test_step_hooks_are_seen_and_a_scheduler_is_not():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    optimizer = optim.SGD([weight], 1.0)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 10)
    assert not compat.has_step_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    assert compat.has_step_hooks(optimizer)
    compat.bare_step(optim.SGD)(optimizer)
    assert weight.item() == -1
    compat.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_tables_show_later_assignments():
    norm = nn.BatchNorm1d(2)
    (buffers,), (params,) = compat.buffer_tables(norm), compat.parameter_tables(norm)
    norm.running_mean, norm.bias = torch.ones(2), nn.Parameter(torch.ones(2))
    assert buffers["running_mean"] is norm.running_mean
    assert params["bias"] is norm.bias


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_users_gradient_hook_is_seen(register):
    layer = nn.Linear(2, 2)
    assert compat.own_parameter(layer, "weight") is layer.weight
    handle = getattr(layer.weight, register)(lambda _: None)
    assert compat.has_gradient_hooks(layer.weight)
    handle.remove()
    assert not compat.has_gradient_hooks(layer.weight)


def test_vmap_and_function_modes_are_seen_but_not_a_default_device():
    seen, x = [], torch.ones(2)
    torch.vmap(lambda row: seen.append(compat.is_transformed(row)) or row)(x)
    for mode in (torch.overrides.BaseTorchFunctionMode(), torch.device("cpu")):
        with mode:
            seen.append(compat.is_transformed(x))
    assert seen == [True, True, False]


def test_a_traced_range_shows_only_while_the_profiler_runs():
    assert not isinstance(compat.traced("push"), torch.profiler.record_function)
    with torch.profiler.profile() as profile, compat.traced("push"):
        torch.ones(1)
    assert "gradwire.push" in [event.name for event in profile.events()]


def test_compiling_shows():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert compat.compiler_is_used()
