"""Global batches: fixed by the seed and the step, and divided among the ranks by shares.

`loader` keeps the place and loads this rank's part, which `batch` weighs. `dealer` says which
samples those are. `shares` divides a batch by the ranks' speeds, which `balancer` measures.
"""
