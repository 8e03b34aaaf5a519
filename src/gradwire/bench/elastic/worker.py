"""One process of an elastic row. It trains until it is killed, or until its parent has gone."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any

import torch
from torch import nn

import gradwire
from gradwire import heap
from gradwire.bench import network, torchft
from gradwire.bench.case import Case
from gradwire.bench.paced import PacedModel
from gradwire.bench.runner import JOB_VARIABLE
from gradwire.bench.workloads import workload
from gradwire.world import gauges

_BATCH, _SAMPLES, _HOST = 96, 2**17 * 3, "127.0.0.1"


class _Learner:
    """A paced model sleeps in proportion to its samples. A real one has its own batches."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders, rank = orders, orders["rank"]
        case = Case(model=orders["model"], paced=False)
        if orders["mib"]:
            case = Case(
                model=orders["model"], paced_mib=orders["mib"], paced_step=orders["seconds"]
            )
        self._work = workload(case)
        self.model, self._batches = self._work.model(), self._work.batches(rank)
        self.optimizer = self._work.optimizer(self.model)
        self._slowness = orders.get("slowness", {rank: 1})[rank]
        self._log = open(orders["log"], "w", buffering=1)  # noqa: SIM115

    def backward(self, net: nn.Module, samples: int) -> None:
        if isinstance(self.model, PacedModel):
            self.model.stretch(self._slowness * samples * self.orders["size"] / _BATCH)
        self._work.loss(net, next(self._batches)).backward()

    def note_step(self, number: int, size: int) -> None:
        print(
            json.dumps([time.monotonic(), number, size, gauges.peak_resident_bytes()]),
            file=self._log,
        )


def _gradwire(learner: _Learner) -> None:
    way = learner.orders["way"]
    job = gradwire.ElasticJob(silence=learner.orders["silence"]) if way == "elastic" else None
    optimizer = gradwire.DistributedOptimizer(learner.optimizer, learner.model)
    loader = gradwire.GlobalLoader(
        range(_SAMPLES), optimizer, batch_size=_BATCH, balance=way == "balanced"
    )

    def train() -> None:
        for number, batch in enumerate(loader, loader.state_dict()["position"] // _BATCH):
            for samples in batch:
                learner.backward(learner.model, len(samples))
            optimizer.step()
            optimizer.zero_grad()
            learner.note_step(number, len(batch.shares))

    return job.run(train, loader) if job else train()


def _ddp(learner: _Learner) -> None:
    size = gradwire.init().size
    net = nn.parallel.DistributedDataParallel(
        learner.model, gradient_as_bucket_view=True, bucket_cap_mb=learner.orders["mib"] / 4
    )
    for number in count():
        learner.backward(net, _BATCH // size)
        learner.optimizer.step()
        learner.optimizer.zero_grad()
        learner.note_step(number, size)


def _torchft(learner: _Learner) -> None:
    model = learner.model
    manager = torchft.manager(_HOST, _HOST, learner.orders["rank"], model, learner.optimizer)
    optimizer = import_module("torchft").Optimizer(manager, learner.optimizer)
    while True:
        optimizer.zero_grad()
        learner.backward(model, _BATCH // learner.orders["size"])
        # In 0.2.0, the hook of its DDP class fails an assertion once a peer has died.
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        manager.allreduce(flat := nn.utils.parameters_to_vector(grads)).wait()
        nn.utils.vector_to_parameters(flat, grads)
        optimizer.step()
        learner.note_step(manager.current_step(), manager.num_participants())


def _lighthouse(orders: dict[str, Any]) -> None:
    server = torchft.lighthouse(_HOST, orders["timeout"])
    sys.stdin.read()
    server.shutdown()


def _follow_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    orders = json.loads(os.environ[JOB_VARIABLE])
    if orders["rank"] == "lighthouse":
        return _lighthouse(orders)
    threading.Thread(target=_follow_parent, daemon=True).start()
    torch.set_flush_denormal(True)
    heap.keep_warm()
    if "switch" in orders:
        network.shape(orders["rank"], orders["switch"], orders["rate"])
    ways: dict[str, Callable[[_Learner], None]] = {"ddp": _ddp, "torchft": _torchft}
    return ways.get(orders["way"], _gradwire)(_Learner(orders))


if __name__ == "__main__":
    main()
