"""Which optimizer classes can be stepped in parts, and how small those parts may be."""

import weakref
from enum import Enum, auto
from typing import TypeVar

from torch import optim

from gradwire import compat
from gradwire.errors import UsageError

_Class = TypeVar("_Class", bound=type)


class Grain(Enum):
    """The smallest unit that an optimizer updates without looking at anything else."""

    ELEMENT = auto()
    TENSOR = auto()
    MODEL = auto()
    UNKNOWN = auto()


ELEMENTWISE = (
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"),
    *("Adagrad", "Adadelta"),
)
#: torch's own classes.
GRAINS: dict[type, Grain] = {
    **{getattr(optim, name): Grain.ELEMENT for name in ELEMENTWISE},
    optim.Adafactor: Grain.TENSOR,
    optim.Muon: Grain.TENSOR,
    optim.LBFGS: Grain.MODEL,
}
#: By package: the classes of others that treat each tensor on its own.
KNOWN = {
    "timm": (
        *("AdaBelief", "Adafactor", "AdafactorBigVision", "AdamP", "AdamWLegacy", "Adopt"),
        *("LaProp", "Lars", "Lion", "Mars", "Muon", "NAdamLegacy", "NAdamW", "NvNovoGrad"),
        *("RMSpropTF", "SGDP", "SGDW"),
    ),
    "transformers": ("Adafactor",),
    "lion_pytorch": ("Lion",),
}
# A subclass may replace these, since a step calls none of them.
_BESIDE_STEP = {"state_dict", "load_state_dict", "zero_grad", "add_param_group"}
_BESIDE_STEP |= {"__init__", "__getstate__", "__setstate__", "__repr__"}

_declared: "weakref.WeakSet[type]" = weakref.WeakSet()
#: Declarations by `gradwire run --per-tensor`: names of classes, with or without their module.
declared_names: set[str] = set()


def per_tensor(cls: _Class) -> _Class:
    """Declare that an optimizer class treats each tensor on its own, and return the class.

    Its updates can then overlap the next forward. The first steps check the declaration.
    """
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise UsageError(
            f"per_tensor takes a subclass of torch.optim.Optimizer, not {cls!r}.\n"
            "Pass the class itself, as in gradwire.per_tensor(type(optimizer))."
        )
    _declared.add(cls)
    return cls


def is_per_tensor(cls: type) -> bool:
    return _origin(cls) is not None


def needs_trial(cls: type) -> bool:
    """Whether `is_per_tensor` rests on a declaration, or on another package staying as it was."""
    origin = _origin(cls)
    return origin is not None and origin not in GRAINS


def _origin(cls: type) -> type | None:
    """The known or declared class whose way of stepping `cls` has."""
    origin = next(filter(_is_listed, cls.__mro__), None)
    if origin is None or origin is cls:
        return origin
    if compat.bare_step(cls) is not compat.bare_step(origin):
        return None
    added = {name for each in cls.__mro__[: cls.__mro__.index(origin)] for name in vars(each)}
    replaced = (name for name in added - _BESIDE_STEP - {"step"} if hasattr(origin, name))
    return None if any(callable(getattr(origin, name)) for name in replaced) else origin


def _is_listed(cls: type) -> bool:
    if cls in GRAINS:
        return GRAINS[cls] is not Grain.MODEL
    module, name = cls.__module__, cls.__name__
    named = name in declared_names or f"{module}.{name}" in declared_names
    return named or cls in _declared or name in KNOWN.get(module.partition(".")[0], ())
