"""Keypoints inside the pipeline, in frame pixels."""

from typing import NamedTuple

import numpy as np


class Keypoints(NamedTuple):
    """N keypoints. Every array is float32."""

    points: np.ndarray  # (N, 2) as (x, y)
    scores: np.ndarray  # (N,)
    scales: np.ndarray  # (N,) the scale factor of the sampling pattern
    angles: np.ndarray  # (N,) its rotation, in radians from x towards y

    @classmethod
    def upright(cls, points: np.ndarray) -> "Keypoints":
        """Return keypoints at `points` with a score of 1, a scale of 1 and an angle of 0."""
        ones = np.ones(len(points), np.float32)
        return cls(points, scores=ones, scales=ones.copy(), angles=np.zeros_like(ones))

    def take(self, indices: np.ndarray | slice) -> "Keypoints":
        """Return the keypoints at `indices`."""
        return Keypoints(*(values[indices] for values in self))


class KeypointLimits(NamedTuple):
    """The number and the distribution of a frame's keypoints."""

    max_keypoints: int
    cell_size: int = 0  # of the grid over which they are spread, in frame pixels; 0 for no spreading


class DetectorMaps(NamedTuple):
    """A detector's outputs for each pixel of a downscaled image, as (H, W) float32."""

    score: np.ndarray
    scale: np.ndarray | None = None  # as `Keypoints.scales`; None if the detector predicts none
    orientation: np.ndarray | None = None  # as `Keypoints.angles`; None if the detector predicts none
