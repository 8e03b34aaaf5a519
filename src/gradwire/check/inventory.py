"""Each rank's host, device, versions and network interfaces."""

import fcntl
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradwire.bench.results import machine
from gradwire.check.results import Interface, Rank
from gradwire.comm import team
from gradwire.world import gpu_id, host_id, interfaces, network

_SIOCGIFMTU = 0x8921
# Linux's `struct ifreq`: a name, and the answer.
_REQUEST = struct.Struct("16si20x")


def take(device: torch.device) -> list[Rank]:
    """Collective."""
    hosts = team.gather(host_id())
    mine = _describe(dist.get_rank(), hosts.index(host_id()), device)
    return list(map(_from_json, team.gather(asdict(mine))))


def _describe(rank: int, host: int, device: torch.device) -> Rank:
    facts, on_gpu = machine(torch.get_num_threads()), device.type == "cuda"
    versions = {name: facts[name] for name in ("gradwire", "torch", "python")}
    if on_gpu:
        nccl = torch.cuda.nccl.version() if dist.is_nccl_available() else ()
        versions |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, nccl)) or None}
    interface, address = network.listening_place()
    return Rank(
        rank=rank,
        host=host,
        host_name=socket.gethostname(),
        device=device.type,
        device_name=torch.cuda.get_device_name(device) if on_gpu else facts["cpu"],
        gpu_id=gpu_id(device),
        cores=facts["cores"],
        versions=versions,
        interface=interface,
        address=address,
        interfaces=[
            Interface(name=name, addresses=list(map(str, found)), mtu=_mtu(name), rate=_rate(name))
            for name, found in interfaces.addresses().items()
        ],
        congestion_control=_congestion_control(),
    )


def _from_json(fields: dict[str, Any]) -> Rank:
    cards = [Interface(**each) for each in fields.pop("interfaces")]
    return Rank(**fields, interfaces=cards)


def _congestion_control() -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return None


def _mtu(name: str) -> int | None:
    if sys.platform == "linux":
        with suppress(OSError), socket.socket() as any_socket:
            answer = fcntl.ioctl(any_socket, _SIOCGIFMTU, _REQUEST.pack(name.encode(), 0))
            return int(_REQUEST.unpack(answer)[1])
    return None


def _rate(name: str) -> float | None:
    card = Path("/sys/class/net", name)
    with suppress(OSError, ValueError):
        # A virtual interface has no device, and reports a speed that means nothing.
        if (card / "device").exists() and (mbits := int((card / "speed").read_text())) > 0:
            return mbits * 1e6
    return None
