"""Local affine motion: which matches move as their neighbors do, and where other keypoints should be.

`train/ops/consensus.py` explains the method. Here, 16 points occupy the lanes of a vector, and each seed is broadcast.
"""

import math

from numpy import bool_, float32, int32, int64, uint8, uint32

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
from runtime.backends.cpu.kernels.matching_config import MatchingConfig
from runtime.backends.cpu.kernels.vector import broadcast, load, max_lanes, maximum, square_root, store
from runtime.core.constants import AFFINE_DAMPING, MIN_DETERMINANT, MIN_TOTAL_WEIGHT

_LANE_COUNT = 16
# The terms of a seed: its weight times 1, x, y, u, v, xx, xy, yy, ux, uy, vx and vy, then 2 for the mean residual.
_TERM_COUNT = 16  # with padding
_FIT_TERM_COUNT = 12

# The rows of `_Buffers.results`.
_POSITION = 0  # 2 rows
_AFFINE = 2  # 4 rows
_TOTAL_WEIGHT = 6
_MEAN_RESIDUAL = 7
_RESIDUAL = 8
_RESULT_COUNT = 9


@struct
class MatchedPoints:
    """Matches in image pixels. The thresholds in each image are multiplied by its scale."""

    points0: Array(float32, "M", 2)
    points1: Array(float32, "M", 2)
    threshold_scale0: float32
    threshold_scale1: float32


@struct
class LocalMotion:
    """The affine motion at each keypoint of image 0, in image pixels."""

    positions: MutableArray(float32, "N", 2)  # in image 1
    affines: MutableArray(float32, "N", 4)  # row-major: the derivative of the position in image 1 by that in image 0
    is_supported: MutableArray(bool_, "N")  # whether there are matches around the keypoint, and they agree
    global_affine: MutableArray(float32, 4)  # fitted to all matches


@struct
class _Buffers:
    """Points are columns of (x, y, u, v), centered and in seed radii, and padded to whole vectors."""

    points: MutableArray(float32, 4, None)
    results: MutableArray(float32, _RESULT_COUNT, None)
    seeds: MutableArray(float32, 4, None)
    seed_indices: MutableArray(int32, None)
    priors: MutableArray(float32, None)
    seed_positions: MutableArray(float32, None, 4)  # the coordinates over which distances are measured
    terms: MutableArray(float32, None, _TERM_COUNT)
    spatial_weights: MutableArray(float32, None, _LANE_COUNT)
    center: MutableArray(float32, 4)
    global_affine: MutableArray(float32, 4)


@kernel
def allocate_local_motion(arena, count):
    """Return an uninitialized `LocalMotion` for `count` keypoints from `arena`."""
    return LocalMotion(
        positions=allocate(arena, float32, (count, 2)),
        affines=allocate(arena, float32, (count, 4)),
        is_supported=allocate(arena, bool_, count),
        global_affine=allocate(arena, float32, 4),
    )


@kernel
def _allocate_buffers(arena, point_count, seed_count):
    return _Buffers(
        points=allocate(arena, float32, (4, point_count + _LANE_COUNT)),
        results=allocate(arena, float32, (_RESULT_COUNT, max(point_count, seed_count) + _LANE_COUNT)),
        seeds=allocate(arena, float32, (4, seed_count + _LANE_COUNT)),
        seed_indices=allocate(arena, int32, seed_count),
        priors=allocate(arena, float32, seed_count),
        seed_positions=allocate(arena, float32, (seed_count, 4)),
        terms=allocate(arena, float32, (seed_count, _TERM_COUNT)),
        spatial_weights=allocate(arena, float32, (seed_count, _LANE_COUNT)),
        center=allocate(arena, float32, 4),
        global_affine=allocate(arena, float32, 4),
    )


@entry_point
def get_consensus_workspace_size(count: int64) -> int64:
    """Return the number of bytes of `workspace` that this module needs for up to `count` matches and keypoints."""
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    _allocate_buffers(arena, count, count)
    return arena.size


