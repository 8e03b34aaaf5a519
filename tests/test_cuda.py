"""The device's tests on a real GPU, and what the simulated one lacks.

Ranks share one GPU, with Gloo in NCCL's place. NCCL itself runs on a group of one, and across ranks
if there are two GPUs. `REHEARSE=1` runs this file on the CPU, which tests only the tests.
"""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import test_device as common
import test_same_compiled as compiled
import test_subspace_ranks as subspaces
import torch
import torch.distributed as dist
from test_device import (  # noqa: F401
    test_a_device_store_keeps_its_keys_on_the_device,
    test_an_overflow_leaves_nothing_in_the_residuals,
    test_batch_weights_from_the_device,
    test_codecs_on_the_device_lose_nothing,
    test_local_steps,
    test_same_as_ddp,
    test_the_class_is_the_same_as_ddp,
    test_the_live_checks_name_the_tensor,
)
from torch import nn

import commands
import test_mirror as mirrors
import test_routes as routes
from gradwire.comm import codecs, joining
from gradwire.comm.exchange import Slice
from gradwire.comm.nccl import DeviceExchange
from gradwire.models.resnet import ResNet
from gradwire.models.transformer import Transformer
from gradwire.world import gauges
from oracle import CLASS, Custom, Job, Scripts, check, forced, loss_of, mlp, sgd, train
from ranks import patched

GPUS = torch.cuda.device_count()
DEVICE = "cpu" if os.environ.get("REHEARSE") else "cuda"
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not GPUS, reason="needs a GPU")
script = Scripts()


@pytest.fixture
def device():
    return DEVICE


def _mixed(job, dtype, make=sgd, **options):
    model = mlp(64)
    net, optimizer = job.wrap(model, make(model.parameters(), lr=0.003, **options))
    scaler = torch.amp.GradScaler(job.device, init_scale=1024.0, enabled=dtype == torch.float16)
    for step, x in enumerate(job.batches()):
        optimizer.zero_grad()
        with torch.autocast(job.device, dtype):
            loss = loss_of(net, x)
        overflow = scaler.is_enabled() and step == 5 and job.rank
        scaler.scale(loss * (1e38 if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == (512 if scaler.is_enabled() else 1)
    return model


@script(tolerance=1e-4)
def fp16_with_the_scaler(job):
    return _mixed(job, torch.float16)


@script(tolerance=1e-3)
def fp16_with_the_scaler_and_fused_adam(job):
    return _mixed(job, torch.float16, torch.optim.Adam, fused=True)


@script(tolerance=1e-4)
def bf16(job):
    return _mixed(job, torch.bfloat16)


@script(tolerance=1e-4)
def fused_adam(job):
    model = mlp()
    train(job, *job.wrap(model, torch.optim.AdamW(model.parameters(), 0.01, fused=True)))
    return model


@script(tolerance=1e-4)
def inductor(job):
    net, optimizer = job.wrap(model := compiled.Tied(), sgd(model.parameters(), 0.02))
    compiled.steadily(job, torch.compile(net), optimizer)
    return model


@script(tolerance=1e-4)
def lstm(job):
    model = Custom(lambda self, x: self.cells(x)[0], cells=nn.LSTM(12, 12, 2))
    model.cells.flatten_parameters()
    train(job, *job.wrap(model, sgd(model.parameters())), shape=(5, 3, 12))
    return model


@pytest.mark.parametrize("mode", ["inline", "sliced", "collective"])
@pytest.mark.parametrize("training", [*script, subspaces.projected])
def test_what_only_a_real_device_has(ranks, training, mode):
    check(ranks, training, 2, mode, DEVICE)


@pytest.mark.parametrize("mode", ["inline", "sliced"])
@pytest.mark.parametrize("training", [routes.autocast_on_one_rank, routes.a_tiny_penalty])
def test_rows_and_factors(ranks, training, mode):
    check(ranks, training, 2, mode, DEVICE)


def on_their_own_group(group, backend, mode):
    """Two ranks train, and neither calls `set_device`. `new_group` needs the whole pool."""
    own = dist.new_group([0, 1], backend=backend)
    if (rank := group.rank()) > 1:
        return None
    device = torch.device(DEVICE, rank % GPUS) if GPUS else torch.device(DEVICE)
    with (
        forced((mode or "auto").removeprefix(CLASS), rank, 256) as options,
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        options |= {"kvstore": "dist_device_sync" if backend == "nccl" else "auto"}
        job = Job(own, mode and options, device, as_class=CLASS in (mode or ""))
        norm = nn.SyncBatchNorm(8, process_group=own) if GPUS else nn.BatchNorm2d(8)
        layers = nn.Conv2d(3, 8, 3, padding=1), norm, nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1)
        model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)

        def log(_):
            dist.all_reduce(torch.ones(1, device=device), group=own)

        train(job, *job.wrap(model, sgd(model.parameters())), after=log, shape=(4, 3, 5, 5))
        return [param.detach().cpu() for param in model.parameters()]


@pytest.mark.parametrize("mode", ["inline", "sliced", CLASS + "sliced"])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_sync_batch_norm_on_the_scripts_own_group(ranks, backend, mode):
    if backend == "nccl" and GPUS < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    expected = ranks.run(on_their_own_group, 4, backend, None)[0]
    first, second, _, _ = ranks.run(on_their_own_group, 4, backend, mode)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "mode", "compression"),
    [(1, "auto", None), (2, "sliced", None), (2, CLASS + "sliced", None), (2, "sliced", "2bit")],
)
def test_the_host_never_waits_in_a_steady_step(ranks, size, mode, compression):
    """Gloo's collectives wait for the GPU, so it cannot stand in for NCCL here."""
    common.test_the_host_never_waits_in_a_steady_step(ranks, DEVICE, size, mode, compression)


