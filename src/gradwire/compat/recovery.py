"""The private torch APIs that an elastic job needs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values as they are. Coalescing would change the order of later sums."""
    return tensor.detach()._indices(), tensor.detach()._values()


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    """Let a scaler begin a step again. Otherwise it refuses a second `unscale_` or `step`."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


@contextmanager
def without_cpp_warnings() -> Iterator[None]:
    """Keep torch's C++ log to errors. A TCPStore logs a stack trace for each lost connection."""
    with ExitStack() as undo:
        with suppress(OSError, ValueError, StopIteration):
            if "TORCH_CPP_LOG_LEVEL" not in os.environ:
                library = next(Path(torch.__file__).parent.glob("lib/libc10.*"))
                level = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
                undo.callback(setattr, level, "value", level.value)
                level.value = max(level.value, 2)
        yield
