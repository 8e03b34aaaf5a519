"""Sharding: each rank owns a part of every parameter, and alone keeps that part's optimizer state.

docs/core.md explains the design. A step with `shard="gradients"` or `"weights"`:

reducer     sends each gradient to its owners during backward, and frees it
gradients   leaves in `.grad` a stand-in that holds this rank's part, and can be clipped
stepping    runs the user's optimizer on this rank's parts and their `states`, inside `step()`
resident    gathers the new weights that stay in memory, while the next forward begins
cache       fetches each released weight from its owners ahead of its use, and frees it again

`ownership` says who owns what, and `model` ties all these together. `service` answers the ranks
that read from this one. `released` and `spread` are the tensor classes through which they read.
"""
