"""The conversion of a `Frame` by `kernels/conversion/`, which C++ calls too."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from runtime.backends.cpu.loader import Core, allocate_aligned
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.frame import Frame
from runtime.images.conversion import convert_frame

KERNEL_PIXEL_FORMATS = ("gray", "bgr", "rgb")
KERNEL_DTYPES = (np.dtype(np.uint8), np.dtype(np.uint16))


def convert_to_gray(core: Core, pool: ThreadPool, frame: Frame) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `convert_frame(frame)` to within one gray level, in new contiguous arrays.

    The kernel converts 8-bit and 16-bit gray and color images, with no temporary array of the image's size.

    Raises:
        InputError: A pixel that is neither masked nor transparent is NaN or infinite.
    """
    pixels = np.asarray(frame.pixels)
    if frame.pixel_format == "gray" and pixels.dtype == np.uint8 and pixels.shape == frame.shape and frame.mask is None:
        return pixels.copy(), None
    if frame.pixel_format in KERNEL_PIXEL_FORMATS and pixels.dtype in KERNEL_DTYPES:
        gray, mask = _run_kernel(core.conversion, pool, frame, pixels)
        if mask is None or mask.any():  # otherwise `convert_frame` logs the likely cause
            return gray, mask
    gray, mask = convert_frame(frame)
    return gray.copy(), mask


def _run_kernel(
    kernels: Any, pool: ThreadPool, frame: Frame, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    image_mask = np.empty((0, 0), bool) if frame.mask is None else np.asarray(frame.mask)
    low, high = frame.input_range or (0.0, 0.0)
    conversion = kernels.Conversion(
        image=_create_view(kernels, pixels),
        is_rgb=frame.pixel_format == "rgb",
        mask=_create_view(kernels, image_mask if image_mask.itemsize == 1 else image_mask != 0),
        low=low,
        high=high,
        height=frame.shape[0],
        width=frame.shape[1],
    )
    workspace = allocate_aligned(max(kernels.get_conversion_workspace_size(pool.handle, conversion), 0))
    gray = np.empty(frame.shape, np.uint8)
    mask = np.empty(frame.shape if kernels.needs_mask(conversion) else (0, 0), bool)
    if not kernels.convert_image(pool.handle, conversion, workspace, gray, mask):
        raise ValueError(f"cannot convert {pixels.shape} pixels with a {image_mask.shape} mask to {frame.shape}")
    return gray, mask if mask.size else None


def _create_view(kernels: Any, array: np.ndarray) -> Any:
    """Return the `ImageView` of `array`, or of a copy unless its rows are contiguous and ascending."""
    height, width = array.shape[:2]
    if not array.flags.c_contiguous and not (array.strides[0] >= 0 and array[0].flags.c_contiguous):
        array = np.ascontiguousarray(array)
    if array.flags.c_contiguous:
        data = array.reshape(-1).view(np.uint8)
    else:
        first_row = array[0].reshape(-1).view(np.uint8)
        data = as_strided(first_row, ((height - 1) * array.strides[0] + len(first_row),), (1,), writeable=False)
    channel_count = array.shape[2] if array.ndim == 3 else 1
    row_stride = array.strides[0] if height > 1 else 0
    return kernels.ImageView(data, 0, row_stride, height, width, channel_count, array.itemsize)
