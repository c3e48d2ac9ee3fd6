"""The hardware and software on which a measurement runs."""

import math
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np

import runtime
from runtime.backends.sessions import get_cpu_count


def get_system_info() -> dict[str, str]:
    """Return the board, processor, power mode, library versions and GPU. What the machine lacks is omitted."""
    processor_match = re.search(r"model name\s*: (.*)", _read_optional_text("/proc/cpuinfo"))
    processor = processor_match[1] if processor_match else platform.machine()
    info = {
        "board": _read_optional_text("/proc/device-tree/model").rstrip("\0"),
        "processor": f"{processor}, {get_cpu_count()} cores",
        "power mode": _get_jetson_power_mode(),
        "python": platform.python_version(),
        "rfmatch": runtime.__version__,
        "numpy": np.__version__,
        "opencv": cv2.__version__,
    }
    # From the package metadata, because importing ONNX Runtime can abort on a Jetson with offline cores.
    for package in ("onnxruntime", "onnxruntime-gpu"):
        with suppress(metadata.PackageNotFoundError):
            info[package] = metadata.version(package)
    return {name: value for name, value in info.items() if value}


def read_process_status() -> str:
    """Return Linux's status report of this process, or "" on another system."""
    return _read_optional_text("/proc/self/status")


def parse_memory_mb(status: str, field_name: str) -> float:
    """Return a field of a process's `status` report, such as "VmRSS", in MB. It is NaN if the report lacks it."""
    field_match = re.search(rf"{field_name}:\s*(\d+) kB", status)
    return int(field_match[1]) * 1024 / 1e6 if field_match else math.nan


def _read_optional_text(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""


def _get_jetson_power_mode() -> str:
    if not shutil.which("nvpmodel"):
        return ""
    process = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True)
    mode_match = re.search(r"Power Mode: (.*)", process.stdout)
    return mode_match[1].strip() if mode_match else ""
