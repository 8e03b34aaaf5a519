"""The engines of this process: starting one, and events that concern them all."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradwire import compat, world
from gradwire.comm import collectives, heap
from gradwire.comm.transport import Transport
from gradwire.errors import GradwireError, UsageError
from gradwire.sync import pieces, replicas, rivals, subspaces
from gradwire.sync.engine import Engine

_LEAST_GRAPH_BYTES = 4 * 2**20
_GRAPHS = 12


@dataclass(frozen=True, kw_only=True)
class Options:
    group: dist.ProcessGroup
    kvstore: str
    priority: bool
    compression: str | None
    sharded: bool
    timeout: float


class Member:
    """An optimizer's hold on an engine. A later optimizer over the same model replaces that."""

    engine: Engine

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, options: Options
    ) -> None:
        self.model, self.optimizer, self.options = model, optimizer, options
        #: The engine's count of rounds at this optimizer's last step.
        self.stepped_at_round = 0
        self.join()

    def join(self) -> None:
        """Start an engine for this member and all that share a parameter with it. Collective.

        It never reuses an engine, because ranks could disagree on whether one is still alive.
        """
        named = dict(named_parameters(self.model, self.optimizer))
        for field, option in (("group", "process_group"), ("compression", "compression")):
            if rivals.lasting(partial(self._clashes, named, field)):
                raise UsageError(
                    f"Two DistributedOptimizers share parameters but not their {option}.\n"
                    f"Pass the same {option} to both."
                )
        sharing = _with(named)
        for old in dict.fromkeys(member.engine for member in sharing):
            old.retire()
            for slot in old.slots:
                named.setdefault(id(slot.param), (slot.name, slot.param))
        engine = self._start(list(named.values()))
        if self in sharing:
            engine.judge.findings = self.engine.judge.findings
        for member in [*sharing, self]:
            member.engine, member.stepped_at_round = engine, 0
            engine.probe.gap.know(member.model)
            engine.compiled |= any(map(compat.is_compiled, member.model.modules()))
        _members[self] = None
        watch_compiler()
        compat.split_compiled_graphs(_Splitter())

    def _clashes(self, named: dict[int, tuple[str, Tensor]], field: str) -> bool:
        return any(getattr(m.options, field) != getattr(self.options, field) for m in _with(named))

    def _start(self, params: Sequence[tuple[str, Tensor]]) -> Engine:
        options = self.options
        transport = Transport(options.group, options.timeout, options.compression)
        buffers = list(self.model.named_buffers())
        tables = (m for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        weights = {id(compat.own_parameter(table, "weight")) for table in tables if table.sparse}
        sparse = {number: name for number, (name, p) in enumerate(params) if id(p) in weights}
        # Once the state is in shards, ranks hold that of different parameters.
        spread = pieces.is_spread(self.optimizer)
        with_state = 0 if spread else sum(map(bool, self.optimizer.state.values()))
        settings = {
            "kvstore": options.kvstore,
            "priority": options.priority,
            "compression": options.compression,
            "shard_optimizer": options.sharded,
            "The list of embeddings with sparse=True": list(sparse.values()),
            "The optimizer's class": type(self.optimizer).__name__,
            "The number of parameters with optimizer state": with_state,
        }
        with compat.plain_modes():
            replicas.check_alike(transport.link, params, buffers, settings)
            collectives.broadcast(
                transport.link,
                [tensor for _, tensor in [*params, *buffers]],
                "received the starting weights",
            )
            subspaces.start_from_first(transport.link, self.model)
        # Codecs work in host memory.
        backend = (
            None if options.compression else device_backend(transport, params, options.kvstore)
        )
        if backend is not None:
            transport.use_collectives(backend)
        transport.link.waited = 0.0
        heap.keep_warm()
        return Engine(params, transport, priority=options.priority, sparse=sparse)


_members: "weakref.WeakKeyDictionary[Member, None]" = weakref.WeakKeyDictionary()


def device_backend(
    transport: Transport, params: Sequence[tuple[str, Tensor]], kvstore: str
) -> str | None:
    """The backend that sums on the device, or None to sum in host memory. Collective."""
    devices = {param.device for _, param in params}
    if kvstore == "dist_sync" or all(device.type == "cpu" for device in devices):
        return None
    single = len(devices) == 1 and dist.is_nccl_available()
    gpu = world.gpu_id(next(iter(devices))) if single else None
    gpus = collectives.all_gather_json(transport.link, gpu, "named its GPU")
    if None not in gpus and len(set(gpus)) == len(gpus):
        return "nccl"
    if kvstore == "auto":
        return None
    raise UsageError(
        'kvstore="dist_device_sync" needs NCCL, and each rank\'s parameters on a GPU of its own.\n'
        'Pass kvstore="dist_sync", which sums in host memory.'
    )


def named_parameters(
    model: nn.Module, optimizer: torch.optim.Optimizer
) -> list[tuple[int, tuple[str, Tensor]]]:
    """The model's parameters, then any others that the optimizer trains, by identity."""
    named: dict[int, tuple[str, Tensor]] = {id(p): (n, p) for n, p in model.named_parameters()}
    for group, settings in enumerate(optimizer.param_groups):
        for place, param in enumerate(settings["params"]):
            named.setdefault(id(param), (f"param_groups[{group}]['params'][{place}]", param))
    for name, param in named.values():
        if isinstance(param, nn.parameter.UninitializedParameter) or param.is_meta:
            raise UsageError(
                f"Parameter {name} has no values yet.\nRun one forward pass of a lazy module, or "
                "load a model from the meta device, before you create the DistributedOptimizer."
            )
    return list(named.items())


def _with(params: dict[int, tuple[str, Tensor]]) -> list[Member]:
    return [member for member in _members if not params.keys().isdisjoint(member.engine.slot_of)]


def _engines() -> list[Engine]:
    return list(dict.fromkeys(member.engine for member in _members))


def watch_compiler() -> None:
    compat.before_compiling(_on_compile)


def _on_compile(_: object) -> None:
    for engine in _engines():
        with suppress(GradwireError):
            engine.note_compiler()


class _Splitter:
    """One compiled graph yields all gradients at its end, too late for any to overlap."""

    @property
    def bucket_bytes_cap(self) -> int:
        return max(_LEAST_GRAPH_BYTES, _most_bytes() // _GRAPHS)

    def __bool__(self) -> bool:
        training = torch.is_grad_enabled() and not torch.compiler.is_exporting()
        return training and _most_bytes() > _LEAST_GRAPH_BYTES


def _most_bytes() -> int:
    sizes = (sum(s.spec.nbytes for s in e.slots) for e in _engines())
    return max(sizes, default=0)


def _settle_everything() -> None:
    for engine in _engines():
        with suppress(GradwireError):
            engine.settler.settle_all()


# No guard sees TorchScript's reads, and a forked child has no threads to finish a transfer.
compat.before_scripting(_settle_everything)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_settle_everything)
