"""Fixed-shape operations on batches of views, for the detectors' losses. None synchronizes the host with the GPU.

A batch of P view pairs is a (2P, H, W) tensor in which views i and i + P form a pair. Points are (x, y) in pixels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.config import SamplingPattern, SelectionConfig
from train.ops.patches import build_pyramid, normalize_patches


def create_constant(values: Any, device: torch.device) -> Tensor:
    """Return the array-like `values` as a float32 tensor on `device`."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)


def swap_views(values: Tensor) -> Tensor:
    """Return, for each view along the first axis of `values`, the entry of the other view of its pair."""
    return values.roll(len(values) // 2, 0)


def warp_points(points: Tensor, homographies: Tensor) -> Tensor:
    """Return the (B, K, 2) `points` transformed by the (B, 3, 3) `homographies`."""
    projected = (points[:, :, None] * homographies[:, None, :, :2]).sum(3) + homographies[:, None, :, 2]
    return projected[..., :2] / projected[..., 2:]


def compute_local_similarity(points: Tensor, homographies: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate each homography around each point by a rotation and a zoom.

    Args:
        points: (B, K, 2).
        homographies: (B, 3, 3).

    Returns:
        The (B, K) rotations in radians from x towards y, and the (B, K) natural logarithms of the zooms.
    """
    origins = warp_points(points, homographies)
    unit_x, unit_y = torch.eye(2, device=points.device)
    xx, yx = (warp_points(points + unit_x, homographies) - origins).unbind(2)
    xy, yy = (warp_points(points + unit_y, homographies) - origins).unbind(2)
    return torch.atan2(yx - xy, xx + yy), (xx * yy - xy * yx).abs().clamp(min=1e-6).log() / 2


def is_inside(points: Tensor, shape: Sequence[int], border: int) -> Tensor:
    """Return whether each of the (..., 2) `points` is at least `border` px inside an image of `shape` (H, W)."""
    x, y = points.unbind(-1)
    return (x >= border) & (y >= border) & (x <= shape[1] - 1 - border) & (y <= shape[0] - 1 - border)


def warp_pixel_grid(shape: Sequence[int], homographies: Tensor, border: int) -> tuple[Tensor, Tensor]:
    """Project each pixel into the other view.

    Args:
        shape: The (H, W) of all views.
        homographies: (B, 3, 3), from each view to the other one.
        border: The margin, in pixels, that is excluded in both views.

    Returns:
        The (B, H x W, 2) positions, and (B, H, W) bool, True for the pixels that both views show.
    """
    pixels = convert_to_points(torch.arange(shape[0] * shape[1], device=homographies.device), shape[1])[None]
    warped = warp_points(pixels, homographies)
    is_visible = is_inside(pixels, shape, border) & is_inside(warped, shape, border)
    return warped, is_visible.reshape(-1, *shape)


def convert_to_points(indices: Tensor, width: int) -> Tensor:
    """Return the (..., 2) float positions of the row-major pixel `indices` of an image that is `width` px wide."""
    return torch.stack([indices % width, indices // width], -1).float()


def convert_to_indices(points: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the row-major index of the nearest pixel to each of the (..., 2) `points`, in an image of `shape`."""
    x, y = points.round().long().unbind(-1)
    return y.clamp(0, shape[0] - 1) * shape[1] + x.clamp(0, shape[1] - 1)


def gather_pixels(maps: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, ..., K) values of (B, ..., H, W) `maps` at the (B, K) row-major pixel `indices`."""
    flat_maps = maps.flatten(-2)
    return flat_maps.gather(-1, indices.view(len(maps), *[1] * (maps.ndim - 3), -1).expand(*flat_maps.shape[:-1], -1))


def sample_images(images: Tensor, points: Tensor) -> Tensor:
    """Return the (B, K) bilinear samples of (B, H, W) `images` at (B, K, 2) `points`, with replicated edges."""
    height, width = images.shape[1:]
    grid = torch.stack([points[..., 0] * (2 / max(width - 1, 1)), points[..., 1] * (2 / max(height - 1, 1))], 2) - 1
    return F.grid_sample(images[:, None], grid[:, None], padding_mode="border", align_corners=True)[:, 0, 0]


def find_peaks(scores: Tensor, selection: SelectionConfig, count: int) -> tuple[Tensor, Tensor]:
    """Select the highest local maxima of each view.

    Args:
        scores: (B, H, W).
        selection: The threshold and the window of non-maximum suppression.
        count: K, the number of rows per view.

    Returns:
        The (B, K, 2) positions by descending score, and (B, K) bool, False for the rows that are padding.
    """
    window_size = selection.nms_window_size
    window_maxima = F.max_pool2d(scores[:, None], window_size, 1, window_size // 2)[:, 0]
    peak_scores, indices = (scores * (scores == window_maxima)).flatten(1).topk(count)
    return convert_to_points(indices, scores.shape[2]), peak_scores > selection.threshold


def limit_to_visible_fraction(is_visible: Tensor, count: int) -> Tensor:
    """Return (B, `count`) bool, True for the same fraction of leading rows as of (B, H, W) `is_visible`."""
    return torch.arange(count, device=is_visible.device) < count * is_visible.float().mean((1, 2))[:, None]


def snap_to_maxima(scores: Tensor, points: Tensor, radius: int) -> Tensor:
    """Return the (B, K) index of the highest pixel of (B, H, W) `scores` within `radius` px of (B, K, 2) `points`."""
    window_argmax = F.max_pool2d(scores[:, None], 2 * radius + 1, 1, radius, return_indices=True)[1]
    return window_argmax.flatten(1).gather(1, convert_to_indices(points, scores.shape[1:]))


def sample_grid_patches(
    views: Tensor, pattern: SamplingPattern, points: Tensor, scales: Tensor, angles: Tensor
) -> Tensor:
    """Compute `train.ops.patches.sample_patches` for a batch of views.

    Args:
        views: (B, H, W) uint8.
        pattern: A normalized pattern whose P samples all have one level, such as a square grid.
        points: (B, K, 2).
        scales: (B, K).
        angles: (B, K) in radians.

    Returns:
        (B, K, P) patches, differentiable in `scales` and `angles`.
    """
    assert pattern.variance_epsilon is not None
    dx, dy, _ = create_constant(pattern.samples, views.device).T
    cosines = (scales * angles.cos())[..., None]
    sines = (scales * angles.sin())[..., None]
    offsets = torch.stack([cosines * dx - sines * dy, sines * dx + cosines * dy], 3)
    positions = (points[:, :, None] + offsets).flatten(1, 2)
    level_indices = scales.detach().clamp(min=1).log2().floor()[..., None] + float(pattern.samples[0, 2])
    levels = build_pyramid(views, pattern)
    patches = sample_images(levels[0], positions).view(*scales.shape, -1)
    for index, level in enumerate(levels[1:], 1):
        patches = torch.where(
            level_indices >= index, sample_images(level, positions / 2**index).view_as(patches), patches
        )
    return normalize_patches(patches.flatten(0, 1), pattern.variance_epsilon).view_as(patches)
