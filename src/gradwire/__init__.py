"""Data-parallel PyTorch training for ordinary networks.

Public names load on first use, so importing gradwire does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwire import data, kvstore, memory
    from gradwire.ddp.wrapper import DistributedDataParallel
    from gradwire.elastic.job import ElasticJob
    from gradwire.grains import per_tensor
    from gradwire.loading.loader import GlobalLoader
    from gradwire.memory import chunked_cross_entropy, mirror
    from gradwire.optimizer import DistributedOptimizer
    from gradwire.shards.saving import save_checkpoint
    from gradwire.subspace.module import Subspace
    from gradwire.train.speedometer import Speedometer
    from gradwire.world import init

__all__ = [
    "DistributedDataParallel",
    "DistributedOptimizer",
    "ElasticJob",
    "GlobalLoader",
    "Speedometer",
    "Subspace",
    "chunked_cross_entropy",
    "data",
    "init",
    "kvstore",
    "memory",
    "mirror",
    "per_tensor",
    "save_checkpoint",
]

_HOMES = {
    "DistributedDataParallel": "gradwire.ddp.wrapper",
    "DistributedOptimizer": "gradwire.optimizer",
    "ElasticJob": "gradwire.elastic.job",
    "GlobalLoader": "gradwire.loading.loader",
    "Speedometer": "gradwire.train.speedometer",
    "Subspace": "gradwire.subspace.module",
    "chunked_cross_entropy": "gradwire.memory",
    "init": "gradwire.world",
    "mirror": "gradwire.memory",
    "per_tensor": "gradwire.grains",
    "save_checkpoint": "gradwire.shards.saving",
}
_PACKAGES = ("data", "errors", "kvstore", "memory")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"gradwire.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
