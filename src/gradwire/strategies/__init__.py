"""How a `DistributedOptimizer` trains: `alone`, `replicated`, `sharded` or `served`."""
