"""Dense layers over the sectors of a batch of keypoints, in 8-bit integers.

The weights are quantized per output when they are packed, and the activations per keypoint and layer, so no calibration
data is needed.

No sum wraps, for any input and any weights. A dot product is accumulated as two halves: over the elements k with
k % 4 < 2, and over the others. In each half, the quantized activations have a norm of at most ACTIVATION_NORM plus that
of their rounding errors, and `pack_row` limits the norm of the weights to INT16_MAX divided by that. By the
Cauchy-Schwarz inequality the sum of each half then fits int16, which AVX2 accumulates twice as fast as int32.

A factored matrix (A, B) over pairs of sectors computes two outputs from three products instead of four (Winograd's
F(2, 2)). For the sectors x, y and z:

    A x + B y = (A + B) y + A (x - y)
    A y + B z = (A + B) y + B (z - y)

Both sides are equal modulo 2**16 too, so the bound above holds for the final sums.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import arange, float32, float64, int8, int32, int64, uint8

from runtime.backends.cpu.compiler import (
    MutableArray,
    allocate,
    allocate_stack,
    emit_per_target,
    inline_kernel,
    kernel,
    reinterpret,
    struct,
)
from runtime.backends.cpu.kernels.intrinsics import (
    ACTIVATION_MAX,
    I16,
    TILE_COLUMNS,
    TILE_DEPTH,
    TILE_ROW_TYPE,
    TILE_ROWS,
    emit_pair_products,
    emit_tile,
    has_split_lanes,
)
from runtime.backends.cpu.kernels.vector import (
    Vector,
    absolute,
    bitcast,
    broadcast,
    convert,
    load,
    max_lanes,
    maximum,
    minimum,
    select,
    slice_lanes,
    store,
)
from runtime.core.constants import POLAR_SECTOR_COUNT

BATCH_SIZE = 8  # a multiple of TILE_ROWS
SECTORS = POLAR_SECTOR_COUNT
BYTE_LANES = 32
TERM_COUNT = 3  # of a factored matrix: A + B, A and B

INT16_MAX = 32767
WEIGHT_MAX = 127
MULTIPLIER_MAX = 1 << 14
ACTIVATION_NORM = 190.0  # of each half, before rounding. It balances the errors of the weights and the activations
SIGNED_ZERO_POINT = 64

LINEAR = 0
ABS = 1
RELU = 2

_LANE_INDICES = arange(8, dtype=int32)
_HALVES_TYPE = ir.VectorType(I16, 2 * TILE_COLUMNS)


@struct
class Matrix:
    """Packed weights for the target that packed them."""

    weights: MutableArray(int8, None, None, TILE_COLUMNS, TILE_DEPTH)  # per panel, or per panel and term if factored
    initial_sums: MutableArray(int32, None, TILE_COLUMNS)  # they cancel the zero point of the activations
    steps: MutableArray(float32, None)  # the value of a weight of 1, per output
    multipliers: MutableArray(int32, None)  # `steps` divided by `unit`, in both halves
    unit: MutableArray(float32, 1)
    bias: MutableArray(float32, None)


def _create_target_constant(get_value: Callable[[Any], int]) -> Any:
    """Return a function for kernels that returns `get_value(target)`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return emit_per_target(builder, lambda target: cgutils.intp_t(get_value(target)))

    return intrinsic(lambda typing_context: (types.int64(), generate))


_has_split_lanes = _create_target_constant(lambda target: int(has_split_lanes(target)))
# The difference of two activations needs a whole byte, which x86's instructions read as unsigned and others as signed.
_get_difference_zero_point = _create_target_constant(lambda target: 128 * (target.instruction_set in ("avx2", "vnni")))


@intrinsic
def _accumulate_tile(
    typing_context: Any, left: Any, row: Any, column: Any, weights: Any, panel: Any, initial: Any
) -> Any:
    """Return the rows of `multiply_tile` from `initial`, with separate halves if the target splits lanes."""
    result_type = types.UniTuple(initial, TILE_ROWS)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def emit(target: Any) -> ir.Value:
            is_split = has_split_lanes(target)
            rows = emit_tile(context, builder, target, [left, weights], arguments[:5], arguments[5], is_split, 2)
            return context.make_tuple(builder, result_type, rows)

        return emit_per_target(builder, emit)

    return result_type(left, types.intp, types.intp, weights, types.intp, initial), generate


