"""MXNet's KVStore on torch tensors: values by key, which workers push to and pull from.

`store` has the public calls, and `arguments` checks them. `local` runs them in one process.
`distributed` runs them over all ranks, with no separate server processes: each rank has an
`endpoint`, where it is a `client` of all ranks and the `server` of a share of the values.

Values lie in `pages`. A large key is cut into several, and small keys share one. A push travels
by `transport` to each page's server. There it waits in a `served_page` until every worker has
pushed, unless the store is asynchronous. One of the `update_rules` then applies the sum, and the
server answers the pulls that waited for it. `replies` writes the answers to the user's tensors.

Sums, codecs, the cutting into equal parts and the stepping of torch optimizers are the core's.
The scheduling is not. The core's ranks all post the same transfers in the same order, whereas a
store's workers may push any keys in any order, so its messages must say what they hold.
"""

import torch.distributed as dist

from gradwire import world
from gradwire.errors import UsageError
from gradwire.kvstore.distributed import DistributedStore
from gradwire.kvstore.local import LocalStore
from gradwire.kvstore.store import Handle, KVStore

__all__ = ["Handle", "KVStore", "create"]

_TYPES = ("local", "device", "dist_sync", "dist_device_sync", "dist_async")
_NEAREST = {"nccl": "device", "horovod": "dist_sync"}


def create(
    type: str = "local",
    *,
    max_staleness: int | None = None,
    process_group: dist.ProcessGroup | None = None,
    timeout: float = 600.0,
) -> KVStore:
    """A new, empty store. All workers must create their distributed stores in the same order.

    Args:
        type: "local" or "device" in one process; "dist_sync", "dist_device_sync" or "dist_async"
            over all workers. "nccl" gives "device", and "horovod" gives "dist_sync".
        max_staleness: For "dist_async": by how many pushes of a key a worker may lead the slowest.
        process_group: The workers. The default is the whole job, which this joins if need be.
        timeout: Seconds to wait without any news from the other workers before raising.
    """
    name = type.lower() if isinstance(type, str) else ""
    if name not in (*_TYPES, *_NEAREST):
        raise UsageError(
            f"Unknown store type {type!r}. Choose from {', '.join([*_TYPES, *_NEAREST])}."
        )
    name = _NEAREST.get(name, name)
    world.check_timeout(timeout)
    DistributedStore.check_staleness(max_staleness, name)
    if not name.startswith("dist"):
        return LocalStore(name)
    group = world.group_to_use(process_group)
    return (
        LocalStore(name) if group is None else DistributedStore(name, group, timeout, max_staleness)
    )
