"""Training in less memory: `mirror`, and a loss that never holds all the logits.

`mirror` drops activations in forward and recomputes them in backward. Its parts, in order of use:

- `mirroring` replaces the module's call, and caches one policy for each shape of the inputs.
- `recorder` sees each operator of forward, and each tensor that autograd saves. `operators` tells
  it which operators can run again with the same bits.
- `tracker` notes which operator made each storage, and decides whether to drop a saved one.
- `saved` has what autograd stores in place of a tensor, and `replay` recomputes it in backward.
- `trace` records the first pass on a new shape, with the kernels' `scratch` space. `planning`
  simulates that trace under several policies and picks one.

A "product" is a matmul, a convolution or a fused recurrent layer. A "recipe" is the chain of
operator calls that recomputes a storage, and the "sources" are the storages that it starts from.
"""

from gradwire.memory.chunked import chunked_cross_entropy
from gradwire.memory.mirroring import mirror, report

__all__ = ["chunked_cross_entropy", "mirror", "report"]
