"""Known reasons why a weight comes to differ between ranks, though its gradients are averaged."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

_LINE_SEARCH = (
    "LBFGS's line search reads the loss, which is each rank's own, so the ranks take steps of "
    "different lengths. Have the closure return the mean of all ranks' losses, by "
    "torch.distributed.all_reduce, or set line_search_fn=None."
)
_MAX_NORM = (
    "{kind}(max_norm={limit}) rewrites in forward the rows that this rank looks up, and ranks look "
    "up different ones. Leave max_norm out, and call weight.data.renorm_({p:g}, 0, {limit}) on all "
    "ranks after step()."
)


class Causes:
    """Those of one model's `modules`, and of the optimizers that it is told of."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._embeddings = [m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._searched: set[int] = set()

    def note_optimizer(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if isinstance(optimizer, LBFGS) else ():
            if group["line_search_fn"] is not None:
                self._searched.update(map(id, group["params"]))

    def of(self, param: Tensor) -> str | None:
        """The cause and its cure, if one is known for this parameter."""
        for module in self._embeddings:
            if module.max_norm is not None and module.weight is param:
                kind = "Embedding" if isinstance(module, nn.Embedding) else "EmbeddingBag"
                return _MAX_NORM.format(kind=kind, limit=module.max_norm, p=module.norm_type)
        return _LINE_SEARCH if id(param) in self._searched else None
