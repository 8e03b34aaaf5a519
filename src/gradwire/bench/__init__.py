"""`gradwire bench`: gradwire against DDP at its best, over shaped links or a real network.

`runner` turns a `case.Case` into worker processes on `network`'s hosts. Each worker builds the
`contenders` over one of the `workloads`, and `race` times them. `results` keeps the raw times,
from which `summary` derives every figure that `report` and `plot` show.
"""

__all__: list[str] = []
