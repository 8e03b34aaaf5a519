"""Mirrored training has the bits of plain training. The other test_mirror files build on this."""

import contextlib
import copy
import functools
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire.memory import recorder, saved, tracker
from gradwire.memory.recorder import Recorder
from gradwire.memory.tracker import Policy
from oracle import Custom
from ranks import patched

#: Multiplies the seeds of the sweeps.
WIDTH = int(os.environ.get("MIRROR_SWEEP", "1"))
#: These drop tensors of any size, so that small ones test every path.
POLICIES = [Policy(reach=reach, smallest=1) for reach in (0, 1.5, 16)]


class Forced(nn.Module):
    """Mirrors every pass under one policy, whether that pays or not."""

    def __init__(self, model, policy):
        super().__init__()
        self.model, self.policy = model, policy

    def forward(self, *args):
        return Recorder(self.policy).run(self.model, args, {})


@contextlib.contextmanager
def replays():
    """Collects the names of the operators that are replayed."""
    names, run = [], saved.OpCall.run

    def counted(call, inputs):
        names.append(call.info.name)
        return run(call, inputs)

    with patched(saved.OpCall, "run", counted):
        yield names


def loss_of(output):
    parts = [t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad]
    return sum((t.abs() if t.is_complex() else t).float().sin().sum() for t in parts)


def once(net, inputs):
    (loss := loss_of(net(*inputs))).backward()
    return [loss]


def autocast(net, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(net(*inputs))
    loss.backward()
    return [loss]


def retained(net, inputs):
    loss = loss_of(net(*inputs))
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return [loss]


def double(net, inputs):
    loss = loss_of(net(*inputs))
    leaves = [t for t in (*tree_leaves(inputs), *net.parameters()) if _learns(t)]
    first = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
    (loss + loss_of([g.to_dense() for g in first if g is not None])).backward()
    return [loss, *first]


def two_passes(net, inputs):
    (loss := loss_of([net(*inputs), net(*inputs)])).backward()
    return [loss]


WAYS = [once, autocast, retained, double, two_passes]


def _learns(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def outcome(model, inputs, way, wrap=lambda model: model):
    """All that a step leaves behind, or the error that it raises."""
    model, inputs = copy.deepcopy((model, inputs))
    torch.manual_seed(7)
    try:
        seen = way(wrap(model), inputs)
    except RuntimeError as error:
        return "in place" if "modified by an inplace" in str(error) else str(error)
    leaves = [t for t in (*tree_leaves(inputs), *model.parameters()) if _learns(t) and t.is_leaf]
    return [*seen, *(t.grad for t in leaves), *model.state_dict().values(), torch.get_rng_state()]


def bits(tensor):
    if tensor is None:
        return None
    flat = tensor.detach().to_dense().resolve_conj().flatten()
    # Which of the many NaNs a kernel yields is no result.
    flat = torch.empty(len(flat), dtype=flat.dtype).copy_(flat).masked_fill_(flat.isnan(), 77)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    if isinstance(found, str) or isinstance(expected, str):
        assert found == expected
    else:
        pairs = enumerate(zip(found, expected, strict=True))
        assert [at for at, (one, other) in pairs if bits(one) != bits(other)] == []


def check(model, *inputs, ways=(once,), policies=POLICIES, raises=False):
    """Assert plain training's outcome, and return the operators that were replayed.

    With `raises=None`, plain training may fail or not.
    """
    with replays() as names, patched(tracker, "SMALL", 64):
        for way in ways:
            expected = outcome(model, inputs, way)
            assert raises is None or isinstance(expected, str) == raises, expected
            for policy in policies:
                found = outcome(model, inputs, way, lambda net, p=policy: Forced(net, p))
                assert_same(found, expected)
    return set(names)


def data(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def between(function, width=16, **parts):
    """`function(self, hidden)` between two linear layers."""
    torch.manual_seed(0)

    def forward(self, x):
        return self.last(function(self, self.first(x)))

    return Custom(forward, first=nn.Linear(width, width), last=nn.Linear(width, width), **parts)


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, padding=1)]
    for _ in range(3):
        layers += [nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.2), nn.Conv2d(8, 8, 3, padding=1)]
        nn.init.normal_(layers[-4].weight)
        nn.init.normal_(layers[-4].bias)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(8, 2, 1))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
