"""Non-maximum suppression of score maps, one tile at a time."""

from numpy import bool_, float32, int64, uint32, uint64

from runtime.backends.cpu.compiler import (
    Array,
    entry_point,
    inline_kernel,
    kernel,
    reinterpret,
)
from runtime.backends.cpu.kernels.corners import TILE_HEIGHT, TILE_STRIDE, TILE_WIDTH, compute_corner_tile
from runtime.backends.cpu.kernels.intrinsics import add_atomically, count_trailing_zeros
from runtime.backends.cpu.kernels.pyramid import compute_contrast, divide_up, get_level_shape
from runtime.backends.cpu.kernels.selection.keys import (
    BIN_SHIFT,
    COORDINATE_BITS,
    CUTOFF_BIN,
    count_key,
    encode_key,
    raise_cutoff,
)
from runtime.backends.cpu.kernels.selection.selector import ScoreMaps, Selector
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.backends.cpu.kernels.vector import load, maximum, pack_bits
from runtime.core.constants import NOISE_LEVEL

LANES = 8
WINDOW_LANES = 16
MAX_WINDOW_SIZE = WINDOW_LANES - 1
MAX_SCORE = float32(1e37)  # of a detector network. Differences of two scores stay finite


@inline_kernel
def _get_tile_grid(selector, level):
    """Return the numbers of rows and columns of the tiles that cover `level` without its border."""
    height, width = get_level_shape(selector.pyramid, level)
    overlap = selector.config.nms_window_size - 1
    row_count = divide_up(max(height - 2 * selector.config.border, 0), TILE_HEIGHT - overlap)
    return row_count, divide_up(max(width - 2 * selector.config.border, 0), TILE_WIDTH - overlap)


@inline_kernel
def _count_tiles(selector, level):
    row_count, column_count = _get_tile_grid(selector, level)
    return row_count * column_count


@inline_kernel
def _locate_tile(selector, level, tile_index):
    """Return the top, left, height and width of a tile, which includes the NMS windows of its pixels."""
    height, width = get_level_shape(selector.pyramid, level)
    overlap = selector.config.nms_window_size - 1
    margin = selector.config.border - overlap // 2
    column_count = _get_tile_grid(selector, level)[1]
    top = margin + tile_index // column_count * (TILE_HEIGHT - overlap)
    left = margin + tile_index % column_count * (TILE_WIDTH - overlap)
    return top, left, min(height - margin - top, TILE_HEIGHT), min(width - margin - left, TILE_WIDTH)


@inline_kernel
def _find_candidates(scores, height, width, radius, min_score, positions):
    """Write the positions whose score is at least `min_score` and their four neighbors' scores. Return their count."""
    count = 0
    for row in range(radius, height - radius):
        for start in range(radius, width - radius, 64):
            lane_count = min(width - radius - start, 64)
            first = row * TILE_STRIDE + start
            bits = uint64(0)
            for offset in range(0, lane_count, LANES):
                index = first + offset
                horizontal = maximum(load(scores, index - 1, LANES), load(scores, index + 1, LANES))
                vertical = maximum(load(scores, index - TILE_STRIDE, LANES), load(scores, index + TILE_STRIDE, LANES))
                is_candidate = load(scores, index, LANES) >= maximum(maximum(horizontal, vertical), min_score)
                bits |= pack_bits(is_candidate) << uint64(offset)
            bits &= ~uint64(0) >> uint64(64 - lane_count)
            while bits:
                positions[uint64(count)] = first + count_trailing_zeros(bits)
                bits &= bits - uint64(1)
                count += 1
    return count


@inline_kernel
def _is_peak(scores, position, radius):
    """Return whether `position` is the first maximum of its window in raster order, so a plateau has one peak."""
    center = scores[uint64(position)]
    left = position - radius
    above = load(scores, left - TILE_STRIDE, WINDOW_LANES)
    below = load(scores, left + TILE_STRIDE, WINDOW_LANES)
    for distance in range(2, radius + 1):
        above = maximum(above, load(scores, left - distance * TILE_STRIDE, WINDOW_LANES))
        below = maximum(below, load(scores, left + distance * TILE_STRIDE, WINDOW_LANES))
    middle = load(scores, left, WINDOW_LANES)
    higher_bits = pack_bits(above >= center) | pack_bits(maximum(middle, below) > center)
    earlier_bits = pack_bits(middle >= center) & uint64((1 << radius) - 1)
    return (higher_bits & uint64((2 << (2 * radius)) - 1) | earlier_bits) == 0


