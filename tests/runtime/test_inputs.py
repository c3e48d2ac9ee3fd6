"""Edge cases of images, masks and options, through `Matcher`."""

import cv2
import numpy as np
import PIL.Image
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

from runtime import BackendError, InputError, Matcher, ModelError
from runtime.evaluation.parity import find_common_rows
from tests.helpers.images import assert_same_features, get_matcher, load_small_pair, load_stereo_pair


@pytest.fixture
def small_image():
    return load_small_pair()[0]


@pytest.mark.parametrize("gray_level", [0, 128, 255])
def test_constant_frame_has_no_keypoints(model, gray_level):
    assert not len(get_matcher(model, 256).extract(np.full((121, 163), gray_level, np.uint8)))


def test_blank_frames_give_empty_results_and_do_not_affect_the_next_pair(model, small_image):
    matcher = get_matcher(model, 256)
    blank = np.zeros_like(small_image)
    features0, features1 = matcher.extract_batch(load_small_pair())
    expected = matcher.match(features0, features1)
    for pair in (blank, features0), (features0, blank), (blank, blank):
        matches = matcher.match(*pair)
        assert matches.points0.shape == matches.points1.shape == matches.indices.shape == (0, 2)
        assert (matches.points0.dtype, matches.indices.dtype) == (expected.points0.dtype, expected.indices.dtype)
        assert matches.homography() is matches.fundamental() is matches.pose(np.eye(3), np.eye(3)) is None
    np.testing.assert_array_equal(matcher.match(small_image, features1).points1, expected.points1)


def test_unrelated_images_have_no_geometry(model, small_image):
    matcher = get_matcher(model, 256)
    features = matcher.extract(small_image)
    for image in skimage.data.coffee()[::2, ::2], np.random.default_rng(0).integers(0, 256, (150, 200), np.uint8):
        matches = matcher.match(features, matcher.extract(image))
        assert len(matches) < 30 and matches.homography() is None


def test_single_square_gives_distinct_keypoints_near_its_edge(model):
    image = np.zeros((160, 200), np.uint8)
    image[50:110, 70:130] = 255
    points = get_matcher(model, 4096).extract(image).keypoints
    assert len(points) >= 4 and len(np.unique(points, axis=0)) == len(points)
    edge_distances = np.abs(np.abs(points - [99.5, 79.5]).max(axis=1) - 30)
    assert edge_distances.max() < 17


@pytest.mark.parametrize("count", [1, 2, 127])
def test_small_feature_sets_match_themselves(model, small_image, count):
    matcher = get_matcher(model, 256)
    features = matcher.extract(small_image)
    for pair in (features.take(slice(count)), features), (features, features.take(slice(count))):
        indices0, indices1 = matcher.match(*pair).indices.T
        assert len(indices0) >= 0.95 * min(count, len(features)) and (indices0 == indices1).all()


def test_points_of_each_image_are_in_its_own_pixels(model):
    scene = load_stereo_pair((621, 419))[0]
    matcher = get_matcher(model, 256)
    matches = matcher.match(*matcher.extract_batch([scene[150:251], scene[125:286, 200:421]]))
    assert np.median(matches.points0 - matches.points1, axis=0) == pytest.approx([200, -25], abs=0.3)


