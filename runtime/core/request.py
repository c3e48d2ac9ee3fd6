"""The options of one match, as the backends and the reference receive them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SearchWindow:
    """The rectangle of image 1 in which each keypoint of image 0 may match. A refined point stays inside it too."""

    centers: np.ndarray  # (N, 2) float32, finite
    half_sizes: np.ndarray  # (N, 2) float32, positive: the maximum |dx| and |dy| from the center


@dataclass(frozen=True)
class MatchRequest:
    """The options of one call to `Backend.match`. The thresholds are in the bundle's `MatchingConfig`."""

    window: SearchWindow | None = None  # also disables the guided search and the retry with tilted patterns
    upright: bool = False  # assume that the images are not rotated against each other
    ratio: float | None = None  # use a plain ratio test, with no consensus, guided search or refinement
    verify: bool = True  # run the verifier, if the model has one and both feature sets have a frame
    refine: bool = True  # refine `points1`, if the model uses guided matching and both feature sets have a frame
