"""torchft as a peer, where it is installed. It needs a server, which it calls a lighthouse."""

import socket
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from typing import Any

PORT = 29510


def is_installed() -> bool:
    return find_spec("torchft") is not None


def lighthouse(host: str, heartbeat_ms: int = 5000) -> Any:
    """With a short join timeout, it would leave out any rank that is a little late."""
    return import_module("torchft.coordination").LighthouseServer(
        f"{host}:{PORT}",
        2,
        join_timeout_ms=60_000,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=heartbeat_ms,
    )


def manager(host: str, server: str, rank: int, model: Any, optimizer: Any, **options: Any) -> Any:
    """For a replica of one rank at `host`. Keep its `store`."""
    # Ranks find each other by the host's name, which means nothing in a namespace.
    socket.gethostname = lambda: host
    torchft, dist = import_module("torchft"), import_module("torch.distributed")
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    made = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=10)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{server}:{PORT}",
        replica_id=str(rank),
        hostname=host,
        heartbeat_interval=timedelta(milliseconds=50),
        **options,
    )
    made.store = store
    return made
