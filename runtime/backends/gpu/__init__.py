"""The `tensorrt` and `cuda` backends: CUDA kernels around networks that TensorRT or ONNX Runtime runs.

Importing this module loads no CUDA package, so that a machine without a GPU starts quickly.
"""

import ctypes
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from runtime.backends.gpu.errors import MissingPackageError, NoGpuError
from runtime.errors import BackendError

if TYPE_CHECKING:
    from runtime.backends.gpu.cuda.arrays import DeviceArray

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def require_gpu() -> None:
    """Check that the NVIDIA driver and the packages of the `cuda` extra can be loaded.

    Raises:
        BackendError: one of them cannot. The message names the cause.
    """
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError as error:
        if not str(error).startswith(f"{DRIVER_LIBRARY}: cannot open") and sys.platform == "linux":
            raise BackendError(f"the NVIDIA driver cannot be loaded: {error}") from error
        raise NoGpuError(f"there is no NVIDIA driver ({DRIVER_LIBRARY}): install it, and check nvidia-smi") from error
    import_optional_package("cuda.bindings.driver", "cuda")


def import_optional_package(module_name: str, extra_name: str) -> Any:
    """Import a module that the extra `extra_name` installs.

    Raises:
        MissingPackageError: it is not installed.
        BackendError: it is installed, but its import failed.
    """
    try:
        return import_module(module_name)
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise MissingPackageError(
                f'{module_name} is not installed: in the rfmatch checkout, run pip install ".[{extra_name}]"'
            ) from error
        raise BackendError(f"{module_name} is installed, but importing it failed: {error}") from error


def wrap_device_array(array: Any) -> "DeviceArray":
    """Return a view of a GPU array that supports DLPack or `__cuda_array_interface__`.

    Raises:
        InputError: the array cannot be imported.
        BackendError: CUDA cannot be loaded.
    """
    if "runtime.backends.gpu.cuda.arrays" not in sys.modules:
        require_gpu()
    from runtime.backends.gpu.cuda.arrays import DeviceArray

    if hasattr(array, "__dlpack__"):  # preferred, because PyTorch honors its current stream only through DLPack
        return DeviceArray.from_dlpack(array)
    return DeviceArray.from_cuda_array_interface(array)


def get_gpu_info() -> dict[str, str]:
    """Return the GPU's name and the versions of its software. Entries that cannot be read are omitted."""
    info = {}
    with suppress(BackendError):
        require_gpu()
        from cuda import bindings

        from runtime.backends.gpu.cuda.compiler import get_nvrtc_version
        from runtime.backends.gpu.cuda.driver import get_device
        from runtime.backends.gpu.runners.engine_builder import import_tensorrt

        info["cuda-bindings"] = bindings.__version__
        device = get_device()
        info["gpu"] = f"{device.name} (sm_{device.compute_capability})"
        info["cuda driver"] = device.driver_version
        info["nvrtc"] = ".".join(map(str, get_nvrtc_version()))
        tensorrt = import_tensorrt()
        info[tensorrt.__name__] = tensorrt.__version__
    return info
