"""Search windows, from the arguments of `Matcher.match` and `Matcher.match_stereo`."""

import numpy as np
from numpy.typing import ArrayLike

from runtime.core.features import Features
from runtime.core.request import SearchWindow
from runtime.core.validation import validate_finite_array, validate_points, validate_positive
from runtime.errors import InputError


def create_guess_window(
    features0: Features, features1: Features, guess: ArrayLike | None, radius: ArrayLike | None
) -> SearchWindow | None:
    """Return a square of `radius` around each keypoint's `guess`, or None if `radius` is None.

    Without `guess` it is centered on the keypoint. The window of a keypoint whose guess is NaN is the whole of image 1.
    """
    if radius is None:
        if guess is not None:
            raise InputError("guess requires radius, but radius is None")
        return None
    count = len(features0)
    radii = validate_finite_array("radius", radius)
    if radii.shape not in ((), (count,)):
        raise InputError(f"radius must be a number or have shape ({count},), one per keypoint, got {radii.shape}")
    if (radii <= 0).any():
        raise InputError(f"radius must be positive, got {radii.min()}")
    half_sizes = np.empty((count, 2), np.float32)
    half_sizes[:] = radii[..., None]
    if guess is None:
        return SearchWindow(features0.keypoints, half_sizes)

    centers = validate_points("guess", guess, allow_nan=True)
    if len(centers) != count:
        raise InputError(f"guess has {len(centers)} points, expected one for each of the {count} keypoints")
    has_no_guess = np.isnan(centers).any(1)
    image_size = np.array(features1.image_size, np.float32)
    centers[has_no_guess] = (image_size - 1) / 2
    half_sizes[has_no_guess] = image_size / 2
    return SearchWindow(centers, half_sizes)


def create_stereo_window(left_features: Features, max_disparity: float | None, tolerance: float) -> SearchWindow:
    """Return each left keypoint's row segment for disparities from 0 to `max_disparity`, widened by `tolerance`."""
    tolerance = validate_positive("tolerance", tolerance)
    if max_disparity is None:
        max_disparity = left_features.image_size[0]
    half_disparity = validate_positive("max_disparity", max_disparity) / 2
    centers = left_features.keypoints - np.array([half_disparity, 0], np.float32)
    return SearchWindow(centers, np.full_like(centers, (half_disparity + tolerance, tolerance)))
