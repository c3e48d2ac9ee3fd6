"""Each loss, on inputs whose result is known."""

import math

import pytest
import torch

from train import losses

NONE_IGNORED = torch.zeros(2, 2, dtype=torch.bool)
ROTATION_90 = torch.tensor([[[0.0, -1], [1, 0]]])


def create_unit_vectors(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def test_info_nce_loss_omits_ignored_negatives():
    descriptors = torch.eye(2)
    expected = math.log(1 + math.exp(-2))
    assert losses.info_nce_loss(descriptors, descriptors, NONE_IGNORED, 2).mean() == pytest.approx(expected, abs=1e-6)
    assert losses.info_nce_loss(descriptors, descriptors, ~descriptors.bool(), 2).abs().max() == pytest.approx(
        0, abs=1e-6
    )


@pytest.mark.parametrize(("distance_px", "expected"), [(4, 0), (6, 1)])
def test_hardest_negative_loss_omits_neighbors(distance_px, expected):
    descriptors0 = create_unit_vectors(0, 120)
    descriptors1 = create_unit_vectors(60, 180)  # the positives and the hardest negative are all at distance 1
    ignored = losses.compute_neighbor_mask(torch.tensor([[0.0, 0], [distance_px, 0]]), 5)
    actual = losses.hardest_negative_loss(descriptors0, descriptors1, ignored)
    assert actual.tolist() == pytest.approx([expected] * 2, abs=1e-6)


@pytest.mark.parametrize(("used_dimension_count", "expected"), [(8, 0), (4, 1), (1, 7)])
def test_correlation_loss_counts_unused_dimensions(used_dimension_count, expected):
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q
    descriptors = rotation[:used_dimension_count].repeat(3, 1)
    assert losses.correlation_loss(descriptors) == pytest.approx(expected, abs=1e-4)


def test_patch_loss_is_euclidean_distance():
    actual = losses.patch_loss(create_unit_vectors(0, 0), create_unit_vectors(60, 180))
    assert actual.tolist() == pytest.approx([1, 2])


def test_score_loss_counts_only_visible_pixels():
    scores = torch.tensor([[[0.0, 0, 0.5], [9, 9, 9]]])
    actual = losses.score_loss(scores, torch.tensor([[[2.0, 0]]]), torch.tensor([[0.5]]), scores < 1)
    assert actual == pytest.approx((math.exp(-16) + math.exp(-4)) / 4 / 3)


def test_orientation_loss_is_zero_for_covariant_directions():
    rotations = torch.tensor([60.0, 60, 60]).deg2rad()
    actual = losses.orientation_loss(create_unit_vectors(10, 10, 10), create_unit_vectors(70, 10, 250), rotations)
    assert actual.tolist() == pytest.approx([0, 0.5, 2], abs=1e-6)


def test_scale_loss_ranks_covariant_before_uniform_before_constant():
    log_scales = torch.tensor([1.0, 2, 4]).log()
    small, medium, _ = torch.eye(3)
    uniform = torch.full((3,), 1 / 3)
    covariant, undecided, constant, inverted = (
        losses.scale_loss(*probabilities, log_scales, torch.tensor(2.0).log())
        for probabilities in [(small, medium), (uniform, uniform), (medium, medium), (medium, small)]
    )
    assert covariant == pytest.approx(-math.log(1 + losses.SCALE_OUTLIER_LIKELIHOOD), abs=1e-6)
    assert covariant < undecided < constant < inverted


def test_covariance_and_identity_losses():
    standard_offsets = torch.tensor([[1.0, 0]])
    shifts = torch.tensor([[2.0, 0]])
    assert losses.covariance_loss(standard_offsets, torch.tensor([[2.0, 1]]), ROTATION_90, shifts) == 0
    assert losses.covariance_loss(standard_offsets, torch.tensor([[2.0, -2]]), ROTATION_90, shifts) == 9
    assert losses.identity_loss(torch.tensor([[3.0, 4], [0, 0]])) == 12.5


def test_repeatability_loss_is_poisson_likelihood():
    densities = torch.tensor([[[0.5, 0.25], [9, 9]]])
    actual = losses.repeatability_loss(densities, densities[:, 0], torch.tensor([[True, False]]), densities < 1)
    assert actual == pytest.approx(0.75 - math.log(0.5), abs=1e-3)


def test_offset_loss_applies_jacobian():
    offsets0, offsets1, residuals = torch.tensor([[[1.0, 0]], [[2.0, 1]], [[2.0, 0]]])
    assert losses.offset_loss(offsets0, offsets1, residuals, ROTATION_90) == pytest.approx(math.log(1.1))


def test_cosine_margin_loss_subtracts_margin_from_true_class():
    cosines = torch.tensor([[0.5, 0.75]])
    assert losses.cosine_margin_loss(cosines, torch.tensor([1])) == pytest.approx(math.log(2))
    assert losses.cosine_margin_loss(cosines, torch.tensor([0])) == pytest.approx(10, abs=1e-3)
