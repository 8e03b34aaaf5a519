"""The synchronous engine behind `gradwire.DistributedOptimizer`. Nothing here is public."""