def alone_on_nccl(group, dtype, compression):
    link = joining.open_link(group, 30, owner=alone_on_nccl)
    values = torch.randn(1024, device=DEVICE).to(dtype)
    codec, backend = compression and codecs.named(compression), "nccl" if GPUS else "gloo"
    topology = joining.Topology(0, ((0,),))
    exchange = DeviceExchange(link, topology, 0.0, codec, backend, values.device)
    residual = codec and torch.zeros_like(values)
    part = Slice(0, 0, len(values), dtype, [0, len(values)], values.device, residual)
    for strict in (False, True):
        owed = 0 if residual is None else residual.clone()
        with common.never_waiting(DEVICE) if strict else contextlib.nullcontext():
            reduce = exchange.reduce(part)
            gather = exchange.gather(part, after=reduce)
            exchange.submit(0)
            reduce.supply(values.clone())
            exchange.advance()
            result = gather.result()
        torch.testing.assert_close(result + (0 if residual is None else residual), values + owed)
    joining.release(link, wait=True)


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [
        *((dtype, None) for dtype in (torch.float32, torch.bfloat16, torch.half, torch.complex64)),
        *((torch.float32, name) for name in ("bf16", "fp16", "2bit")),
    ],
)
def test_nccl_on_a_group_of_one_never_waits_on_the_host(ranks, dtype, compression):
    ranks.run(alone_on_nccl, 1, dtype, compression)


def _to_mirror(name):
    torch.manual_seed(0)
    if name == "resnet":
        return ResNet(18), torch.randn(4, 3, 64, 64)
    if name == "lstm":
        return nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.LSTM(9, 9, 2)), torch.randn(7, 3, 9)
    return Transformer(layers=2, width=64, words=64, dropout=0.1), torch.randperm(64).view(1, 64)


def mirrored(group, name, benchmark):
    model, x = (each.to(DEVICE) for each in _to_mirror(name))
    flags = {"benchmark": benchmark, "deterministic": not benchmark, "allow_tf32": False}

    def outcome(wrap):
        torch.manual_seed(7)
        (loss := mirrors.loss_of(wrap(own := copy.deepcopy(model))(x))).backward()
        return [loss, *(param.grad for param in own.parameters()), *own.buffers()]

    with torch.backends.cudnn.flags(enabled=True, **flags), mirrors.replays() as replayed:
        plain = outcome(lambda own: own)
        for policy in mirrors.POLICIES:
            found = outcome(lambda own, policy=policy: mirrors.Forced(own, policy))
            for mine, theirs in zip(found, plain, strict=True):
                assert (mine - theirs).abs().max() <= benchmark * 1e-2 * theirs.abs().max()
    assert replayed


@pytest.mark.parametrize(
    ("name", "benchmark"),
    [("resnet", False), ("resnet", True), ("transformer", False), ("lstm", False)],
)
def test_mirror_keeps_the_bits_unless_cudnn_may_choose_again(ranks, name, benchmark):
    ranks.run(mirrored, 1, name, benchmark)


def joules_of_some_work(group):
    x = torch.randn(4096, 4096, device="cuda")
    with patched(gauges, "_rapl", dict):
        meter = gauges.Energy()
        for _ in range(100):
            (x @ x).sum().item()
        return meter.joules()


def test_nvml_counts_energy(ranks):
    if not GPUS:
        pytest.skip("NVML needs a GPU")
    pytest.importorskip("pynvml")
    assert sum(ranks.run(joules_of_some_work, 1)[0].values()) > 0


def test_check_passes():
    command = [sys.executable, "-m", "gradwire", "check", "--device", DEVICE, "--seconds", "1"]
    subprocess.run(command, check=True, timeout=110)


@pytest.mark.parametrize("compression", ["none", "2bit"])
def test_train_learns_and_resumes(tmp_path, compression):
    flags = f"--device {DEVICE} --compression {compression} --out {{}}"
    commands.train(f"{flags} --epochs 2", tmp_path)
    commands.train(f"{flags} --epochs 4 --resume", tmp_path)
    assert commands.summary(tmp_path)["val_accuracy"] > 0.8
    assert bool(commands.records(tmp_path, "steps")[-1].get("peak_gpu_bytes")) == (DEVICE == "cuda")
