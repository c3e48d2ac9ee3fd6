"""The search at one rotation, and the filter that turns its neighbors into a `Hypothesis` with inliers."""

import math

from numpy import bool_, float32

from runtime.backends.cpu.compiler import (
    inline_kernel,
    kernel,
)
from runtime.backends.cpu.kernels.consensus import (
    MatchedPoints,
    filter_by_local_affine,
)
from runtime.backends.cpu.kernels.matching.problem import (
    get_shift,
    get_threshold_scale,
    get_window,
    is_in_window,
    is_static_match,
    uses_consensus,
)
from runtime.backends.cpu.kernels.search.neighbors import enforce_one_to_one
from runtime.backends.cpu.kernels.search.scan import find_nearest_neighbors
from runtime.core.constants import DISTANCE_EPSILON, NO_SIMILARITY

_QUANTIZATION_ERROR = 0.015  # of a difference of cosines; between exact duplicates, it alone decides the ratio


@inline_kernel
def _compute_distance_ratio(similarity, second_similarity):
    nearest = max(float32(1) - similarity, float32(DISTANCE_EPSILON))
    second_nearest = max(float32(1) - second_similarity, float32(DISTANCE_EPSILON))
    return math.sqrt(nearest / second_nearest)


@inline_kernel
def _compute_ratio(neighbors, row):
    return _compute_distance_ratio(neighbors.similarity[row], neighbors.second_similarity[row])


@inline_kernel
def copy_neighbor(source, target, row):
    target.indices[row] = source.indices[row]
    target.similarity[row] = source.similarity[row]
    target.second_similarity[row] = source.second_similarity[row]


@kernel
def search_neighbors(pool, problem, state, rows, sector, is_windowed, neighbors):
    """Search for the queries `rows` among all candidates, or among those in their windows if there are any."""
    window = get_window(problem, is_windowed)
    candidate_rows = state.all_candidate_rows
    shift = get_shift(problem, sector)
    find_nearest_neighbors(
        pool, state.queries, rows, state.candidates, candidate_rows, shift, window, neighbors, state.scratch
    )
    if len(window.centers) or len(candidate_rows) == 1:  # among few candidates, a low ratio is weak evidence
        second_similarity = neighbors.second_similarity
        for row in rows:
            second_similarity[row] = max(second_similarity[row], problem.config.min_second_similarity)


@kernel
def _are_windows_contradicted(pool, problem, state, sector):
    """Return whether an unrestricted search of a few queries finds more distinctive matches outside their windows."""
    count = len(state.query_rows)
    rows = state.query_rows[: min(problem.config.window_probe_count, count)]
    for index in range(len(rows)):
        rows[index] = index * count // len(rows)
    probes = state.spare_neighbors
    search_neighbors(pool, problem, state, rows, sector, bool_(False), probes)
    balance = 0
    for row in rows:
        candidate = probes.indices[row]
        is_tie = probes.similarity[row] - probes.second_similarity[row] < _QUANTIZATION_ERROR
        is_distinctive = _compute_ratio(probes, row) < problem.config.distinctive_ratio and not is_tie
        if is_distinctive and not is_static_match(problem, row, candidate):
            balance += 1 if is_in_window(problem, row, problem.features1.keypoints[candidate]) else -1
    return balance < 0


@kernel
def search_at_rotation(pool, problem, state, sector, hypothesis):
    """Search within the windows, unless the motion exceeds them: false matches there can be coherent."""
    neighbors = hypothesis.neighbors
    hypothesis.sector[0] = sector
    is_contradicted = len(problem.window_centers) > 0 and _are_windows_contradicted(pool, problem, state, sector)
    search_neighbors(pool, problem, state, state.all_query_rows, sector, not is_contradicted, neighbors)
    if is_contradicted:
        for row, candidate in enumerate(neighbors.indices):
            if not is_in_window(problem, row, problem.features1.keypoints[candidate]):
                neighbors.indices[row] = -1
                neighbors.similarity[row] = NO_SIMILARITY


