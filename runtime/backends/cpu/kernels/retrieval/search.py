"""The search for keyframes: stage 1 scores the words of all of them, and `reranking` orders the shortlist."""

import math

from numpy import float32, int32, int64, uint8, uint64

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    kernel,
)
from runtime.backends.cpu.kernels.retrieval.encoding import (
    Vocabulary,
    allocate_encoder_workspace,
    encode_keyframe,
    write_signs,
)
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
from runtime.backends.cpu.kernels.retrieval.reranking import (
    GRID_SIZE,
    compute_hamming_distances,
    insert_sorted,
    score_geometry,
)
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.backends.cpu.kernels.vector import broadcast, convert, load, maximum, store

SHORTLIST_SIZE = 128  # keyframes that stage 2 re-ranks
# A query ends when this many candidates have failed geometric verification, without a result and with one.
MAX_REJECTED_CANDIDATES = 5
MAX_REJECTED_CANDIDATES_WITH_RESULT = 2
_TABLE_WIDTH = 2 * SHIFT_COUNT
_VOTE_SCALE = 1 / (RESIDUAL_BIT_COUNT // 2) ** 3  # the vote of two equal residuals is 1
_CHANCE_VOTE_OFFSET = 0.3  # bounds the score of a keyframe with few words
_UPRIGHT_PRIOR = 1.3  # multiplies the score of no rotation, because most cameras are upright
_KEYFRAMES_PER_TASK = 64
_PROBE_COUNT = 256  # query keypoints in stage 2


@entry_point
def get_workspace_size(thread_count: int64, dimension: int64, keyframe_count: int64) -> int64:
    """Return the size in bytes of the workspace of `encode_keyframe` and `search_keyframes`."""
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    allocate_encoder_workspace(arena, thread_count, dimension)
    _allocate_search_workspace(arena, keyframe_count)
    return arena.size


@kernel
def _allocate_search_workspace(arena, keyframe_count):
    query = allocate(arena, uint8, (GLOBAL_DESCRIPTOR_SIZE,))
    residual_table = allocate(arena, uint64, (CENTROID_COUNT, _TABLE_WIDTH))
    limit_table = allocate(arena, int32, (CENTROID_COUNT, _TABLE_WIDTH))
    probe_signs = allocate(arena, uint64, (SHIFT_COUNT, 2, _PROBE_COUNT))
    scores = allocate(arena, float32, (keyframe_count,))
    shifts = allocate(arena, uint8, (keyframe_count,))
    return query, residual_table, limit_table, probe_signs, scores, shifts


@kernel
def _score_words(task_index, thread_index, keyframes, residual_table, limit_table, shift_count, scores, shifts):
    """Write each keyframe's best shift, and the excess of its votes over the mean of all shifts, which is chance."""
    votes = allocate_stack(float32, (SHIFT_COUNT,))
    for keyframe in range(
        task_index * _KEYFRAMES_PER_TASK, min((task_index + 1) * _KEYFRAMES_PER_TASK, len(keyframes))
    ):
        counts, words, residuals, _, _ = map_global_descriptor(keyframes[keyframe])
        sums = broadcast(float32(0), SHIFT_COUNT)
        # A loaded file is not trusted: counts and words are limited to their ranges.
        for index in range(min(counts[0], MAX_ENCODED_KEYPOINTS)):
            word = words[index] & (WORD_COUNT - 1)
            cell = (word // SHIFT_COUNT, word % SHIFT_COUNT)
            residual = broadcast(residuals[index], SHIFT_COUNT)
            distances = compute_hamming_distances(load(residual_table, cell, SHIFT_COUNT), residual)
            margins = convert(maximum(load(limit_table, cell, SHIFT_COUNT) - convert(distances, int32), 0), float32)
            sums = sums + margins * margins * margins
        store(votes, 0, sums)
        mean = 0.0
        for shift in range(SHIFT_COUNT):
            mean += votes[shift] / SHIFT_COUNT
        best_shift = 0
        best_excess = (votes[0] - mean) * _UPRIGHT_PRIOR
        for shift in range(1, shift_count):
            if votes[shift] - mean > best_excess:
                best_shift = shift
                best_excess = votes[shift] - mean
        scores[keyframe] = best_excess * _VOTE_SCALE / math.sqrt(mean * _VOTE_SCALE + _CHANCE_VOTE_OFFSET)
        shifts[keyframe] = best_shift


@entry_point
def search_keyframes(
    pool: ThreadPool,
    vocabulary: Vocabulary,
    keyframes: Array(uint8, None, GLOBAL_DESCRIPTOR_SIZE),
    keypoints: Array(float32, "N", 2),
    descriptors: Array(float32, "N", "D"),
    image_width: int64,
    image_height: int64,
    sector_count: int64,
    rows: MutableArray(int64, "C"),
    scores: MutableArray(float32, "C"),
    workspace: MutableArray(uint8, None),
) -> int64:
    """Write the `rows` of `keyframes` that are most similar to a query image, by descending score.

    Args:
        keyframes: The global descriptors from `encode_keyframe`.
        sector_count: The model's, or 1 to search upright only.
        rows: At least SHORTLIST_SIZE long, because both stages use it.

    Returns:
        The number of rows written.
    """
    arena = Arena(workspace, 0)
    allocate_encoder_workspace(arena, pool.thread_count, descriptors.shape[1])
    buffers = _allocate_search_workspace(arena, len(keyframes))
    query, residual_table, limit_table, probe_signs, word_scores, shifts = buffers
    encode_keyframe(pool, vocabulary, keypoints, descriptors, image_width, image_height, query, workspace)
    counts, words, residuals, _, points = map_global_descriptor(query)
    keypoint_count = int64(counts[1])
    if keypoint_count == 0:
        return 0

    # Each row holds its shifts twice, so that a slice of SHIFT_COUNT cells is a cyclic shift of it.
    residual_table[:] = 0
    limit_table[:] = 0
    for index in range(counts[0]):
        centroid = words[index] // SHIFT_COUNT
        for column in (words[index] % SHIFT_COUNT, words[index] % SHIFT_COUNT + SHIFT_COUNT):
            residual_table[centroid, column] = residuals[index]
            limit_table[centroid, column] = RESIDUAL_BIT_COUNT // 2
    shift_count = SHIFT_COUNT if sector_count % SHIFT_COUNT == 0 else 1
    task_count = (len(keyframes) + _KEYFRAMES_PER_TASK - 1) // _KEYFRAMES_PER_TASK
    parallel_for(
        pool, _score_words, task_count, (keyframes, residual_table, limit_table, shift_count, word_scores, shifts)
    )
    for keyframe in range(len(keyframes)):
        insert_sorted(keyframe, word_scores[keyframe], min(keyframe, len(rows)), rows, scores)

    probe_count = min(keypoint_count, _PROBE_COUNT)
    probe_points = allocate_stack(float32, (_PROBE_COUNT, 2))
    probe_cells = allocate_stack(int32, (_PROBE_COUNT,))[:probe_count]
    longer_side = max(image_width, image_height, 1)
    columns_per_unit = GRID_SIZE * longer_side / (COORDINATE_RANGE * max(image_width, 1))
    rows_per_unit = GRID_SIZE * longer_side / (COORDINATE_RANGE * max(image_height, 1))
    for probe in range(probe_count):
        index = probe * keypoint_count // probe_count
        probe_points[probe, 0] = points[index, 0]
        probe_points[probe, 1] = points[index, 1]
        cell_column = min(int(points[index, 0] * columns_per_unit), GRID_SIZE - 1)
        cell_row = min(int(points[index, 1] * rows_per_unit), GRID_SIZE - 1)
        probe_cells[probe] = cell_row * GRID_SIZE + cell_column
        for shift in range(shift_count):
            write_signs(descriptors[index], shift, probe_signs[shift], probe)
    candidate_count = min(len(keyframes), len(rows))
    arguments = (keyframes, probe_points, probe_cells, probe_signs, shifts, rows, scores)
    parallel_for(pool, score_geometry, candidate_count, arguments)
    for candidate in range(candidate_count):
        insert_sorted(rows[candidate], scores[candidate], candidate, rows, scores)
    return candidate_count
