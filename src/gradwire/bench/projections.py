"""The scenarios that time subspace training, in one process and with no network."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradwire.bench.rounds import PairedTimes, Turn, interleave, timed
from gradwire.bench.scenarios import Measurement, Settings
from gradwire.errors import GradwireError
from gradwire.models.squeezenet import SqueezeNet
from gradwire.subspace import hadamard
from gradwire.subspace.module import Subspace
from gradwire.subspace.projections import Fastfood

_CLASSES = 1000
Transform = Callable[[Tensor], Tensor]


def butterfly(values: Tensor) -> Tensor:
    """The loop as it is usually written in torch."""
    half = 1
    while half < len(values):
        first, second = values.view(-1, 2, half).unbind(1)
        values, half = torch.stack([first + second, first - second], 1).view(-1), 2 * half
    return values


def tuned_butterfly(values: Tensor) -> Tensor:
    """The same passes between two buffers, with nothing allocated or copied on the way."""
    half, spare = 1, torch.empty_like(values)
    while half < len(values):
        first, second = values.view(-1, 2, half).unbind(1)
        sums, differences = spare.view(-1, 2, half).unbind(1)
        torch.add(first, second, out=sums)
        torch.sub(first, second, out=differences)
        values, spare, half = spare, values, 2 * half
    return values


def transforms(settings: Settings, powers: Sequence[int] = (20, 22)) -> Measurement:
    """Each contender gets a copy of the input, which it may overwrite."""
    loops: dict[str, Transform] = {"butterfly": butterfly, "tuned butterfly": tuned_butterfly}
    ours: dict[str, Transform] = {"gradwire, torch alone": hadamard.by_matmuls}
    peers, note = dict(loops), ""
    if hadamard.compiled() is not None:
        ours["gradwire with its extra"] = hadamard.transform
        fht = import_module("fht_cpu").fht
        peers["fht-cpu"] = lambda values: torch.from_numpy(fht(values.numpy()))
    else:
        note = f" (fht-cpu {'cannot run here' if find_spec('fht_cpu') else 'is not installed'})"
    found = []
    for power in powers:
        values = torch.randn(2**power, generator=torch.Generator().manual_seed(power))
        truth = tuned_butterfly(values.double())
        for name, transform in (peers | ours).items():
            if not (transform(values.clone()) - truth).norm() < 1e-5 * truth.norm():
                raise GradwireError(f"The transform by {name} is wrong at 2^{power}.")
        turns = {name: partial(_time, each, values) for name, each in (peers | ours).items()}
        comparison = PairedTimes(
            title=f"hadamard: 2^{power} float32 values, threads: {torch.get_num_threads()}{note}",
            seconds=interleave(turns, settings.seconds / len(powers), warm_up=True),
            ratios=[(peer, name) for name in ours for peer in peers],
        )
        found.append(comparison)
    return Measurement(found)


def _time(transform: Transform, values: Tensor) -> float:
    return timed(partial(transform, values.clone()))


def step(settings: Settings, dim: int = 800_000, batch: int = 32, pixels: int = 224) -> Measurement:
    """What a subspace adds to a training step of SqueezeNet."""
    torch.manual_seed(0)
    images, labels = torch.randn(batch, 3, pixels, pixels), torch.randint(_CLASSES, (batch,))
    # Channels last gives the faster step, and so the harder comparison.
    images = images.contiguous(memory_format=torch.channels_last)
    model = SqueezeNet((3, pixels, pixels), _CLASSES)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    subspace = Subspace(copy.deepcopy(model), dim)
    projection = Fastfood(subspace.size, dim, 0, torch.device("cpu"))
    z, gradient = torch.randn(dim, requires_grad=True), torch.randn(subspace.size)
    turns: dict[str, Turn] = {
        "direct step": _stepper(model, images, labels),
        "projection and adjoint": partial(
            timed, lambda: torch.autograd.grad(projection(z), z, gradient)
        ),
        "subspace step": _stepper(subspace, images, labels),
    }
    kernel = "torch alone" if hadamard.compiled() is None else "with fht-cpu"
    comparison = PairedTimes(
        title=f"projection: dim {dim:,} of {subspace.size:,}, batch {batch}, {pixels} pixels, "
        f"{kernel}, threads: {torch.get_num_threads()}",
        seconds=interleave(turns, settings.seconds, warm_up=True),
        ratios=[("projection and adjoint", "direct step"), ("subspace step", "direct step")],
    )
    return Measurement([comparison])


def _stepper(model: nn.Module, images: Tensor, labels: Tensor) -> Turn:
    # At so low a rate, neither model drifts towards dead units or denormal numbers.
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def train() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return partial(timed, train)
