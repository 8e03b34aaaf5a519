"""Pins what gradwire assumes of torch's private APIs, so that a new torch fails here first."""

import copy
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils.checkpoint import checkpoint

from gradwire import compat
from gradwire.compat import calls, ddp, dispatch, operators, patches, recording
from ranks import exit_code_of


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
    assert [(n.item(), n.dtype) for n in compat.norms(tensors, 2, torch.float64)[:1]] == [
        (10, torch.float64)
    ]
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


def test_each_backward_pass_has_its_own_number():
    x, numbers = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: numbers.append(compat.running_backward()))
    for _ in range(2):
        x.sin().backward()
    assert len({*numbers, compat.running_backward()}) == 3 and compat.running_backward() is None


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


def test_a_borrowed_vector_and_its_views_are_one_alias():
    tensor = torch.arange(8.0)[2:].view(2, 3).clone()
    flat = compat.borrow(tensor)
    parts = flat.split(2)
    parts[1].zero_()
    assert (compat.aliases(tensor), tensor.flatten().tolist()) == (1, [2, 3, 0, 0, 6, 7])


def test_a_parameter_is_held_by_its_autograd_node():
    weight = nn.Parameter(torch.ones(2))
    assert not compat.is_held(weight)
    node = torch.autograd.graph.get_gradient_edge(weight).node
    assert compat.is_held(node.variable)


def test_overrides_can_be_switched_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise ZeroDivisionError

    tensor = torch.ones(1).as_subclass(Loud)
    for off, device in ((compat.unguarded, "cpu"), (compat.subclasses_off, "meta")):
        with torch.device("meta"), off():
            assert (tensor.item(), torch.ones(1).device.type) == (1, device)


def test_an_unprofiled_call_is_missing_from_the_trace():
    with torch.profiler.profile() as profile:
        compat.unprofiled(torch.ones, 1).neg()
    assert [event.name for event in profile.events() if "aten" in event.name] == ["aten::neg"]


@pytest.mark.parametrize("hide", [compat.untraced, compat.uncompiled])
def test_the_compiler_keeps_out(hide):
    graphs, hidden = [], hide(lambda x: x.sin())
    # The compiler leaves this frame to Python, which then calls the function, as torch's C++ does.
    caller = torch.compiler.disable(lambda x: hidden(x), recursive=False)
    torch.compile(lambda x: caller(x), backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    torch.compiler.reset()
    assert not graphs


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_nodes_recompute(reentrant):
    x = torch.ones(2, requires_grad=True)
    assert compat.recomputes(checkpoint(torch.sin, x, use_reentrant=reentrant).grad_fn)
    assert not compat.recomputes(x.sin().grad_fn)


def test_a_pass_knows_which_nodes_it_will_reach():
    used, unused, last = (torch.ones(1, requires_grad=True) for _ in range(3))
    nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in (used, unused)]
    seen = []
    last.register_hook(lambda _: seen.extend(map(compat.will_run, nodes)))
    (used.sin() * last).backward()
    assert seen == [True, False] and not compat.will_run(nodes[0])


def test_a_private_group_needs_no_default_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group, total = (
        compat.private_group("gloo", torch.device("cpu"), dist.HashStore(), 0, 1, 5),
        torch.ones(1),
    )
    group.allreduce([total]).wait()
    assert (total.item(), dist.is_initialized()) == (1, False)


def test_collectives_are_counted(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before = compat.collectives_launched()
    for group in (None, dist.new_group([0])):
        dist.all_reduce(torch.ones(1), group=group)
    assert compat.collectives_launched() == before + 2


def trapping():
    trapped = []

    def handler(tensors, *_):
        trapped.extend(tensors)
        for tensor in tensors:
            dispatch.PENDING.clear(
                tensor, plain
            ) if tensor is weight else dispatch.PENDING.clear_alias(tensor)

    dispatch.PENDING.handle_with(handler)
    weight = nn.Parameter(torch.ones(2))
    node, version = torch.autograd.graph.get_gradient_edge(weight).node, compat.version(weight)
    assert dispatch.can_trap(weight) and not dispatch.can_trap(torch.ones(1).to_sparse())
    with compat.plain_modes():
        dispatch.PENDING.set(weight, plain := weight.detach())
    alias = weight.data
    assert (weight.shape, weight.grad, trapped) == ((2,), None, [])
    torch.Tensor(weight).sum().backward()
    assert (alias.sum(), weight.sum(), alias.sum()) == (2, 2, 2)
    assert list(map(id, trapped)) == [id(weight), id(alias)]
    assert torch.autograd.graph.get_gradient_edge(weight).node is node
    assert (weight.grad.tolist(), compat.version(weight)) == ([1, 1], version)


def test_a_trap_sees_a_call_from_cpp_once_and_keeps_the_tensors_identity():
    # A process has one handler, so this takes a fresh one.
    assert exit_code_of(trapping) == 0


@pytest.mark.parametrize("module", [nn.Linear(2, 2), nn.RNN(2, 2)])
def test_a_tap_hears_calls_and_stays_out_of_copies(module):
    heard = []

    def listener(called, args):
        return lambda output: heard.append((called, args, output))

    calls.tap(module, listener)
    x, twin = torch.ones(1, 2), copy.deepcopy(module)
    twin(x)
    calls.own_call(module)(x)
    output = module(x)
    assert heard == [(module, (x,), output)]
    assert calls.override_of(module) is None and not calls.is_compiled(module)
    calls.untap(module, listener)
    assert "_compiled_call_impl" not in vars(module)


def test_an_override_finds_its_module_and_compiling_is_one():
    layer = nn.Linear(2, 2)
    calls.override(layer, lambda: calls.called_module())
    assert layer() is layer
    calls.override(layer, calls.EagerCall())
    assert not calls.is_compiled(layer)
    assert calls.is_compiled_wrapper(torch.compile(layer))
    layer.compile()
    assert calls.is_compiled(layer) and not calls.is_compiled_wrapper(layer)


def test_forward_hooks_are_seen():
    layer, hooks = nn.Linear(2, 2), nn.modules.module
    for register in (
        *(layer.register_forward_hook, layer.register_forward_pre_hook),
        *(hooks.register_module_forward_hook, hooks.register_module_forward_pre_hook),
    ):
        with register(print):
            assert calls.has_forward_hooks(layer)
        assert not calls.has_forward_hooks(layer)


def test_a_patch_lasts_from_its_first_holder_to_its_last():
    class Mine(torch.Tensor):
        pass

    patch, types = patches.Patch(lambda: patches.foreach_for([Mine])), _foreach_supported_types
    releases = [patch.hold(), patch.hold()]
    for count, release in zip((1, 0), releases, strict=True):
        release()
        assert types.count(Mine) == count


def test_a_stand_in_answers_for_an_override_that_has_gone():
    class Mine(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            return "answered"

    def call():
        return torch.overrides.handle_torch_function(torch.sin, [nn.Parameter()])

    with patches.steady_overrides([Mine], torch.empty(0).as_subclass(Mine)):
        assert call() == "answered"
    with pytest.raises(TypeError, match="no implementation"):
        call()


@pytest.mark.parametrize("module", [compat, calls, ddp, dispatch, operators, patches, recording])
def test_every_name_has_a_test(module):
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_compat*.py"))
    names = re.findall(
        r"^(?:def |class )?([a-zA-Z]\w+)(?:\(|:| =)", inspect.getsource(module), re.M
    )
    prefix = module.__name__.rpartition(".")[2]
    assert names
    types = ("Listener", "Backend", "Context", "Handler")
    assert not [n for n in names if f"{prefix}.{n}" not in tests and not n.endswith(types)]
