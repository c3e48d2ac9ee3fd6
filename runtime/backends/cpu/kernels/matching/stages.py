"""The first call of a match, and the conditions under which each optional stage follows."""

import math

from numpy import float32, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    MutableArray,
    entry_point,
    inline_kernel,
)
from runtime.backends.cpu.kernels.matching.hypotheses import count_distinctive_matches, count_matches
from runtime.backends.cpu.kernels.matching.problem import (
    MatchProblem,
    get_min_keypoint_count,
    has_frames,
    is_map,
    uses_consensus,
)
from runtime.backends.cpu.kernels.matching.rotation import match_all_rotations, match_best_rotation
from runtime.backends.cpu.kernels.matching.state import allocate_state
from runtime.backends.cpu.kernels.search.quantization import quantize_descriptors
from runtime.backends.cpu.kernels.thread_pool import ThreadPool

STAGE_FINISH = 0
STAGE_TILT = 1
STAGE_VERIFY = 2


@inline_kernel
def get_stage_after_search(problem, state):
    is_weak = count_distinctive_matches(problem, state.current) < problem.config.skip_verifier_min_matches
    can_verify = problem.verify and has_frames(problem) and not is_map(problem)
    return STAGE_VERIFY if can_verify and is_weak else STAGE_FINISH


@entry_point
def start_matching(pool: ThreadPool, problem: MatchProblem, workspace: MutableArray(uint8, None)) -> int64:
    """Run the search, the rotation vote and the consensus, and return the next stage."""
    config = problem.config
    state = allocate_state(Arena(workspace, 0), problem)
    quantize_descriptors(state.queries)
    quantize_descriptors(state.candidates)
    for rows in (state.all_query_rows, state.all_candidate_rows):
        for row in range(len(rows)):
            rows[row] = row
    if is_map(problem):
        match_all_rotations(pool, problem, state)
    else:
        match_best_rotation(pool, problem, state)

    if config.tilt_count and has_frames(problem) and uses_consensus(problem) and not len(problem.window_centers):
        inlier_count = count_matches(problem, state.current, state.current.is_inlier, float32(math.inf))
        sufficient_count = config.skip_tilt_min_fraction * get_min_keypoint_count(problem)
        if config.tilt_min_match_count <= inlier_count < sufficient_count:
            return STAGE_TILT
    return get_stage_after_search(problem, state)
