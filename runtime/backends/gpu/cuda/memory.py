"""Device memory and pinned host memory."""

import ctypes
import math

import numpy as np
from numpy.typing import DTypeLike

from runtime.backends.gpu.cuda.driver import call_driver, get_device

ALIGNMENT_BYTES = 256  # TensorRT requires it of tensor addresses

Shape = tuple[int, ...]


class DeviceTensor:
    """A C-contiguous array in device memory. It keeps `owner` alive."""

    def __init__(self, address: int, shape: Shape, dtype: DTypeLike, owner: object = None) -> None:
        self.address = address
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self._owner = owner

    def __len__(self) -> int:
        return self.shape[0]

    def create_view(self, shape: Shape, dtype: DTypeLike, byte_offset: int = 0) -> "DeviceTensor":
        """Return a tensor that shares this one's memory, from `byte_offset` on."""
        view = DeviceTensor(self.address + byte_offset, shape, dtype, self)
        if byte_offset + view.nbytes > self.nbytes:
            raise ValueError(f"a view of {view.nbytes} bytes at offset {byte_offset} exceeds {self.nbytes} bytes")
        return view

    def slice_rows(self, start: int, row_count: int) -> "DeviceTensor":
        """Return a view of `row_count` rows from row `start` on, or fewer if the tensor ends before."""
        shape = (min(row_count, len(self) - start), *self.shape[1:])
        return self.create_view(shape, self.dtype, start * self.nbytes // len(self))


def allocate_tensor(shape: Shape | int, dtype: DTypeLike = np.float32) -> DeviceTensor:
    """Return an uninitialized tensor, which is freed when it and its views are collected.

    Raises:
        BackendError: the GPU is out of memory.
    """
    tensor = DeviceTensor(0, shape if isinstance(shape, tuple) else (shape,), dtype)
    tensor.address = int(call_driver("cuMemAlloc", max(tensor.nbytes, 1)))
    get_device().register_finalizer(tensor, "cuMemFree", tensor.address)
    return tensor


def allocate_pinned(byte_count: int) -> np.ndarray:
    """Return uninitialized page-locked bytes, which are freed when the array and its views are collected.

    A forked child does not inherit them, so no view of them may be returned to a caller.
    """
    address = int(call_driver("cuMemHostAlloc", byte_count, 0))
    memory = (ctypes.c_uint8 * byte_count).from_address(address)
    get_device().register_finalizer(memory, "cuMemFreeHost", address)
    return np.frombuffer(memory, np.uint8)


def round_up(value: int, multiple: int) -> int:
    """Return the lowest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def round_up_to_power_of_two(value: int) -> int:
    """Return the lowest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


class BufferLayout:
    """Named arrays at aligned offsets in one buffer, so that a single copy transfers several of them.

    Args:
        fields: The shape and the type of each array, in the order of the buffer.
    """

    def __init__(self, **fields: tuple[Shape, DTypeLike]) -> None:
        self._fields = fields
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, (shape, dtype) in fields.items():
            self.offsets[name] = round_up(self.nbytes, ALIGNMENT_BYTES)
            self.nbytes = self.offsets[name] + math.prod(shape) * np.dtype(dtype).itemsize

    def create_host_views(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays that start within the bytes of `buffer`."""
        return {
            name: np.ndarray(shape, dtype, buffer, self.offsets[name])
            for name, (shape, dtype) in self._fields.items()
            if self.offsets[name] < len(buffer)
        }

    def create_device_views(self, buffer: DeviceTensor) -> dict[str, DeviceTensor]:
        """Return the arrays in `buffer`."""
        return {
            name: buffer.create_view(shape, dtype, self.offsets[name]) for name, (shape, dtype) in self._fields.items()
        }


class TransferBuffer:
    """The arrays of `layout`, both in zeroed pinned memory and in uninitialized device memory."""

    def __init__(self, layout: BufferLayout) -> None:
        self.layout = layout
        self.host_bytes = allocate_pinned(layout.nbytes)
        self.host_bytes.fill(0)
        self.device_bytes = allocate_tensor(layout.nbytes, np.uint8)
        self.host = layout.create_host_views(self.host_bytes)
        self.device = layout.create_device_views(self.device_bytes)
