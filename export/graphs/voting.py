"""The voting head without a scatter-add, which TensorRT supports only through a plugin."""

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.config import VotingHead
from runtime.core.constants import VOTE_BLUR_KERNEL
from train.ops.filters import blur_image

TILE_WINDOW_COUNT = 8  # along each side of a tile


def accumulate_votes_by_tile(maps: Tensor, height: int, width: int, head: VotingHead) -> Tensor:
    """Compute `train.ops.heads.accumulate_votes` with one matrix multiplication per tile of windows.

    A bilinear vote is the outer product of one triangular function along each axis. Each tile sums those products on a
    canvas that extends one tile beyond it on every side, and the canvases are then added. A vote beyond the canvas is
    dropped: at a stride of 4, its offset would exceed 31 pixels, which is twice the radius of VGG-Det's window.

    Args:
        maps: (3, h, w): dx and dy in pixels, and the weight.
        height: The height of the frame.
        width: The width of the frame.
        head: The positions of the windows.

    Returns:
        (`height`, `width`) scores.
    """
    tile_size = TILE_WINDOW_COUNT * head.stride
    row_count = -(-max(maps.shape[1] * head.stride, height) // tile_size)
    column_count = -(-max(maps.shape[2] * head.stride, width) // tile_size)
    padding = [0, column_count * TILE_WINDOW_COUNT - maps.shape[2], 0, row_count * TILE_WINDOW_COUNT - maps.shape[1]]
    tiles = F.pad(maps, padding).reshape(3, row_count, TILE_WINDOW_COUNT, column_count, TILE_WINDOW_COUNT)
    dx, dy, weight = tiles.transpose(2, 3).reshape(3, row_count, column_count, -1, 1)

    # (windows, canvas pixels): the signed distance from each canvas pixel to each window's center.
    centers = torch.arange(TILE_WINDOW_COUNT) * head.stride + head.origin + tile_size
    distances = centers[:, None] - torch.arange(3 * tile_size)
    weights_x = (1 - (dx + distances.repeat(TILE_WINDOW_COUNT, 1)).abs()).relu()
    weights_y = (1 - (dy + distances.repeat_interleave(TILE_WINDOW_COUNT, 0)).abs()).relu()
    canvases = (weights_y * weight).transpose(2, 3) @ weights_x

    sums = _add_overlaps(_add_overlaps(canvases, tile_axis=1, pixel_axis=3), tile_axis=0, pixel_axis=2)
    sums = sums.transpose(1, 2).reshape(row_count * tile_size, column_count * tile_size)
    return blur_image(sums[:height, :width], VOTE_BLUR_KERNEL)


def _add_overlaps(canvases: Tensor, tile_axis: int, pixel_axis: int) -> Tensor:
    """Add the outer thirds of each canvas, along one axis, to the middle thirds of the adjacent tiles."""
    before, middle, after = canvases.chunk(3, pixel_axis)
    tile_count = canvases.shape[tile_axis]
    padding = [0, 0] * (canvases.ndim - 1 - tile_axis) + [1, 1]
    from_next = F.pad(before, padding).narrow(tile_axis, 2, tile_count)
    from_previous = F.pad(after, padding).narrow(tile_axis, 0, tile_count)
    return from_previous + middle + from_next
