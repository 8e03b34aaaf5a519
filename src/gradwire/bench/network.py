"""Shaped links between network namespaces on one Linux machine.

Every host is a namespace whose one interface is a veth to a bridge in a further namespace, the
switch. All of them belong to a new user namespace where the system allows it, so root is not
needed. None has a name: a `cat` that reads a pipe from this process keeps each alive, so the
kernel removes everything when this process ends, however it ends.
"""

import os
import select
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from gradwire.bench import delay
from gradwire.errors import GradwireError, UsageError

INTERFACE = "wire0"
_SUBNET = "10.0.0.0/24"
_CONGESTION_CONTROLS = Path("/proc/sys/net/ipv4/tcp_available_congestion_control")
_TOOL_SECONDS = 20.0
_PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "tc": "iproute2"}
_ALTERNATIVES = "use --loopback, or run under torchrun on a real network"


class VirtualNetwork:
    """Hosts on one switch, for the length of a `with` block. Links start unshaped.

    A round trip between two hosts takes `delay_ms` longer. TCP between them uses the `congestion`
    control of that name, or else this system's.
    """

    def __init__(self, hosts: int, delay_ms: float = 0.0, congestion: str | None = None) -> None:
        for tool in _PACKAGES:
            _find(tool)
        if congestion and congestion not in (loaded := _CONGESTION_CONTROLS.read_text().split()):
            raise UsageError(
                f"This kernel has not loaded the congestion control {congestion!r}. "
                f"Load its module, or give --congestion one of {', '.join(loaded)}."
            )
        self._holders = ExitStack()
        #: The processes that keep each host's namespace alive.
        self.hosts: list[int] = []
        try:
            self.switch = self._make_switch()
            _run(self._enter(self.switch), "ip link add switch up type bridge")
            for host in range(hosts):
                self._add_host(host, congestion)
            if delay_ms:
                self._delay(delay_ms)
            # Shows now, rather than minutes into a row, whether this kernel can shape.
            _run(self._enter(self.switch), f"tc qdisc add dev lo root {_tbf(1e9)}")
        except BaseException:
            self._holders.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._holders.close()

    def prefix(self, host: int) -> list[str]:
        """What to put before a command to run it on a host."""
        return self._enter(self.hosts[host])

    def plug(self, host: int, *, connected: bool) -> None:
        """Cut a host's link at the switch, or mend it. Packets vanish, and the host is not told."""
        _run(
            self._enter(self.switch),
            f"ip link set {_port(host)} {'master switch' if connected else 'nomaster'}",
        )

    def _make_switch(self) -> int:
        self._user = ["--user", "--preserve-credentials"]
        try:
            return self._hold([_find("unshare"), "--map-root-user", "--net"])
        except UsageError:
            if os.geteuid() != 0:
                raise
        self._user = []
        return self._hold([_find("unshare"), "--net"])

    def _add_host(self, host: int, congestion: str | None) -> None:
        switch = self._enter(self.switch)
        holder = self._hold([*switch, _find("unshare"), "--net"])
        self.hosts.append(holder)
        port = _port(host)
        _run(switch, f"ip link add {port} type veth peer name {INTERFACE} netns {holder}")
        _run(switch, f"ip link set {port} master switch up")
        _run(self.prefix(host), f"ip address add {address(host)}/24 dev {INTERFACE}")
        _run(self.prefix(host), f"ip link set {INTERFACE} up")
        if congestion:
            route = f"{_SUBNET} dev {INTERFACE} congctl {congestion}"
            _run(self.prefix(host), f"ip route replace {route}")
        # Ranks on one host reach each other through lo, even at the host's own address.
        _run(self.prefix(host), "ip link set lo up")

    def _delay(self, milliseconds: float) -> None:
        switch, taps = self._enter(self.switch), [f"tap{at}" for at in range(len(self.hosts))]
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
            raise UsageError("--delay needs /dev/net/tun. Load the kernel's tun module.")
        relay = [sys.executable, "-I", delay.__file__, str(milliseconds / 2e3), *taps]
        self._start([*switch, *relay])
        for host, tap in enumerate(taps):
            _run(switch, f"ip link add near{host} up type bridge")
            for port in (_port(host), tap):
                _run(switch, f"ip link set {port} master near{host} up")

    def _enter(self, holder: int) -> list[str]:
        return [_find("nsenter"), f"--target={holder}", *self._user, "--net"]

    def _hold(self, unshare: list[str]) -> int:
        """Makes a namespace, and returns the id of the process that keeps it alive."""
        return self._start([*unshare, "sh", "-c", "echo ready && exec cat"])

    def _start(self, argv: list[str]) -> int:
        """Starts a process that says "ready", and ends when its input closes."""
        pipe = subprocess.PIPE
        holder = subprocess.Popen(
            argv,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._holders.enter_context(holder)
        self._holders.callback(holder.kill)
        assert holder.stdout is not None
        answered, _, _ = select.select([holder.stdout], [], [], _TOOL_SECONDS)
        answer = holder.stdout.readline().strip() if answered else "no answer"
        if answer != "ready":
            raise UsageError(
                f"Shaped links need network namespaces, which this system refuses ({answer}). "
                f"Allow user namespaces or run as root, {_ALTERNATIVES}."
            )
        return holder.pid


def address(host: int) -> str:
    return f"10.0.0.{host + 1}"


def shape(host: int, switch: int, rate: float) -> None:
    """Limits both ends of a host's link to `rate` bits a second. Call it on that host."""
    _run([], f"tc qdisc replace dev {INTERFACE} root {_tbf(rate)}")
    on_switch = [_find("nsenter"), f"--target={switch}", "--net"]
    _run(on_switch, f"tc qdisc replace dev {_port(host)} root {_tbf(rate)}")


def sent_bytes() -> dict[str, int]:
    """`tx_bytes` of each interface but loopback; empty on a system that does not tell."""
    # /sys/class/net shows the namespace that mounted it, whereas /proc/net shows the reader's.
    try:
        lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    except OSError:
        return {}
    rows = (line.rpartition(":") for line in lines)
    return {name.strip(): int(row.split()[8]) for name, _, row in rows if name.strip() != "lo"}


def _port(host: int) -> str:
    return f"port{host}"


def _tbf(rate: float) -> str:
    return f"tbf rate {rate:.0f}bit burst 256kb latency 200ms"


def _find(tool: str) -> str:
    # Ordinary users often lack sbin on their PATH.
    path = shutil.which(tool) or shutil.which(tool, path="/usr/sbin:/sbin")
    if path is None:
        raise UsageError(
            f"Shaped links need Linux's `{tool}` command, which is missing. "
            f"Install the {_PACKAGES[tool]} package, {_ALTERNATIVES}."
        )
    return path


def _run(prefix: list[str], command: str) -> None:
    tool, *arguments = command.split()
    try:
        done = subprocess.run(
            [*prefix, _find(tool), *arguments],
            capture_output=True,
            text=True,
            timeout=_TOOL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise GradwireError(f"`{command}` did not end within {_TOOL_SECONDS:g} s.") from None
    if done.returncode:
        raise UsageError(
            f"Shaped links could not be set up: `{command}` said {done.stderr.strip()!r}. "
            f"Load the kernel's veth, bridge and sch_tbf modules, {_ALTERNATIVES}."
        )