@kernel
def gather_matches(problem, state, neighbors, is_selected):
    """Return the matches of the queries that are `is_selected`. Their rows are the start of `state.query_rows`."""
    count = 0
    for row in range(len(is_selected)):
        state.query_rows[count] = row
        count += is_selected[row]
    for index, row in enumerate(state.query_rows[:count]):
        for axis in range(2):
            state.points0[index, axis] = problem.features0.keypoints[row, axis]
            state.points1[index, axis] = problem.features1.keypoints[neighbors.indices[row], axis]
    scale0 = get_threshold_scale(problem.features0, problem.config)
    scale1 = get_threshold_scale(problem.features1, problem.config)
    return MatchedPoints(state.points0[:count], state.points1[:count], scale0, scale1)


@kernel
def select_inliers(problem, state, hypothesis):
    """Fill `hypothesis.is_inlier` from its putative matches and their ratios."""
    hypothesis.is_inlier.fill(False)
    matches = gather_matches(problem, state, hypothesis.neighbors, hypothesis.is_putative)
    count = len(matches.points0)
    rows = state.query_rows[:count]
    max_ratio = problem.ratio if problem.ratio > 0 else problem.config.map_max_ratio
    for index, row in enumerate(rows):
        state.ratios[index] = hypothesis.ratios[row]
        state.flags[index] = hypothesis.ratios[row] < max_ratio
    if uses_consensus(problem):
        filter_by_local_affine(problem.config, matches, state.ratios[:count], state.flags[:count], state.scratch)
    for index, row in enumerate(rows):
        hypothesis.is_inlier[row] = state.flags[index]


@kernel
def filter_matches(problem, state, hypothesis):
    """Fill the fields of `hypothesis` that follow from its neighbors."""
    neighbors = hypothesis.neighbors
    enforce_one_to_one(neighbors, state.all_query_rows, state.best_rows)
    for row, candidate in enumerate(neighbors.indices):
        hypothesis.ratios[row] = _compute_ratio(neighbors, row)
        hypothesis.is_putative[row] = candidate >= 0 and state.best_rows[candidate] == row
    if uses_consensus(problem):  # on a repeated structure, the second-nearest neighbor may be in image 0
        for row, candidate in enumerate(neighbors.indices):
            if candidate >= 0 and not hypothesis.is_putative[row]:
                winner = state.best_rows[candidate]
                ratio = _compute_distance_ratio(neighbors.similarity[winner], neighbors.similarity[row])
                hypothesis.ratios[winner] = max(hypothesis.ratios[winner], ratio)
    select_inliers(problem, state, hypothesis)


@kernel
def count_matches(problem, hypothesis, is_selected, max_ratio):
    """Return the weighted number of matches that are `is_selected` and below `max_ratio`."""
    moving_count = static_count = 0
    for row, candidate in enumerate(hypothesis.neighbors.indices):
        if is_selected[row] & (hypothesis.ratios[row] < max_ratio):
            is_static = is_static_match(problem, row, candidate)
            static_count += is_static
            moving_count += not is_static
    return moving_count + problem.config.static_match_weight * static_count


@inline_kernel
def count_distinctive_matches(problem, hypothesis):
    return count_matches(problem, hypothesis, hypothesis.is_putative, problem.config.distinctive_ratio)


@kernel
def accept_trial(state, margin):
    """Replace the current hypothesis with the trial if that has over `margin` more inliers."""
    current = state.current
    trial = state.trial
    if trial.is_inlier.sum() > current.is_inlier.sum() + margin:
        current.sector[0] = trial.sector[0]
        for row in range(len(trial.ratios)):
            copy_neighbor(trial.neighbors, current.neighbors, row)
            current.ratios[row] = trial.ratios[row]
            current.is_putative[row] = trial.is_putative[row]
            current.is_inlier[row] = trial.is_inlier[row]


@kernel
def find_unmatched_rows(state, is_matched):
    """Return the rows of the queries that are not `is_matched`, and of the candidates that those others leave."""
    state.best_rows.fill(-1)
    query_count = candidate_count = 0
    for row, candidate in enumerate(state.current.neighbors.indices):
        state.query_rows[query_count] = row
        query_count += not is_matched[row]
        if is_matched[row]:
            state.best_rows[candidate] = row
    for candidate, row in enumerate(state.best_rows):
        state.candidate_rows[candidate_count] = candidate
        candidate_count += row < 0
    return state.query_rows[:query_count], state.candidate_rows[:candidate_count]
