"""The differences between two implementations of a stage: the metrics of the parity check and of `rfmatch doctor`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from runtime.core.features import Features
from runtime.core.matches import Matches
from runtime.core.tolerances import TOLERANCES

POSITION_TOLERANCE_PX = 0.5
LOG_SIZE_WEIGHT = 10  # two keypoints are the same only if their sizes differ by at most about 5%


class ParityResult(NamedTuple):
    """One measured error, with its tolerance."""

    stage: str
    metric: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether the error is within the tolerance. NaN, which means that nothing was compared, fails."""
        return self.error <= self.tolerance


def compare_features(stage: str, actual: Features, expected: Features, precision: str) -> Iterator[ParityResult]:
    """Yield the keypoint and descriptor errors of `actual`, with the tolerances of `precision`."""
    tolerances = TOLERANCES[precision]
    actual_rows, expected_rows = find_common_rows(_get_keypoint_rows(actual), _get_keypoint_rows(expected))
    mismatch_rate = _compute_mismatch_rate(len(actual_rows), len(actual), len(expected))
    yield ParityResult(stage, "keypoints not shared", mismatch_rate, tolerances.keypoints)
    # A percentile, because keypoints up to POSITION_TOLERANCE_PX apart sample slightly different patches.
    error = compute_cosine_error(actual.descriptors[actual_rows], expected.descriptors[expected_rows], percentile=99)
    yield ParityResult(stage, "1 - cosine, 99th percentile", error, tolerances.descriptors)


def compare_matches(stage: str, actual: Matches, expected: Matches, precision: str) -> ParityResult:
    """Return the fraction of matches that only one of `actual` and `expected` has, with its tolerance."""
    actual_rows, _ = find_common_rows(np.c_[actual.points0, actual.points1], np.c_[expected.points0, expected.points1])
    mismatch_rate = _compute_mismatch_rate(len(actual_rows), len(actual), len(expected))
    return ParityResult(stage, "matches not shared", mismatch_rate, TOLERANCES[precision].matches)


def compute_cosine_error(actual: np.ndarray, expected: np.ndarray, percentile: float = 100) -> float:
    """Return a `percentile` of 1 - cosine between the rows of two (N, D) arrays of unit vectors, or NaN if N is 0."""
    if not len(actual):
        return np.nan
    return float(np.percentile(np.abs(1 - (actual * expected).sum(1)), percentile))


def find_common_rows(array0: np.ndarray, array1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows of `array0` and `array1` that agree within 0.5 in every column."""
    if not len(array0) or not len(array1):
        return np.empty(0, int), np.empty(0, int)
    distances = np.zeros((len(array0), len(array1)), np.float32)
    for column0, column1 in zip(array0.T, array1.T, strict=True):
        np.maximum(distances, np.abs(column0[:, None] - column1), out=distances)
    rows0 = np.flatnonzero(distances.min(1) <= POSITION_TOLERANCE_PX)
    return rows0, distances.argmin(1)[rows0]


def _get_keypoint_rows(features: Features) -> np.ndarray:
    return np.c_[features.keypoints, LOG_SIZE_WEIGHT * np.log(features.sizes)]


def _compute_mismatch_rate(common_count: int, actual_count: int, expected_count: int) -> float:
    total_count = max(actual_count, expected_count)
    return 1 - common_count / total_count if total_count else np.nan
