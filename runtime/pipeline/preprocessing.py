"""Validation of the image and the mask of one extraction."""

from typing import Any

from runtime.core.frame import MAX_FRAME_SIDE, Frame, compute_downscaled_shape
from runtime.core.options import MatcherOptions
from runtime.errors import InputError
from runtime.images.loading import Array, Image, is_encoded, load_array, load_mask, view_mask, view_pixels

DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def preprocess_image(image: Image, mask: Image | None, options: MatcherOptions) -> Frame:
    """Validate the arguments of `Matcher.extract`. A file is decoded, but no pixel of an array is read.

    Args:
        image: A host or GPU array in `options.pixel_format`, a path or a PIL image. A file or a PIL image defines its
            own format, except that one with a single channel is demosaiced under a Bayer `pixel_format`.
        mask: An image of the same size that is zero where no keypoint may lie, or None.
        options: Provides `pixel_format`, `input_range` and `max_side`.

    Raises:
        InputError: `image` or `mask` is unreadable, has an invalid shape or dtype, or is too large.
    """
    array = _load_any_array(image, "image")
    pixel_format = options.pixel_format
    if is_encoded(image) and not (pixel_format.startswith("bayer") and len(array.shape) == 2):
        pixel_format = "bgr"
    pixels, pixel_format = view_pixels(array, pixel_format, "image")
    height, width = pixels.shape[:2]
    shape = compute_downscaled_shape(pixels.shape, options.max_side)
    if max(shape) > MAX_FRAME_SIDE:
        raise InputError(f"a {width}x{height} image requires a max_side of at most {MAX_FRAME_SIDE}")
    mask_pixels = None if mask is None else _preprocess_mask(mask, width, height)
    return Frame(pixels, pixel_format, mask_pixels, options.input_range, shape)


def _preprocess_mask(mask: Image, width: int, height: int) -> Array:
    pixels = load_mask(mask) if is_encoded(mask) else view_mask(_load_any_array(mask, "mask"))
    if pixels.shape[:2] != (height, width):
        raise InputError(f"the mask is {pixels.shape[1]}x{pixels.shape[0]}, but the image is {width}x{height}")
    return pixels


def _load_any_array(image: Any, argument_name: str) -> Array:
    is_dlpack_on_gpu = hasattr(image, "__dlpack_device__") and image.__dlpack_device__()[0] in DLPACK_CUDA_DEVICE_TYPES
    if not is_dlpack_on_gpu and not hasattr(image, "__cuda_array_interface__"):
        return load_array(image, argument_name)
    from runtime.backends.gpu import wrap_device_array

    return wrap_device_array(image)
