"""The extraction kernels against the PyTorch reference, with bounds checking on."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime import InputError, ModelError
from runtime.backends.cpu.loader import load_core
from runtime.backends.cpu.stages import NO_SELECTION, ExtractionStages
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.config import SelectionConfig, SoftmaxNmsHead, VotingHead
from runtime.core.keypoints import DetectorMaps, KeypointLimits, Keypoints
from tests.helpers.images import generators
from train.networks.polar import LARGE, SMALL
from train.ops import heads, noise, patches, selection

PLAIN_PATTERN = patches.create_grid_pattern(5, 1, log_offset=None, variance_epsilon=None)
PATTERNS = [
    SMALL.create_pattern(),
    LARGE.create_pattern(max_scale=4),
    patches.create_grid_pattern(7, 0.6, max_scale=7, log_offset=None),
    PLAIN_PATTERN,
]
# The large sides cross the boundaries of tiles, and of the chunks of a row.
shapes = st.tuples(st.integers(1, 40) | st.integers(120, 140), st.integers(1, 70) | st.sampled_from([127, 260, 1030]))


@cache
def get_pool():
    return ThreadPool(load_core(check_bounds=True), 3)


def create_stages(pattern=PLAIN_PATTERN, config=NO_SELECTION):
    return ExtractionStages(load_core(check_bounds=True), get_pool(), pattern, config)


def assert_same_keypoints(actual, expected):
    for actual_values, expected_values in zip(actual, expected[:4], strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-5, atol=1e-4)


@given(generators, shapes, st.sampled_from(PATTERNS))
def test_pyramid_equals_reference(rng, shape, pattern):
    gray = rng.integers(0, 256, shape, np.uint8)
    stages = create_stages(pattern)
    stages.load_frame(gray)
    for level, expected in enumerate(patches.build_pyramid(torch.tensor(gray), pattern)):
        np.testing.assert_allclose(stages.copy_level(level), expected, atol=0.005 + 0.02 * level)


@given(generators, shapes, st.sampled_from([2, 256]))
def test_corner_response_equals_reference(rng, shape, value_count):
    gray = rng.integers(0, value_count, shape, np.uint8) * np.uint8(255 // (value_count - 1))
    stages = create_stages()
    stages.load_frame(gray)
    expected = heads.compute_corner_response(torch.tensor(gray).float())
    np.testing.assert_allclose(stages.compute_corner_response(), expected, rtol=1e-3, atol=0.15)
    points = rng.uniform(-0.5, np.array(shape[::-1]) - 0.5, (5, 2)).astype(np.float32)
    x, y = np.rint(points).astype(int).T
    np.testing.assert_array_equal(stages.read_keypoints(points, None).scores, stages.compute_corner_response()[y, x])


@given(
    generators,
    shapes,
    st.sampled_from([2, 30, 2**20]),
    st.sampled_from([(1.0,), (1.0, 0.5, 2.0)]),
    st.sampled_from([(3, 1), (5, 4), (15, 8)]),
    st.sampled_from([1, 7, 200, 50_000]),
    st.sampled_from([0, 16]),
    st.booleans(),
)
def test_selection_equals_reference(rng, shape, value_count, weights, window, max_keypoints, cell_size, has_mask):
    """Maps of few values have plateaus and ties."""
    config = SelectionConfig(rng.choice([0.1, 0.5, 0.8]), *window, weights)
    cell_size = cell_size if value_count > 30 else 0  # the order of ties would depend on rounding
    mask = rng.random(shape) < 0.6 if has_mask else None
    stages = create_stages(config=config)
    stages.load_frame(np.zeros(shape, np.uint8), KeypointLimits(max_keypoints, cell_size))
    levels = []
    for level in range(len(weights)):
        values = rng.integers(1, value_count + 1, (3, *stages.copy_level(level).shape)) / value_count
        maps = DetectorMaps(*values.astype(np.float32))
        stages.add_map_peaks(level, maps, mask)
        levels.append(heads.ScoreMaps(*map(torch.tensor, maps)))
    actual = stages.select_keypoints()
    expected = selection.select_keypoints(
        levels, config, max_keypoints, torch.tensor(mask) if has_mask else None, cell_size
    )
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-5)
    if cell_size:
        actual = actual.take(np.lexsort((actual.angles, actual.scales)))
        expected = selection.take_detections(expected, torch.tensor(np.lexsort((expected.angles, expected.scales))))
    assert_same_keypoints(actual, expected)


@given(generators, shapes, st.sampled_from([5, 50_000]))
def test_corners_are_the_peaks_of_the_corner_response(rng, shape, max_keypoints):
    gray = rng.integers(0, 256, shape, np.uint8)
    config = SelectionConfig(0.05)
    stages = create_stages(config=config)
    stages.load_frame(gray, KeypointLimits(max_keypoints))
    stages.add_corner_peaks()
    maps = heads.ScoreMaps(torch.tensor(stages.compute_corner_response()))
    assert_same_keypoints(stages.select_keypoints(), selection.select_keypoints([maps], config, max_keypoints))


def test_scores_that_are_not_finite_give_finite_keypoints():
    score = np.random.default_rng(0).choice(np.array([np.nan, np.inf, -np.inf, 1], np.float32), (40, 50))
    stages = create_stages(config=SelectionConfig(0.1))
    stages.load_frame(np.zeros(score.shape, np.uint8), KeypointLimits(100))
    stages.add_map_peaks(0, DetectorMaps(score))
    keypoints = stages.select_keypoints()
    assert len(keypoints.points) > 0
    assert all(np.isfinite(values).all() for values in keypoints)


@pytest.mark.parametrize(("sigma", "is_noise"), [(0.5, True), (4, True), (60, False)])
def test_noise_rule_equals_reference(sigma, is_noise):
    rng = np.random.default_rng(0)
    gray = rng.normal(8, sigma, (150, 203)).clip(0, 255).astype(np.uint8)
    gray[60:80, 90:120] = 200
    score = rng.random(gray.shape, np.float32)
    config = SelectionConfig(0.1)
    stages = create_stages(PATTERNS[0], config)
    stages.load_frame(gray, KeypointLimits(5000))
    stages.add_map_peaks(0, DetectorMaps(score))
    mask = noise.compute_signal_mask(patches.build_pyramid(torch.tensor(gray), PATTERNS[0]))
    assert (mask.float().mean() < 0.1) == is_noise
    expected = selection.select_keypoints([heads.ScoreMaps(torch.tensor(score))], config, 5000, mask)
    assert_same_keypoints(stages.select_keypoints(), expected)


@given(generators, shapes, st.sampled_from(PATTERNS))
def test_patches_equal_reference(rng, shape, pattern):
    gray = rng.integers(0, 256, shape, np.uint8)
    corner = np.array(shape[::-1]) - 1
    points = np.r_[rng.random((rng.integers(20), 2)) * corner, [[-0.5, -0.5], corner + 0.5]]
    scales = rng.uniform(0.5, 1.5 * pattern.max_scale, len(points))
    scales[0] = pattern.max_scale
    angles = rng.uniform(-np.pi, np.pi, len(points)) * rng.integers(0, 2, len(points))
    keypoints = Keypoints(*(values.astype(np.float32) for values in (points, scales, scales, angles)))
    transform = np.eye(2) + rng.integers(2) * rng.uniform(-0.5, 0.5, (2, 2))
    stages = create_stages(pattern)
    stages.load_frame(gray)

    samples = np.c_[pattern.samples[:, :2] @ transform.T, pattern.samples[:, 2]].astype(np.float32)
    levels = patches.build_pyramid(torch.tensor(gray), pattern)
    points, _, scales, angles = map(torch.tensor, keypoints)
    expected = patches.sample_patches(levels, replace(pattern, samples=samples), points, scales, angles)
    tolerance = 0.1 if pattern.variance_epsilon is None else 0.02
    np.testing.assert_allclose(stages.sample_patches(keypoints, transform), expected, atol=tolerance)


@given(generators, st.sampled_from(PATTERNS))
def test_any_keypoint_samples_inside_the_pyramid(rng, pattern):
    values = rng.choice(np.array([np.nan, np.inf, -np.inf, 1e30, -1e9, 0, 3], np.float32), (5, 30))
    stages = create_stages(pattern)
    stages.load_frame(rng.integers(0, 256, (9, 17), np.uint8))
    assert np.isfinite(stages.sample_patches(Keypoints(values[:2].T, *values[2:]))).all()
    assert np.isfinite(stages.read_keypoints(values[:2].T, None).scores).all()


@given(generators, shapes, st.sampled_from([1, 5, 15]), st.sampled_from([0.3, 3.0, 100.0]))
def test_softmax_nms_equals_reference(rng, shape, window_size, sigma):
    head = SoftmaxNmsHead((1.0, 2.0, 4.0), window_size)
    outputs = rng.normal(size=(10, *shape)).astype(np.float32)
    outputs[:3] *= sigma
    stages = create_stages()
    stages.load_frame(np.zeros(shape, np.uint8))
    actual = stages.apply_head(head, 0, outputs)
    expected = heads.softmax_nms(torch.tensor(outputs), head)
    np.testing.assert_allclose(actual.score, expected.score, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(actual.scale, expected.scale, rtol=1e-3)
    assert np.abs(np.exp(1j * actual.orientation) - np.exp(1j * expected.angle.numpy())).max() < 5e-3


@given(generators, shapes)
def test_votes_equal_reference(rng, shape):
    outputs = rng.normal(0, 5, (3, -(-shape[0] // 4), -(-shape[1] // 4))).astype(np.float32)
    stages = create_stages()
    stages.load_frame(np.zeros(shape, np.uint8))
    expected = heads.accumulate_votes(torch.tensor(outputs), *shape, VotingHead())
    np.testing.assert_allclose(stages.apply_head(VotingHead(), 0, outputs).score, expected, atol=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        SelectionConfig(0.1, nms_window_size=4),
        SelectionConfig(0.1, nms_window_size=17, border=9),
        SelectionConfig(0.1, border=1),
        SelectionConfig(0.1, level_weights=(1.0, 0.0)),
        SelectionConfig(0.1, level_weights=(1.0,) * 17),
    ],
)
def test_unsupported_selection_is_rejected(config):
    with pytest.raises(ModelError, match="nms_window_size"):
        create_stages(config=config)


def test_mismatched_shapes_are_rejected():
    stages = create_stages(config=SelectionConfig(0.1))
    with pytest.raises(InputError, match="16384"):
        stages.load_frame(np.zeros((1, 16385), np.uint8))
    stages.load_frame(np.zeros((20, 30), np.uint8), KeypointLimits(10))
    score = np.zeros((20, 30), np.float32)
    for call in [
        lambda: stages.add_corner_peaks(np.ones((20, 29), bool)),
        lambda: stages.add_map_peaks(0, DetectorMaps(score[:19])),
        lambda: stages.add_map_peaks(1, DetectorMaps(score[::2, ::2].copy())),
        lambda: stages.apply_head(SoftmaxNmsHead((1.0, 2.0)), 0, np.stack([score] * 6)),
        lambda: stages.describe_keypoints(Keypoints.upright(np.zeros((1, 2), np.float32))),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            call()
