"""Trains one small Transformer by DDP and by gradwire, to compare their weights and their times."""

import time
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from gradwire.bench.case import MIB, Case, least_bytes
from gradwire.bench.contenders import Ddp, Gradwire
from gradwire.bench.group import RankGroup
from gradwire.bench.race import Race
from gradwire.bench.summary import standings
from gradwire.bench.workloads import Batch, gradient_bytes
from gradwire.check.results import AllReduce, Speed, Weights
from gradwire.comm import team
from gradwire.models.transformer import Transformer

_LAYERS, _WORDS = 4, 1024
#: By device: the widths to choose from, and the sequences and tokens of a rank's batch.
_WIDTHS = {"cpu": (64, 128, 192, 256), "cuda": (64, 128, 256, 512, 768)}
_LEAST_SEQUENCES, _MOST_SEQUENCES = 4, {"cpu": 128, "cuda": 64}
_TOKENS = {"cpu": 64, "cuda": 128}
#: The model is the widest whose gradients cross the slowest link in this many seconds.
_WIRE_SECONDS = 0.15
_STEPS = Gradwire.warm_up_steps + 3
_BUCKETS_MIB = (1.0, 4.0, 25.0)
# A tensor that hardly moves still differs by the rounding of its own size.
_LEAST_MOVEMENT = 1e-3


class _Workload:
    scale = 1.0

    def __init__(self, width: int, device: str) -> None:
        self.width, self.sequences, self._tokens = width, _LEAST_SEQUENCES, _TOKENS[device]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return Transformer(layers=_LAYERS, width=self.width, words=_WORDS, context=self._tokens)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        # Adam would blow up the rounding of gradients near 0, and hide a wrong scale.
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def batches(self, rank: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(rank)
        shape = 2, self.sequences, self._tokens
        while True:
            yield tuple(torch.randint(_WORDS, shape, generator=generator))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


class DdpTrial:
    """`rate` is that of the slowest link, in bits a second. Every method is collective."""

    def __init__(self, device: str, rate: float, seconds: float) -> None:
        self._group, self._device = RankGroup(), device
        self._parties = len(self._group.hosts) if len(self._group.hosts) > 1 else self._group.size
        works = [_Workload(width, device) for width in _WIDTHS[device]]
        with torch.device("meta"):
            sizes = {work: gradient_bytes(work.model()) for work in works}
        most = _WIRE_SECONDS * rate / 8 / least_bytes(1, self._parties)
        self._work = next((work for work in reversed(works) if sizes[work] <= most), works[0])
        self._bytes = sizes[self._work]
        self._wire_seconds = 8 * least_bytes(self._bytes, self._parties) / rate
        self._case = Case(
            model="transformer",
            paced=False,
            hosts=self._group.hosts,
            wire_ratio=None,
            device=device,
            ddp_class=True,
            buckets=_BUCKETS_MIB,
            finalists=1,
            seconds=seconds,
        )

    def time_all_reduce(self) -> AllReduce:
        """It is the devices' first collective, so it also shows whether NCCL can connect."""
        values, times = torch.zeros(self._bytes // 4, device=self._device), []
        for _ in range(4):
            team.barrier()
            started = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()  # waits for the GPU
            times.append(max(team.gather(time.perf_counter() - started)))
        by_nccl = values.is_cuda and "nccl" in dist.get_backend()
        bits = 8 * least_bytes(values.nbytes, self._parties)
        return AllReduce(backend="NCCL" if by_nccl else "Gloo", rate=bits / min(times))

    def compare_weights(self) -> Weights:
        self._choose_batch()
        theirs = Ddp(self._case, self._work, self._group.rank, None)
        self._ours = ours = Gradwire(self._case, self._work, self._group.rank)
        for contender in (theirs, ours):
            for _ in range(_STEPS):
                contender.step()
        deferred = ours.stats()["deferred_parameters"]
        ours.drain()
        models = self._work.model(), theirs.model, ours.model
        weights = ([param.detach().cpu().double() for param in m.parameters()] for m in models)
        found = torch.stack([_differences(*each) for each in zip(*weights, strict=True)])
        # A weight that is not a number differs by as much as can be, and JSON has no infinity.
        mine = found.nan_to_num(torch.finfo(found.dtype).max).amax(0).tolist()
        largest, error = map(max, zip(*team.gather(mine), strict=True))
        return Weights(
            model=f"a Transformer of {_LAYERS} layers, width {self._work.width} and "
            f"{self._bytes / MIB:.1f} MiB",
            gradient_bytes=self._bytes,
            sequences=self._work.sequences,
            steps=_STEPS,
            largest_difference=largest,
            error=error,
            same_on_all_ranks=self._group.agree(ours.digest()),
            deferred=deferred,
            parameters=len(found),
        )

    def compare_speed(self) -> Speed:
        """After `compare_weights`, whose steps have let gradwire's plan settle."""
        race = Race(self._case, self._work, self._group)
        compute_seconds, _ = race.measure_compute()
        sweep, peers = race.sweep(self._bytes)
        ours, best = standings(race.rounds([self._ours, *peers], min(sweep.values())))
        return Speed(
            compute_seconds=compute_seconds,
            ddp=best.record.name,
            ddp_seconds=best.step_seconds,
            gradwire_seconds=ours.step_seconds,
            ratio=ours.against_best_peer.value,
            low=ours.against_best_peer.low,
            high=ours.against_best_peer.high,
            rounds=len(ours.record.blocks),
        )

    def _choose_batch(self) -> None:
        """With far less compute than wire time, the plan would defer nothing, and prove little."""
        brief = replace(self._case, seconds=1.0)
        seconds, _ = Race(brief, self._work, self._group).measure_compute()
        wanted = round(self._work.sequences * self._wire_seconds / seconds)
        self._work.sequences = min(max(wanted, _LEAST_SEQUENCES), _MOST_SEQUENCES[self._device])


def _differences(start: Tensor, expected: Tensor, found: Tensor) -> Tensor:
    """The largest difference, and the distance as a share of how far training moved the tensor."""
    movement = (expected - start).norm() + _LEAST_MOVEMENT * expected.norm()
    return torch.stack([(found - expected).abs().max(), (found - expected).norm() / movement])
