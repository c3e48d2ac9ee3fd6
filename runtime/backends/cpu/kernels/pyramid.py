"""The image pyramid in 15-bit fixed point, and the noise statistics on it.

`train.ops.patches.build_pyramid` and `train.ops.noise` are the references.
"""

import math

from numpy import float32, float64, int64, uint8, uint16, uint32, uint64

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.backends.cpu.kernels.vector import average, bitcast, broadcast, get_lane, load, slice_lanes, store
from runtime.core.constants import (
    CORNER_FILTER_RADIUS_PX,
    NOISE_CONTRAST_FACTOR,
    NOISE_FLAT_CONTRAST,
    NOISE_LEVEL,
    NOISE_LOG_EPSILON,
    NOISE_MAX_CONTRAST,
    NOISE_MAX_CONTRAST_RATIO,
    NOISE_MIN_SAMPLE_COUNT,
    NOISE_SAMPLE_STRIDE,
)

MAX_VALUE = 32767  # the fixed-point value of gray level 255, so that pixels and their differences fit int16
LANES = 16

# Each level has margins, so that vectors may overrun it. The nearest CORNER_FILTER_RADIUS_PX replicate its border.
ROW_MARGIN = 8
LEFT_MARGIN = 16
RIGHT_MARGIN = 48

PIXELS_PER_TASK = 1 << 16
DOWNSAMPLE_CHUNK_WIDTH = 512  # output pixels per pass over the intermediate row
_DOWNSAMPLE_ROW_SIZE = 2 * DOWNSAMPLE_CHUNK_WIDTH + LANES
NOISE_FACTORS_PER_LOG = 64  # a product of this many samples stays within the range of float64


@struct
class Pyramid:
    """All levels in one atlas. Row n of `origins` is the row and the column of pixel (0, 0) of level n."""

    atlas: MutableArray(uint16, None, None)
    origins: MutableArray(int64, None, 2)
    height: int64
    width: int64
    log_offset: float32  # as `SamplingPattern.log_offset`; 0 for none
    intensity_step: float32  # the intensity of a fixed-point value of 1


@inline_kernel
def divide_up(value, divisor):
    return (value + divisor - 1) // divisor


@inline_kernel
def get_level_shape(pyramid, level):
    return ((pyramid.height - 1) >> level) + 1, ((pyramid.width - 1) >> level) + 1


@inline_kernel
def _get_slot_shape(height, width, level):
    """Return the rows and the columns of the atlas that `level` occupies with its margins."""
    row_count = ((height - 1) >> level) + 1 + 2 * ROW_MARGIN
    return row_count, LEFT_MARGIN + divide_up(((width - 1) >> level) + 1, 2 * LANES) * 2 * LANES + RIGHT_MARGIN


@inline_kernel
def _compute_intensity(gray, log_offset):
    return 100 * math.log1p(gray / float64(log_offset)) if log_offset > 0 else float64(gray)


@kernel
def allocate_pyramid(arena, height, width, level_count, log_offset):
    """Return an uninitialized `Pyramid`. Level 1 lies below level 0, and the others lie to the right of level 1."""
    row_count0, column_count0 = _get_slot_shape(height, width, 0)
    row_count1, column_count1 = _get_slot_shape(height, width, 1)
    stack_row_count = 0
    for level in range(2, level_count):
        stack_row_count += _get_slot_shape(height, width, level)[0]
    column_count = max(column_count0, column_count1 + _get_slot_shape(height, width, 2)[1])
    column_count |= 2 * LANES  # an odd number of cache lines, so that a column uses every cache set
    atlas = allocate(arena, uint16, (row_count0 + max(row_count1, stack_row_count), column_count))
    origins = allocate(arena, int64, (level_count, 2))
    return Pyramid(atlas, origins, height, width, log_offset, _compute_intensity(255, log_offset) / MAX_VALUE)


