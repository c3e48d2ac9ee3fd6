"""Streams, and the CUDA graphs that replay their work."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runtime.backends.gpu.cuda import driver
from runtime.backends.gpu.cuda.driver import call_driver, get_device
from runtime.backends.gpu.cuda.launch import LaunchConfig, launch_kernel
from runtime.backends.gpu.cuda.memory import DeviceTensor, Shape, allocate_tensor
from runtime.errors import BackendError

logger = logging.getLogger(__name__)


class Stream:
    """A non-blocking stream: it neither waits for the default stream nor delays it."""

    def __init__(self) -> None:
        self.handle = call_driver("cuStreamCreate", driver.cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        get_device().register_finalizer(self, "cuStreamDestroy", self.handle)
        self._dependency_event = self._create_event(driver.cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        self._start_event = self._create_event(0)
        self._stop_event = self._create_event(0)

    def launch(self, kernel_name: str, launch_config: LaunchConfig, /, **arguments: Any) -> None:
        """Enqueue a kernel. See `launch_kernel`."""
        launch_kernel(self.handle, kernel_name, launch_config, arguments)

    def upload(self, destination: DeviceTensor, source: np.ndarray) -> None:
        """Enqueue a copy of the C-contiguous `source` to the start of `destination`.

        A pinned `source` must not change until the stream is synchronized. Any other is staged before this returns.
        """
        _validate_copy(source, destination)
        call_driver("cuMemcpyHtoDAsync", destination.address, source.ctypes.data, source.nbytes, self.handle)

    def download(self, destination: np.ndarray, source: DeviceTensor) -> None:
        """Enqueue a copy from the start of `source` that fills the C-contiguous `destination`."""
        _validate_copy(destination, source)
        call_driver("cuMemcpyDtoHAsync", destination.ctypes.data, source.address, destination.nbytes, self.handle)

    def copy(self, destination: DeviceTensor, source: DeviceTensor) -> None:
        """Enqueue a copy of as many bytes as the smaller tensor has."""
        byte_count = min(source.nbytes, destination.nbytes)
        call_driver("cuMemcpyDtoDAsync", destination.address, source.address, byte_count, self.handle)

    def memset_zero(self, tensor: DeviceTensor) -> None:
        """Enqueue the clearing of `tensor`."""
        call_driver("cuMemsetD8Async", tensor.address, 0, tensor.nbytes, self.handle)

    def create_tensor(self, values: np.ndarray) -> DeviceTensor:
        """Return a new tensor with a copy of `values`. It synchronizes the stream."""
        tensor = allocate_tensor(values.shape, values.dtype)
        self.upload(tensor, np.ascontiguousarray(values))
        self.synchronize()
        return tensor

    def create_zeroed_tensor(self, shape: Shape | int, dtype: DTypeLike) -> DeviceTensor:
        """Return a new tensor, and enqueue its clearing."""
        tensor = allocate_tensor(shape, dtype)
        self.memset_zero(tensor)
        return tensor

    def read_tensor(self, tensor: DeviceTensor) -> np.ndarray:
        """Return a host copy of `tensor`. It synchronizes the stream."""
        values = np.empty(tensor.shape, tensor.dtype)
        self.download(values, tensor)
        self.synchronize()
        return values

    def wait_stream(self, other_handle: Any) -> None:
        """Make later work wait for everything that is now enqueued on the stream `other_handle`."""
        call_driver("cuEventRecord", self._dependency_event, driver.cu.CUstream(int(other_handle)))
        call_driver("cuStreamWaitEvent", self.handle, self._dependency_event, 0)

    def synchronize(self) -> None:
        """Block until all enqueued work has completed."""
        call_driver("cuStreamSynchronize", self.handle)

    def start_timer(self) -> None:
        """Enqueue the start of the interval that `get_elapsed_seconds` measures."""
        call_driver("cuEventRecord", self._start_event, self.handle)

    def stop_timer(self) -> None:
        """Enqueue the end of that interval."""
        call_driver("cuEventRecord", self._stop_event, self.handle)

    def get_elapsed_seconds(self) -> float:
        """Return the length of the interval by the GPU's clock. The stream must be synchronized."""
        return call_driver("cuEventElapsedTime", self._start_event, self._stop_event) / 1000

    def _create_event(self, flags: int) -> Any:
        event = call_driver("cuEventCreate", flags)
        get_device().register_finalizer(self, "cuEventDestroy", event)
        return event


