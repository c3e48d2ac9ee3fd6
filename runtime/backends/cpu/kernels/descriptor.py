"""The polar descriptor network in 8-bit integers. `train.networks.polar.PolarNet` is the reference.

The head is circulant over the sectors, so it runs as small matrices between a DFT and its inverse.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import bool_, float32, float64, int64, uint8, uint32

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
from runtime.backends.cpu.kernels import dense
from runtime.backends.cpu.kernels.dense import BATCH_SIZE, SECTORS
from runtime.backends.cpu.kernels.intrinsics import I8, I32, TILE_COLUMNS, TILE_DEPTH, emit_address, emit_call
from runtime.backends.cpu.kernels.vector import broadcast, load, maximum, minimum, store, sum_lanes
from runtime.core.constants import BATCH_NORM_EPSILON, POLAR_MAX_OFFSET

LANES = 16
PAIRED_LAYER_COUNT = 2  # the first layers read each sector together with the next one
FACTORED_LAYER = 1  # factoring limits the weights, for which the first layer has no precision to spare
MIN_WIDTH = 8  # per sector
MAX_WIDTH = 512
_MAX_DEPTH = 2 * MAX_WIDTH

# The rows of a batch have constant strides, which are odd numbers of cache lines.
_VALUE_STRIDE = SECTORS * MAX_WIDTH + 9 * TILE_COLUMNS
_BYTE_STRIDE = (2 * SECTORS + 1) * MAX_WIDTH + 64
BUFFER_BYTES = BATCH_SIZE * (4 * _VALUE_STRIDE + _BYTE_STRIDE)

# The DFT over sectors is stored as the frequencies 0 and 4, then the cosine and sine parts of 1, 2 and 3.
REAL_FREQUENCY_COUNT = 2
HEAD_BLOCK_COUNT = 5
DC_GAIN = float32(0.375)  # brings the sum over sectors to the range of the other coefficients
SQRT_HALF = float32(math.sqrt(0.5))


@struct
class PolarShape:
    """The sizes of a network. Empty `widths` stand for no network."""

    sample_count: int64
    widths: Array(int64, None)  # of the layers, per sector
    descriptor_dim: int64
    has_offsets: bool_


@struct
class PolarNetwork:
    """`packed` has `get_packed_size(shape)` bytes, which `pack_network` fills."""

    shape: PolarShape
    packed: MutableArray(uint8, None)


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start to load the cache line of array[index], which will be written."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = builder.bitcast(emit_address(context, builder, array, arguments[0], arguments[1:]), I8.as_pointer())
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(1), I32(3), I32(1))
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


@inline_kernel
def _get_input_width(shape, layer):
    """Return the number of values per sector that enter `layer`. The head follows the last layer."""
    return shape.widths[layer - 1] if layer else shape.sample_count // SECTORS


@inline_kernel
def _get_first_coefficient(block):
    return block if block < REAL_FREQUENCY_COUNT else 2 * block - REAL_FREQUENCY_COUNT


@inline_kernel
def _count_matrices(shape):
    """The matrices are the layers, the blocks of the head, and then that of the offsets if there is one."""
    return len(shape.widths) + HEAD_BLOCK_COUNT + shape.has_offsets


@inline_kernel
def _get_matrix_shape(shape, index):
    """Return the number of outputs and the depth of matrix `index`."""
    block = index - len(shape.widths)
    if block < 0:
        return shape.widths[index], _get_input_width(shape, index) * (2 if index < PAIRED_LAYER_COUNT else 1)
    part_count = 1 if block < REAL_FREQUENCY_COUNT else 2
    output_count = part_count * shape.descriptor_dim // SECTORS if block < HEAD_BLOCK_COUNT else TILE_COLUMNS
    return output_count, part_count * shape.widths[-1]


@inline_kernel
def _allocate_matrix(arena, shape, index):
    output_count, depth = _get_matrix_shape(shape, index)
    return dense.allocate_matrix(arena, output_count, depth, index == FACTORED_LAYER < len(shape.widths))


@entry_point
def get_packed_size(shape: PolarShape) -> int64:
    """Return the size in bytes of the packed weights, or 0 if the kernels do not support `shape`."""
    is_supported = len(shape.widths) > 0 and shape.sample_count % (SECTORS * TILE_DEPTH) == 0
    is_supported &= SECTORS * MIN_WIDTH <= shape.sample_count <= SECTORS * MAX_WIDTH
    is_supported &= 0 < shape.descriptor_dim <= SECTORS * MAX_WIDTH and shape.descriptor_dim % (SECTORS * LANES) == 0
    for width in shape.widths:
        is_supported &= 0 < width <= MAX_WIDTH and width % LANES == 0
    if not is_supported:
        return 0
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    for index in range(_count_matrices(shape)):
        _allocate_matrix(arena, shape, index)
    return arena.size


@kernel
def _pack_layer(matrix, parameters, is_signed, row):
    """Pack a dense layer with its batch norm folded in. Return the number of `parameters` that it has."""
    width = len(matrix.bias)
    weight = reinterpret(parameters, float32, (width, len(row)))
    batch_norm = reinterpret(parameters[weight.size :], float32, (4, width))
    for output in range(width):
        scale = batch_norm[0, output] / math.sqrt(max(batch_norm[3, output], 0) + BATCH_NORM_EPSILON)
        for index in range(len(row)):
            row[index] = weight[output, index] * scale
        dense.pack_row(matrix, output, row, batch_norm[1, output] - batch_norm[2, output] * scale, is_signed)
    return weight.size + batch_norm.size


@kernel
def _pack_head_block(matrix, block, weight, bias, row):
    """Pack the DFT of the circulant `weight` at the frequency of `block`, with the gain of the inverse DFT."""
    channel_count, _, width = weight.shape
    is_real = block < REAL_FREQUENCY_COUNT
    frequency = block * SECTORS // 2 if is_real else block - 1
    gain = (1 / DC_GAIN if block == 0 else 1.0 if is_real else 2.0) / SECTORS
    for output in range(len(matrix.bias)):
        row.fill(0)
        for part in range(len(row) // width):
            for sector in range(SECTORS):
                quarter_turns = part - output // channel_count  # cosine to cosine is 0; sine to cosine is 1
                factor = gain * math.cos(2 * math.pi * (frequency * sector / SECTORS - quarter_turns / 4))
                for index in range(width):
                    row[part * width + index] += factor * weight[output % channel_count, sector, index]
        dense.pack_row(matrix, output, row, bias[output] if block == 0 else 0.0, True)


@kernel
def _pack_offset_block(matrix, weight, row):
    """Pack the offset head, which is a complex multiplication at frequency 1."""
    width = weight.shape[1]
    for output in range(TILE_COLUMNS):
        row.fill(0)
        if output < 2:
            for index in range(width):
                row[index] = weight[output, index] / SECTORS
                row[width + index] = (weight[0, index] if output else -weight[1, index]) / SECTORS
        dense.pack_row(matrix, output, row, 0.0, True)


@entry_point
def pack_network(network: PolarNetwork, parameters: Array(float32, None)) -> None:
    """Fold, quantize and pack the finite `parameters` into `network`.

    They are these tensors, flattened: for each layer dense.weight, norm.weight, norm.bias, norm.running_mean and
    norm.running_var; then head.weight and head.bias; then offset.weight if the network has offsets.
    """
    shape = network.shape
    channel_count = shape.descriptor_dim // SECTORS
    arena = Arena(network.packed, 0)
    width = shape.widths[-1]
    row_buffer = allocate_stack(float64, (_MAX_DEPTH,))
    for index in range(_count_matrices(shape)):
        matrix = _allocate_matrix(arena, shape, index)
        row = row_buffer[: _get_matrix_shape(shape, index)[1]]
        block = index - len(shape.widths)
        if block < 0:
            parameters = parameters[_pack_layer(matrix, parameters, index == 0, row) :]
        elif block < HEAD_BLOCK_COUNT:
            head_weight = reinterpret(parameters, float32, (channel_count, SECTORS, width))
            _pack_head_block(matrix, block, head_weight, parameters[head_weight.size :], row)
        else:
            offset_weight = parameters[channel_count * (SECTORS * width + 1) :]
            _pack_offset_block(matrix, reinterpret(offset_weight, float32, (2, width)), row)
        dense.finish_matrix(matrix)


@inline_kernel
def _load_sum_and_difference(values, index0, index1):
    first = load(values, index0, 8)
    second = load(values, index1, 8)
    return first + second, first - second


@inline_kernel
def _transform_sectors(values, width):
    """Replace the sectors of `values` with their DFT."""
    for index in range(0, width, 8):
        sum0, difference0 = _load_sum_and_difference(values, index, index + 4 * width)
        sum1, difference1 = _load_sum_and_difference(values, index + width, index + 5 * width)
        sum2, difference2 = _load_sum_and_difference(values, index + 2 * width, index + 6 * width)
        sum3, difference3 = _load_sum_and_difference(values, index + 3 * width, index + 7 * width)
        even = sum0 + sum2
        odd = sum1 + sum3
        diagonal_cosine = (difference1 - difference3) * SQRT_HALF
        diagonal_sine = (difference1 + difference3) * SQRT_HALF
        store(values, index, (even + odd) * DC_GAIN)
        store(values, index + width, even - odd)
        store(values, index + 2 * width, difference0 + diagonal_cosine)
        store(values, index + 3 * width, diagonal_sine + difference2)
        store(values, index + 4 * width, sum0 - sum2)
        store(values, index + 5 * width, sum1 - sum3)
        store(values, index + 6 * width, difference0 - diagonal_cosine)
        store(values, index + 7 * width, diagonal_sine - difference2)


@inline_kernel
def _invert_transform(values, width):
    """Replace the DFT in `values` with its sectors. The weights of the head include the gain of this transform."""
    for index in range(0, width, 8):
        even, odd = _load_sum_and_difference(values, index, index + width)
        cosine_sum, cosine_difference = _load_sum_and_difference(values, index + 2 * width, index + 6 * width)
        sine_sum, sine_difference = _load_sum_and_difference(values, index + 3 * width, index + 7 * width)
        cosine2 = load(values, index + 4 * width, 8)
        sine2 = load(values, index + 5 * width, 8)
        diagonal1 = (sine_sum + cosine_difference) * SQRT_HALF
        diagonal3 = (sine_sum - cosine_difference) * SQRT_HALF
        store(values, index, even + cosine2 + cosine_sum)
        store(values, index + width, odd + sine2 + diagonal1)
        store(values, index + 2 * width, even - cosine2 + sine_difference)
        store(values, index + 3 * width, odd - sine2 + diagonal3)
        store(values, index + 4 * width, even + cosine2 - cosine_sum)
        store(values, index + 5 * width, odd + sine2 - diagonal1)
        store(values, index + 6 * width, even - cosine2 - sine_difference)
        store(values, index + 7 * width, odd - sine2 - diagonal3)


@inline_kernel
def _write_unit_vector(values, descriptor):
    squares = broadcast(float32(0), LANES)
    for index in range(0, len(descriptor), LANES):
        squares += load(values, index, LANES) * load(values, index, LANES)
    gain = float32(1) / max(math.sqrt(sum_lanes(squares)), float32(1e-6))
    for index in range(0, len(descriptor), LANES):
        store(descriptor, index, load(values, index, LANES) * gain)


@entry_point
def run_network(
    network: PolarNetwork,
    patches: Array(float32, None, None),
    indices: Array(uint32, None),
    buffer: MutableArray(uint8, BUFFER_BYTES),
    descriptors: MutableArray(float32, "N", None),
    offsets: MutableArray(float32, "N", 2),
) -> None:
    """Write the outputs for patches[n] to descriptors[indices[n]] and offsets[indices[n]], for at most BATCH_SIZE n.

    The offsets are 0 if the network predicts none.
    """
    shape = network.shape
    row_count = len(indices)
    layer_count = len(shape.widths)
    buffer_arena = Arena(buffer, 0)
    values = allocate(buffer_arena, float32, (BATCH_SIZE, _VALUE_STRIDE))
    activations = allocate(buffer_arena, uint8, (BATCH_SIZE, _BYTE_STRIDE))
    steps = allocate_stack(float32, (BATCH_SIZE,))
    steps.fill(0)  # of the rows beyond `row_count`
    arena = Arena(network.packed, 0)

    for layer in range(layer_count):
        width = _get_input_width(shape, layer)
        matrix = _allocate_matrix(arena, shape, layer)
        if layer == 0:
            dense.quantize_batch(patches, row_count, width, True, True, activations, steps)
            dense.run_matrix(activations, steps, 0, width, SECTORS, matrix, dense.ABS, values, 0)
            continue
        dense.quantize_batch(values, row_count, width, layer < PAIRED_LAYER_COUNT, False, activations, steps)
        if layer == FACTORED_LAYER:
            dense.run_factored_matrix(activations, steps, width, matrix, values)
        else:
            dense.run_matrix(activations, steps, 0, width, SECTORS, matrix, dense.RELU, values, 0)

    width = shape.widths[-1]
    channel_count = shape.descriptor_dim // SECTORS
    for row in range(row_count):
        for index in range(0, shape.descriptor_dim, LANES):
            _prefetch(descriptors[indices[row]], index)
        _transform_sectors(values[row], width)
    dense.quantize_batch(values, row_count, width, True, True, activations, steps)
    for block in range(_count_matrices(shape) - layer_count):
        matrix = _allocate_matrix(arena, shape, layer_count + block)
        coefficient = _get_first_coefficient(block)
        input_column = (coefficient if block < HEAD_BLOCK_COUNT else REAL_FREQUENCY_COUNT) * width
        output_column = coefficient * channel_count
        dense.run_matrix(activations, steps, input_column, width, 1, matrix, dense.LINEAR, values, output_column)

    for row in range(row_count):
        _invert_transform(values[row], channel_count)
    for row in range(row_count):
        _write_unit_vector(values[row], descriptors[indices[row]])
        offset = broadcast(float32(0), 2)
        if shape.has_offsets:
            offset = minimum(maximum(load(values, (row, shape.descriptor_dim), 2), -POLAR_MAX_OFFSET), POLAR_MAX_OFFSET)
        store(offsets, (indices[row], 0), offset)