@inline_kernel
def _is_allowed(selector, mask, y, x):
    """Return whether neither `mask` nor the noise rule excludes the frame pixel (x, y)."""
    if len(mask) and not mask[y, x]:
        return False
    if selector.min_contrast[0] < 0:
        return True
    height, width = get_level_shape(selector.pyramid, NOISE_LEVEL)
    coarse_y = min((y + (1 << NOISE_LEVEL) // 2) >> NOISE_LEVEL, height - 1)
    coarse_x = min((x + (1 << NOISE_LEVEL) // 2) >> NOISE_LEVEL, width - 1)
    return compute_contrast(selector.pyramid, coarse_y, coarse_x) > selector.min_contrast[0]


@inline_kernel
def _fit_parabola(scores, position, step):
    """Return the sub-pixel offset of the maximum along the axis of `step`."""
    drop_before = scores[position] - scores[position - step]
    drop_after = scores[position] - scores[position + step]
    return float32(0.5) * (drop_before - drop_after) / max(drop_before + drop_after, float32(1e-30))


@kernel
def _add_tile_peaks(selector, thread_index, level, top, left, height, width, mask, scale_map, angle_map):
    """Append the peaks of this thread's score tile. Without spreading, skip those that its earlier peaks outrank."""
    scores = reinterpret(selector.score_tiles[thread_index], float32, (TILE_HEIGHT * TILE_STRIDE,))
    positions = selector.tile_positions[thread_index]
    histogram = selector.histograms[thread_index]
    radius = selector.config.nms_window_size // 2
    threshold = max(selector.config.threshold, float32(0))
    weight = float32(1) if selector.cell_size else selector.config.level_weights[level]
    cutoff_score = uint32(histogram[CUTOFF_BIN] << BIN_SHIFT).view(float32) / weight * float32(0.9999)

    candidate_count = _find_candidates(scores, height, width, radius, max(threshold, cutoff_score), positions)
    count = 0
    for index in range(candidate_count):
        position = int64(positions[index])
        positions[uint64(count)] = position
        count += _is_peak(scores, position, radius) & (scores[position] > threshold)
    if len(mask) or selector.min_contrast[0] >= 0:
        candidate_count = count
        count = 0
        for index in range(candidate_count):
            position = int64(positions[index])
            positions[count] = position
            y = top + position // TILE_STRIDE
            count += _is_allowed(selector, mask, y << level, (left + position % TILE_STRIDE) << level)

    first_index = add_atomically(selector.peak_count, count)
    count = min(count, len(selector.keys) - first_index)  # only a level that is added twice can overflow
    step = float32(1 << level)
    for index in range(count):
        position = int64(positions[index])
        y = top + position // TILE_STRIDE
        x = left + position % TILE_STRIDE
        key = encode_key(scores[position] * weight, (level << COORDINATE_BITS | y) << COORDINATE_BITS | x)
        selector.keys[first_index + index] = key
        attributes = selector.attributes[first_index + index]
        attributes[0] = (float32(x) + _fit_parabola(scores, position, 1)) * step
        attributes[1] = (float32(y) + _fit_parabola(scores, position, TILE_STRIDE)) * step
        attributes[2] = scale_map[y, x] * step if len(scale_map) else step
        attributes[3] = angle_map[y, x] if len(angle_map) else float32(0)
        count_key(histogram, key)
    if not selector.cell_size:
        raise_cutoff(histogram, selector.max_keypoints)


@kernel
def _search_corner_tile(task_index, thread_index, selector, mask):
    level = len(selector.config.level_weights) - 1  # coarse levels come first, as they raise the cutoff soonest
    while task_index >= _count_tiles(selector, level):
        task_index -= _count_tiles(selector, level)
        level -= 1
    top, left, height, width = _locate_tile(selector, level, task_index)
    scores = selector.score_tiles[thread_index]
    compute_corner_tile(
        selector.pyramid, level, top, left, height, width, selector.corner_buffers[thread_index], scores
    )
    no_map = reinterpret(scores, float32, (0, 0))
    _add_tile_peaks(selector, thread_index, level, top, left, height, width, mask, no_map, no_map)


@kernel
def _search_map_tile(task_index, thread_index, selector, level, maps, mask):
    top, left, height, width = _locate_tile(selector, level, task_index)
    for row in range(height):
        source = maps.score[top + row][left:]
        target = selector.score_tiles[thread_index, row]
        for column in range(width):
            target[column] = min(source[column], MAX_SCORE) if source[column] > -MAX_SCORE else -MAX_SCORE  # NaN too
    _add_tile_peaks(selector, thread_index, level, top, left, height, width, mask, maps.scale, maps.angle)


@entry_point
def add_corner_peaks(pool: ThreadPool, selector: Selector, mask: Array(bool_, None, None)) -> None:
    """Add the peaks of the corner response of every searched level. `mask` has the frame's shape, or no rows."""
    task_count = 0
    for level in range(len(selector.config.level_weights)):
        task_count += _count_tiles(selector, level)
    parallel_for(pool, _search_corner_tile, task_count, (selector, mask))


@entry_point
def add_map_peaks(
    pool: ThreadPool, selector: Selector, level: int64, maps: ScoreMaps, mask: Array(bool_, None, None)
) -> None:
    """Add the peaks of the `maps` of `level`, once per frame. `mask` has the frame's shape, or no rows."""
    parallel_for(pool, _search_map_tile, _count_tiles(selector, level), (selector, level, maps, mask))
