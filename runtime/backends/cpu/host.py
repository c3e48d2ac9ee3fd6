"""Detects which targets this processor can run."""

import ctypes
import platform
import sys
from functools import cache
from pathlib import Path

from runtime.backends.cpu.targets import TARGETS, Target

_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


@cache
def list_supported_targets() -> tuple[Target, ...]:
    """Return the targets that this processor can run, fastest first. There are none on an unsupported platform."""
    if sys.platform != "linux":
        return ()
    flags = _read_cpu_flags()
    candidates = [target for target in TARGETS if target.architecture == platform.machine()]
    return tuple(target for target in candidates if flags.issuperset(target.required_flags))


def _read_cpu_flags() -> set[str]:
    if platform.machine() == "aarch64":  # an emulator or a container may show another processor's /proc/cpuinfo
        return {"asimddp"} if ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP else set()
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return set(next((line for line in lines if line.startswith("flags")), "").split())
    except OSError:
        return set()
