"""A step of the user's own model, on random inputs and with a stand-in for its loss."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.predict import profile


def measure(
    model: object, shape: tuple[int, ...], words: int | None, device: torch.device
) -> profile.Profile:
    """Inputs are token ids below `words`, or else floats."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model gave {type(model).__name__}, not an nn.Module.")
    inputs = (torch.randint(words, shape) if words else torch.randn(shape)).to(device)
    with torch.no_grad():
        model.to(device).train()(inputs)  # A lazy module gets its sizes.
    if not any(param.requires_grad for param in model.parameters()):
        raise UsageError("The --model has no parameter to train.")

    def loss() -> Tensor:
        return torch.stack([out.float().square().mean() for out in _outputs(model(inputs))]).sum()

    optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)
    return profile.with_adam(profile.measure(model, optimizer, loss))


def _outputs(result: object) -> Iterator[Tensor]:
    if isinstance(result, Tensor) and result.requires_grad:
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _outputs(part)
