"""The matching kernels, against the PyTorch reference on the same features."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Features
from runtime.backends.gpu.backend import GpuBackend
from runtime.bundle import Bundle
from runtime.core.options import MatcherOptions
from runtime.core.profiling import ignore_stage
from runtime.core.request import MatchRequest, SearchWindow
from tests.helpers.images import load_stereo_pair, make_hard_pair, rotate_image
from tests.runtime.backends.gpu.reference import extract_reference_features, load_reference

MAX_KEYPOINTS = 300
SIZE = (320, 216)


def extract_pair(images, model="fast", max_keypoints=MAX_KEYPOINTS, max_side=None):
    return [extract_reference_features(model, image, max_keypoints, max_side=max_side) for image in images]


def create_window(features, half_size, offset=(0, 0)):
    return SearchWindow(features.keypoints + np.float32(offset), np.full_like(features.keypoints, half_size))


def compare_with_reference(
    backend_name, features0, features1, request, model="fast", record_stage=ignore_stage, **config_changes
):
    """Assert that the first run and the replayed graph give the reference's matches, and return those."""
    bundle = Bundle.open(model)
    config = replace(bundle.config, matching=replace(bundle.config.matching, **config_changes))
    options = MatcherOptions(max_keypoints=MAX_KEYPOINTS, precision="fp32")
    backend = GpuBackend(backend_name, replace(bundle, config=config), options)
    expected = replace(load_reference(model), config=config).match(features0, features1, request)
    actual = backend.match(features0, features1, request, record_stage)
    replayed = backend.match(features0, features1, request, ignore_stage)
    np.testing.assert_array_equal(replayed.indices, actual.indices)
    np.testing.assert_array_equal(replayed.points1, actual.points1)

    pair_codes = [matches.indices @ [len(features1), 1] for matches in (actual, expected)]
    _, rows, expected_rows = np.intersect1d(*pair_codes, return_indices=True)
    assert len(rows) >= 0.99 * max(len(actual), len(expected)), "more than rounding at the thresholds explains"
    assert actual.roll == expected.roll
    assert (np.diff(actual.indices[:, 0]) > 0).all()
    np.testing.assert_array_equal(actual.points0, features0.keypoints[actual.indices[:, 0]])
    np.testing.assert_allclose(actual.scores[rows], expected.scores[expected_rows], atol=1e-3)
    distances = np.abs(actual.points1[rows] - expected.points1[expected_rows]).max(1)
    assert (distances > 0.02).sum() <= 0.01 * len(rows)
    return actual


@pytest.fixture(scope="module")
def stereo_features():
    return extract_pair(load_stereo_pair(SIZE))


@pytest.mark.parametrize(
    "options", [{}, {"refine": False}, {"upright": True}, {"ratio": 0.8}], ids=lambda options: "-".join(options)
)
def test_request_options_equal_reference(stream, stereo_features, options):
    assert len(compare_with_reference("cuda", *stereo_features, MatchRequest(**options))) > 60


@pytest.mark.parametrize(("degrees", "scale"), [(90, 1.0), (-140, 0.6), (20, 1.9)])
def test_rotation_and_zoom_equal_reference(stream, degrees, scale):
    image = load_stereo_pair(SIZE)[0]
    features = extract_pair([image, rotate_image(image, degrees, scale)[0]])
    matches = compare_with_reference("cuda", *features, MatchRequest())
    assert len(matches) > 15
    assert abs((matches.roll + degrees + 180) % 360 - 180) < 45


@pytest.mark.parametrize("max_rotation_margin", [4, 1000])
def test_rotation_under_a_static_overlay_equals_reference(stream, max_rotation_margin):
    image = load_stereo_pair(SIZE)[0]
    rotated = np.rot90(image, 2).copy()
    rotated[:50] = image[:50]
    features = extract_pair([image, rotated])
    matches = compare_with_reference("cuda", *features, MatchRequest(), max_rotation_margin=max_rotation_margin)
    assert matches.roll == 180
    assert (np.abs(matches.points0 - matches.points1).max(1) < 1).sum() > 5


