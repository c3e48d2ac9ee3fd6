"""The refinement on known warps, compiled with bounds checking and in PyTorch."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.backends.cpu.loader import load_core
from runtime.backends.cpu.matching import create_config_struct
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.config import MatchingConfig
from runtime.core.constants import MAX_REFINEMENT_PATCH_SIZE
from tests.helpers.images import generators, rotate_image
from train.ops import refinement

CONFIG = MatchingConfig()


def blur_compiled(frame, zoom, config):
    core = load_core(check_bounds=True)
    height, width = frame.shape
    stride = (width // 64 + 1) * 64
    image = core.refinement.BlurredImage(
        pixels=np.full((height + 1) * stride, 0xFFFF, np.uint16),
        ring=np.empty((16, stride), np.uint16),
        padded_row=np.empty(stride + 11, np.uint8),
        width=width,
        height=height,
        stride=stride,
    )
    core.refinement.blur_frame(create_config_struct(core, config), frame, zoom, image)
    return image


def align_compiled(frames, points0, points1, affines, zoom=1.0, config=CONFIG):
    core = load_core(check_bounds=True)
    pool = ThreadPool(core, 2)
    image0 = blur_compiled(frames[0], 1 / zoom, config)
    image1 = blur_compiled(frames[1], zoom, config)
    result = core.refinement.Alignments(points0, points1.copy(), affines.reshape(-1, 4), np.empty(len(points0), bool))
    core.refinement.align_patches(pool.handle, create_config_struct(core, config), image0, image1, result)
    return result.points1, result.is_valid


def align_reference(frames, points0, points1, affines, zoom=1.0, config=CONFIG):
    image0 = refinement.blur_frame(torch.tensor(frames[0]), 1 / zoom, config)
    image1 = refinement.blur_frame(torch.tensor(frames[1]), zoom, config)
    aligned, is_valid = refinement.align_patches(
        image0, image1, *map(torch.tensor, (points0, points1, affines)), config
    )
    return aligned.numpy(), is_valid.numpy()


for_each_aligner = pytest.mark.parametrize("align_points", [align_compiled, align_reference])


def make_warped_corners(photo, degrees, zoom):
    """Return the two frames, corners of the first, their true positions in the second, and the true affines."""
    warped, homography = rotate_image(photo, degrees, zoom)
    points0 = cv2.goodFeaturesToTrack(photo, 400, 0.01, 8)[:, 0]
    points1 = cv2.perspectiveTransform(points0[None], homography)[0]
    is_visible = ((points1 > 20) & (points1 < np.array(photo.shape[::-1]) - 20)).all(1)
    affines = np.tile(homography[:2, :2].astype(np.float32), (is_visible.sum(), 1, 1))
    return [photo, warped], points0[is_visible], points1[is_visible], affines


@for_each_aligner
@pytest.mark.parametrize(("degrees", "zoom"), [(0, 1), (130, 1.5), (-20, 0.6)])
def test_alignment_recovers_subpixel_positions_under_gain_and_bias(align_points, photo, degrees, zoom):
    frames, points0, expected, affines = make_warped_corners(photo, degrees, zoom)
    frames[1] = frames[1] // 2 + 60
    initial = expected + np.random.default_rng(0).uniform(-1.5, 1.5, expected.shape).astype(np.float32)
    aligned, is_valid = align_points(frames, points0, initial, affines, zoom)
    assert is_valid.mean() > 0.95
    assert np.median(np.linalg.norm(aligned - expected, axis=1)) < 0.12


@for_each_aligner
def test_wrong_affine_does_not_bias_the_alignment(align_points, photo):
    frames, points0, expected, affines = make_warped_corners(photo, 0, 1)
    errors = []
    for damping in (CONFIG.refinement_affine_damping, 1e6):
        config = MatchingConfig(refinement_affine_damping=damping)
        aligned, _ = align_points(frames, points0, expected, 1.15 * affines, config=config)
        errors.append(np.median(np.linalg.norm(aligned - expected, axis=1)))
    assert errors[0] < 0.6 * errors[1]


@for_each_aligner
def test_alignment_is_invalid_on_flat_or_unrelated_patches(align_points, photo):
    _, points, _, affines = make_warped_corners(photo, 0, 1)
    noise = np.random.default_rng(0).integers(0, 256, photo.shape, np.uint8)
    flat = np.full_like(photo, 200)
    for frames in ([photo, flat], [flat, photo], [flat, flat]):
        assert not align_points(frames, points, points, affines)[1].any()
    assert align_points([photo, noise], points, points, affines)[1].mean() < 0.05


@given(generators, st.integers(1, 30), st.integers(1, 140), st.floats(0.2, 6))
def test_blur_equals_reference(rng, height, width, zoom):
    frame = rng.choice(np.uint8([0, 255, 255, 90]), (height, width))
    image = blur_compiled(frame, zoom, CONFIG)
    actual = image.pixels.reshape(-1, image.stride)[:height, :width] / 128
    np.testing.assert_allclose(actual, refinement.blur_frame(torch.tensor(frame), zoom, CONFIG), atol=3)  # 8-bit taps


@given(generators, st.integers(1, 300), st.integers(5, MAX_REFINEMENT_PATCH_SIZE), st.integers(1, 5))
def test_alignment_equals_reference(photo, rng, count, patch_size, iteration_count):
    config = MatchingConfig(refinement_patch_size=patch_size, refinement_iteration_count=iteration_count)
    frames = [photo[100:200, 200:330].copy(), photo[101:190, 201:333].copy()]
    points0 = rng.uniform(-3, 125, (count, 2)).astype(np.float32)
    affines = (np.eye(2) + rng.normal(0, 0.05, (count, 2, 2))).astype(np.float32)
    actual, is_valid = align_compiled(frames, points0, points0, affines, config=config)
    expected, expected_validity = align_reference(frames, points0, points0, affines, config=config)
    is_different = (is_valid != expected_validity) | (is_valid & (np.abs(actual - expected).max(1) > 0.05))
    assert is_different.sum() <= 1 + count // 50
    np.testing.assert_array_equal(actual[~is_valid], points0[~is_valid])
