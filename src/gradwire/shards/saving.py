"""Saving with `torch.distributed.checkpoint`, so that a kill leaves the last good checkpoint."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist

from gradwire import files
from gradwire.comm import team
from gradwire.errors import UsageError, escaped


def save_checkpoint(state: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Save `state` as `torch.distributed.checkpoint.save` does, whole or not at all.

    All ranks must call it, and each writes its own parts. `path` becomes a symbolic link to a
    folder beside it, which all hosts must share. `torch.distributed.checkpoint.load` reads it.
    """
    # Importing it takes a second.
    from torch.distributed.checkpoint import state_dict_saver

    path, first = Path(path), not dist.is_initialized() or dist.get_rank() == 0
    folders = [path.with_name(f"{path.name}.gradwire-{turn}") for turn in range(2)]
    with team.together():
        turn = _clear_other(path, folders) if first else 0
    turn = team.gather(turn)[0]
    state_dict_saver.save(state, checkpoint_id=folders[turn], no_dist=not dist.is_initialized())
    with team.together(), files.writing(path):
        if first:
            files.point(path, folders[turn].name)
            shutil.rmtree(folders[1 - turn], ignore_errors=True)


def _clear_other(path: Path, folders: list[Path]) -> int:
    """Empty the folder that `path` does not lead to, and return its number."""
    with files.writing(path):
        target = os.readlink(path) if path.is_symlink() else None
        if os.path.lexists(path) and target not in [folder.name for folder in folders]:
            raise UsageError(
                f"{escaped(path)} exists, and is no link that save_checkpoint made, so it cannot "
                "be replaced safely.\nChoose another path, or move that one away."
            )
        turn = int(target == folders[0].name)
        shutil.rmtree(folders[turn], ignore_errors=True)
        folders[turn].mkdir(parents=True)
    return turn
