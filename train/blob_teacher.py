"""A handcrafted scale- and rotation-covariant detector, from which RF-Det learns its first keypoints."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.config import SelectionConfig, SoftmaxNmsHead
from train import dense
from train.losses import MIN_GAUSSIAN_LOGIT, compute_weighted_mean
from train.ops.heads import compute_window_softmax_terms

SIGMA_PX = 0.4  # of the Hessian, times a layer's scale: 2 / 15 of its receptive field
GRADIENT_SIGMA_RATIO = 2.0  # the gradient at a blob's center vanishes at the blob's own scale
LOG_SCALE_STD = 0.12
SELECTION = SelectionConfig(threshold=2.0, border=8)  # the response to a blob with a contrast of 6 gray levels
PIXELS_PER_KEYPOINT = 250
DIRECTION_WEIGHT = 3.0  # relative to the position loss


class Blobs(NamedTuple):
    """K keypoints in each of B views, for N scales.

    Attributes:
        points: (B, K, 2) pixel positions.
        is_valid: (B, K) bool, False for the rows that are padding.
        scale_probabilities: (B, K, N) distributions around the scale of the highest response.
        directions: (B, K, N, 2) unit gradients at each scale.
    """

    points: Tensor
    is_valid: Tensor
    scale_probabilities: Tensor
    directions: Tensor


def detect_blobs(views: Tensor, scales: Sequence[float], margin: int) -> Blobs:
    """Find the maxima, over position and scale, of the scale-normalized determinant of the Hessian.

    Args:
        views: (B, H, W) gray levels.
        scales: N increasing scales. A maximum at the first or the last of 3 or more is dropped, as it may lie beyond.
        margin: The width in pixels of the context around the searched region, at least 2. Points exclude it.

    Returns:
        The keypoints by descending response.
    """
    scale_values = dense.create_constant(scales, views.device)
    sigmas = SIGMA_PX * scale_values
    radius = min(math.ceil(3 * GRADIENT_SIGMA_RATIO * SIGMA_PX * scales[-1]), margin - 1)
    crop = margin - 1 - radius
    cropped = views[:, None, crop : views.shape[1] - crop, crop : views.shape[2] - crop].float()

    center, left, right, top, bottom, diagonal_difference = _get_neighbors(_blur(cropped, sigmas, radius))
    determinants = (left + right - 2 * center) * (top + bottom - 2 * center) - (diagonal_difference / 4).square()
    responses, layers = (determinants * sigmas[:, None, None] ** 4).max(1)
    if len(scales) > 2:
        responses = responses * ((layers > 0) & (layers < len(scales) - 1))
    shape = responses.shape[1:]
    pixels = dense.convert_to_points(torch.arange(shape.numel(), device=views.device), shape[1])
    responses = responses * dense.is_inside(pixels, shape, SELECTION.border).view(shape)
    points, is_valid = dense.find_peaks(responses, SELECTION, shape.numel() // PIXELS_PER_KEYPOINT)

    indices = dense.convert_to_indices(points, shape)
    log_scales = scale_values.log()
    log_ratios = log_scales - log_scales[layers.flatten(1).gather(1, indices)][..., None]
    scale_probabilities = (-log_ratios.square() / (2 * LOG_SCALE_STD**2)).softmax(2)

    _, left, right, top, bottom, _ = _get_neighbors(_blur(cropped, GRADIENT_SIGMA_RATIO * sigmas, radius))
    layer_indices = indices[:, None].expand(-1, len(scales), -1)
    gradients = [difference.flatten(2).gather(2, layer_indices).mT for difference in (right - left, bottom - top)]
    return Blobs(points, is_valid, scale_probabilities, F.normalize(torch.stack(gradients, 3), dim=3, eps=0.1))


def compute_teacher_losses(blobs: Blobs, outputs: Tensor, head: SoftmaxNmsHead) -> dict[str, Tensor]:
    """Compare RF-Det's spatial softmax and directions with the position, scale and gradient of each blob.

    Args:
        blobs: The result of `detect_blobs`, with one scale per layer.
        outputs: The (B, 3N + 1, H, W) output of RF-Det on the searched region.
        head: The window size and the inverse temperature of the spatial softmax.

    Returns:
        The scalar losses by name.
    """
    indices = dense.convert_to_indices(blobs.points, outputs.shape[2:])
    layer_count = len(head.scales)
    exponentials, window_sums = compute_window_softmax_terms(outputs[:, :layer_count], head)
    logits = dense.gather_pixels(exponentials, indices).mT.log()
    log_sharpened = logits - dense.gather_pixels(window_sums, indices).mT.log()
    position_losses = -(blobs.scale_probabilities * log_sharpened).sum(2)
    directions = torch.stack(dense.gather_pixels(outputs[:, layer_count:-1], indices).mT.chunk(2, 2), 3)
    direction_losses = 1 - (blobs.scale_probabilities * (directions * blobs.directions).sum(3)).sum(2)
    return {
        "teacher_position": compute_weighted_mean(position_losses, blobs.is_valid),
        "teacher_direction": DIRECTION_WEIGHT * compute_weighted_mean(direction_losses, blobs.is_valid),
    }


def _blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Filter (B, 1, H, W) `images` with N Gaussians, without padding.

    Banded matrices keep FP32 precision, which second derivatives need; a GPU's convolutions default to TF32.
    """

    def create_matrices(length: int) -> Tensor:
        positions = torch.arange(length, device=images.device)
        offsets = positions[radius : length - radius, None] - positions
        logits = -offsets.square() / (2 * sigmas[:, None, None].square())
        return logits.clamp(min=MIN_GAUSSIAN_LOGIT).masked_fill(offsets.abs() > radius, -math.inf).softmax(2)

    return create_matrices(images.shape[2]) @ images @ create_matrices(images.shape[3]).mT


def _get_neighbors(maps: Tensor) -> tuple[Tensor, ...]:
    """Return the interior of `maps`, its left, right, top and bottom neighbors, and 4 times its mixed derivative."""
    diagonal_difference = maps[..., 2:, 2:] + maps[..., :-2, :-2] - maps[..., 2:, :-2] - maps[..., :-2, 2:]
    rows = maps[..., 1:-1, :]
    columns = maps[..., 1:-1]
    return (
        rows[..., 1:-1],
        rows[..., :-2],
        rows[..., 2:],
        columns[..., :-2, :],
        columns[..., 2:, :],
        diagonal_difference,
    )
