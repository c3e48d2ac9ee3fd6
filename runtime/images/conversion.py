"""Conversion of images to uint8 gray on the host. It is the reference for the GPU's kernels."""

import logging

import cv2
import numpy as np

from runtime.core.constants import BACKGROUND_GRAY
from runtime.core.frame import Frame, compute_downscaled_shape
from runtime.errors import InputError
from runtime.images.intensity import estimate_intensity_range
from runtime.images.loading import Array, Image, load_array, view_pixels

logger = logging.getLogger(__name__)

FLOAT32_MAX = float(np.finfo(np.float32).max)
COLOR_CONVERSIONS = {"bgr": cv2.COLOR_BGR2GRAY, "rgb": cv2.COLOR_RGB2GRAY}
BAYER_CONVERSIONS = {
    "bayer_rggb": cv2.COLOR_BayerRGGB2GRAY,
    "bayer_bggr": cv2.COLOR_BayerBGGR2GRAY,
    "bayer_grbg": cv2.COLOR_BayerGRBG2GRAY,
    "bayer_gbrg": cv2.COLOR_BayerGBRG2GRAY,
}


def convert_frame(frame: Frame) -> tuple[np.ndarray, np.ndarray | None]:
    """Convert `frame` to the input of the detector. A GPU array is downloaded.

    Returns:
        The uint8 gray image of `frame.shape`, which may be a strided view of the caller's array, and the bool mask of
        the pixels on which a keypoint may lie, or None for all.

    Raises:
        InputError: a pixel that is neither masked nor transparent is NaN or infinite.
    """
    pixels = np.asarray(frame.pixels)
    mask = None if frame.mask is None else convert_mask(frame.mask)
    opacity = _get_opacity(pixels)
    if opacity is not None:
        mask = opacity > 0 if mask is None else mask & (opacity > 0)

    gray = _convert_dtype(pixels)
    if gray.ndim == 3:
        gray = cv2.cvtColor(gray, COLOR_CONVERSIONS[frame.pixel_format])
    if gray.dtype != np.uint8:
        gray = _validate_finite(gray, mask)
        gray = _scale_to_uint8(gray, frame.input_range or estimate_intensity_range(gray, mask))
    if frame.pixel_format in BAYER_CONVERSIONS:
        gray = cv2.cvtColor(gray, BAYER_CONVERSIONS[frame.pixel_format])
    if opacity is not None:
        gray = cv2.blendLinear(gray, np.full_like(gray, BACKGROUND_GRAY), opacity, 1 - opacity)

    if gray.shape != frame.shape:
        gray = cv2.resize(gray, frame.shape[::-1], interpolation=cv2.INTER_AREA)
        if mask is not None:
            mask = cv2.resize((~mask).astype(np.float32), frame.shape[::-1], interpolation=cv2.INTER_AREA) == 0
    return gray, mask


def convert_mask(mask: Array) -> np.ndarray:
    """Return a `Frame.mask` as an (H, W) bool array that is True where a keypoint may lie."""
    is_nonzero = np.asarray(mask) != 0
    return is_nonzero if is_nonzero.ndim == 2 else is_nonzero[..., 0] | is_nonzero[..., 1] | is_nonzero[..., 2]


def to_grey(image: Image, input_range: tuple[float, float] | None = None) -> np.ndarray:
    """Return `image` as the (H, W) uint8 array that a `Matcher` computes from it, at its full resolution.

    Args:
        image: A gray, BGR or BGRA array on the host, a path or a PIL image.
        input_range: The values that map to 0 and 255 unless `image` is uint8. None estimates them.

    Raises:
        InputError: `image` is unreadable or invalid.
    """
    pixels, pixel_format = view_pixels(load_array(image, "image"), "bgr", "image")
    height, width = pixels.shape[:2]
    return convert_frame(Frame(pixels, pixel_format, None, input_range, (height, width)))[0]


def to_uint8(pixels: np.ndarray, input_range: tuple[float, float] | None = None) -> np.ndarray:
    """Return gray, BGR or BGRA `pixels` as uint8 gray or BGR, scaled and composited as in `to_grey`.

    Pixels that are NaN or infinite do not affect the estimated range.
    """
    opacity = _get_opacity(pixels)
    image = _convert_dtype(pixels[..., :3] if pixels.ndim == 3 else pixels)
    if image.dtype != np.uint8:
        luma = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        mask = np.isfinite(luma) if opacity is None else np.isfinite(luma) & (opacity > 0)
        finite_image = np.nan_to_num(image, nan=-FLOAT32_MAX)
        image = _scale_to_uint8(finite_image, input_range or estimate_intensity_range(luma, mask))
    if opacity is not None:
        image = cv2.blendLinear(image, np.full(image.shape, BACKGROUND_GRAY, np.uint8), opacity, 1 - opacity)
    return image


def downscale_image(pixels: np.ndarray, max_side: int | None) -> np.ndarray:
    """Return `pixels` with a long side of at most `max_side`, by area averaging. None keeps the size."""
    shape = compute_downscaled_shape(pixels.shape, max_side)
    return pixels if shape == pixels.shape[:2] else cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)


def _get_opacity(pixels: np.ndarray) -> np.ndarray | None:
    """Return the alpha channel as (H, W) float32 in [0, 1], or None if the image is opaque."""
    if pixels.shape[2:] != (4,):
        return None
    opaque_value = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype.name == "uint16" else 255
    alpha = cv2.extractChannel(pixels, 3) if pixels.dtype == np.uint8 else pixels[..., 3]
    if alpha.min() >= opaque_value:
        return None
    if not alpha.any():
        logger.warning("the image is fully transparent; if its fourth channel is padding, pass image[..., :3]")
    return np.fmin(np.fmax(alpha / np.float32(opaque_value), 0), 1).astype(np.float32, copy=False)


def _convert_dtype(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` as uint8, uint16 or float32, the types of `cv2.cvtColor`. Finite values stay finite."""
    if pixels.dtype in (np.uint8, np.uint16, np.float32):
        return pixels
    with np.errstate(over="ignore"):
        converted = pixels.astype(np.float32)
    is_infinite = np.isinf(converted)
    if is_infinite.any():
        np.clip(converted, -FLOAT32_MAX, FLOAT32_MAX, out=converted, where=np.isfinite(pixels))
    return converted


def _validate_finite(luma: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return `luma` with its masked NaN and infinite values replaced by one that maps to 0."""
    if luma.dtype.kind != "f":
        return luma
    is_finite = np.isfinite(luma)
    if is_finite.all():
        return luma
    if mask is None or (mask & ~is_finite).any():
        raise InputError("the image contains NaN or infinity; exclude those pixels with a mask")
    return np.where(is_finite, luma, np.float32(-FLOAT32_MAX))


def _scale_to_uint8(values: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    low, high = value_range
    with np.errstate(over="ignore"):
        scaled = np.subtract(values, low, dtype=np.float32)
    np.clip(scaled, 0, min(high - low, FLOAT32_MAX), out=scaled)
    return cv2.convertScaleAbs(scaled, alpha=min(255 / (high - low), FLOAT32_MAX))
