"""`gradwire train`."""

import argparse

from gradwire.choices import SILENCE
from gradwire.cli.common import (
    LOCAL_FLAGS,
    Fields,
    Subparsers,
    folder,
    help_text,
    location,
    model_name,
    worker_command,
)
from gradwire.train.config import CLASSIFIERS, DEFAULTS, TRANSLATORS, Config

_ABOUT = (
    "Train a classifier or a translator. With no flags: LeNet, on two workers, on the sample of "
    "Fashion-MNIST that ships with gradwire. Under torchrun, mpirun or srun, the launcher's "
    "processes are the workers."
)
_EXAMPLES = (
    (
        "Your data, whose format is found from the path",
        "gradwire train --model resnet34 --data cifar-10/ --out runs/a",
    ),
    (
        "Go on after a stop or a crash, on any number of workers",
        "gradwire train --out runs/a --resume",
    ),
    (
        "A large batch in little memory; the rate and the warm-up follow the batch",
        "gradwire train --batch-size 2048 --accumulate 4 --mirror",
    ),
    (
        "Two hosts: run this on each, with its own --node-rank",
        "torchrun --nnodes 2 --node-rank 0 --master-addr HOST -m gradwire train",
    ),
    (
        "Three hosts that may fail and differ in speed: run this on each, with its own RANK",
        "RANK=0 WORLD_SIZE=3 MASTER_ADDR=HOST gradwire train --elastic --balance",
    ),
)


def add_parser(subparsers: Subparsers) -> None:
    purpose = "train a classifier or a translator on several workers"
    fields = Fields(subparsers, "train", DEFAULTS, help=purpose, **help_text(_ABOUT, _EXAMPLES))
    fields.parser.set_defaults(run=run)
    add = fields.add

    fields.group("model and data")
    models = ", ".join(CLASSIFIERS + TRANSLATORS)
    add(
        "model", f"{models}, or pkg.module:factory (default: lenet; lstm for text)", type=model_name
    )
    add(
        "data",
        "IDX, CIFAR batches, RecordIO, HDF5, .npz, class folders, parallel text, or "
        "pkg.module:factory (default: the sample)",
        type=location,
        metavar="PATH",
    )
    add("val_data", "default: the one with --data, or a tenth of it", type=location, metavar="PATH")
    add("augment", "auto crops colour photographs, and flips them if no class has a side")
    add("image_size", "scale images to this many pixels a side (default: from the data)", type=int)
    add("max_words", "the most words in each language's vocabulary", type=int)
    add("languages", "the pair to take from a folder of several, as in de-en", metavar="SRC-TGT")
    add("subspace", "train only this many random directions", type=int, metavar="DIM")
    add("projection", "how --subspace makes its directions")

    fields.group("recipe")
    add("batch_size", "samples an update, over all workers together", type=int)
    add("accumulate", "split a worker's share of a batch in N, to save memory", type=int)
    add("max_samples", "the most samples that a worker takes at once", type=int)
    add("mirror", "recompute activations in backward, to save memory", nargs="?", const="cheap")
    add("epochs", "passes over the data", type=int)
    add("optimizer", "default: sgd; adam for text and in a subspace")
    add("lr", "the rate after warm-up (default: chosen for the batch size)", type=float)
    add("warmup", "steps of warm-up (default: chosen for the batch size)", type=int)
    add("schedule", "how the rate falls after warm-up")
    add("clip", "the gradient's largest norm, or 0 for no clipping", type=float)
    add("weight_decay", "default: 0.0005 for sgd, 0.01 for adamw, else 0", type=float)
    add("seed", "for weights, order, augmentation and dropout", type=int)

    fields.group("workers")
    add("workers", "local processes (default: 2, or one a GPU)", type=int)
    add("device", "where to compute; auto takes a GPU if there is one")
    add("kvstore", "where gradients are summed; with dist_async, each is an update", "--kv-store")
    add("max_staleness", "with dist_async: the most steps that a worker may lead by", type=int)
    add(
        "shard_optimizer",
        "each worker keeps its share of the optimizer's state",
        "--update-on-kvstore",
    )
    add("shard", "and of the gradients, or of the weights too")
    add("compression", "send fewer bytes, at some loss of exactness")
    for name, kind, about in LOCAL_FLAGS:
        add(name, about, type=kind)
    add("loaders", "loading processes a worker (default: from the data and cores)", type=int)
    add("balance", "give each worker a share of the batch that follows its speed")
    add("elastic", "go on when a worker is lost; the same command, started again, rejoins")
    add("min_workers", "with --elastic: wait while there are fewer (default: 1)", type=int)
    add(
        "silence",
        f"with --elastic: seconds until a silent worker is left out (default: {SILENCE:g})",
        type=float,
    )

    fields.group("saving")
    add("out", "the run's folder (default: write nothing)", type=folder, metavar="DIR")
    add("resume", "go on from the checkpoint in --out, with that run's flags")
    add("overwrite", "replace the run in --out")
    add("checkpoint_seconds", "besides each epoch, save this often; 0 for never", type=float)
    add("checkpoint_steps", "also save every N steps", type=int)
    add("tensorboard", "also write the metrics for TensorBoard")


def run(args: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(args).items() if name in DEFAULTS}
    Config(**flags)
    from gradwire.train.run import start

    start(flags, worker_command(args))
    return 0
