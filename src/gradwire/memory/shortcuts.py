"""Ways to recompute a result bit for bit, other than running its operator again.

Where the bits depend on how a kernel is written, a shortcut is first tried against that kernel.
"""

from functools import cache

import torch
from torch import Tensor

#: The lowest bit of each of eight bytes.
_LOWEST = 0x0101010101010101
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def whole(tensor: Tensor) -> Tensor | None:
    """`tensor` as a vector in the order of its memory, if it fills its storage."""
    if tensor.storage_offset() or tensor.nbytes != tensor.untyped_storage().nbytes():
        return None
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.view(-1) if tensor.is_contiguous() else None


def to_bits(mask: Tensor) -> Tensor:
    """Pack a vector of zeros and ones. Bit k of the result's bytes holds its k-th eighth."""
    flags = torch.empty(-(-len(mask) // 64) * 64, dtype=torch.bool, device=mask.device)
    flags[len(mask) :] = False
    flags[: len(mask)] = mask
    return flags.view(torch.int64).view(8, -1).bitwise_left_shift_(_places(mask)).sum(0)


def from_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """The vector that `to_bits` was given, padded with zeros to a multiple of 64."""
    return (bits >> _places(bits)).bitwise_and_(_LOWEST).view(torch.uint8).to(dtype).view(-1)


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, device=like.device)[:, None]


def masked(source: Tensor, mask: Tensor, share: float) -> Tensor:
    """What `native_dropout` returns, if it drops `share` of `source` and draws `mask`."""
    scaled: Tensor = torch.ops.aten.native_dropout_backward(source, mask, 1 / (1 - share))
    return scaled


@cache
def masking_is_exact(device: torch.device, dtype: torch.dtype, share: float) -> bool:
    """Whether `masked` rounds as this device's dropout kernel does. The RNG state is restored."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        source = _noise(1 << 14).to(device, dtype)
        result, mask = torch.ops.aten.native_dropout(source, share, True)
    return _same_bits(masked(source, mask, share), result)


def safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`_safe_softmax`, without its slow search for fully masked rows unless there is one."""
    weights = scores.softmax(dim, dtype=dtype)
    if weights.dim() and not weights.select(dim, 0).isnan().any():
        return weights
    del weights
    result: Tensor = torch.ops.aten._safe_softmax(scores, dim, dtype)
    return result


def normalized(
    source: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor
) -> Tensor:
    """A batch norm's result in training, from the mean and the inverse deviation that it found."""
    weight = scale if weight is None else scale * weight
    unit = torch.ones_like(mean)
    return torch.native_batch_norm(source, weight, bias, mean, unit, False, 0.0, 0.0)[0]


def can_normalize(source: Tensor, *others: Tensor | None) -> bool:
    """Whether `normalized` holds for a batch norm of `source` with these other tensors."""
    if not source.is_cpu or source.dtype not in (torch.float32, torch.float64):
        return False
    if any(t is not None and (t.dtype != source.dtype or t.stride() != (1,)) for t in others):
        return False
    layouts = (torch.contiguous_format, _LAYOUTS.get(source.dim(), torch.contiguous_format))
    dense = any(source.is_contiguous(memory_format=layout) for layout in layouts)
    return dense and _normalizing_is_exact(source.dtype)


@cache
def _normalizing_is_exact(dtype: torch.dtype) -> bool:
    weight, bias = _noise(2, 37).to(dtype)
    images = _noise(3, 37, 5, 7).to(dtype) + 1
    for source in (images, images.contiguous(memory_format=torch.channels_last)):
        result, mean, scale = torch.native_batch_norm(
            source, weight, bias, None, None, True, 0, 0.1
        )
        if not _same_bits(normalized(source, weight, bias, mean, scale), result):
            return False
    return True


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))