@kernel
def _write_origins(pyramid):
    top = 0
    for level in range(len(pyramid.origins)):
        pyramid.origins[level, 0] = top + ROW_MARGIN
        pyramid.origins[level, 1] = LEFT_MARGIN
        if level > 1:
            pyramid.origins[level, 1] += _get_slot_shape(pyramid.height, pyramid.width, 1)[1]
        if level != 1:
            top += _get_slot_shape(pyramid.height, pyramid.width, level)[0]


@inline_kernel
def _replicate_border(pyramid, level, y):
    """Fill the margins beside row `y` of `level`, and those above or below it if it is the first or the last row."""
    atlas = pyramid.atlas
    height, width = get_level_shape(pyramid, level)
    row = pyramid.origins[level, 0] + y
    left = pyramid.origins[level, 1]
    store(atlas, (row, left - LANES), broadcast(atlas[row, left], LANES))
    store(atlas, (row, left + width), broadcast(atlas[row, left + width - 1], LANES))
    if y == 0 or y == height - 1:
        first_row = row - CORNER_FILTER_RADIUS_PX * (y == 0)
        last_row = row + CORNER_FILTER_RADIUS_PX * (y == height - 1)
        for target_row in range(first_row, last_row + 1):
            for column in range(left - LANES, left + width + LANES, LANES):
                store(atlas, (target_row, column), load(atlas, (row, column), LANES))


@kernel
def _map_intensities(task_index, thread_index, pyramid, gray, table, task_row_count):
    """Write a band of level 0. Row 0 of `table` holds the fixed-point intensities, and row 1 the same times 2**16."""
    height, width = gray.shape
    for y in range(task_index * task_row_count, min((task_index + 1) * task_row_count, height)):
        source = gray[y]
        target = pyramid.atlas[ROW_MARGIN + y][LEFT_MARGIN:]
        for x in range(0, width - 7, 8):
            word = get_lane(bitcast(load(source, x, 8), uint64), 0)
            for pair in range(4):
                low = table[0, uint8(word >> uint64(16 * pair))]
                high = table[1, uint8(word >> uint64(16 * pair + 8))]
                store(target, x + 2 * pair, bitcast(broadcast(uint32(low | high), 1), uint16))
        for x in range(width & -8, width):
            target[x] = table[0, source[x]]
        _replicate_border(pyramid, 0, y)


@inline_kernel
def _filter_binomial(tap0, tap1, tap2, tap3, tap4):
    """Return (1, 4, 6, 4, 1) / 16 of the taps, by averages, which cannot overflow."""
    return average(average(average(average(tap0, tap4), tap2), tap2), average(tap1, tap3))


@kernel
def _downsample_level(task_index, thread_index, pyramid, level, task_row_count):
    """Write a band of `level` from the level before it."""
    atlas = pyramid.atlas
    height, width = get_level_shape(pyramid, level)
    filtered = allocate_stack(uint16, (_DOWNSAMPLE_ROW_SIZE,))
    for y in range(task_index * task_row_count, min((task_index + 1) * task_row_count, height)):
        row = pyramid.origins[level - 1, 0] + 2 * y
        target_row = pyramid.origins[level, 0] + y
        for start in range(0, width, DOWNSAMPLE_CHUNK_WIDTH):
            count = divide_up(min(width - start, DOWNSAMPLE_CHUNK_WIDTH), LANES) * LANES
            left = pyramid.origins[level - 1, 1] + 2 * start - 2
            target_left = pyramid.origins[level, 1] + start
            for x in range(0, 2 * count + LANES, LANES):
                vertical = _filter_binomial(
                    load(atlas, (row - 2, left + x), LANES),
                    load(atlas, (row - 1, left + x), LANES),
                    load(atlas, (row, left + x), LANES),
                    load(atlas, (row + 1, left + x), LANES),
                    load(atlas, (row + 2, left + x), LANES),
                )
                store(filtered, x, vertical)
            for x in range(0, count, LANES):
                horizontal = _filter_binomial(
                    load(filtered, 2 * x, 32),
                    load(filtered, 2 * x + 1, 32),
                    load(filtered, 2 * x + 2, 32),
                    load(filtered, 2 * x + 3, 32),
                    load(filtered, 2 * x + 4, 32),
                )
                store(atlas, (target_row, target_left + x), slice_lanes(horizontal, 0, 32, 2))
        _replicate_border(pyramid, level, y)