def test_norms_dropout_and_in_place_operators(layout, training):
    model = convolutional().train(training).to(memory_format=layout)
    names = check(model, torch.randn(4, 3, 9, 7).to(memory_format=layout), ways=WAYS)
    assert {"native_batch_norm", "relu", "convolution", "max_pool2d_with_indices"} <= names
    assert ("dropout mask" in names) == training


def test_the_comparison_notices_a_wrong_replay():
    run = saved.OpCall.run

    def wrong(call, inputs):
        outputs = run(call, inputs)
        outputs[0][8] ^= 64
        return outputs

    with patched(saved.OpCall, "run", wrong), pytest.raises(AssertionError):
        check(between(lambda _, h: F.gelu(h)), data(6, 16))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_and_cells(name):
    torch.manual_seed(0)
    kind, x = getattr(nn, name), data(5, 3, 8)
    check(kind(8, 8, 2, dropout=0.3, bidirectional=True), x, ways=WAYS, raises=None)
    check(kind(8, 8, bias=False, batch_first=True), x)

    def packed(self, x):
        return self.layer(pack_padded_sequence(x, [5, 2, 4], enforce_sorted=False))[0].data

    def stepped(self, x):
        states = [None]
        for word in x:
            states.append(self.cell(word.sin(), states[-1]))
        return states

    check(Custom(packed, layer=kind(8, 8, 2)), x)
    names = check(Custom(stepped, cell=getattr(nn, f"{name}Cell")(8, 8)), x, ways=WAYS)
    assert "sin" in names


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_small_cells_run_unrecorded_beside_large_tensors(name):
    def attend(self, keys):
        states = [None]
        for context in keys[:, :4].unbind(1):
            states.append(state := self.cell(context * 2, states[-1]))
            query = state[0] if name == "LSTM" else state
            states.insert(0, (keys + query[:, None]).tanh().sum(1))
        return states

    def checkpointed(net, inputs):
        cell = getattr(net, "model", net).cell
        cell.forward = functools.partial(checkpoint, cell.forward, use_reentrant=False)
        return once(net, inputs)

    def rejected(net, inputs):
        loss = loss_of(net(*inputs))
        next(net.parameters()).detach().zero_()
        loss.backward()

    def operators_seen(smallest, x):
        with patched(recorder, "_RULES", seen := {}):
            Forced(model, Policy(smallest=smallest))(x)
        return {rule.name for rule, _, _ in seen.values()}

    torch.manual_seed(0)
    model, x = Custom(attend, cell=getattr(nn, f"{name}Cell")(8, 8)), data(2, 32, 8)
    policies = [Policy(smallest=1024)]
    assert "tanh" in check(model, x, ways=[*WAYS, checkpointed], policies=policies)
    check(model, x, ways=[rejected], policies=policies, raises=True)
    assert "addmm" in operators_seen(64, x) - operators_seen(1024, x)


def test_a_fused_lstm_gets_its_workspace_back():
    assert "mkldnn_rnn_layer" in check(nn.LSTM(8, 8, 2), data(5, 3, 8), ways=[once, retained])


def test_attention_with_a_row_that_is_all_masked():
    def attend(_, h):
        mask = torch.ones(32, 32, dtype=torch.bool).tril(-1)
        heads = h.view(2, 32, 2, 8).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads.cos(), heads, mask, 0.1)
        return mixed.transpose(1, 2).flatten(2)

    assert {"safe_softmax", "bmm"} <= check(between(attend), data(2, 32, 16), ways=WAYS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_fused_dropout_that_gpus_use(dtype):
    model = between(lambda _, h: torch.native_dropout(F.gelu(h), 0.3, True)[0]).to(dtype)
    names = check(model, data(7, 16, dtype=dtype), ways=[once, double])
    assert ("dropout mask" if dtype == torch.bfloat16 else "dropout") in names


@pytest.mark.parametrize("options", [{}, {"level": "deep"}, {"budget": "7MiB"}])
def test_training_with_changing_shapes(options):
    def way(net, _):
        optimizer = torch.optim.Adam(net.parameters())
        for batch, side in [(16, 32), (16, 32), (15, 32), (2, 4), (2, 4), (16, 33)]:
            optimizer.zero_grad()
            loss_of(net(torch.randn(batch, 3, side, side))).backward()
            optimizer.step()
        return []

    expected = outcome(model := convolutional(), (), way)
    with replays() as names:
        assert_same(outcome(model, (), way, lambda net: gradwire.mirror(net, **options)), expected)
    assert "relu" in names
