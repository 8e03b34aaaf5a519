"""Reference networks. `build` knows those that `gradwire train --model` offers."""

from collections.abc import Callable

from torch import nn

from gradwire.errors import UsageError
from gradwire.models.lenet import LeNet

_FACTORIES: dict[str, Callable[[tuple[int, int, int], int], nn.Module]] = {"lenet": LeNet}


def build(name: str, shape: tuple[int, int, int], classes: int) -> nn.Module:
    """The network `name`, sized for images of `shape` (channels, height, width) and `classes`."""
    if name.lower() not in _FACTORIES:
        raise UsageError(f"There is no model {name!r}. Choose from: {', '.join(_FACTORIES)}.")
    return _FACTORIES[name.lower()](shape, classes)
