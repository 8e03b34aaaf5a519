"""Inside Lightning and Hugging Face's Trainer, against each framework's own DDP."""

import copy
import os
import signal
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import jobs
from gradwire.bench import results
from gradwire.bench.case import FRAMEWORKS
from gradwire.cli import main
from gradwire.errors import UsageError
from oracle import forced, mlp, sgd

QUIET = {"accelerator": "cpu", "devices": 2, "logger": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}
ON_CPU = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}


def as_launched(rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", HF_HUB_OFFLINE="1")


def _lightning(rank, folder):
    as_launched(rank)
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    from gradwire.adapters.lightning import GradwireStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(rank)
            self.net = nn.Sequential(
                nn.Linear(12, 40), nn.LayerNorm(40), nn.Tanh(), nn.Linear(40, 12)
            )

        def training_step(self, x):
            return (self.net(x) - x.flip(1)).square().mean()

        def validation_step(self, x):
            self.log("val_loss", self.training_step(x), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def fit(name, strategy, resume=None):
        data = torch.randn(88, 12, generator=torch.Generator().manual_seed(0))
        loader, model = torch.utils.data.DataLoader(data, 4), Module()
        trainer = lightning.Trainer(
            **QUIET,
            strategy=strategy,
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=0.2,
            callbacks=[ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)],
        )
        trainer.fit(model, loader, loader, ckpt_path=resume and folder / resume / "epoch=0.ckpt")
        return model.state_dict(), trainer.optimizers[0]

    expected, _ = fit("ddp", DDPStrategy())
    with forced("sliced", rank):
        found, optimizer = fit("ours", GradwireStrategy())
        assert optimizer.stats().deferred_parameters == 6, optimizer.stats()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(fit("again", GradwireStrategy(), "ours")[0], expected)
        sharded = fit("shards", GradwireStrategy(shard_optimizer=True))[0]
    torch.testing.assert_close(sharded, expected)
    torch.testing.assert_close(fit("back", DDPStrategy(), "shards")[0], expected)
    _lightning_variants(rank, folder)
    _lightning_saves_from_a_signal_in_backward(rank, folder, Module())


def _lightning_saves_from_a_signal_in_backward(rank, folder, model):
    """As its requeue under Slurm does. The checkpoint holds the last whole step."""
    import lightning

    from gradwire.adapters.lightning import GradwireStrategy

    def fit(steps, model):
        trainer = lightning.Trainer(
            strategy=GradwireStrategy(), max_steps=steps, enable_checkpointing=False, **QUIET
        )
        signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(folder / "hpc.ckpt"))
        model.net[1].weight.register_hook(
            lambda _: signal.raise_signal(signal.SIGUSR1) if trainer.global_step == 6 else None
        )
        data = torch.randn(88, 12, generator=torch.Generator().manual_seed(0))
        with forced("sliced", rank):
            trainer.fit(model, torch.utils.data.DataLoader(data, 4))
        return model.state_dict()

    expected = fit(6, copy.deepcopy(model))
    fit(8, model)
    torch.testing.assert_close(torch.load(folder / "hpc.ckpt")["state_dict"], expected)


