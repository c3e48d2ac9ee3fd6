"""Upload and conversion of a frame. `runtime.images.conversion.convert_frame` defines the result."""

import ctypes
import logging
from concurrent.futures import Executor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.gpu.cuda.arrays import DeviceArray, compute_memory_span
from runtime.backends.gpu.cuda.launch import LaunchConfig, create_struct, get_constant, get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.staging import StagingBuffer
from runtime.backends.gpu.cuda.stream import Stream
from runtime.core.frame import Frame
from runtime.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_SPAN_RATIO = 4  # a view of interleaved channels is uploaded with the others, up to this many times its size
RED_INDICES = {"gray": 0, "rgb": 0, "bgr": 2, "bayer_rggb": 0, "bayer_grbg": 1, "bayer_gbrg": 2, "bayer_bggr": 3}

logger = logging.getLogger(__name__)


class StridedArray(NamedTuple):
    """The location and the layout of an image in device memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]  # in bytes


class FrameUploader:
    """Makes the arrays of one frame at a time available on the device.

    Args:
        executor: See `StagingBuffer`.
    """

    def __init__(self, executor: Executor | None = None) -> None:
        self._pixel_buffer = StagingBuffer(executor)
        self._mask_buffer = StagingBuffer(executor)

    def upload(self, stream: Stream, frame: Frame) -> tuple[StridedArray, StridedArray | None]:
        """Return the pixels and the mask of `frame`, as later work on `stream` may read them.

        Raises:
            InputError: one of them is on another GPU.
        """
        pixels = _upload_array(stream, frame.pixels, self._pixel_buffer)
        return pixels, None if frame.mask is None else _upload_array(stream, frame.mask, self._mask_buffer)


class FrameConverter:
    """Converts frames into the (H, W) uint8 `gray`, and a bool `mask` of the same shape.

    Args:
        stream: The stream of the kernels.
        gray: The output image.
        flags: One `ConversionFlags`, which `check_conversion_flags` reads after a download.
    """

    def __init__(self, stream: Stream, gray: DeviceTensor, flags: DeviceTensor) -> None:
        self._stream = stream
        self._flags = flags
        self._estimated_range = allocate_tensor(1, get_dtype("IntensityRange"))
        self._launch_config = LaunchConfig.thread_per_pixel(gray.shape)
        self.gray = gray
        self.mask = allocate_tensor(gray.shape, np.bool_)

    def convert(self, frame: Frame, pixels: StridedArray, mask: StridedArray | None) -> None:
        """Enqueue the conversion of `frame`, whose arrays `FrameUploader.upload` returned."""
        image = _create_source_image(pixels, mask, frame.pixel_format)
        estimated_range = None
        if pixels.dtype != np.uint8 and frame.input_range is None:
            estimated_range = self._estimated_range
            self._stream.launch(
                "estimate_intensity_range", LaunchConfig.single_block(), image=image, range=estimated_range
            )
        if _uses_flags(frame):
            self._stream.memset_zero(self._flags)
        self._stream.launch(
            "convert_to_gray",
            self._launch_config,
            image=image,
            range=_create_intensity_range(frame.input_range or (0, 255)),
            estimated_range=estimated_range,
            width=self.gray.shape[1],
            height=self.gray.shape[0],
            gray=self.gray,
            mask=self.mask,
            flags=self._flags,
        )


def check_conversion_flags(frame: Frame, flags: np.ndarray) -> None:
    """Report what the conversion of `frame` found, given its downloaded `flags`.

    Raises:
        InputError: a pixel that is neither masked nor transparent is NaN or infinite.
    """
    if not _uses_flags(frame):
        return
    if flags["has_non_finite_pixel"]:
        raise InputError("the image contains NaN or infinity; exclude those pixels with a mask")
    if frame.pixels.shape[2:] == (4,) and not flags["has_visible_pixel"]:
        logger.warning("the image is fully transparent; if its fourth channel is padding, pass image[..., :3]")


def _uses_flags(frame: Frame) -> bool:
    return frame.pixels.dtype.kind == "f" or frame.pixels.shape[2:] == (4,)


def _upload_array(stream: Stream, array: Any, buffer: StagingBuffer) -> StridedArray:
    if isinstance(array, DeviceArray):
        array.acquire(stream)
        return StridedArray(array.address, array.shape, array.dtype, array.strides)
    dtype = np.dtype(np.float64) if array.itemsize > 8 else array.dtype.newbyteorder("=")
    is_row_contiguous = array.flags.c_contiguous or array[0].flags.c_contiguous
    if not is_row_contiguous and array.dtype == dtype and array.flags.aligned:
        # NumPy copies such a view element by element, which is far slower than copying the memory that it spans.
        origin_offset, byte_count = compute_memory_span(array)
        if byte_count <= MAX_SPAN_RATIO * array.nbytes:
            span = (ctypes.c_uint8 * byte_count).from_address(array.ctypes.data - origin_offset)
            tensor = buffer.upload(stream, np.frombuffer(span, np.uint8), np.uint8)
            return StridedArray(tensor.address + origin_offset, array.shape, dtype, array.strides)
    tensor = buffer.upload(stream, array, dtype)
    pixel_bytes = tensor.nbytes // (array.shape[0] * array.shape[1])
    return StridedArray(tensor.address, array.shape, dtype, (array.shape[1] * pixel_bytes, pixel_bytes, dtype.itemsize))


@lru_cache(maxsize=64)
def _create_source_image(pixels: StridedArray, mask: StridedArray | None, pixel_format: str) -> Any:
    return create_struct(
        "SourceImage",
        pixels=_create_array_struct(pixels),
        mask=_create_array_struct(mask or StridedArray(0, (0, 0, 0), np.dtype(np.uint8), (0, 0, 0))),
        width=pixels.shape[1],
        height=pixels.shape[0],
        red_index=RED_INDICES[pixel_format],
        is_bayer=pixel_format.startswith("bayer"),
        opaque_alpha=1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255,
    )


def _create_array_struct(array: StridedArray) -> Any:
    has_channels = len(array.shape) == 3
    return create_struct(
        "StridedArray",
        data=DeviceTensor(array.address, (0,), np.uint8),
        row_stride=array.strides[0],
        column_stride=array.strides[1],
        channel_stride=array.strides[2] if has_channels else 0,
        channel_count=array.shape[2] if has_channels else 1,
        element_type=get_constant(f"ELEMENT_{array.dtype.name.upper()}"),
    )


@lru_cache(maxsize=8)
def _create_intensity_range(input_range: tuple[float, float]) -> Any:
    low, high = input_range
    return create_struct("IntensityRange", low=low, extent=min(high - low, FLOAT32_MAX))
