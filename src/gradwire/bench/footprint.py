"""The peak memory of one way to train, in fresh processes."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from gradwire.bench.case import Case
from gradwire.bench.contenders import Contender, Ddp, Gradwire, Way
from gradwire.bench.group import RankGroup
from gradwire.bench.workloads import workload
from gradwire.comm import team
from gradwire.world import gauges

log = logging.getLogger(__name__)

# Past gradwire's tuning, so that the peak covers both the trials and the final plan.
_STEPS, _SHARDED_STEPS = 22, 20
_DDP_BUCKET_MIB = 25.0


def ways(case: Case) -> list[Way]:
    """The first is the peer. Gradients that are views of its buckets are DDP's least memory."""
    if not case.shard:
        return [partial(Ddp, bucket_mib=None), Gradwire]
    # Importing FSDP2 takes seconds, and memory.
    from gradwire.bench import sharding

    return [
        partial(Ddp, bucket_mib=_DDP_BUCKET_MIB),
        Gradwire,
        partial(sharding.Fsdp, group_mib=min(case.buckets)),
        *sharding.deepspeed_settings(case)[:1],
    ]


def measure(case: Case, group: RankGroup, number: int) -> dict[str, list[float]]:
    """By rank: the process's peak. In a sharded row, the peak above what any model needs."""
    way, base = ways(case)[number], 0
    if case.shard:
        # What a process loads and starts for any model is not that model's memory.
        small = Case(
            model="lenet", paced=False, hosts=case.hosts, wire_ratio=None, shard=case.shard
        )
        _rehearse(way(small, workload(small), group.rank))
        base = _reset_peak()
    contender = way(case, workload(case), group.rank)

    def peaks(work: Callable[[], None]) -> list[float]:
        if case.shard:
            _reset_peak()
        work()
        return [peak for (peak,) in group.gather([(gauges.peak_resident_bytes() or 0) - base])]

    steps = _SHARDED_STEPS if case.shard else _STEPS
    log.info("running %s for %d steps", contender.name, steps)
    found = {contender.name: peaks(partial(_train, contender, steps))}
    if case.shard and contender.saves_by_parts:
        found[f"{contender.name}, saving"] = peaks(partial(_save, contender))
    return found


def _rehearse(contender: Contender) -> None:
    _train(contender, 2)
    if contender.saves_by_parts:
        _save(contender)


def _train(contender: Contender, steps: int) -> None:
    for _ in range(steps):
        contender.step()
    contender.drain()


def _save(contender: Contender) -> None:
    from torch.distributed.checkpoint import state_dict, state_dict_saver

    with tempfile.TemporaryDirectory() as own, torch.no_grad():
        model, optimizer = state_dict.get_state_dict(contender.model, contender.optimizer)
        state = {"model": model, "optimizer": optimizer}
        state_dict_saver.save(state, checkpoint_id=team.gather(own)[0])
        team.barrier()


def _reset_peak() -> int:
    """Returns the resident bytes now."""
    Path("/proc/self/clear_refs").write_text("5")
    return gauges.peak_resident_bytes() or 0
