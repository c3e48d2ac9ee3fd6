"""The relative pose of two calibrated cameras, with a choice between rotation, plane and general motion.

An essential matrix is degenerate without parallax, and has two solutions on a plane. So a homography is fitted too,
and the hypotheses of both are compared by their inliers: the matches that satisfy the epipolar constraint with a point
in front of both cameras. Points here are normalized: they lie on the plane z = 1, and so do thresholds.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from runtime.core.geometry.epipolar import compute_essential_matrix, compute_sampson_errors, refine_pose
from runtime.core.geometry.transforms import to_homogeneous, to_unit_vectors

CONFIDENCE = 0.9999
MAX_ITERATIONS = 10_000
MAX_HOMOGRAPHY_ITERATIONS = 200  # only a plane with most of the matches matters
TOLERANCE_IN_SIGMAS = 5  # of the noise that the essential matrix leaves
TOLERANCE_RANGE = (0.5, 3.0)  # multiples of the caller's threshold
ROTATION_MIN_INLIER_RATIO = 0.75  # a pure rotation is chosen if it has this fraction of the essential matrix's inliers
PLANE_MIN_INLIER_RATIO = 0.8  # the scene is planar if a homography has this fraction
SIGN_TEST_SIGMAS = 2.0
SAME_POSE_MAX_DEGREES = 10


class Motion(NamedTuple):
    """One hypothesis, with x1 = rotation @ x0 + s * translation."""

    rotation: np.ndarray
    translation: np.ndarray
    inliers: np.ndarray


def select_motion(points0: np.ndarray, points1: np.ndarray, threshold: float) -> Motion | None:
    """Return the motion that explains (M, 2) normalized points, or None if there is none or there are two."""
    rays0 = to_homogeneous(points0)
    rays1 = to_homogeneous(points1)
    essential, _ = cv2.findEssentialMat(
        points0, points1, np.eye(3), cv2.USAC_ACCURATE, CONFIDENCE, threshold, MAX_ITERATIONS
    )
    has_essential = essential is not None and essential.shape == (3, 3) and np.isfinite(essential).all()
    epipolar_errors = compute_sampson_errors(essential, rays0, rays1) if has_essential else np.full(len(rays0), np.inf)
    tolerance = _estimate_transfer_tolerance(epipolar_errors, threshold)
    epipolar_count = np.count_nonzero(math.sqrt(2) * epipolar_errors < tolerance)

    homography, plane_mask = cv2.findHomography(
        points0, points1, cv2.RANSAC, tolerance, None, MAX_HOMOGRAPHY_ITERATIONS, CONFIDENCE
    )
    plane_poses = []
    is_planar = False
    if homography is not None:
        rotation, rotation_errors = _fit_rotation(rays0, rays1, plane_mask.ravel() != 0, tolerance)
        if np.count_nonzero(rotation_errors < tolerance) >= ROTATION_MIN_INLIER_RATIO * epipolar_count:
            return Motion(rotation, np.zeros(3), rotation_errors < max(tolerance, math.sqrt(2) * threshold))
        is_planar = bool(np.count_nonzero(plane_mask) >= PLANE_MIN_INLIER_RATIO * epipolar_count)
        _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
        plane_poses = list(zip(rotations, translations, strict=True))

    general_poses = _decompose_essential_matrix(essential) if has_essential else []
    # Of an essential matrix's poses one can be correct, and of a homography's two.
    motions = _rank_motions(general_poses, rays0, rays1, threshold)[:1]
    motions += _rank_motions(plane_poses, rays0, rays1, threshold)[: 2 if is_planar else 1]
    refined_poses = [
        refine_pose(motion.rotation, motion.translation, rays0[motion.inliers], rays1[motion.inliers], threshold / 2)
        for motion in motions
    ]
    motions = _rank_motions(refined_poses, rays0, rays1, threshold)
    if not motions or (is_planar and _is_ambiguous(motions)):
        return None
    return motions[0]


def _decompose_essential_matrix(essential: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    *rotations, direction = cv2.decomposeEssentialMat(essential)
    return [(rotation, sign * direction) for rotation in rotations for sign in (1, -1)]


def _estimate_transfer_tolerance(epipolar_errors: np.ndarray, threshold: float) -> float:
    """Return the transfer error below which a match shows no parallax, given the noise of these matches."""
    inlier_errors = epipolar_errors[epipolar_errors < 2 * threshold]
    # The 80th percentile of a half-normal distribution is 1.28 sigma. A median would ignore the tail of real errors.
    sigma = np.percentile(inlier_errors, 80) / 1.28 if len(inlier_errors) else threshold / TOLERANCE_IN_SIGMAS
    return float(np.clip(TOLERANCE_IN_SIGMAS * sigma, TOLERANCE_RANGE[0] * threshold, TOLERANCE_RANGE[1] * threshold))


def _fit_rotation(
    rays0: np.ndarray, rays1: np.ndarray, inliers: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares rotation of `inliers` (Kabsch), fitted again to its own inliers, and every error."""
    bearings0 = to_unit_vectors(rays0)
    bearings1 = to_unit_vectors(rays1)
    for _ in range(2):
        u, _, vt = np.linalg.svd(bearings1[inliers].T @ bearings0[inliers])
        rotation = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
        rotated = rays0 @ rotation.T
        errors = np.linalg.norm(rotated[:, :2] / np.maximum(rotated[:, 2:], 1e-12) - rays1[:, :2], axis=1)
        inliers = errors < tolerance
    return rotation, errors


