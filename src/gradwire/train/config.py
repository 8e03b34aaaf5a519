"""What a run is asked to do, checked before any work starts."""

from dataclasses import dataclass
from pathlib import Path

from gradwire.choices import KVSTORES
from gradwire.errors import UsageError

DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The flags of `gradwire train`. `batch_size` counts the samples of all workers together."""

    model: str = "lenet"
    data: Path | None = None
    workers: int | None = None
    device: str = "auto"
    batch_size: int = 128
    lr: float = 0.1
    epochs: int = 5
    seed: int = 0
    kvstore: str = "auto"
    out: Path | None = None

    def __post_init__(self) -> None:
        counts = {"workers": self.workers, "batch-size": self.batch_size, "epochs": self.epochs}
        for flag, count in counts.items():
            if count is not None and not 1 <= count < 2**31:
                raise UsageError(f"--{flag} must be at least 1 and below 2**31, not {count}.")
        # The upper bound is float32's, where the optimizer would overflow.
        if not 0 < self.lr < 3e38:
            raise UsageError(f"--lr must be a positive number, such as 0.1, not {self.lr}.")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"--seed must be at least 0 and below 2**63, not {self.seed}.")
        choices = {"device": (self.device, DEVICES), "kvstore": (self.kvstore, KVSTORES)}
        for flag, (value, known) in choices.items():
            if value not in known:
                raise UsageError(f"There is no --{flag} {value}. Choose from: {', '.join(known)}.")
