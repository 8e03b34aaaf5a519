"""Runs one training script under DDP and under gradwire, and compares what the two saw."""

import contextlib
import importlib
import os
import sys
import warnings

import simulated
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.comm import joining, nccl
from gradwire.engine.routes import router
from gradwire.plan import planner
from gradwire.plan.schedule import Kind
from gradwire.shards import ownership, round
from ranks import patched

OVERLAPPING = ("sliced", "collective", "two_levels", "collective_two_levels")
#: Before a mode, it says that gradwire's DDP class stands in for torch's.
CLASS = "class-"


@contextlib.contextmanager
def forced(mode, rank, slice_bytes=512):
    """Makes gradwire take one path, and yields the options that go with it.

    Left to itself ("auto"), the planner would seldom slice models as small as the tests'. A mode
    such as "weights/sliced" also shards, down to small tensors.
    """

    def sliced(work, network, *, priority):
        if work.block:
            return [planner.coded_plan(work, network, priority=priority, inline=False)]
        return [planner.sliced_plan(work, network, slice_bytes, priority=priority)]

    def inline(work, network, *, priority):
        if work.block:
            return [planner.coded_plan(work, network, priority=priority, inline=True)]
        return [planner.inline_plan(work, network)]

    def swap_tiny(nbytes, *_):
        return Kind.ALL_REDUCE if nbytes < 100 else Kind.REDUCE

    with contextlib.ExitStack() as stack:
        level, _, mode = mode.rpartition("/")
        if level:
            stack.enter_context(patched(ownership, "SMALL_BYTES", slice_bytes // 2))
            stack.enter_context(patched(ownership, "SLICE_BYTES", (slice_bytes * 2,) * 2))
            stack.enter_context(patched(round, "LEAST_BACKLOG", 0))
        if mode != "auto":
            # Every route that fits is taken, however small the tensor.
            stack.enter_context(patched(router, "LEAST_BYTES", 0))
            stack.enter_context(patched(planner, "pays", lambda *_: True))
        if mode != "auto":
            plans = inline if mode == "inline" else sliced
            stack.enter_context(patched(planner, "candidates", plans))
        if mode in ("sliced", "baseline", "collective", "collective_two_levels"):
            # Slices this small would all be swapped.
            stack.enter_context(patched(planner, "_first", swap_tiny))
            stack.enter_context(patched(planner, "_worth_a_hop", lambda *_: False))
        if mode.startswith("collective"):
            stack.enter_context(patched(nccl, "device_backend", lambda *_: "gloo"))
        if mode.endswith("two_levels"):
            stack.enter_context(patched(joining, "host_id", lambda: f"host {rank % 2}"))
        stores = {"sliced": "dist_sync", "collective": "dist_device_sync"}
        options = {"priority": mode != "baseline", "kvstore": stores.get(mode, "auto")}
        yield options | {"timeout": 30} | ({"shard": level} if level else {})


@contextlib.contextmanager
def on(device, group, *, default=True):
    """Get a device ready, and make it the default one. This is a collective call."""
    if device == "sim":
        simulated.serve(group)
    if device == "cuda":
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    with torch.device(device) if default and device != "cpu" else contextlib.nullcontext():
        yield


class Job:
    """What a script needs to run either way. `options` is None under DDP."""

    def __init__(self, group, options, device="cpu", *, as_class=False):
        self.group, self.options, self.device = group, options, device
        self.as_ddp = options is None or as_class
        self.rank, self.size = group.rank(), group.size()
        self.seen = []
        self.shards = bool(options and options.get("shard"))
        #: gradwire's optimizers, or its DDP wrappers.
        self.optimizers = []
        #: The names of parameters that differ between ranks on purpose.
        self.unshared = ()
        self._wrappers = {}
        # Every rank builds other weights: starting from rank 0's is part of the test.
        torch.manual_seed(100 + self.rank)

    def wrap(self, model, *optimizers, **ddp):
        """The module to call, and the optimizers to step."""
        if not self.as_ddp:
            return model, *self.wrap_optimizers(model, *optimizers)
        ddp = {"process_group": self.group} | ddp
        if self.options is None:
            net = DistributedDataParallel(model, **ddp)
        else:
            self.optimizers.append(
                net := gradwire.DistributedDataParallel(model, **ddp | self.options)
            )
        self._wrappers |= dict.fromkeys(optimizers, net)
        return net, *optimizers

    def wrap_optimizers(self, model, *optimizers):
        options = {"process_group": self.group, **self.options}
        wrapped = [gradwire.DistributedOptimizer(each, model, **options) for each in optimizers]
        self.optimizers += wrapped
        return wrapped

    def forget(self):
        """Drop what has been wrapped so far."""
        self.optimizers, self._wrappers = [], {}

    def batches(self, steps=8, shape=(6, 12)):
        generator = torch.Generator().manual_seed(self.rank)
        for _ in range(steps):
            yield torch.randn(shape, generator=generator, device="cpu").to(self.device)

    def no_sync(self, optimizer):
        return self._wrappers.get(optimizer, optimizer).no_sync()

    def clip(self, optimizer, max_norm):
        if isinstance(optimizer, gradwire.DistributedOptimizer):
            return optimizer.clip_grad_norm_(max_norm)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        return nn.utils.clip_grad_norm_(params, max_norm)

    def see(self, *tensors):
        """Values that must match DDP's."""
        self.seen += [None if t is None else t.detach().clone().cpu() for t in tensors]


def mlp(width=24):
    return nn.Sequential(
        nn.Linear(12, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 12)
    )


class Custom(nn.Module):
    """`forward(self, x)` is a function, and the keywords are attributes."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self._forward(self, x)


def scripted(code):
    """torch 2.16 has TorchScript under private names alone."""
    with warnings.catch_warnings(action="ignore"):
        return torch.jit._script.script(code)


def affine(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).tanh()


class Extension(torch.autograd.Function):
    """`affine` by a raw pointer to the weight, as a C++ extension would read it."""

    @staticmethod
    def forward(ctx, x, weight):
        y = affine(x, torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)))
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return None, x.t() @ (grad * (1 - y * y))


def sgd(params, lr=0.1, **options):
    return torch.optim.SGD(params, lr=lr, momentum=0.9, weight_decay=0.01, **options)


def loss_of(net, x):
    return (net(x) - x.flip(-1)).square().mean()


def train(job, net, optimizer, loss=loss_of, after=None, **batches):
    """The ordinary loop. `after(step)` runs straight after each step."""
    for step, x in enumerate(job.batches(**batches)):
        optimizer.zero_grad()
        loss(net, x).backward()
        optimizer.step()
        if after is not None:
            after(step)


def play(group, module, name, mode, device="cpu"):
    """Run a script on this rank. It returns its model."""
    if device == "sim" and mode == "ddp":
        simulated.install()
        device = "cpu"
    script = getattr(importlib.import_module(module), name)
    slice_bytes = getattr(sys.modules[module], "SLICE_BYTES", 512)
    path = forced(mode.removeprefix(CLASS), group.rank(), slice_bytes)
    with contextlib.nullcontext() if mode == "ddp" else path as options:
        job = Job(group, options, device, as_class=mode.startswith(CLASS))
        with on(device, group):
            model = script(job)
    stats = [optimizer.stats() for optimizer in job.optimizers]
    state = {key: value.cpu() for key, value in model.state_dict().items()}
    shared = [name for name, _ in model.named_parameters() if name not in job.unshared]
    return {"state": state, "shared": shared, "seen": job.seen, "stats": stats}


_expected = {}


def check(ranks, script, size, mode, device="cpu"):
    """Assert DDP's results to rounding and equal bits on all ranks. Returns rank 0's stats."""
    where = script.__module__, script.__name__
    if (key := (script, size, device)) not in _expected:
        _expected[key] = ranks.run(play, size, *where, "ddp", device, seconds=110)
    expected = _expected[key]
    results = ranks.run(play, size, *where, mode, device, seconds=110)
    ddp, mode = mode.startswith(CLASS), mode.removeprefix(CLASS)
    tolerance = getattr(script, "tolerance", 2e-5)
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(results[0]["state"], expected[0]["state"], **close)
    for result, oracle in zip(results, expected, strict=True):
        # Under DDP's timing, each rank's buffers are its own until the next forward.
        if ddp:
            torch.testing.assert_close(result["state"], oracle["state"], **close)
        for name in result["shared" if ddp else "state"]:
            mine, first = result["state"][name], results[0]["state"][name]
            torch.testing.assert_close(mine, first, rtol=0, atol=0, msg=name)
        torch.testing.assert_close(result["seen"], oracle["seen"], check_dtype=False, **close)
    if size > 1 and getattr(script, "overlaps", None) is not None:
        deferred = sum(stats.deferred_parameters for stats in results[0]["stats"])
        if "/" in mode:
            assert deferred or not script.overlaps or "baseline" in mode, results[0]["stats"]
        elif mode in OVERLAPPING:
            assert bool(deferred) == script.overlaps, results[0]["stats"]
        elif mode != "auto":
            assert not deferred
    return results[0]["stats"]


class Scripts(list):
    """A decorator that collects scripts.

    `overlaps` says whether their last step puts work off, and is None if timing decides that.
    """

    def __call__(self, overlaps=True, tolerance=2e-5):
        def collect(script):
            script.overlaps, script.tolerance = overlaps, tolerance
            self.append(script)
            return script

        return collect


def in_turns(scripts, layouts, turns):
    """(ranks, mode, script). Each script gets some of the layouts, unless all are asked for."""
    turns = len(layouts) if os.environ.get("EVERY_MODE") else turns
    return [
        (*layouts[(at + turn) % len(layouts)], script)
        for at, script in enumerate(scripts)
        for turn in range(turns)
    ]


#: (ranks, mode). One rank has one path, and two ranks are never on two levels.
CASES = [(1, "auto"), *((2, mode) for mode in ("auto", "baseline", "collective"))]
CASES += [(3, "sliced"), (3, "two_levels"), (2, CLASS + "sliced")]
CLASS_CASES = [(1, CLASS + "auto"), (2, CLASS + "auto"), (2, CLASS + "collective")]
CLASS_CASES += [(3, CLASS + "sliced")]
if os.environ.get("EVERY_MODE"):
    CASES += [(4, "collective_two_levels")]
    CASES += [(2, "inline"), (2, "sliced"), *CLASS_CASES]
    CLASS_CASES += [(2, CLASS + "inline"), (2, CLASS + "baseline"), (3, CLASS + "two_levels")]
    CASES += [(3, mode) for mode in ("auto", "inline", "baseline", "collective")]
