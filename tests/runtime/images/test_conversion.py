import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

from runtime import InputError
from runtime.core.options import MatcherOptions
from runtime.images import to_grey, to_uint8
from runtime.images.conversion import BACKGROUND_GRAY, convert_frame
from runtime.images.intensity import estimate_intensity_range
from runtime.pipeline.preprocessing import preprocess_image
from tests.helpers.images import generators


def convert(image, mask=None, **options):
    return convert_frame(preprocess_image(image, mask, MatcherOptions(**options)))


def make_footprint(shape):
    """Return the valid region of a rotated raster: less than half of it."""
    height, width = shape
    corners = np.int32([[width // 2, 0], [width - 1, height // 2], [width // 2, height - 1], [40, height // 2]])
    return cv2.fillPoly(np.zeros(shape, np.uint8), [corners], 1) > 0


def assert_full_contrast(actual, expected):
    slope = np.polyfit(expected.ravel(), actual.ravel(), 1)[0]
    assert 0.9 < slope < 1.25 and np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.998


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(
    ("nodata", "dtype"),
    [(-9999, "f4"), (-32768, "i2"), (0, "u2"), (65535, ">u2"), (-3.4028235e38, "f4"), (-1.7e308, "f8"), (1e20, "f4")],
)
def test_nodata_does_not_affect_the_range(photo, nodata, dtype, has_mask):
    footprint = make_footprint(photo.shape)
    raster = np.where(footprint, 7000.0 + photo, nodata).astype(dtype)
    gray, _ = convert(raster, footprint if has_mask else None)
    assert_full_contrast(gray[footprint], photo[footprint])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_non_finite_pixels_are_accepted_only_under_the_mask(photo, value, channel_count):
    footprint = make_footprint(photo.shape)
    raster = np.dstack([np.where(footprint, photo / 255, value)] * channel_count)
    gray, _ = convert(raster, footprint)
    assert_full_contrast(gray[footprint], photo[footprint])
    assert not gray[~footprint].any()
    footprint[0, 0] = True
    with pytest.raises(InputError, match="NaN or infinity"):
        convert(raster, footprint)


@pytest.mark.parametrize("side", [1, 30, 150])
def test_hot_object_does_not_flatten_the_scene(photo, side):
    frame = 7000 + photo.astype(np.uint16)
    frame[:side, :side] = np.random.default_rng(0).integers(20_000, 30_000, (side, side))
    assert_full_contrast(to_grey(frame)[side:], photo[side:])


@pytest.mark.parametrize(("mean", "sigma", "dtype"), [(100, 0.5, "u2"), (800, 60, "u2"), (0.012, 0.002, "f4")])
def test_sensor_noise_is_not_amplified(mean, sigma, dtype):
    frame = np.random.default_rng(0).normal(mean, sigma, (480, 640)).astype(dtype)
    assert to_grey(frame).std() < 0.7


def test_sparse_bright_objects_keep_their_texture(photo):
    frame = np.random.default_rng(0).normal(200, 3, photo.shape)
    frame[200:300, 300:400] += 12.0 * photo[200:300, 300:400]
    gray = to_grey(frame.astype(np.uint16))
    assert_full_contrast(gray[200:300, 300:400], photo[200:300, 300:400])


@given(generators, st.sampled_from(["?", "i1", "u2", "i4", "u8", "f2", "f8"]), st.integers(1, 99), st.integers(1, 4))
def test_range_is_never_empty(generator, dtype, side, level_count):
    luma = generator.integers(0, level_count, (side, 7)).astype(dtype)
    low, high = estimate_intensity_range(luma, generator.random(luma.shape) < generator.random())
    assert -np.inf < low < high < np.inf
    assert to_grey(luma).shape == luma.shape


def test_input_range_clips_and_rounds():
    values = np.array([[0, 1000, 1003.2, 1510, 65535]], np.float32)
    assert to_grey(values, (1000, 1510)).tolist() == [[0, 0, 2, 255, 255]]


@pytest.mark.parametrize(("dtype", "maximum"), [("u1", 255), ("u2", 65535), ("f4", 1), ("f8", 1)])
def test_alpha_is_composited_and_masks_hidden_pixels(dtype, maximum):
    image = (np.array([[[1, 1, 1, 0], [0, 0, 0, 0.5], [1, 1, 1, 0.5], [1, 1, 1, 1]]]) * maximum).astype(dtype)
    gray, mask = convert(image, input_range=(0, maximum))
    np.testing.assert_allclose(gray, [[BACKGROUND_GRAY, 64, 191, 255]], atol=1)
    assert mask.tolist() == [[False, True, True, True]]
    np.testing.assert_array_equal(to_uint8(image, (0, maximum)), np.dstack([gray] * 3))


def test_fully_transparent_image_logs_a_warning(photo, caplog):
    _, mask = convert(np.dstack([photo] * 3 + [0 * photo]))
    assert not mask.any() and "fully transparent" in caplog.text


def test_downscaled_mask_excludes_every_pixel_that_overlaps_a_masked_one():
    mask = np.ones((48, 48), bool)
    mask[10, 20] = False
    _, frame_mask = convert(np.zeros((48, 48), np.uint8), mask, max_side=16)
    assert np.argwhere(~frame_mask).tolist() == [[3, 6]]


@pytest.mark.parametrize(
    ("pixel_format", "pack"),
    [
        ("nv12", lambda luma, chroma: np.vstack([luma, chroma[:240]])),
        ("i420", lambda luma, chroma: np.vstack([luma, chroma[:240]])[..., None]),
        ("yuyv", lambda luma, chroma: np.dstack([luma, chroma])),
        ("uyvy", lambda luma, chroma: np.dstack([chroma, luma])),
        ("yuyv", lambda luma, chroma: np.dstack([luma, chroma]).reshape(480, -1)),
        ("uyvy", lambda luma, chroma: np.dstack([chroma, luma]).reshape(480, -1)),
    ],
)
def test_luma_of_a_yuv_buffer_is_read_without_a_copy(photo, pixel_format, pack):
    buffer = pack(photo, 255 - photo)
    gray, _ = convert(buffer, pixel_format=pixel_format)
    np.testing.assert_array_equal(gray, photo)
    assert np.shares_memory(gray, buffer)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "grbg", "gbrg"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_bayer_mosaic_gives_the_luma_of_its_colors(pattern, dtype):
    rgb = cv2.GaussianBlur(skimage.data.coffee(), (0, 0), 2)
    mosaic = np.empty(rgb.shape[:2], dtype)
    for index, color in enumerate(pattern):
        sites = np.s_[index // 2 :: 2, index % 2 :: 2]
        mosaic[sites] = rgb[sites][..., "rgb".index(color)]
    gray, _ = convert(mosaic, pixel_format=f"bayer_{pattern}", input_range=(0, 255))
    assert cv2.absdiff(gray, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)).mean() < 1


def test_rgb_applies_to_arrays_but_not_to_files(tmp_path):
    rgb = skimage.data.coffee()
    cv2.imwrite(str(tmp_path / "image.bmp"), rgb[..., ::-1])
    for image in rgb, tmp_path / "image.bmp":
        np.testing.assert_array_equal(convert(image, pixel_format="rgb")[0], to_grey(rgb[..., ::-1]))


@pytest.mark.parametrize(
    ("pixel_format", "shape"),
    [("nv12", (100, 64)), ("i420", (90, 64, 3)), ("yuyv", (64, 64, 3)), ("uyvy", (64, 63)), ("bayer_rggb", (9, 9, 3))],
)
def test_buffer_of_another_shape_is_rejected(pixel_format, shape):
    with pytest.raises(InputError, match=f"{shape[0]}, {shape[1]}.*{pixel_format}"):
        convert(np.zeros(shape, np.uint8), pixel_format=pixel_format)


def test_transparent_pixels_of_a_mask_file_are_masked(tmp_path):
    cv2.imwrite(str(tmp_path / "mask.png"), np.uint8([[[255, 255, 255, 0], [0, 0, 0, 255], [0, 9, 0, 255]]]))
    assert convert(np.zeros((1, 3), np.uint8), tmp_path / "mask.png")[1].tolist() == [[False, False, True]]
