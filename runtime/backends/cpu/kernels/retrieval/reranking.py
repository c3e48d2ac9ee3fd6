"""Stage 2 of the search: the spatial consistency of Hamming-distance matches with each shortlisted keyframe."""

import math

from numba.extending import intrinsic
from numpy import float32, int32

from runtime.backends.cpu.compiler import (
    allocate_stack,
    inline_kernel,
    kernel,
)
from runtime.backends.cpu.kernels.intrinsics import emit_call
from runtime.backends.cpu.kernels.retrieval.global_descriptor import (
    COORDINATE_RANGE,
    MAX_ENCODED_KEYPOINTS,
    SHIFT_COUNT,
    map_global_descriptor,
)
from runtime.backends.cpu.kernels.vector import broadcast, convert, load, max_lanes, maximum, minimum, select

_WORD_SCORE_WEIGHT = 0.5  # of the stage 1 score in the final one
_MAX_MATCH_COUNT = 96  # per candidate in stage 2
_SIGN_BIT_COUNT = 128
_LANE_COUNT = 8
GRID_SIZE = 20  # stage 2 keeps one match per cell, so that repeated texture and overlays have few votes
_CELL_COUNT = GRID_SIZE**2
_MIN_PAIR_DISTANCE = COORDINATE_RANGE / 40  # closer keypoints share most of their patch
_ANGLE_BIN_COUNT = 12
_ANGLE_BIN_WIDTH = 0.1  # radians
_SCALE_BIN_COUNT = 24
_SCALE_BIN_WIDTH = 0.12  # in the natural logarithm of the scale
_MATCH_COUNT_OFFSET = 8  # bounds the score of a query with few keypoints


@intrinsic
def compute_hamming_distances(typing_context, left, right):
    """Return the number of differing bits in each lane of two integer vectors of one type."""

    def generate(context, builder, signature, arguments):
        name = f"llvm.ctpop.v{left.lane_count}i{left.dtype.bitwidth}"
        return emit_call(builder, name, arguments[0].type, builder.xor(*arguments))

    return left(left, left), generate