class StreamLock:
    """A context manager that gives one thread at a time the use of `stream`, with the CUDA context current.

    Raises:
        BackendError: the process was forked. Entry checks that first, because a child may never get the lock.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._device = get_device()
        self._lock = threading.RLock()

    def __enter__(self) -> Stream:
        self._device.__enter__()
        try:
            self._lock.acquire()
        except BaseException:
            self._device.__exit__()
            raise
        return self.stream

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        try:
            if exception_type is not None:
                with suppress(BackendError):  # no work of a failed call may still be running during the next
                    self.stream.synchronize()
        finally:
            self._lock.release()
            self._device.__exit__()


class CudaGraph:
    """Work on one stream that runs directly the first time, and is then replayed in a single launch.

    If the capture fails, the cause is logged and the work keeps running directly.

    Args:
        stream: The stream on which the work runs.
        name: What the work is, for the log.
    """

    def __init__(self, stream: Stream, name: str) -> None:
        self._stream = stream
        self._name = name
        self._executable = None
        self._is_capture_attempted = False

    def launch(self, enqueue_work: Callable[[], None]) -> None:
        """Enqueue the work. `enqueue_work` must enqueue the same operations, on the same memory, at every call."""
        if self._executable is not None:
            call_driver("cuGraphLaunch", self._executable, self._stream.handle)
            return
        enqueue_work()
        if self._is_capture_attempted:
            return
        self._stream.synchronize()  # a network runner must complete one run before it can be captured
        self._is_capture_attempted = True
        try:
            self._executable = self._capture(enqueue_work)
        except BackendError as error:
            logger.warning("%s runs without a CUDA graph, because its capture failed: %s", self._name, error)

    def _capture(self, enqueue_work: Callable[[], None]) -> Any:
        # The mode is relaxed because the garbage collector may free another buffer during the capture.
        mode = driver.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call_driver("cuStreamBeginCapture", self._stream.handle, mode)
        try:
            enqueue_work()
        except BaseException:
            with suppress(BackendError):
                call_driver("cuGraphDestroy", call_driver("cuStreamEndCapture", self._stream.handle))
            raise
        graph = call_driver("cuStreamEndCapture", self._stream.handle)
        get_device().register_finalizer(self, "cuGraphDestroy", graph)
        _, node_count = call_driver("cuGraphGetNodes", graph, 0)
        nodes, _ = call_driver("cuGraphGetNodes", graph, node_count)
        if any(map(_is_host_dependent, nodes)):
            raise BackendError("a network runner reads host memory or calls a host function, which it may free")
        executable = call_driver("cuGraphInstantiate", graph, 0)
        get_device().register_finalizer(self, "cuGraphExecDestroy", executable)
        return executable


def is_capturing(stream: Stream) -> bool:
    """Return whether work on `stream` is being captured into a graph."""
    status = call_driver("cuStreamIsCapturing", stream.handle)
    return status != driver.cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def _is_host_dependent(node: Any) -> bool:
    node_types = driver.cu.CUgraphNodeType
    node_type = call_driver("cuGraphNodeGetType", node)
    if node_type == node_types.CU_GRAPH_NODE_TYPE_MEMCPY:
        return (
            call_driver("cuGraphMemcpyNodeGetParams", node).srcMemoryType == driver.cu.CUmemorytype.CU_MEMORYTYPE_HOST
        )
    return node_type == node_types.CU_GRAPH_NODE_TYPE_HOST


def _validate_copy(array: np.ndarray, tensor: DeviceTensor) -> None:
    if not array.flags.c_contiguous or array.nbytes > tensor.nbytes:
        raise ValueError(f"the array of {array.nbytes} bytes must be C-contiguous and fit {tensor.nbytes} bytes")
