"""What a case trains: a model, its optimizer, its loss and synthetic batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradwire.bench.case import MIB, Case
from gradwire.bench.paced import PacedModel, trace
from gradwire.grains import per_tensor
from gradwire.models.lenet import LeNet
from gradwire.models.resnet import ResNet
from gradwire.models.transformer import Transformer
from gradwire.models.translators import LstmTranslator
from gradwire.models.vgg import VGG19

Batch = tuple[Tensor, ...]

_WORDS, _TOKENS = 8000, 128
_GPT2_WORDS, _GPT2_TOKENS = 50_257, 1024
_FULL_IMAGE = (3, 224, 224)


class TrainingWorkload(Protocol):
    # The size of its tensors against the real network's. DDP's buckets shrink likewise.
    scale: float

    def model(self) -> nn.Module: ...

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def batches(self, rank: int) -> Iterator[Batch]: ...

    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class _Network:
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    classes: int
    # An accelerator trains on larger images than a CPU has time for.
    paced_sample: tuple[int, ...] | None = None
    language: bool = False

    def inputs(self, shape: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        if self.language:
            return torch.randint(self.classes, shape, generator=generator)
        return torch.randn(shape, generator=generator)


class _Residual(nn.Module):
    """Equal linear layers, each of which adds a little to its input."""

    def __init__(self, layers: int, width: int, *, bias: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(layers))

    def forward(self, hidden: Tensor) -> Tensor:
        share = 1 / len(self.layers)
        for layer in self.layers:
            hidden = hidden.add(layer(hidden), alpha=share)
        return hidden


def _language(layers: int, width: int) -> _Network:
    build = partial(Transformer, layers=layers, width=width, words=_WORDS, context=_TOKENS)
    return _Network(build, (_TOKENS,), _WORDS, language=True)


def _gpt2_small() -> nn.Module:
    model = Transformer(layers=12, width=768, words=_GPT2_WORDS, context=_GPT2_TOKENS)
    model.head.weight = model.words.weight
    nn.init.normal_(model.words.weight, std=0.02)
    return model


_NETWORKS = {
    "lenet": _Network(LeNet, (1, 28, 28), 10),
    "resnet18": _Network(partial(ResNet, 18), (3, 128, 128), 1000, _FULL_IMAGE),
    "resnet34": _Network(partial(ResNet, 34), (3, 128, 128), 1000, _FULL_IMAGE),
    "resnet50": _Network(partial(ResNet, 50), (3, 128, 128), 1000, _FULL_IMAGE),
    "vgg19": _Network(VGG19, (3, 64, 64), 1000, _FULL_IMAGE),
    "transformer": _language(6, 384),
    "deep-transformer": _language(12, 768),
    "gpt2-small": _Network(_gpt2_small, (_GPT2_TOKENS,), _GPT2_WORDS, language=True),
    "equal-layers": _Network(partial(_Residual, 24, 1024, bias=False), (1024,), 1024),
    "tiny-layers": _Network(partial(_Residual, 1500, 16, bias=True), (16,), 16),
}


class _Translation:
    """Words are drawn evenly, which touches more rows than real text does."""

    scale = 1.0
    _WORDS, _LENGTH = (17_000, 7_700), 30

    def __init__(self, case: Case) -> None:
        self._case = case

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return LstmTranslator(*self._WORDS, hidden=512)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        # With momentum, a sparse gradient's buffer would grow until DDP lost its advantage.
        if self._case.sparse_peer:
            return torch.optim.SGD(model.parameters(), lr=1e-3)
        return torch.optim.Adam(model.parameters(), lr=1e-4)

    def batches(self, rank: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(rank)
        shape = (self._case.rank_batch, self._LENGTH)
        source, target = self._WORDS
        while True:
            yield tuple(
                torch.randint(1, n, shape, generator=generator) for n in (source, target, target)
            )

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(*batch[:2]).flatten(0, 1), batch[2].flatten())


class _Momentum(torch.optim.Optimizer):
    """SGD with momentum, as another package would write it."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                if "velocity" not in (state := self.state[param]):
                    state["velocity"] = torch.zeros_like(param)
                state["velocity"].mul_(group["momentum"]).add_(param.grad)
                param.add_(state["velocity"], alpha=-group["lr"])


def _sgd(model: nn.Module, *, declared: bool) -> torch.optim.Optimizer:
    settings: dict[str, Any] = {"lr": 1e-3, "momentum": 0.9}
    if declared:
        return per_tensor(_Momentum)(model.parameters(), settings)
    return torch.optim.SGD(model.parameters(), **settings)


class _Real:
    scale = 1.0

    def __init__(self, case: Case) -> None:
        self._network = _NETWORKS[case.model]
        self._batch, self._declared = case.rank_batch, case.declared
        self._adam = self._network.language or case.shard is not None

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self._network.build()

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self._adam and not self._declared:
            return torch.optim.AdamW(model.parameters(), lr=1e-4)
        return _sgd(model, declared=self._declared)

    def batches(self, rank: int) -> Iterator[Batch]:
        network, generator = self._network, torch.Generator().manual_seed(rank)
        pool = [network.inputs((self._batch, *network.sample), generator) for _ in range(4)]
        shape = pool[0].shape if network.language else (self._batch,)
        # Fresh labels cost next to nothing, and keep gradients from fading as a pool is learnt.
        for inputs in cycle(pool):
            yield inputs, torch.randint(network.classes, shape, generator=generator)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, labels = batch
        return F.cross_entropy(model(inputs).flatten(end_dim=-2), labels.flatten())


class _Paced:
    def __init__(self, case: Case) -> None:
        network = _NETWORKS[case.model]
        with torch.device("meta"):
            model = network.build().eval()
            self._layers = trace(
                model, network.inputs((1, *(network.paced_sample or network.sample)))
            )
        self.scale = case.paced_mib * MIB / gradient_bytes(model)
        self._seconds, self._declared = case.paced_step, case.declared

    def model(self) -> nn.Module:
        return PacedModel(self._layers, scale=self.scale, seconds=self._seconds)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return _sgd(model, declared=self._declared)

    def batches(self, rank: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(rank)
        while True:
            yield (torch.randn((), generator=generator),)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss: Tensor = model(*batch)
        return loss


def workload(case: Case) -> TrainingWorkload:
    if case.model == "translator":
        return _Translation(case)
    return _Paced(case) if case.paced else _Real(case)


def gradient_bytes(model: nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if p.requires_grad)