@inline_kernel
def _find_two_nearest(low_bits, high_bits, signs, base_keys):
    """Return the two highest keys. A column's key is its base key - its Hamming distance x MAX_ENCODED_KEYPOINTS."""
    low_probe = broadcast(low_bits, _LANE_COUNT)
    high_probe = broadcast(high_bits, _LANE_COUNT)
    first_keys = broadcast(int32(0), _LANE_COUNT)
    second_keys = first_keys
    for block in range(len(base_keys) // _LANE_COUNT):
        column = block * _LANE_COUNT
        low_distances = compute_hamming_distances(load(signs, (0, column), _LANE_COUNT), low_probe)
        high_distances = compute_hamming_distances(load(signs, (1, column), _LANE_COUNT), high_probe)
        distances = convert(low_distances + high_distances, int32)
        keys = load(base_keys, column, _LANE_COUNT) - distances * MAX_ENCODED_KEYPOINTS
        second_keys = maximum(second_keys, minimum(first_keys, keys))
        first_keys = maximum(first_keys, keys)
    first_key = max_lanes(first_keys)
    return first_key, max_lanes(select(first_keys < first_key, first_keys, second_keys))


@kernel
def _count_consistent_pairs(matches):
    """Return the most pairs of (M, 4) `matches` that agree on a small rotation and a scale, by a Hough transform."""
    histogram = allocate_stack(int32, (_ANGLE_BIN_COUNT, _SCALE_BIN_COUNT))
    histogram[:] = 0
    max_tangent = float32(math.tan(_ANGLE_BIN_WIDTH * _ANGLE_BIN_COUNT / 2))
    for first in range(len(matches)):
        for second in range(first):
            dx0 = matches[first, 0] - matches[second, 0]
            dy0 = matches[first, 1] - matches[second, 1]
            dx1 = matches[first, 2] - matches[second, 2]
            dy1 = matches[first, 3] - matches[second, 3]
            dot = dx0 * dx1 + dy0 * dy1
            cross = dx0 * dy1 - dy0 * dx1
            squared_length0 = dx0 * dx0 + dy0 * dy0
            squared_length1 = dx1 * dx1 + dy1 * dy1
            if abs(cross) >= max_tangent * dot or min(squared_length0, squared_length1) < _MIN_PAIR_DISTANCE**2:
                continue
            angle_bin = math.atan(cross / dot) / _ANGLE_BIN_WIDTH + _ANGLE_BIN_COUNT / 2
            scale_bin = math.log(squared_length1 / squared_length0) / (2 * _SCALE_BIN_WIDTH) + _SCALE_BIN_COUNT / 2
            if 0 <= angle_bin < _ANGLE_BIN_COUNT and 0 <= scale_bin < _SCALE_BIN_COUNT:
                histogram[int(angle_bin), int(scale_bin)] += 1
    best_count = 0
    for row in range(_ANGLE_BIN_COUNT - 1):
        for column in range(_SCALE_BIN_COUNT - 1):
            upper_count = histogram[row, column] + histogram[row, column + 1]
            best_count = max(best_count, upper_count + histogram[row + 1, column] + histogram[row + 1, column + 1])
    return best_count


@kernel
def score_geometry(task_index, thread_index, keyframes, probe_points, probe_cells, probe_signs, shifts, rows, scores):
    """Combine the stage 1 score of the keyframe rows[`task_index`] with its spatial consistency."""
    counts, _, _, signs, points = map_global_descriptor(keyframes[rows[task_index]])
    shift = shifts[rows[task_index]]
    keypoint_count = min(counts[1], MAX_ENCODED_KEYPOINTS)
    scores[task_index] *= _WORD_SCORE_WEIGHT
    if keypoint_count == 0:
        return
    padded_count = (keypoint_count + _LANE_COUNT - 1) // _LANE_COUNT * _LANE_COUNT
    base_keys = allocate_stack(int32, (MAX_ENCODED_KEYPOINTS,))[:padded_count]
    for column in range(padded_count):
        base_keys[column] = (_SIGN_BIT_COUNT + 1) * MAX_ENCODED_KEYPOINTS + column if column < keypoint_count else 0

    qualities = allocate_stack(int32, (_CELL_COUNT,))
    pairs = allocate_stack(int32, (_CELL_COUNT, 2))
    qualities[:] = 0
    signs_at_shift = probe_signs[shift]
    for probe in range(len(probe_cells)):
        nearest, second = _find_two_nearest(signs_at_shift[0, probe], signs_at_shift[1, probe], signs, base_keys)
        quality = 2 * nearest - second  # high for a match that is both close and distinctive
        cell = probe_cells[probe]
        if quality > qualities[cell]:
            qualities[cell] = quality
            pairs[cell, 0] = probe
            pairs[cell, 1] = nearest % MAX_ENCODED_KEYPOINTS
    best_cells = allocate_stack(int32, (_MAX_MATCH_COUNT,))
    best_qualities = allocate_stack(int32, (_MAX_MATCH_COUNT,))
    match_count = 0
    for cell in range(_CELL_COUNT):
        if qualities[cell] > 0:
            insert_sorted(cell, qualities[cell], match_count, best_cells, best_qualities)
            match_count = min(match_count + 1, _MAX_MATCH_COUNT)

    cosine = math.cos(2 * math.pi * shift / SHIFT_COUNT)
    sine = math.sin(2 * math.pi * shift / SHIFT_COUNT)
    matches = allocate_stack(float32, (_MAX_MATCH_COUNT, 4))
    for index in range(match_count):
        probe = pairs[best_cells[index], 0]
        column = pairs[best_cells[index], 1]
        matches[index, 0] = probe_points[probe, 0]
        matches[index, 1] = probe_points[probe, 1]
        matches[index, 2] = cosine * points[column, 0] - sine * points[column, 1]
        matches[index, 3] = sine * points[column, 0] + cosine * points[column, 1]
    scores[task_index] += _count_consistent_pairs(matches[:match_count]) / (match_count + _MATCH_COUNT_OFFSET)


@kernel
def insert_sorted(row, score, count, rows, scores):
    """Insert into the first `count` elements, which are sorted by descending score. A full list drops its last."""
    position = count
    while position > 0 and scores[position - 1] < score:
        if position < len(rows):
            rows[position] = rows[position - 1]
            scores[position] = scores[position - 1]
        position -= 1
    if position < len(rows):
        rows[position] = row
        scores[position] = score
