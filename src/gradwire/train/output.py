"""The folder of a run. Each file carries `version`, which rises when a field changes meaning."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from gradwire.errors import GradwireError, UsageError

VERSION = 1
METRICS, MODEL, SUMMARY = "metrics.jsonl", "model.safetensors", "summary.json"


def check_free(folder: Path) -> None:
    """Raise UsageError unless a new run can go into `folder`. Nothing is created."""
    if any(os.path.lexists(folder / name) for name in (METRICS, MODEL, SUMMARY)):
        raise _taken(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{nearest} is not a folder that you can write to. Choose another --out.")


class RunFolder:
    """Claims `folder` for one run. The summary is written last, so it marks a finished run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        check_free(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Of two runs that start at the same moment, only one creates this file.
            (folder / METRICS).touch(exist_ok=False)
        except FileExistsError as error:
            raise _taken(folder) from error
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Choose another --out."
            ) from error

    def log(self, record: Mapping[str, Any]) -> None:
        """Append a line to the metrics."""
        with self._writing(METRICS) as path, path.open("a") as file:
            file.write(json.dumps({"version": VERSION, **record}) + "\n")

    def save_model(self, model: nn.Module, description: Mapping[str, Any]) -> None:
        """Write the weights. Each value of `description` becomes JSON in the file's metadata."""
        tensors = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
        metadata = {k: json.dumps(v) for k, v in {"version": VERSION, **description}.items()}
        self._write(MODEL, safetensors.torch.save(tensors, metadata))

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        """Write the summary."""
        self._write(
            SUMMARY, (json.dumps({"version": VERSION, **summary}, indent=2) + "\n").encode()
        )

    def _write(self, name: str, content: bytes) -> None:
        with self._writing(name) as path:
            partial = path.with_name(f".{name}.partial")
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self._folder / name
        except OSError as error:
            raise GradwireError(f"Cannot write {self._folder / name}: {error.strerror}.") from error


def _taken(folder: Path) -> UsageError:
    return UsageError(f"{folder} already holds a run. Choose another --out, or remove that folder.")
