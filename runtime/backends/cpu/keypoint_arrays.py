"""The output arrays of kernels that write features."""

from typing import Any

import numpy as np


def allocate_keypoint_arrays(count: int, dimension: int) -> dict[str, Any]:
    """Return the uninitialized per-keypoint fields of `Features`, by name, for descriptors of `dimension` elements."""
    return {
        "keypoints": np.empty((count, 2), np.float32),
        "scores": np.empty(count, np.float32),
        "descriptors": np.empty((count, dimension), np.float32),
        "sizes": np.empty(count, np.float32),
        "angles": np.empty(count, np.float32),
    }
