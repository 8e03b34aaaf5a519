"""Frameworks that make their own DDP wrapper, with gradwire's class in its place."""

import sys
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import jobs
from gradwire.compat.ddp import TorchsClass
from gradwire.ddp import wrapper
from gradwire.ddp.replacing import replaced_in
from oracle import forced, loss_of, mlp
from ranks import patched
from test_adapters import ON_CPU, QUIET, as_launched


def parts(rank):
    torch.manual_seed(rank)
    model, data = mlp(), torch.randn(160, 12, generator=torch.Generator().manual_seed(0))
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4), DataLoader(data, 4)


def accelerate(rank, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(*parts(rank))
    for epoch in range(3):
        if epoch == 2:
            accelerator.load_state(folder / "0")
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, x))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder / str(epoch))
        accelerator.wait_for_everyone()
    return accelerator.unwrap_model(model), 30


def fabric(rank, folder):
    from lightning import Fabric

    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    model, optimizer, loader = parts(rank)
    model, optimizer = fabric.setup(model, optimizer)
    for index, x in enumerate(fabric.setup_dataloaders(loader)):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss_of(model, x))
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.2)
            optimizer.step()
            optimizer.zero_grad()
        if index == 7:
            fabric.save(folder / "saved", {"model": model, "optimizer": optimizer})
    return model.module, 10


def pytorch_lightning(rank, folder):
    import pytorch_lightning as pl

    net, optimizer, loader = parts(rank)

    class Module(pl.LightningModule):
        def training_step(self, x):
            return loss_of(self.net, x)

        def configure_optimizers(self):
            return optimizer

    (module := Module()).net = net
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "default_root_dir": folder}
    pl.Trainer(**QUIET, **options, strategy="ddp", max_epochs=1).fit(module, loader)
    return net, 10


def transformers(rank, folder):
    from transformers import Trainer, TrainingArguments

    net, optimizer, loader = parts(rank)

    class Module(nn.Module):
        def forward(self, x):
            return {"loss": loss_of(self.net, x)}

    (module := Module()).net = net
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(folder, **ON_CPU, **options, max_steps=10, save_steps=4)
    data = [{"x": x} for x in loader.dataset]
    Trainer(module, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    return net, 10


def both_ways(rank, folder, loop):
    as_launched(rank)
    expected, _ = loop(rank, folder / "ddp")
    for shard in (None, "weights"):
        as_ours(rank, folder / f"ours-{shard}", loop, expected, shard)


def as_ours(rank, folder, loop, expected, shard):
    made = []
    with ExitStack() as stack:
        stack.enter_context(forced(f"{shard}/sliced" if shard else "sliced", rank))
        stack.enter_context(patched(wrapper, "listeners", [lambda *pair: made.append(pair)]))
        # `gradwire run` replaces the name before any of these modules has imported it.
        for name, module in list(sys.modules.items()):
            holds = getattr(module, "__dict__", {}).get("DistributedDataParallel") is TorchsClass
            if holds and (name == "torch.nn.parallel" or not name.startswith("torch.")):
                stack.enter_context(replaced_in(module, shard=shard))
        found, steps = loop(rank, folder)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    ((_, replica),) = made
    stats, nbytes = replica.stats(), sum(param.nbytes for param in found.parameters())
    assert (stats.steps, stats.deferred_parameters) == (steps, 6), stats
    assert stats.plan.startswith("sharded") if shard else 0 < stats.bytes_sent <= steps * nbytes


def each(rank, folder, loops):
    for loop in loops:
        both_ways(rank, folder / loop.__name__, loop)


@pytest.mark.parametrize(
    "loops", [(accelerate, transformers), (fabric, pytorch_lightning)], ids=["hf", "lightning"]
)
def test_ddps_weights_with_one_exchange_a_step_and_updates_put_off(tmp_path, loops):
    if find_spec(package := loops[1].__name__) is None:
        pytest.skip(f"{package} is not installed")
    for ending in jobs.run(each, 2, tmp_path, loops, seconds=110):
        assert ending.status == 0, ending.output[-4000:]
