"""What one benchmark row measures, checked before any work starts. Does not import torch."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

from gradwire.choices import COMPRESSIONS, SHARDS
from gradwire.errors import UsageError

MIB = 1 << 20
ROW_LIMIT_SECONDS = 600.0
# Leaves room under the limit for start-up and for the round in progress.
MAX_BUDGET_SECONDS = 540.0
MAX_DELAY_MS = 1000.0
MAX_HOSTS = 250  # They share one /24 network.

# Samples a rank, or sequences for a language model.
DEFAULT_BATCH = {
    "lenet": 64,
    "resnet18": 8,
    "resnet34": 8,
    "resnet50": 8,
    "vgg19": 16,
    "transformer": 6,
    "deep-transformer": 6,
    "gpt2-small": 8,
    "translator": 16,
    "equal-layers": 64,
    "tiny-layers": 8,
}
MODELS = tuple(DEFAULT_BATCH)
DEVICES = ("cpu", "cuda")
CLIPS = ("none", "ours", "stock")
#: Each is the name of an extra, and maps to the package that it installs.
FRAMEWORKS = {"lightning": "lightning", "huggingface": "accelerate"}
GOAL_ACCURACY = 0.9

_UNITS = {"gbit": 1e9, "mbit": 1e6, "kbit": 1e3}


@dataclass(frozen=True, kw_only=True)
class Case:
    """A model, a layout of hosts, a link between them and a training step.

    The link runs at `rate` (bits a second), or else at the rate that makes wire time
    `wire_ratio` times compute time. With neither, it is not shaped: one host uses loopback, and
    several hosts are those of a launcher such as torchrun.
    """

    name: str = "custom"
    model: str = "resnet50"
    paced: bool = True
    hosts: tuple[int, ...] = (1, 1, 1, 1)
    rate: float | None = None
    wire_ratio: float | None = 1.0
    #: Milliseconds that the switch adds to each round trip.
    delay: float = 0.0
    #: TCP's congestion control between the hosts, if not the system's.
    congestion: str | None = None
    device: str = "cpu"
    batch: int | None = None
    clip: str = "none"
    grad_scaler: bool = False
    compile: bool = False
    compression: str | None = None
    shard: str | None = None
    #: Sharded weights stay whole from forward to backward, for gradwire and its peers alike.
    keep_weights: bool = False
    #: gradwire's side is the class that `gradwire run` puts in DDP's place.
    ddp_class: bool = False
    #: All train with an optimizer that is not torch's, declared with `per_tensor`.
    declared: bool = False
    #: Whose loop trains, if not the benchmark's own.
    framework: str | None = None
    #: Plain SGD for all, and embeddings with sparse=True for DDP.
    sparse_peer: bool = False
    memory: bool = False
    #: Train on these images and compare accuracy, not steps' times.
    data: str | None = None
    epochs: int = 2
    seeds: int = 3
    paced_mib: float = 32.0
    paced_step: float = 0.75
    buckets: tuple[float, ...] = (1.0, 4.0, 10.0, 25.0, 100.0)
    #: How many of DDP's settings go on from the sweep to the rounds.
    finalists: int = 2
    baseline: bool = True
    seconds: float = 180.0

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise UsageError(f"There is no model {self.model!r}. Choose from {', '.join(MODELS)}.")
        if self.clip not in CLIPS:
            raise UsageError(f"There is no clipping {self.clip!r}. Choose from {', '.join(CLIPS)}.")
        if self.compression not in (None, *COMPRESSIONS):
            raise UsageError(f"Choose a compression from {', '.join(COMPRESSIONS)}.")
        if self.paced and self.model == "translator":
            raise UsageError("The translator has no paced form. Add --real.")
        if self.sparse_peer and self.model != "translator":
            raise UsageError("Only the translator has embeddings that DDP can make sparse.")
        plain_lenet = self.model == "lenet" and not (self.paced or self.memory or self.compile)
        if self.data is not None and not (plain_lenet and self.compression):
            raise UsageError("--data is for the row lenet-2bit-accuracy, with any --compression.")
        self._check_numbers()
        self._check_link()
        self._check_framework()
        self._check_device()
        self._check_shard()
        if self.ddp_class and self.clip == "ours":
            raise UsageError("A DDP script clips with torch's function. Give --clip stock.")
        if self.declared and self.model == "translator":
            raise UsageError("The translator has no form with another optimizer. Drop --declared.")
        if self.compile and any(size < 1 for size in self.buckets):
            raise UsageError(
                "torch.compile cannot split DDP at buckets under 1 MiB. Give larger --buckets."
            )
        if self.paced and self.batch is not None:
            raise UsageError("A paced model has no batch. Set --paced-step, or add --real.")

    def _check_numbers(self) -> None:
        for flag, value in (
            ("--rate", self.rate),
            ("--wire-ratio", self.wire_ratio),
            ("--batch", self.batch),
            ("--paced-mib", self.paced_mib),
            ("--paced-step", self.paced_step),
            ("--seconds", self.seconds),
            ("--epochs", self.epochs),
            ("--seeds", self.seeds),
            *(("--buckets", size) for size in self.buckets),
        ):
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{flag} is {value:g}. Give a finite number above 0.")
        if self.seconds > MAX_BUDGET_SECONDS:
            raise UsageError(
                f"--seconds is {self.seconds:g}, but a row ends within 10 minutes. "
                f"Give at most {MAX_BUDGET_SECONDS:g}."
            )

    def _check_framework(self) -> None:
        if self.framework is None:
            return
        if self.framework not in FRAMEWORKS:
            raise UsageError(f"Choose a framework from {', '.join(FRAMEWORKS)}.")
        others = (self.paced, self.grad_scaler, self.compile, self.compression, self.sparse_peer)
        if any(others) or self.memory or self.ddp_class or self.declared or self.clip == "stock":
            raise UsageError(
                "--inside times a real model, with no clipping or with --clip ours. Add --real, "
                "and drop --grad-scaler, --compile, --compression, --ddp-class, --declared and "
                "--memory."
            )

    def _check_shard(self) -> None:
        if self.shard not in (None, *SHARDS):
            raise UsageError(f"Choose a --shard from {', '.join(SHARDS)}.")
        if self.keep_weights and self.shard != "weights":
            raise UsageError("--keep-weights is for --shard weights.")
        others = (self.compile, self.grad_scaler, self.framework, self.data, self.sparse_peer)
        if self.shard and (any(others) or self.clip != "none" or self.compression == "2bit"):
            raise UsageError(
                "A sharded row runs the plain loop, which FSDP2 and DeepSpeed share. Drop "
                "--compile, --grad-scaler, --clip, --inside and --compression 2bit."
            )

    def _check_device(self) -> None:
        if self.device not in DEVICES:
            raise UsageError(f"Choose a device from {', '.join(DEVICES)}.")
        if self.device != "cpu" and self.paced:
            raise UsageError("A paced model stands in for a GPU. Add --real, or drop --device.")
        if self.device != "cpu" and (self.memory or self.data or self.framework):
            raise UsageError("Memory, accuracy and framework rows run on the CPU. Drop --device.")

    def _check_link(self) -> None:
        if self.ranks < 2 or min(self.hosts) < 1:
            raise UsageError(
                "A benchmark needs two ranks or more, and a rank on every host. "
                "Give a layout such as --hosts 1,1 or --hosts 2,1."
            )
        if len(self.hosts) > MAX_HOSTS:
            raise UsageError(f"--hosts lists {len(self.hosts)} hosts. List at most {MAX_HOSTS}.")
        if self.rate is not None and self.wire_ratio is not None:
            raise UsageError("--rate and --wire-ratio both set the link's rate. Give one.")
        if self.rate is not None and self.rate < _UNITS["mbit"]:
            raise UsageError(
                f"No row ends in time at {format_rate(self.rate)}. Give a --rate of at least 1mbit."
            )
        if not 0 <= self.delay <= MAX_DELAY_MS * self.shaped:
            raise UsageError(
                f"--delay is {self.delay:g}. Give 0 to {MAX_DELAY_MS:g} ms, on a shaped link."
            )
        if self.congestion and not self.shaped:
            raise UsageError("--congestion is for a shaped link. Drop it, or give --hosts 1,1.")
        if self.shaped and len(self.hosts) == 1:
            raise UsageError(
                "One host has no link to shape. List the ranks on each host, as in --hosts 1,1, "
                "or use --loopback."
            )

    @property
    def ranks(self) -> int:
        return sum(self.hosts)

    @property
    def shaped(self) -> bool:
        return self.rate is not None or self.wire_ratio is not None

    @property
    def rank_batch(self) -> int:
        return self.batch or DEFAULT_BATCH[self.model]

    @property
    def title(self) -> str:
        """The case in words, less its link: cases with one title lie on one curve."""
        if self.paced:
            words = [f"paced {self.model} ({self.paced_mib:g} MiB, {self.paced_step:g} s)"]
        else:
            words = [f"real {self.model}", f"batch {self.rank_batch}"]
        words.append("hosts " + "+".join(map(str, self.hosts)))
        extras = {
            f"{self.delay:g} ms round trips": self.delay > 0,
            f"TCP with {self.congestion}": bool(self.congestion),
            "on GPUs": self.device == "cuda",
            f"sharded {self.shard}": self.shard is not None,
            "weights kept": self.keep_weights,
            "DDP class": self.ddp_class,
            "declared optimizer": self.declared,
            "our clipping": self.clip == "ours",
            "stock clipping": self.clip == "stock",
            "GradScaler": self.grad_scaler,
            "compiled": self.compile,
            f"in {self.framework}": self.framework is not None,
            f"{self.compression} compression": self.compression is not None,
            "SGD, sparse=True for DDP": self.sparse_peer,
        }
        return ", ".join(words + [extra for extra, used in extras.items() if used])

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {
            "hosts": tuple(fields["hosts"]),
            "buckets": tuple(fields["buckets"]),
        }
        return cls(**(fields | tuples))


def least_bytes(gradient_bytes: int, hosts: int) -> float:
    """The fewest bytes a step that a host must send, on average, to sum dense gradients."""
    return 2 * (hosts - 1) / hosts * gradient_bytes


def parse_rate(text: str) -> float:
    """Bits a second from a rate such as `1gbit` or `2.5Gbit`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]bit)", text.strip().lower())
    if match is None:
        raise UsageError(f"{text!r} is not a link rate. Write one as in 500mbit or 2.5gbit.")
    return float(match[1]) * _UNITS[match[2]]


def format_rate(rate: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if rate >= size), "kbit")
    return f"{rate / _UNITS[unit]:.4g} {unit.replace('g', 'G').replace('m', 'M')}/s"
