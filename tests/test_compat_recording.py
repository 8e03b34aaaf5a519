"""Pins each private torch API that mirroring uses, so that an upgrade fails here first."""

import copy

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor

from gradwire import compat
from gradwire.compat import calls, patches, recording
from gradwire.memory import operators, saved, shortcuts
from gradwire.memory.operators import OpGroup
from test_mirror import between, check, data


def test_a_call_override_runs_and_is_not_copied():
    layer, x = nn.ReLU(), torch.ones(2)
    calls.override(layer, lambda x: calls.own_call(layer)(x) + 1)
    assert layer(x).tolist() == [2, 2] and copy.deepcopy(layer)(x).tolist() == [1, 1]
    calls.override(layer, None)
    assert calls.override_of(layer) is None


class Seeing(recording.RecordingMode):
    """Notes what `look` says of each operator."""

    def __init__(self, look=str):
        super().__init__()
        self.look, self.seen = look, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(self.look(operator))
        return operator(*args, **(kwargs or {}))


def test_modes_autocast_and_autograd_can_be_switched_off():
    x = data(2, 2)
    with Seeing() as mode:
        with recording.no_dispatch_modes():
            x.sin()
        x.cos()
    assert mode.seen == ["aten.cos.default"]
    with torch.autocast("cpu"):
        assert recording.any_autocast() and (x @ x).dtype == torch.bfloat16
        with recording.no_autocast():
            assert not recording.any_autocast() and (x @ x).dtype == torch.float32
    with recording.no_autograd():
        assert x.sin().grad_fn is None


def test_a_mode_can_have_autocast_back():
    def look(_):
        with recording.as_outside_a_mode(autocast=True):
            inside = torch.is_autocast_enabled("cpu")
        return torch.is_autocast_enabled("cpu"), inside

    x = torch.ones(1)
    with torch.autocast("cpu"), Seeing(look) as mode:
        x.sin()
    assert mode.seen == [(False, True)]
    assert recording.has_autocast_rule(torch.ops.aten.mm.default, "cpu")
    assert not recording.has_autocast_rule(torch.ops.aten.sin.default, "cpu")


def test_chosen_calls_are_hidden_from_a_mode():
    """A process calls `recording.unwatched` once, and `hiding_composites` is that call."""
    one, two = torch.ones(1, 2, 2), torch.ones(2, 2, 2)
    with Seeing() as mode, operators.hiding_composites():
        one @ two
        assert not mode.seen
        two @ two
    assert "aten.bmm.default" in mode.seen


def test_a_cell_is_hidden_only_from_a_lone_mode_and_its_hook():
    class Skipping(Seeing):
        def pack(self, tensor):
            self.seen.append("pack")
            return tensor

        def can_skip(self, args):
            return True

    cell, x, mode = nn.GRUCell(2, 2), data(1, 2), Skipping()
    with saved_tensors_hooks(mode.pack, lambda x: x), operators.hiding_composites(), mode:
        cell(x, x)
        assert not mode.seen
        x.sin()
        assert mode.seen == ["pack", "aten.sin.default"]
        for other in (Seeing(), saved_tensors_hooks(lambda x: x, lambda x: x)):
            mode.seen.clear()
            with other:
                cell(x, x)
            assert "aten.addmm.default" in mode.seen


def test_operators_and_their_tensors():
    assert recording.schema(torch.ops.aten.neg_.default).is_mutable
    assert recording.schema(torch.ops.higher_order.cond) is None
    x, weight = torch.eye(2), data(2)
    counts = [len(recording.storages_in(each)) for each in (x, x.to_sparse(), x.to_mkldnn())]
    assert counts == [1, 2, 0]
    assert [recording.is_weight(each) for each in (weight, weight[1:], weight * 2, x)] == [
        1,
        1,
        0,
        0,
    ]


def test_transforms_and_inference_make_no_plain_tensors():
    seen = [recording.makes_plain_tensors()]
    torch.vmap(lambda x: seen.append(recording.makes_plain_tensors()) or x)(torch.ones(2))
    with torch.inference_mode():
        assert [*seen, recording.makes_plain_tensors()] == [True, False, False]


def test_nodes_are_counted():
    before = recording.nodes_made()
    data(2).sin().cos()
    assert recording.nodes_made() == before + 2