def _lightning_variants(rank, folder):
    """Two optimizers by hand, buffers, autocast, clipping by value, and averaged weights."""
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging
    from lightning.pytorch.strategies import DDPStrategy

    from gradwire.adapters.lightning import GradwireStrategy

    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(rank)
            self.net = nn.Sequential(nn.Linear(12, 40), nn.BatchNorm1d(40), nn.Linear(40, 12))

        def training_step(self, x):
            return (self.net(x) - x.flip(1)).square().mean()

        def configure_optimizers(self):
            return sgd(self.net.parameters())

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(rank)
            self.maker, self.critic, self.automatic_optimization = mlp(), mlp(), False

        def training_step(self, x):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(sign * self.critic(self.maker(x)).tanh().mean())
                    self.clip_gradients(optimizer, 0.05, "norm")
                    optimizer.step()

        def configure_optimizers(self):
            return sgd(self.maker.parameters()), sgd(self.critic.parameters())

    def fit(kind, strategy, ema=False, **options):
        data, model = torch.randn(96, 12, generator=torch.Generator().manual_seed(0)), kind()
        options |= QUIET | {"callbacks": [EMAWeightAveraging(decay=0.5)] if ema else []}
        trainer = lightning.Trainer(
            strategy=strategy, max_epochs=1, enable_checkpointing=False, **options
        )
        trainer.fit(model, torch.utils.data.DataLoader(data, 4))
        return model.state_dict() if rank == 0 else list(model.parameters())

    for kind, options, tolerance in (
        (Gan, {}, 1e-5),
        (Plain, {"precision": "bf16-mixed", "gradient_clip_val": 0.5}, 2e-3),
        (Plain, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}, 1e-5),
        (Plain, {"ema": True, "precision": "64-true"}, 1e-9),
    ):
        expected = fit(kind, DDPStrategy(find_unused_parameters=kind is Gan), **options)
        with forced("sliced", rank):
            found = fit(kind, GradwireStrategy(), **options)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def _huggingface_variants(rank, folder):
    """Another Trainer's subclass, frozen and checkpointed layers, autocast, and the best model."""
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config
    from transformers import T5ForConditionalGeneration as T5

    from gradwire.adapters.huggingface import GradwireTrainer

    class Ours(GradwireTrainer, Seq2SeqTrainer):
        pass

    def train(cls, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2}
        model = T5(T5Config(**sizes, num_layers=1, dropout_rate=0.0, decoder_start_token_id=0))
        model.encoder.block[0].layer[1].requires_grad_(False)
        data = [{"input_ids": row, "labels": row.flip(0)} for row in torch.randint(2, 50, (48, 6))]
        settings = {"per_device_train_batch_size": 3, "max_steps": 8, "learning_rate": 0.01}
        arguments = Seq2SeqTrainingArguments(folder / cls.__name__, **ON_CPU | settings | options)
        trainer = cls(model, arguments, train_dataset=data, eval_dataset=data[:8])
        if cls is Ours:
            # After this, the stock Trainer would train without DDP.
            trainer.evaluate()
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], model.state_dict()

    best = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "greater_is_better": True}
    for options, tolerance in (
        ({"gradient_checkpointing": True, "optim": "adafactor"}, 1e-4),
        ({"load_best_model_at_end": True, "optim": "sgd", "max_grad_norm": 0, **best}, 1e-5),
        ({"bf16": True, "optim": "sgd"}, 1e-2),
        # Its weights differ between the optimizer's train() and eval().
        ({"optim": "schedule_free_sgd", "eval_strategy": "steps", "eval_steps": 3}, 1e-5),
    ):
        expected = train(Seq2SeqTrainer, **options)
        with forced("sliced", rank):
            torch.testing.assert_close(train(Ours, **options), expected, rtol=0, atol=tolerance)


def _huggingface(rank, folder):
    as_launched(rank)
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from gradwire.adapters.huggingface import GradwireTrainer

    def train(name, cls, resume=None, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (96, 8))]
        arguments = TrainingArguments(
            folder / name,
            **ON_CPU,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            max_steps=10,
            learning_rate=0.01,
            adam_epsilon=1e-4,
            max_grad_norm=0.5,
            logging_steps=1,
            save_steps=5,
            eval_strategy="steps",
            eval_steps=5,
        )
        trainer = cls(model, arguments, train_dataset=data, eval_dataset=data[:8], **options)
        trainer.train(resume and str(folder / resume / "checkpoint-5"))
        history = [
            {name: entry[name] for name in ("loss", "grad_norm", "eval_loss") if name in entry}
            for entry in trainer.state.log_history
        ]
        return (model.state_dict(), history), trainer

    expected, _ = train("ddp", Trainer)
    with forced("sliced", rank):
        found, trainer = train("ours", GradwireTrainer)
        assert trainer.distributed_optimizer.stats().deferred_parameters == 16
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(train("again", GradwireTrainer, "ours")[0], expected)
        sharded = train("shards", GradwireTrainer, shard_optimizer=True)[0]
    torch.testing.assert_close(sharded, expected)
    torch.testing.assert_close(train("back", Trainer, "shards")[0], expected)

    class Unwrapped(GradwireTrainer):
        create_optimizer = Trainer.create_optimizer

    with pytest.raises(UsageError, match="nothing would be averaged"):
        train("unwrapped", Unwrapped)
    _huggingface_variants(rank, folder)


@pytest.mark.parametrize(
    ("script", "package"), [(_lightning, "lightning"), (_huggingface, "transformers")]
)
@pytest.mark.slow
def test_the_frameworks_own_results_with_accumulation_clipping_and_resume(
    tmp_path, script, package
):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    for ending in jobs.run(script, 2, tmp_path, seconds=110):
        assert ending.status == 0, ending.output[-4000:]


@pytest.mark.parametrize(("extra", "package"), FRAMEWORKS.items())
@pytest.mark.slow
def test_the_benchmark_runs_each_framework(tmp_path, extra, package):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    words = f"bench lenet --inside {extra} --clip ours --loopback --seconds 1 --buckets 0.5,1"
    assert main([*words.split(), "--no-baseline", "--json", str(tmp_path / "out.json")]) == 0
    ((ours, *peers),) = (result.records for result in results.load(tmp_path / "out.json"))
    assert ours.stats["steps"] == 13 + sum(1 + block.steps for block in ours.blocks)
    assert [peer.peer for peer in peers] == [True, True]
