"""Where the time of a step goes on each rank. The doctor reads it, so this imports no torch."""

from dataclasses import dataclass
from typing import Any, Self

#: Its key in a line of `metrics.jsonl`.
KEY = "step_breakdown"
#: The fields of `RankStep` that add up to a step, each with its name in words.
PARTS = {
    "input_seconds": "input",
    "forward_seconds": "forward",
    "backward_seconds": "backward",
    "update_seconds": "update",
    "link_wait_seconds": "waiting for the link",
    "rank_wait_seconds": "waiting for a slower rank",
}


@dataclass(frozen=True, kw_only=True)
class RankStep:
    """One rank's mean step."""

    rank: int
    #: None where it cannot be told from forward, which then includes it.
    input_seconds: float | None
    forward_seconds: float
    backward_seconds: float
    update_seconds: float
    link_wait_seconds: float
    rank_wait_seconds: float
    bytes_sent: int
    #: The share of the transfers' time in which this rank did not wait. None with no transfers.
    overlap: float | None

    @property
    def seconds(self) -> float:
        return sum(getattr(self, part) or 0.0 for part in PARTS)


@dataclass(frozen=True)
class Remedy:
    action: str
    #: The predicted samples a second, as a multiple of the present ones.
    gain: float


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    #: How many steps it is the mean of, and the last of them.
    timed_steps: int
    last_step: int
    ranks: tuple[RankStep, ...]
    #: The greatest gain comes first.
    remedies: tuple[Remedy, ...]

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """From what `dataclasses.asdict` gave. It raises ValueError if that has been damaged."""
        try:
            return cls(
                timed_steps=int(_number(stored["timed_steps"])),
                last_step=int(_number(stored["last_step"])),
                ranks=(_rank(stored["ranks"][0]), *map(_rank, stored["ranks"][1:])),
                remedies=tuple(
                    Remedy(str(each["action"]), _number(each["gain"]))
                    for each in stored["remedies"]
                ),
            )
        except (LookupError, TypeError) as error:
            raise ValueError(f"This is no breakdown: {error!r}") from error


def _rank(stored: Any) -> RankStep:
    optional = "input_seconds", "overlap"
    values: dict[str, Any] = {
        name: None if name in optional and stored[name] is None else _number(stored[name])
        for name in (*PARTS, "overlap")
    }
    counts = {name: int(_number(stored[name])) for name in ("rank", "bytes_sent")}
    return RankStep(**values, **counts)


def _number(value: Any) -> float:
    if not 0 <= value < 1e18:
        raise ValueError(f"A breakdown cannot hold {value}.")
    return float(value)
