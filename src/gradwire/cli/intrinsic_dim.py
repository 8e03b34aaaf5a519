"""`gradwire intrinsic-dim`."""

import argparse

from gradwire.cli.common import (
    Fields,
    Subparsers,
    folder,
    help_text,
    location,
    model_name,
    worker_command,
)
from gradwire.train.config import SEARCH_DEFAULTS, SearchConfig

_ABOUT = (
    "Train a model directly, then search for the smallest random subspace that reaches 90% of that "
    "accuracy, with several seeds. Under torchrun, mpirun or srun, the launcher's processes are "
    "the workers."
)
_EXAMPLES = (
    ("A small network on the shipped sample", "gradwire intrinsic-dim --model mlp --out search"),
    ("Go on with a search that was stopped", "gradwire intrinsic-dim --out search --resume"),
)


def add_parser(subparsers: Subparsers) -> None:
    purpose = "find the smallest random subspace in which a model learns its task"
    fields = Fields(
        subparsers, "intrinsic-dim", SEARCH_DEFAULTS, help=purpose, **help_text(_ABOUT, _EXAMPLES)
    )
    fields.parser.set_defaults(run=run)
    add = fields.add

    fields.group("model and data, as in gradwire train")
    add("model", "a name or pkg.module:factory (default: lenet; lstm for text)", type=model_name)
    add("data", "a path or a factory (default: the sample)", type=location, metavar="PATH")
    add("val_data", "default: the one with --data, or a tenth", type=location, metavar="PATH")
    add("augment", "how to vary training images")
    add("image_size", "scale images to this many pixels a side", type=int)
    add("max_words", "the most words in each language's vocabulary", type=int)
    add("languages", "the pair to take from a folder of several, as in de-en", metavar="SRC-TGT")

    fields.group("search")
    add("seeds", "how many seeds to search with", type=int)
    add("seed", "the first of them", type=int)
    add("share", "the goal, as a share of the direct accuracy", type=float)
    add("tolerance", "stop when a dim that is enough is this near one that is short", type=float)
    add("first_dim", "where the search starts", type=int)
    add("max_dim", "where it gives up (default: the number of weights)", type=int)

    fields.group("each trial")
    add("projection", "how the directions are made")
    add("epochs", "passes over the data", type=int)
    add("batch_size", "samples an update, over all workers together", type=int)
    add("accumulate", "split a worker's share of a batch in N, to save memory", type=int)
    add("optimizer", "in a subspace (default: adam)")
    add("lr", "in a subspace (default: chosen for each dim)", type=float)
    add("direct_optimizer", "for the baseline (default: sgd; adam for text)")
    add("direct_lr", "for the baseline (default: chosen for the batch size)", type=float)

    fields.group("workers and saving")
    add("workers", "local processes that share each batch (default: 1, or one a GPU)", type=int)
    add("device", "where to compute; auto takes a GPU if there is one")
    add("loaders", "loading processes a worker (default: from the data and cores)", type=int)
    add("out", "the folder for the trials and the plot", type=folder, metavar="DIR")
    add("resume", "go on with the search in --out, with its flags")
    add("overwrite", "replace the search in --out")


def run(args: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(args).items() if name in SEARCH_DEFAULTS}
    SearchConfig.of(flags)
    from gradwire.train.intrinsic import start

    start(flags, worker_command(args))
    return 0
