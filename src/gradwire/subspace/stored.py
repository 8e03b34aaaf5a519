"""What a saved subspace holds in place of the projection and the starting weights.

Every entry is a tensor, so that whatever stores a `state_dict` stores this one too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.subspace.projections import KINDS

VERSION = 1
KEYS = ("version", "projection", "seed", "fingerprint")


@dataclass(frozen=True)
class Origin:
    """With the length of z, this says what each z means."""

    projection: str
    seed: int
    fingerprint: bytes

    def tensors(self) -> dict[str, Tensor]:
        values = (VERSION, list(KINDS).index(self.projection), self.seed, list(self.fingerprint))
        return {key: torch.tensor(v, device="cpu") for key, v in zip(KEYS, values, strict=True)}

    @classmethod
    def of(cls, state: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            version, kind, seed, fingerprint = (state[prefix + key].tolist() for key in KEYS)
            if version <= VERSION:
                if seed < 0 or kind < 0 or state[prefix + "z"].ndim != 1:
                    raise ValueError("a value is out of range")
                return cls(list(KINDS)[kind], int(seed), bytes(fingerprint))
        except (KeyError, AttributeError, TypeError, ValueError, IndexError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"This is not the state of a Subspace: {problem}.\n"
                "Load ordinary weights into the model, before you create the Subspace."
            ) from error
        raise UsageError(
            f"The subspace has format {version}, from a later gradwire.\nUpgrade gradwire."
        )


def encode(state: Mapping[str, Any]) -> bytes:
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"The model's {key} is not a tensor, so safetensors cannot hold it.\n"
                "Store the Subspace's state_dict() in another way."
            )
    return safetensors.torch.save({k: t.cpu().contiguous().clone() for k, t in state.items()})


def read(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot open {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise UsageError(
            f"{path} is damaged, or not a safetensors file ({error}).\n"
            "Name a file that Subspace.save wrote."
        ) from error
