"""From what the user names to texts in UTF-8."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

from gradwire import inputs
from gradwire.doctor.reading import converting, run_folder
from gradwire.errors import UsageError, escaped
from gradwire.findings import Finding
from gradwire.health.breakdown import Breakdown

#: The most that one log may hold, once unpacked.
LIMIT_BYTES = 256 << 20
_BLOCK = 1 << 20
_DEEPEST = 3
_MOST_FILES = 200
_LOG_NAME = re.compile(
    r"\.(?:log|out|err|txt|csv|tsv|jsonl|gz|rank\d+)$|^(?:workerlog\.\d+|std(?:out|err))$"
)


@dataclass(frozen=True)
class Log:
    """The text of one log, and what its file or folder adds."""

    name: str
    text: bytes
    #: The format, where the kind of file settles it.
    format: str = ""
    #: What is known of the run from outside the text: `workers`, `classes`, `majority_share`.
    stated: dict[str, float] = field(default_factory=dict)
    #: What the live checks found, if that was stored with the run.
    findings: tuple[Finding, ...] = ()
    #: What could not be read, in words.
    gaps: tuple[str, ...] = ()
    breakdown: Breakdown | None = None


def expand(path: str) -> list[str]:
    """The logs that `path` stands for: itself, or those in a folder that is not one run."""
    folder, shown = Path(path), escaped(path)
    if path == "-" or not os.path.isdir(path) or _is_run(folder):
        return [path]
    found: list[Path] = []
    for parent, folders, files in os.walk(folder):
        here = Path(parent)
        folders.sort()
        if _is_run(here):
            found.append(here)
        else:
            found += [here / name for name in sorted(files) if _LOG_NAME.search(name)]
        if _is_run(here) or len(here.relative_to(folder).parts) >= _DEEPEST:
            folders.clear()
        if len(found) > _MOST_FILES:
            raise UsageError(f"{shown} holds over {_MOST_FILES} logs. Name the ones that you mean.")
    if not found:
        raise UsageError(f"{shown} holds no log, metrics.jsonl or event file. Name the file.")
    return list(map(str, found))


def size(path: str) -> int:
    """The bytes of a log that is a file, and otherwise 0."""
    return os.path.getsize(path) if os.path.isfile(path) else 0


def load(path: str) -> Log:
    try:
        if path != "-" and os.path.isdir(path):
            return _load_folder(Path(path))
        blocks = _blocks(path)
        head = next(blocks, b"")
        if converting.is_events(head):
            return _from_events(path, [(Path(path).parent.name, chain([head], blocks))])
        text = _utf8(chain([head], blocks), path)
        state = b'"log_history"' in text[:4096]
        name = "standard input" if path == "-" else path
        text, breakdown = run_folder.take_breakdown(text)
        tool = "huggingface" if state else ""
        source = Log(name, converting.json_as_lines(text), tool, breakdown=breakdown)
        if Path(path).name == "metrics.jsonl" and text.startswith(b'{"version"'):
            live = run_folder.read(Path(path).parent, text)
            return replace(source, stated=live.stated, findings=tuple(f for _, f in live.findings))
        return source
    except (gzip.BadGzipFile, zlib.error) as error:
        problem = f"is a damaged gzip file: {error}. Copy it again."
        raise UsageError(f"{escaped(path)} {problem}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {escaped(path)}: {error.strerror or error}.") from None


def _is_run(folder: Path) -> bool:
    return _own_file(folder) is not None or bool(_event_files(folder))


def _own_file(folder: Path) -> Path | None:
    """The one file that holds a folder's whole run."""
    saved = [
        p for p in folder.glob("checkpoint-*/trainer_state.json") if p.parent.name[11:].isdigit()
    ]
    latest = sorted(saved, key=lambda path: int(path.parent.name[11:]))[-1:]
    files = (folder / name for name in ("metrics.jsonl", "trainer_state.json", "metrics.csv"))
    return next((path for path in (*files, *latest) if os.path.isfile(path)), None)


def _event_files(folder: Path) -> list[Path]:
    """Keras and others keep each phase in a folder of its own."""
    homes = (folder, *(folder / name for name in ("train", "validation", "val", "eval", "test")))
    return sorted(
        (path for home in homes for path in home.glob("*tfevents*")), key=lambda p: p.name
    )


def _load_folder(folder: Path) -> Log:
    if own := _own_file(folder):
        return replace(load(str(own)), name=str(folder))
    paths = _event_files(folder)
    if sum(path.stat().st_size for path in paths) > LIMIT_BYTES:
        raise _too_large(str(folder))
    files = [(p.parent.name if p.parent != folder else "", _blocks(str(p))) for p in paths]
    return _from_events(str(folder), files)


def _from_events(name: str, files: Iterable[tuple[str, Iterable[bytes]]]) -> Log:
    text, gaps = converting.events_as_lines(files)
    return Log(name, text, "tensorboard", gaps=gaps)


def _blocks(path: str) -> Iterator[bytes]:
    """The content of a file, unpacked, and up to the limit."""
    if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("Nothing is piped in. Try: python train.py 2>&1 | gradwire doctor -")
    if path != "-" and os.path.getsize(path) > LIMIT_BYTES:
        raise _too_large(path)
    total = 0
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        head = file.read(_BLOCK)
        blocks: Iterable[bytes] = chain([head], iter(partial(file.read, _BLOCK), b""))
        if head.startswith(b"\x1f\x8b"):
            packed = gzip.GzipFile(fileobj=io.BytesIO(head + file.read(LIMIT_BYTES)))
            blocks = iter(partial(packed.read1, _BLOCK), b"")
        # A gzip file that is still being written has no end mark yet.
        with suppress(EOFError):
            for block in blocks:
                if (total := total + len(block)) > LIMIT_BYTES:
                    raise _too_large(path)
                # A log that was emptied while its writer had it open has a hole of zeros.
                if kept := block.lstrip(b"\0") if block.startswith(bytes(8)) else block:
                    yield kept


def _too_large(path: str) -> UsageError:
    return UsageError(
        f"{escaped(path)} holds more than the limit of {LIMIT_BYTES >> 20} MiB. "
        "Give a part of it, as in: tail -c 200M FILE | gradwire doctor -"
    )


def _utf8(blocks: Iterable[bytes], path: str) -> bytes:
    """The blocks as UTF-8. A character that cannot be decoded becomes a space."""
    content = io.BytesIO()
    for text in inputs.decode(blocks, "replace"):
        if not content.tell() and not _is_printed(text[:4096]):
            raise UsageError(
                f"{escaped(path)} is not text, gzip or a TensorBoard event file. "
                "Unpack it, or save it as text."
            )
        content.write(text.replace("\ufffd", " ").encode())
    return content.getvalue()


def _is_printed(text: str) -> bool:
    """Whether a program could have written `text` to a terminal."""
    odd = sum(not (c.isprintable() or c.isspace() or c in "\0\a\b\x1b") for c in text)
    return odd <= 0.03 * len(text)
