"""The batched operations, against the reference operations and known geometry."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.core.config import SelectionConfig
from train import dense
from train.ops.patches import build_pyramid, create_grid_pattern, sample_patches


@given(st.integers(0, 1000), st.sampled_from([0.5, 0.94, 2.0]))
def test_batched_patches_equal_reference(seed, spacing):
    torch.manual_seed(seed)
    pattern = create_grid_pattern(8, spacing, max_scale=7, log_offset=None)
    views = torch.randint(256, (2, 45, 62), dtype=torch.uint8)
    points = torch.rand(2, 6, 2) * 44
    scales = 1 + torch.rand(2, 6) * 6
    angles = torch.randn(2, 6)
    actual = dense.sample_grid_patches(views, pattern, points, scales, angles)
    for index, view in enumerate(views):
        expected = sample_patches(build_pyramid(view, pattern), pattern, points[index], scales[index], angles[index])
        torch.testing.assert_close(actual[index], expected, atol=1e-3, rtol=0)


@given(st.floats(-3, 3), st.floats(0.4, 2.5))
def test_local_similarity_recovers_rotation_and_zoom(angle, zoom):
    cosine = zoom * math.cos(angle)
    sine = zoom * math.sin(angle)
    homographies = torch.tensor([[[cosine, -sine, 5], [sine, cosine, -3], [0, 0, 1]]])
    rotations, log_zooms = dense.compute_local_similarity(torch.tensor([[[10.0, 20]]]), homographies)
    assert rotations.item() == pytest.approx(angle, abs=1e-4)
    assert log_zooms.exp().item() == pytest.approx(zoom, rel=1e-4)


def test_peaks_are_suppressed_sorted_and_padded():
    scores = torch.zeros(1, 12, 16)
    scores[0, 3, 4:6] = torch.tensor([0.5, 0.4])
    scores[0, 8, 11] = 0.9
    peaks, is_peak = dense.find_peaks(scores, SelectionConfig(threshold=0.1), 3)
    assert peaks[0, :2].tolist() == [[11, 8], [4, 3]]
    assert is_peak.tolist() == [[True, True, False]]
    assert dense.snap_to_maxima(scores, torch.tensor([[[6.2, 4.9]]]), 2).item() == 3 * 16 + 4


def test_visible_pixels_are_inside_both_views():
    _, is_visible = dense.warp_pixel_grid((6, 10), torch.tensor([[[1.0, 0, 3], [0, 1, 0], [0, 0, 1]]]), border=1)
    expected = torch.zeros(1, 6, 10, dtype=torch.bool)
    expected[0, 1:5, 1:6] = True
    assert torch.equal(is_visible, expected)
