"""`--subspace`: the model in its subspace, the rate that suits it, and the files that it leaves."""

import math
from typing import Any

from torch import nn

from gradwire.errors import UsageError
from gradwire.subspace.module import Subspace, encode_state
from gradwire.train.config import Config

OPTIMIZER = "adam"
# Adam's usual rate is far below its limit, and the few steps of a short run must carry z far.
_ADAPTIVE_GAIN = 4.0


def wrap(model: nn.Module, config: Config) -> nn.Module:
    """What the run trains."""
    if config.subspace is not None:
        return Subspace(model, config.subspace, config.projection, config.seed)
    if config.projection != Config.projection:
        raise UsageError(f"--projection {config.projection} needs a subspace. Add --subspace DIM.")
    return model


def inner(model: nn.Module) -> nn.Module:
    """The module that holds the layers."""
    return model.model if isinstance(model, Subspace) else model


def gain(model: nn.Module, config: Config) -> float:
    """How many times its usual rate the optimizer should have.

    A step of 1 in each of `dim` coordinates is spread over all `size` weights, and moves each by
    about sqrt(dim / size). The rate makes up for that.
    """
    if not isinstance(model, Subspace):
        return 1.0
    return math.sqrt(model.size / model.dim) * (
        1.0 if config.optimizer == "sgd" else _ADAPTIVE_GAIN
    )


def note(model: nn.Module) -> str:
    """A line for the run's introduction."""
    if not isinstance(model, Subspace):
        return ""
    return (
        f"\nSubspace: {model.dim:,} random directions among {model.size:,} weights "
        f"({model.projection})."
    )


def weights(model: nn.Module) -> dict[str, Any]:
    """A `state_dict` that the plain model loads."""
    return model.export() if isinstance(model, Subspace) else model.state_dict()


def compact(model: nn.Module) -> bytes | None:
    """The file that `Subspace.load` reads, if the run has a subspace."""
    return encode_state(model.state_dict()) if isinstance(model, Subspace) else None