def test_downscaled_frames_of_large_images_equal_reference(stream):
    images = [load_stereo_pair((1000, 676))[0], load_stereo_pair((741, 500))[1]]
    features = extract_pair(images, max_side=300)
    assert len(compare_with_reference("cuda", *features, MatchRequest())) > 60


@pytest.mark.parametrize(
    ("half_size", "offset", "refine", "min_count", "max_count"),
    [((30, 2), (-10, 0), True, 60, 300), (25, (0, 0), False, 60, 300), (12, (60, 40), True, 0, 5)],
)
def test_windows_equal_reference(stream, stereo_features, half_size, offset, refine, min_count, max_count):
    window = create_window(stereo_features[0], half_size, offset)
    matches = compare_with_reference("cuda", *stereo_features, MatchRequest(window, refine=refine))
    assert min_count <= len(matches) <= max_count
    assert (np.abs(matches.points1 - window.centers[matches.indices[:, 0]]) <= half_size).all()


@pytest.mark.parametrize("has_window", [False, True])
def test_map_points_equal_reference(stream, stereo_features, has_window):
    left, right = stereo_features
    rotated = replace(left.take(slice(100, 200)), descriptors=np.roll(left.descriptors[100:200], 48, 1))
    points = Features.concatenate([left.take(slice(100)), rotated])
    window = create_window(points, 30) if has_window else None
    matches = compare_with_reference("cuda", points, right.take(slice(200)), MatchRequest(window))
    assert min(np.bincount(matches.indices[:, 0] // 100)) > 5


def test_features_without_frames_equal_reference(stream, stereo_features):
    features = [replace(each, frame=None) for each in stereo_features]
    matches = compare_with_reference("cuda", *features, MatchRequest())
    np.testing.assert_array_equal(matches.points1, features[1].keypoints[matches.indices[:, 1]])


def test_thresholds_come_from_the_bundle(stream, stereo_features):
    changes = {"max_seed_count": 40, "max_guide_match_count": 33, "irls_scales_px": (9.0, 5.0, 2.0)}
    compare_with_reference("cuda", *stereo_features, MatchRequest(), refinement_patch_size=11, **changes)


def test_retry_with_tilted_patterns_equals_reference(stream):
    image = load_stereo_pair(SIZE)[0]
    compressed = cv2.resize(image, (SIZE[0] * 2 // 5, SIZE[1]), interpolation=cv2.INTER_AREA)
    features = extract_pair([image, compressed])
    matches = compare_with_reference("cuda", *features, MatchRequest(), tilt_count=2, skip_tilt_min_fraction=0.9)
    untilted_matches = compare_with_reference("cuda", *features, MatchRequest(), tilt_count=0)
    assert matches.scores.mean() > untilted_matches.scores.mean() + 0.03


def test_verification_equals_reference(backend_name):
    features = extract_pair(make_hard_pair(), "spectral", 60)
    stages = []
    compare_with_reference(
        backend_name, *features, MatchRequest(verify=True), "spectral", lambda stage, *_: stages.append(stage)
    )
    assert "verify" in stages


@settings(max_examples=15)
@given(
    st.integers(0, 2**32 - 1).map(np.random.default_rng),
    st.sampled_from([(1, 1), (1, 70), (2, 2), (70, 1), (63, 130), (1100, 65), (65, 1100)]),
    st.sampled_from([24, 128, 200]),
    st.sampled_from([0, 3]),
)
def test_any_counts_and_descriptors_equal_reference(stream, rng, counts, descriptor_dim, sector):
    descriptors = rng.normal(size=(max(counts), descriptor_dim))
    points = rng.uniform(0, 300, (max(counts), 2))
    features = []
    for side, count in enumerate(counts):
        values = np.roll(descriptors[:count], side * sector * descriptor_dim // 8, 1)
        values = (values + rng.normal(0, 0.3, values.shape)) * rng.uniform(0.5, 9, (count, 1))
        values[5:7] = [np.nan, 0][side]
        ones = np.ones(count)
        keypoints = points[:count] * (1 + 0.1 * side) + rng.normal(0, 0.5, (count, 2))
        features.append(Features(keypoints, ones, values, ones, 0 * ones, (330, 330), "model", "identifier"))
    compare_with_reference("cuda", *features, MatchRequest())
