"""Every layer of torch.nn, and random programs, keep their bits. MIRROR_SWEEP=N widens both."""

import inspect
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradwire.memory.tracker import Policy
from oracle import Custom
from test_mirror import POLICIES, WAYS, WIDTH, check, data, once

pytestmark = pytest.mark.filterwarnings("ignore")

#: Arguments by name, for layers with 4 channels and inputs whose every side is 4.
_ARGUMENTS = {
    **dict.fromkeys(("in_features", "in1_features", "in2_features", "out_features"), 4),
    **dict.fromkeys(("in_channels", "out_channels", "num_channels", "num_features"), 4),
    **dict.fromkeys(("input_size", "hidden_size", "embed_dim", "d_model", "normalized_shape"), 4),
    **dict.fromkeys(("kernel_size", "output_size", "num_groups", "groups", "size", "nhead"), 2),
    **dict.fromkeys(("upscale_factor", "downscale_factor", "num_heads", "norm_type"), 2),
    "padding": 1,
    "value": 0.5,
    "threshold": 0.1,
}
_SPECIAL = {
    "AdaptiveLogSoftmaxWithLoss": lambda: _with(
        nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2], 2), lambda f, x: f(x, torch.arange(4))
    ),
    "CTCLoss": lambda: _with(
        nn.CTCLoss(), lambda f, x: f(x.log_softmax(2), torch.ones(4, 2).long(), [4] * 4, [2] * 4)
    ),
    "Embedding": lambda: _with(nn.Embedding(9, 4, max_norm=1), lambda f, x: f(x.argmax(-1)) * x),
    "EmbeddingBag": lambda: _with(nn.EmbeddingBag(9, 4), lambda f, x: f(x.argsort(1)) * x),
    "Fold": lambda: nn.Fold(3, 2),
    "FractionalMaxPool2d": lambda: nn.FractionalMaxPool2d(2, 2),
    "FractionalMaxPool3d": lambda: nn.FractionalMaxPool3d(2, 2),
    "LinearCrossEntropyLoss": lambda: _with(
        nn.LinearCrossEntropyLoss(4, 4), lambda f, x: f(x, torch.arange(4))
    ),
    **{
        f"MaxUnpool{n}d": lambda n=n: _with(
            getattr(nn, f"MaxUnpool{n}d")(2),
            lambda f, x: f(*getattr(F, f"max_pool{n}d")(x, 2, return_indices=True)),
        )
        for n in (1, 2, 3)
    },
    "Transformer": lambda: nn.Transformer(4, 2, 1, 1, 8),
    "TransformerEncoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2),
    "TransformerDecoder": lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 2),
    "Unflatten": lambda: nn.Unflatten(1, (2, 2)),
    **{
        name: lambda name=name: getattr(nn, name)(scale_factor=2)
        for name in ("Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d")
    },
}
_NO_LAYERS = {
    *("Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Container"),
    *("DataParallel", "RNNBase", "RNNCellBase"),
}
LAYERS = [
    name
    for name, kind in inspect.getmembers(nn, inspect.isclass)
    if issubclass(kind, nn.Module) and name not in _NO_LAYERS
]
_CALLS = [
    lambda f, x: f(x),
    lambda f, x: f(x, x.detach().argmax(1)),
    lambda f, x: f(x, x.detach().argsort(1)),
    lambda f, x: f(x.sigmoid(), x.flip(0).cos().square()),
    lambda f, x: f(x, x.cos(), x.exp()),
    lambda f, x: f(x, x.cos(), x.detach()[:, 0].sign()),
]


def _with(layer, call):
    return Custom(lambda self, x: call(self.layer, x), layer=layer)


def _build(name, **options):
    if name in _SPECIAL:
        return _SPECIAL[name]()
    kind = nn.RNNBase if name in ("RNN", "GRU", "LSTM") else getattr(nn, name)
    parameters = inspect.signature(kind).parameters
    needed = [key for key, p in parameters.items() if p.default is p.empty and key in _ARGUMENTS]
    chosen = {key: value for key, value in options.items() if key in parameters}
    return getattr(nn, name)(**{key: _ARGUMENTS[key] for key in needed}, **chosen)


def _surrounded(layer, call):
    """The layer reads a value that can be dropped, and so can what is made of its result."""

    def forward(self, x):
        result = call(self.layer, (x * self.scale).sin())
        result = result[0] if isinstance(result, tuple) else result
        return (result * 1.5).cos() * result

    return Custom(forward, layer=layer, scale=nn.Parameter(torch.randn(4)))


def _fitting(name, **options):
    for dims in (3, 4, 5, 2):
        for call in _CALLS:
            model, x = _surrounded(_build(name, **options), call), data(*[4] * dims)
            try:
                model(x).sum().backward()
            except (
                RuntimeError,
                TypeError,
                ValueError,
                AssertionError,
                IndexError,
                AttributeError,
            ):
                continue
            model.zero_grad()
            for param in model.parameters():
                nn.init.normal_(param)
            return model, x
    raise AssertionError(f"Add a way to call {name}.")


