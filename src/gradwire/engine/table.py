"""The parameter table: what gradwire knows of each parameter. It outlives links and plans."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.errors import UsageError
from gradwire.findings import Finding

Named = Sequence[tuple[str, Tensor]]


@dataclass(frozen=True)
class Spec:
    """The form of a tensor. The strides are dense, and fix the order of elements on the wire."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        dense = torch.empty_like(tensor, device="meta")
        return Spec(tensor.shape, dense.stride(), tensor.dtype, tensor.device)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def fits(self, tensor: Tensor) -> bool:
        """Whether `tensor` has this form, in whatever order of elements."""
        same = tensor.dtype is self.dtype and tensor.shape == self.shape
        return same and tensor.device == self.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def conform(self, tensor: Tensor) -> Tensor:
        """`tensor` itself if its memory is in wire order, else a copy that is."""
        stride = tensor.stride()
        same = stride == self.stride or all(
            size == 1 or a == b for size, a, b in zip(self.shape, stride, self.stride, strict=True)
        )
        if same and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return tensor.new_empty_strided(self.shape, self.stride).copy_(tensor)

    def flatten(self, tensor: Tensor) -> Tensor:
        """The elements of `tensor` in wire order."""
        return self.conform(tensor).as_strided((tensor.numel(),), (1,))

    def unflatten(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride)


@dataclass
class RouteRecord:
    """What the router has learnt of a matrix. Checkpoints hold these fields by name."""

    #: For how many rounds its payloads have been measured.
    watched: int = 0
    #: The flag of the route that has fitted so far, or 0.
    route: int = 0
    #: The largest payload seen, and the time that averaging the payloads takes.
    nbytes: int = 0
    seconds: float = 0.0
    sparse: bool = False
    #: It rises when a gradient does not fit the route, and falls when one does.
    doubt: int = 0
    #: Rounds until it is watched again.
    rest: int = 0


@dataclass(eq=False)
class Record:
    """One parameter. `index` is its place in the table."""

    index: int
    name: str
    param: Tensor
    spec: Spec
    #: Whether its gradient has changed after it appeared, and so is sent only when backward ends.
    late: bool = False
    #: How many training forwards the guard has seen read it, and whether the guard missed one.
    seen_reads: int = 0
    read_unseen: bool = False
    #: Whether its last update left each entry of the optimizer's state the same object.
    state_in_place: bool = False
    route: RouteRecord | None = None
    #: What compression has left out, in wire order, and whether that is a mean over other ranks.
    residual: Tensor | None = None
    residual_is_mean: bool = False


@dataclass(eq=False)
class ParameterTable:
    """The parameters of all optimizers that share any."""

    records: list[Record]
    #: What the live checks have found.
    findings: list[Finding]
    #: Whether a compiled graph reads any of the parameters.
    compiled: bool
    #: The notices that have been logged.
    said: set[object]

    def __post_init__(self) -> None:
        self.by_id = {id(record.param): record for record in self.records}

    @staticmethod
    def of(named: Named, earlier: Iterable["ParameterTable"]) -> "ParameterTable":
        """A table of `named` and then of all parameters in `earlier`, with what those know."""
        earlier = list(earlier)
        known = {key: record for table in earlier for key, record in table.by_id.items()}
        entries = {id(param): (name, param) for name, param in named}
        for key, record in known.items():
            entries.setdefault(key, (record.name, record.param))
        records = []
        for index, (key, (name, param)) in enumerate(entries.items()):
            if key in known and known[key].spec.fits(param):
                records.append(replace(known[key], index=index, name=name))
            else:
                records.append(Record(index, name, param, Spec.of(param)))
        findings = {found.code: found for table in earlier for found in table.findings}
        compiled = any(table.compiled for table in earlier)
        said = {notice for table in earlier for notice in table.said}
        return ParameterTable(records, list(findings.values()), compiled, said)

    def append(self, name: str, param: Tensor) -> Record:
        self.records.append(record := Record(len(self.records), name, param, Spec.of(param)))
        self.by_id[id(param)] = record
        return record

    def groups_in(self, optimizer: Optimizer) -> dict[Record, int]:
        """The parameters that `optimizer` trains, each with the number of its group."""
        return {
            self.by_id[key]: number
            for number, group in enumerate(optimizer.param_groups)
            for key in map(id, group["params"])
            if key in self.by_id
        }

    @property
    def named(self) -> Named:
        return [(record.name, record.param) for record in self.records]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def named_parameters(model: nn.Module, optimizer: Optimizer) -> Named:
    """The model's parameters, then any others that the optimizer trains."""
    named: dict[int, tuple[str, Tensor]] = {id(p): (n, p) for n, p in model.named_parameters()}
    for group, settings in enumerate(optimizer.param_groups):
        for place, param in enumerate(settings["params"]):
            named.setdefault(id(param), (f"param_groups[{group}]['params'][{place}]", param))
    for name, param in named.values():
        if isinstance(param, nn.parameter.UninitializedParameter) or param.is_meta:
            raise UsageError(
                f"Parameter {name} has no values yet.\nRun one forward pass of a lazy module, or "
                "load a model from the meta device, before you create the DistributedOptimizer. "
                'With shard="weights", a model may stay on the meta device.'
            )
    return list(named.values())
