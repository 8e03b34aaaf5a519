"""Optimizer states as messages, and as a file of whole tensors, which suits any worker count."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gradwire import files
from gradwire.errors import UsageError
from gradwire.kvstore.arguments import Key, KeySpec
from gradwire.kvstore.transport import Header
from gradwire.updater import State

VERSION = 1


def save(path: Path, optimizer: str, states: Mapping[Key, State]) -> None:
    """Replace the file whole or not at all."""
    tensors: dict[str, Tensor] = {}
    index: list[list[object]] = []
    for key, state in states.items():
        for name, value in state.items():
            if isinstance(value, Tensor):
                tensors[str(len(index))] = value.detach().cpu().contiguous().clone()
            index.append([key, name, None if isinstance(value, Tensor) else value])
    try:
        metadata = {"version": str(VERSION), "optimizer": optimizer, "states": json.dumps(index)}
    except TypeError as error:
        raise UsageError(
            f"The state of {optimizer} cannot be saved without pickle: {error}"
        ) from error
    with files.writing(path, kind=UsageError):
        files.replace(path, safetensors.torch.save(tensors, metadata))


def load(path: Path, optimizer: str, specs: Mapping[Key, KeySpec]) -> dict[Key, State]:
    """The states in the file, once it is certain that they fit this store."""
    states: dict[Key, State] = {}
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata(), set(file.keys())
            version, theirs = int(metadata["version"]), metadata["optimizer"]
            index = json.loads(metadata["states"]) if version <= VERSION else []
            for place, (key, name, value) in enumerate(index):
                value = file.get_tensor(str(place)).clone() if str(place) in names else value
                states.setdefault(key, {})[name] = value
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}") from error
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise UsageError(
            f"{path} is not a file from save_optimizer_states, or is damaged ({error}). "
            "MXNet's own files are pickles, which gradwire does not load."
        ) from error
    if version > VERSION:
        raise UsageError(f"{path} has format {version}, from a later gradwire. Upgrade gradwire.")
    if theirs != optimizer:
        raise UsageError(f"{path} holds states of {theirs}, not {optimizer}. Set that optimizer.")
    for key, state in states.items():
        if key not in specs:
            raise UsageError(f"{path} holds a state for key {key!r}. Initialise that key first.")
        for value in state.values():
            if isinstance(value, Tensor) and value.ndim and value.shape != specs[key].shape:
                if optimizer == "Adafactor":
                    continue  # It keeps a row and a column.
                raise UsageError(
                    f"Key {key!r} has shape {tuple(specs[key].shape)}, but its state in {path} "
                    f"has shape {tuple(value.shape)}. Load the states of the same model."
                )
    return states


def describe_state(name: str, value: Any, shape: Sequence[int]) -> tuple[Header, list[Tensor]]:
    """One entry of the optimizer's state for a slot of `shape`, as a message."""
    if not isinstance(value, Tensor):
        return {"name": name, "number": value}, []
    dtype, single = str(value.dtype).removeprefix("torch."), not value.ndim and bool(shape)
    return {"name": name, "dtype": dtype, "single": single}, [value.clone()]


def rebuild_state(header: Header, parts: Sequence[Tensor], shape: Sequence[int]) -> Any:
    """The entry in a message from `describe_state`."""
    if not parts:
        return header["number"]
    values = parts[0].view(getattr(torch, header["dtype"]))
    return values.view(() if header["single"] else tuple(shape)).clone()
