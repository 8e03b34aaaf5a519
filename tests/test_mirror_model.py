"""A mirrored model as its user sees it: memory, budgets, copies, errors and reports."""

import copy
import gc
import inspect
import io
import pickle
import re
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire.bench.activations.measuring import peak_bytes
from gradwire.compat import calls, recording
from gradwire.errors import UsageError
from gradwire.memory import report, sizes
from gradwire.models.resnet import ResNet
from gradwire.models.transformer import Transformer
from gradwire.models.translators import LstmTranslator
from oracle import Custom, scripted
from test_mirror import assert_same, loss_of, once, outcome, replays


def stack(depth=6):
    torch.manual_seed(0)
    blocks = [(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout()) for _ in range(depth)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(32, 2))


X = torch.randn(1024, 32, generator=torch.Generator().manual_seed(0))


def peak(model, *inputs):
    def step():
        model(*inputs).square().mean().backward()

    step()
    return peak_bytes(step)


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def is_mirrored(model):
    with replays() as names:
        once(model, [X])
    return bool(names)


@pytest.mark.parametrize(
    ("build", "make", "cheap", "deep"),
    [
        (
            lambda: ResNet(18, (3, 16, 16), 4, width=8),
            lambda: [torch.randn(64, 3, 16, 16)],
            0.65,
            0.55,
        ),
        (
            lambda: Transformer(layers=4, width=64, words=16, dropout=0.1),
            lambda: [torch.randint(16, (2, 128))],
            0.6,
            0.4,
        ),
        (
            lambda: LstmTranslator(9, 9, hidden=32),
            lambda: [torch.randint(1, 9, (8, 64)), torch.randint(1, 9, (8, 40))],
            0.8,
            0.8,
        ),
    ],
)
@pytest.mark.parametrize("threads", [1], indirect=True)
def test_peaks_fall_and_are_forecast(build, make, cheap, deep, threads):
    model, inputs = build(), make()
    peaks = [peak(model, *inputs)]
    for level in ("cheap", "deep"):
        peaks.append(peak(gradwire.mirror(model, level), *inputs))
        assert peaks[-1] <= report(model).peak_bytes <= 1.5 * peaks[-1]
    assert peaks[1] < cheap * peaks[0] and peaks[2] < deep * peaks[0] and peaks[2] <= peaks[1]


@pytest.mark.parametrize("threads", [2, 4], indirect=True)
def test_the_forecast_covers_the_scratch_space_of_each_thread(threads):
    model = gradwire.mirror(ResNet(18, (3, 16, 16), 4, width=8))
    assert peak(model, torch.randn(64, 3, 16, 16)) <= report(model).peak_bytes


@pytest.mark.slow
def test_a_budget_buys_only_the_replays_that_it_needs():
    model = stack(12)
    plain = peak(model, X)
    with pytest.raises(UsageError, match="least") as refusal:
        gradwire.mirror(model, budget="10KiB")(X)
    text, least = re.search(r"need is (.+) \((\d+) bytes", str(refusal.value)).groups()
    assert sizes.parse(text) >= int(least) < 0.3 * plain
    with pytest.raises(UsageError, match="least"):
        gradwire.mirror(model, budget=int(least) - 1)(X)
    work = []
    for budget in (2 * plain, 0.8 * plain, 0.5 * plain, int(least)):
        assert peak(gradwire.mirror(model, budget=budget), X) <= budget
        with replays() as names:
            once(model, [X])
        work.append((len(names), "addmm" in names))
    assert work[0] == (0, False) < work[1] < work[2] < work[3]
    assert [heavy for _, heavy in work] == [False, False, False, True]


def test_a_budget_follows_the_inputs():
    model = stack()
    budget = peak(model, X) // 2
    gradwire.mirror(model, budget=budget)
    assert peak(model, X[:64]) <= budget and report(model).level == "off"
    assert peak(model, X) <= budget and report(model).level != "off"
    with pytest.raises(UsageError, match="smaller batch"):
        model(X.repeat(8, 1))


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_budget_follows_a_loop_that_grows(rounds):
    def forward(self, x):
        for _ in range(self.rounds):
            x = self.layers(x)
        return x

    model = Custom(forward, layers=stack(2)[:-1], rounds=3)
    budget = int(0.8 * peak(model, X))
    model.rounds = rounds
    assert peak(gradwire.mirror(model, budget=budget), X) <= budget
    model.rounds = 5
    model(X)
    assert peak(model, X) <= budget


