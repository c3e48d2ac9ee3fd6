"""The scan of the candidates for the two most similar to each query.

A panel of 16 queries occupies the lanes of a vector, so keeping their two best candidates needs no horizontal
reduction. A windowed search sorts queries and candidates by grid cell, and multiplies each panel only with the cells
that its windows overlap.
"""

from numpy import float32, int8, int16, int32, int64, uint8, uint32

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    reinterpret,
    struct,
)
from runtime.backends.cpu.kernels.intrinsics import TILE_COLUMNS, TILE_DEPTH, TILE_ROWS, multiply_tile
from runtime.backends.cpu.kernels.search.grid import (
    GRID_COLUMN_COUNT,
    MAX_GRID_ROW_COUNT,
    Grid,
    SearchWindow,
    create_grids,
    get_grid_column,
    get_grid_row,
    sort_by_cell,
)
from runtime.backends.cpu.kernels.search.neighbors import Neighbors
from runtime.backends.cpu.kernels.search.quantization import ZERO_POINT, DescriptorSet
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.backends.cpu.kernels.vector import absolute, broadcast, convert, load, maximum, minimum, select, store
from runtime.core.constants import NO_SIMILARITY

_NO_PRODUCT = -32768
_SEGMENT_SIZE = 1 << 14  # candidates whose offsets fit int16
_PAIRS_PER_TASK = 1 << 17


@struct
class _Buffers:
    query_order: MutableArray(int32, None)
    candidate_order: MutableArray(int32, None)
    candidates: MutableArray(uint8, None, None)  # shifted, in `candidate_order`, and padded to whole tiles
    candidate_points: MutableArray(float32, None, 2)  # in `candidate_order`
    cells: MutableArray(int32, None)
    cell_starts: MutableArray(int32, None)
    panels: MutableArray(int8, None, None, TILE_COLUMNS, TILE_DEPTH)
    biases: MutableArray(int32, None, TILE_COLUMNS)


@kernel
def _allocate_buffers(arena, query_count, candidate_count, dimension):
    step_count = (dimension + TILE_DEPTH - 1) // TILE_DEPTH
    panel_count = (query_count + TILE_COLUMNS - 1) // TILE_COLUMNS
    return _Buffers(
        query_order=allocate(arena, int32, query_count),
        candidate_order=allocate(arena, int32, candidate_count),
        candidates=allocate(arena, uint8, (candidate_count + TILE_ROWS, step_count * TILE_DEPTH)),
        candidate_points=allocate(arena, float32, (candidate_count, 2)),
        cells=allocate(arena, int32, max(query_count, candidate_count)),
        cell_starts=allocate(arena, int32, MAX_GRID_ROW_COUNT * GRID_COLUMN_COUNT + 2),
        panels=allocate(arena, int8, (panel_count, step_count, TILE_COLUMNS, TILE_DEPTH)),
        biases=allocate(arena, int32, (panel_count, TILE_COLUMNS)),
    )


@entry_point
def get_search_workspace_size(query_count: int64, candidate_count: int64, dimension: int64) -> int64:
    """Return the number of bytes of `workspace` that `find_nearest_neighbors` needs for up to these numbers of rows."""
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    _allocate_buffers(arena, query_count, candidate_count, dimension)
    return arena.size


@inline_kernel
def copy_elements(source, target):
    """Copy the one-dimensional `source` to the start of `target`."""
    for index in range(len(source)):
        target[index] = source[index]


@kernel
def _gather_candidates(candidates, shift, buffers):
    """Copy the quantized `candidates`, shifted by -`shift`, which equals shifting the queries by `shift`."""
    dimension = candidates.values.shape[1]
    for index, row in enumerate(buffers.candidate_order):
        source = candidates.quantized[row]
        target = buffers.candidates[index]
        copy_elements(source[shift:], target)
        copy_elements(source[:shift], target[dimension - shift :])


