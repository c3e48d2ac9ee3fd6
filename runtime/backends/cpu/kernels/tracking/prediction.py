"""Prediction of each track's position, from descriptor matches of a subset of the tracks."""

import math

from numpy import float32, int64

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate_stack,
    entry_point,
    kernel,
)
from runtime.backends.cpu.kernels.consensus import (
    MatchedPoints,
    predict_positions,
)
from runtime.backends.cpu.kernels.tracking.points import IDENTITY, get_affine, get_point, set_row
from runtime.backends.cpu.kernels.tracking.state import (
    MAX_QUERY_COUNT,
    QUERY_COUNT,
    TRACK_COUNT,
    KeypointArrays,
    Tracker,
    copy_description,
    map_state,
)

_MIN_MATCH_COUNT = 6  # from which a motion is predicted
_MAX_ZOOM = 4.0  # between two frames; a predicted affine beyond it is not used


@entry_point
def select_queries(
    tracker: Tracker,
    guess: Array(float32, None, 2),
    radius: float32,
    queries: KeypointArrays,
    centers: MutableArray(float32, MAX_QUERY_COUNT, 2),
    radii: MutableArray(float32, MAX_QUERY_COUNT),
) -> int64:
    """Write the features of the tracks to match with the next frame, and return their number.

    Args:
        guess: The expected position of each track of the last output that had any, or empty. NaN is no guess.
        radius: The maximum |dx| and |dy| a frame from the guess or the last position, in image pixels; 0 for none.
        queries: Has MAX_QUERY_COUNT rows.
        centers, radii: The `guess` and `radius` of the match, if `radius` is not 0. A center may be NaN.
    """
    state = map_state(tracker)
    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    detected_count = 0
    for slot in live_slots:
        detected_count += state.is_detected[slot]
        row = state.output_rows[slot]
        state.radii[slot] = radius
        if len(guess) == 0:
            set_row(state.centers, slot, get_point(state.features.keypoints, slot))
            state.radii[slot] *= 1 + state.missed_counts[slot]
        elif 0 <= row < len(guess):
            set_row(state.centers, slot, get_point(guess, row))
        else:
            state.centers[slot].fill(math.nan)
        has_guess = len(guess) > 0 and not math.isnan(state.centers[slot, 0] + state.centers[slot, 1])
        for axis in range(2):
            extrapolated = state.features.keypoints[slot, axis] + state.velocities[slot, axis]
            state.priors[slot, axis] = state.centers[slot, axis] if has_guess else extrapolated

    query_count = 0
    rank = 0
    for slot in live_slots:
        if state.is_detected[slot] and rank * MAX_QUERY_COUNT >= query_count * detected_count:
            state.query_slots[query_count] = slot
            set_row(queries.keypoints, query_count, get_point(state.features.keypoints, slot))
            copy_description(state.features, slot, queries, query_count)
            set_row(centers, query_count, get_point(state.centers, slot))
            radii[query_count] = state.radii[slot]
            query_count += 1
        rank += state.is_detected[slot]
    state.counters[QUERY_COUNT] = query_count
    return query_count


@kernel
def predict_motion(config, frame, match_indices, state, motion, workspace):
    """Fill `motion` for the live tracks. With too few matches, each moves to its prior."""
    points = state.features.keypoints
    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    has_motion = len(match_indices) >= _MIN_MATCH_COUNT
    for index, value in enumerate(IDENTITY):
        motion.global_affine[index] = value
    if has_motion:
        points0 = allocate_stack(float32, (MAX_QUERY_COUNT, 2))[: len(match_indices)]
        points1 = allocate_stack(float32, (MAX_QUERY_COUNT, 2))[: len(match_indices)]
        for row, match in enumerate(match_indices):
            set_row(points0, row, get_point(points, state.query_slots[match[0]]))
            set_row(points1, row, get_point(frame.features.keypoints, match[1]))
        scale = float32(math.sqrt(max(frame.image_width * frame.image_height / config.reference_image_area, 1.0)))
        matches = MatchedPoints(points0, points1, scale, scale)
        predict_positions(config, matches, points, live_slots, motion, workspace)
    for slot in live_slots:
        if not has_motion:
            set_row(motion.positions, slot, get_point(state.priors, slot))
        affine = get_affine(motion.affines, slot)
        if not has_motion or not 1 / _MAX_ZOOM**2 < affine[0] * affine[3] - affine[1] * affine[2] < _MAX_ZOOM**2:
            set_row(motion.affines, slot, IDENTITY)
