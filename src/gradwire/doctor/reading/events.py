"""Rewrites the scalars of TensorBoard's event files as lines of text, one a step."""

import io
import struct
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from gradwire.doctor.reading import names
from gradwire.errors import need

# A record's length and its two checksums.
_FRAME_BYTES = 16
_FLOAT, _DOUBLE = 1, 2


def is_events(content: bytes) -> bool:
    return b"brain.Event:" in content[12:64]


class _Scalars:
    """One folder's scalars, in the order written. A tag is a number into a shared list."""

    def __init__(self) -> None:
        self.steps, self.tags, self.values = array("q"), array("i"), array("d")

    def purge(self, step: int) -> None:
        """A resumed run takes back the steps that it will make again."""
        kept = (np.array(self.steps) < step).tobytes()
        self.steps, self.tags = (
            array(a.typecode, compress(a, kept)) for a in (self.steps, self.tags)
        )
        self.values = array("d", compress(self.values, kept))


def as_lines(files: Iterable[tuple[str, Iterable[bytes]]]) -> tuple[bytes, tuple[str, ...]]:
    """The text, and what could not be read.

    `files` are in order of time, each with the name of its folder, which may be a phase.
    """
    folders: dict[str, _Scalars] = defaultdict(_Scalars)
    tags: dict[str, int] = {}
    gaps: list[str] = []
    plain = cache(_plain)
    for folder, blocks in files:
        phase, scalars = names.phase_of(folder.replace("_", " ")), folders[folder]
        for event in _events(blocks, gaps):
            if event.session_log.status == event.session_log.START:
                scalars.purge(event.step)
            for entry in event.summary.value:
                tag = f"{phase}/{entry.tag}" if phase else entry.tag
                if plain(tag) and (value := _scalar(entry)) is not None:
                    scalars.steps.append(event.step)
                    scalars.tags.append(tags.setdefault(tag, len(tags)))
                    scalars.values.append(value)
    # Keras counts epochs in the step of these tags, and batches in that of the others.
    counter = "epoch" if any("/epoch_loss" in tag for tag in tags) else "step"
    titles, text = list(map(plain, tags)), io.BytesIO()
    for step, entries in groupby(_by_step(folders), itemgetter(0)):
        latest = {tag: value for _, tag, value in entries}
        fields = "".join(f", {titles[tag]}={value:.7g}" for tag, value in latest.items())
        text.write(f"{counter}={step}{fields}\n".encode())
    return text.getvalue(), tuple(gaps)


def _by_step(folders: dict[str, _Scalars]) -> Iterator[tuple[int, int, float]]:
    """Empties `folders`, so that the scalars are in memory only once."""
    parts = [(each.steps, each.tags, each.values) for each in folders.values()]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    folders.clear()
    parts.clear()
    order = np.argsort(columns[0], kind="stable") if columns else np.empty(0, int)
    for start in range(0, len(order), 1 << 16):
        some = order[start : start + (1 << 16)]
        yield from zip(*(column[some].tolist() for column in columns), strict=True)


def _plain(tag: str) -> str:
    """The tag as a name that the reader knows, or nothing. Its first part may be only a group."""
    for candidate in ("_".join(tag.split()), tag.rpartition("/")[2]):
        name = names.name_of(candidate)
        if name and name.quantity not in ("step", "batch", "score"):
            return candidate.removeprefix("steps/")
        if tag.startswith("steps/"):
            continue
        if names.phase_of(tag.replace("/", " ")) not in ("", "train"):
            break
    return ""


def _events(blocks: Iterable[bytes], gaps: list[str]) -> Iterator[Any]:
    """TensorBoard's reader needs a plain file, and stops in silence at a damaged record."""
    module = "tensorboard.backend.event_processing.event_file_loader"
    loader = need(module, "tensorboard", "An event file").LegacyEventFileLoader
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        read = longest = 0
        for event in loader(file.name).Load():
            size = event.ByteSize() + _FRAME_BYTES
            read, longest = read + size, max(longest, size)
            yield event
        # The last record may still be being written.
        if file.tell() - read > 2 * longest + read // 20:
            gaps.append(f"An event file is damaged near byte {read:,}, so the rest is not read.")


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    tensor = entry.tensor
    if tensor.dtype not in (_FLOAT, _DOUBLE) or tensor.tensor_shape.dim:
        return None
    layout = "<f" if tensor.dtype == _FLOAT else "<d"
    if len(tensor.tensor_content) == struct.calcsize(layout):
        return float(struct.unpack(layout, tensor.tensor_content)[0])
    return next(map(float, (*tensor.float_val, *tensor.double_val)), None)
