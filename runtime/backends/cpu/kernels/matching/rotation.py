"""Selection of the rotation between two feature sets."""

import math

from numpy import bool_, float32, int64

from runtime.backends.cpu.compiler import (
    kernel,
)
from runtime.backends.cpu.kernels.matching.hypotheses import (
    accept_trial,
    copy_neighbor,
    count_distinctive_matches,
    filter_matches,
    find_unmatched_rows,
    search_at_rotation,
    search_neighbors,
)
from runtime.backends.cpu.kernels.matching.problem import get_min_keypoint_count, get_shift, get_window, is_static_match
from runtime.backends.cpu.kernels.search.neighbors import merge_neighbors
from runtime.backends.cpu.kernels.search.scan import find_nearest_neighbors


@kernel
def _estimate_rotation(pool, problem, state, is_excluded, first_sector):
    """Return the sector, from `first_sector` on, for which the leading queries vote, except those `is_excluded`."""
    config = problem.config
    rows, candidate_rows = find_unmatched_rows(state, is_excluded)
    rows = rows[: config.rotation_query_count]
    candidate_rows = candidate_rows[: config.rotation_candidate_count]
    if not len(rows) or not len(candidate_rows):
        return 0
    window = get_window(problem, False)
    neighbors = state.spare_neighbors
    votes = state.votes
    for sector in range(problem.sector_count):
        shift = get_shift(problem, sector)
        find_nearest_neighbors(
            pool, state.queries, rows, state.candidates, candidate_rows, shift, window, neighbors, state.scratch
        )
        for index, row in enumerate(rows):
            logit = config.rotation_inverse_temperature * (neighbors.similarity[row] - float32(1))
            votes[index, sector] = math.exp(logit)

    # Each query has one vote in all, so a few near-identical keypoints on an overlay cannot decide.
    totals = votes[-1]
    totals.fill(0)
    for index in range(len(rows)):
        vote_sum = votes[index].sum()
        for sector in range(len(totals)):
            totals[sector] += votes[index, sector] / vote_sum
    best_sector = first_sector
    for sector in range(first_sector, len(totals)):
        if totals[sector] > totals[best_sector]:
            best_sector = sector
    return best_sector


@kernel
def match_best_rotation(pool, problem, state):
    """Match upright and, unless that is conclusive, at the rotation that the non-static keypoints vote for."""
    config = problem.config
    upright = state.current
    search_at_rotation(pool, problem, state, int64(0), upright)
    filter_matches(problem, state, upright)
    keypoint_count = max(get_min_keypoint_count(problem), config.rotation_query_count)
    required_count = config.skip_rotation_min_fraction * keypoint_count
    if problem.sector_count == 1 or count_distinctive_matches(problem, upright) >= required_count:
        return

    is_pinned = state.flags
    for row, candidate in enumerate(upright.neighbors.indices):
        is_pinned[row] = upright.is_inlier[row] and is_static_match(problem, row, candidate)
    margin = min(is_pinned.sum(), config.max_rotation_margin)
    # The edges of a large overlay vote for sector 0 whatever the scene does, so the best other one is tried.
    sector = _estimate_rotation(pool, problem, state, is_pinned, int64(margin == config.max_rotation_margin))
    if sector == 0:
        return
    # Static inliers may be an overlay, which does not rotate with the scene, so they count for both rotations.
    search_at_rotation(pool, problem, state, sector, state.trial)
    for row in range(len(is_pinned)):
        if is_pinned[row]:
            copy_neighbor(upright.neighbors, state.trial.neighbors, row)
    filter_matches(problem, state, state.trial)
    accept_trial(state, margin)


@kernel
def match_all_rotations(pool, problem, state):
    """Match keypoints that share no image, and hence no rotation: each pair counts at its best one."""
    state.current.sector[0] = 0
    for sector in range(problem.sector_count):
        neighbors = state.spare_neighbors if sector else state.current.neighbors
        search_neighbors(pool, problem, state, state.all_query_rows, sector, bool_(True), neighbors)
        merge_neighbors(state.current.neighbors, neighbors)
    filter_matches(problem, state, state.current)
