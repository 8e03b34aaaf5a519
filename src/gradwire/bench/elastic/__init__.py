"""The rows of `gradwire bench` for elastic training and balancing. It does not import torch.

`rows` decides what to measure. `jobs` starts each contender's processes, and strikes them. Each
`worker` writes down when it ends each step.
"""

from typing import NamedTuple


class Row(NamedTuple):
    about: str
    seconds: float


ROWS = {
    "elastic-kill": Row("the others' stall after kill -9, beside torchft if installed", 180.0),
    "elastic-freeze": Row("their stall after SIGSTOP", 120.0),
    "elastic-cut": Row("their stall after a link is cut", 120.0),
    "elastic-cost": Row("the time and memory that being elastic costs a paced ResNet-50", 180.0),
    "elastic-cost-real": Row("the same for a real Transformer", 300.0),
    "elastic-throughput": Row("the time lost if a rank is killed and rejoins each minute", 180.0),
    "balance": Row("shares by speed against DDP's even ones, at speeds of 1 : 3", 180.0),
}
