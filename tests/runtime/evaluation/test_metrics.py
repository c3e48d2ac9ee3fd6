"""The metrics, on cases with known values."""

import numpy as np
import pytest

from runtime import Pose
from runtime.evaluation import metrics

SHIFT = np.array([[1, 0, 10.5], [0, 1, 0], [0, 0, 1]])


def test_match_score_averages_three_rules():
    points = np.array([[0.0, 0], [50, 0], [90, 0]])
    # The rows are: correct and distinctive; wrong, similar and ambiguous; correct and dissimilar.
    similarities = np.array([[0.9, 0.1, 0.1], [0.8, 0.7, 0.1], [0.1, 0.2, 0.3]])
    score = metrics.compute_match_score(points, points + np.array([10, 0]), similarities, SHIFT)
    assert score == pytest.approx((2 / 3 + 1 / 2 + 1) / 3)


@pytest.mark.parametrize(("threshold", "expected"), [(3, 1 / 3), (5, 2 / 3)])
def test_repeatability_counts_each_point_once(threshold, expected):
    points0 = np.array([[0.0, 0], [1, 0], [50, 0]])
    points1 = np.array([[11.0, 1], [64, 0], [99, 0], [120, 0]])
    assert metrics.compute_repeatability(points0, points1, SHIFT, threshold) == pytest.approx(expected)


def test_repeatability_pairs_a_point_whose_nearest_neighbor_is_taken():
    points0 = np.array([[0.0, 0], [2, 0]])
    points1 = np.array([[0.5, 0], [4, 0]])
    assert metrics.compute_repeatability(points0, points1, np.eye(3), 3) == 1


def test_repeatability_includes_integer_points_at_the_threshold():
    assert metrics.compute_repeatability(np.array([[0.0, 0]]), np.array([[3.0, 4]]), np.eye(3), 5) == 1


def test_fpr95():
    scores = np.r_[np.arange(101), [0, 4, 5, 90]]
    assert metrics.compute_fpr95(scores, np.arange(105) < 101) == 50


@pytest.mark.parametrize(("baseline", "expected_degrees"), [(0, 0), (1, 90)])
def test_zero_translation_is_correct_only_without_baseline(baseline, expected_degrees):
    T_0to1 = np.eye(4)
    T_0to1[0, 3] = baseline
    pose = Pose(np.zeros((3, 3)), np.ones(20, bool), np.eye(3), np.zeros(3))
    assert metrics.compute_pose_error(pose, T_0to1) == pytest.approx(expected_degrees)
