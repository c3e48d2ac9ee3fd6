"""Accuracy metrics. Each is for one image pair, unless it says otherwise."""

import numpy as np

from runtime.core.geometry import Fit, Pose, warp_points

INLIER_THRESHOLD_PX = 3.0
MATCH_SCORE_THRESHOLD_PX = 5.0
EPIPOLAR_THRESHOLD_PX = 2.0
DISTANCE_EPSILON_PX = 1e-3  # integer keypoints are often exactly a threshold apart, which rounding must not decide
MATCH_SCORE_MIN_SIMILARITY = 0.5  # a descriptor distance of 1
MATCH_SCORE_MAX_RATIO = 0.7


def compute_fraction(flags: np.ndarray) -> float:
    """Return the fraction of true `flags`, or 0 if there are none."""
    return float(flags.mean()) if len(flags) else 0.0


def compute_auc(error: float, max_error: float) -> float:
    """Return one pair's term of the area under the cumulative error curve. The AUC is its mean over pairs."""
    return float(np.clip(1 - error / max_error, 0, 1))


def is_correct(
    points0: np.ndarray, points1: np.ndarray, homography: np.ndarray, threshold: float = INLIER_THRESHOLD_PX
) -> np.ndarray:
    """Return whether `homography` maps each of `points0` to within `threshold` px of its point in `points1`."""
    return np.linalg.norm(warp_points(points0, homography) - points1, axis=1) < threshold


def is_in_bounds(points: np.ndarray, homography: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return whether `homography` maps each of `points` into an image of `shape`, (height, width)."""
    warped = warp_points(points, homography)
    return ((warped >= 0) & (warped <= np.array(shape[::-1]) - 1)).all(1)


def is_on_epipolar_line(
    points0: np.ndarray, points1: np.ndarray, intrinsics: np.ndarray, T_0to1: np.ndarray
) -> np.ndarray:
    """Return whether each of `points1` is within 2 px of its epipolar line, given (2, 3, 3) `intrinsics`."""
    essential = np.cross(np.eye(3), T_0to1[:3, 3]) @ T_0to1[:3, :3]
    fundamental = np.linalg.inv(intrinsics[1]).T @ essential @ np.linalg.inv(intrinsics[0])
    lines = points0 @ fundamental[:, :2].T + fundamental[:, 2]
    residuals = (lines[:, :2] * points1).sum(1) + lines[:, 2]
    return np.abs(residuals) < EPIPOLAR_THRESHOLD_PX * np.linalg.norm(lines[:, :2], axis=1)


def compute_corner_error(fit: Fit | None, homography: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return the mean distance in px between the corners of an image of `shape` under `fit` and under `homography`."""
    if fit is None:
        return np.inf
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * (np.array(shape[::-1]) - 1)
    return float(np.linalg.norm(warp_points(corners, fit.matrix) - warp_points(corners, homography), axis=1).mean())


def compute_pose_error(pose: Pose | None, T_0to1: np.ndarray) -> float:
    """Return the larger of the angular errors of the rotation and of the translation's axis, in degrees."""
    if pose is None:
        return 180.0
    rotation_cosine = (np.trace(pose.rotation.T @ T_0to1[:3, :3]) - 1) / 2
    baseline = float(np.linalg.norm(T_0to1[:3, 3]))
    if baseline > 0:
        translation_cosine = abs(pose.translation @ T_0to1[:3, 3]) / baseline
    else:
        translation_cosine = float(not pose.translation.any())
    return float(np.degrees(np.arccos(np.clip(min(rotation_cosine, translation_cosine), -1, 1))))


def find_top2(similarities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's best column, its value and the second-highest value. The best values are overwritten."""
    rows = np.arange(len(similarities))
    columns = similarities.argmax(1)
    highest = similarities[rows, columns]
    similarities[rows, columns] = -1
    return columns, highest, similarities.max(1)


def compute_match_score(
    points0: np.ndarray, points1: np.ndarray, similarities: np.ndarray, homography: np.ndarray
) -> float:
    """Return RF-Net's match score: the precision of nearest neighbors, averaged over three acceptance rules."""
    columns, highest, second_highest = find_top2(similarities)
    correct = is_correct(points0, points1[columns], homography, MATCH_SCORE_THRESHOLD_PX)
    passes_distance_test = highest > MATCH_SCORE_MIN_SIMILARITY
    passes_ratio_test = 1 - highest < MATCH_SCORE_MAX_RATIO**2 * (1 - second_highest)
    subsets = (correct, correct[passes_distance_test], correct[passes_ratio_test])
    return float(np.mean([compute_fraction(subset) for subset in subsets]))


def compute_repeatability(
    points0: np.ndarray, points1: np.ndarray, homography: np.ndarray, threshold: float = INLIER_THRESHOLD_PX
) -> float:
    """Return the number of one-to-one pairs within `threshold` px, formed nearest first, over the smaller count."""
    if not len(points0) or not len(points1):
        return 0.0
    offsets = warp_points(points0, homography).T[:, :, None] - points1.T[:, None]
    distances = np.hypot(offsets[0], offsets[1])
    candidates = np.argwhere(distances <= threshold + DISTANCE_EPSILON_PX)
    paired_rows: set[int] = set()
    paired_columns: set[int] = set()
    for row, column in candidates[distances[tuple(candidates.T)].argsort(kind="stable")].tolist():
        if row not in paired_rows and column not in paired_columns:
            paired_rows.add(row)
            paired_columns.add(column)
    return len(paired_rows) / min(distances.shape)


def compute_fpr95(scores: np.ndarray, is_match: np.ndarray) -> float:
    """Return the false positive rate in percent at 95% recall, over many patch pairs."""
    min_score = np.quantile(scores[is_match], 0.05, method="lower")
    return 100 * compute_fraction(scores[~is_match] >= min_score)
