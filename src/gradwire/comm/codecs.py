"""Lossy codecs for float32 vectors whose length is a multiple of `BLOCK`.

In those of `CODECS`, a block is scaled on its own, so there is no threshold to tune. Zero stays
zero, and a block with an infinity or a NaN never decodes as finite. MXNet's two, for the store,
have a fixed threshold. Decoding is exact, so all ranks get the same bits.
"""

import math
from abc import ABC, abstractmethod
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import UsageError

BLOCK = 256
_TINY = torch.finfo(torch.float32).tiny


class Codec(ABC):
    name: str
    block_bytes: int

    def nbytes(self, elements: int) -> int:
        return elements // BLOCK * self.block_bytes

    def ratio(self, dtype: torch.dtype) -> float:
        """Coded bytes over plain ones, or 1 for a type that travels plain."""
        ratio = self.block_bytes / (BLOCK * dtype.itemsize)
        return min(1.0, ratio) if dtype.is_floating_point else 1.0

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """The message, as bytes. What it leaves out stays in `values`."""

    @abstractmethod
    def decode(self, message: Tensor, out: Tensor) -> None:
        """Write the values to `out`."""

    def decode_times(self, message: Tensor, factor: float, out: Tensor) -> None:
        self.decode(message, out)
        out.mul_(factor)

    def add_to(self, message: Tensor, total: Tensor) -> None:
        decoded = torch.empty_like(total)
        self.decode(message, decoded)
        total.add_(decoded)

    def compress(self, values: Tensor, residual: Tensor) -> Tensor:
        """Encode `residual` plus `values`, of any length. What is left out stays in `residual`."""
        residual[: len(values)].add_(values)
        if not (missing := -len(residual) % BLOCK):
            return self.encode(residual)
        blocks = torch.cat([residual, residual.new_zeros(missing)])
        message = self.encode(blocks)
        residual.copy_(blocks[: len(residual)])
        return message

    def decompress(self, message: Tensor, elements: int, dtype: torch.dtype) -> Tensor:
        """The values in a message from `compress`."""
        decoded = message.new_empty(padded(elements), dtype=torch.float32)
        self.decode(message, decoded)
        return decoded[:elements].to(dtype)


class _Bfloat16(Codec):
    """It has float32's range, so it needs no scale."""

    name, block_bytes = "bf16", 2 * BLOCK

    def encode(self, values: Tensor) -> Tensor:
        rounded = values.to(torch.bfloat16)
        values.sub_(rounded)
        return rounded.view(torch.uint8)

    def decode(self, message: Tensor, out: Tensor) -> None:
        out.copy_(message.view(torch.bfloat16))


class _Scaled(Codec):
    """A message holds the levels of all blocks, then a float32 scale for each."""

    def _parts(self, message: Tensor) -> tuple[Tensor, Tensor]:
        blocks = len(message) // self.block_bytes
        levels, scales = message.split([len(message) - 4 * blocks, 4 * blocks])
        return levels.view(blocks, self.block_bytes - 4), scales.view(torch.float32).view(-1, 1)

    def _empty(self, values: Tensor) -> Tensor:
        return values.new_empty(self.nbytes(len(values)), dtype=torch.uint8)


class _Float16(_Scaled):
    name, block_bytes = "fp16", 2 * BLOCK + 4

    def encode(self, values: Tensor) -> Tensor:
        message, blocks = self._empty(values), values.view(-1, BLOCK)
        levels, scales = self._parts(message)
        spare = blocks.abs()
        torch.amax(spare, 1, keepdim=True, out=scales).mul_(2**-15).clamp_(min=_TINY)
        halves = levels.view(torch.float16).copy_(torch.div(blocks, scales, out=spare))
        blocks.sub_(spare.copy_(halves).mul_(scales))
        return message

    def decode(self, message: Tensor, out: Tensor) -> None:
        levels, scales = self._parts(message)
        out.view(-1, BLOCK).copy_(levels.view(torch.float16)).mul_(scales)


