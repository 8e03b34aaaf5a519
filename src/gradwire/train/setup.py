"""From a Config to data and a model, with every check that one process can make alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from gradwire import data
from gradwire.data import splits
from gradwire.data.images import ImageSet
from gradwire.errors import UsageError
from gradwire.train import factories, own_data, projecting
from gradwire.train.classifying import Classifying
from gradwire.train.config import Config, is_factory
from gradwire.train.seeding import Use, seed_all
from gradwire.train.task import Task
from gradwire.train.translating import Translating
from gradwire.world import require_gpu


@dataclass(frozen=True)
class Setup:
    """What a rank needs to start. `config` names its model and its optimizer."""

    config: Config
    task: Task
    model: nn.Module


def uses_cuda(config: Config) -> bool:
    """Whether the run computes on GPUs."""
    if config.device == "cuda":
        require_gpu()
    return config.device != "cpu" and torch.cuda.is_available()


def prepare(config: Config, device: torch.device) -> Setup:
    """Open the data and build the model, or raise UsageError."""
    seed_all(config.seed, Use.SETUP)
    sets: list[Any] = _open(config)
    task: Task
    if isinstance(sets[0], ImageSet):
        task = Classifying(sets, config)
        model, optimizer = "lenet" if len(task.facts["shape"]) == 3 else "mlp", "sgd"
    else:
        task, model, optimizer = Translating(sets, config), "lstm", "adam"
    optimizer = projecting.OPTIMIZER if config.subspace else optimizer
    config = replace(config, model=config.model or model, optimizer=config.optimizer or optimizer)
    return Setup(config, task, projecting.wrap(build_model(config, task, device), config))


def _open(config: Config) -> list[splits.AnySet]:
    sets: list[splits.AnySet]
    if config.data is not None and is_factory(config.data):
        sets = own_data.load("--data", config.data)
    else:
        path, beside = config.data or data.SAMPLE, config.val_data is None
        sets = splits.open_splits(path, validation=beside, languages=config.languages)
    if config.val_data is not None and is_factory(config.val_data):
        sets[1:] = own_data.load("--val-data", config.val_data)[-1:]
    elif config.val_data is not None:
        sets[1:] = [splits.open_validation(config.val_data, languages=config.languages)]
    return list(splits.align(sets))


def build_model(config: Config, task: Task, device: torch.device) -> nn.Module:
    assert config.model is not None
    torch.manual_seed(config.seed)
    if not is_factory(config.model):
        return task.reference_model(config.model).to(device)
    model = factories.call("--model", config.model, task.facts)
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model {config.model} gave {type(model).__name__}, not an nn.Module.")
    # A trial shows a model that does not fit the data, and gives a lazy one its sizes.
    batch = task.load(task.train.dataset, task.train.some(2), None)
    what = f"--model {config.model} failed on inputs of shape {batch[0].shape}"
    with factories.users_code(what), torch.no_grad():
        task.score(model.to(device).eval(), [torch.from_numpy(x).to(device) for x in batch])
    if not any(param.requires_grad for param in model.parameters()):
        raise UsageError(f"--model {config.model} has no parameter to train.")
    return model
