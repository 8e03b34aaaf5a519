"""Names that both the library and the command line accept. It imports nothing, not even torch."""

KVSTORES = ("auto", "dist_sync", "dist_device_sync", "dist_async")
COMPRESSIONS = ("bf16", "fp16", "2bit")
SHARDS = ("gradients", "weights")
MIRROR_LEVELS = ("cheap", "deep", "off")
PROJECTIONS = ("fastfood", "dense")
#: Seconds for which a rank of an elastic job may be silent: by default, and the lowest limit.
SILENCE, LEAST_SILENCE = 5.0, 0.5
