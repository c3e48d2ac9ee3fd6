"""The a-contrario test: a model is accepted only if random matches would be expected to give none as good."""

import math

import cv2
import numpy as np

HULL_MARGIN_FRACTION = 0.01  # of the diagonal of the points' bounding box
MIN_INTERIOR_FRACTION = 0.3
MAX_HULL_SAMPLE_COUNT = 100


def count_occupied_cells(points: np.ndarray, cell_size: float) -> int:
    """Return the number of cells of a square grid that contain one of the (N, 2) `points`."""
    cells = np.floor(points / cell_size).astype(np.int64)
    return len(np.unique(cells[:, 0] + (cells[:, 1] << 32)))


def compute_log_false_alarms(total_count: int, inlier_count: int, sample_size: int, inlier_probability: float) -> float:
    """Return the log of the expected number of models with `inlier_count` inliers among `total_count` random matches.

    `sample_size` matches determine a model, and each other match is an inlier with `inlier_probability`.
    """
    support_count = inlier_count - sample_size
    test_count = math.comb(total_count, sample_size) * math.comb(total_count - sample_size, support_count)
    return math.log(test_count) + support_count * math.log(min(inlier_probability, 1))


def is_hollow(points: np.ndarray) -> bool:
    """Return whether nearly all the (N, 2) `points` lie on the boundary of their convex hull, as on a line or a ring.

    Such a curve can slide along itself, so matches on it are consistent whether or not they are correct.
    """
    points = points.astype(np.float32)
    hull = cv2.convexHull(points)
    margin = HULL_MARGIN_FRACTION * float(np.hypot(*np.ptp(points, axis=0)))
    sample = points[:: math.ceil(len(points) / MAX_HULL_SAMPLE_COUNT)]
    depths = np.array([cv2.pointPolygonTest(hull, point, measureDist=True) for point in sample.tolist()])
    return bool(np.mean(depths > margin) < MIN_INTERIOR_FRACTION)
