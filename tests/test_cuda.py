"""The CUDA paths, against DDP. Ranks share one GPU through Gloo, or have one each with NCCL."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import commands
import test_routes as routes
from gradwire.comm import joining
from gradwire.comm.exchange import Slice
from gradwire.comm.nccl import DeviceExchange
from oracle import Job, check, forced, loss_of, mlp, sgd

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def plain(job):
    return mlp(256), (6, 12)


def sync_batch_norm(job):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.SyncBatchNorm(8, process_group=job.group)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1))
    return model.to(memory_format=torch.channels_last), (4, 3, 5, 5)


def lstm(job):
    class Cells(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    return Cells(12, 12, 2), (5, 3, 12)


def run(group, name, mode, kvstore, amp):
    device = torch.device("cuda", group.rank() % GPUS)
    torch.cuda.set_device(device)
    torch.backends.cudnn.deterministic = True
    with forced(mode, group.rank(), 4096) as options:
        job = Job(group, options | {"kvstore": kvstore} if kvstore else None, device)
        model, shape = globals()[name](job)
        net, optimizer = job.wrap(model.to(device), sgd(model.parameters()))
        scaler = torch.amp.GradScaler(enabled=amp)
        for step, x in enumerate(job.batches(14, shape)):
            optimizer.zero_grad()
            with torch.autocast("cuda", enabled=amp):
                loss = loss_of(net, x) * (1e38 if amp and step == 8 and job.rank else 1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            job.clip(optimizer, 0.5)
            scaler.step(optimizer)
            scaler.update()
            dist.all_reduce(loss.detach(), group=group)
    return {key: value.cpu() for key, value in model.state_dict().items()}


def only_first_two(group, *args):
    """`new_group` needs every process of the pool, and two of them then train."""
    device_group = dist.new_group([0, 1], backend="cpu:gloo,cuda:nccl" if GPUS > 1 else "gloo")
    return run(device_group, *args) if group.rank() < 2 else None


@pytest.mark.parametrize("kvstore", ["auto", "dist_sync", "dist_device_sync"])
@pytest.mark.parametrize("mode", ["auto", "inline", "sliced", "baseline"])
@pytest.mark.parametrize(
    ("name", "amp"),
    [("plain", False), ("plain", True), ("sync_batch_norm", False), ("lstm", False)],
)
def test_same_as_ddp(ranks, name, amp, mode, kvstore):
    if kvstore == "dist_device_sync" and GPUS < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    expected = ranks.run(only_first_two, 4, name, "auto", None, amp)[0]
    first, second, _, _ = ranks.run(only_first_two, 4, name, mode, kvstore, amp)
    tolerance = 5e-3 if amp else 1e-4
    torch.testing.assert_close(first, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["inline", "sliced"])
@pytest.mark.parametrize(
    "script", [routes.adam_and_padding, routes.autocast_on_one_rank, routes.a_tiny_penalty]
)
def test_rows_and_factors(ranks, script, mode):
    check(ranks, script, 2, mode, "cuda")


def alone_on_nccl(group):
    link, device = joining.open_link(group, 30, owner=alone_on_nccl), torch.device("cuda", 0)
    exchange = DeviceExchange(link, joining.Topology(0, ((0,),)), 0.0, "nccl", device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.complex64):
        part, values = Slice(0, 0, 1001, dtype, [0, 1001]), torch.randn(1001, device=device)
        reduce = exchange.reduce(part)
        gather = exchange.gather(part, after=reduce)
        torch.cuda.set_sync_debug_mode("error")
        reduce.supply(values.to(dtype))
        exchange.advance()
        result = gather.result()
        torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(result, values.to(dtype))
    joining.release(link, wait=True)


def test_nccl_on_a_group_of_one_never_waits_on_the_host(ranks):
    ranks.run(alone_on_nccl, 1)


def test_check_passes():
    command = [sys.executable, "-m", "gradwire", "check", "--device", "cuda", "--seconds", "1"]
    subprocess.run(command, check=True, timeout=110)


@pytest.mark.parametrize("compression", ["none", "2bit"])
def test_train_learns_and_resumes(tmp_path, compression):
    flags = f"--device cuda --compression {compression} --out {{}}"
    commands.train(f"{flags} --epochs 2", tmp_path)
    commands.train(f"{flags} --epochs 4 --resume", tmp_path)
    assert commands.summary(tmp_path)["val_accuracy"] > 0.8
    assert commands.records(tmp_path, "steps")[-1]["peak_gpu_bytes"] > 0
