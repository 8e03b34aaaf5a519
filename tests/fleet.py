"""Elastic jobs of real processes, which a test starts, kills, stops and cuts off as they train."""

import contextlib
import faulthandler
import json
import os
import signal
import sys
import time
from pathlib import Path

import simulated
import torch
import torch.nn.functional as F
from torch import nn

import gradwire
import jobs
from gradwire.bench import network
from gradwire.elastic import backup
from oracle import forced
from ranks import context

SAMPLES, BATCH = 150, 24


def wait_for(condition, what, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)


class Member:
    """One process. `name` tells it from earlier ones with its seat."""

    def __init__(self, folder, name, seat, process):
        self.folder, self.name, self.seat, self.process = folder, name, seat, process

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    def log(self):
        with contextlib.suppress(FileNotFoundError):
            lines = (self.folder / f"log-{self.name}").read_text().split("\n")
            return [json.loads(line) for line in lines[:-1]]
        return []

    def last(self, key, default=None):
        return next((line[key] for line in reversed(self.log()) if key in line), default)

    @property
    def output(self):
        return (self.folder / f"output-{self.name}").read_text()

    def status(self, seconds=60):
        self.process.join(seconds)
        assert self.process.exitcode is not None, f"{self.name} hangs:\n{self.output}"
        return self.process.exitcode

    def result(self):
        assert self.status() == 0, self.output
        return torch.load(self.folder / f"result-{self.name}")


class Fleet(contextlib.ExitStack):
    """Each process calls `function(log, **options)`. On a `net`, seat i is on host i."""

    def __init__(self, function, folder, size, *, net=None, env=None, **options):
        super().__init__()
        self._function, self.folder, self._size, self._net = function, folder, size, net
        self._env = env or {"GRADWIRE_STORE": f"{folder}/store"}
        self._options, self.members = options, []

    def start(self, seat, *, env=None, **options):
        name = f"{len(self.members)}"
        env = {"RANK": str(seat), "WORLD_SIZE": str(self._size), **self._env, **(env or {})}
        holder = self._net and self._net.hosts[seat]
        args = self._function, self.folder, name, env, holder, self._options | options
        (process := context().Process(target=_main, args=args)).start()
        self.members.append(member := Member(self.folder, name, seat, process))
        self.callback(member.kill)
        return member

    def start_all(self, **by_seat):
        return [self.start(seat, **by_seat.get(f"seat{seat}", {})) for seat in range(self._size)]

    def go_on(self):
        """Let the ranks finish. Until then, they train for one epoch after another."""
        (self.folder / "finish").touch()

    def wait_for_steps(self, members, *, size, count=3):
        """Until each of `members` has made `count` more steps in a generation of `size`."""
        starts = [len(member.log()) for member in members]

        def done(member, start):
            assert member.process.is_alive(), member.output
            return sum(line.get("size") == size for line in member.log()[start:]) >= count

        wait_for(lambda: all(map(done, members, starts)), f"steps on {size} ranks")


def _main(function, folder, name, env, holder, options):
    with open(folder / f"output-{name}", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    if holder is not None:
        jobs.enter(holder)
        os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE
    os.environ.update(env)
    torch.set_num_threads(1)
    with open(folder / f"log-{name}", "w", buffering=1) as file:

        def log(**values):
            log.step = values.get("step", log.step)
            file.write(json.dumps({"at": time.monotonic(), **values}) + "\n")

        log.folder, log.name, log.step = folder, name, 0
        try:
            torch.save(function(log, **options), folder / f"result-{name}")
        except BaseException as error:
            sys.last_value = error
            raise


class Net(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(10, width), nn.Tanh(), nn.Linear(width, width), nn.LayerNorm(width)),
            *(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)),
        )
        self.layers[0].bias.requires_grad_(False)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs):
        return self.layers(inputs)


def data():
    inputs = torch.randn(SAMPLES, 10, generator=torch.Generator().manual_seed(0)).double()
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


