"""Training photos, decoded on first use."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from runtime import images
from runtime.core.geometry import get_resize_matrix

MAX_PHOTO_SIDE_PX = 800  # so that a small view of a large photo contains structure
MAX_CACHED_PHOTOS = 1024


@dataclass(frozen=True)
class PhotoCollection:
    """Single images, from which view pairs are synthesized.

    Attributes:
        paths: The image files.
    """

    paths: list[Path]

    def sample_photo(self, rng: Generator) -> np.ndarray:
        """Return a photo that `rng` selects, as (H, W, 3) uint8 BGR."""
        return load_photo(self.paths[rng.integers(len(self.paths))])[0]


@lru_cache(maxsize=MAX_CACHED_PHOTOS)
def load_photo(path: Path, max_side: int = MAX_PHOTO_SIDE_PX) -> tuple[np.ndarray, np.ndarray]:
    """Decode and downscale an image.

    Args:
        path: The file.
        max_side: The maximum width and height of the result, in pixels.

    Returns:
        The (H, W, 3) uint8 BGR pixels, and the 3x3 homography from the file's coordinates to theirs.

    Raises:
        InputError: the file is unreadable.
    """
    original = images.to_uint8(images.read_image(path))
    downscaled = images.downscale_image(original, max_side)
    bgr = downscaled if downscaled.ndim == 3 else cv2.cvtColor(downscaled, cv2.COLOR_GRAY2BGR)
    return bgr, get_resize_matrix(original.shape[1::-1], downscaled.shape[1::-1])
