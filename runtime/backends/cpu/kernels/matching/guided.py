"""The last call of a match: the guided search and the refinement."""

from numpy import float32, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    MutableArray,
    entry_point,
    kernel,
)
from runtime.backends.cpu.kernels.consensus import (
    predict_positions,
)
from runtime.backends.cpu.kernels.matching.hypotheses import find_unmatched_rows, gather_matches
from runtime.backends.cpu.kernels.matching.problem import (
    MatchProblem,
    can_refine,
    copy_to_frame,
    get_frame_scale,
    get_shift,
    get_threshold_scale,
    is_in_window,
    is_static_match,
    is_within,
    uses_consensus,
)
from runtime.backends.cpu.kernels.matching.state import allocate_guided_buffers, allocate_state
from runtime.backends.cpu.kernels.refinement import (
    Alignments,
    align_patches,
    blur_frame,
    compute_zoom,
)
from runtime.backends.cpu.kernels.search.grid import SearchWindow
from runtime.backends.cpu.kernels.search.neighbors import enforce_one_to_one
from runtime.backends.cpu.kernels.search.scan import copy_elements, find_nearest_neighbors
from runtime.backends.cpu.kernels.thread_pool import ThreadPool


@kernel
def _gather_guide_matches(problem, state):
    """Return evenly spaced inliers, as an overlay has the strongest keypoints. Under a rotation, none is static."""
    hypothesis = state.current
    is_guide = state.flags
    for row, candidate in enumerate(hypothesis.neighbors.indices):
        is_guide[row] = hypothesis.is_inlier[row] and not (
            hypothesis.sector[0] and is_static_match(problem, row, candidate)
        )
    eligible_count = is_guide.sum()
    guide_count = min(eligible_count, problem.config.max_guide_match_count)
    remainder = 0  # of rank x guide_count / eligible_count
    for row in range(len(is_guide)):
        if is_guide[row]:
            is_guide[row] = remainder < guide_count
            remainder += guide_count
            remainder -= eligible_count * (remainder >= eligible_count)
    return gather_matches(problem, state, hypothesis.neighbors, is_guide)


@kernel
def _search_guided(pool, problem, state, motion, half_sizes, is_guided):
    """Match the remaining keypoints near their predicted positions, and set `is_guided` for the new matches."""
    config = problem.config
    hypothesis = state.current
    rows, candidate_rows = find_unmatched_rows(state, hypothesis.is_inlier)
    supported_count = 0
    for row in rows:
        rows[supported_count] = row
        supported_count += motion.is_supported[row]
    rows = rows[:supported_count]

    radius = config.guided_search_radius_px if can_refine(problem) else config.guided_inlier_radius_px
    half_sizes.fill(radius * get_threshold_scale(problem.features1, config))
    window = SearchWindow(motion.positions, half_sizes, problem.features1.keypoints)
    shift = get_shift(problem, hypothesis.sector[0])
    neighbors = hypothesis.neighbors
    find_nearest_neighbors(
        pool, state.queries, rows, state.candidates, candidate_rows, shift, window, neighbors, state.scratch
    )
    enforce_one_to_one(neighbors, rows, state.best_rows)
    for row in state.best_rows:
        if row >= 0:
            is_guided[row] = neighbors.similarity[row] > config.guided_min_similarity


@kernel
def _refine_matches(pool, problem, state, rows, motion, affines, images, points1):
    """Align `points1`, the matches of the keypoints `rows`, where that succeeds within their windows."""
    config = problem.config
    frame_scale0 = get_frame_scale(problem.features0)
    frame_scale1 = get_frame_scale(problem.features1)
    frame_ratio = max(frame_scale1) / max(frame_scale0)
    count = len(rows)
    alignments = Alignments(state.points0[:count], state.points1[:count], affines[:count], state.flags[:count])
    for index, row in enumerate(rows):
        copy_to_frame(problem.features0.keypoints[row], frame_scale0, alignments.points0[index])
        copy_to_frame(points1[index], frame_scale1, alignments.points1[index])
        for element in range(4):
            affines[index, element] = motion.affines[row, element] * frame_ratio

    for element in range(4):
        motion.global_affine[element] *= frame_ratio
    zoom = compute_zoom(motion.global_affine)
    blur_frame(config, problem.features0.frame, 1 / zoom, images[0])
    blur_frame(config, problem.features1.frame, zoom, images[1])
    align_patches(pool, config, images[0], images[1], alignments)

    inverse_scale = (float32(1) / frame_scale1[0], float32(1) / frame_scale1[1])
    for index, row in enumerate(rows):
        refined = alignments.points1[index]
        copy_to_frame(refined, inverse_scale, refined)
        if alignments.is_valid[index] and (not len(problem.window_centers) or is_in_window(problem, row, refined)):
            copy_elements(refined, points1[index])


@entry_point
def finish_matching(
    pool: ThreadPool,
    problem: MatchProblem,
    points0: MutableArray(float32, "M", 2),
    points1: MutableArray(float32, "M", 2),
    indices: MutableArray(int64, "M", 2),
    scores: MutableArray(float32, "M"),
    workspace: MutableArray(uint8, None),
) -> int64:
    """Run the guided search and the refinement, write the fields of `Matches`, and return the number of matches.

    M is the number of keypoints of the smaller feature set.
    """
    config = problem.config
    arena = Arena(workspace, 0)
    state = allocate_state(arena, problem)
    motion, half_sizes, affines, images = allocate_guided_buffers(arena, problem)
    neighbors = state.current.neighbors
    is_inlier = state.current.is_inlier
    is_guided = state.trial.is_inlier
    is_guided.fill(False)

    matches = _gather_guide_matches(problem, state)
    has_motion = config.use_guided_matching and uses_consensus(problem) and len(matches.points0) > 0
    should_search = has_motion and not len(problem.window_centers)
    should_refine = has_motion and can_refine(problem)
    if should_search or should_refine:
        count = 0
        for row in range(len(is_inlier)):
            state.query_rows[count] = row
            count += should_refine if is_inlier[row] else should_search
        predict_positions(config, matches, problem.features0.keypoints, state.query_rows[:count], motion, state.scratch)
    if should_search:
        _search_guided(pool, problem, state, motion, half_sizes, is_guided)

    count = 0
    for row, candidate in enumerate(neighbors.indices):
        if (is_inlier[row] | is_guided[row]) and count < len(scores):
            state.query_rows[count] = row
            points1[count, 0] = problem.features1.keypoints[candidate, 0]
            points1[count, 1] = problem.features1.keypoints[candidate, 1]
            count += 1
    rows = state.query_rows[:count]
    if should_refine:
        _refine_matches(pool, problem, state, rows, motion, affines, images, points1)

    radius = config.guided_inlier_radius_px * get_threshold_scale(problem.features1, config)
    match_count = 0
    for index, row in enumerate(rows):
        if is_inlier[row] or is_within(points1[index], motion.positions[row], radius, radius):
            for axis in range(2):
                points0[match_count, axis] = problem.features0.keypoints[row, axis]
                points1[match_count, axis] = points1[index, axis]
            indices[match_count, 0] = row
            indices[match_count, 1] = neighbors.indices[row]
            scores[match_count] = neighbors.similarity[row]
            match_count += 1
    return match_count
