"""The reference of the extraction stages, on inputs whose results are known."""

import math

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.core.config import SamplingPattern, SelectionConfig, SoftmaxNmsHead, VotingHead
from tests.helpers.images import generators, load_small_pair
from train.ops.chunking import map_chunks
from train.ops.heads import ScoreMaps, accumulate_votes, compute_angle, compute_corner_response, softmax_nms
from train.ops.noise import compute_signal_mask
from train.ops.patches import build_pyramid, sample_patches
from train.ops.selection import find_local_maxima, select_keypoints

RAW_PATTERN = SamplingPattern(np.float32([[0, 0, 0], [2, 0, 0], [0, 3, 1]]), 2, log_offset=None, variance_epsilon=None)


def test_the_pyramid_equals_opencvs():
    gray = load_small_pair()[0]
    expected = gray.astype(np.float32)
    for level in build_pyramid(torch.tensor(gray), RAW_PATTERN):
        np.testing.assert_allclose(level, expected, atol=1e-3)
        expected = cv2.pyrDown(expected, borderType=cv2.BORDER_REPLICATE)


def test_the_corner_response_is_zero_on_an_edge_and_highest_at_a_corner():
    frame = torch.zeros(30, 30)
    frame[15:, 15:] = 100
    response = compute_corner_response(frame)
    assert divmod(response.argmax().item(), 30) in {(15, 15), (16, 16)}
    assert response[22:].abs().max() < 1e-4 * response.max()


def test_softmax_nms_takes_the_scale_and_angle_of_the_strongest_layer():
    maps = torch.zeros(7, 20, 20)
    maps[1, 10, 12] = 5  # the response of layer 1
    maps[[2, 5, 6]] = 1  # layer 0 points along x, layer 1 along y, and every weight is 1
    score, scale, angle = softmax_nms(maps, SoftmaxNmsHead(scales=(1.0, 3.0)))
    assert score[10, 12] == pytest.approx(math.exp(15) / (math.exp(15) + 2 * 15 * 15 - 1))
    assert scale[10, 12] == pytest.approx(3)
    assert angle[10, 12] == pytest.approx(math.pi / 2)


def test_the_angle_equals_atan2_and_has_a_finite_gradient_at_the_origin():
    x = torch.tensor([1.0, 0, -1, -1, 0, -3, 0], requires_grad=True)
    y = torch.tensor([0.0, 2, 1, -1, -2, 0, 0])
    angles = compute_angle(x, y)
    torch.testing.assert_close(angles, torch.atan2(y, x))
    assert torch.autograd.grad(angles.sum(), x)[0].isfinite().all()


def test_a_vote_has_its_weight_and_its_centroid_at_the_predicted_point():
    maps = torch.zeros(3, 5, 5)
    maps[:, 2, 1] = torch.tensor([3.75, 1.0, 2.0])  # the window at (3.5, 7.5)
    maps[:, 0, 0] = torch.tensor([-9.0, 0.0, 5.0])  # outside the frame
    votes = accumulate_votes(maps, 20, 20, VotingHead())
    assert votes.sum() == pytest.approx(2)
    assert votes.sum(0) @ torch.arange(20.0) / 2 == pytest.approx(7.25)
    assert votes.sum(1) @ torch.arange(20.0) / 2 == pytest.approx(8.5)


@given(generators, st.sampled_from([1, 3, 5]))
def test_a_local_maximum_is_the_first_highest_pixel_of_its_window(rng, window_size):
    score = rng.integers(0, 12, (12, 14)).astype(np.float32)  # with many ties
    radius = window_size // 2
    expected = np.zeros(score.shape, bool)
    for y, x in np.argwhere(score[2:-2, 2:-2] > 3) + 2:
        window = score[y - radius : y + radius + 1, x - radius : x + radius + 1]
        expected[y, x] = window.argmax() == window.size // 2
    actual = find_local_maxima(torch.tensor(score), SelectionConfig(3, window_size, border=2))
    np.testing.assert_array_equal(actual, expected)


def test_selection_finds_sub_pixel_peaks_on_each_level_and_applies_the_mask():
    def create_paraboloid(size, x, y):
        coordinates = torch.arange(float(size))
        return ScoreMaps(10 - (coordinates - x) ** 2 - (coordinates[:, None] - y) ** 2)

    levels = [create_paraboloid(40, 10.25, 20.0), create_paraboloid(20, 12.0, 7.4)]
    selection = SelectionConfig(threshold=1, level_weights=(1.0, 2.0))
    detections = select_keypoints(levels, selection, 5)
    torch.testing.assert_close(detections.points, torch.tensor([[24, 14.8], [10.25, 20]]))
    assert detections.scales.tolist() == [2, 1]
    mask = torch.ones(40, 40, dtype=torch.bool)
    mask[14, 24] = False
    assert select_keypoints(levels, selection, 5, mask).pixels.tolist() == [[10, 20]]


def test_sampling_follows_the_scale_and_angle_and_is_differentiable_in_them():
    y, x = torch.meshgrid(torch.arange(48), torch.arange(48), indexing="ij")
    levels = build_pyramid(x + 4 * y, RAW_PATTERN)
    scales = torch.tensor([2.0], requires_grad=True)
    angles = torch.tensor([math.pi / 2], requires_grad=True)
    [patch] = sample_patches(levels, RAW_PATTERN, torch.tensor([[22.5, 20.25]]), scales, angles)
    torch.testing.assert_close(patch, 103.5 + torch.tensor([0.0, 4 * 4, -6]))
    gradients = torch.autograd.grad(patch[1], (scales, angles))
    torch.testing.assert_close(torch.cat(gradients), torch.tensor([8.0, -4.0]))


@pytest.mark.parametrize("sigma", [1, 5])
def test_the_signal_mask_rejects_sensor_noise_and_keeps_a_dark_scene(sigma):
    def compute_mask(gray):
        return compute_signal_mask(build_pyramid(torch.tensor(gray).round().clamp(0, 255), RAW_PATTERN))

    frame = np.random.default_rng(0).normal(20, sigma, (241, 322))
    frame[100:140, 100:140] += 40
    mask = compute_mask(frame)
    assert mask.shape == frame.shape
    assert mask[100, 100] and mask[139, 139]
    assert mask[:80].float().mean() < 0.02
    assert compute_mask(load_small_pair()[0] / 16).all()


def test_chunks_give_the_result_of_one_call():
    row_counts = []

    def add_and_subtract(x, y):
        row_counts.append(len(x))
        return x + y, x - y

    sums, differences = map_chunks(add_and_subtract, 2, torch.arange(5), torch.ones(5))
    assert row_counts == [2, 2, 1]
    assert sums.tolist() == [1, 2, 3, 4, 5]
    assert differences.tolist() == [-1, 0, 1, 2, 3]
