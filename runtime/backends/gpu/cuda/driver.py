"""The CUDA driver and the device. Every driver call goes through `call_driver`, which checks its status."""

import os
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

from cuda import bindings
from cuda.bindings import driver as cu

from runtime.backends.gpu.cuda.compiler import load_or_compile_kernels
from runtime.backends.gpu.errors import NoGpuError
from runtime.errors import BackendError

MAX_NAME_LENGTH = 128
FORK_MESSAGE = (
    "CUDA was initialized before this process was forked, and a child cannot use its parent's context: "
    "use multiprocessing's 'spawn' start method, or fork before the first use of the GPU"
)
STATUS_MESSAGES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory: free some, or lower max_side or max_keypoints",
    "CUDA_ERROR_NOT_INITIALIZED": FORK_MESSAGE,  # cuInit is always called first, so only a fork causes this status
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the NVIDIA kernel module and libcuda differ in version: reboot",
}


def call_driver(function_name: str, *arguments: Any) -> Any:
    """Call a function of `cuda.bindings.driver`.

    Returns:
        Its outputs without the status: None, the only one, or a tuple.

    Raises:
        BackendError: the driver lacks the function, or the call failed.
    """
    try:
        result = getattr(cu, function_name)(*arguments)
    except RuntimeError as error:
        raise BackendError(
            f"the NVIDIA driver is too old for cuda-bindings {bindings.__version__} ({error}): "
            "update the driver, or install the cuda-bindings of its CUDA version"
        ) from error
    if status := result[0]:
        if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
            raise NoGpuError(f"no NVIDIA GPU is visible ({status.name}): check nvidia-smi and CUDA_VISIBLE_DEVICES")
        raise BackendError(STATUS_MESSAGES.get(status.name, f"{function_name} failed with {status.name}"))
    if len(result) > 2:
        return result[1:]
    return result[1] if len(result) == 2 else None


class Device:
    """The first visible GPU, in its primary context, which PyTorch, CuPy, TensorRT and ONNX Runtime share.

    As a context manager, it makes that context current on the calling thread, then restores the previous one.

    Raises:
        BackendError: there is no GPU, the driver is too old, or the process was forked from one that uses CUDA.
    """

    def __init__(self) -> None:
        call_driver("cuInit", 0)
        self.driver_version = _read_driver_version()
        handle = call_driver("cuDeviceGet", 0)
        attributes = cu.CUdevice_attribute
        major = call_driver("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
        minor = call_driver("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
        self.compute_capability = 10 * major + minor
        self.name = call_driver("cuDeviceGetName", MAX_NAME_LENGTH, handle).partition(b"\0")[0].decode()
        self._context = call_driver("cuDevicePrimaryCtxRetain", handle)
        self._process_id = os.getpid()
        self._module = None
        self._functions: dict[str, Any] = {}

    def __enter__(self) -> "Device":
        if os.getpid() != self._process_id:
            raise BackendError(FORK_MESSAGE)
        call_driver("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *exception: object) -> None:
        call_driver("cuCtxPopCurrent")

    def load_module(self) -> Any:
        """Return the module with all kernels. The first call loads it, and compiles it unless it is cached."""
        if self._module is None:
            self._module = call_driver("cuModuleLoadData", load_or_compile_kernels(self.compute_capability))
        return self._module

    def get_function(self, kernel_name: str) -> Any:
        """Return the handle of a kernel."""
        if kernel_name not in self._functions:
            self._functions[kernel_name] = call_driver("cuModuleGetFunction", self.load_module(), kernel_name.encode())
        return self._functions[kernel_name]

    def register_finalizer(self, owner: object, destructor_name: str, handle: Any) -> None:
        """Call the driver function `destructor_name` on `handle` when `owner` is collected."""
        weakref.finalize(owner, self._destroy_handle, destructor_name, handle).atexit = False

    def _destroy_handle(self, destructor_name: str, handle: Any) -> None:
        with suppress(BackendError), self:  # a failed or forked context cannot free anything
            call_driver(destructor_name, handle)


@cache
def get_device() -> Device:
    """Return the device of this process, initializing CUDA on the first call."""
    return Device()


def _read_driver_version() -> str:
    major, minor_code = divmod(call_driver("cuDriverGetVersion"), 1000)
    version = f"{major}.{minor_code // 10}"
    if major < int(bindings.__version__.split(".")[0]):
        raise BackendError(
            f"the NVIDIA driver supports CUDA {version}, which is too old for cuda-bindings {bindings.__version__}: "
            f'update the driver, or run pip install "cuda-bindings=={major}.*"'
        )
    return version
