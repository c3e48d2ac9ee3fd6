"""The result of `Matcher.match`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import ArrayLike

from runtime.core.geometry import Camera, Fit, Pose
from runtime.core.geometry.overlay import KeypointLayout, find_overlay_matches
from runtime.core.geometry.two_view import estimate_fundamental, estimate_homography, estimate_relative_pose
from runtime.core.validation import validate_positive

# A guided match agrees with the matches that predicted it, so one of low similarity is no evidence for a model.
SIMILAR_MIN_SCORE = 0.45
MIN_SIMILAR_COUNT = 6

FitType = TypeVar("FitType", bound=Fit)


@dataclass(frozen=True, eq=False, repr=False)
class Matches:
    """Pairs of keypoints that show the same point, in the order of the keypoints of image 0.

    Each estimator ignores the matches of `is_overlay`, and returns None if chance could explain its model.
    Thresholds are in the pixels of the caller's images.
    """

    points0: np.ndarray  # (M, 2) float32, in image 0
    points1: np.ndarray  # (M, 2) float32, in image 1
    indices: np.ndarray  # (M, 2) int64, into the keypoints of each image
    scores: np.ndarray  # (M,) float32 cosines
    roll: float = 0.0  # the rotation from image 0 to image 1, in degrees from x towards y; a multiple of one sector
    layout: KeypointLayout | None = None  # for `is_overlay`; None if a side's keypoints share no image

    @classmethod
    def empty(cls) -> "Matches":
        """Return no matches, with the usual dtypes."""
        points = np.empty((0, 2), np.float32)
        return cls(points, points.copy(), np.empty((0, 2), np.int64), np.empty(0, np.float32))

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"Matches({len(self)})"

    @cached_property
    def is_overlay(self) -> np.ndarray:
        """(M,) bool: the matches on a static overlay, such as a timestamp, a logo or the border of a lens."""
        if self.layout is None:
            return np.zeros(len(self), bool)
        return find_overlay_matches(self.points0, self.points1, self.scores, self.layout)

    def homography(self, threshold: float = 3.0) -> Fit | None:
        """Return the homography from `points0` to `points1`, or None. `threshold` bounds the transfer error."""
        return self._estimate(estimate_homography, threshold)

    def fundamental(self, threshold: float = 1.0) -> Fit | None:
        """Return the fundamental matrix F with x1' F x0 = 0, or None. `threshold` bounds the Sampson distance."""
        return self._estimate(estimate_fundamental, threshold)

    def pose(
        self,
        K0: Camera | ArrayLike,
        K1: Camera | ArrayLike,
        threshold: float = 1.0,
        *,
        distortion0: ArrayLike | None = None,
        distortion1: ArrayLike | None = None,
    ) -> Pose | None:
        """Estimate the motion from camera 0 to camera 1.

        Args:
            K0, K1: Each a `Camera`, or the 3x3 intrinsic matrix of a pinhole camera.
            threshold: The maximum Sampson distance of an inlier.
            distortion0, distortion1: With a matrix, OpenCV's pinhole coefficients (k1, k2, p1, p2[, k3, ...]).

        Returns:
            The pose, whose translation is zeros if the matches have no parallax. It is None if they support no pose,
            or if the scene is a plane and both of its solutions are possible.

        Raises:
            InputError: an argument has an invalid shape or value.
        """
        camera0 = Camera.from_intrinsics(K0, distortion0, suffix="0")
        camera1 = Camera.from_intrinsics(K1, distortion1, suffix="1")
        return self._estimate(partial(estimate_relative_pose, camera0=camera0, camera1=camera1), threshold)

    def to_cv_matches(self) -> tuple[cv2.DMatch, ...]:
        """Return the matches as `cv2.DMatch`: image 0 is the query, and `distance` is the descriptors' L2 distance."""
        distances = np.sqrt(np.maximum(2 - 2 * self.scores, 0))
        query_indices, train_indices = self.indices.T.tolist()
        return tuple(map(cv2.DMatch, query_indices, train_indices, [0] * len(self), distances.tolist()))

    def _estimate(self, estimator: Callable[..., FitType | None], threshold: float) -> FitType | None:
        threshold = validate_positive("threshold", threshold)
        is_scene = ~self.is_overlay
        fit = estimator(self.points0[is_scene], self.points1[is_scene], threshold=threshold)
        if fit is None or np.count_nonzero(self.scores[is_scene][fit.inliers] > SIMILAR_MIN_SCORE) < MIN_SIMILAR_COUNT:
            return None
        inliers = is_scene.copy()
        inliers[is_scene] = fit.inliers
        return replace(fit, inliers=inliers)