@entry_point
def build_pyramid(pool: ThreadPool, pyramid: Pyramid, gray: Array(uint8, None, None)) -> None:
    """Fill `pyramid` from `gray`, which has its height and width."""
    _write_origins(pyramid)
    table = allocate_stack(uint32, (2, 256))
    for value in range(256):
        table[0, value] = int64(_compute_intensity(value, pyramid.log_offset) / pyramid.intensity_step + 0.5)
        table[1, value] = table[0, value] << 16
    row_count = divide_up(PIXELS_PER_TASK, pyramid.width)
    parallel_for(pool, _map_intensities, divide_up(pyramid.height, row_count), (pyramid, gray, table, row_count))
    for level in range(1, len(pyramid.origins)):
        height, width = get_level_shape(pyramid, level)
        row_count = divide_up(2 * PIXELS_PER_TASK, width)
        parallel_for(pool, _downsample_level, divide_up(height, row_count), (pyramid, level, row_count))


@inline_kernel
def compute_contrast(pyramid, y, x):
    """Return the intensity range of the 3x3 window around pixel (x, y) of NOISE_LEVEL."""
    top = uint64(pyramid.origins[NOISE_LEVEL, 0] + y - 1)
    left = uint64(pyramid.origins[NOISE_LEVEL, 1] + x - 1)
    low = uint16(MAX_VALUE)
    high = uint16(0)
    for row in range(3):
        for column in range(3):
            value = pyramid.atlas[top + uint64(row), left + uint64(column)]
            low = min(low, value)
            high = max(high, value)
    return float32(int64(high - low)) * pyramid.intensity_step


@entry_point
def estimate_min_contrast(pyramid: Pyramid) -> float32:
    """Return the `compute_contrast` that a keypoint must exceed if sensor noise dominates the frame, else -1."""
    height, width = get_level_shape(pyramid, NOISE_LEVEL)
    fine_origin = pyramid.origins[NOISE_LEVEL - 1]
    coarse_origin = pyramid.origins[NOISE_LEVEL]
    sample_count = 0
    log_contrast = 0.0
    log_detail = 0.0
    for y in range(0, height, NOISE_SAMPLE_STRIDE):
        fine = pyramid.atlas[fine_origin[0] + 2 * y][fine_origin[1] :]
        coarse = pyramid.atlas[coarse_origin[0] + y][coarse_origin[1] :]
        for start in range(0, width, NOISE_SAMPLE_STRIDE * NOISE_FACTORS_PER_LOG):
            contrast_product = 1.0
            detail_product = 1.0
            end = min(start + NOISE_SAMPLE_STRIDE * NOISE_FACTORS_PER_LOG, width)
            for x in range(start, end, NOISE_SAMPLE_STRIDE):
                contrast = compute_contrast(pyramid, y, x)
                if contrast > NOISE_FLAT_CONTRAST:
                    detail = abs(int64(fine[2 * x]) - int64(coarse[x])) * pyramid.intensity_step
                    contrast_product *= contrast + NOISE_LOG_EPSILON
                    detail_product *= detail + NOISE_LOG_EPSILON
                    sample_count += 1
            log_contrast += math.log(contrast_product)
            log_detail += math.log(detail_product)
    if sample_count < NOISE_MIN_SAMPLE_COUNT:
        return -1
    mean_contrast = math.exp(log_contrast / sample_count)
    max_contrast = min(NOISE_MAX_CONTRAST_RATIO * math.exp(log_detail / sample_count), NOISE_MAX_CONTRAST)
    return NOISE_CONTRAST_FACTOR * mean_contrast if mean_contrast < max_contrast else -1
