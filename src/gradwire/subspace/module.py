"""`Subspace`: a model whose weights move only along `dim` random directions.

The model is not a registered submodule, because an optimizer, DDP or a parent module would then
take its parameters for trainable ones. So this class passes on by hand what torch passes to a
submodule: the mode, the device, the buffers and the state.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from gradwire import compat, files
from gradwire.errors import UsageError
from gradwire.subspace.layout import WeightLayout
from gradwire.subspace.projections import KINDS, Projection
from gradwire.subspace.swap import Swap

VERSION = 1
_HEADER_KEYS = ("version", "projection", "seed", "fingerprint")


@dataclass(frozen=True)
class _SavedHeader:
    """What a saved subspace holds in place of the projection and the starting weights.

    Every entry is saved as a tensor, so that whatever can store a `state_dict` can store this one.
    """

    projection: str
    seed: int
    fingerprint: bytes

    def tensors(self) -> dict[str, Tensor]:
        values = (VERSION, list(KINDS).index(self.projection), self.seed, list(self.fingerprint))
        return {
            key: torch.tensor(v, device="cpu") for key, v in zip(_HEADER_KEYS, values, strict=True)
        }

    @classmethod
    def of(cls, state: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            version, kind, seed, fingerprint = (
                state[prefix + key].tolist() for key in _HEADER_KEYS
            )
            if version <= VERSION:
                if seed < 0 or kind < 0 or state[prefix + "z"].ndim != 1:
                    raise ValueError("a value is out of range")
                return cls(list(KINDS)[kind], int(seed), bytes(fingerprint))
        except (KeyError, AttributeError, TypeError, ValueError, IndexError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"This is not the state of a Subspace: {problem}.\n"
                "Load ordinary weights into the model, before you create the Subspace."
            ) from error
        raise UsageError(
            f"The subspace has format {version}, from a later gradwire.\nUpgrade gradwire."
        )


class Subspace(nn.Module):
    """Runs `model` with the weights `w0 + P z`. The only parameter is `z`, which starts at 0.

    `w0` is a copy of the model's trainable weights as they are now. The model keeps its own
    parameters unchanged, and shares its buffers and its mode with this module.

    Args:
        model: Any module. Its frozen weights stay as they are, and tied ones stay tied.
        dim: The length of `z`, from 1 to the number of trainable values.
        projection: "fastfood", or "dense", which holds all of P in memory.
        seed: Decides P, on any device and with any release of torch.
    """

    def __init__(
        self, model: nn.Module, dim: int, projection: str = "fastfood", seed: int = 0
    ) -> None:
        super().__init__()
        _check_arguments(model, dim, projection, seed)
        self._layout = layout = WeightLayout(model)
        if not 1 <= dim <= layout.size:
            raise UsageError(
                f"A subspace of this model cannot have dim {dim:,}.\n"
                f"Choose from 1 to {layout.size:,}, the number of its trainable values."
            )
        vars(self)["_model"] = model
        self.training = model.training
        wide = any(start.dtype in (torch.float64, torch.complex128) for start in layout.starts)
        # In 16 bits, most of an optimizer's steps would be lost to rounding.
        dtype, device = torch.float64 if wide else torch.float32, layout.starts[0].device
        self.z = nn.Parameter(torch.zeros(int(dim), dtype=dtype, device=device))
        self._projection = self._draw(projection, int(seed))
        #: By the model's mode, whether its first pass with gradients used checkpoints.
        self._checkpoints: dict[bool, bool] = {}

    @property
    def model(self) -> nn.Module:
        """The module that was given. Outside `applied`, it has its own weights."""
        model: nn.Module = vars(self)["_model"]
        return model

    @property
    def dim(self) -> int:
        return self._projection.dim

    @property
    def size(self) -> int:
        """The number of the model's trainable values."""
        return self._projection.size

    @property
    def projection(self) -> str:
        return self._projection.name

    @property
    def seed(self) -> int:
        return self._projection.seed

    @compat.uncompiled(recursive=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        swap = self._swap_in()
        try:
            outputs = _call(self.model, args, kwargs)
        finally:
            self._swap_out(swap)
        if torch.is_grad_enabled():
            self._watch(swap, outputs, (args, kwargs))
        return outputs

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Yield the model with the weights `w0 + P z`, for its other methods or a penalty.

        Gradients reach `z`. If the model checkpoints activations, call backward in the block.
        """
        swap = self._swap_in()
        try:
            yield self.model
        finally:
            self._swap_out(swap)

    def export(self) -> dict[str, Any]:
        """An ordinary `state_dict` for the model, with the weights and buffers of this moment."""
        with self.applied() as model:
            state = model.state_dict()
        for name, _ in model.named_buffers(remove_duplicate=False):
            if name in state:
                state[name] = state[name].clone()
        return state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict()` as safetensors: the seed, `z`, the buffers and a fingerprint."""
        files.write(Path(path), encode_state(self.state_dict()))

    @classmethod
    def load(cls, model: nn.Module, path: str | os.PathLike[str]) -> Self:
        """The subspace that `save` wrote. `model` must have the weights that it started from."""
        state = _read_state(Path(path))
        header = _SavedHeader.of(state)
        subspace = cls(model, len(state["z"]), header.projection, header.seed)
        subspace.load_state_dict(state)
        return subspace

    def fingerprint(self) -> str:
        """A hash of the starting weights, frozen ones included."""
        return self._layout.fingerprint(self.model).hex()

    def starting_weights(self) -> list[Tensor]:
        """The tensors that `fingerprint` covers, for whoever must make them equal on all ranks."""
        return [*self._layout.starts, *self._layout.frozen(self.model)]

    def extra_repr(self) -> str:
        return (
            f"{type(self.model).__name__}, dim={self.dim} of {self.size}, "
            f"projection={self.projection!r}, seed={self.seed}"
        )

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return super().train(mode)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.model.apply(fn)
        return super().apply(fn)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """This module, then a holder of the live buffers of each of the model's modules."""
        for own in super().named_modules(memo, prefix, remove_duplicate):
            yield own
            inner = f"{prefix}.model" if prefix else "model"
            for name, module in self.model.named_modules(None, inner, remove_duplicate):
                if (holder := compat.buffer_holder(module)) is not None:
                    yield name, holder

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if recurse:
            self.model._apply(fn)
            self._layout.starts = [fn(start) for start in self._layout.starts]
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        header = _SavedHeader(self.projection, self.seed, self._layout.fingerprint(self.model))
        destination.update({prefix + key: value for key, value in header.tensors().items()})
        destination.update({f"{prefix}model.{k}": v for k, v in self._buffer_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        reports = missing_keys, unexpected_keys, error_msgs
        header = [prefix + key for key in _HEADER_KEYS]
        if any(key in state_dict for key in header):
            self._adopt(_SavedHeader.of(state_dict, prefix), len(state_dict[prefix + "z"]))
        inner, whole = f"{prefix}model.", self.model.state_dict()
        wanted = {inner + key: key for key in self._buffer_state()}
        missing_keys += [key for key in (*header, *wanted) if key not in state_dict]
        # The model's own loading runs its hooks and takes its extra state.
        whole.update({own: state_dict[key] for key, own in wanted.items() if key in state_dict})
        self.model.load_state_dict(whole)
        known = {*header, *wanted}
        rest = {key: value for key, value in state_dict.items() if key not in known}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *reports)

    def _buffer_state(self) -> dict[str, Any]:
        state = self.model.state_dict(keep_vars=True)
        params = {id(param) for param in self.model.parameters()}
        return OrderedDict(
            (key, value.detach() if isinstance(value, Tensor) else value)
            for key, value in state.items()
            if id(value) not in params
        )

    def _adopt(self, header: _SavedHeader, dim: int) -> None:
        """Take the projection of a saved subspace, or raise if it is for another model or dim."""
        if header.fingerprint != self._layout.fingerprint(self.model):
            raise UsageError(
                "The saved subspace has other starting weights than this model: their "
                "fingerprints differ.\nBuild the model with the same seed or from the same file "
                "as before, and freeze the same weights."
            )
        if dim != self.dim:
            raise UsageError(
                f"The saved subspace has dim {dim:,}, and this one has {self.dim:,}.\n"
                f"Create the Subspace with dim={dim}."
            )
        if (header.projection, header.seed) != (self.projection, self.seed):
            self._projection = self._draw(header.projection, header.seed)

    def _draw(self, projection: str, seed: int) -> Projection:
        return KINDS[projection](self._layout.size, len(self.z), seed, self.z.device)

    @compat.uncompiled
    def _swap_in(self) -> Swap:
        # Even without gradients, torch picks kernels by whether a weight requires them.
        with torch.inference_mode(False), torch.enable_grad():
            weights = self._layout.weights(self._projection(self.z))
        return Swap.begin(self.model, self._layout.index, weights)

    @compat.uncompiled
    def _swap_out(self, swap: Swap) -> None:
        swap.end()

    @compat.uncompiled
    def _watch(self, swap: Swap, outputs: Any, inputs: Any) -> None:
        """Check the first pass of each mode, and have backward put the weights in again."""
        if (mode := self.model.training) not in self._checkpoints:
            self._checkpoints[mode] = swap.inspect(outputs, inputs)
        swap.return_for_backward(outputs, inputs, checkpoints=self._checkpoints[mode])


def _call(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """A frame for `torch.compile` to start at. It skips the frames of torch's own modules."""
    return model(*args, **kwargs)


def _check_arguments(model: object, dim: object, projection: object, seed: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Subspace takes a torch.nn.Module, not {type(model).__name__}.")
    if not _is_whole(dim):
        raise UsageError(f"dim must be a whole number, such as 1000, not {dim!r}.")
    if not isinstance(projection, str) or projection not in KINDS:
        raise UsageError(f"Unknown projection {projection!r}. Choose from {', '.join(KINDS)}.")
    if not _is_whole(seed) or not 0 <= seed < 2**63:
        raise UsageError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def encode_state(state: Mapping[str, Any]) -> bytes:
    """A Subspace's `state_dict()` as the file that `Subspace.load` reads."""
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"The model's {key} is not a tensor, so safetensors cannot hold it.\n"
                "Store the Subspace's state_dict() in another way."
            )
    return safetensors.torch.save({k: t.cpu().contiguous().clone() for k, t in state.items()})


def _read_state(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot open {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise UsageError(
            f"{path} is damaged, or not a safetensors file ({error}).\n"
            "Name a file that Subspace.save wrote."
        ) from error
