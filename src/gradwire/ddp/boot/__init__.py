"""What `gradwire run` hands to the script's processes: its options, and a `sitecustomize`."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

_VARIABLE = "GRADWIRE_RUN"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    compression: str | None
    shard: str | None
    #: The wrapper's `local_steps`, `outer_lr` and `outer_momentum`.
    local: dict[str, float | None]
    #: Names of optimizer classes.
    per_tensor: list[str]
    #: The absolute paths of the files for rank 0's statistics, and for the page.
    stats: str | None
    report: str | None
    #: The script or module, as it was named.
    script: str
    #: That of the script's first process.
    pid: int

    def environment(self) -> dict[str, str]:
        """The variables with which a Python process runs under `gradwire run`."""
        paths = filter(None, (os.path.dirname(__file__), os.environ.get("PYTHONPATH")))
        return {_VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(paths)}

    @classmethod
    def of_this_process(cls) -> Self | None:
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
