"""What a lossy codec has left out so far, and adds to the next gradient.

The sum of all ranks' residuals, over the number of ranks, is what the averages still owe. An owner
never sends its own part, so there its residual holds what the pull left out. Residuals belong to
tensors, and so outlast a change of slices.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gradwire.comm.codecs import Codec, padded
from gradwire.comm.reduction import Layout


class Residuals:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        #: Set when an average is not finite. Its step is void, and so is what that left out.
        self.poisoned = False
        self._flat: dict[int, Tensor] = {}
        self._slices: dict[int, Tensor] = {}
        self._layout: Layout | None = None
        #: Tensors whose residual is the mean over ranks, and not yet any rank's own.
        self._means: set[int] = set()

    def arrange(self, layout: Layout, share: Callable[[int], int]) -> Mapping[int, Tensor]:
        """Each coded slice's residual. `share` counts the ranks that this one codes a slice for."""
        self._cleanse()
        if layout is not self._layout:
            self._layout = layout
            self._slices = {index: self._gather(layout, index) for index in layout.coded}
        for number in self._means & layout.slices_of.keys():
            self._means.remove(number)
            for part, index, _ in self._parts(number):
                part.mul_(share(index))
        return self._slices

    def give_back(self, number: int, average: Tensor, share: Callable[[int], int]) -> None:
        """Owe an average again, given in wire order, because nothing has used it."""
        for part, index, start in self._parts(number):
            owed = average[start : start + len(part)]
            part[: len(owed)].add_(owed, alpha=share(index))

    def tensors(self) -> Mapping[int, Tensor]:
        """Each tensor's residual in wire order, padded. No reduction may be running."""
        self._cleanse()
        return self._flat

    def load(self, number: int, values: Tensor | None, *, mean: bool = False) -> None:
        self._cleanse()
        self._layout = None
        self._flat.pop(number, None)
        self._means.discard(number)
        if values is not None:
            self._flat[number] = _zeros(len(values))
            self._flat[number][: len(values)] = values
            if mean:
                self._means.add(number)

    def _cleanse(self) -> None:
        if self.poisoned:
            self.poisoned = False
            for flat in self._flat.values():
                flat.zero_()

    def _parts(self, number: int) -> list[tuple[Tensor, int, int]]:
        layout = self._layout
        assert layout is not None
        return [
            (self._flat[number][start : padded(stop)], index, start)
            for index in layout.slices_of[number]
            for tensor, start, stop in layout.schedule.slices[index]
            if tensor == number and index in layout.coded
        ]

    def _gather(self, layout: Layout, index: int) -> Tensor:
        pieces = layout.schedule.slices[index]
        for number, _, _ in pieces:
            if number not in self._flat:
                self._flat[number] = _zeros(layout.specs[number].elements)
        flats = [self._flat[piece.tensor] for piece in pieces]
        if len(pieces) == 1:
            return flats[0][pieces[0].start : padded(pieces[0].stop)]
        with torch.inference_mode(False):
            joined = torch.cat(flats)
        for piece, part in zip(pieces, joined.split([len(flat) for flat in flats]), strict=True):
            self._flat[piece.tensor] = part
        return joined


def _zeros(elements: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(padded(elements), dtype=torch.float32, device="cpu")
