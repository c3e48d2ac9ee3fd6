"""The validated input of one extraction, and the mapping between its two pixel grids."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from runtime.errors import InputError

MAX_PIXELS = 100_000_000
MAX_FRAME_SIDE = 16_000  # after downscaling


class DeviceArray(Protocol):
    """An array in GPU memory. Basic indexing returns a view, and `np.asarray` downloads a copy."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any) -> "DeviceArray": ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Frame:
    """An image before conversion: `runtime.images.conversion.convert_frame` defines its uint8 gray pixels.

    The arrays are views of the caller's, with any strides and any boolean, integer or floating-point dtype.
    """

    pixels: np.ndarray | DeviceArray  # (H, W), (H, W, 3) or (H, W, 4). Of a YUV buffer, only the luma
    pixel_format: str  # "gray" or "bayer_*" if `pixels` is (H, W), else "bgr" or "rgb"
    mask: np.ndarray | DeviceArray | None  # (H, W) or (H, W, 3). Keypoints may lie where any channel is nonzero
    input_range: tuple[float, float] | None  # the values that map to 0 and 255 unless `pixels` is uint8
    shape: tuple[int, int]  # (height, width) after downscaling

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the image."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def downscale_factor(self) -> float:
        """Image pixels per frame pixel along the long side; at least 1."""
        return max(self.size) / max(self.shape)

    def to_image_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Map (N, 2) `points` from the downscaled frame to the image."""
        return rescale_points(points, self.shape[::-1], self.size)

    def to_frame_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Map (N, 2) `points` from the image to the downscaled frame."""
        return rescale_points(points, self.size, self.shape[::-1])


def rescale_points(points: np.ndarray, source_size: tuple[int, ...], target_size: tuple[int, ...]) -> np.ndarray:
    """Map (N, 2) `points` between two (width, height) of one image. Pixel centers have integer coordinates."""
    if source_size == target_size:
        return points
    return ((points + 0.5) * np.divide(target_size, source_size) - 0.5).astype(np.float32)


def compute_downscaled_shape(shape: tuple[int, ...], max_side: int | None) -> tuple[int, int]:
    """Return the (height, width) with the aspect ratio of `shape` and a long side of at most `max_side`."""
    height, width = shape[:2]
    long_side = max(height, width)
    if max_side is None or long_side <= max_side:
        return height, width
    height, width = (max((2 * side * max_side + long_side) // (2 * long_side), 1) for side in (height, width))
    return height, width


def validate_image_size(width: int, height: int, name: str) -> None:
    """Raise an `InputError` that starts with `name` if the image exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise InputError(f"{name} is {width}x{height}, above the limit of {MAX_PIXELS // 10**6} megapixels")
