"""`Matcher` on real photos."""

import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Features, InputError, ModelError, samples
from runtime.core.geometry import warp_points
from runtime.evaluation import metrics
from tests.helpers.images import add_noise, get_matcher, load_scenes, load_small_pair, load_stereo_pair, rotate_image


def compute_stereo_errors(matches):
    """Return the errors in px of matches of the sample pair, where its disparity is known."""
    x, y = np.rint(matches.points0).astype(int).T
    disparities = skimage.data.stereo_motorcycle()[2][y, x]
    expected_points = matches.points0 - np.c_[disparities, np.zeros(len(x))]
    errors = np.linalg.norm(expected_points - matches.points1, axis=1)
    return errors[np.isfinite(errors)]


def test_matches_a_real_stereo_pair(model):
    matcher = get_matcher(model)
    features0, features1 = matcher.extract_batch([samples.LEFT, samples.RIGHT])
    assert len(features0) == 1024
    assert (np.diff(features0.scores) <= 0).all()
    np.testing.assert_allclose(np.linalg.norm(features0.descriptors, axis=1), 1, atol=1e-4)

    matches = matcher.match(features0, features1)
    is_correct = compute_stereo_errors(matches) < 3
    assert is_correct.sum() > 350
    assert is_correct.mean() > 0.85
    np.testing.assert_array_equal(matches.points0, features0.keypoints[matches.indices[:, 0]])
    assert all(len(set(column)) == len(matches) for column in matches.indices.T)

    unrefined = matcher.match(features0, features1, refine=False)
    np.testing.assert_array_equal(unrefined.points1, features1.keypoints[unrefined.indices[:, 1]])


@settings(max_examples=6)
@given(degrees=st.floats(-180, 180))
def test_any_rotation_gives_the_correct_homography(model, degrees):
    photo = load_stereo_pair((400, 300))[0]
    rotated, homography = rotate_image(photo, degrees)
    matches = get_matcher(model, 400).match(photo, rotated)
    assert metrics.compute_corner_error(matches.homography(), homography, photo.shape) < 1.5
    assert abs((matches.roll + degrees + 180) % 360 - 180) < 35


def test_roll_includes_the_angles_of_described_points(matcher, photo):
    points = matcher.extract(photo).keypoints[:200]
    rotated, homography = rotate_image(photo, 180)
    features1 = matcher.describe(rotated, warp_points(points, homography), angles=np.full(200, np.pi / 2))
    assert matcher.match(matcher.describe(photo, points), features1).roll == 180


def test_upright_disables_the_rotation_search(photo):
    assert get_matcher(upright=True).match(photo, photo[::-1, ::-1]).homography() is None


@pytest.mark.parametrize("model", ["fast", "accurate"])
def test_threefold_zoom_gives_the_correct_homography(model, photo):
    zoomed, homography = rotate_image(photo, 20, 3)
    fit = get_matcher(model).match(zoomed, photo).homography()
    assert metrics.compute_corner_error(fit, np.linalg.inv(homography), photo.shape) < 0.5


@pytest.mark.parametrize("model", ["fast", "accurate"])
def test_refinement_reaches_a_fifth_of_a_pixel(model, photo):
    warped, homography = rotate_image(photo, 10, 1.2)
    fractions = {}
    for refine in False, True:
        matches = get_matcher(model).match(photo, warped, refine=refine)
        fractions[refine] = metrics.is_correct(matches.points0, matches.points1, homography, 0.2).mean()
    assert fractions[True] > max(0.7, 2 * fractions[False])


def test_refinement_confirms_additional_guided_matches(photo):
    warped, homography = rotate_image(cv2.GaussianBlur(photo, (0, 0), 2), 10, 0.8)
    unrefined = get_matcher("accurate").match(photo, warped, refine=False)
    refined = get_matcher("accurate").match(photo, warped)
    assert len(refined) > len(unrefined)
    assert metrics.is_correct(refined.points0, refined.points1, homography).mean() > 0.95


def test_consensus_outperforms_the_ratio_test_in_low_light(photo):
    warped, homography = rotate_image(photo, 15, 0.7)
    dark = add_noise(warped / 8 + 5)
    consensus_matches = get_matcher().match(photo, dark)
    ratio_matches = get_matcher(ratio=0.9).match(photo, dark)
    consensus_correct = metrics.is_correct(consensus_matches.points0, consensus_matches.points1, homography)
    ratio_correct = metrics.is_correct(ratio_matches.points0, ratio_matches.points1, homography)
    assert consensus_correct.sum() > ratio_correct.sum()
    assert consensus_correct.mean() > ratio_correct.mean()


@pytest.mark.parametrize(("model", "tolerance"), [("fast", 2), ("accurate", 0.5)])
def test_stereo_matches_stay_within_tolerance(model, tolerance):
    matches = get_matcher(model).match_stereo(samples.LEFT, samples.RIGHT, max_disparity=70, tolerance=tolerance)
    disparities, row_offsets = (matches.points0 - matches.points1).T
    assert np.abs(row_offsets).max() <= tolerance + 1e-3
    assert -tolerance - 1e-3 <= disparities.min() < disparities.max() <= 70 + tolerance + 1e-3
    is_correct = compute_stereo_errors(matches) < 3
    assert is_correct.sum() > 280
    assert is_correct.mean() > 0.85