@pytest.mark.parametrize("shape", [(1, 1), (9, 9), (17, 17), (31, 31), (1, 4000), (4000, 3)])
def test_tiny_frame_has_few_keypoints_inside_it(model, shape):
    matcher = get_matcher(model, 256)
    features = matcher.extract(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    assert len(matcher.match(features, features)) <= len(features) < 100
    assert ((features.keypoints >= 0) & (features.keypoints <= np.array(shape[::-1]) - 1)).all()


def test_downscaling_preserves_pixel_centers(model):
    image = load_stereo_pair((320, 240))[0]
    enlarged = cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    matches = get_matcher(model, 256, max_side=320).match(image, enlarged)
    errors = matches.points1 - (2 * matches.points0 + 0.5)
    inlier_errors = errors[np.abs(errors).max(axis=1) < 3]
    assert len(inlier_errors) > 100 and np.abs(inlier_errors.mean(axis=0)).max() < 0.1


def test_every_layout_of_the_same_pixels_gives_the_same_features(matcher, small_image):
    expected = matcher.extract(small_image)
    opaque = np.dstack([small_image] * 3 + [np.full_like(small_image, 255)])
    arrays = [small_image[..., None], opaque[..., :3], opaque, np.asfortranarray(small_image)]
    pil_images = [PIL.Image.fromarray(small_image).convert(mode) for mode in ("L", "P", "RGBA")]
    for image in arrays + pil_images:
        assert_same_features(matcher.extract(image), expected)


def test_color_arrays_are_bgr_and_pil_images_are_rgb(matcher):
    rgb = skimage.data.coffee()
    expected = matcher.extract(rgb[..., ::-1])
    assert_same_features(matcher.extract(PIL.Image.fromarray(rgb)), expected)
    assert_same_features(get_matcher(pixel_format="rgb").extract(rgb), expected)


@pytest.mark.parametrize(
    ("pixel_format", "pack"),
    [("nv12", lambda luma: np.vstack([luma, luma[:240]])), ("uyvy", lambda luma: np.dstack([~luma, luma]))],
)
def test_yuv_buffer_gives_the_features_of_its_luma(matcher, photo, pixel_format, pack):
    features = get_matcher(pixel_format=pixel_format).extract(pack(photo), np.ones_like(photo))
    assert_same_features(features, matcher.extract(photo))
    assert features.image_size == (640, 480)


@given(st.integers(0, 40), st.integers(0, 40), st.sampled_from([1, -1, 2]), st.sampled_from([1, -1, -2]))
def test_views_give_the_features_of_their_copies(top, left, row_step, column_step):
    view = load_small_pair()[0][top:, left:][::row_step, ::column_step]
    view.flags.writeable = False
    assert_same_features(get_matcher().extract(view), get_matcher().extract(view.copy()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda gray: gray.astype(np.uint16) * 257,
        lambda gray: gray / 255,
        lambda gray: gray.astype(np.float32),
        lambda gray: gray.astype(np.int32) - 128,
        lambda gray: (7000 + gray * (1000 / 255)).astype(np.uint16),
    ],
)
def test_other_depths_give_nearly_the_same_features(matcher, photo, convert):
    common_rows, _ = find_common_rows(matcher.extract(convert(photo)).keypoints, matcher.extract(photo).keypoints)
    assert len(common_rows) > 0.85 * 1024


def test_input_range_fixes_the_intensity_scale(small_image):
    expected = small_image // 2
    features = get_matcher(input_range=(1000, 1510)).extract(1000 + 2 * expected.astype(np.uint16))
    assert_same_features(features, get_matcher().extract(expected))


@pytest.mark.parametrize(("mean", "sigma", "dtype"), [(3, 0.5, "u1"), (800, 40, "u2"), (0.01, 0.002, "f4")])
def test_sensor_noise_has_few_keypoints(matcher, mean, sigma, dtype):
    assert len(matcher.extract(np.random.default_rng(0).normal(mean, sigma, (480, 640)).astype(dtype))) < 100


@pytest.mark.parametrize("has_mask", [False, True])
def test_rasters_with_a_nodata_border_register(matcher, photo, has_mask):
    footprint = cv2.fillPoly(np.zeros((400, 560), np.uint8), [np.int32([[60, 0], [559, 50], [500, 399], [0, 350]])], 1)
    rasters = [np.where(footprint, 7000.0 + crop, -9999) for crop in (photo[:400, :560], photo[30:430, 40:600])]
    fit = matcher.match(*matcher.extract_batch(rasters, [footprint] * 2 if has_mask else None)).homography()
    assert fit.matrix @ [280, 200, 1] == pytest.approx([240, 170, 1], abs=1)


def test_transparent_pixels_have_no_keypoints(model, small_image):
    image = cv2.cvtColor(small_image, cv2.COLOR_GRAY2BGRA)
    image[:, 110:, 3] = 0
    points = get_matcher(model, 256).extract(image).keypoints
    assert len(points) > 30 and points[:, 0].max() < 110


@pytest.mark.parametrize("ink_level", [0, 255])
def test_artwork_on_transparency_is_found(matcher, photo, ink_level):
    alpha = np.zeros((160, 360), np.uint8)
    for index, text in enumerate(["Sphinx of 27 black", "quartz & jade #4", "Fixed by 9 bolts"]):
        cv2.putText(alpha, text, (14, 45 + 45 * index), cv2.FONT_HERSHEY_SIMPLEX, 1.1, 255, 2, cv2.LINE_AA)
    scene = photo.copy()
    scene[200:360, 100:460] = alpha if ink_level else ~alpha
    fit = matcher.match(np.dstack([np.full_like(alpha, ink_level)] * 3 + [alpha]), scene).homography()
    assert fit.matrix @ [180, 80, 1] == pytest.approx([280, 280, 1], abs=1)


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (None, "cv2.imread"),
        ("absent.png", r"absent\.png"),
        (np.zeros((9, 9, 2), np.uint8), r"\(9, 9, 2\)"),
        (np.zeros((0, 9), np.uint8), r"\(0, 9\)"),
        (np.zeros((3, 40, 40), np.uint8), r"\(3, 40, 40\)"),
        (np.zeros((40, 40), complex), "complex128"),
        (np.full((99, 99), np.nan), "NaN"),
        (np.diag([np.inf] * 99), "infinity"),
        ({"a": 1}, "dict"),
        (np.broadcast_to(np.uint8(0), (10_001, 10_000)), "100 megapixels"),
    ],
)
def test_invalid_image_names_the_cause(matcher, image, expected_message):
    with pytest.raises(InputError, match=expected_message):
        matcher.extract(image)


@pytest.mark.parametrize("max_side", [None, 250])
def test_all_keypoints_lie_where_the_mask_is_nonzero(model, max_side):
    matcher = get_matcher(model, 64, max_side=max_side)
    photo = load_stereo_pair((320, 240))[0]
    mask = np.zeros_like(photo)
    assert not len(matcher.extract(photo[:99, :99], mask[:99, :99]))
    mask[:, 160:] = 255
    mask[::17] = 0
    columns, rows = np.rint(matcher.extract(photo, mask).keypoints).astype(int).T
    assert len(columns) == 64 and mask[rows, columns].all()
    with pytest.raises(InputError, match="mask is 320x239, but the image is 320x240"):
        matcher.extract(photo, mask[1:])


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"max_keypoints": 32_001}, InputError, "limit of 32000"),
        ({"max_keypoints": 0}, InputError, "max_keypoints"),
        ({"max_keypoints": 1.5}, InputError, "integer"),
        ({"threads": -1}, InputError, "threads"),
        ({"max_side": 3}, InputError, "max_side"),
        ({"input_range": (5, 5)}, InputError, "low < high"),
        ({"pixel_format": "yuv"}, InputError, "nv12"),
        ({"ratio": 0}, InputError, "ratio"),
        ({"model": "fats"}, ModelError, "accurate, fast"),
        ({"backend": "gpu"}, BackendError, "tensorrt"),
        ({"precision": "int4"}, BackendError, "int4"),
    ],
)
def test_invalid_option_is_named(options, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        Matcher(**options)
