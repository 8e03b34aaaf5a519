"""Keeps glibc from returning a small model's memory to the system on every step."""

import torch

# Freeing a block raises glibc's limit for trimming the heap to twice its size, up to 32 MiB.
_BLOCK_BYTES = 31 * 2**20


def keep_warm() -> None:
    """Free one large block that was never touched, as a large model does by itself.

    Gradients are freed every step, where DDP's buckets stay and pin the heap. A trimmed heap
    comes back by page faults, which can take a tenth of LeNet's step.
    """
    torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