class Births(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        new = not (func.is_view or func._schema.is_mutable)
        if new and isinstance(result, torch.Tensor) and result.nbytes >= X.nbytes // 32:
            self.storages.append(StorageWeakRef(result.untyped_storage()))
        return result

    def alive(self):
        return len({each.cdata for each in self.storages if not each.expired()})


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("level", ["cheap", "deep"])
def test_memory_returns_without_the_garbage_collector(level, no_collector):
    def forward(self, x):
        hidden = self.layers(x[:, :32])
        if self.error is not None:
            raise self.error
        return hidden

    model = gradwire.mirror(Custom(forward, layers=stack()[:-1], error=None), level)
    once(model, [X])
    for _ in range(2):
        with Births() as births:
            loss = loss_of(model(X))
            held = births.alive()
            loss.backward(retain_graph=True)
            model.zero_grad()
            assert births.alive() == held > 0
            loss.backward()
            model.zero_grad()
            assert births.alive() == 0
            model(X)
            assert births.alive() == 0
            for model.error in (ValueError, KeyboardInterrupt):
                try:
                    model(X)
                except model.error:
                    assert _get_current_dispatch_mode() is births and recording.can_record()
                assert births.alive() == 0
            model.error = None
    gone = weakref.ref(model)
    del model
    assert gone() is None


def test_a_graph_that_forward_discards_is_freed_at_once():
    def forward(self, x):
        for _ in range(self.rounds):
            x = self.layers(x).detach()
        return self.layers(x)

    model = gradwire.mirror(Custom(forward, layers=stack(2)[:-1], rounds=1), "deep")
    short = peak(model, X)
    model.rounds = 10
    assert peak(model, X) <= 1.2 * short


def test_evaluation_and_tiny_inputs_are_left_alone():
    modes = []
    model = gradwire.mirror(stack())
    model[0].register_forward_hook(lambda *_: modes.append(_get_current_dispatch_mode()))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            model(X)
    for rows in (8, 8, 5, 1024, 1024, 8):
        model(X[:rows])
    watched = [mode is not None for mode in modes]
    assert watched == [False, False, True, False, False, True, True, False]


@pytest.mark.parametrize("build", [stack, lambda: nn.LSTM(32, 8)])
def test_copies_and_files_are_those_of_the_plain_model(build):
    model = build()
    kind, keys, signature = type(model), set(vars(model)), inspect.signature(model.forward)
    expected = outcome(model, [X], once)
    assert gradwire.mirror(model) is model
    model(X)
    assert type(model) is kind and inspect.signature(model.forward) == signature
    torch.save(model, file := io.BytesIO())
    assert b"gradwire" not in file.getvalue()
    (fresh := build()).load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh):
        assert calls.override_of(twin) is None
        assert_same(outcome(twin, [X], once, gradwire.mirror), expected)
    for twin in (copy.copy(model), model._replicate_for_data_parallel()):
        twin.forward = lambda x: "the twin's"
        assert twin(X) == "the twin's"
    assert set(vars(gradwire.mirror(model, "off"))) == keys


def test_levels_can_change_and_nest():
    model = stack()
    levels = ["off", "deep", "cheap", "off", "off"]
    assert [is_mirrored(gradwire.mirror(model, level)) for level in levels] == [0, 1, 1, 0, 0]

    def nested(net):
        return gradwire.mirror(nn.Sequential(gradwire.mirror(net, "deep")))

    assert_same(outcome(model, [X], once, nested), outcome(model, [X], once))


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_the_plain_model():
    plain = stack(2).eval()
    model = gradwire.mirror(copy.deepcopy(plain))
    for use in (
        lambda net: scripted(net)(X),
        lambda net: torch.jit._trace.trace(net, X)(X),
        lambda net: torch.fx.symbolic_trace(net)(X),
        lambda net: torch.compile(net, backend="eager", fullgraph=True)(X),
        lambda net: torch.func.grad(lambda x: net(x).sum())(X),
        lambda net: torch.autograd.grad(
            checkpoint(net, X, use_reentrant=False).sum(), net[0].weight
        )[0],
    ):
        assert torch.equal(use(model), use(plain))


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_part_stays_compiled():
    calls = []

    def backend(graph, _):
        return lambda *args: (calls.append(1), graph(*args))[1]

    part = torch.compile(lambda x: F.gelu(x.sin()), backend=backend)
    model = Custom(lambda self, x: self.layers(part(self.first(x))), first=nn.Linear(32, 32))
    model.layers = stack()
    assert_same(outcome(model, [X], once, gradwire.mirror), outcome(model, [X], once))
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_operator_runs_and_a_functional_gradient_is_refused():
    def branching(self, x):
        return self.layers(torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))

    model = Custom(branching, layers=stack())
    assert_same(outcome(model, [X], once, gradwire.mirror), outcome(model, [X], once))
    with pytest.raises(UsageError, match=r"Use torch\.autograd\.grad"):
        gradwire.mirror(Custom(lambda _, x: torch.func.grad(torch.sum)(x)))(X)


def test_the_report():
    model = stack()
    with pytest.raises(UsageError, match="not mirrored"):
        report(model)
    with pytest.raises(UsageError, match="Call the model"):
        report(gradwire.mirror(model))
    model(X[:4])
    assert "drops nothing" in str(report(model))
    model(X)
    found = report(model)
    kinds = ("dropout mask", "native_layer_norm", "mul")
    assert found.dropped == dict.fromkeys(kinds, (6, 6 * X.nbytes))
    assert 17.7 * X.nbytes < found.plain_bytes - found.kept_bytes < 18 * X.nbytes
    assert "dropout mask x6 (768.0 KiB)" in str(found)


def test_sizes():
    texts = ["2GiB", "1.5 mib", "500MB", "3k", "12", "7 B", 2e3, 9]
    assert list(map(sizes.parse, texts)) == [2**31, 3 << 19, 5 * 10**8, 3000, 12, 7, 2000, 9]


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: F.relu, {}, "takes an nn.Module"),
        (stack, {"level": "most"}, "cheap, deep, off"),
        (stack, {"level": "off", "budget": 9}, "Leave out one"),
        *((stack, {"budget": b}, "2GiB") for b in (0, -1, True, "lots", "2 GiBs", float("nan"))),
        (nn.ModuleDict, {}, "no forward"),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises(UsageError, match=message):
        gradwire.mirror(build(), **options)