class Learner:
    """A model with all that a run keeps, which learns in the same way alone and in a job."""

    def __init__(self, seed, *, kind="adam", width=24, device="cpu", scaled=False):
        torch.manual_seed(seed)
        self.model, self.device = Net(width).double().to(device), device
        params = list(self.model.parameters())
        self.optimizers = {
            "adam": lambda: [torch.optim.AdamW(params, 0.01)],
            "coupled": lambda: [Coupled(params, 0.05)],
            "two": lambda: [
                torch.optim.Adam(params[:4], 0.01),
                torch.optim.SGD(params[4:], 0.05, 0.9),
            ],
        }[kind]()
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=5, enabled=scaled)
        self.counts = {"steps": 0, "epochs": 0}

    def prepare(self):
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(
            self.optimizers[0], range(3, 900, 9), 0.97
        )

    def backward(self, inputs, labels):
        loss = F.cross_entropy(self.model(inputs.to(self.device)), labels.to(self.device))
        self.scaler.scale(loss).backward()

    def step(self):
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.counts["steps"] % 2:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.scheduler.step()
        self.model.steps += 1
        self.counts["steps"] += 1

    def state(self):
        tensors = dict(self.model.state_dict())
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}.{index}.{name}": each for name, each in state.items()}
        numbers = [self.scheduler.last_epoch, self.scaler.get_scale(), *self.counts.values()]
        numbers += [self.optimizers[0].param_groups[0][key] for key in ("lr", "weight_decay")]
        tensors["numbers"] = torch.tensor(numbers, dtype=torch.float64)
        return {name: each.cpu() for name, each in tensors.items()}


class Coupled(torch.optim.Optimizer):
    """Each tensor's step depends on all gradients, and on a number that its group keeps."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        params = [param for param in group["params"] if param.grad is not None]
        group["weight_decay"] += 0.01 * float(sum(param.grad.square().sum() for param in params))
        for param in params:
            velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
            param -= group["lr"] / (1 + group["weight_decay"]) * velocity.mul_(0.5).add_(param.grad)


def unbroken(epochs=10**6, steps=None, **options):
    """The oracle: one process on each whole batch."""
    learner, (inputs, labels) = Learner(0, **options), data().tensors
    learner.prepare()
    sampler = gradwire.data.ShardSampler(inputs, seed=3)
    for _ in range(epochs):
        for batch in sampler.batches(BATCH):
            if learner.counts["steps"] == steps:
                return learner.state()
            learner.backward(inputs[batch], labels[batch])
            learner.step()
        learner.counts["epochs"] += 1
    return learner.state()


def train(log, *, mode="sliced", learner=None, job=None, loader=None, wrap=None, **more):
    """Trains until the test lets it finish. `trap(log, job)` gives a context to do that in."""
    learner, seat = learner or {}, int(os.environ["RANK"])
    if learner.get("device") == "sim":
        simulated.install()
        simulated.raise_after_backward()
    backup._LEAST_ASIDE_BYTES = 1024
    job = gradwire.ElasticJob(**{"silence": 3, "timeout": 30, **(job or {})})
    # Only the first process has the oracle's weights.
    own = Learner(int(log.name), **learner)
    with forced(mode, seat) as options, more.get("trap", _no_trap)(log, job):
        options |= wrap or {}
        own.optimizers = [
            gradwire.DistributedOptimizer(o, own.model, **options) for o in own.optimizers
        ]
        own.prepare()
        batches = gradwire.GlobalLoader(
            data(), own.optimizers, batch_size=BATCH, seed=3, **loader or {}
        )

        def run():
            for _ in range(batches.epoch, 10**6):
                for batch in batches:
                    for inputs, labels in batch:
                        own.backward(inputs, labels)
                    own.step()
                    deferred = own.optimizers[0].stats().deferred_parameters
                    log(step=own.counts["steps"], size=job.size, rank=job.rank, deferred=deferred)
                    time.sleep(more.get("pause", 0.002))
                own.counts["epochs"] += 1
                log(**gauges())
                if any(job.gather((log.folder / "finish").exists())):
                    return

        state = {"scheduler": own.scheduler, "scaler": own.scaler, "counts": own.counts}
        try:
            job.run(run, batches, **state)
        finally:
            torch.save(own.state(), log.folder / f"last-{log.name}")
    return own.state()


def gauges():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    kib, threads = (int(status[name].split()[0]) for name in ("RssAnon", "Threads"))
    return {"kib": kib, "threads": threads, "descriptors": len(os.listdir("/proc/self/fd"))}


def _no_trap(log, job):
    return contextlib.nullcontext()


def assert_unbroken(members, *, exact=True, **options):
    """All have the same bits, which are those of the oracle but for rounding."""
    first, *others = results = [member.result() for member in members]
    for other in others:
        assert first.keys() == other.keys()
        assert all(torch.equal(first[name], other[name]) for name in first)
    expected = unbroken(int(first["numbers"][3]), **options)
    assert first["steps"] == expected["steps"]
    if exact:
        torch.testing.assert_close(first, expected, rtol=1e-6, atol=1e-8)
    return results[0], expected
