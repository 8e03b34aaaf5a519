"""`Subspace` on many kinds of model, against a copy whose weights are set by hand."""

import copy
import gc
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from gradwire import Subspace
from gradwire.errors import UsageError
from gradwire.subspace.projections import KINDS
from oracle import scripted

DIM = 7
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:None of the inputs")


class Net(nn.Module):
    """Its forward is `run(self, x)`, for inputs of shape (3, 4, 6)."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def words(x):
    return x[..., 0].abs().mul(3).long().clamp(max=8)


def tied():
    net = Net(
        lambda n, x: n.head(n.table(words(x))), table=nn.Embedding(9, 6), head=nn.Linear(6, 9)
    )
    net.head.weight = net.table.weight
    return net


def frozen():
    net = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4))
    net[0].weight.requires_grad_(False)
    return net


def convolution():
    net = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))
    return net.extend([nn.Dropout(), nn.Conv2d(4, 3, 1)]).to(memory_format=torch.channels_last)


def checkpointed(reentrant):
    def run(net, x):
        for block in net.blocks:
            x = checkpoint(block, net.first(x), use_reentrant=reentrant)
        return x

    blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(2)]
    return Net(run, first=nn.Linear(6, 6), blocks=nn.ModuleList(blocks))


def listed():
    net = Net(lambda n, x: x @ n.kept["all"][0].T + n.kept["all"][1], layer=nn.Linear(6, 4))
    net.kept = {"all": [net.layer.weight, net.layer.bias]}
    return net


MODELS = {
    "tied": tied,
    "shared layer": lambda: nn.Sequential(layer := nn.Linear(6, 6), nn.Tanh(), layer),
    "frozen": frozen,
    "convolution": convolution,
    "lstm": lambda: Net(lambda n, x: n.rnn(x)[0], rnn=nn.LSTM(6, 5, 2, bidirectional=True)),
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "sparse": lambda: Net(lambda n, x: n.table(words(x)), table=nn.Embedding(9, 6, sparse=True)),
    "unused": lambda: Net(lambda n, x: n.used(x), spare=nn.Linear(2, 2), used=nn.Linear(6, 3)),
    "scalar": lambda: Net(
        lambda n, x: n.f(x) * n.k, f=nn.Linear(6, 3), k=nn.Parameter(torch.ones(()))
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(6, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(6, 4)),
    "complex": lambda: Net(lambda n, x: n.f(x + 1j).abs(), f=nn.Linear(6, 3, dtype=torch.cfloat)),
    "checkpoint": lambda: checkpointed(False),
    "reentrant checkpoint": lambda: checkpointed(True),
    "weights in a list": listed,
}


def real(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def moved(model, dim=DIM, **options):
    subspace = Subspace(model, dim, **options)
    nn.init.normal_(subspace.z)
    return subspace


def by_hand(model, subspace):
    """Give `model` the subspace's weights. The function returned gives z's gradient from its."""
    params = [param for param in model.parameters() if param.requires_grad]
    sizes = [real(param).numel() for param in params]
    projection = KINDS[subspace.projection](
        sum(sizes), subspace.dim, subspace.seed, subspace.z.device
    )
    matrix = torch.stack([projection.project(unit) for unit in torch.eye(subspace.dim)], 1)
    for param, part in zip(params, (matrix @ subspace.z.detach()).split(sizes), strict=True):
        real(param.data).add_(part.view(real(param).shape))

    def gradient():
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        return matrix.T @ torch.cat([real(grad).flatten() for grad in grads])

    return gradient


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


def close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.fixture
def x():
    return seeded(torch.randn, 3, 4, 6)


@pytest.mark.parametrize("name", MODELS)
def test_at_zero_it_has_the_models_bits(name, x):
    model, subspace = seeded(MODELS[name]), Subspace(seeded(MODELS[name]), DIM)
    assert [tuple(param.shape) for param in subspace.parameters()] == [(DIM,)]
    assert torch.equal(seeded(subspace, x), seeded(model, x))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(subspace.eval()(x), model.eval()(x))


@pytest.mark.parametrize("projection", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradient_and_export_match_weights_set_by_hand(name, projection, x):
    model, oracle = seeded(MODELS[name]), seeded(MODELS[name])
    params = {param: param.detach().clone() for param in model.parameters()}
    subspace = moved(model, projection=projection, seed=3)
    gradient = by_hand(oracle, subspace)
    # Two passes share one backward, as in a Siamese network.
    found, wanted = (seeded(lambda f: f(x) * f(x + 1), f) for f in (subspace, oracle))
    close(found, wanted)
    (found.sum() + wanted.sum()).backward()
    close(subspace.z.grad, gradient())
    assert subspace.z.grad.all()
    close(subspace.export(), oracle.state_dict())
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert all(torch.equal(p, was) and p.grad is None for p, was in params.items())


@dataclass
class Output:
    logits: torch.Tensor


def test_checkpoints_behind_an_object_and_a_view_changed_in_place(x):
    def build():
        return Net(lambda n, x: [Output(n.inner(x).flatten())], inner=checkpointed(False))

    subspace, oracle = moved(seeded(build)), seeded(build)
    gradient = by_hand(oracle, subspace)
    for model in (subspace, oracle):
        loss = model(x)[0].logits.mul_(2).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    close(subspace.z.grad, gradient())


@pytest.mark.parametrize(("reentrant", "on"), [(False, "layer"), (True, "layer"), (False, "slope")])
def test_checkpoints_under_a_loss_that_skips_the_outputs(reentrant, on, x):
    def build():
        return nn.Sequential(checkpointed(reentrant), nn.Linear(6, 1))

    subspace, oracle, hidden = moved(seeded(build)), seeded(build), []
    gradient = by_hand(oracle, subspace)
    for call, model in ((subspace, subspace.model), (oracle, oracle)):
        model[0].register_forward_hook(lambda _, __, output: hidden.append(output))
        output = call(x.requires_grad_())
        if on == "slope":
            hidden.extend(torch.autograd.grad(output.sum(), x, create_graph=True))
        (100 * hidden[-1].square().sum()).backward()
    close(subspace.z.grad, gradient())


def test_two_subspaces_of_one_model_in_one_backward(x):
    model = checkpointed(False)
    pair = [moved(model, seed=seed) for seed in (0, 1)]
    alone = [torch.autograd.grad(each(x).sum(), each.z)[0] for each in pair]
    sum(each(x).sum() for each in pair).backward()
    close([each.z.grad for each in pair], alone)
    assert all(type(param) is nn.Parameter for param in model.parameters())


def test_an_error_leaves_the_model_its_own_weights(x):
    subspace = moved(frozen())
    with pytest.raises(RuntimeError, match="shapes"):
        subspace(x[..., :2])
    x.requires_grad_().register_hook(lambda _: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        subspace(x).sum().backward()
    assert all(type(param) is nn.Parameter for param in subspace.model.parameters())


@pytest.mark.parametrize("name", ["attention", "lstm"])
def test_a_passs_weights_go_without_the_collector(name, x):
    subspace, seen = moved(MODELS[name]()), []
    subspace.model.register_forward_hook(
        lambda m, *_: seen.append(weakref.ref(next(m.parameters())))
    )
    gc.disable()
    try:
        subspace(x).sum().backward()
        assert seen[0]() is None
    finally:
        gc.enable()


def test_threads_take_turns(x):
    subspace = moved(frozen())
    wanted = subspace(x)
    subspace.model[1].register_forward_hook(lambda *_: time.sleep(0.005))
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found, wanted) for found in pool.map(subspace, [x] * 6))
    assert all(type(param) is nn.Parameter for param in subspace.model.parameters())


def test_applied_serves_other_methods_and_penalties():
    subspace, oracle = moved(seeded(frozen)), seeded(frozen)
    gradient = by_hand(oracle, subspace)
    with subspace.applied() as model:
        penalty = model[2].weight.square().sum()
    (penalty + oracle[2].weight.square().sum()).backward()
    close(subspace.z.grad, gradient())


def test_second_derivatives_and_torch_func(x):
    subspace, x = moved(frozen()).double(), x.double()

    def loss(z, x=x):
        return torch.func.functional_call(subspace, {"z": z}, x).square().sum()

    assert torch.autograd.gradcheck(loss, subspace.z, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, subspace.z)
    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(subspace.z.detach(), x)
    close(each, torch.stack([torch.autograd.grad(loss(subspace.z, s), subspace.z)[0] for s in x]))


@pytest.mark.parametrize(
    "way", ["compile outside", "compile inside", "script", "deepcopy", "pickle"]
)
def test_other_forms_give_the_same(way, x):
    plain, model = moved(seeded(frozen)), seeded(frozen)
    if way in ("compile inside", "script"):
        model = scripted(model) if way == "script" else torch.compile(model, backend="eager")
    other = Subspace(model, DIM)
    if way == "compile outside":
        other = torch.compile(other, backend="eager")
    elif way in ("deepcopy", "pickle"):
        other = copy.deepcopy(other) if way == "deepcopy" else pickle.loads(pickle.dumps(other))
    (z,) = other.parameters()
    for scale in (1, 2):
        z.data.copy_(plain.z.data.mul_(scale))
        found, wanted = other(x), plain(x)
        close(found, wanted)
        close(torch.autograd.grad(found.sum(), z), torch.autograd.grad(wanted.sum(), plain.z))


def test_it_is_an_ordinary_submodule(x):
    subspace = Subspace(convolution(), DIM)
    parent = nn.Sequential(subspace).eval().double()
    assert [name for name, _ in parent.named_parameters()] == ["0.z"]
    assert dict(parent.named_buffers()) == dict(subspace.model.named_buffers("0.model"))
    assert not subspace.model[2].training
    assert torch.equal(parent(x.double()), subspace.model(x.double()))


def test_a_bfloat16_model_has_a_float32_z(x):
    model = frozen().bfloat16()
    subspace = Subspace(model, DIM)
    found = subspace(x.bfloat16())
    found.sum().backward()
    assert torch.equal(found, model(x.bfloat16()))
    assert subspace.z.grad.dtype == torch.float32 and subspace.z.grad.all()


def test_a_padding_row_stays_so_the_gradient_is_true():
    table = nn.Embedding(4, 3, padding_idx=2)
    subspace = moved(Net(lambda n, x: n.table(x) * n.k, k=nn.Parameter(torch.ones(3)), table=table))
    rows = subspace.double().export()["table.weight"]
    assert (rows != table.weight).all(1).tolist() == [True, True, False, True] and not rows[2].any()
    assert torch.autograd.gradcheck(lambda _: subspace(torch.arange(4)), subspace.z)


def test_weights_tied_through_data_stay_tied():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
    model[1].weight.data = model[0].weight.data
    subspace = moved(model)
    assert subspace.size == 36
    assert torch.equal(*subspace.export().values())


def test_parts_of_one_storage_must_not_overlap():
    whole = torch.randn(4, 6)
    assert Subspace(nn.ParameterList(whole.chunk(2, 1)), DIM).size == 24
    with pytest.raises(UsageError, match="1 shares its memory"):
        Subspace(nn.ParameterList([whole, whole.T]), DIM)


def test_a_weight_that_cannot_be_moved_is_refused(x):
    layer = nn.Linear(6, 4)
    weight = layer.weight
    with pytest.raises(UsageError, match=r"reads layer\.weight through a closure"):
        Subspace(Net(lambda n, x: F.linear(x, weight, n.layer.bias), layer=layer), DIM)(x)


def test_a_changed_model_is_refused(x):
    subspace = Subspace(frozen(), DIM)
    subspace.model[2] = nn.Linear(5, 9)
    with pytest.raises(UsageError, match=r"2\.weight has gone, or changed its shape"):
        subspace(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 0}, "from 1 to 29,"),
        ({"dim": 30}, "from 1 to 29,"),
        ({"dim": 2.0}, "whole number"),
        ({"dim": True}, "whole number"),
        ({"projection": "sparse"}, "Choose from fastfood, dense"),
        ({"seed": -1}, "seed must be"),
        ({"model": F.relu}, "takes a torch.nn.Module"),
        ({"model": nn.ReLU()}, "no trainable weight"),
        ({"model": nn.LazyLinear(3)}, "weight has no values yet"),
        ({"model": nn.Linear(3, 3, device="meta")}, "weight has no values yet"),
        ({"model": nn.ParameterList([torch.eye(3).to_sparse()])}, "not an ordinary tensor"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        Subspace(**{"model": frozen(), "dim": DIM, **arguments})
