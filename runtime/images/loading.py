"""Validation of the image types that the API accepts. Arrays are viewed, never copied."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from runtime.core.atomic import PathLike
from runtime.core.frame import DeviceArray, validate_image_size
from runtime.errors import InputError
from runtime.images.reading import convert_pil_image, read_image

Image = ArrayLike | PathLike  # or a PIL image, or a GPU array
Array = np.ndarray | DeviceArray


def is_encoded(image: Any) -> bool:
    """Return whether `image` is a path or a PIL image. These define their own channel order."""
    return isinstance(image, str | os.PathLike) or hasattr(image, "getbands")


def load_array(image: Any, argument_name: str) -> np.ndarray:
    """Return `image` as a host array. A path or a PIL image becomes gray, BGR or BGRA.

    Raises:
        InputError: `image` cannot be read. The message names `argument_name` or the file.
    """
    if type(image) is np.ndarray:
        return image
    if image is None:
        raise InputError(f"the {argument_name} is None, which cv2.imread returns for a file that it cannot read")
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if is_encoded(image):
        return convert_pil_image(image, f"the {argument_name}")
    try:
        pixels = np.asarray(image)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the {argument_name} cannot be converted to an array: {error}") from error
    if pixels.dtype == object:
        type_name = type(image).__name__
        raise InputError(f"the {argument_name} must be an array of numbers, a path or a PIL image, got {type_name}")
    return pixels


def view_pixels(array: Array, pixel_format: str, argument_name: str) -> tuple[Array, str]:
    """Validate `array` as a buffer of `pixel_format`, and return it as `Frame.pixels` and `Frame.pixel_format`.

    Raises:
        InputError: the dtype or the shape is invalid, or the image exceeds `MAX_PIXELS`.
    """
    if array.dtype.kind not in "buif":
        raise InputError(f"the {argument_name} must be an array of numbers, got dtype {array.dtype}")
    pixels = array[:, :, 0] if array.shape[2:] == (1,) else array
    shape = pixels.shape
    is_plane = len(shape) == 2
    if pixel_format in ("bgr", "rgb"):
        is_valid = is_plane or shape[2:] in ((3,), (4,))
        expected = "(H, W) or (H, W, C) with 1, 3 or 4 channels"
    elif pixel_format in ("nv12", "i420"):
        is_valid = is_plane and shape[0] % 3 == 0 and shape[1] % 2 == 0
        expected = "(H * 3 / 2, W) with even H and W"
    elif pixel_format in ("yuyv", "uyvy"):
        is_valid = shape[1] % 2 == 0 if is_plane else shape[2:] == (2,)
        expected = "(H, W, 2) or (H, 2 * W)"
    else:
        is_valid = is_plane and min(shape) >= 3
        expected = "(H, W) of at least 3x3"
    if not is_valid or 0 in shape:
        condition = "" if pixel_format == "bgr" else f" for pixel_format={pixel_format!r}"
        raise InputError(f"the {argument_name} has shape {array.shape}; expected {expected}{condition}")

    if pixel_format in ("nv12", "i420"):
        pixels = pixels[: shape[0] * 2 // 3]
    elif pixel_format in ("yuyv", "uyvy"):
        luma_offset = pixel_format.index("y")
        pixels = pixels[:, luma_offset::2] if is_plane else pixels[:, :, luma_offset]
    validate_image_size(pixels.shape[1], pixels.shape[0], f"the {argument_name}")
    is_gray = len(pixels.shape) == 2 and not pixel_format.startswith("bayer")
    return pixels, "gray" if is_gray else pixel_format


def view_mask(array: Array) -> Array:
    """Validate `array` as a mask, and return it as `Frame.mask`. A fourth channel is dropped."""
    pixels, _ = view_pixels(array, "bgr", "mask")
    return pixels[:, :, :3] if len(pixels.shape) == 3 else pixels


def load_mask(image: Image) -> Array:
    """Decode a mask's file or PIL image as `Frame.mask`. A transparent pixel is masked, whatever its hidden color."""
    array = load_array(image, "mask")
    return view_mask(np.where(array[..., 3:] > 0, array, 0) if array.shape[2:] == (4,) else array)