def test_map_points_from_rotated_keyframes_match_a_frame(matcher, photo):
    keyframes = [rotate_image(photo, degrees, scale) for degrees, scale in ((5, 1.1), (90, 0.9), (200, 1))]
    feature_sets = []
    for index, (image, homography) in enumerate(keyframes):  # each contributes a different third of the photo
        mask = np.zeros_like(photo)
        mask[160 * index : 160 * (index + 1)] = 1
        feature_sets.append(get_matcher("fast", 300).extract(image, cv2.warpPerspective(mask, homography, (640, 480))))
    map_features = Features.concatenate(feature_sets)
    expected_points = np.concatenate(
        [
            cv2.perspectiveTransform(features.keypoints[None], np.linalg.inv(homography))[0]
            for features, (_, homography) in zip(feature_sets, keyframes, strict=True)
        ]
    )
    matches = matcher.match(map_features, photo)
    is_correct = np.linalg.norm(expected_points[matches.indices[:, 0]] - matches.points1, axis=1) < 3
    assert is_correct.mean() > 0.92
    assert np.bincount(matches.indices[is_correct, 0] // 300).min() > 30

    swapped = matcher.match(photo, map_features)
    assert set(map(tuple, swapped.indices[:, ::-1])) == set(map(tuple, matches.indices))
    assert (np.diff(swapped.indices[:, 0]) > 0).all()


def test_spread_covers_more_cells(photo):
    cell_counts = {}
    for spread in False, True:
        keypoints = get_matcher("fast", 256, spread=spread).extract(photo).keypoints
        cell_counts[spread] = len(np.unique(keypoints // 70, axis=0))
    assert cell_counts[True] > 1.3 * cell_counts[False]


def test_describe_reproduces_extracted_descriptors(model):
    matcher = get_matcher(model, 256, max_side=200)
    image = load_small_pair()[0]
    expected = matcher.extract(image).take(slice(None, None, -1))
    actual = matcher.describe(image, expected.keypoints[:, None], expected.sizes, expected.angles)
    np.testing.assert_array_equal(actual.keypoints, expected.keypoints)
    np.testing.assert_allclose(actual.sizes, expected.sizes, rtol=1e-5)
    assert np.percentile((actual.descriptors * expected.descriptors).sum(1), 10) > 0.9


def test_describe_validates_its_points(matcher):
    image = load_small_pair()[0]
    assert not len(matcher.describe(image, []))
    with pytest.raises(InputError, match="outside the 223x151 image"):
        matcher.describe(image, [[10, 10], [223, 10]])
    with pytest.raises(InputError, match=r"sizes must have shape \(1,\)"):
        matcher.describe(image, [[10, 10]], sizes=[1, 2])


def test_detector_maps_agree_with_the_keypoints(model):
    matcher = get_matcher(model, 256)
    image = load_small_pair()[0]
    maps = matcher.compute_maps(image)
    assert maps.score.shape == image.shape
    assert (maps.scale is not None) == (maps.orientation is not None) == (model == "rfnet")
    y, x = np.unravel_index(maps.score[8:-8, 8:-8].argmax(), maps.score[8:-8, 8:-8].shape)
    assert np.linalg.norm(matcher.extract(image).keypoints - [x + 8, y + 8], axis=1).min() < 3.5


def test_score_patches_separates_matching_from_random_pairs(photo):
    matcher = get_matcher("spectral")
    patches = photo[100:356, 128:640].reshape(4, 64, 8, 64).swapaxes(1, 2).reshape(-1, 64, 64)
    positive_scores = matcher.score_patches(patches, 255 - patches)
    assert np.median(positive_scores) > 0.9
    assert np.median(matcher.score_patches(patches, np.roll(patches, 5, 0))) < 0.1
    np.testing.assert_allclose(matcher.score_patches(patches / 255, (255 - patches) / 255), positive_scores, atol=0.02)
    assert matcher.score_patches(patches[:0], patches[:0]).shape == (0,)


def test_score_patches_validates_its_arguments():
    patches = np.full((4, 64, 64), 200, np.uint8)
    for invalid, expected_message in (
        (patches[1:], "first has 3"),
        (patches[:, 1:], "64, 64"),
        (patches * 1.0, "0 to 1"),
    ):
        with pytest.raises(InputError, match=expected_message):
            get_matcher("spectral").score_patches(invalid, patches)
    with pytest.raises(ModelError, match="no verifier"):
        get_matcher().score_patches(patches, patches)


def test_results_convert_to_opencv_types(matcher):
    features0, features1 = matcher.extract_batch(load_scenes()[:1] * 2)
    keypoints = features0.to_cv_keypoints()
    np.testing.assert_array_equal(cv2.KeyPoint.convert(keypoints), features0.keypoints)
    assert {keypoint.octave for keypoint in keypoints} == {0, 1, 2}
    matches = matcher.match(features0, features1.take(slice(None, None, -1)))
    assert [[match.queryIdx, match.trainIdx] for match in matches.to_cv_matches()] == matches.indices.tolist()


@pytest.mark.parametrize(
    ("shape", "expected_message"),
    [((60000, 60000), "100 megapixels"), ((480,), "height, width"), ((9, 9, 10**9), "channels")],
)
def test_warmup_rejects_an_invalid_shape_before_allocating(matcher, shape, expected_message):
    with pytest.raises(InputError, match=expected_message):
        matcher.warmup(shape)