@pytest.mark.parametrize("part", range(4))
def test_every_stock_layer(part):
    for at, name in list(enumerate(LAYERS))[part::4]:
        torch.manual_seed(at)
        model, x = _fitting(name, inplace=at % 2 == 0, track_running_stats=True)
        print(name)
        assert check(model, x, policies=POLICIES[1:2])
        ways = WAYS if WIDTH > 1 else [WAYS[1 + at % 4]]
        check(model, x, ways=ways, policies=POLICIES[:: 1 if WIDTH > 1 else 3], raises=None)
        if WIDTH > 1:
            model, x = _fitting(name, inplace=at % 2 == 1, affine=at % 2 == 1)
            check(model, x, ways=WAYS, raises=None)
            check(model.eval(), x, ways=WAYS, raises=None)


#: In random programs, these leave the 8 x 8 values and the cell alone, and drop wider values.
_COARSE = [Policy(reach=reach, smallest=1100) for reach in (0, 16)]


def _assign(a, b):
    a[:, ::2] = b[:, 1::2]
    return a


def _gates(m, a, b):
    one, other = torch.cat([a, b], 1).unsafe_chunk(2, 1)
    return one.sigmoid_() * other.tanh_()


def _quietly(a, b):
    a.data.add_(b.data)
    return a


#: Each maps two 8 x 8 values to one.
_PURE = [
    *(lambda m, a, b, f=f: f(a) for f in (torch.sin, torch.tanh, torch.relu, F.gelu, F.silu)),
    *(lambda m, a, b, f=f: f(a) for f in (torch.sigmoid, torch.clone, torch.t, F.dropout, F.rrelu)),
    *(lambda m, a, b, f=f: f(a, b) for f in (torch.add, torch.mul, torch.sub, torch.maximum)),
    lambda m, a, b: a * 0.5,
    lambda m, a, b: a @ b / 4,
    lambda m, a, b: (a[None] @ b[None])[0].softmax(0),
    lambda m, a, b: m.linear(a.float()),
    lambda m, a, b: m.linear(a.float()) + b,
    lambda m, a, b: m.conv(a[None].float())[0],
    lambda m, a, b: m.batch_norm(a),
    lambda m, a, b: m.layer_norm(a),
    lambda m, a, b: m.cell(a.float(), (b.float(), a.float()))[0],
    lambda m, a, b: a + m.batch_norm.running_var * m.linear.weight,
    lambda m, a, b: a[:1].expand(8, 8) * b,
    lambda m, a, b: a.mean(0).sin() + b,
    lambda m, a, b: torch.cat([a[:3], b[3:]]),
    lambda m, a, b: (a[:, None] + b).tanh().mean(1),
    lambda m, a, b: torch.where(a > 0, b, 0.1),
    lambda m, a, b: a.cumsum(0) + torch.rand_like(b),
    lambda m, a, b: a.detach() * b,
    lambda m, a, b: a.bfloat16().float(),
    lambda m, a, b: a * torch.bernoulli(b.detach().sigmoid()),
    lambda m, a, b: torch.native_dropout(a, 0.25, True)[0],
    lambda m, a, b: F.max_pool2d(a[None], 3, 1, 1)[0],
    lambda m, a, b: (a[:, None] + m.cell(b.float())[0]).sin().cos().mean(1),
    _gates,
]
_IN_PLACE = [
    *(lambda m, a, b, f=f: f(a) for f in (torch.relu_, torch.tanh_, F.elu_, F.hardtanh_)),
    lambda m, a, b: F.silu(a, inplace=True),
    lambda m, a, b: F.dropout(a, inplace=True),
    lambda m, a, b: a.add_(b),
    lambda m, a, b: a.mul_(b),
    lambda m, a, b: a.masked_fill_(b > 0, 1),
    lambda m, a, b: a.copy_(b),
    lambda m, a, b: a.t_(),
    lambda m, a, b: (a[2:5].mul_(2), a)[1],
    lambda m, a, b: _assign(a, b),
    lambda m, a, b: _quietly(a, b),
]


def program(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    lines = []
    for _ in range(draw.randint(4, 24)):
        operator = draw.choice(_IN_PLACE if draw.random() < 0.15 else _PURE)
        lines.append((operator, *(-1 - int(draw.expovariate(rate)) for rate in (1.2, 0.4))))
    results, memory = draw.randint(1, 3), draw.choice([2, 4, 99])

    def forward(self, x):
        values = [self.linear(x), x.cos()]
        for operator, *places in lines:
            a, b = (values[max(place, -len(values))] for place in places)
            values = [*values[-memory:], operator(self, a, b)]
        return values[-results:]

    layers = {"linear": nn.Linear(8, 8), "conv": nn.Conv1d(8, 8, 3, padding=1)}
    layers |= {"batch_norm": nn.BatchNorm1d(8), "layer_norm": nn.LayerNorm(8)}
    model = Custom(forward, cell=nn.LSTMCell(8, 8), **layers)
    for param in model.parameters():
        nn.init.normal_(param, std=0.5)
    return model, data(8, 8)


@pytest.mark.parametrize("part", range(2 * WIDTH))
def test_random_programs(part):
    replayed = 0
    for seed in range(40 * part, 40 * part + 40):
        print("seed", seed)
        model, x = program(seed)
        ways = [once, WAYS[1 + seed % 4]]
        replayed += bool(check(model, x, ways=ways, policies=[POLICIES[seed % 3]], raises=None))
        check(model, x, ways=ways[seed % 2 :][:1], policies=[_COARSE[seed // 2 % 2]], raises=None)
    assert replayed >= 15