class _TwoBit(_Scaled):
    """Values become 0 or plus or minus the scale, which is the mean size of those not made 0.

    That mean gives the least squared error, so what is left out is always less than the input.
    """

    name, block_bytes = "2bit", BLOCK // 4 + 4
    # For normal values, the error is least with the cut at 0.61 times the root mean square.
    _CUT = 0.6

    def encode(self, values: Tensor) -> Tensor:
        message, blocks = self._empty(values), values.view(-1, BLOCK)
        levels, scales = self._parts(message)
        norms = torch.linalg.vector_norm(blocks, dim=1, keepdim=True)
        steps = (norms * (2 * self._CUT / BLOCK**0.5)).clamp_(min=_TINY)
        signs = (blocks / steps).clamp_(-1, 1).round_()
        counts = torch.linalg.vector_norm(signs, dim=1, keepdim=True).square_().round_()
        torch.div((blocks * signs).sum(1, keepdim=True), counts.clamp_(min=1), out=scales)
        # A norm that overflows must show too.
        scales.add_(norms * 0)
        blocks.addcmul_(signs, scales, value=-1)
        _pack_signs(signs, levels)
        return message

    def decode(self, message: Tensor, out: Tensor) -> None:
        levels, scales = self._parts(message)
        _unpack_signs(levels, out).mul_(scales)

    # A product with a sign is exact, so these two save a pass and keep the bits.

    def decode_times(self, message: Tensor, factor: float, out: Tensor) -> None:
        levels, scales = self._parts(message)
        _unpack_signs(levels, out).mul_(scales * factor)

    def add_to(self, message: Tensor, total: Tensor) -> None:
        levels, scales = self._parts(message)
        total.view(-1, BLOCK).addcmul_(_unpack_signs(levels, torch.empty_like(total)), scales)


class _FixedTwoBit(Codec):
    """A value that reaches the threshold, on either side, sends the threshold. The rest send 0."""

    block_bytes = BLOCK // 4

    def __init__(self, threshold: float) -> None:
        self.name, self._threshold = f"2bit {threshold!r}", threshold

    def encode(self, values: Tensor) -> Tensor:
        signs = values.ge(self._threshold).float().sub_(values.le(-self._threshold).float())
        values.sub_(signs, alpha=self._threshold)
        message = values.new_empty(self.nbytes(len(values)), dtype=torch.uint8)
        _pack_signs(signs, message.view(-1, self.block_bytes))
        return message

    def decode(self, message: Tensor, out: Tensor) -> None:
        _unpack_signs(message.view(-1, self.block_bytes), out).mul_(self._threshold)


class _FixedOneBit(Codec):
    """A value above the threshold sends 1, and any other -1."""

    block_bytes = BLOCK // 8

    def __init__(self, threshold: float) -> None:
        self.name, self._threshold = f"1bit {threshold!r}", threshold

    def encode(self, values: Tensor) -> Tensor:
        above = values > self._threshold
        values.sub_(above.float().mul_(2).sub_(1))
        return torch.from_numpy(np.packbits(above.numpy()))

    def decode(self, message: Tensor, out: Tensor) -> None:
        out.copy_(torch.from_numpy(np.unpackbits(message.numpy()))).mul_(2).sub_(1)


def _pack_signs(signs: Tensor, levels: Tensor) -> None:
    """A byte holds -1, 0 or 1 from each quarter of its block, which keeps every pass vectorised."""
    a, b, c, d = signs.view(-1, 4, BLOCK // 4).unbind(1)
    packed = a.add(b, alpha=4).add_(c, alpha=16).add_(d, alpha=64).add_(85)
    levels.copy_(packed.to(torch.int32))


def _unpack_signs(levels: Tensor, out: Tensor) -> Tensor:
    """Write the signs to `out`, and return that by blocks."""
    # Four bytes move at once, and the mask drops what a shift brings in from the next.
    quarters = (levels.view(torch.int32)[:, None] >> _shifts(out.device)).bitwise_and_(0x03030303)
    return out.view(-1, BLOCK).copy_(quarters.view(torch.int8).sub_(1).view(-1, BLOCK))


@cache
def _shifts(device: torch.device) -> Tensor:
    """This copy blocks, once, so that any stream may read the result."""
    with torch.inference_mode(False):
        return torch.tensor([[0], [2], [4], [6]], dtype=torch.int32, device=device)


CODECS: dict[str, Codec] = {codec.name: codec for codec in (_Bfloat16(), _Float16(), _TwoBit())}


def with_threshold(kind: object, threshold: object) -> Codec:
    """One of MXNet's quantisers."""
    if kind not in ("2bit", "1bit"):
        raise UsageError(f'Unknown compression type {kind!r}. Choose "2bit" or "1bit".')
    try:
        # MXNet's threshold is a float32, which decides the ties.
        value = torch.tensor(float(threshold), dtype=torch.float32, device="cpu").item()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value) or (kind == "2bit" and value <= 0):
        least = " above 0" if kind == "2bit" else ""
        raise UsageError(f"The threshold of {kind} must be a number{least}, not {threshold!r}.")
    return _FixedTwoBit(value) if kind == "2bit" else _FixedOneBit(value)


def named(name: str) -> Codec:
    """The codec whose `name` this is."""
    return CODECS.get(name) or with_threshold(*name.split())


def padded(elements: int) -> int:
    return elements + -elements % BLOCK
