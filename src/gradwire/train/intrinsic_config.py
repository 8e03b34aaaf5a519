"""What `gradwire intrinsic-dim` is asked to do, checked before any work starts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from gradwire.errors import UsageError
from gradwire.subspace.search import SearchOptions
from gradwire.train.config import DEFAULTS, Config, flag, is_factory

FOLDER = Path("intrinsic-dim")
#: The flags of `gradwire train` that decide a trial's accuracy. A resumed search keeps them.
_TRAINING = (
    *("model", "augment", "image_size", "max_words", "languages", "projection"),
    *("batch_size", "epochs", "optimizer", "lr", "seed"),
)
_DIRECT = ("direct_optimizer", "direct_lr")
_AIM = tuple(field.name for field in fields(SearchOptions))
_KEPT = (*_TRAINING, "data", "val_data", "accumulate", *_DIRECT, *_AIM)
FLAGS = {**DEFAULTS, **asdict(SearchOptions()), **dict.fromkeys(_DIRECT), "out": FOLDER}


@dataclass(frozen=True)
class Request:
    """`projected` serves the trials in a subspace, once it has a dim; `direct`, the baseline."""

    projected: Config
    direct: Config
    aim: SearchOptions
    out: Path

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        flags = FLAGS | dict(flags)
        projected = Config(**{name: flags[name] for name in DEFAULTS})
        if flags["direct_lr"] is not None and not 0 < flags["direct_lr"] < 3e38:
            raise UsageError(f"--direct-lr must be a positive number, not {flags['direct_lr']}.")
        direct = replace(projected, optimizer=flags["direct_optimizer"], lr=flags["direct_lr"])
        direct = replace(direct, projection=Config.projection)
        aim = SearchOptions(**{name: flags[name] for name in _AIM})
        if projected.seed + aim.seeds > 2**63:
            raise UsageError("--seed plus --seeds must be at most 2**63. Lower --seed.")
        return cls(projected, direct, aim, flags["out"])

    def stored(self) -> dict[str, Any]:
        """What the journal keeps, as JSON."""
        direct = dict(zip(_DIRECT, (self.direct.optimizer, self.direct.lr), strict=True))
        known = self.projected.stored() | direct | asdict(self.aim)
        return {name: known[name] for name in _KEPT}


def resumed(given: Mapping[str, Any], stored: Mapping[str, Any], model: object) -> Request:
    """The flags of a search that goes on from a journal's `stored` ones, which chose `model`."""
    stored = {name: value for name, value in stored.items() if name in _KEPT} | {"model": model}
    where = f"The search in {given.get('out', FOLDER)}"
    try:
        Request.of(stored)
    except (TypeError, UsageError) as error:
        raise UsageError(f"{where} has damaged flags ({error}). Choose another --out.") from error
    for name in (*_TRAINING, *_DIRECT):
        if name in given and given[name] != (then := stored.get(name, FLAGS[name])):
            was = f"no {flag(name)}" if then is None else f"{flag(name)} {then}"
            raise UsageError(
                f"{where} has {was}, so it cannot go on with {flag(name)} {given[name]}. "
                "Leave that flag out, or choose another --out."
            )
    for name in ("model", "data", "val_data"):
        # A file must never choose the code that runs.
        if name not in given and is_factory(stored.get(name)):
            raise UsageError(
                f"{where} uses your own code. To resume it, give {flag(name)} {stored[name]} again."
            )
    return Request.of(stored | dict(given))
