"""The corner response, one tile at a time. `train.ops.heads.compute_corner_response` is the reference.

A tile passes through all filters in blocks of four rows, so the intermediate rows stay in the L1 cache. Rows of floats
hold their even columns and then their odd columns, so two outputs of the horizontal window share six loads.
"""

from numpy import float32, int32, int64, uint8, uint16

from runtime.backends.cpu.compiler import Arena, MutableArray, allocate, entry_point, inline_kernel, reinterpret
from runtime.backends.cpu.kernels.pyramid import Pyramid, divide_up
from runtime.backends.cpu.kernels.vector import (
    average,
    bitcast,
    broadcast,
    convert,
    interleave,
    load,
    square_root,
    store,
)
from runtime.core.constants import WINDOW_KERNEL

TILE_HEIGHT = 128
TILE_WIDTH = 124  # with the radius of the window on both sides, a multiple of WORD_LANES
TILE_STRIDE = 144  # leaves room for vectors that overrun TILE_WIDTH

WORD_LANES = 16
FLOAT_LANES = 8
BLOCK_ROWS = 4
RING_ROWS = 2 * BLOCK_ROWS
PHASE_STRIDE = 72  # the even or the odd columns of a row, and one more vector

NEAR_WEIGHT = float32(WINDOW_KERNEL[1] / WINDOW_KERNEL[2])
FAR_WEIGHT = float32(WINDOW_KERNEL[0] / WINDOW_KERNEL[2])
RESPONSE_SCALE = WINDOW_KERNEL[2] ** 2 / 8  # the window's center weight, two central differences and the mean of two

BUFFER_BYTES = 2 * RING_ROWS * TILE_STRIDE + 4 * (2 * RING_ROWS + 3 * BLOCK_ROWS) * 2 * PHASE_STRIDE


@inline_kernel
def _smooth_horizontally(atlas, row, column):
    outer = average(load(atlas, (row, column), WORD_LANES), load(atlas, (row, column + 2), WORD_LANES))
    return average(outer, load(atlas, (row, column + 1), WORD_LANES))


@inline_kernel
def _smooth_block(atlas, top, left, vector_count, smoothed, first_row):
    """Write BLOCK_ROWS rows of the ring `smoothed`, from the 3x3 windows whose first pixel is atlas[top, left]."""
    for vector in range(vector_count):
        column = vector * WORD_LANES
        above = _smooth_horizontally(atlas, top, left + column)
        middle = _smooth_horizontally(atlas, top + 1, left + column)
        for row in range(BLOCK_ROWS):
            below = _smooth_horizontally(atlas, top + row + 2, left + column)
            store(smoothed, ((first_row + row) & (RING_ROWS - 1), column), average(average(above, below), middle))
            above = middle
            middle = below


@inline_kernel
def _store_phases(gradients, row, axis, column, differences):
    pairs = bitcast(differences, int32)
    store(gradients, (row, axis, 0, column), convert(pairs << 16 >> 16, float32))
    store(gradients, (row, axis, 1, column), convert(pairs >> 16, float32))


@inline_kernel
def _differentiate_block(smoothed, vector_count, gradients, first_row):
    for vector in range(vector_count):
        column = vector * WORD_LANES
        for row in range(BLOCK_ROWS):
            above = (first_row + row) & (RING_ROWS - 1)
            middle = (first_row + row + 1) & (RING_ROWS - 1)
            below = (first_row + row + 2) & (RING_ROWS - 1)
            dx = load(smoothed, (middle, column + 2), WORD_LANES) - load(smoothed, (middle, column), WORD_LANES)
            dy = load(smoothed, (below, column + 1), WORD_LANES) - load(smoothed, (above, column + 1), WORD_LANES)
            _store_phases(gradients, first_row + row, 0, vector * FLOAT_LANES, dx)
            _store_phases(gradients, first_row + row, 1, vector * FLOAT_LANES, dy)


@inline_kernel
def _apply_window(tap0, tap1, tap2, tap3, tap4):
    return tap2 + (tap1 + tap3) * NEAR_WEIGHT + (tap0 + tap4) * FAR_WEIGHT


@inline_kernel
def _load_product(gradients, row, moment, phase, column):
    left = load(gradients, (row, moment >> 1, phase, column), FLOAT_LANES)
    return left * load(gradients, (row, (moment + 1) >> 1, phase, column), FLOAT_LANES)


@inline_kernel
def _filter_moment_vertically(gradients, upper_row, moments, moment, phase, column):
    lower_row = upper_row ^ BLOCK_ROWS
    tap0 = _load_product(gradients, upper_row, moment, phase, column)
    tap1 = _load_product(gradients, upper_row + 1, moment, phase, column)
    tap2 = _load_product(gradients, upper_row + 2, moment, phase, column)
    tap3 = _load_product(gradients, upper_row + 3, moment, phase, column)
    for row in range(BLOCK_ROWS):
        tap4 = _load_product(gradients, lower_row + row, moment, phase, column)
        store(moments, (row, moment, phase, column), _apply_window(tap0, tap1, tap2, tap3, tap4))
        tap0 = tap1
        tap1 = tap2
        tap2 = tap3
        tap3 = tap4