def _rank_motions(
    poses: list[tuple[np.ndarray, np.ndarray]], rays0: np.ndarray, rays1: np.ndarray, threshold: float
) -> list[Motion]:
    """Return the (rotation, translation) `poses` with their inliers, by descending inlier count."""
    motions = []
    bearings0 = to_unit_vectors(rays0)
    bearings1 = to_unit_vectors(rays1)
    for rotation, translation in poses:
        if not np.isfinite(rotation).all() or not np.linalg.norm(translation) > 0:
            continue
        direction = to_unit_vectors(translation.ravel())
        errors = compute_sampson_errors(compute_essential_matrix(rotation, direction), rays0, rays1)
        is_in_front = _is_in_front(bearings0 @ rotation.T, bearings1, direction, threshold)
        motions.append(Motion(rotation, direction, (errors < threshold) & is_in_front))
    return sorted(motions, key=lambda motion: -motion.inliers.sum())


def _is_in_front(bearings0: np.ndarray, bearings1: np.ndarray, translation: np.ndarray, threshold: float) -> np.ndarray:
    """Return whether depth1 * bearings1 = depth0 * bearings0 + translation has positive depths, or infinite ones."""
    cosines = (bearings0 * bearings1).sum(1)
    projections0 = bearings0 @ translation
    projections1 = bearings1 @ translation
    has_positive_depths = (cosines * projections1 > projections0) & (projections1 > cosines * projections0)
    return has_positive_depths | (cosines > math.cos(min(threshold, math.pi)))


def _dominates(motion: Motion, other: Motion) -> bool:
    """Return whether `motion` has significantly more inliers than `other`, by a sign test on the disputed matches."""
    win_count = np.count_nonzero(motion.inliers & ~other.inliers)
    loss_count = np.count_nonzero(other.inliers & ~motion.inliers)
    return bool(win_count - loss_count > SIGN_TEST_SIGMAS * math.sqrt(win_count + loss_count))


def _is_ambiguous(motions: list[Motion]) -> bool:
    """Return whether a different pose has about as many inliers as the first of `motions`."""
    best, *others = motions
    min_cosine = math.cos(math.radians(SAME_POSE_MAX_DEGREES))
    for other in others:
        rotation_cosine = (np.trace(best.rotation.T @ other.rotation) - 1) / 2
        is_same_pose = min(rotation_cosine, best.translation @ other.translation) > min_cosine
        if not is_same_pose and not _dominates(best, other):
            return True
    return False
