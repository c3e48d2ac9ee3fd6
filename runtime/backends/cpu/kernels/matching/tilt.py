"""The retry of a weak pair with tilted sampling patterns."""

import math

from numpy import float32, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    entry_point,
)
from runtime.backends.cpu.kernels.matching.hypotheses import accept_trial, copy_neighbor, filter_matches
from runtime.backends.cpu.kernels.matching.problem import (
    FeatureSet,
    MatchProblem,
    copy_to_frame,
    get_frame_scale,
    get_shift,
    get_window,
)
from runtime.backends.cpu.kernels.matching.stages import get_stage_after_search
from runtime.backends.cpu.kernels.matching.state import allocate_state
from runtime.backends.cpu.kernels.matching_config import MatchingConfig
from runtime.backends.cpu.kernels.search.neighbors import merge_neighbors
from runtime.backends.cpu.kernels.search.quantization import DescriptorSet, quantize_descriptors
from runtime.backends.cpu.kernels.search.scan import find_nearest_neighbors
from runtime.backends.cpu.kernels.thread_pool import ThreadPool


@entry_point
def get_tilt_transforms(config: MatchingConfig, transforms: MutableArray(float32, None, 2, 2)) -> None:
    """Fill `transforms` with the `config.tilt_count` matrices that map a sampling pattern to its tilted variants."""
    stretch = math.sqrt(config.tilt_factor)
    for index in range(len(transforms)):
        cosine = math.cos(math.pi * index / len(transforms))
        sine = math.sin(math.pi * index / len(transforms))
        transforms[index, 0, 0] = stretch * cosine * cosine + sine * sine / stretch
        transforms[index, 1, 1] = stretch * sine * sine + cosine * cosine / stretch
        transforms[index, 0, 1] = transforms[index, 1, 0] = (stretch - 1 / stretch) * cosine * sine


@entry_point
def get_tilt_keypoints(
    features: FeatureSet,
    sizes: Array(float32, "N"),
    max_scale: float32,
    points: MutableArray(float32, "N", 2),
    scales: MutableArray(float32, "N"),
) -> None:
    """Write the keypoints of `features`, which have `sizes`, as `points` and `scales` in the pixels of its frame."""
    frame_scale = get_frame_scale(features)
    for row in range(min(len(points), len(features.keypoints))):
        copy_to_frame(features.keypoints[row], frame_scale, points[row])
        # Rounding restores the scales of the extraction, whose powers of two select the pyramid levels.
        scale = min(sizes[row] * max(frame_scale), max_scale)
        scales[row] = int64(16 * scale + 0.5) / 16 if scale > 1 else 1


@entry_point
def retry_tilted(
    pool: ThreadPool,
    problem: MatchProblem,
    descriptors: Array(float32, None, None, None),
    workspace: MutableArray(uint8, None),
) -> int64:
    """Let each keypoint of image 0 use its most similar variant in (tilts, N, D) `descriptors`. Return the stage."""
    state = allocate_state(Arena(workspace, 0), problem)
    if descriptors.shape[1:] == state.queries.values.shape:
        sector = state.trial.sector[0] = state.current.sector[0]
        for row in range(len(state.query_rows)):
            copy_neighbor(state.current.neighbors, state.trial.neighbors, row)
        queries = state.queries
        rows = state.all_query_rows
        candidate_rows = state.all_candidate_rows
        shift = get_shift(problem, sector)
        window = get_window(problem, False)
        neighbors = state.spare_neighbors
        for tilt_index in range(len(descriptors)):
            variant = DescriptorSet(descriptors[tilt_index], queries.inverse_norms, queries.quantized, queries.scale)
            quantize_descriptors(variant)
            find_nearest_neighbors(
                pool, variant, rows, state.candidates, candidate_rows, shift, window, neighbors, state.scratch
            )
            merge_neighbors(state.trial.neighbors, neighbors)
        quantize_descriptors(queries)
        filter_matches(problem, state, state.trial)
        accept_trial(state, int64(0))
    return get_stage_after_search(problem, state)
