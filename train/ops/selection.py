"""Keypoint selection from score maps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.config import SelectionConfig
from runtime.core.constants import CELL_NORMALIZATION_EXPONENT
from train.ops.heads import ScoreMaps
from train.ops.tensors import create_constant


class Detections(NamedTuple):
    """Keypoints in frame pixels.

    Attributes:
        points: (N, 2) sub-pixel positions (x, y).
        scores: (N,) scores.
        scales: (N,) factors by which the sampling pattern is enlarged.
        angles: (N,) radians from x towards y.
        pixels: (N, 2) float positions of the local maxima.
    """

    points: Tensor
    scores: Tensor
    scales: Tensor
    angles: Tensor
    pixels: Tensor


def select_keypoints(
    levels: Sequence[ScoreMaps],
    selection: SelectionConfig,
    max_keypoints: int,
    mask: Tensor | None = None,
    cell_size: int = 0,
) -> Detections:
    """Select the strongest local maxima of all levels.

    Args:
        levels: The maps of each pyramid level that is searched.
        selection: The threshold, the window, the border and the weight of each level.
        max_keypoints: The maximum number of keypoints.
        mask: (H, W) bool, True on the frame pixels where a local maximum is allowed.
        cell_size: The side, in frame pixels, of the grid over which keypoints are spread. 0 disables spreading.

    Returns:
        The keypoints by descending score. Ties are ordered by level, then in raster order.
    """
    level_detections = []
    for level, maps in enumerate(levels):
        step = 1 << level
        is_candidate = find_local_maxima(maps.score, selection)
        if mask is not None:
            is_candidate = is_candidate & mask[::step, ::step]
        detections = gather_detections(maps, level, is_candidate.flatten().nonzero()[:, 0])
        scores = detections.scores
        if cell_size:
            scores = _normalize_scores_by_cell(scores, detections.pixels.long() // cell_size)
        level_detections.append(detections._replace(scores=scores * selection.level_weights[level]))
    detections = concatenate_detections(level_detections)
    return take_detections(detections, argsort_descending(detections.scores, max_keypoints))


def find_local_maxima(score: Tensor, selection: SelectionConfig) -> Tensor:
    """Apply the threshold, the border and non-maximum suppression. The result has a fixed shape.

    A local maximum exceeds the pixels of its window that precede it in raster order, and none of the others exceeds
    it. So a plateau gives one keypoint.

    Args:
        score: (H, W) scores.
        selection: The threshold, the window and the border.

    Returns:
        (H, W) bool, True at the local maxima.
    """
    height, width = score.shape
    radius = selection.nms_window_size // 2
    is_maximum = score > selection.threshold
    if radius:
        # Scores at or below the threshold suppress nothing, so the threshold serves as padding.
        padded = F.pad(score.detach()[None, None], [radius] * 4, value=selection.threshold)
        row_maxima = F.max_pool2d(padded, (1, 2 * radius + 1), 1)
        vertical = F.max_pool2d(row_maxima, (radius, 1), 1)[0, 0]
        horizontal = F.max_pool2d(padded[:, :, radius:-radius], (1, radius), 1)[0, 0]
        preceding = torch.maximum(vertical[:height], horizontal[:, :width])
        following = torch.maximum(vertical[radius + 1 :], horizontal[:, radius + 1 :])
        is_maximum = is_maximum & (score > preceding) & (score >= following)
    x = torch.arange(width, device=score.device)
    y = torch.arange(height, device=score.device)[:, None]
    border = selection.border
    return is_maximum & ((x >= border) & (x < width - border)) & ((y >= border) & (y < height - border))


def gather_detections(maps: ScoreMaps, level: int, indices: Tensor) -> Detections:
    """Read keypoints from the maps, and refine each position by a parabola along each axis.

    Args:
        maps: The maps of one pyramid level.
        level: The index of that level.
        indices: (N,) row-major indices of pixels, none on the edge of the maps.

    Returns:
        The keypoints in frame pixels, with the scores of `maps`.
    """
    step = 1 << level
    width = maps.score.shape[1]
    flat_scores = maps.score.flatten()
    scores = flat_scores[indices]
    rows = indices // width
    pixels = torch.stack([indices - rows * width, rows], 1).float()
    strides = create_constant([1, width], indices)
    drops_before = scores[:, None] - flat_scores[indices[:, None] - strides]
    drops_after = scores[:, None] - flat_scores[indices[:, None] + strides]
    subpixel_offsets = 0.5 * (drops_before - drops_after) / (drops_before + drops_after).clamp(min=1e-30)
    scales = torch.ones_like(scores) if maps.scale is None else maps.scale.flatten()[indices]
    angles = torch.zeros_like(scores) if maps.angle is None else maps.angle.flatten()[indices]
    return Detections((pixels + subpixel_offsets) * step, scores, scales * step, angles, pixels * step)


def concatenate_detections(detections: Sequence[Detections]) -> Detections:
    """Join sets of keypoints.

    Args:
        detections: At least one set.

    Returns:
        The keypoints of all sets, in order.
    """
    return Detections(*map(torch.cat, zip(*detections, strict=True)))


def take_detections(detections: Detections, indices: Tensor) -> Detections:
    """Select keypoints by index.

    Args:
        detections: The keypoints.
        indices: (M,) row indices.

    Returns:
        Those M keypoints.
    """
    return Detections(*(values[indices] for values in detections))


def argsort_descending(scores: Tensor, max_count: int | None = None) -> Tensor:
    """Sort by descending score. Equal scores keep their order.

    Args:
        scores: (N,) values.
        max_count: The maximum number of indices, or None for all.

    Returns:
        The indices of the highest scores.
    """
    return scores.argsort(descending=True, stable=True)[:max_count]


def _normalize_scores_by_cell(scores: Tensor, cells: Tensor) -> Tensor:
    """Divide each score by a power of the highest score in its cell. `cells` is (N, 2) column and row indices."""
    cell_indices = cells.unique(dim=0, return_inverse=True)[1]
    cell_maxima = torch.zeros_like(scores).scatter_reduce(0, cell_indices, scores, "amax")
    return scores / cell_maxima[cell_indices] ** CELL_NORMALIZATION_EXPONENT


def apply_offsets(detections: Detections, offsets: Tensor | None, mask: Tensor | None) -> Tensor:
    """Move each keypoint by its scale times the offset that the descriptor network predicts.

    Args:
        detections: N keypoints.
        offsets: (N, 2) offsets, or None if the network predicts none.
        mask: (H, W) bool, or None. A point that would end on a False pixel stays on its local maximum.

    Returns:
        (N, 2) positions in frame pixels.
    """
    points = detections.points
    if offsets is not None:
        points = points + offsets * detections.scales[:, None]
    if mask is None:
        return points
    x, y = points.round().long().unbind(1)
    return torch.where(mask[y, x, None], points, detections.pixels)