@inline_kernel
def _get_coordinate(matches, index, axis):
    """Return coordinate `axis` of (x, y, u, v) of a match, in pixels of the reference image."""
    if axis < 2:
        return matches.points0[index, axis] / matches.threshold_scale0
    return matches.points1[index, axis - 2] / matches.threshold_scale1


@inline_kernel
def _compute_spatial_weights(x, y, u, v, buffers):
    positions = buffers.seed_positions
    for seed in range(len(positions)):
        dx = x - positions[seed, 0]
        dy = y - positions[seed, 1]
        du = u - positions[seed, 2]
        dv = v - positions[seed, 3]
        closeness = 1 / (dx * dx + 1 + dy * dy + du * du + dv * dv)
        squared = closeness * closeness
        store(buffers.spatial_weights, (seed, 0), squared * (closeness - squared))


@inline_kernel
def _sum_terms(buffers, first):
    """Return the spatially weighted sums of four terms from index `first`. More would not fit in the registers."""
    terms = buffers.terms
    sum0 = sum1 = sum2 = sum3 = broadcast(float32(0), _LANE_COUNT)
    for seed in range(len(terms)):
        weight = load(buffers.spatial_weights, (seed, 0), _LANE_COUNT)
        sum0 += weight * terms[seed, first]
        sum1 += weight * terms[seed, first + 1]
        sum2 += weight * terms[seed, first + 2]
        sum3 += weight * terms[seed, first + 3]
    return sum0, sum1, sum2, sum3


@inline_kernel
def _solve_affine(sums, prior):
    """Return the means (x, y, u, v) and the row-major affine from the weighted `sums` of the terms."""
    factor = 1 / maximum(sums[0], MIN_TOTAL_WEIGHT)
    x = sums[1] * factor
    y = sums[2] * factor
    u = sums[3] * factor
    v = sums[4] * factor
    xx = sums[5] * factor - x * x + AFFINE_DAMPING
    xy = sums[6] * factor - x * y
    yy = sums[7] * factor - y * y + AFFINE_DAMPING
    ux = sums[8] * factor - u * x + AFFINE_DAMPING * prior[0]
    uy = sums[9] * factor - u * y + AFFINE_DAMPING * prior[1]
    vx = sums[10] * factor - v * x + AFFINE_DAMPING * prior[2]
    vy = sums[11] * factor - v * y + AFFINE_DAMPING * prior[3]
    inverse_determinant = 1 / maximum(xx * yy - xy * xy, MIN_DETERMINANT)
    affine = (
        (ux * yy - uy * xy) * inverse_determinant,
        (uy * xx - ux * xy) * inverse_determinant,
        (vx * yy - vy * xy) * inverse_determinant,
        (vy * xx - vx * xy) * inverse_determinant,
    )
    return (x, y, u, v), affine


@kernel
def _fit_points(points, count, target_weight, seed_radius_px, is_final, buffers):
    """Fill `buffers.results` for the first `count` of `points`; the mean residual only if `is_final`.

    Distances in image 1 are multiplied by `target_weight`.
    """
    results = buffers.results
    for start in range(0, count, _LANE_COUNT):
        x = load(points, (0, start), _LANE_COUNT)
        y = load(points, (1, start), _LANE_COUNT)
        u = load(points, (2, start), _LANE_COUNT)
        v = load(points, (3, start), _LANE_COUNT)
        _compute_spatial_weights(x, y, u * target_weight, v * target_weight, buffers)
        sums = _sum_terms(buffers, 0) + _sum_terms(buffers, 4) + _sum_terms(buffers, 8)
        mean, affine = _solve_affine(sums, buffers.global_affine)
        fitted_u = mean[2] + affine[0] * (x - mean[0]) + affine[1] * (y - mean[1])
        fitted_v = mean[3] + affine[2] * (x - mean[0]) + affine[3] * (y - mean[1])
        du = fitted_u - u
        dv = fitted_v - v
        store(results, (_POSITION, start), fitted_u)
        store(results, (_POSITION + 1, start), fitted_v)
        for element in range(4):
            store(results, (_AFFINE + element, start), affine[element])
        store(results, (_TOTAL_WEIGHT, start), sums[0])
        store(results, (_RESIDUAL, start), square_root(du * du + dv * dv) * seed_radius_px)
        if is_final:
            lenient_sums = _sum_terms(buffers, _FIT_TERM_COUNT)
            store(results, (_MEAN_RESIDUAL, start), lenient_sums[1] / (lenient_sums[0] + 1e-12))