def test_when_recording_is_possible():
    assert recording.can_record()
    for context in (torch.autograd.graph.save_on_cpu, forward_ad.dual_level, FakeTensorMode):
        with context():
            assert not recording.can_record()


def test_ordinary_tensors():
    x = torch.ones(2, 2)
    assert all(map(recording.is_ordinary, (x, x.T, x.long(), nn.Parameter(x))))
    with torch.inference_mode():
        others = [x + 1]
    others += [x.to_sparse(), x.to_mkldnn(), x.to("meta"), x.cfloat().conj(), TwoTensor(x, x)]
    assert not any(map(recording.is_ordinary, others))


def test_a_counter_follows_its_tensor_and_holds_no_memory():
    x = torch.ones(4)
    counter, storage = recording.counter_of(x), x.untyped_storage()
    x[1:].zero_()
    alias = recording.with_counter(torch.ones(3), counter)
    assert compat.version(counter) == compat.version(alias) == 1
    assert recording.is_in_use(storage)
    del x
    assert not recording.is_in_use(storage)


def test_a_backward_pass_tells_whether_it_keeps_the_graph():
    seen, x = [], data(1)
    x.register_hook(lambda _: seen.append(recording.backward_keeps_graph()))
    x.register_hook(lambda _: compat.after_this_backward(lambda: seen.append("end")))
    (y := x * 2).backward(retain_graph=True)
    y.backward()
    assert [*seen, recording.backward_keeps_graph()] == [True, "end", False, "end", None]


def test_settings_are_put_back():
    before = recording.settings(backends=True)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        other = recording.settings(backends=True)
    with recording.settings_as(other):
        assert recording.settings(backends=True) == other != before
    assert recording.settings(backends=True) == before


def test_only_16_bit_matmuls_may_be_emulated():
    assert not recording.cpu_emulates(torch.float32)
    assert {type(recording.cpu_emulates(each)) for each in (torch.bfloat16, torch.half)} == {bool}


def test_allocations_are_listed():
    assert not recording.is_profiling()
    with recording.cpu_allocations() as changes:
        assert recording.is_profiling()
        first, second = torch.empty(100), torch.empty(7)
        del first, second
    assert changes == [400, 28, -400, -28] and not recording.is_profiling()
    with torch.profiler.profile():
        assert recording.is_profiling()


def test_operator_groups():
    aten = torch.ops.aten
    assert recording.runner(aten.neg.default)(torch.ones(())) == -1
    assert all(hasattr(aten, name) for name in operators._GROUPS)
    unknown = (aten.cumsum.default, aten.add.out, aten.rand_like.default, aten.normal_.default)
    assert {operators.rule_for(each).group for each in unknown} == {OpGroup.UNKNOWN}
    assert operators.rule_for(aten.tanh_.default).group is OpGroup.POINTWISE
    assert operators.rule_for(aten.native_batch_norm.default).writes[0] == (3, "running_mean")


def test_a_subclass_that_writes_to_what_it_wraps():
    def function(_, h):
        made = h.sin()
        TwoTensor(made.detach(), made.detach().clone()).mul_(2)
        return made * h.cos()

    assert check(between(function), data(6, 16))


def test_bits_and_copies():
    for count in (1, 63, 64, 1000):
        mask = torch.empty(count).bernoulli_()
        assert torch.equal(shortcuts.from_bits(shortcuts.to_bits(mask), mask.dtype)[:count], mask)
    storage = torch.arange(40.0).untyped_storage()[4:]
    twin = saved.aligned_copy(storage)
    assert twin.tolist() == storage.tolist() and twin.data_ptr() % 64 == 4


def test_the_compiler_tells_of_what_it_inlines_and_runs():
    layer, inlined, traced, inside = nn.Linear(2, 2), [], [], []
    note = recording.run_while_compiling(lambda: traced.append(True))

    def forward(x):
        note()
        return layer(x).sin()

    def pack(tensor):
        inside.append(recording.in_compiled_graph())
        return tensor

    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    with patches.inlined_calls_watched(inlined.append):
        compiled(torch.ones(2))
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        count = len(traced)
        compiled(torch.ones(2))
    assert layer in inlined and len(traced) == count > 0
    assert inside and all(inside) and not recording.in_compiled_graph()