@intrinsic
def _add_sums(typing_context: Any, left: Any, right: Any) -> Any:
    """Add two rows of `_accumulate_tile`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def emit(target: Any) -> ir.Value:
            lanes_type = _HALVES_TYPE if has_split_lanes(target) else TILE_ROW_TYPE
            return builder.bitcast(
                builder.add(*(builder.bitcast(each, lanes_type) for each in arguments)), TILE_ROW_TYPE
            )

        return emit_per_target(builder, emit)

    return left(left, right), generate


@intrinsic
def _scale_sums(typing_context: Any, sums: Any, multipliers: Any) -> Any:
    """Return a row of `_accumulate_tile` times `multipliers`, rounded once to float32."""
    result_type = Vector(types.float32, TILE_COLUMNS)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def emit(target: Any) -> ir.Value:
            if has_split_lanes(target):
                halves = [builder.bitcast(each, _HALVES_TYPE) for each in arguments]
                return builder.sitofp(emit_pair_products(builder, target, *halves), result_type.llvm_type)
            factors = [arguments[0], builder.lshr(arguments[1], TILE_ROW_TYPE([I16.width] * TILE_COLUMNS))]
            return builder.fmul(*(builder.sitofp(each, result_type.llvm_type) for each in factors))

        return emit_per_target(builder, emit)

    return result_type(sums, multipliers), generate


@inline_kernel
def allocate_matrix(arena, output_count, depth, is_factored):
    """Return an uninitialized `Matrix`. `output_count` is a multiple of TILE_COLUMNS, and `depth` of 2 * TILE_DEPTH."""
    panel_count = output_count // TILE_COLUMNS * (TERM_COUNT if is_factored else 1)
    step_count = (depth // 2 if is_factored else depth) // TILE_DEPTH
    return Matrix(
        allocate(arena, int8, (panel_count, step_count, TILE_COLUMNS, TILE_DEPTH)),
        allocate(arena, int32, (panel_count, TILE_COLUMNS)),
        allocate(arena, float32, (output_count,)),
        allocate(arena, int32, (output_count,)),
        allocate(arena, float32, (1,)),
        allocate(arena, float32, (output_count,)),
    )


@kernel
def _compute_weight_step(weights, is_factored):
    """Return the smallest quantization step at which one output's `weights` meet every limit."""
    square_sums = allocate_stack(float64, (2,))
    square_sums.fill(0)
    magnitude = 1e-30
    for index in range(len(weights)):
        square_sums[index % TILE_DEPTH // 2] += weights[index] * weights[index]
        magnitude = max(magnitude, abs(weights[index]))
        if is_factored:  # A + B must fit int8, and two adjacent products with a whole byte must fit int16
            magnitude = max(magnitude, abs(weights[index] + weights[index - len(weights) // 2]) * 127 / 126)
            magnitude = max(magnitude, abs(weights[index]) + abs(weights[index ^ 1]))
    rounding_norm = 0.5 * math.sqrt(len(weights) / 2) + 0.25  # of one half at most, and a margin for float errors
    max_norm = INT16_MAX / (ACTIVATION_NORM + rounding_norm) - rounding_norm
    return max(magnitude / WEIGHT_MAX, math.sqrt(max(square_sums[0], square_sums[1])) / max_norm)


@kernel
def _write_weights(matrix, panel, lane, integers, zero_point):
    half_sums = allocate_stack(int64, (2,))
    half_sums.fill(0)
    for index in range(len(integers)):
        matrix.weights[panel, index // TILE_DEPTH, lane, index % TILE_DEPTH] = int64(integers[index])
        half_sums[index % TILE_DEPTH // 2] -= zero_point * int64(integers[index])
    split_sums = half_sums[0] & 0xFFFF | half_sums[1] << 16
    matrix.initial_sums[panel, lane] = split_sums if _has_split_lanes() else half_sums[0] + half_sums[1]


@kernel
def pack_row(matrix, output, weights, bias, is_signed):
    """Quantize one output's float64 `weights` into `matrix`, overwriting them. `is_signed` refers to the input."""
    is_factored = len(matrix.weights) * TILE_COLUMNS > len(matrix.bias)
    step = _compute_weight_step(weights, is_factored)
    matrix.steps[output] = step
    matrix.bias[output] = bias
    for index in range(len(weights)):
        weights[index] = math.floor(weights[index] / step + 0.5)
    panel = output // TILE_COLUMNS
    lane = output % TILE_COLUMNS
    if not is_factored:
        _write_weights(matrix, panel, lane, weights, SIGNED_ZERO_POINT * is_signed)
        return
    width = len(weights) // 2
    _write_weights(matrix, TERM_COUNT * panel + 1, lane, weights[:width], _get_difference_zero_point())
    _write_weights(matrix, TERM_COUNT * panel + 2, lane, weights[width:], _get_difference_zero_point())
    for index in range(width):
        weights[index] += weights[width + index]
    _write_weights(matrix, TERM_COUNT * panel, lane, weights[:width], SIGNED_ZERO_POINT * is_signed)


@kernel
def finish_matrix(matrix):
    """Complete `matrix` once all its rows are packed."""
    unit = float32(1e-30)
    for step in matrix.steps:
        unit = max(unit, step / float32(MULTIPLIER_MAX))
    matrix.unit[0] = unit
    for output in range(len(matrix.steps)):
        matrix.multipliers[output] = int64(matrix.steps[output] / unit + 0.5) * 0x10001


@inline_kernel
def _load_sector(values, sector, width, index, is_tail):
    """Return 8 values of a sector. Of a tail, which overlaps the previous vector, only the last 4 are kept."""
    vector = load(values, sector * width + index, 8)
    return select(load(_LANE_INDICES, 0, 8) >= TILE_DEPTH, vector, 0) if is_tail else vector


@inline_kernel
def _measure_sector_pair(values, sector, width, index, is_tail, is_signed, measures):
    """Update `measures`: the lane-wise sums of squares of two sectors, and the maximum of their magnitudes."""
    first = _load_sector(values, sector, width, index, is_tail)
    second = _load_sector(values, sector + 1, width, index, is_tail)
    magnitudes = maximum(absolute(first), absolute(second)) if is_signed else maximum(first, second)
    return measures[0] + first * first, measures[1] + second * second, maximum(measures[2], magnitudes)


@inline_kernel
def _measure_sectors(values, width, index, is_tail, is_signed, measures):
    return (
        _measure_sector_pair(values, 0, width, index, is_tail, is_signed, measures[0]),
        _measure_sector_pair(values, 2, width, index, is_tail, is_signed, measures[1]),
        _measure_sector_pair(values, 4, width, index, is_tail, is_signed, measures[2]),
        _measure_sector_pair(values, 6, width, index, is_tail, is_signed, measures[3]),
    )


@inline_kernel
def _fold_lanes(vector):
    return slice_lanes(vector, 0, 4, 1) + slice_lanes(vector, 4, 8, 1)


@inline_kernel
def _compute_step(values, width, is_paired, is_signed):
    """Return a quantization step at which all sectors of `values` fit their bytes and ACTIVATION_NORM."""
    zeros = broadcast(float32(0), 8)
    initial = (zeros, zeros, broadcast(float32(1e-15), 8))
    measures = (initial, initial, initial, initial)
    for index in range(0, width - 7, 8):
        measures = _measure_sectors(values, width, index, False, is_signed, measures)
    if width % 8:
        measures = _measure_sectors(values, width, width - 8, True, is_signed, measures)

    # Lane k of `max_squares` bounds the sum over the elements k, k + 4, k + 8 and so on, of any input of the matrix.
    pair_weight = float32(is_paired)
    previous = _fold_lanes(measures[3][1])
    max_squares = broadcast(float32(0), 4)
    max_values = zeros
    for pair in measures:
        first = _fold_lanes(pair[0])
        second = _fold_lanes(pair[1])
        max_squares = maximum(maximum(first + previous * pair_weight, second + first * pair_weight), max_squares)
        max_values = maximum(pair[2], max_values)
        previous = second
    norm = math.sqrt(max_lanes(slice_lanes(max_squares, 0, 4, 2) + slice_lanes(max_squares, 1, 4, 2)))
    max_byte = ACTIVATION_MAX - SIGNED_ZERO_POINT if is_signed else ACTIVATION_MAX
    return max(norm * float32(1 / ACTIVATION_NORM), max_lanes(max_values) * float32(1 / max_byte))


@inline_kernel
def quantize_batch(values, row_count, width, is_paired, is_signed, activations, steps):
    """Write the bytes and the quantization step of each row of `values`, which has `width` elements per sector.

    A copy of the first sector follows the last one in each row of `activations`.
    """
    for row in range(row_count):
        steps[row] = _compute_step(values[row], width, is_paired, is_signed)
    shift = float32(SIGNED_ZERO_POINT + 0.5 if is_signed else 0.5)
    for row in range(row_count):
        gain = float32(1) / steps[row]
        for index in range(0, SECTORS * width, BYTE_LANES):
            integers = convert(load(values, (row, index), BYTE_LANES) * gain + shift, int32)
            store(activations, (row, index), convert(minimum(maximum(integers, 0), 255), uint8))
        for index in range(0, width, BYTE_LANES):
            store(activations, (row, SECTORS * width + index), load(activations, (row, index), BYTE_LANES))


@inline_kernel
def _store_outputs(sums, scale, matrix, output, activation, values, row, column):
    result = _scale_sums(sums, load(matrix.multipliers, output, TILE_COLUMNS)) * scale
    result += load(matrix.bias, output, TILE_COLUMNS)
    if activation == ABS:
        result = absolute(result)
    elif activation == RELU:
        result = bitcast(maximum(bitcast(result, int32), 0), float32)  # one instruction; LLVM needs two for floats
    store(values, (row, column + output), result)


@inline_kernel
def _store_tile(sums, steps, matrix, panel, activation, values, row, column):
    output = panel * TILE_COLUMNS
    _store_outputs(sums[0], steps[row], matrix, output, activation, values, row, column)
    _store_outputs(sums[1], steps[row + 1], matrix, output, activation, values, row + 1, column)
    _store_outputs(sums[2], steps[row + 2], matrix, output, activation, values, row + 2, column)
    _store_outputs(sums[3], steps[row + 3], matrix, output, activation, values, row + 3, column)


@inline_kernel
def _multiply_panel(activations, row, column, matrix, panel):
    weights = reinterpret(matrix.weights, int8, (*matrix.weights.shape[:2], TILE_COLUMNS, TILE_DEPTH))
    initial = load(matrix.initial_sums, (panel, 0), TILE_COLUMNS)
    return _accumulate_tile(activations, row, column, weights, panel, initial)


@inline_kernel
def _scale_steps(steps, matrix, scales):
    for row in range(BATCH_SIZE):
        scales[row] = steps[row] * matrix.unit[0]


@inline_kernel
def run_matrix(activations, steps, input_column, input_width, sector_count, matrix, activation, values, output_column):
    """Write the outputs of `sector_count` sectors of activations[:, input_column:] to values[:, output_column:]."""
    scales = allocate_stack(float32, (BATCH_SIZE,))
    _scale_steps(steps, matrix, scales)
    for panel in range(len(matrix.weights)):
        for sector in range(sector_count):
            for row in range(0, BATCH_SIZE, TILE_ROWS):
                sums = _multiply_panel(activations, row, input_column + sector * input_width, matrix, panel)
                _store_tile(
                    sums, scales, matrix, panel, activation, values, row, output_column + sector * len(matrix.bias)
                )


@inline_kernel
def run_factored_matrix(activations, steps, width, matrix, values):
    """Write the ReLU of all outputs of a factored `matrix` to `values`. It appends SECTORS differences to each row."""
    differences_column = (SECTORS + 1) * width
    for row in range(BATCH_SIZE):
        for sector in range(SECTORS):
            for index in range(0, width, BYTE_LANES):
                outer = load(activations, (row, (sector + sector % 2) * width + index), BYTE_LANES)
                difference = outer - load(activations, (row, (sector | 1) * width + index), BYTE_LANES)
                store(
                    activations,
                    (row, differences_column + sector * width + index),
                    difference + _get_difference_zero_point(),
                )

    scales = allocate_stack(float32, (BATCH_SIZE,))
    _scale_steps(steps, matrix, scales)
    for panel in range(len(matrix.weights) // TERM_COUNT):
        for first_sector in range(0, SECTORS, 2):
            for row in range(0, BATCH_SIZE, TILE_ROWS):
                shared = _multiply_panel(activations, row, (first_sector + 1) * width, matrix, TERM_COUNT * panel)
                for side in range(2):
                    sector = first_sector + side
                    column = differences_column + sector * width
                    terms = _multiply_panel(activations, row, column, matrix, TERM_COUNT * panel + 1 + side)
                    sums = (
                        _add_sums(terms[0], shared[0]),
                        _add_sums(terms[1], shared[1]),
                        _add_sums(terms[2], shared[2]),
                        _add_sums(terms[3], shared[3]),
                    )
                    _store_tile(sums, scales, matrix, panel, RELU, values, row, sector * len(matrix.bias))
