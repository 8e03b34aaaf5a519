"""Pins the private torch APIs behind the DDP class, torch's clipping, the scaler and compile."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.overrides import TorchFunctionMode

from gradwire import compat
from gradwire.compat import calls, ddp, operators, patches


class Calls(TorchFunctionMode):
    """The functions that get `tensor` as their first argument, or in it."""

    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.seen = tensor, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        firsts = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        if any(each is self.tensor for each in firsts) and func.__name__ != "__get__":
            self.seen.add(func)
        return func(*args, **(kwargs or {}))


def called_on_a_gradient(action):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    with Calls(weight.grad) as mode:
        action(weight)
    return mode.seen


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_and_zeroing_call_only_known_operators(foreach):
    by_norm = called_on_a_gradient(lambda w: nn.utils.clip_grad_norm_(w, 0.1, foreach=foreach))
    assert by_norm == {operators.NORMS if foreach else operators.NORM[0]} | {
        operators.MULTIPLYING[foreach]
    }
    by_value = called_on_a_gradient(lambda w: nn.utils.clip_grad_value_(w, 0.1, foreach=foreach))
    assert by_value == set(operators.CLAMPING[1:] if foreach else operators.CLAMPING[:1])
    zeroing = called_on_a_gradient(lambda w: optim.SGD([w], foreach=foreach).zero_grad(False))
    assert zeroing - {torch.Tensor.requires_grad_} == {operators.ZEROING[foreach]}


def unscale(weight):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.unscale_(optim.SGD([weight]))


def test_a_scaler_calls_only_the_known_operator():
    assert called_on_a_gradient(unscale) == {operators.UNSCALE}


def test_dividing_in_place_is_a_known_change():
    def divide(weight):
        weight.grad /= 2

    assert called_on_a_gradient(divide) == {operators.DIVIDING[0]} <= set(operators.CHANGES)


def test_a_step_knows_its_hooks_and_its_depth():
    class Deeper(optim.SGD):
        def step(self):
            super().step()

    optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer, depths = Deeper([nn.Parameter(torch.ones(1))]), []
    assert not compat.has_step_pre_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: depths.append(compat.steps_running(optimizer)))
    assert compat.has_step_pre_hooks(optimizer)
    optimizer.step()
    assert depths == [1, 2] and compat.steps_running(optimizer) == 0


def test_torch_gives_an_optimizer_no_attribute_that_passes_for_its_own():
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))])
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.count = 1
    assert list(filter(compat.is_own_attribute, vars(optimizer))) == ["count"]


def test_a_module_call_is_seen_from_inside():
    module, seen = nn.Identity(), []
    module.forward = lambda: seen.append(calls.is_running())
    module()
    assert seen == [True] and not calls.is_running()


def test_a_state_dict_tells_of_its_aliases():
    model, told = nn.BatchNorm1d(2), {}
    with patches.state_dicts_watched(told.__setitem__):
        model.state_dict(keep_vars=True)
        assert not told
        state = model.state_dict()
    assert told[model.weight] is state["weight"] and told[model.bias] is state["bias"]
    assert told[model.running_mean] is state["running_mean"] and len(told) == len(state)


class Marked(nn.Parameter):
    pass


class Listener:
    def __init__(self, model, nbytes):
        self.ids, self.nbytes, self.events = set(map(id, model.parameters())), nbytes, []

    @contextmanager
    def tracing(self):
        self.events.append("told")
        yield

    def is_guarded(self, tensor):
        return id(tensor) in self.ids

    def plain_class(self, tensor):
        return nn.Parameter if type(tensor) is Marked else type(tensor)

    def piece_bytes(self, inputs):
        self.events.append(len(self.ids & set(map(id, inputs))))
        return self.nbytes

    def open(self, tensors):
        if count := sum(map(self.is_guarded, tensors)):
            self.events.append(f"{count} opened")
        return tensors


@pytest.mark.parametrize(("nbytes", "pieces"), [(None, 1), (2**20, 3)])
def test_the_compiler_tells_before_it_traces_and_cuts_a_graph_on_request(nbytes, pieces):
    torch.compiler.reset()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
    listener = Listener(model, nbytes)
    with patches.compiler_watched(listener):
        compiled = torch.compile(model, backend=lambda g, _: listener.events.append("graph") or g)
        compiled(torch.ones(1, 512))
        model[0].weight.__class__ = Marked
        compiled(torch.ones(1, 512))
    torch.compiler.reset()
    runs = [f"{6 // pieces} opened"] * 2 * pieces
    assert listener.events == ["told", 6, *["graph"] * pieces, *runs]


@pytest.fixture
def group():
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_group_tells_its_timeout(group):
    assert ddp.group_timeout(group, torch.device("cpu")) == 77


def test_ddp_arms_a_backend_for_each_averaged_pass_and_can_go_back_to_its_reducer(group):
    class Plugged(ddp.Pluggable):
        def _open_backend(self, params):
            events.append(len(params))
            return Backend()

    class Backend:
        def arm(self, factor):
            events.append(factor)

        def follow_first(self, buffers):
            events.append(f"{len(buffers)} buffers")
            return True

    events = []
    wrapper = Plugged(nn.BatchNorm1d(2))
    assert isinstance(wrapper, ddp.TorchsClass) and ddp.is_served(wrapper)
    wrapper(torch.ones(2, 2))
    with wrapper.no_sync():
        wrapper(torch.ones(2, 2))
    assert events == [2, "3 buffers", 1.0, "3 buffers"]
    wrapper._use_torchs_reducer()
    wrapper(torch.ones(2, 2)).sum().backward()
    assert len(events) == 4 and not ddp.is_served(wrapper)