@inline_kernel
def _compute_robust_weight(prior, residual, scale):
    divisor = float32(1) + residual * residual / (scale * scale)
    return prior / (divisor * divisor)


@kernel
def _weight_terms(scale, lenient_scale, buffers):
    """Fill `buffers.terms`, weighting each seed by its residual in `buffers.results`."""
    for seed in range(len(buffers.terms)):
        residual = buffers.results[_RESIDUAL, seed]
        weight = _compute_robust_weight(buffers.priors[seed], residual, scale)
        x = buffers.seeds[0, seed]
        y = buffers.seeds[1, seed]
        u = buffers.seeds[2, seed]
        v = buffers.seeds[3, seed]
        terms = buffers.terms[seed]
        for index, term in enumerate((float32(1), x, y, u, v, x * x, x * y, y * y, u * x, u * y, v * x, v * y)):
            terms[index] = weight * term
        terms[_FIT_TERM_COUNT] = _compute_robust_weight(buffers.priors[seed], residual, lenient_scale)
        terms[_FIT_TERM_COUNT + 1] = terms[_FIT_TERM_COUNT] * residual


@kernel
def _fit_global_affine(buffers):
    buffers.spatial_weights.fill(1)
    sums = _sum_terms(buffers, 0) + _sum_terms(buffers, 4) + _sum_terms(buffers, 8)
    affine = _solve_affine(sums, (0.0, 0.0, 0.0, 0.0))[1]
    for element in range(4):
        buffers.global_affine[element] = max_lanes(affine[element])  # all lanes are equal


@kernel
def _fit_seeds(config, matches, is_prediction, buffers):
    """Fill the seeds, their center and their terms from `buffers.seed_indices` and `buffers.priors`, by IRLS.

    A prediction measures distances in image 0 only, and damps each affine toward the global one.
    """
    seed_count = len(buffers.seed_indices)
    target_weight = float32(not is_prediction)
    buffers.seeds.fill(0)
    for axis in range(4):
        coordinates = buffers.seeds[axis, :seed_count]
        for seed, index in enumerate(buffers.seed_indices):
            coordinates[seed] = _get_coordinate(matches, uint32(index), axis)
        center = buffers.center[axis] = coordinates.sum() / float32(seed_count)
        for seed in range(seed_count):
            coordinates[seed] = (coordinates[seed] - center) / config.seed_radius_px
            buffers.seed_positions[seed, axis] = coordinates[seed] * (target_weight if axis >= 2 else float32(1))

    scales = config.irls_scales_px
    buffers.results[_RESIDUAL].fill(0)
    buffers.global_affine.fill(0)
    for iteration in range(len(scales) + 1):
        if iteration > 0:
            _fit_points(buffers.seeds, seed_count, target_weight, config.seed_radius_px, bool_(False), buffers)
        _weight_terms(scales[max(iteration - 1, 0)], scales[0], buffers)
        if is_prediction:
            _fit_global_affine(buffers)


@inline_kernel
def _count_below(keys, limit):
    count = int32(0)
    for index in range(len(keys)):
        count = int32(count + (keys[index] < limit))
    return count


@kernel
def _select_lowest(values, selected):
    """Fill `selected` with the indices of the lowest nonnegative float32 `values`. Of equal values, the first win."""
    keys = reinterpret(values, uint32, len(values))
    last_key = uint32(0)
    for bit in range(31, -1, -1):
        trial_key = uint32(last_key | (1 << bit))
        if _count_below(keys, trial_key) < len(selected):
            last_key = trial_key
    tie_count = len(selected) - _count_below(keys, last_key)
    count = 0
    for index, key in enumerate(keys):
        if key < last_key or (key == last_key and tie_count > 0):
            tie_count -= key == last_key
            selected[count] = index
            count += 1


