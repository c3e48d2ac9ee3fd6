"""The windows of a search, and the grid by whose cells it sorts queries and candidates."""

import math

from numpy import float32, int64

from runtime.backends.cpu.compiler import (
    Array,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.intrinsics import TILE_COLUMNS

GRID_COLUMN_COUNT = 32
MAX_GRID_ROW_COUNT = 128


@struct
class SearchWindow:
    """The rectangle in which each query may match. With empty arrays, the search is not restricted."""

    centers: Array(float32, "N", 2)
    half_sizes: Array(float32, "N", 2)
    candidate_points: Array(float32, None, 2)


@struct
class Grid:
    left: float32
    top: float32
    columns_per_pixel: float32
    rows_per_pixel: float32
    row_count: int64


@inline_kernel
def _clip_index(position, count):
    """Truncate the float `position` to 0..count - 1. NaN gives 0."""
    return int64(min(position, float32(count - 1))) if position > 0 else 0


@inline_kernel
def get_grid_column(grid, x):
    return _clip_index((x - grid.left) * grid.columns_per_pixel, GRID_COLUMN_COUNT)


@inline_kernel
def get_grid_row(grid, y):
    return _clip_index((y - grid.top) * grid.rows_per_pixel, grid.row_count)


@kernel
def create_grids(window, query_rows, candidate_rows):
    """Return the grids of the queries and of the candidates. A panel's centers span about the shape of a window."""
    left = top = float32(math.inf)
    right = bottom = float32(-math.inf)
    for row in candidate_rows:
        x = window.candidate_points[row, 0]
        y = window.candidate_points[row, 1]
        if math.isfinite(x + y):
            left = min(left, x)
            right = max(right, x)
            top = min(top, y)
            bottom = max(bottom, y)
    width = max(right - left, float32(1))
    height = max(bottom - top, float32(1))

    width_sum = height_sum = float32(0)
    for row in query_rows:
        width_sum += min(window.half_sizes[row, 0] / width, float32(1))
        height_sum += min(window.half_sizes[row, 1] / height, float32(1))
    panel_count = float32(len(query_rows) / TILE_COLUMNS)
    row_count = 1 + _clip_index(math.sqrt(panel_count * width_sum / height_sum), MAX_GRID_ROW_COUNT // 4)
    query_grid = Grid(left, top, GRID_COLUMN_COUNT / width, row_count / height, row_count)
    return query_grid, Grid(left, top, GRID_COLUMN_COUNT / width, 4 * row_count / height, 4 * row_count)


@kernel
def sort_by_cell(points, rows, grid, is_serpentine, buffers, order):
    """Write `rows` to `order` by the cell of their `points`. Cell c starts at `buffers.cell_starts[c]`.

    A serpentine order reverses every other grid row, so that consecutive points are always close.
    """
    starts = buffers.cell_starts[: grid.row_count * GRID_COLUMN_COUNT + 2]
    starts.fill(0)
    for index, row in enumerate(rows):
        grid_row = get_grid_row(grid, points[row, 1])
        column = get_grid_column(grid, points[row, 0])
        if is_serpentine and grid_row % 2:
            column = GRID_COLUMN_COUNT - 1 - column
        cell = grid_row * GRID_COLUMN_COUNT + column
        buffers.cells[index] = cell
        starts[cell + 2] += 1
    for cell in range(1, len(starts)):
        starts[cell] += starts[cell - 1]
    for index, row in enumerate(rows):
        next_cell = buffers.cells[index] + 1
        order[starts[next_cell]] = row
        starts[next_cell] += 1
