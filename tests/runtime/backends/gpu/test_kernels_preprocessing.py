"""The conversion of images on the device, against `convert_frame`."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import InputError
from runtime.backends.gpu import wrap_device_array
from runtime.backends.gpu.cuda.launch import get_dtype
from runtime.backends.gpu.cuda.memory import allocate_tensor
from runtime.backends.gpu.preprocessing import FrameConverter, FrameUploader, check_conversion_flags
from runtime.core.options import PIXEL_FORMATS, MatcherOptions
from runtime.images.conversion import convert_frame
from runtime.pipeline.preprocessing import preprocess_image
from tests.runtime.backends.gpu.runners import InterfaceArray, copy_to_device

DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", ">u2", ">f4", "g"]
SHAPE = (36, 52)
VIEWS = [np.s_[:], np.s_[..., 0], np.s_[..., :3], np.s_[::-1, 3:40:2, 2::-1], np.s_[2:30, 5:45], np.s_[:, ::9, 1]]


def convert_on_device(stream, image, mask=None, **options):
    frame = preprocess_image(image, mask, MatcherOptions(**options))
    flags = allocate_tensor((), get_dtype("ConversionFlags"))
    converter = FrameConverter(stream, allocate_tensor(frame.shape, np.uint8), flags)
    uploader = FrameUploader()
    converter.convert(frame, *uploader.upload(stream, frame))
    check_conversion_flags(frame, stream.read_tensor(flags))
    return stream.read_tensor(converter.gray), stream.read_tensor(converter.mask)


def assert_equals_host_conversion(stream, image, mask=None, protocol=None, **options):
    expected_gray, expected_mask = convert_frame(preprocess_image(image, mask, MatcherOptions(**options)))
    if protocol:
        image = copy_to_device(stream, image, protocol)
        mask = None if mask is None else copy_to_device(stream, mask, protocol)
    gray, allowed = convert_on_device(stream, image, mask, **options)
    np.testing.assert_allclose(gray, expected_gray, atol=1)
    np.testing.assert_array_equal(allowed, True if expected_mask is None else expected_mask)


def create_scene(rng, shape):
    """Return a smooth float image from 0 to 1."""
    coarse = rng.random((6, 8, *shape[2:]))
    return cv2.resize(coarse, shape[1::-1]).reshape(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channel_shape", [(), (3,), (4,)])
def test_every_dtype_equals_host_conversion(stream, dtype, channel_shape):
    rng = np.random.default_rng(0)
    scene = create_scene(rng, SHAPE + channel_shape)
    kind = np.dtype(dtype).kind
    amplitude = 1.5 if kind == "f" else 120 if np.dtype(dtype).itemsize == 1 else 400
    image = (scene > 0.5 if kind == "b" else amplitude * (scene - 0.2 * (kind != "u"))).astype(dtype)
    assert_equals_host_conversion(stream, image)
    assert_equals_host_conversion(stream, image, rng.random(SHAPE) < 0.97, max_side=23, input_range=(-1, 300))


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("protocol", [None, "interface", "dlpack"])
def test_every_pixel_format_equals_host_conversion(stream, pixel_format, dtype, protocol):
    shape = (*SHAPE, 3) if pixel_format in ("bgr", "rgb") else SHAPE
    image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    assert_equals_host_conversion(stream, image, None, protocol, pixel_format=pixel_format)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("protocol", [None, "interface", "dlpack"])
def test_strided_images_and_masks_are_read_in_place(stream, view, protocol):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (*SHAPE, 4), np.uint8)[view]
    mask = (rng.random((*SHAPE, 4)) < 0.9).astype(np.float32)[view]
    for max_side in None, 17:
        assert_equals_host_conversion(stream, image, mask, protocol, max_side=max_side)
    if protocol:
        np.testing.assert_array_equal(wrap_device_array(copy_to_device(stream, image, protocol)), image)


@settings(max_examples=20)
@given(
    st.integers(0, 2**32 - 1).map(np.random.default_rng),
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from([(1000, 0), (1000, 5), (0, 5), (0, 0)]),
    st.sampled_from([None, -9999, 0, 30000]),
    st.sampled_from([None, 0.0, 0.5]),
)
def test_intensity_range_equals_host_estimate(stream, rng, shape, amplitudes, outlier_value, mask_density):
    scene_amplitude, noise_sigma = amplitudes
    image = 7000 + scene_amplitude * create_scene(rng, shape) + rng.normal(0, noise_sigma, shape)
    if outlier_value is not None:
        image[: shape[0] // 3] = outlier_value
    mask = None if mask_density is None else rng.random(shape) < mask_density
    assert_equals_host_conversion(stream, image.astype(np.float32), mask)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_non_finite_pixel_is_an_error_unless_masked(stream, value, dtype):
    image = create_scene(np.random.default_rng(0), SHAPE).astype(dtype)
    image[5, 7] = value
    assert_equals_host_conversion(stream, image, np.isfinite(image))
    with pytest.raises(InputError, match="NaN or infinity"):
        convert_on_device(stream, image, max_side=20)


def test_fully_transparent_image_logs_a_warning(stream, caplog):
    image = np.full((*SHAPE, 4), 255, np.uint8)
    convert_on_device(stream, image)
    assert not caplog.text
    image[..., 3] = 0
    convert_on_device(stream, image)
    assert "fully transparent" in caplog.text


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"strides": (10, 3)}, "aligned"), ({"typestr": ">u2"}, "little-endian"), ({"mask": object()}, "masked")],
)
def test_unreadable_gpu_array_is_rejected(stream, entries, message):
    array = InterfaceArray(allocate_tensor(64).address, (4, 4), np.uint16)
    array.__cuda_array_interface__.update(entries)
    with pytest.raises(InputError, match=message):
        convert_on_device(stream, array)
