"""The pose of a camera in a map, from 2D-3D correspondences."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from runtime.core.geometry.camera import Camera
from runtime.core.geometry.relative_pose import CONFIDENCE, MAX_ITERATIONS
from runtime.core.geometry.results import AbsolutePose
from runtime.core.geometry.significance import compute_log_false_alarms, count_occupied_cells
from runtime.core.validation import validate_finite_array, validate_points, validate_positive
from runtime.errors import InputError

SAMPLE_SIZE = 3
MIN_POINT_COUNT = 4  # three points have up to four solutions
MIN_INLIER_COUNT = 6
MAX_FALSE_ALARMS = 1e-3
REFINEMENT_COUNT = 2
MIN_SINGULAR_VALUE_RATIO = 1e-3  # inliers below this are collinear, and leave a rotation about their line free


def estimate_absolute_pose(
    points2d: ArrayLike, points3d: ArrayLike, camera: Camera | ArrayLike, threshold: float = 3.0
) -> AbsolutePose | None:
    """Estimate the pose of a camera from the pixels at which it sees known points.

    Args:
        points2d: (N, 2) pixels.
        points3d: The (N, 3) corresponding points in the map's coordinates.
        camera: A `Camera`, or a 3x3 intrinsic matrix.
        threshold: The maximum reprojection error of an inlier, in pixels.

    Returns:
        The pose with x_camera = rotation @ x_world + translation. It is None if there are fewer than 6 inliers, if
        they are collinear, or if chance could explain them.

    Raises:
        InputError: there are fewer than 4 points, or an argument has an invalid shape or value.
    """
    camera = Camera.from_intrinsics(camera)
    threshold = validate_positive("threshold", threshold)
    pixels = validate_points("points2d", points2d)
    points = validate_finite_array("points3d", points3d, float)
    if len(pixels) < MIN_POINT_COUNT:
        raise InputError(f"estimate_absolute_pose requires at least {MIN_POINT_COUNT} points, got {len(pixels)}")
    if points.shape not in ((len(pixels), 3), (len(pixels), 1, 3)):
        raise InputError(f"points3d must have shape ({len(pixels)}, 3), one row per points2d, got {points.shape}")

    # OpenCV's RANSAC computes in float32, which cannot hold a map in geographic coordinates.
    origin = np.median(points.reshape(-1, 3), axis=0)
    points = points.reshape(-1, 3) - origin
    rays = camera.undistort_points(pixels)
    is_valid = np.isfinite(rays[:, 0])
    if is_valid.sum() < MIN_INLIER_COUNT:
        return None
    try:
        is_solved, rotation_vector, translation, _ = cv2.solvePnPRansac(
            points[is_valid],
            rays[is_valid],
            np.eye(3),
            None,
            iterationsCount=MAX_ITERATIONS,
            reprojectionError=threshold / camera.focal_length,
            confidence=CONFIDENCE,
            flags=cv2.SOLVEPNP_SQPNP,
        )
    except cv2.error:  # SQPnP fails an assertion on degenerate points
        return None
    if not is_solved:
        return None

    def find_inliers() -> np.ndarray:
        projected = camera.project_points(points @ cv2.Rodrigues(rotation_vector)[0].T + translation.ravel())
        return is_valid & (np.linalg.norm(projected - pixels, axis=1) < threshold)

    inliers = find_inliers()
    for _ in range(REFINEMENT_COUNT):
        if inliers.sum() < MIN_INLIER_COUNT:
            return None
        rotation_vector, translation = cv2.solvePnPRefineLM(
            points[inliers], rays[inliers], np.eye(3), np.zeros(4), rotation_vector, translation
        )
        inliers = find_inliers()
    if not _is_significant(pixels, inliers, threshold) or _is_collinear(points[inliers]):
        return None
    rotation = cv2.Rodrigues(rotation_vector)[0]
    return AbsolutePose(rotation, translation.ravel() - rotation @ origin, inliers)


def _is_significant(pixels: np.ndarray, inliers: np.ndarray, threshold: float) -> bool:
    inlier_count = count_occupied_cells(pixels[inliers], 2 * threshold)
    if inlier_count < MIN_INLIER_COUNT:
        return False
    inlier_probability = math.pi * threshold**2 / max(float(np.ptp(pixels, axis=0).prod()), 1)
    return compute_log_false_alarms(len(pixels), inlier_count, SAMPLE_SIZE, inlier_probability) < math.log(
        MAX_FALSE_ALARMS
    )


def _is_collinear(points: np.ndarray) -> bool:
    singular_values = np.linalg.svd(points - points.mean(0), compute_uv=False)
    return bool(singular_values[1] <= MIN_SINGULAR_VALUE_RATIO * singular_values[0])
