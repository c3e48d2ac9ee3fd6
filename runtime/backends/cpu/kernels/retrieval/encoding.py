"""Encoding of an image's features as a global descriptor."""

import math

from numpy import float32, int8, int16, int32, int64, uint8, uint64

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.intrinsics import TILE_COLUMNS, TILE_DEPTH, TILE_ROWS, multiply_tile
from runtime.backends.cpu.kernels.retrieval.global_descriptor import (
    CENTROID_COUNT,
    COORDINATE_RANGE,
    GLOBAL_DESCRIPTOR_SIZE,
    MAX_ENCODED_KEYPOINTS,
    RESIDUAL_BIT_COUNT,
    SHIFT_COUNT,
    WORD_COUNT,
    map_global_descriptor,
)
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for

_PANEL_COUNT = CENTROID_COUNT // TILE_COLUMNS
_DESCRIPTOR_NORM = 160.0  # of the quantized operands. Their product bounds a score, which therefore fits int16
_CENTROID_NORM = 200.0
_ZERO_POINT = 64
_ROWS_PER_TASK = 64


@struct
class Vocabulary:
    """The arrays of a bundle's `vocabulary.npz`."""

    centroids: Array(int8, CENTROID_COUNT, "D")
    centroid_scale: float32  # a centroid is this x its stored value
    projection: Array(int8, RESIDUAL_BIT_COUNT, "D")  # a residual's bits are the signs of its projection


@inline_kernel
def _clamp(value, minimum, maximum):
    """Return `value` limited to the range. NaN becomes `minimum`."""
    return min(value, maximum) if value > minimum else minimum


@inline_kernel
def _get_shift_offset(shift, dimension):
    return shift * dimension // SHIFT_COUNT


@kernel
def _quantize(values, norm, limit, output):
    """Write `values` scaled to `norm` and limited to +-`limit`. Rounding toward zero cannot increase the norm."""
    squared_norm = 0.0
    for index in range(len(values)):
        squared_norm += float(values[index]) * float(values[index])
    scale = float32(norm / math.sqrt(squared_norm) if 1e-30 < squared_norm < 1e30 else 0.0)
    for index in range(len(values)):
        output[index] = int32(_clamp(values[index] * scale, float32(-limit), float32(limit)))
    if scale == 0:
        output[:] = 0


@kernel
def allocate_encoder_workspace(arena, thread_count, dimension):
    step_count = (dimension + TILE_DEPTH - 1) // TILE_DEPTH
    weights = allocate(arena, int8, (_PANEL_COUNT, step_count, TILE_COLUMNS, TILE_DEPTH))
    quantized = allocate(arena, int32, (thread_count, dimension))
    operands = allocate(arena, uint8, (thread_count, SHIFT_COUNT, step_count * TILE_DEPTH))
    residual = allocate(arena, float32, (dimension,))
    return weights, quantized, operands, residual


