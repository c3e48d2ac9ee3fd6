"""Two-view models from (M, 2) matched points. Each estimator returns None if chance could explain its model."""

import math

import cv2
import numpy as np

from runtime.core.geometry.camera import Camera
from runtime.core.geometry.epipolar import compute_essential_matrix
from runtime.core.geometry.relative_pose import CONFIDENCE, MAX_ITERATIONS, TOLERANCE_RANGE, select_motion
from runtime.core.geometry.results import Fit, Pose
from runtime.core.geometry.significance import compute_log_false_alarms, count_occupied_cells, is_hollow
from runtime.core.geometry.transforms import warp_points

HOMOGRAPHY_SAMPLE_SIZE = 4
ESSENTIAL_SAMPLE_SIZE = 5
FUNDAMENTAL_SAMPLE_SIZE = 7
MIN_SUPPORT_COUNT = 8  # independent inliers beyond the minimal sample
CORRELATION_CELL_PX = 16  # keypoints in one cell share most of their patch, so their matches count once

# Wrong matches can agree with each other in a small region, but not to a fraction of a pixel.
PRECISE_MAX_ERROR_PX = 1.0
PRECISE_CELL_PX = 4
MIN_PRECISE_COUNT = 15
MIN_PRECISE_FRACTION = 0.6  # of all matches


def estimate_homography(points0: np.ndarray, points1: np.ndarray, threshold: float) -> Fit | None:
    """Return the homography whose inliers have a transfer error below `threshold` px."""
    if len(points0) < HOMOGRAPHY_SAMPLE_SIZE + MIN_SUPPORT_COUNT:
        return None
    matrix, mask = cv2.findHomography(points0, points1, cv2.USAC_MAGSAC, threshold, None, MAX_ITERATIONS, CONFIDENCE)
    if matrix is None:
        return None
    inliers = mask.ravel() != 0
    is_significant = _is_significant(points0, points1, inliers, HOMOGRAPHY_SAMPLE_SIZE, math.pi * threshold**2)
    return Fit(matrix, inliers) if is_significant or _is_precise(points0, points1, matrix) else None


def estimate_fundamental(points0: np.ndarray, points1: np.ndarray, threshold: float) -> Fit | None:
    """Return the fundamental matrix whose inliers have a Sampson distance below `threshold` px."""
    if len(points0) < FUNDAMENTAL_SAMPLE_SIZE + MIN_SUPPORT_COUNT:
        return None
    try:
        matrix, mask = cv2.findFundamentalMat(
            points0, points1, cv2.USAC_ACCURATE, threshold, CONFIDENCE, MAX_ITERATIONS
        )
    except cv2.error:  # USAC fails an assertion when it finds no model
        return None
    if matrix is None or matrix.shape != (3, 3):
        return None
    inliers = mask.ravel() != 0
    inlier_area = _compute_epipolar_band_area(points1, threshold)
    is_significant = _is_significant(points0, points1, inliers, FUNDAMENTAL_SAMPLE_SIZE, inlier_area)
    return Fit(matrix, inliers) if is_significant else None


def estimate_relative_pose(
    points0: np.ndarray, points1: np.ndarray, camera0: Camera, camera1: Camera, threshold: float
) -> Pose | None:
    """Return the pose whose inliers have a Sampson distance below `threshold` px, if it is unambiguous."""
    normalized0 = camera0.undistort_points(points0)
    normalized1 = camera1.undistort_points(points1)
    is_valid = np.isfinite(normalized0[:, 0] + normalized1[:, 0])
    if np.count_nonzero(is_valid) < ESSENTIAL_SAMPLE_SIZE + MIN_SUPPORT_COUNT:
        return None
    focal_length = (camera0.focal_length + camera1.focal_length) / 2
    motion = select_motion(normalized0[is_valid], normalized1[is_valid], threshold / focal_length)
    if motion is None:
        return None
    inliers = is_valid.copy()
    inliers[is_valid] = motion.inliers
    inlier_area = _compute_epipolar_band_area(points1, threshold)
    if not motion.translation.any():  # a rotation constrains a point to a disk
        inlier_area = math.pi * (TOLERANCE_RANGE[1] * threshold) ** 2
    if not _is_significant(points0, points1, inliers, ESSENTIAL_SAMPLE_SIZE, inlier_area):
        return None
    essential = compute_essential_matrix(motion.rotation, motion.translation)
    return Pose(essential, inliers, motion.rotation, motion.translation)


def _compute_epipolar_band_area(points: np.ndarray, threshold: float) -> float:
    """Return the area within a Sampson distance of `threshold` of a line across the bounding box of `points`."""
    return 2 * math.sqrt(2) * threshold * float(np.hypot(*np.ptp(points, axis=0)))


def _is_significant(
    points0: np.ndarray, points1: np.ndarray, inliers: np.ndarray, sample_size: int, inlier_area: float
) -> bool:
    """Apply the a-contrario test to a model under which a random match is an inlier in `inlier_area` square px."""
    inlier_count = _count_independent_matches(points0[inliers], points1[inliers], CORRELATION_CELL_PX)
    if inlier_count < sample_size + MIN_SUPPORT_COUNT or is_hollow(points0[inliers]):
        return False
    total_count = _count_independent_matches(points0, points1, CORRELATION_CELL_PX)
    inlier_probability = inlier_area / max(float(np.ptp(points1, axis=0).prod()), inlier_area)
    return compute_log_false_alarms(total_count, inlier_count, sample_size, inlier_probability) < 0


def _is_precise(points0: np.ndarray, points1: np.ndarray, homography: np.ndarray) -> bool:
    """Return whether most matches fit `homography` to within a pixel, as those of a small template do."""
    with np.errstate(all="ignore"):
        is_precise = np.linalg.norm(warp_points(points0, homography) - points1, axis=1) < PRECISE_MAX_ERROR_PX
    precise_count = _count_independent_matches(points0[is_precise], points1[is_precise], PRECISE_CELL_PX)
    is_frequent = precise_count >= MIN_PRECISE_COUNT and is_precise.mean() >= MIN_PRECISE_FRACTION
    return bool(is_frequent) and not is_hollow(points0[is_precise])


def _count_independent_matches(points0: np.ndarray, points1: np.ndarray, cell_size: float) -> int:
    return min(count_occupied_cells(points0, cell_size), count_occupied_cells(points1, cell_size))
