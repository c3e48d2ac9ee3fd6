"""Detection heads: from a frame, or from a detector network's maps, to a score per pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.config import Head, SoftmaxNmsHead, VotingHead
from runtime.core.constants import (
    CORNER_FILTER_RADIUS_PX,
    DIFFERENCE_KERNEL,
    MAX_LOGIT,
    SMOOTHING_KERNEL,
    VOTE_BLUR_KERNEL,
    WINDOW_KERNEL,
)
from train.ops.filters import blur_image, correlate_separable, pad_image
from train.ops.tensors import create_constant

CONTRAST_WINDOW_SIZE = 5  # pixels
IDENTITY_KERNEL = (0.0, 1.0, 0.0)


class ScoreMaps(NamedTuple):
    """A head's outputs for one pyramid level.

    Attributes:
        score: (H, W) detection scores.
        scale: (H, W) keypoint scales, or None if every scale is 1.
        angle: (H, W) keypoint angles in radians from x towards y, or None if every angle is 0.
    """

    score: Tensor
    scale: Tensor | None = None
    angle: Tensor | None = None


def apply_head(head: Head, maps: Tensor, shape: Sequence[int]) -> ScoreMaps:
    """Convert a detector network's output to score maps.

    Args:
        head: A `SoftmaxNmsHead` or a `VotingHead`.
        maps: The (1, C, h, w) output of the network.
        shape: The height and width of the network's input.

    Returns:
        Maps of that height and width.
    """
    if isinstance(head, SoftmaxNmsHead):
        return softmax_nms(maps[0], head)
    assert isinstance(head, VotingHead)
    return ScoreMaps(accumulate_votes(maps[0], shape[0], shape[1], head))


def compute_corner_response(frame: Tensor) -> Tensor:
    """Compute the smaller eigenvalue of the structure tensor (Shi and Tomasi).

    Args:
        frame: (H, W) float intensities. The edge pixels are replicated.

    Returns:
        (H, W) responses, in squared intensity units.
    """
    smoothed = correlate_separable(pad_image(frame, CORNER_FILTER_RADIUS_PX), SMOOTHING_KERNEL, SMOOTHING_KERNEL)
    dx = correlate_separable(smoothed, DIFFERENCE_KERNEL, IDENTITY_KERNEL)
    dy = correlate_separable(smoothed, IDENTITY_KERNEL, DIFFERENCE_KERNEL)
    xx, yy, xy = correlate_separable(torch.stack([dx * dx, dy * dy, dx * dy]), WINDOW_KERNEL, WINDOW_KERNEL)
    half_trace = (xx + yy) / 2
    half_difference = (xx - yy) / 2
    return half_trace - (half_difference * half_difference + xy * xy).sqrt()


def softmax_nms(maps: Tensor, head: SoftmaxNmsHead) -> ScoreMaps:
    """Merge RF-Det's N layers: a softmax over a sliding window of all layers, then a softmax over the layers.

    Args:
        maps: (..., 3N + 1, H, W): N responses, N cosines, N sines and one weight.
        head: The layers' scales, the window size and the inverse temperatures.

    Returns:
        The (..., H, W) score, scale and angle.
    """
    layer_count = len(head.scales)
    responses, cosines, sines, weight = maps.split([layer_count, layer_count, layer_count, 1], -3)
    exponentials, window_sums = compute_window_softmax_terms(responses, head)
    sharpened = exponentials / window_sums
    layer_weights = (head.layer_inverse_temperature * sharpened).softmax(-3)
    score = (layer_weights * sharpened).sum(-3) * weight.squeeze(-3)
    scale = (layer_weights * create_constant(head.scales, maps)[:, None, None]).sum(-3)
    angle = compute_angle((layer_weights * cosines).sum(-3), (layer_weights * sines).sum(-3))
    return ScoreMaps(score, scale, angle)


def compute_window_softmax_terms(responses: Tensor, head: SoftmaxNmsHead) -> tuple[Tensor, Tensor]:
    """Return the numerators and the (..., 1, H, W) denominators of the softmax of (..., N, H, W) `responses`."""
    exponentials = (head.inverse_temperature * responses).clamp(-MAX_LOGIT, MAX_LOGIT).exp()
    return exponentials, blur_image(exponentials.sum(-3, keepdim=True), [1.0] * head.window_size, "constant")


def compute_angle(x: Tensor, y: Tensor) -> Tensor:
    """Compute atan2(`y`, `x`) by the half-angle formula, whose value and gradient are finite at `x` = 0.

    Args:
        x: The x components.
        y: The y components, of the same shape.

    Returns:
        Angles in radians, in [-pi, pi].
    """
    length = (x * x + y * y + 1e-12).sqrt()
    angle = 2 * (y / (length + x.abs())).atan()
    return torch.where(x < 0, torch.where(y < 0, -torch.pi, torch.pi) - angle, angle)


def accumulate_votes(maps: Tensor, height: int, width: int, head: VotingHead) -> Tensor:
    """Add each window's weight, bilinearly, at the point that it predicts, and blur the sum.

    Args:
        maps: (3, h, w): dx and dy in pixels, and the weight.
        height: The height of the frame.
        width: The width of the frame.
        head: The positions of the windows.

    Returns:
        (`height`, `width`) scores. Votes outside the frame are dropped.
    """
    dx, dy, weight = maps
    centers_x = torch.arange(maps.shape[2], device=maps.device) * head.stride + head.origin
    centers_y = torch.arange(maps.shape[1], device=maps.device) * head.stride + head.origin
    x = (centers_x + dx).flatten()
    y = (centers_y[:, None] + dy).flatten()
    neighbors_x = x.floor() + create_constant([[0], [1], [0], [1]], x)
    neighbors_y = y.floor() + create_constant([[0], [0], [1], [1]], y)
    votes = weight.flatten() * (1 - (neighbors_x - x).abs()) * (1 - (neighbors_y - y).abs())
    is_inside = (neighbors_x >= 0) & (neighbors_x < width) & (neighbors_y >= 0) & (neighbors_y < height)
    indices = torch.where(is_inside, neighbors_y.long() * width + neighbors_x.long(), 0)
    sums = maps.new_zeros(height * width).scatter_add(0, indices.flatten(), (votes * is_inside).flatten())
    return blur_image(sums.reshape(height, width), VOTE_BLUR_KERNEL)


def compute_local_contrast(frame: Tensor, stride: int = 1) -> Tensor:
    """Compute the intensity range of each 5x5 window. A detector network must give no weight where it is 0.

    Args:
        frame: (B, 1, H, W) float intensities.
        stride: The distance between windows, in pixels.

    Returns:
        (B, 1, ceil(H / `stride`), ceil(W / `stride`)) differences between the maximum and the minimum.
    """
    maximum = F.max_pool2d(frame, CONTRAST_WINDOW_SIZE, stride, CONTRAST_WINDOW_SIZE // 2)
    negated_minimum = F.max_pool2d(-frame, CONTRAST_WINDOW_SIZE, stride, CONTRAST_WINDOW_SIZE // 2)
    return maximum + negated_minimum
