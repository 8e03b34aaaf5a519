"""The terms in which `torch.distributed.checkpoint` hears of a tensor's parts."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_PACKAGE = "torch.distributed.checkpoint"


def is_calling() -> bool:
    """Whether this thread is inside one of that package's functions."""
    frames = traceback.walk_stack(sys._getframe()) if _PACKAGE in sys.modules else ()
    return any(frame.f_globals.get("__name__", "").startswith(_PACKAGE) for frame, _ in frames)


def is_staging(tensor: Tensor, size: Sequence[int]) -> bool:
    """Whether `async_save` is calling `tensor.new_empty(size)` to make its copy of the tensor.

    In torch 2.16 it does so for a tensor that has no memory, and then never fills the result.
    """
    return tuple(size) == tuple(tensor.shape) and is_calling()


def chunks(views: Mapping[tuple[int, ...], Tensor]) -> list[Any]:
    """`views` has each box by its offsets."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(at), view.shape) for at, view in views.items()]


def write_items(name: str, shape: torch.Size, views: Mapping[tuple[int, ...], Tensor]) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, TensorProperties(view.dtype), shape),
        )
        for chunk, view in zip(chunks(views), views.values(), strict=True)
    ]
