"""Conversion of ROS image messages to gray, BGR or BGRA arrays."""

import re
from typing import Any

import cv2
import numpy as np

from runtime.core.frame import validate_image_size
from runtime.errors import InputError
from runtime.images.conversion import BAYER_CONVERSIONS
from runtime.images.reading import decode_image

NAMED_ENCODING = re.compile(r"(mono|bgra?|rgba?|bayer_[rgb]{4})(8|16)")
GENERIC_ENCODING = re.compile(r"(8|16|32|64)([USF])C([134])")  # OpenCV's type names, such as 32FC1
GENERIC_KINDS = {"U": "u", "S": "i", "F": "f"}
# The channel count and the luma's channel. Planar formats start with their luma plane.
YUV_ENCODINGS = {
    "yuv422": (2, 1),
    "uyvy": (2, 1),
    "yuv422_yuy2": (2, 0),
    "yuyv": (2, 0),
    "nv12": (1, 0),
    "nv21": (1, 0),
}
RGB_CONVERSIONS = {"rgb": cv2.COLOR_RGB2BGR, "rgba": cv2.COLOR_RGBA2BGRA}


def decode_raw_image(message: Any, name: str) -> np.ndarray:
    """Return the pixels of a `sensor_msgs/Image`. YUV and Bayer images become gray. An `InputError` contains `name`."""
    encoding = message.encoding
    if encoding in YUV_ENCODINGS:
        channel_count, luma_channel = YUV_ENCODINGS[encoding]
        return _view_pixels(message, "u1", channel_count, name)[..., luma_channel]
    if match := NAMED_ENCODING.fullmatch(encoding):
        layout = match[1]
        channel_count = len(layout) if layout.startswith(("bgr", "rgb")) else 1
        pixels = _view_pixels(message, f"u{int(match[2]) // 8}", channel_count, name)
        conversion = (RGB_CONVERSIONS | BAYER_CONVERSIONS).get(layout)
        if conversion is not None:
            return cv2.cvtColor(pixels, conversion)
    elif match := GENERIC_ENCODING.fullmatch(encoding):
        pixels = _view_pixels(message, f"{GENERIC_KINDS[match[2]]}{int(match[1]) // 8}", int(match[3]), name)
    else:
        raise InputError(f"{name} has the unsupported encoding '{encoding}'")
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def decode_compressed_image(message: Any, name: str) -> np.ndarray:
    """Return the pixels of a `sensor_msgs/CompressedImage`. An `InputError` contains `name`."""
    pixels = decode_image(message.data.tobytes(), f"{name} (format '{message.format}')")
    source_encoding = NAMED_ENCODING.match(message.format)  # as in "bayer_rggb8; png compressed"
    if source_encoding and source_encoding[1] in BAYER_CONVERSIONS and pixels.ndim == 2:
        return cv2.cvtColor(pixels, BAYER_CONVERSIONS[source_encoding[1]])
    return pixels


def _view_pixels(message: Any, type_code: str, channel_count: int, name: str) -> np.ndarray:
    """Return the message's data as (H, W, `channel_count`) in native byte order, without its row padding."""
    validate_image_size(message.width, message.height, name)
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
    pixel_bytes = channel_count * dtype.itemsize
    if not 0 < message.width * pixel_bytes <= message.step or not 0 < message.height * message.step <= len(
        message.data
    ):
        raise InputError(
            f"{name} is corrupt: {len(message.data)} bytes with a step of {message.step} "
            f"cannot be {message.width}x{message.height} {message.encoding}"
        )
    shape = message.height, message.width, channel_count
    pixels = np.ndarray(shape, dtype, message.data, strides=(message.step, pixel_bytes, dtype.itemsize))
    return np.require(pixels, type_code, ["ALIGNED"])
