"""The named rows, their results and the file of those. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gradwire.bench import results
from gradwire.errors import UsageError

PLAIN, CHUNKED = "plain", "chunked loss"
BLOCKS, SELECTIVE = "checkpoint blocks", "selective checkpoint"
CHEAP, DEEP = "mirror cheap", "mirror deep"


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    batch: int
    #: Whether every contender but plain training uses the chunked loss.
    chunked: bool = False
    #: The name of a model on Hugging Face.
    pretrained: str | None = None
    #: The time budget for the timed rounds.
    seconds: float = 60.0

    @property
    def contenders(self) -> tuple[str, ...]:
        return (PLAIN, *([CHUNKED] if self.chunked else []), BLOCKS, SELECTIVE, CHEAP, DEEP)


_ROWS = (
    Row("lstm", "LSTM translator, hidden 512, length 50, 2,000 words", 32),
    Row("lstm-16k", "LSTM translator, hidden 512, length 50, 16,000 words", 32, chunked=True),
    Row("gru", "GRU decoder with additive attention, width 256, length 40", 48),
    Row("resnet34", "ResNet-34, half width, 32x32", 32),
    Row("transformer", "torch's Transformer layers, 6 of width 256, length 128", 8),
    Row("gpt", "Causal Transformer, 6 layers, width 256, length 128", 8),
    Row("tiny", "MLP, 64-64-64-10", 32, seconds=10.0),
    Row("distilgpt2", "distilbert/distilgpt2, length 256", 2, pretrained="distilbert/distilgpt2"),
    Row("hf-resnet50", "microsoft/resnet-50, 224x224", 4, pretrained="microsoft/resnet-50"),
)
ROWS = {row.name: row for row in _ROWS}


def select(names: Sequence[str], batch: int | None, seconds: float | None) -> list[Row]:
    """With no names, the rows that need no download."""
    if unknown := [name for name in names if name not in ROWS]:
        raise UsageError(f"There is no row {unknown[0]!r}. Choose from: {', '.join(ROWS)}.")
    if batch is not None and not 2 <= batch < 2**31:
        raise UsageError(f"--batch must be at least 2 and below 2**31, not {batch}.")
    if seconds is not None and not 0 < seconds <= 86_400:
        raise UsageError(f"--seconds must be above 0 and at most a day, not {seconds}.")
    rows = [ROWS[name] for name in names] or [row for row in _ROWS if not row.pretrained]
    return [replace(row, batch=batch or row.batch, seconds=seconds or row.seconds) for row in rows]


@dataclass(frozen=True)
class Usage:
    name: str
    peak_bytes: int
    process_bytes: int | None
    #: Whether gradients and buffers had the bits of plain training.
    exact: bool
    #: Seconds a step, in each round.
    seconds: list[float]


@dataclass(frozen=True)
class RowUsage:
    row: Row
    #: Plain training comes first.
    records: list[Usage]
    torch: str
    threads: int

    @property
    def consistent(self) -> bool:
        return all(each.exact for each in self.records if each.name in (CHEAP, DEEP))


def save(path: Path, done: Sequence[RowUsage]) -> None:
    results.write(path, activations=list(map(asdict, done)))


def load(path: Path) -> list[RowUsage]:
    return results.read(path, "activations", _result, "gradwire bench activations")


def _result(row: dict[str, Any]) -> RowUsage:
    records = [Usage(**record) for record in row["records"]]
    rounds = {len(record.seconds) for record in records}
    if len(rounds) != 1 or min(rounds) < 2:
        raise ValueError("the rounds do not pair up")
    if any(min(record.peak_bytes, *record.seconds) <= 0 for record in records):
        raise ValueError("a measurement is not positive")
    return RowUsage(Row(**row["row"]), records, row["torch"], row["threads"])
