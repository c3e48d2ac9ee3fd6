"""The conversion of a whole image, in parallel bands of rows."""

from numpy import bool_, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    MutableArray,
    allocate_stack,
    entry_point,
    kernel,
)
from runtime.backends.cpu.kernels.conversion.downscaling import (
    allocate_row_buffers,
    downscale_row,
    get_overlap,
    get_span,
    write_mask_row,
)
from runtime.backends.cpu.kernels.conversion.intensity import estimate_range
from runtime.backends.cpu.kernels.conversion.pixels import convert_row
from runtime.backends.cpu.kernels.conversion.views import Conversion, is_view_valid, needs_mask
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for

PIXELS_PER_TASK = 1 << 19


@entry_point
def get_conversion_workspace_size(pool: ThreadPool, conversion: Conversion) -> int64:
    """Return the size in bytes of the workspace of `convert_image`, or -1 if `conversion` is inconsistent."""
    image = conversion.image
    mask = conversion.mask
    is_mask_valid = mask.height == 0 or (
        is_view_valid(mask) and (mask.height, mask.width) == (image.height, image.width)
    )
    is_size_valid = 0 < conversion.height <= image.height and 0 < conversion.width <= image.width
    if not (is_view_valid(image) and is_mask_valid and is_size_valid):
        return -1
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    allocate_row_buffers(arena, conversion, pool.thread_count)
    return arena.size


@kernel
def _convert_band(task_index, thread_index, conversion, low, high, buffers, task_row_count, gray, mask):
    is_downscaled = gray.shape != (conversion.image.height, conversion.image.width)
    for y in range(task_index * task_row_count, min((task_index + 1) * task_row_count, len(gray))):
        if is_downscaled:
            downscale_row(conversion, low, high, y, buffers, thread_index, gray[y])
        else:
            convert_row(conversion, low, high, y, gray[y])
        if len(mask):
            write_mask_row(conversion, y, buffers, thread_index, mask[y])


@entry_point
def convert_image(
    pool: ThreadPool,
    conversion: Conversion,
    workspace: MutableArray(uint8, None),
    gray: MutableArray(uint8, None, None),
    mask: MutableArray(bool_, None, None),
) -> bool_:
    """Write the frame to `gray`, and its allowed pixels to `mask`, which has no rows unless `needs_mask`.

    Return False, and write nothing, if the arguments are inconsistent.
    """
    has_mask_shape = mask.shape == gray.shape if needs_mask(conversion) else len(mask) == 0
    has_workspace = 0 <= get_conversion_workspace_size(pool, conversion) <= len(workspace)
    if not (has_workspace and has_mask_shape and gray.shape == (conversion.height, conversion.width)):
        return False
    image = conversion.image
    low = conversion.low
    high = conversion.high
    if image.bytes_per_channel == 2 and not low < high:
        low, high = estimate_range(conversion)

    buffers = allocate_row_buffers(Arena(workspace, 0), conversion, pool.thread_count)
    if gray.shape != (image.height, image.width):
        for x in range(conversion.width):
            first, end = get_span(x, image.width, conversion.width)
            buffers.first_columns[x] = first
            buffers.end_columns[x] = end
            for tap in range(buffers.column_weights.shape[1]):
                buffers.column_weights[x, tap] = get_overlap(x, first + tap, image.width, conversion.width)
    row_count = max(PIXELS_PER_TASK * conversion.height // (image.height * image.width), 1)
    arguments = (conversion, low, high, buffers, row_count, gray, mask)
    parallel_for(pool, _convert_band, (conversion.height - 1) // row_count + 1, arguments)
    return True
