"""The flags of `gradwire train` and `gradwire intrinsic-dim`, checked before any work starts."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from gradwire.choices import (
    COMPRESSIONS,
    KVSTORES,
    LEAST_SILENCE,
    MIRROR_LEVELS,
    PROJECTIONS,
    SHARDS,
)
from gradwire.errors import UsageError
from gradwire.local.settings import checked
from gradwire.subspace.search import SearchOptions

CLASSIFIERS = (
    *("mlp", "lenet", "resnet18", "resnet34", "resnet50", "vgg19", "alexnet", "squeezenet"),
    "alexnet-narrow",
)
TRANSLATORS = ("lstm", "transformer")
CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "kvstore": KVSTORES,
    "compression": ("none", *COMPRESSIONS),
    "shard": ("none", *SHARDS),
    "mirror": MIRROR_LEVELS,
    "optimizer": ("sgd", "adam", "adamw", "rmsprop"),
    "schedule": ("plateau", "cosine", "linear", "constant"),
    "projection": PROJECTIONS,
    "augment": ("auto", "none", "crop", "flip", "crop-flip"),
}
#: The flags that decide what is learnt. A resumed run keeps them.
LASTING = (
    *("model", "batch_size", "optimizer", "lr", "warmup", "schedule", "clip", "weight_decay"),
    *("seed", "augment", "image_size", "max_words", "languages", "compression"),
    *("subspace", "projection", "local_steps", "outer_lr", "outer_momentum"),
)
#: The flags that a resumed run keeps unless it is given others.
_REMEMBERED = (
    *("data", "val_data", "epochs", "accumulate", "mirror", "kvstore", "tensorboard"),
    *("checkpoint_seconds", "checkpoint_steps", "max_staleness", "shard_optimizer", "shard"),
    "balance",
)
_LEAST = {
    **dict.fromkeys(("workers", "batch_size", "accumulate", "epochs", "image_size"), 1),
    "max_words": 1,
    "max_samples": 1,
    "min_workers": 1,
    "subspace": 1,
    "checkpoint_steps": 1,
    "warmup": 0,
    "max_staleness": 0,
    "loaders": 0,
}
_MOST_IMAGE_SIZE = 4096
_SEARCH_FOLDER = Path("intrinsic-dim")
#: The flags of `gradwire train` that decide a trial's accuracy. A resumed search keeps them.
_TRIAL = (
    *("model", "augment", "image_size", "max_words", "languages", "projection"),
    *("batch_size", "epochs", "optimizer", "lr", "seed"),
)
_DIRECT = ("direct_optimizer", "direct_lr")
_OPTIONS = tuple(field.name for field in fields(SearchOptions))
_SEARCH_KEPT = (*_TRIAL, "data", "val_data", "accumulate", *_DIRECT, *_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The flags of `gradwire train`. None leaves a choice to the data and the recipe."""

    model: str | None = None
    data: str | None = None
    val_data: str | None = None
    augment: str = "auto"
    image_size: int | None = None
    max_words: int = 32_000
    languages: str | None = None
    subspace: int | None = None
    projection: str = "fastfood"

    #: The samples of all workers together, for one update.
    batch_size: int = 128
    accumulate: int = 1
    max_samples: int | None = None
    mirror: str = "off"
    epochs: int = 5
    optimizer: str | None = None
    lr: float | None = None
    warmup: int | None = None
    schedule: str = "plateau"
    clip: float = 1.0
    weight_decay: float | None = None
    seed: int = 0

    workers: int | None = None
    device: str = "auto"
    kvstore: str = "auto"
    max_staleness: int | None = None
    shard_optimizer: bool = False
    shard: str = "none"
    compression: str = "none"
    local_steps: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    loaders: int | None = None
    balance: bool = False
    elastic: bool = False
    min_workers: int | None = None
    silence: float | None = None

    out: Path | None = None
    resume: bool = False
    overwrite: bool = False
    checkpoint_seconds: float = 300.0
    checkpoint_steps: int | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        self._check_numbers()
        for name, known in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise UsageError(
                    f"There is no {flag(name)} {value}. Choose from: {', '.join(known)}."
                )
        if self.model not in (None, *CLASSIFIERS, *TRANSLATORS) and not is_factory(self.model):
            raise UsageError(
                f"There is no model {self.model!r}. Choose from: "
                f"{', '.join(CLASSIFIERS + TRANSLATORS)}; or name your own as pkg.module:factory."
            )
        for name in ("resume", "overwrite", "tensorboard", "checkpoint_steps"):
            if getattr(self, name) and self.out is None:
                raise UsageError(f"{flag(name)} needs the run's folder. Add --out DIR.")
        if self.max_staleness is not None and self.kvstore != "dist_async" and not self.resume:
            raise UsageError(
                "--max-staleness bounds an asynchronous run. Add --kvstore dist_async."
            )
        if self.shard != "none" and (self.kvstore == "dist_async" or self.compression == "2bit"):
            raise UsageError(
                "--shard works with neither --kvstore dist_async nor --compression 2bit. "
                "Leave one out, or use --shard none."
            )
        self._check_elastic()
        if self.local_steps is not None or not self.resume:
            local = self.local_steps, self.outer_lr, self.outer_momentum
            checked(
                *local, kvstore=self.kvstore, shards=self.shard != "none" or self.shard_optimizer
            )
        if self.languages is not None and is_factory(self.data):
            raise UsageError("--languages chooses among files, and --data is code. Leave it out.")
        if self.resume and self.overwrite:
            raise UsageError("--resume keeps a run and --overwrite replaces it. Give one.")

    def _check_elastic(self) -> None:
        for name in ("min_workers", "silence"):
            if getattr(self, name) is not None and not self.elastic:
                raise UsageError(f"{flag(name)} is a limit of an elastic run. Add --elastic.")
        if self.silence is not None and not LEAST_SILENCE <= self.silence < math.inf:
            raise UsageError(f"--silence must be at least {LEAST_SILENCE}, not {self.silence}.")
        for name in ("elastic", "balance"):
            if getattr(self, name) and self.kvstore == "dist_async":
                raise UsageError(
                    f"{flag(name)} needs all workers to step together. "
                    "Leave out --kvstore dist_async."
                )
        if self.elastic and (self.shard != "none" or self.shard_optimizer):
            raise UsageError(
                "--elastic cannot shard: a lost worker would take its shard with it. Leave out "
                "--shard and --shard-optimizer, or restart with --resume instead."
            )

    def _check_numbers(self) -> None:
        for name, least in _LEAST.items():
            if (count := getattr(self, name)) is not None and not least <= count < 2**31:
                raise UsageError(
                    f"{flag(name)} must be at least {least} and below 2**31, not {count}."
                )
        # The upper bound is float32's, where the optimizer would overflow.
        if self.lr is not None and not 0 < self.lr < 3e38:
            raise UsageError(f"--lr must be a positive number, such as 0.1, not {self.lr}.")
        for name in ("clip", "weight_decay", "checkpoint_seconds"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"{flag(name)} must be a number from 0 up, not {value}.")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"--seed must be at least 0 and below 2**63, not {self.seed}.")
        if (self.image_size or 0) > _MOST_IMAGE_SIZE:
            raise UsageError(f"--image-size must be at most {_MOST_IMAGE_SIZE} pixels.")

    def check_workers(self, workers: int) -> None:
        if self.workers not in (None, workers):
            raise UsageError(
                f"--workers {self.workers} conflicts with the launcher, which started {workers}. "
                "Leave --workers out."
            )
        if self.batch_size < workers:
            raise UsageError(
                f"--batch-size {self.batch_size} is shared among {workers} workers, so some would "
                f"have no sample. Raise it to at least {workers}, or use fewer workers."
            )

    def stored(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON. Paths hold from any folder."""
        kept = {name: v for name, v in asdict(self).items() if name in LASTING + _REMEMBERED}
        for name in ("data", "val_data"):
            if kept[name] is not None and not is_factory(kept[name]):
                kept[name] = os.path.abspath(kept[name])
        return kept


DEFAULTS = {field.name: field.default for field in fields(Config)}
SEARCH_DEFAULTS = {
    **DEFAULTS,
    **asdict(SearchOptions()),
    **dict.fromkeys(_DIRECT),
    "out": _SEARCH_FOLDER,
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def is_factory(text: str | None) -> bool:
    """Whether `text` names a function as `pkg.module:factory` or `file.py:factory`."""
    named = re.fullmatch(r"([\w.]+|.+\.py):[^\W\d][\w.]*", text or "")
    return named is not None and not os.path.lexists(named[0])


def resumed(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Config:
    """The flags of a run that goes on from a checkpoint's `stored` ones."""
    _check_resumable(f"The run in {given['out']}", given, stored, LASTING)
    return Config(**{name: v for name, v in stored.items() if name in DEFAULTS} | dict(given))


@dataclass(frozen=True)
class SearchConfig:
    """The flags of `gradwire intrinsic-dim`.

    `projected` is for the trials in a subspace, once it is given a dim. `direct` is for the
    baseline.
    """

    projected: Config
    direct: Config
    search: SearchOptions
    out: Path

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        flags = SEARCH_DEFAULTS | dict(flags)
        projected = Config(**{name: flags[name] for name in DEFAULTS})
        if flags["direct_lr"] is not None and not 0 < flags["direct_lr"] < 3e38:
            raise UsageError(f"--direct-lr must be a positive number, not {flags['direct_lr']}.")
        direct = replace(projected, optimizer=flags["direct_optimizer"], lr=flags["direct_lr"])
        direct = replace(direct, projection=Config.projection)
        search = SearchOptions(**{name: flags[name] for name in _OPTIONS})
        if projected.seed + search.seeds > 2**63:
            raise UsageError("--seed plus --seeds must be at most 2**63. Lower --seed.")
        return cls(projected, direct, search, flags["out"])

    def stored(self) -> dict[str, Any]:
        """What the log keeps, as JSON."""
        direct = dict(zip(_DIRECT, (self.direct.optimizer, self.direct.lr), strict=True))
        known = self.projected.stored() | direct | asdict(self.search)
        return {name: known[name] for name in _SEARCH_KEPT}


def resumed_search(
    given: Mapping[str, Any], stored: Mapping[str, Any], model: object
) -> SearchConfig:
    """The flags of a search that goes on from a log's `stored` ones, which chose `model`."""
    stored = {name: value for name, value in stored.items() if name in _SEARCH_KEPT}
    stored["model"] = model
    where = f"The search in {given.get('out', _SEARCH_FOLDER)}"
    try:
        SearchConfig.of(stored)
    except (TypeError, UsageError) as error:
        raise UsageError(f"{where} has damaged flags ({error}). Choose another --out.") from error
    _check_resumable(where, given, stored, (*_TRIAL, *_DIRECT))
    return SearchConfig.of(stored | dict(given))


def _check_resumable(
    where: str, given: Mapping[str, Any], stored: Mapping[str, Any], lasting: Sequence[str]
) -> None:
    """Refuse a change to one of the `lasting` flags, and code that only the stored flags name."""
    for name in lasting:
        if name in given and given[name] != (then := stored.get(name, DEFAULTS.get(name))):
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
