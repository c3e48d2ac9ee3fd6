"""The results of the estimators."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Fit:
    """A two-view model, and the matches that support it."""

    matrix: np.ndarray  # (3, 3) float64
    inliers: np.ndarray  # (M,) bool, one per match


@dataclass(frozen=True, eq=False)
class Pose(Fit):
    """A relative pose: x1 = rotation @ x0 + s * translation, for an unknown s > 0. `matrix` is the essential matrix."""

    rotation: np.ndarray  # (3, 3)
    translation: np.ndarray  # (3,) of unit length, or zeros if the matches have no parallax


@dataclass(frozen=True, eq=False)
class AbsolutePose:
    """A camera's pose in a map: x_camera = rotation @ x_world + translation."""

    rotation: np.ndarray  # (3, 3)
    translation: np.ndarray  # (3,) in the units of the map
    inliers: np.ndarray  # (N,) bool, one per correspondence
