"""The one place that imports ONNX Runtime, and the options of its sessions."""

import ctypes
import importlib
import logging
import os
import platform
import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from runtime.errors import BackendError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

logger = logging.getLogger(__name__)

MAX_DEFAULT_THREAD_COUNT = 4  # the stages are short, and a robot has other work
TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
CPU_DIRECTORY = Path("/sys/devices/system/cpu")
OFFLINE_CORE_FIX_VERSION = (1, 27)  # on aarch64, earlier versions can abort the process if a core is offline
DISTRIBUTION_NAMES = ("onnxruntime", "onnxruntime-gpu")
LOG_SEVERITY_ERROR = 3


def import_onnxruntime(purpose: str = "this model") -> ModuleType:
    """Import ONNX Runtime with its telemetry off, unless the user has set ORT_DISABLE_TELEMETRY.

    Args:
        purpose: What needs ONNX Runtime, for the error message.

    Returns:
        The `onnxruntime` module.

    Raises:
        BackendError: ONNX Runtime is missing or broken, or importing it could abort the process.
    """
    os.environ.setdefault(TELEMETRY_VARIABLE, "1")  # it reads this during the import
    if "onnxruntime" not in sys.modules:
        _check_offline_cores()
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise BackendError(
            f"{purpose} needs ONNX Runtime, which cannot be imported ({error}): pip install onnxruntime"
        ) from error


class GraphRunner:
    """Runs an ONNX graph on the CPU. It is safe to share between threads, and to use in a forked child.

    Args:
        graph_path: The ONNX file.
        thread_count: The number of threads that share one run. None is the default for this machine.

    Raises:
        BackendError: ONNX Runtime cannot be imported.
    """

    def __init__(self, graph_path: Path, thread_count: int | None) -> None:
        self._graph_path = graph_path
        self._thread_count = thread_count
        self._session: InferenceSession | None = create_session(graph_path, thread_count)
        _runners.add(self)

    def run(self, **inputs: np.ndarray) -> list[np.ndarray]:
        """Return all outputs of the graph for the named `inputs`."""
        if self._session is None:
            self._session = create_session(self._graph_path, self._thread_count)
        return self._session.run(None, inputs)


def _abandon_sessions() -> None:
    """Leak the sessions that a forked child inherits: their threads are gone, and may have held their locks."""
    for runner in _runners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner._session))  # the destructor would wait for those threads
        runner._session = None


_runners: "weakref.WeakSet[GraphRunner]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_abandon_sessions)


def create_session(graph_path: Path, thread_count: int | None) -> "InferenceSession":
    """Return a session of the ONNX graph at `graph_path` on the CPU. A `thread_count` of None is the default.

    Raises:
        BackendError: ONNX Runtime cannot be imported.
    """
    onnxruntime = import_onnxruntime(f"{graph_path.parent.name}/{graph_path.name}")
    logger.debug("loading %s with ONNX Runtime %s", graph_path, onnxruntime.__version__)
    options = create_session_options(thread_count)
    return onnxruntime.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])


def create_session_options(thread_count: int | None) -> "SessionOptions":
    """Return options for a session whose `thread_count` threads sleep between runs.

    Raises:
        BackendError: ONNX Runtime cannot be imported.
    """
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = resolve_thread_count(thread_count)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # otherwise it keeps a memory plan for every input shape that it has seen
    options.log_severity_level = LOG_SEVERITY_ERROR
    return options


def resolve_thread_count(thread_count: int | None) -> int:
    """Return `thread_count`, or the default for this machine if it is None."""
    return thread_count or min(get_cpu_count(), MAX_DEFAULT_THREAD_COUNT)


def get_cpu_count() -> int:
    """Return the number of processors on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _check_offline_cores() -> None:
    """Raise BackendError if the installed ONNX Runtime can abort on this machine, as in a Jetson's low-power modes."""
    if platform.machine() != "aarch64":
        return
    try:
        online, present = ((CPU_DIRECTORY / name).read_text().strip() for name in ("online", "present"))
    except OSError:
        return
    if online == present:
        return
    metadata = importlib.import_module("importlib.metadata")  # slow to import, and rarely needed
    for name in DISTRIBUTION_NAMES:
        for distribution in metadata.distributions(name=name):
            if tuple(map(int, distribution.version.split(".")[:2])) < OFFLINE_CORE_FIX_VERSION:
                raise BackendError(
                    f"{name} {distribution.version} can abort when CPU cores are offline (online: {online}, present: "
                    f"{present}): bring all cores online (on a Jetson: sudo nvpmodel -m 0), or install {name}>=1.27"
                )
