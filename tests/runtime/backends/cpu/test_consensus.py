"""The consensus and the position prediction on known motions, compiled with bounds checking and in PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.backends.cpu.loader import allocate_aligned, load_core
from runtime.backends.cpu.matching import create_config_struct
from runtime.core.config import MatchingConfig
from tests.helpers.images import generators
from train.ops import consensus

CONFIG = MatchingConfig()
AFFINE = np.float32([[1.1, -0.4], [0.3, 0.8]])
AMBIGUOUS_RATIO = 0.93  # only the geometry decides


def filter_compiled(points0, points1, ratios, config=CONFIG):
    core = load_core(check_bounds=True)
    is_inlier = np.empty(len(ratios), bool)
    core.consensus.filter_by_local_affine(
        create_config_struct(core, config),
        core.consensus.MatchedPoints(points0, points1, 1, 1),
        ratios,
        is_inlier,
        allocate_aligned(core.consensus.get_consensus_workspace_size(len(ratios))),
    )
    return is_inlier


def filter_reference(points0, points1, ratios, config=CONFIG):
    return consensus.filter_by_local_affine(*map(torch.tensor, (points0, points1, ratios)), config).numpy()


def predict_compiled(keypoints, points0, points1, config=CONFIG):
    core = load_core(check_bounds=True)
    count = len(keypoints)
    motion = core.consensus.LocalMotion(
        np.empty((count, 2), np.float32), np.empty((count, 4), np.float32), np.empty(count, bool), np.empty(4, "f4")
    )
    core.consensus.predict_positions(
        create_config_struct(core, config),
        core.consensus.MatchedPoints(points0, points1, 1, 1),
        keypoints,
        np.arange(count, dtype=np.int32),
        motion,
        allocate_aligned(core.consensus.get_consensus_workspace_size(max(count, len(points0)))),
    )
    return motion.positions, motion.affines.reshape(-1, 2, 2), motion.is_supported


def predict_reference(keypoints, points0, points1, config=CONFIG):
    motion = consensus.predict_positions(*map(torch.tensor, (keypoints, points0, points1)), config)
    return motion.positions.numpy(), motion.affines.numpy(), motion.is_supported.numpy()


for_each_filter = pytest.mark.parametrize("filter_matches", [filter_compiled, filter_reference])
for_each_predictor = pytest.mark.parametrize("predict_positions", [predict_compiled, predict_reference])


def sample_points(rng, count, size=400):
    return rng.uniform(0, size, (count, 2)).astype(np.float32)


def move_points(points):
    return points @ AFFINE.T + np.float32([30, -20])


@for_each_filter
def test_consensus_separates_an_affine_motion_from_outliers(filter_matches):
    rng = np.random.default_rng(0)
    points0 = sample_points(rng, 400)
    points1 = move_points(points0)
    points1[300:350] = sample_points(rng, 50)
    points1[350:] += rng.choice([-7, 7], (50, 2))
    is_inlier = filter_matches(points0, points1, rng.uniform(AMBIGUOUS_RATIO, 0.94, 400).astype(np.float32))
    assert is_inlier[:300].mean() > 0.97
    assert not is_inlier[300:].any()


@for_each_filter
def test_consensus_keeps_two_overlapping_motions(filter_matches):
    points0 = sample_points(np.random.default_rng(0), 250, size=200)
    points1 = move_points(points0)
    points1[::3] += 250
    assert filter_matches(points0, points1, np.full(250, AMBIGUOUS_RATIO, np.float32)).mean() > 0.9


@for_each_filter
def test_isolated_matches_are_decided_by_their_ratio(filter_matches):
    points = np.float32([[0, 0], [2000, 0], [0, 2000], [2000, 2000]])
    is_inlier = filter_matches(points, points, np.float32([0.1, 0.79, 0.81, 0.99]))
    np.testing.assert_array_equal(is_inlier, [True, True, False, False])


@for_each_predictor
def test_prediction_recovers_an_affine_motion_despite_outliers(predict_positions):
    rng = np.random.default_rng(0)
    points0 = sample_points(rng, 300)
    points1 = move_points(points0)
    points1[::30] += 25
    keypoints = sample_points(rng, 100)
    positions, affines, is_supported = predict_positions(keypoints, points0, points1)
    assert is_supported.mean() > 0.9
    assert np.abs(positions - move_points(keypoints))[is_supported].max() < 0.2
    assert np.abs(affines - AFFINE)[is_supported].max() < 0.01


@for_each_predictor
def test_prediction_is_unsupported_far_from_matches_and_among_inconsistent_ones(predict_positions):
    rng = np.random.default_rng(0)
    points0 = sample_points(rng, 200)
    keypoints = np.float32([[200, 200], [1500, 200]])
    np.testing.assert_array_equal(predict_positions(keypoints, points0, move_points(points0))[2], [True, False])
    noisy_points = move_points(points0) + sample_points(rng, 200, size=30)
    assert not predict_positions(keypoints, points0, noisy_points)[2].any()


configs = st.builds(
    MatchingConfig,
    max_seed_count=st.sampled_from([1, 17, 256]),
    max_guide_match_count=st.sampled_from([1, 17, 256]),
    seed_radius_px=st.floats(40, 80),
    irls_scales_px=st.sampled_from([(8.0,), (12.0, 4.0), (24.0, 12.0, 4.0)]),
)


def sample_matches(rng, count):
    points0 = sample_points(rng, count)
    errors = rng.standard_normal((count, 2), np.float32) * rng.choice(np.float32([0.3, 0.3, 3, 90]), (count, 1))
    return points0, move_points(points0) + errors


@given(generators, st.integers(1, 500), configs)
def test_consensus_equals_reference(rng, count, config):
    points0, points1 = sample_matches(rng, count)
    ratios = rng.uniform(0.6, 1.02, count).round(2).astype(np.float32) + np.float32(0.005)  # with many ties
    actual = filter_compiled(points0, points1, ratios, config)
    assert np.count_nonzero(actual != filter_reference(points0, points1, ratios, config)) <= count // 100


@given(generators, st.integers(1, 500), st.integers(1, 100), configs)
def test_prediction_equals_reference(rng, count, keypoint_count, config):
    arguments = (sample_points(rng, keypoint_count), *sample_matches(rng, count), config)
    positions, affines, is_supported = predict_compiled(*arguments)
    expected_positions, expected_affines, expected_support = predict_reference(*arguments)
    assert np.count_nonzero(is_supported != expected_support) <= 1
    np.testing.assert_allclose(positions[is_supported], expected_positions[is_supported], atol=0.1)
    np.testing.assert_allclose(affines[is_supported], expected_affines[is_supported], atol=0.01)