@kernel
def _pack_panel(queries, rows, panel, bias):
    """Write the queries `rows` in the layout of `multiply_tile`. `bias` cancels the zero point of the candidates.

    The padding of the queries is zero, so that of the candidates may stay uninitialized.
    """
    dimension = queries.values.shape[1]
    word_count = dimension // TILE_DEPTH
    panel_words = reinterpret(panel, uint32, (len(panel), TILE_COLUMNS))
    panel_words.fill(0)
    bias.fill(0)
    for lane, row in enumerate(rows):
        source = queries.quantized[row]
        words = reinterpret(source, uint32, word_count)
        for step in range(word_count):  # subtracts ZERO_POINT from four bytes, with no borrow between them
            panel_words[step, lane] = (words[step] + uint32(0x40404040)) ^ uint32(0x80808080)
        for element in range(word_count * TILE_DEPTH, dimension):
            panel[word_count, lane, element % TILE_DEPTH] = int64(source[element]) - ZERO_POINT
        total = int32(0)
        for element in range(dimension):
            total = int32(total + source[element])
        bias[lane] = ZERO_POINT * (ZERO_POINT * dimension - total)


@inline_kernel
def _mask_products(products, point, bounds):
    """Return `products` in the lanes whose window contains `point`, and _NO_PRODUCT in the others."""
    dx = absolute(point[0] - load(bounds, (0, 0), TILE_COLUMNS))
    dy = absolute(point[1] - load(bounds, (1, 0), TILE_COLUMNS))
    is_inside = (dx <= load(bounds, (2, 0), TILE_COLUMNS)) & (dy <= load(bounds, (3, 0), TILE_COLUMNS))
    return select(is_inside, products, _NO_PRODUCT)


@inline_kernel
def _scan_candidates(buffers, panel, start, stop, bounds, is_windowed, top2):
    """Return `top2`, the vectors (best product, second-best product, best index), after candidates start..stop."""
    best, second, best_indices = top2
    tile = allocate_stack(int16, (TILE_ROWS, TILE_COLUMNS))
    for segment_start in range(start, stop, _SEGMENT_SIZE):
        offsets = best_offsets = broadcast(int16(-1), TILE_COLUMNS)
        for first in range(segment_start, min(segment_start + _SEGMENT_SIZE, stop), TILE_ROWS):
            multiply_tile(buffers.candidates, first, 0, buffers.panels, buffers.biases, panel, tile, 0, 0)
            for row in range(TILE_ROWS):
                if first + row >= stop:
                    break
                products = load(tile, (row, 0), TILE_COLUMNS)
                if is_windowed:
                    products = _mask_products(products, buffers.candidate_points[uint32(first + row)], bounds)
                offsets += 1
                second = maximum(second, minimum(products, best))
                best_offsets = select(products > best, offsets, best_offsets)
                best = maximum(products, best)
        best_indices = select(best_offsets >= 0, convert(best_offsets, int32) + segment_start, best_indices)
    return best, second, best_indices


@inline_kernel
def _scan_windows(buffers, panel, rows, window, grid, top2):
    """Return `top2` after the candidates in the cells that the windows of the queries `rows` overlap."""
    bounds = allocate_stack(float32, (4, TILE_COLUMNS))  # per lane: the center's x and y, and the two half sizes
    bounds.fill(0)
    first_column = GRID_COLUMN_COUNT
    first_row = grid.row_count
    last_column = last_row = 0
    for lane, row in enumerate(rows):
        x = bounds[0, lane] = window.centers[row, 0]
        y = bounds[1, lane] = window.centers[row, 1]
        bounds[2, lane] = window.half_sizes[row, 0]
        bounds[3, lane] = window.half_sizes[row, 1]
        half_width = bounds[2, lane] * float32(1.001)  # the margin covers the rounding of the test in each lane
        half_height = bounds[3, lane] * float32(1.001)
        first_column = min(first_column, get_grid_column(grid, x - half_width))
        last_column = max(last_column, get_grid_column(grid, x + half_width))
        first_row = min(first_row, get_grid_row(grid, y - half_height))
        last_row = max(last_row, get_grid_row(grid, y + half_height))
    for grid_row in range(first_row, last_row + 1):
        starts = buffers.cell_starts[grid_row * GRID_COLUMN_COUNT :]
        top2 = _scan_candidates(buffers, panel, starts[first_column], starts[last_column + 1], bounds, True, top2)
    return top2