@kernel
def _assign_words(task_index, thread_index, descriptors, weights, bias, all_quantized, all_operands, assignments):
    """Write the word with the highest cosine to each descriptor of one task."""
    dimension = descriptors.shape[1]
    quantized = all_quantized[thread_index]
    operands = all_operands[thread_index]
    scores = allocate_stack(int16, (SHIFT_COUNT, CENTROID_COUNT))
    operands[:] = _ZERO_POINT
    for row in range(task_index * _ROWS_PER_TASK, min((task_index + 1) * _ROWS_PER_TASK, len(assignments))):
        _quantize(descriptors[row], _DESCRIPTOR_NORM, _ZERO_POINT - 1, quantized)
        for shift in range(SHIFT_COUNT):
            offset = _get_shift_offset(shift, dimension)
            tail = quantized[offset:]
            wrapped = operands[shift, dimension - offset :]
            for index in range(len(tail)):
                operands[shift, index] = tail[index] + _ZERO_POINT
            for index in range(offset):
                wrapped[index] = quantized[index] + _ZERO_POINT
        for panel in range(_PANEL_COUNT):
            for tile in range(SHIFT_COUNT // TILE_ROWS):
                first_row = tile * TILE_ROWS
                multiply_tile(operands, first_row, 0, weights, bias, panel, scores, first_row, panel * TILE_COLUMNS)
        best_key = int32(-(2**31))
        for shift in range(SHIFT_COUNT):
            for centroid in range(CENTROID_COUNT):
                best_key = max(best_key, int32(scores[shift, centroid] * WORD_COUNT + centroid * SHIFT_COUNT + shift))
        assignments[row] = best_key & (WORD_COUNT - 1)


@kernel
def _pack_centroids(centroids, quantized, weights, bias):
    weights[:] = 0
    for centroid in range(CENTROID_COUNT):
        panel = centroid // TILE_COLUMNS
        column = centroid % TILE_COLUMNS
        _quantize(centroids[centroid], _CENTROID_NORM, 127, quantized)
        total = 0
        for index in range(len(quantized)):
            weights[panel, index // TILE_DEPTH, column, index % TILE_DEPTH] = quantized[index]
            total += quantized[index]
        bias[panel, column] = -_ZERO_POINT * total


@kernel
def _add_residual(descriptor, word, vocabulary, residual):
    """Add the difference between the unshifted `descriptor` and the centroid of `word` to `residual`."""
    dimension = len(descriptor)
    offset = _get_shift_offset(word % SHIFT_COUNT, dimension)
    centroid = vocabulary.centroids[word // SHIFT_COUNT]
    tail = descriptor[offset:]
    wrapped = residual[dimension - offset :]
    for index in range(len(tail)):
        residual[index] += tail[index]
    for index in range(offset):
        wrapped[index] += descriptor[index]
    for index in range(dimension):
        residual[index] -= vocabulary.centroid_scale * float32(centroid[index])


@kernel
def _binarize_residual(residual, projection):
    bits = uint64(0)
    for bit in range(RESIDUAL_BIT_COUNT):
        total = float32(0)
        for index in range(len(residual)):
            total += float32(projection[bit, index]) * residual[index]
        bits |= uint64(total > 0) << uint64(bit)
    return bits


@kernel
def write_signs(descriptor, shift, signs, column):
    """Write whether each of 128 elements of the shifted `descriptor` exceeds its mean, to signs[:, `column`]."""
    dimension = len(descriptor)
    mean = float32(0)
    for index in range(dimension):
        mean += descriptor[index]
    mean /= float32(dimension)
    index = _get_shift_offset(shift, dimension)
    for half in range(2):
        bits = uint64(0)
        for bit in range(64):
            bits |= uint64(descriptor[index] > mean) << uint64(bit)
            index = index + 1 if index + 1 < dimension else 0
        signs[half, column] = bits


@entry_point
def generate_vocabulary(
    centroids: MutableArray(int8, CENTROID_COUNT, "D"), projection: MutableArray(int8, RESIDUAL_BIT_COUNT, "D")
) -> float32:
    """Write a fixed pseudorandom vocabulary, for a bundle that has none, and return its `centroid_scale`."""
    state = uint64(1)
    for matrix in (centroids, projection):
        for row in range(matrix.shape[0]):
            for column in range(matrix.shape[1]):
                state = state * uint64(6364136223846793005) + uint64(1442695040888963407)  # Knuth's MMIX generator
                matrix[row, column] = 1 if state >> uint64(63) else -1
    # The expected projection of a unit vector on the nearest of WORD_COUNT random directions is 3.6 / sqrt(D).
    return 3.6 / centroids.shape[1]


@entry_point
def encode_keyframe(
    pool: ThreadPool,
    vocabulary: Vocabulary,
    keypoints: Array(float32, "N", 2),
    descriptors: Array(float32, "N", "D"),
    image_width: int64,
    image_height: int64,
    global_descriptor: MutableArray(uint8, GLOBAL_DESCRIPTOR_SIZE),
    workspace: MutableArray(uint8, None),
) -> None:
    """Write the `global_descriptor` of one image. `descriptors` has the dimension of `vocabulary`."""
    arena = Arena(workspace, 0)
    weights, quantized, operands, residual = allocate_encoder_workspace(arena, pool.thread_count, descriptors.shape[1])
    bias = allocate_stack(int32, (_PANEL_COUNT, TILE_COLUMNS))
    _pack_centroids(vocabulary.centroids, quantized[0], weights, bias)
    keypoint_count = min(len(keypoints), MAX_ENCODED_KEYPOINTS)
    assignments = allocate_stack(int16, (MAX_ENCODED_KEYPOINTS,))[:keypoint_count]
    task_count = (keypoint_count + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK
    parallel_for(pool, _assign_words, task_count, (descriptors, weights, bias, quantized, operands, assignments))

    global_descriptor[:] = 0
    counts, words, residuals, signs, points = map_global_descriptor(global_descriptor)
    first_rows = allocate_stack(int16, (WORD_COUNT,))  # a linked list of the keypoints of each word
    next_rows = allocate_stack(int16, (MAX_ENCODED_KEYPOINTS,))
    first_rows[:] = -1
    coordinate_scale = COORDINATE_RANGE / max(image_width, image_height, 1)
    for row in range(keypoint_count):
        next_rows[row] = first_rows[assignments[row]]
        first_rows[assignments[row]] = row
        write_signs(descriptors[row], 0, signs, row)
        for axis in range(2):
            points[row, axis] = int16(_clamp(keypoints[row, axis] * coordinate_scale, 0.0, COORDINATE_RANGE - 1.0))

    word_count = 0
    for word in range(WORD_COUNT):
        row = first_rows[word]
        if row < 0:
            continue
        residual[:] = 0
        while row >= 0:
            _add_residual(descriptors[row], word, vocabulary, residual)
            row = next_rows[row]
        words[word_count] = word
        residuals[word_count] = _binarize_residual(residual, vocabulary.projection)
        word_count += 1
    counts[0] = word_count
    counts[1] = keypoint_count
