"""The estimators of `Matches`, on synthetic correspondences."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from runtime.core.geometry.epipolar import compute_sampson_errors
from runtime.core.geometry.transforms import to_homogeneous
from runtime.evaluation.metrics import compute_pose_error
from tests.helpers.images import generators
from tests.helpers.scenes import (
    FISHEYE,
    WIDE_PINHOLE,
    K,
    create_matches,
    observe_points,
    sample_points,
    sample_transform,
)


@pytest.mark.parametrize("camera", [WIDE_PINHOLE, FISHEYE])
@given(rng=generators)
def test_pose_with_lens_distortion(camera, rng):
    T_0to1 = sample_transform(rng)
    matches = observe_points(rng, sample_points(rng, max_tangent=1.2 if camera is FISHEYE else 0.6), T_0to1, camera)
    pose = matches.pose(camera, camera)
    assert compute_pose_error(pose, T_0to1) < 1.5
    assert pose.translation @ T_0to1[:3, 3] > 0.99
    assert pose.inliers[40:].mean() > 0.95
    assert pose.inliers[:40].sum() < 5


def test_distortion_arguments_equal_a_camera():
    rng = np.random.default_rng(0)
    matches = observe_points(rng, sample_points(rng), sample_transform(rng), WIDE_PINHOLE)
    pose = matches.pose(K, K, distortion0=WIDE_PINHOLE.distortion, distortion1=WIDE_PINHOLE.distortion)
    np.testing.assert_allclose(pose.rotation, matches.pose(WIDE_PINHOLE, WIDE_PINHOLE).rotation)


def test_small_baseline_gives_the_correct_direction():
    rng = np.random.default_rng(1)
    points = sample_points(rng)
    T_0to1 = sample_transform(rng, baseline=0.07)
    assert observe_points(rng, points, T_0to1).pose(K, K, threshold=0.2).translation @ T_0to1[:3, 3] > 0.065


@pytest.mark.parametrize("noise_px", [0, 0.1, 0.5])
@pytest.mark.parametrize("is_static", [False, True])
@given(rng=generators)
def test_pose_without_parallax_has_zero_translation(noise_px, is_static, rng):
    T_0to1 = np.eye(4) if is_static else sample_transform(rng, baseline=0)
    pose = observe_points(rng, sample_points(rng), T_0to1, noise_px=noise_px).pose(K, K)
    assert not pose.translation.any()
    assert compute_pose_error(pose, T_0to1) < 0.1


@given(generators)
def test_planar_pose_is_correct_or_none(rng):
    points = sample_points(rng)
    normal = np.array([*rng.normal(0, 0.3, 2).clip(-0.5, 0.5), 1])
    points *= 6 / (points @ normal)[:, None]
    T_0to1 = sample_transform(rng)
    pose = observe_points(rng, points, T_0to1, noise_px=0.2).pose(K, K)
    if pose is not None:
        assert compute_pose_error(pose, T_0to1) < 10
        assert pose.translation @ T_0to1[:3, 3] > 0


@given(generators)
def test_motion_parallel_to_a_plane_has_one_solution(rng):
    points = sample_points(rng)
    T_0to1 = sample_transform(rng)
    T_0to1[:3, 3] = T_0to1[:3, :3] @ [*rng.choice([-0.7, 0.7], 2), 0]
    pose = observe_points(rng, points * 6 / points[:, 2:], T_0to1, noise_px=0.2).pose(K, K)
    assert compute_pose_error(pose, T_0to1) < 2
    assert pose.translation @ T_0to1[:3, 3] > 0


def test_plane_with_two_visible_solutions_gives_none():
    rng = np.random.default_rng(0)
    points = sample_points(rng, max_tangent=0.4)
    T_0to1 = np.eye(4)
    T_0to1[:3, 3] = [0.5, 0, -1]
    assert observe_points(rng, points * 6 / points[:, 2:], T_0to1, noise_px=0.2, outlier_count=0).pose(K, K) is None


@given(generators)
def test_fundamental_fits_the_inliers(rng):
    matches = observe_points(rng, sample_points(rng), sample_transform(rng))
    fit = matches.fundamental()
    errors = compute_sampson_errors(fit.matrix, to_homogeneous(matches.points0), to_homogeneous(matches.points1))
    assert np.median(errors[40:]) < 0.2
    assert fit.inliers[:40].sum() < 5


@given(generators)
def test_random_matches_support_no_model(rng):
    matches = create_matches(*rng.uniform(0, 480, (2, rng.integers(0, 300), 2)))
    assert matches.homography() is matches.fundamental() is matches.pose(K, K) is None


@pytest.mark.parametrize("direction", [(0, 0), (1, 0), (3, 2)])
def test_coincident_or_collinear_matches_support_no_model(direction):
    points = 20 + np.arange(100)[:, None] * np.array(direction) * 2.0
    matches = create_matches(points, points + np.array([9, 4]))
    assert matches.homography() is matches.fundamental() is matches.pose(K, K) is None


def test_consistent_matches_of_low_similarity_support_no_model():
    points = np.random.default_rng(0).uniform(0, 480, (50, 2))
    matches = create_matches(points, points + np.array([9, 4]))
    assert matches.homography() is not None
    assert replace(matches, scores=matches.scores * 0.3).homography() is None


@given(generators)
def test_twenty_correct_matches_in_a_small_region_give_a_homography(rng):
    points = rng.uniform(0, 64, (20, 2))
    fit = create_matches(points, points + np.array([300, 200]) + rng.normal(0, 0.1, (20, 2))).homography()
    assert fit.inliers.all()
