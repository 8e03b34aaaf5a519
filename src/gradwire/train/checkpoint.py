"""Checkpoints: their format, and when the ranks write one.

A checkpoint is one safetensors file, with all that is not a tensor as JSON in its metadata. Rank 0
alone writes it. Replicas are the same on all ranks, so the file suits any number of workers.
"""

import json
import signal
import struct
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from gradwire.comm import team
from gradwire.errors import UsageError

VERSION = 1
_LENGTH = struct.Struct("<Q")
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint. `run` holds the flags, the recipe and the position, as JSON."""

    run: dict[str, Any]
    model: dict[str, Any]
    optimizer: dict[str, dict[str, Any]]
    #: What DistributedOptimizer adds to the optimizer's own `state_dict()`, under compression.
    exchange: dict[str, Any] = field(default_factory=dict)

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Load the weights, and the state of an optimizer that was made as before."""
        try:
            model.load_state_dict(self.model)
        except UsageError:
            raise
        except RuntimeError as error:
            raise UsageError(
                f"The checkpoint is of another model: {str(error).splitlines()[1].strip()}\n"
                "Resume with the model as it was, or choose another --out."
            ) from error
        params = dict(model.named_parameters())
        for name, state in self.optimizer.items():
            # State in another memory layout than its parameter's would use kernels that round
            # differently.
            optimizer.state[params[name]] = {
                key: torch.empty_like(params[name]).copy_(value) if key != "step" else value.clone()
                for key, value in state.items()
            }


def encode(run: Mapping[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer) -> bytes:
    tensors: dict[str, Tensor] = {}
    saved, names = optimizer.state_dict(), {id(p): name for name, p in model.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = {names[id(params[number])]: kept for number, kept in sorted(saved["state"].items())}
    trees = {"model": model.state_dict(), "optimizer": state}
    own = ("state", "param_groups")
    trees["exchange"] = {k: v for k, v in saved.items() if k not in own}
    try:
        text = json.dumps({"run": run, **{k: _flatten(v, k, tensors) for k, v in trees.items()}})
    except TypeError as error:
        raise UsageError(
            f"The model's state_dict() cannot be saved without pickle: {error}.\n"
            "Keep its extra state in tensors, numbers, strings, lists and dicts."
        ) from error
    tensors = separate(tensors)
    metadata = {"version": str(VERSION), "state": text, "crc32": str(_checksum(text, tensors))}
    return safetensors.torch.save(tensors, metadata)


def decode(content: bytes, name: object) -> Checkpoint:
    """The checkpoint in `content`. `name` is for errors."""
    try:
        # safetensors reads metadata only from a path, and ranks other than 0 have no file.
        (length,) = _LENGTH.unpack_from(content)
        metadata = json.loads(content[_LENGTH.size : _LENGTH.size + length])["__metadata__"]
        if (version := int(metadata["version"])) <= VERSION:
            tensors, text = safetensors.torch.load(content), metadata["state"]
            if str(_checksum(text, tensors)) != metadata["crc32"]:
                raise ValueError("its checksum is wrong")
    except (struct.error, ValueError, KeyError, TypeError, OverflowError, SafetensorError) as error:
        raise UsageError(
            f"{name} is damaged ({error}). Put back a copy of it, or choose another --out."
        ) from error
    if version > VERSION:
        raise UsageError(f"{name} has format {version}, from a later gradwire. Upgrade gradwire.")

    def restore(value: dict[str, Any]) -> Any:
        if value.keys() == {"__items__"}:
            return dict(value["__items__"])
        return tensors[value["__tensor__"]] if value.keys() == {"__tensor__"} else value

    return Checkpoint(**json.loads(text, object_hook=restore))


def separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as safetensors wants them: dense, on the CPU, and sharing no memory."""
    seen: set[int] = set()
    copies = {}
    for name, tensor in tensors.items():
        copy = tensor.detach().cpu().contiguous()
        copies[name] = copy.clone() if copy.untyped_storage().data_ptr() in seen else copy
        seen.add(copy.untyped_storage().data_ptr())
    return copies


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON. Each tensor goes into `tensors`, and leaves its path in its place."""
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"__tensor__": path}
    if isinstance(value, Mapping):
        items = {key: _flatten(each, f"{path}/{key}", tensors) for key, each in value.items()}
        return items if all(isinstance(k, str) for k in items) else {"__items__": [*items.items()]}
    if isinstance(value, list | tuple):
        return [_flatten(each, f"{path}/{at}", tensors) for at, each in enumerate(value)]
    return value


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> int:
    total = zlib.crc32(text.encode())
    for _, tensor in sorted(tensors.items()):
        total = zlib.crc32(repr((tensor.dtype, tuple(tensor.shape))).encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return total


class Vote(NamedTuple):
    """The ranks' joint answer: a signal that any has got, or 0, and whether it is time to save."""

    signal: int
    due: bool


class CheckpointTrigger:
    """Makes all ranks save, or stop, after the same step, though signals and clocks differ by rank.

    It catches SIGTERM, SIGUSR1 and a first Ctrl-C, and asks for a checkpoint every `seconds` unless
    that is 0.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._saved_at = seconds, time.monotonic()
        self._signal = 0
        self._pending: Callable[[], list[int]] | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    @property
    def own_signal(self) -> int:
        """The signal that this rank itself has got, or 0."""
        return self._signal

    def __enter__(self) -> Self:
        self._pending = None
        if threading.current_thread() is threading.main_thread():
            caught = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            self._handlers = {number: signal.signal(number, self._on_signal) for number in caught}
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if kind is None and self._pending is not None:
            self._pending()

    def poll(self) -> Vote:
        """Start a vote, and return that of the last poll, which has arrived by now. Collective."""
        number, due = (0, 0) if self._pending is None else self._pending()
        if due:
            self.saved()
        late = 0 < self._seconds <= time.monotonic() - self._saved_at
        self._pending = None if number else team.start_highest([self._signal, int(late)])
        return Vote(number, bool(due))

    def saved(self) -> None:
        """Start the interval again."""
        self._saved_at = time.monotonic()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._signal:
            raise KeyboardInterrupt
        self._signal = number
