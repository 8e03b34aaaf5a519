"""A switch that delays every frame. It runs in the switch's namespace, until its input closes.

Many kernels lack `netem`. So each host's port is bridged to a TAP device, and this process passes
frames among those. Offloading stays on, so a frame has up to 64 KiB and few are needed.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
#: A TAP with no packet information and with virtio's header; checksums and TCP's segmentation.
_FLAGS, _OFFLOADS, _HEADER = 0x0002 | 0x1000 | 0x4000, 0x07, 10
_MOST_BYTES = 70_000


def _open(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _FLAGS))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _OFFLOADS)
    return tap


def relay(seconds: float, names: list[str]) -> None:
    taps, owners = list(map(_open, names)), dict[bytes, int]()
    frames = deque[tuple[float, int, bytes]]()
    print("ready", flush=True)
    while True:
        pause = max(0.0, frames[0][0] - time.monotonic()) if frames else None
        for source in select.select([0, *taps], [], [], pause)[0]:
            if source == 0:
                return
            frame = os.read(source, _MOST_BYTES)
            owners[frame[_HEADER + 6 : _HEADER + 12]] = source
            frames.append((time.monotonic() + seconds, source, frame))
        while frames and frames[0][0] <= time.monotonic():
            _, source, frame = frames.popleft()
            known = owners.get(frame[_HEADER : _HEADER + 6])
            for target in {known} if known else set(taps) - {source}:
                with suppress(OSError):
                    os.write(target, frame)


if __name__ == "__main__":
    relay(float(sys.argv[1]), sys.argv[2:])
