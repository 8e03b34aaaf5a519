"""What this process and its host can measure: peak memory, and energy counters."""

import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from gradwire.world import gpu_id

_POWERCAP = Path("/sys/class/powercap")


def peak_resident_bytes() -> int | None:
    # getrusage's peak survives exec, so it may be the parent's. VmHWM is this program's own.
    with suppress(OSError):
        for kib in re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(kib)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def peak_gpu_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


class Energy:
    """Joules since it was made, for each processor package and for this process's GPU.

    Keys name the hardware, so that ranks which share some can count it once.
    """

    def __init__(self) -> None:
        self._last = self._counters()
        self._joules = dict.fromkeys(self._last, 0.0)

    def joules(self) -> dict[str, float]:
        """A counter that has once failed to read stays absent."""
        now = self._counters()
        self._joules = {key: total for key, total in self._joules.items() if key in now}
        for key in self._joules:
            value, wrap = now[key]
            gain = value - self._last[key][0]
            self._joules[key] += gain if gain >= 0 else gain + wrap if wrap else value
        self._last = now
        return dict(self._joules)

    def _counters(self) -> dict[str, tuple[float, float]]:
        """Each counter's joules, and the value at which it starts again from 0."""
        return {**_rapl(), **_nvml()}


def _rapl() -> dict[str, tuple[float, float]]:
    counters = {}
    with suppress(OSError, ValueError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # AMD's zones have this name too. Cores and the platform overlap the packages.
        for zone in _POWERCAP.glob("intel-rapl:*"):
            if (zone / "name").read_text().startswith("package"):
                files = (zone / "energy_uj", zone / "max_energy_range_uj")
                value, wrap = (int(file.read_text()) / 1e6 for file in files)
                counters[f"cpu {machine} {zone.name}"] = value, wrap
        return counters
    return {}


def _nvml() -> dict[str, tuple[float, float]]:
    if not torch.cuda.is_initialized():
        return {}
    try:
        nvml: Any = import_module("pynvml")
    except ImportError:
        return {}
    # NVML numbers GPUs in its own way, whatever CUDA_VISIBLE_DEVICES says.
    name = f"GPU-{gpu_id(torch.device('cuda', torch.cuda.current_device()))}"
    try:
        nvml.nvmlInit()
        millijoules = nvml.nvmlDeviceGetTotalEnergyConsumption(nvml.nvmlDeviceGetHandleByUUID(name))
    except nvml.NVMLError:
        return {}
    return {f"gpu {name}": (millijoules / 1e3, 0.0)}