@entry_point
def filter_by_local_affine(
    config: MatchingConfig,
    matches: MatchedPoints,
    ratios: Array(float32, "M"),
    is_inlier: MutableArray(bool_, "M"),
    workspace: MutableArray(uint8, None),
) -> None:
    """Set `is_inlier` for each of `matches`, which have the distance `ratios`."""
    count = len(ratios)
    buffers = _allocate_buffers(Arena(workspace, 0), count, min(count, config.max_seed_count))
    _select_lowest(ratios, buffers.seed_indices)
    for seed, index in enumerate(buffers.seed_indices):
        prior = (float32(1) - ratios[index]) / (float32(1) - config.always_accept_ratio)
        buffers.priors[seed] = min(max(prior, float32(0)), float32(1))
    _fit_seeds(config, matches, False, buffers)

    # Only the matches whose ratio does not decide need a fit.
    buffers.points.fill(0)
    fitted_count = 0
    for index in range(count):
        for axis in range(4):
            coordinate = _get_coordinate(matches, index, axis) - buffers.center[axis]
            buffers.points[axis, fitted_count] = coordinate / config.seed_radius_px
        is_inlier[index] = ratios[index] < config.always_accept_ratio
        fitted_count += not is_inlier[index]
    _fit_points(buffers.points, fitted_count, float32(1), config.seed_radius_px, bool_(True), buffers)

    results = buffers.results
    column = 0
    for index, ratio in enumerate(ratios):
        if is_inlier[index]:
            continue
        if results[_TOTAL_WEIGHT, column] > config.min_seed_weight:
            tolerance = config.inlier_tolerance_px + config.local_residual_weight * results[_MEAN_RESIDUAL, column]
            growth = math.exp(config.tolerance_growth_rate * max(config.tolerance_growth_ratio - ratio, float32(0)))
            is_inlier[index] = results[_RESIDUAL, column] < tolerance * growth and ratio < 1
        else:
            is_inlier[index] = ratio < config.unsupported_max_ratio
        column += 1


@entry_point
def predict_positions(
    config: MatchingConfig,
    matches: MatchedPoints,
    keypoints: Array(float32, None, 2),
    rows: Array(int32, None),
    motion: LocalMotion,
    workspace: MutableArray(uint8, None),
) -> None:
    """Fill the `rows` of `motion` for those of `keypoints`, in image 0, from the leading `matches`."""
    seed_count = min(len(matches.points0), config.max_guide_match_count)
    buffers = _allocate_buffers(Arena(workspace, 0), len(rows), seed_count)
    for seed in range(seed_count):
        buffers.seed_indices[seed] = seed
    buffers.priors.fill(1)
    _fit_seeds(config, matches, True, buffers)

    buffers.points.fill(0)
    for column, row in enumerate(rows):
        for axis in range(2):
            coordinate = keypoints[row, axis] / matches.threshold_scale0 - buffers.center[axis]
            buffers.points[axis, column] = coordinate / config.seed_radius_px
    _fit_points(buffers.points, len(rows), float32(0), config.seed_radius_px, bool_(True), buffers)

    results = buffers.results
    affine_scale = matches.threshold_scale1 / matches.threshold_scale0
    for element in range(4):
        motion.global_affine[element] = buffers.global_affine[element] * affine_scale
    for column, row in enumerate(rows):
        for axis in range(2):
            position = results[_POSITION + axis, column] * config.seed_radius_px + buffers.center[2 + axis]
            motion.positions[row, axis] = position * matches.threshold_scale1
        for element in range(4):
            motion.affines[row, element] = results[_AFFINE + element, column] * affine_scale
        is_smooth = results[_MEAN_RESIDUAL, column] < config.max_local_residual_px
        motion.is_supported[row] = is_smooth and results[_TOTAL_WEIGHT, column] > config.min_seed_weight
