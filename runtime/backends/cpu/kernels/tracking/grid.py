"""A spatial index of the visible tracks."""

from numpy import float32, int32, int64

from runtime.backends.cpu.compiler import (
    MutableArray,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.tracking.points import compute_squared_distance, get_point

MIN_START_DISTANCE_PX = 2.0  # of a new track from any other; a cell is at least twice as large


@struct
class Grid:
    """The visible tracks in square cells, as linked lists of slots."""

    first_slots: MutableArray(int32, None, None)
    next_slots: MutableArray(int32, None)
    cell_size: float32  # image pixels


@inline_kernel
def _get_cell(grid, point):
    row_count, column_count = grid.first_slots.shape
    row = min(max(int64(point[1] / grid.cell_size), 0), row_count - 1)
    return row, min(max(int64(point[0] / grid.cell_size), 0), column_count - 1)


@inline_kernel
def insert_track(grid, slot, point):
    row, column = _get_cell(grid, point)
    grid.next_slots[slot] = grid.first_slots[row, column]
    grid.first_slots[row, column] = slot


@kernel
def find_nearest_track(grid, points, point, radius):
    """Return the slot of the visible track that is nearest to `point` within `radius`, or -1."""
    first_row, first_column = _get_cell(grid, (point[0] - radius, point[1] - radius))
    last_row, last_column = _get_cell(grid, (point[0] + radius, point[1] + radius))
    nearest_slot = -1
    min_squared_distance = radius * radius
    for row in range(first_row, last_row + 1):
        for column in range(first_column, last_column + 1):
            slot = grid.first_slots[row, column]
            while slot >= 0:
                squared_distance = compute_squared_distance(point, get_point(points, slot))
                if squared_distance < min_squared_distance:
                    nearest_slot = slot
                    min_squared_distance = squared_distance
                slot = grid.next_slots[slot]
    return nearest_slot
