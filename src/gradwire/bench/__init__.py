"""`gradwire bench`: gradwire against its best-tuned peers, over shaped links or a real network.

Every row is timed by `rounds`, and `runner` starts its ranks on the hosts of a `network`. There
are three kinds of row:

rows         training against DDP. A `case` says what to train, `race` times the `contenders`
             on one of the `workloads`, and `summary`, `report` and `plot` show the `results`.
scenarios    a fixed experiment, in `store`, `elastic`, `local` or `projections`
activations  the memory and time of `mirror`, in one process
"""

__all__: list[str] = []
