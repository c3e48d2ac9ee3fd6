"""A caller's arrays in device memory, imported through DLPack or `__cuda_array_interface__`."""

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runtime.backends.gpu.cuda import driver
from runtime.backends.gpu.cuda.driver import call_driver, get_device
from runtime.backends.gpu.cuda.memory import DeviceTensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.errors import BackendError, InputError

LEGACY_DEFAULT_STREAM = 1  # in both protocols
DLPACK_TYPE_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}  # by DLDataTypeCode


class DlTensor(ctypes.Structure):
    """DLPack's `DLTensor`, which is the first member of the `DLManagedTensor` in a capsule."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A strided array in device memory. `np.asarray` downloads it."""

    address: int  # of the element whose indices are all 0
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]  # in bytes
    producer_stream: int | None  # the stream that may still be writing it
    owner: object  # keeps the memory alive

    def __post_init__(self) -> None:
        # A misaligned load would corrupt the CUDA context for the whole process.
        if not self.dtype.isnative or any(value % self.dtype.itemsize for value in (self.address, *self.strides)):
            raise InputError(
                f"a GPU array must be little-endian and aligned to its element size, got dtype {self.dtype.str}, "
                f"address {self.address:#x} and strides {self.strides}"
            )

    @classmethod
    def from_cuda_array_interface(cls, array: Any) -> "DeviceArray":
        """Import an object with `__cuda_array_interface__`.

        Raises:
            InputError: it is a masked array, or is big-endian or misaligned.
        """
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise InputError("a masked GPU array is not supported: pass its data as image and its mask as mask")
        shape = tuple(interface["shape"])
        dtype = np.dtype(interface["typestr"])
        strides = tuple(interface.get("strides") or _compute_contiguous_strides(shape, dtype))
        # Before version 3 the interface has no stream, and the producer most likely uses the default one.
        producer_stream = interface.get("stream", LEGACY_DEFAULT_STREAM)
        return cls(int(interface["data"][0]), shape, dtype, strides, producer_stream, array)

    @classmethod
    def from_dlpack(cls, array: Any) -> "DeviceArray":
        """Import an object with `__dlpack__`. The producer orders its pending work before the default stream.

        Raises:
            InputError: the producer cannot export it, or NumPy has no equivalent of its type.
        """
        try:
            capsule = array.__dlpack__(stream=LEGACY_DEFAULT_STREAM)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"the GPU array cannot be exported through DLPack: {error}") from error
        tensor = DlTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
        if tensor.type_code not in DLPACK_TYPE_KINDS or tensor.lanes != 1 or tensor.bits % 8:
            raise InputError(
                f"the GPU array has DLPack type code {tensor.type_code} with {tensor.bits} bits; "
                "expected bool, an integer, float16, float32 or float64"
            )
        dtype = np.dtype(f"{DLPACK_TYPE_KINDS[tensor.type_code]}{tensor.bits // 8}")
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = _compute_contiguous_strides(shape, dtype)
        if tensor.strides:
            strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
        address = (tensor.data or 0) + tensor.byte_offset
        # The capsule is not consumed, so its destructor releases the tensor.
        return cls(address, shape, dtype, strides, LEGACY_DEFAULT_STREAM, (array, capsule))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "DeviceArray":
        """Return the view that integers and slices select."""
        indices = index if isinstance(index, tuple) else (index,)
        address = self.address
        shape = []
        strides = []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            selection = range(size)[indices[axis] if axis < len(indices) else slice(None)]
            if isinstance(selection, range):
                address += selection.start * stride
                shape.append(len(selection))
                strides.append(selection.step * stride)
            else:
                address += selection * stride
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def acquire(self, stream: Stream) -> None:
        """Make later work on `stream` wait for the array's producer.

        Raises:
            InputError: the array is on another GPU, or is not in device memory.
        """
        attribute = driver.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            ordinal = call_driver("cuPointerGetAttribute", attribute, self.address)
        except BackendError as error:
            raise InputError(f"the GPU array's address {self.address:#x} is not device memory: {error}") from error
        if ordinal != 0:
            raise InputError(f"the array is on GPU {ordinal}, but rfmatch uses GPU 0: set CUDA_VISIBLE_DEVICES")
        if self.producer_stream is not None:
            stream.wait_stream(self.producer_stream)

    def download(self) -> np.ndarray:
        """Return a host copy, with the same strides."""
        origin_offset, byte_count = compute_memory_span(self)
        with get_device():
            stream = Stream()
            self.acquire(stream)
            content = stream.read_tensor(DeviceTensor(self.address - origin_offset, (byte_count,), np.uint8))
        return np.ndarray(self.shape, self.dtype, content, origin_offset, self.strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.download(), dtype)


def compute_memory_span(array: np.ndarray | DeviceArray) -> tuple[int, int]:
    """Return the offset of the first element from the lowest address of `array`, and the bytes up to its highest."""
    extents = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return -sum(extent for extent in extents if extent < 0), sum(map(abs, extents)) + array.dtype.itemsize


def _compute_contiguous_strides(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
