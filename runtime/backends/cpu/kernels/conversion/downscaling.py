"""Downscaling of an image and its mask by pixel area, one row of the frame at a time."""

from numpy import float32, int32, int64, uint8, uint32, uint64

from runtime.backends.cpu.compiler import (
    MutableArray,
    allocate,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.conversion.pixels import LANES, convert_row, exclude_pixels
from runtime.backends.cpu.kernels.conversion.views import get_row
from runtime.backends.cpu.kernels.vector import (
    load,
    sum_lanes,
)


@struct
class _Buffers:
    first_columns: MutableArray(uint32, None)  # of the image, per frame column
    end_columns: MutableArray(uint32, None)
    column_weights: MutableArray(float32, None, None)  # of the image columns from the first, per frame column
    # One row of each per thread:
    gray_rows: MutableArray(uint8, None, None)
    sum_rows: MutableArray(float32, None, None)
    allowed_rows: MutableArray(uint8, None, None)


@kernel
def allocate_row_buffers(arena, conversion, thread_count):
    tap_count = ((conversion.image.width - 1) // conversion.width + 1 + LANES) // LANES * LANES
    row_size = (conversion.image.width + tap_count + 63) // 64 * 64
    return _Buffers(
        allocate(arena, uint32, (conversion.width,)),
        allocate(arena, uint32, (conversion.width,)),
        allocate(arena, float32, (conversion.width, tap_count)),
        allocate(arena, uint8, (thread_count, row_size)),
        allocate(arena, float32, (thread_count, row_size)),
        allocate(arena, uint8, (thread_count, row_size)),
    )


@inline_kernel
def get_span(index, source_size, target_size):
    """Return the range of the source pixels that target pixel `index` overlaps, along one axis."""
    return index * source_size // target_size, ((index + 1) * source_size - 1) // target_size + 1


@inline_kernel
def get_overlap(index, source_index, source_size, target_size):
    """Return the fraction of target pixel `index` that pixel `source_index` covers."""
    end = min((index + 1) * source_size, (source_index + 1) * target_size)
    return float32(max(end - max(index * source_size, source_index * target_size), 0)) / float32(source_size)


@kernel
def downscale_row(conversion, low, high, y, buffers, thread_index, target):
    image = conversion.image
    sums = buffers.sum_rows[thread_index]
    sums.fill(0)
    first_row, end_row = get_span(y, image.height, conversion.height)
    for row in range(first_row, end_row):
        gray = get_row(image, row)
        if image.channel_count * image.bytes_per_channel > 1:
            gray = buffers.gray_rows[thread_index]
            convert_row(conversion, low, high, row, gray)
        weight = get_overlap(y, row, image.height, conversion.height)
        for x in range(image.width):
            sums[x] += weight * float32(int32(gray[x]))
    weights = buffers.column_weights
    for x in range(conversion.width):
        first = int64(buffers.first_columns[x])
        total = load(sums, first, LANES) * load(weights, (x, 0), LANES)
        tap = LANES
        while tap < weights.shape[1]:
            total += load(sums, first + tap, LANES) * load(weights, (x, tap), LANES)
            tap += LANES
        target[x] = int32(sum_lanes(total) + float32(0.5))


@kernel
def write_mask_row(conversion, y, buffers, thread_index, target):
    """Allow each pixel of row `y` of the frame if all the image pixels that it overlaps are allowed."""
    image = conversion.image
    allowed = buffers.allowed_rows[thread_index][: image.width]
    allowed.fill(1)
    first_row, end_row = get_span(y, image.height, conversion.height)
    for row in range(first_row, end_row):
        exclude_pixels(conversion, row, 0, allowed)
    if conversion.width == image.width:
        for x in range(len(target)):
            target[x] = allowed[x]
        return
    for x in range(len(target)):
        is_allowed = uint8(1)
        for column in range(buffers.first_columns[x], buffers.end_columns[x]):
            is_allowed &= allowed[uint64(column)]
        target[x] = is_allowed
