"""From a Config to data and a model, with every check that one process can make alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from gradwire import data
from gradwire.data import splits
from gradwire.data.images import ImageSet
from gradwire.errors import UsageError
from gradwire.subspace.module import Subspace
from gradwire.train import factories
from gradwire.train.classification import Classification
from gradwire.train.config import Config, is_factory
from gradwire.train.seeding import Purpose, seed_all
from gradwire.train.task import LearningTask
from gradwire.train.translation import Translation
from gradwire.world import require_gpu

SUBSPACE_OPTIMIZER = "adam"


@dataclass(frozen=True)
class Setup:
    """What a rank needs to start. `config` names its model and its optimizer."""

    config: Config
    task: LearningTask
    model: nn.Module
    device: torch.device


def uses_cuda(config: Config) -> bool:
    """Whether the run computes on GPUs."""
    if config.device == "cuda":
        require_gpu()
    return config.device != "cpu" and torch.cuda.is_available()


def prepare(config: Config, gpu: torch.device) -> Setup:
    """Open the data and build the model. `gpu` is this rank's, which the flags may leave unused."""
    device = gpu if uses_cuda(config) else torch.device("cpu")
    seed_all(config.seed, Purpose.SETUP)
    sets: list[Any] = _open(config)
    task: LearningTask
    if isinstance(sets[0], ImageSet):
        task = Classification(sets, config)
        model, optimizer = "lenet" if len(task.facts["shape"]) == 3 else "mlp", "sgd"
    else:
        task, model, optimizer = Translation(sets, config), "lstm", "adam"
    optimizer = SUBSPACE_OPTIMIZER if config.subspace else optimizer
    config = replace(config, model=config.model or model, optimizer=config.optimizer or optimizer)
    return Setup(config, task, build_model(config, task, device), device)


def _open(config: Config) -> list[splits.AnySet]:
    sets: list[splits.AnySet]
    if config.data is not None and is_factory(config.data):
        sets = factories.load_data("--data", config.data)
    else:
        path, beside = config.data or data.SAMPLE, config.val_data is None
        sets = splits.open_splits(path, validation=beside, languages=config.languages)
    if config.val_data is not None and is_factory(config.val_data):
        sets[1:] = factories.load_data("--val-data", config.val_data)[-1:]
    elif config.val_data is not None:
        sets[1:] = [splits.open_validation(config.val_data, languages=config.languages)]
    return list(splits.align(sets))


def build_model(config: Config, task: LearningTask, device: torch.device) -> nn.Module:
    """The model to train, in its subspace if the flags give one."""
    model = _plain_model(config, task, device)
    if config.subspace is not None:
        return Subspace(model, config.subspace, config.projection, config.seed)
    if config.projection != Config.projection:
        raise UsageError(f"--projection {config.projection} needs a subspace. Add --subspace DIM.")
    return model


def _plain_model(config: Config, task: LearningTask, device: torch.device) -> nn.Module:
    assert config.model is not None
    torch.manual_seed(config.seed)
    if not is_factory(config.model):
        return task.reference_model(config.model).to(device)
    model = factories.call("--model", config.model, task.facts)
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model {config.model} gave {type(model).__name__}, not an nn.Module.")
    # One forward pass reveals a model that does not fit the data, and gives a lazy one its sizes.
    batch = task.load(task.train.dataset, task.train.some(2), None)
    what = f"--model {config.model} failed on inputs of shape {batch[0].shape}"
    with factories.users_code(what), torch.no_grad():
        task.score(model.to(device).eval(), [torch.from_numpy(x).to(device) for x in batch])
    if not any(param.requires_grad for param in model.parameters()):
        raise UsageError(f"--model {config.model} has no parameter to train.")
    return model
