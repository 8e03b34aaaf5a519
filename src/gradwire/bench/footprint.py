"""The peak memory of one way to train a sharded row, in fresh processes."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.distributed.checkpoint import state_dict, state_dict_saver

from gradwire.bench import sharding
from gradwire.bench.case import Case
from gradwire.bench.contenders import Contender, Ddp, Gradwire, Way
from gradwire.bench.crew import Crew
from gradwire.bench.workloads import Workload, workload
from gradwire.comm import team
from gradwire.world import gauges

_STEPS, _DDP_BUCKET_MIB = 20, 25.0


def ways(case: Case) -> list[Way]:
    """The first is the peer. Gradients that are views of its buckets are DDP's least memory."""
    least = min(case.buckets)
    return [
        partial(Ddp, bucket_mib=_DDP_BUCKET_MIB),
        Gradwire,
        partial(sharding.Fsdp, group_mib=least),
        *sharding.deepspeed_settings(case)[:1],
    ]


def measure(case: Case, work: Workload, crew: Crew, way: int) -> dict[str, list[float]]:
    """By rank: the peak from the first step on, above what the process held before the model."""
    # What a process loads and starts for any model is not that model's memory.
    small = Case(model="lenet", paced=False, hosts=case.hosts, wire_ratio=None, shard=case.shard)
    _rehearse(ways(case)[way], small, crew)
    base = _reset_peak()
    contender = ways(case)[way](case, work, crew.rank)

    def peaks(work: Callable[[], None]) -> list[float]:
        _reset_peak()
        work()
        return [peak for (peak,) in crew.gather([(gauges.peak_resident_bytes() or 0) - base])]

    found = {contender.name: peaks(partial(_train, contender, _STEPS))}
    if not isinstance(contender, sharding.DeepSpeed):
        found[f"{contender.name}, saving"] = peaks(partial(_save, contender))
    return found


def _rehearse(way: Way, case: Case, crew: Crew) -> None:
    _train(contender := way(case, workload(case), crew.rank), 2)
    if not isinstance(contender, sharding.DeepSpeed):
        _save(contender)


def _train(contender: Contender, steps: int) -> None:
    for _ in range(steps):
        contender.step()
    contender.drain()


def _save(contender: Contender) -> None:
    with tempfile.TemporaryDirectory() as own, torch.no_grad():
        model, optimizer = state_dict.get_state_dict(contender.model, contender.optimizer)
        state = {"model": model, "optimizer": optimizer}
        state_dict_saver.save(state, checkpoint_id=team.gather(own)[0])
        team.barrier()


def _reset_peak() -> int:
    """Returns the resident bytes now."""
    Path("/proc/self/clear_refs").write_text("5")
    return gauges.peak_resident_bytes() or 0
