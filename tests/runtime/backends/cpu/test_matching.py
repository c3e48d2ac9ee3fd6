"""The compiled matching policy against the PyTorch reference and on known scenes, with bounds checking on."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Features, InputError
from runtime.backends.cpu.loader import load_core
from runtime.backends.cpu.matching import CpuMatcher
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.profiling import ignore_stage
from runtime.core.request import MatchRequest, SearchWindow
from tests.helpers.images import (
    add_noise,
    generators,
    get_matcher,
    load_scenes,
    load_stereo_pair,
    make_hard_pair,
    rotate_image,
)
from train.checkpoint import Checkpoint
from train.reference import Reference

SIZE = (320, 240)
MAX_KEYPOINTS = 400


def get_config(model, config_changes):
    config = get_matcher(model, MAX_KEYPOINTS).bundle.config
    return replace(config, matching=replace(config.matching, **dict(config_changes)))


@cache
def load_reference(model, config_changes):
    reference = Reference.from_model(Checkpoint.open(model).create_model().eval())
    return replace(reference, config=get_config(model, config_changes))


@cache
def get_checked_matcher(model, config_changes):
    """Return the model's `CpuMatcher`, rebuilt on the bounds-checked core."""
    matcher = get_matcher(model, MAX_KEYPOINTS)._backend._matcher
    core = load_core(check_bounds=True)
    config = get_config(model, config_changes)
    return CpuMatcher(config, core, ThreadPool(core, 2), matcher._describe_tilted, matcher._verify)


def match_checked(features0, features1, model="fast", record_stage=ignore_stage, config_changes=(), **options):
    matcher = get_checked_matcher(model, config_changes)
    matches = matcher.match(features0, features1, MatchRequest(**options), record_stage)
    assert (np.diff(matches.indices[:, 0]) > 0).all()
    assert len(set(matches.indices[:, 1])) == len(matches)
    np.testing.assert_array_equal(matches.points0, features0.keypoints[matches.indices[:, 0]])
    return matches


def compare_with_reference(
    features0, features1, model="fast", record_stage=ignore_stage, min_agreement=0.95, config_changes=(), **options
):
    """Return the compiled matches, which may differ from the reference's by the search's quantization."""
    actual = match_checked(features0, features1, model, record_stage, config_changes, **options)
    expected = load_reference(model, config_changes).match(features0, features1, MatchRequest(**options))
    pair_codes = [matches.indices @ [len(features1), 1] for matches in (actual, expected)]
    _, rows, expected_rows = np.intersect1d(*pair_codes, return_indices=True)
    assert len(rows) >= min_agreement * max(len(actual), len(expected))
    assert actual.roll == expected.roll
    distances = np.abs(actual.points1[rows] - expected.points1[expected_rows]).max(1)
    assert np.count_nonzero(distances <= 0.1) >= min_agreement * len(rows)
    return actual


def extract_features(images, model="fast", **options):
    return get_matcher(model, MAX_KEYPOINTS, **options).extract_batch(images)


def count_correct(matches, homography):
    errors = matches.points0 @ homography[:2, :2].T + homography[:2, 2] - matches.points1
    return np.count_nonzero(np.linalg.norm(errors, axis=1) < 3)


def create_window(features, half_size):
    return SearchWindow(features.keypoints, np.full_like(features.keypoints, half_size))


@pytest.fixture(scope="module")
def stereo_features():
    return extract_features(load_stereo_pair(SIZE))


@pytest.mark.parametrize("options", [{}, {"refine": False}, {"upright": True}, {"ratio": 0.8}], ids=str)
def test_request_options_equal_reference(stereo_features, options):
    assert len(compare_with_reference(*stereo_features, **options)) > 150


def test_features_without_frames_stay_on_their_keypoints(stereo_features):
    features1 = replace(stereo_features[1], frame=None)
    matches = compare_with_reference(stereo_features[0], features1)
    assert len(matches) > 150
    np.testing.assert_array_equal(matches.points1, features1.keypoints[matches.indices[:, 1]])