@inline_kernel
def _compute_dot_product(left, right):
    total = float32(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@inline_kernel
def _compute_cosine(queries, query_row, candidates, candidate_row, shift):
    factor = queries.inverse_norms[query_row] * candidates.inverse_norms[candidate_row]
    query = queries.values[query_row]
    candidate = candidates.values[candidate_row]
    wrapped = _compute_dot_product(candidate[:shift], query[len(query) - shift :])
    return (_compute_dot_product(candidate[shift:], query) + wrapped) * factor if factor > 0 else float32(0)


@kernel
def _search_panels(task_index, thread_index, task_count, queries, candidates, shift, window, grid, buffers, neighbors):
    panel_count = len(buffers.panels)
    cosine_per_unit = float32(1) / (queries.scale[0] * candidates.scale[0])
    products = allocate_stack(int16, (2, TILE_COLUMNS))
    best_indices = allocate_stack(int32, TILE_COLUMNS)
    for panel in range(panel_count * task_index // task_count, panel_count * (task_index + 1) // task_count):
        rows = buffers.query_order[panel * TILE_COLUMNS : (panel + 1) * TILE_COLUMNS]
        _pack_panel(queries, rows, buffers.panels[panel], buffers.biases[panel])
        no_product = broadcast(int16(_NO_PRODUCT), TILE_COLUMNS)
        top2 = (no_product, no_product, broadcast(int32(-1), TILE_COLUMNS))
        if len(window.centers):
            top2 = _scan_windows(buffers, panel, rows, window, grid, top2)
        else:
            top2 = _scan_candidates(buffers, panel, 0, len(buffers.candidate_order), window.centers, False, top2)
        store(products, (0, 0), top2[0])
        store(products, (1, 0), top2[1])
        store(best_indices, 0, top2[2])

        for lane, row in enumerate(rows):
            candidate_row = -1
            similarity = second_similarity = float32(NO_SIMILARITY)
            if best_indices[lane] >= 0:
                candidate_row = buffers.candidate_order[best_indices[lane]]
                similarity = _compute_cosine(queries, row, candidates, candidate_row, shift)
            if products[1, lane] != _NO_PRODUCT:
                second_similarity = similarity - float32(products[0, lane] - products[1, lane]) * cosine_per_unit
            neighbors.indices[row] = candidate_row
            neighbors.similarity[row] = similarity
            neighbors.second_similarity[row] = second_similarity


@entry_point
def find_nearest_neighbors(
    pool: ThreadPool,
    queries: DescriptorSet,
    query_rows: Array(int32, None),
    candidates: DescriptorSet,
    candidate_rows: Array(int32, None),
    shift: int64,
    window: SearchWindow,
    neighbors: Neighbors,
    workspace: MutableArray(uint8, None),
) -> None:
    """Find the two most similar candidates of each query.

    Args:
        pool: Shares a large search between its threads.
        queries: After `quantize_descriptors`.
        query_rows: The distinct rows of `queries` to search for. The other rows of `neighbors` are left unchanged.
        candidates: After `quantize_descriptors`, with the dimension of `queries`.
        candidate_rows: The distinct rows of `candidates` to search among.
        shift: Element i of a query is compared with element (i + `shift`) % dimension; 0 <= `shift` < dimension.
        window: Empty, or indexed as `queries` and `candidates` are.
        neighbors: The result, indexed as `queries` is.
        workspace: `get_search_workspace_size` bytes.
    """
    buffers = _allocate_buffers(Arena(workspace, 0), len(query_rows), len(candidate_rows), queries.values.shape[1])
    pair_count = len(query_rows) * len(candidate_rows)
    grid = Grid(0, 0, 0, 0, 1)
    if len(window.centers):
        query_grid, grid = create_grids(window, query_rows, candidate_rows)
        sort_by_cell(window.centers, query_rows, query_grid, True, buffers, buffers.query_order)
        sort_by_cell(window.candidate_points, candidate_rows, grid, False, buffers, buffers.candidate_order)
        for index, row in enumerate(buffers.candidate_order):
            copy_elements(window.candidate_points[row], buffers.candidate_points[index])
        pair_count //= 4
    else:
        copy_elements(query_rows, buffers.query_order)
        copy_elements(candidate_rows, buffers.candidate_order)
    _gather_candidates(candidates, shift, buffers)
    task_count = min(1 + pair_count // _PAIRS_PER_TASK, len(buffers.panels))
    arguments = (task_count, queries, candidates, shift, window, grid, buffers, neighbors)
    parallel_for(pool, _search_panels, task_count, arguments)
