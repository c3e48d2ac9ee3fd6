"""The conversion kernel against `convert_frame`, with bounds checking on."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.backends.cpu.conversion import convert_to_gray
from runtime.backends.cpu.loader import allocate_aligned, load_core
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.frame import Frame, compute_downscaled_shape
from runtime.images.conversion import convert_frame
from tests.helpers.images import generators


@pytest.fixture(scope="module")
def core():
    return load_core(check_bounds=True)


@pytest.fixture(scope="module")
def pool(core):
    return ThreadPool(core, 2)


def generate_pixels(rng, shape, dtype, content):
    maximum = np.iinfo(dtype).max
    if content == "noise":
        return rng.integers(0, rng.choice([1, 2, 5, maximum]), shape, dtype, endpoint=True)
    ramp = np.linspace(0.3, 0.5, shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    pixels = ((ramp + rng.normal(0, 0.002, shape)) * maximum).astype(dtype)
    pixels[rng.random(shape[:2]) < 0.03] = maximum
    pixels[: shape[0] // 3] = 0
    return pixels


@settings(max_examples=300)
@given(
    generators,
    st.tuples(st.integers(1, 60), st.integers(1, 150)),
    st.sampled_from([np.uint8, np.uint16]),
    st.sampled_from([("gray", ()), ("bgr", (3,)), ("rgb", (3,)), ("bgr", (4,)), ("rgb", (4,))]),
    st.sampled_from(["noise", "ramp"]),
    st.sampled_from([None, 5, 23, 64]),
    st.sampled_from([None, (100.5, 30_000.0)]),
    st.sampled_from([None, (bool, ()), (np.uint8, (3,)), (np.float32, ())]),
    st.sampled_from([np.s_[:], np.s_[:, 1:], np.s_[::-1, ::2]]),
)
def test_kernel_equals_reference(
    core, pool, rng, shape, dtype, layout, content, max_side, input_range, mask_type, view
):
    shape = (shape[0], shape[1] + 1)
    pixel_format, channels = layout
    pixels = generate_pixels(rng, shape + channels, dtype, content)[view]
    mask = None if mask_type is None else (rng.random(shape + mask_type[1]) < 0.97).astype(mask_type[0])[view]
    frame = Frame(pixels, pixel_format, mask, input_range, compute_downscaled_shape(pixels.shape, max_side))
    gray, allowed = convert_to_gray(core, pool, frame)
    expected_gray, expected_allowed = convert_frame(frame)
    assert not np.shares_memory(gray, pixels)
    is_exact = frame.shape == pixels.shape[:2] and channels != (4,) and dtype == np.uint8
    assert np.abs(gray.astype(int) - expected_gray).max() <= (0 if is_exact else 1)
    np.testing.assert_array_equal(
        *(np.ones(gray.shape, bool) if each is None else each for each in (allowed, expected_allowed))
    )


def test_large_image_is_converted_in_bands(core, pool):
    pixels = np.random.default_rng(0).integers(0, 256, (901, 1203, 3), np.uint8)
    frame = Frame(pixels, "bgr", pixels[..., 0] > 0, None, compute_downscaled_shape(pixels.shape, 500))
    for actual, expected in zip(convert_to_gray(core, pool, frame), convert_frame(frame), strict=True):
        assert np.abs(actual.astype(int) - expected).max() <= (actual.dtype == np.uint8)


@pytest.mark.parametrize(("offset", "row_stride", "is_valid"), [(8, -4, True), (7, -4, False), (1, 4, False)])
def test_view_must_lie_inside_its_buffer(core, pool, offset, row_stride, is_valid):
    kernels = core.conversion
    data = np.arange(12, dtype=np.uint8)
    no_mask = kernels.ImageView(data, 0, 0, 0, 0, 1, 1)
    conversion = kernels.Conversion(kernels.ImageView(data, offset, row_stride, 3, 4, 1, 1), False, no_mask, 0, 0, 3, 4)
    gray = np.zeros((3, 4), np.uint8)
    assert (
        kernels.convert_image(pool.handle, conversion, allocate_aligned(4096), gray, np.empty((0, 0), bool)) == is_valid
    )
    np.testing.assert_array_equal(gray, data.reshape(3, 4)[::-1] * is_valid)
