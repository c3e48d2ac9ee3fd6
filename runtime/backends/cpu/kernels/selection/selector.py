"""The structs of a selection, and the allocation of its state."""

from numpy import float32, int32, int64, uint8, uint16, uint32, uint64

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate,
    entry_point,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.corners import BUFFER_BYTES, TILE_HEIGHT, TILE_STRIDE
from runtime.backends.cpu.kernels.pyramid import Pyramid, divide_up, get_level_shape
from runtime.backends.cpu.kernels.selection.keys import HISTOGRAM_SIZE


@struct
class SelectionConfig:
    """As `runtime.core.config.SelectionConfig`."""

    threshold: float32
    nms_window_size: int64
    border: int64
    level_weights: Array(float32, None)


@struct
class Keypoints:
    """As `runtime.core.keypoints.Keypoints`."""

    points: MutableArray(float32, "N", 2)
    scores: MutableArray(float32, "N")
    scales: MutableArray(float32, "N")
    angles: MutableArray(float32, "N")


@struct
class ScoreMaps:
    """The outputs of a head for one level. `scale` and `angle` have the shape of `score`, or no rows."""

    score: MutableArray(float32, None, "width")
    scale: MutableArray(float32, "rows", "width")
    angle: MutableArray(float32, "rows", "width")


@struct
class Selector:
    """The parameters and the state of one frame's selection."""

    config: SelectionConfig
    pyramid: Pyramid
    max_keypoints: int64
    cell_size: int64  # 0 for no spreading
    min_contrast: MutableArray(float32, 1)
    peak_count: MutableArray(int64, 1)
    keys: MutableArray(uint64, None)
    attributes: MutableArray(float32, None, 4)  # the x, y, scale and angle of each peak
    sort_indices: MutableArray(uint32, 3, None)
    cell_maxima: MutableArray(float32, None, None, None)  # level, row, column
    pixels: MutableArray(float32, None, 2)  # of each keypoint's peak, in the frame
    tile_order: MutableArray(uint32, None)  # the keypoints by tile, in which order their patches share cache lines
    # One of each per thread:
    histograms: MutableArray(int32, None, HISTOGRAM_SIZE)
    score_tiles: MutableArray(float32, None, TILE_HEIGHT, TILE_STRIDE)
    tile_positions: MutableArray(uint16, None, None)
    corner_buffers: MutableArray(uint8, None, BUFFER_BYTES)


@kernel
def allocate_selector(arena, config, pyramid, max_keypoints, cell_size, thread_count):
    """Return an uninitialized `Selector`. Most of its memory is for the worst case, and is rarely touched."""
    spacing = config.nms_window_size // 2 + 1  # the minimum distance between two peaks
    level_count = len(config.level_weights)
    capacity = 0
    for level in range(level_count):
        height, width = get_level_shape(pyramid, level)
        capacity += divide_up(height, spacing) * divide_up(width, spacing)
    cell_row_count = divide_up(pyramid.height, cell_size) if cell_size else 0
    cell_column_count = divide_up(pyramid.width, cell_size) if cell_size else 0
    return Selector(
        config,
        pyramid,
        max_keypoints,
        cell_size,
        allocate(arena, float32, (1,)),
        allocate(arena, int64, (1,)),
        allocate(arena, uint64, (capacity,)),
        allocate(arena, float32, (capacity, 4)),
        allocate(arena, uint32, (3, capacity)),
        allocate(arena, float32, (level_count, cell_row_count, cell_column_count)),
        allocate(arena, float32, (max_keypoints, 2)),
        allocate(arena, uint32, (max_keypoints + 1,)),
        allocate(arena, int32, (thread_count, HISTOGRAM_SIZE)),
        allocate(arena, float32, (thread_count, TILE_HEIGHT, TILE_STRIDE)),
        allocate(arena, uint16, (thread_count, TILE_HEIGHT * TILE_STRIDE)),
        allocate(arena, uint8, (thread_count, BUFFER_BYTES)),
    )


@entry_point
def reset_selector(selector: Selector, min_contrast: float32) -> None:
    """Forget all peaks. A new one needs more than `min_contrast`, as `estimate_min_contrast` returns it."""
    selector.min_contrast[0] = min_contrast
    selector.peak_count[0] = 0
    for thread_index in range(len(selector.histograms)):
        selector.histograms[thread_index].fill(0)