@pytest.mark.parametrize(("degrees", "zoom"), [(90, 1), (-140, 1.9)])
def test_rotation_and_zoom_of_downscaled_frames_equal_reference(degrees, zoom):
    image = load_stereo_pair((900, 700))[0]
    rotated, homography = rotate_image(image, degrees, zoom)
    matches = compare_with_reference(*extract_features([image, rotated], max_side=350))
    assert count_correct(matches, homography) > 0.9 * len(matches) > 60


@pytest.mark.parametrize("half_size", [(40, 40), (40, 0.3), (12, 12)])
def test_refined_points_stay_inside_their_windows(stereo_features, half_size):
    matches = compare_with_reference(*stereo_features, window=create_window(stereo_features[0], half_size))
    assert len(matches) > 20
    assert (np.abs(matches.points1 - matches.points0) <= np.float32(half_size)).all()


def test_motion_beyond_the_windows_gives_no_matches():
    for scene in load_scenes()[:4]:
        features = extract_features([scene[100:340, 130:450], scene[100:340, 100:420]])
        assert len(match_checked(*features, window=create_window(features[0], 20))) <= 2


def draw_banner(image):
    image = cv2.rectangle(image.copy(), (0, 0), (320, 26), 0, -1)
    return cv2.putText(image, "2026-03-14 09:26:01 CAM 01", (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 2)


def draw_lens_border(image):
    return image * cv2.circle(np.zeros_like(image), (160, 120), 130, 1, -1)


@pytest.mark.parametrize("draw_overlay", [draw_banner, draw_lens_border])
@pytest.mark.parametrize("degrees", [70, 160, 250])
def test_overlay_does_not_hide_the_rotation_of_a_low_contrast_scene(draw_overlay, degrees):
    scene = load_scenes(SIZE)[0] // 2 + 60
    rotated, homography = rotate_image(scene, degrees, 1.3)
    features = extract_features([draw_overlay(add_noise(scene, 0)), draw_overlay(add_noise(rotated, 1))])
    assert count_correct(compare_with_reference(*features, min_agreement=0.9), homography) > 40


@pytest.mark.parametrize("degrees", [15, 90])
def test_overlay_does_not_degrade_the_refinement(degrees):
    scene = load_scenes()[3] // 2 + 60  # the banner has the strongest keypoints
    rotated, homography = rotate_image(scene, degrees, 1.3)
    matches = compare_with_reference(*get_matcher().extract_batch([draw_banner(scene), draw_banner(rotated)]))
    errors = np.linalg.norm(matches.points0 @ homography[:2, :2].T + homography[:2, 2] - matches.points1, axis=1)
    assert np.count_nonzero(errors < 0.2) > 0.75 * np.count_nonzero(errors < 3) > 150


def test_map_points_match_from_keyframes_with_different_rolls():
    scene = load_scenes(SIZE)[0]
    keyframes = []
    true_points = []
    for index, degrees in enumerate([0, 110, 205]):
        image, homography = rotate_image(scene, degrees)
        keyframes.append(extract_features([add_noise(image, index)])[0].take(slice(index, None, 3)))
        true_points.append(cv2.perspectiveTransform(keyframes[-1].keypoints[None], np.linalg.inv(homography))[0])
    matches = compare_with_reference(Features.concatenate(keyframes), *extract_features([scene]))
    rows = matches.indices[:, 0]
    is_correct = np.linalg.norm(np.concatenate(true_points)[rows] - matches.points1, axis=1) < 3
    assert is_correct.mean() > 0.92
    keyframe_indices = np.repeat(range(3), list(map(len, keyframes)))
    assert np.bincount(keyframe_indices[rows[is_correct]], minlength=3).min() > 15


def test_retry_with_tilted_patterns_adds_matches_and_skips_unrelated_images():
    scene = load_scenes(SIZE)[0]
    homography = np.array([[0.3, 0, 100], [0, 1, 0], [0, 0, 1]])
    compressed = cv2.warpPerspective(cv2.blur(scene, (3, 1)), homography, SIZE)
    features0, features1, unrelated = extract_features([scene, compressed, load_scenes(SIZE)[3]], "accurate")
    stages = []
    match_checked(features0, unrelated, "accurate", stages.append)
    assert "tilt" not in stages

    changes = (("use_guided_matching", False), ("skip_tilt_min_fraction", 0.5))
    matches = compare_with_reference(features0, features1, "accurate", min_agreement=0.8, config_changes=changes)
    without_retry = match_checked(replace(features0, frame=None), features1, "accurate", config_changes=changes)
    assert count_correct(matches, homography) > 1.1 * count_correct(without_retry, homography)


def test_verifier_runs_only_below_distinctive_match_threshold():
    stages = []
    match_checked(*extract_features(load_stereo_pair(SIZE), "spectral"), "spectral", stages.append, verify=True)
    assert "verify" not in stages
    features = [features.take(slice(100)) for features in extract_features(make_hard_pair(), "spectral")]
    assert len(compare_with_reference(*features, "spectral", stages.append, min_agreement=0.8, verify=True)) > 5
    assert "verify" in stages


def test_repeated_structure_that_image_1_shows_once_is_ambiguous(stereo_features):
    """Each of the points has a single similar candidate, so only the competing queries reveal the ambiguity."""
    features = replace(stereo_features[0].take(slice(50)), frame=None)
    repeated = features.take(np.tile(np.arange(50), 2))
    repeated.keypoints[50:] += 500
    assert len(match_checked(features, features)) == 50
    assert len(compare_with_reference(repeated, features)) == 0


def test_different_descriptor_dimensions_are_rejected(stereo_features):
    features1 = replace(stereo_features[1], descriptors=stereo_features[1].descriptors[:, :64])
    with pytest.raises(InputError, match=r"shapes \(\d+, 128\) and \(\d+, 64\)"):
        match_checked(stereo_features[0], features1)


def sample_features(rng, descriptors, corrupt_fraction, is_single_image):
    def corrupt(values):
        replacements = rng.choice([np.nan, np.inf, -np.inf, 3e38, -1e9, 0], values.shape)
        return np.where(rng.random(values.shape) < corrupt_fraction / values.shape[-1], replacements, values)

    count = len(descriptors)
    return Features(
        keypoints=corrupt(np.random.default_rng(0).uniform(-20, 200, (count, 2)) + rng.uniform(-3, 3, 2)),
        scores=np.ones(count),
        descriptors=corrupt(descriptors + rng.normal(0, 0.3, descriptors.shape)),
        sizes=corrupt(np.ones((count, 1)))[:, 0],
        angles=np.zeros(count),
        image_size=tuple(rng.choice([1, 180, 9000], 2).tolist()),
        model="random",
        weights="random",
        frame=rng.integers(0, 256, rng.choice([1, 2, 64, 180], 2), np.uint8),
        is_single_image=is_single_image,
    )


@settings(max_examples=120)
@given(
    rng=generators,
    counts=st.lists(st.integers(1, 20) | st.integers(100, 300), min_size=2, max_size=2),
    dimension=st.sampled_from([1, 5, 64, 128, 130]),
    corrupt_fraction=st.sampled_from([0, 0.02, 0.9]),
    model=st.sampled_from(["fast", "accurate"]),
    is_single_image=st.sampled_from([True, True, False]),
    half_size=st.sampled_from([None, None, 1e-3, 10, np.inf]),
)
def test_any_features_stay_in_bounds(rng, counts, dimension, corrupt_fraction, model, is_single_image, half_size):
    descriptors = rng.standard_normal((max(counts), dimension))
    shifted = np.roll(descriptors, rng.integers(8) * dimension // 8, 1)
    features0 = sample_features(rng, descriptors[: counts[0]], corrupt_fraction, is_single_image)
    features1 = sample_features(rng, shifted[: counts[1]], corrupt_fraction, True)
    matches = match_checked(features0, features1, model, window=half_size and create_window(features0, half_size))
    assert ((matches.indices >= 0) & (matches.indices < counts)).all()
    assert (np.abs(matches.scores) <= 1.0001).all()
    if dimension >= 128 and not corrupt_fraction and min(counts) >= 100 and half_size != 1e-3:
        assert np.count_nonzero(matches.indices[:, 0] == matches.indices[:, 1]) > 0.9 * min(counts)
