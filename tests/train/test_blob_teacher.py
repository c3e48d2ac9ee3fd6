"""The handcrafted detector, on Gaussian blobs of known position, scale and surrounding gradient."""

import math

import pytest
import torch

from train.blob_teacher import SIGMA_PX, detect_blobs

SCALES = [(3 + 2 * layer) / 3 for layer in range(10)]
MARGIN = 24


def create_view(layer, gradient_angle):
    """Return a blob at (50, 44) on a linear ramp."""
    x = torch.arange(96.0) - 50
    y = torch.arange(96.0)[:, None] - 44
    blob = (-(x * x + y * y) / (2 * (SIGMA_PX * SCALES[layer]) ** 2)).exp()
    return (100 + 80 * blob + 0.5 * (x * math.cos(gradient_angle) + y * math.sin(gradient_angle)))[None]


@pytest.mark.parametrize(("layer", "gradient_angle"), [(2, 0.0), (4, 1.0), (7, -2.5)])
def test_finds_position_scale_and_direction(layer, gradient_angle):
    blobs = detect_blobs(create_view(layer, gradient_angle), SCALES, MARGIN)
    assert blobs.is_valid[0, 0]
    assert blobs.points[0, 0].tolist() == [50 - MARGIN, 44 - MARGIN]
    assert blobs.scale_probabilities[0, 0].argmax() == layer
    expected_direction = [math.cos(gradient_angle), math.sin(gradient_angle)]
    assert blobs.directions[0, 0, layer].tolist() == pytest.approx(expected_direction, abs=1e-3)


def test_flat_view_has_no_blobs():
    assert not detect_blobs(torch.full((1, 96, 96), 200), SCALES, MARGIN).is_valid.any()
