"""What a check has found. Its JSON form has these fields."""

from dataclasses import dataclass, field

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Interface:
    name: str
    #: Each with its prefix length, as in 10.0.0.1/24.
    addresses: list[str]
    mtu: int | None
    #: Bits a second, as the card has negotiated them.
    rate: float | None


@dataclass(frozen=True, kw_only=True)
class Rank:
    rank: int
    #: The lowest rank on its host. Names will not do, since containers repeat them.
    host: int
    host_name: str
    #: "cpu" or "cuda".
    device: str
    device_name: str
    gpu_id: str | None
    cores: int
    versions: dict[str, str | None]
    #: Where Gloo listens.
    interface: str
    address: str
    interfaces: list[Interface]
    #: What TCP uses on this host, such as "cubic".
    congestion_control: str | None = None

    @property
    def host_label(self) -> str:
        return f"{self.host_name} (rank {self.rank})"


@dataclass(frozen=True, kw_only=True)
class LinkSpeed:
    """One direction between two ranks, over plain TCP."""

    source: int
    target: int
    #: The source's.
    interface: str
    #: Whether Gloo uses these addresses. Others are measured for comparison.
    in_use: bool
    round_trip_seconds: float | None = None
    #: Bits a second.
    rate: float | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class AllReduce:
    """torch's all-reduce on the devices."""

    backend: str
    #: Bits a second on a host's link, if it moved the fewest bytes possible.
    rate: float


@dataclass(frozen=True, kw_only=True)
class Weights:
    """One model after the same steps by DDP and by gradwire."""

    model: str
    gradient_bytes: int
    #: In a rank's batch.
    sequences: int
    steps: int
    largest_difference: float
    #: The most by which any tensor differs from DDP's, as a share of how far training moved it.
    error: float
    same_on_all_ranks: bool
    #: How many of the `parameters` the last step left to be updated during the next forward.
    deferred: int
    parameters: int


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Seconds a step, and gradwire's speed over the best DDP's with its 95% interval."""

    compute_seconds: float
    ddp: str
    ddp_seconds: float
    gradwire_seconds: float
    ratio: float
    low: float
    high: float
    rounds: int


@dataclass(kw_only=True)
class Results:
    """It fills as the check goes on. `failure` says what stopped the check before its end."""

    ranks: list[Rank] = field(default_factory=list)
    links: list[LinkSpeed] = field(default_factory=list)
    all_reduce: AllReduce | None = None
    weights: Weights | None = None
    speed: Speed | None = None
    failure: str | None = None

    @property
    def hosts(self) -> list[Rank]:
        """The first rank of each host."""
        return [each for each in self.ranks if each.rank == each.host]

    @property
    def rates(self) -> list[float]:
        """Those of the links in use."""
        return [link.rate for link in self.links if link.in_use and link.rate is not None]