@inline_kernel
def _filter_block_vertically(gradients, upper_row, vector_count, moments):
    for phase in range(2):
        for vector in range(vector_count):
            _filter_moment_vertically(gradients, upper_row, moments, 0, phase, vector * FLOAT_LANES)
            _filter_moment_vertically(gradients, upper_row, moments, 1, phase, vector * FLOAT_LANES)
            _filter_moment_vertically(gradients, upper_row, moments, 2, phase, vector * FLOAT_LANES)


@inline_kernel
def _filter_moment_horizontally(moments, row, moment, column):
    """Return the even and the odd outputs."""
    tap0 = load(moments, (row, moment, 0, column), FLOAT_LANES)
    tap1 = load(moments, (row, moment, 1, column), FLOAT_LANES)
    tap2 = load(moments, (row, moment, 0, column + 1), FLOAT_LANES)
    tap3 = load(moments, (row, moment, 1, column + 1), FLOAT_LANES)
    tap4 = load(moments, (row, moment, 0, column + 2), FLOAT_LANES)
    tap5 = load(moments, (row, moment, 1, column + 2), FLOAT_LANES)
    return _apply_window(tap0, tap1, tap2, tap3, tap4), _apply_window(tap1, tap2, tap3, tap4, tap5)


@inline_kernel
def _store_invariants(xx, xy, yy, moments, row, phase, column):
    """Overwrite two of the moments with the trace and the discriminant of the structure tensor."""
    difference = xx - yy
    cross = xy + xy
    store(moments, (row, 0, phase, column), xx + yy)
    store(moments, (row, 1, phase, column), difference * difference + cross * cross)


@inline_kernel
def _load_min_eigenvalue(moments, row, phase, column, scale):
    root = square_root(load(moments, (row, 1, phase, column), FLOAT_LANES))
    return (load(moments, (row, 0, phase, column), FLOAT_LANES) - root) * scale


@inline_kernel
def _write_block_responses(moments, vector_count, scale, scores, first_row):
    """The square roots of each row run beside the filters of the next one, which hides their latency."""
    for row in range(BLOCK_ROWS + 1):
        for vector in range(vector_count):
            column = vector * FLOAT_LANES
            if row > 0:
                even = _load_min_eigenvalue(moments, row - 1, 0, column, scale)
                odd = _load_min_eigenvalue(moments, row - 1, 1, column, scale)
                store(scores, (first_row + row - 1, vector * WORD_LANES), interleave(even, odd))
            if row < BLOCK_ROWS:
                xx = _filter_moment_horizontally(moments, row, 0, column)
                xy = _filter_moment_horizontally(moments, row, 1, column)
                yy = _filter_moment_horizontally(moments, row, 2, column)
                _store_invariants(xx[0], xy[0], yy[0], moments, row, 0, column)
                _store_invariants(xx[1], xy[1], yy[1], moments, row, 1, column)


@entry_point
def compute_corner_tile(
    pyramid: Pyramid,
    level: int64,
    top: int64,
    left: int64,
    height: int64,
    width: int64,
    buffer: MutableArray(uint8, BUFFER_BYTES),
    scores: MutableArray(float32, TILE_HEIGHT, TILE_STRIDE),
) -> None:
    """Write the response of a rectangle of `level`, at most TILE_HEIGHT x TILE_WIDTH, to scores[:height, :width].

    The response is the smaller eigenvalue of the structure tensor, in squared intensity units.
    """
    arena = Arena(buffer, 0)
    smoothed = allocate(arena, uint16, (RING_ROWS, TILE_STRIDE))
    gradients = allocate(arena, float32, (RING_ROWS, 2, 2, PHASE_STRIDE))  # row, dx or dy, even or odd, column / 2
    moments = allocate(arena, float32, (BLOCK_ROWS, 3, 2, PHASE_STRIDE))  # row, xx or xy or yy, even or odd, column / 2
    scores = reinterpret(scores, float32, (TILE_HEIGHT, TILE_STRIDE))  # makes the stride a constant
    scale = float32(RESPONSE_SCALE * pyramid.intensity_step * pyramid.intensity_step)
    vector_count = divide_up(width + 4, WORD_LANES)
    for row in range(BLOCK_ROWS):
        for moment in range(3):
            for phase in range(2):  # the last outputs read these. Stale values could be denormal, which is slow
                store(moments, (row, moment, phase, vector_count * FLOAT_LANES), broadcast(float32(0), FLOAT_LANES))

    # Row n of `smoothed` is at y = top - 3 + n, and row n of `gradients` at top - 2 + n. Columns are offset likewise.
    atlas_top = pyramid.origins[level, 0] + top
    atlas_left = pyramid.origins[level, 1] + left
    for row in range(-BLOCK_ROWS, height + BLOCK_ROWS, BLOCK_ROWS):
        ring_row = row & BLOCK_ROWS
        _smooth_block(pyramid.atlas, atlas_top + row - 2, atlas_left - 4, vector_count + 1, smoothed, ring_row + 2)
        if row >= 0:
            _differentiate_block(smoothed, vector_count, gradients, ring_row)
        if row >= BLOCK_ROWS:
            _filter_block_vertically(gradients, ring_row ^ BLOCK_ROWS, vector_count, moments)
            _write_block_responses(moments, vector_count, scale, scores, row - BLOCK_ROWS)
