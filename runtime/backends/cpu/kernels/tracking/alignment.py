"""Alignment of each track with a frame from several starting points, and the test that accepts the result."""

import math

from numpy import float32, int32, int64

from runtime.backends.cpu.compiler import (
    allocate_stack,
    inline_kernel,
    kernel,
)
from runtime.backends.cpu.kernels.refinement import compute_zoom
from runtime.backends.cpu.kernels.template_alignment import (
    align_template,
    multiply_affines,
)
from runtime.backends.cpu.kernels.tracking.levels import from_level, get_level, get_pixel_size, to_level
from runtime.backends.cpu.kernels.tracking.points import (
    IDENTITY,
    compute_squared_distance,
    get_affine,
    get_point,
    invert_affine,
    set_row,
)
from runtime.backends.cpu.kernels.tracking.references import (
    NEIGHBOR_COUNT,
    REFERENCE_CORRELATION,
    find_neighbors,
    transfer_point,
)
from runtime.backends.cpu.kernels.tracking.state import TRACK_COUNT

_PRIOR_DISTANCE_PX = 8.0  # a track that is found farther from its prior is aligned from there too
_PRIOR_MARGIN = 0.02  # that result wins with a correlation that is lower by up to this
_RETRY_CORRELATION = 0.8  # a track below this is aligned again, with the motion of its neighbors
_MAX_START_COUNT = 4  # positions from which a track is aligned
_MIN_RETRY_DISTANCE_PX = 1.5  # between those positions

# Acceptance
_MIN_CORRELATION = 0.6  # of a track that its neighbors or a descriptor match support
_MIN_ISOLATED_CORRELATION = 0.98  # of any other track
_MIN_AGREEING_NEIGHBORS = 2
_NEIGHBOR_TOLERANCE_PX = 1.0
_NEIGHBOR_TOLERANCE_SLOPE = 0.03  # the tolerance grows by this x the distance to the neighbor
_PARALLAX_TOLERANCE_SLOPE = 0.4  # and by this x that distance x the local change of scale, which implies parallax
KEYPOINT_RADIUS_PX = 2.0  # a keypoint of size 1 within this distance of a track is on it

TRACKS_PER_TASK = 64


@inline_kernel
def _is_in_window(state, slot, point):
    """Return whether `point` is within the slot's search window. A radius of 0 or a center of NaN allows any."""
    radius = state.radii[slot]
    dx = abs(point[0] - state.centers[slot, 0])
    dy = abs(point[1] - state.centers[slot, 1])
    return radius == 0 or math.isnan(dx + dy) or max(dx, dy) <= radius


@inline_kernel
def _is_unmasked(frame, point):
    if len(frame.mask) == 0:
        return True
    x, y = to_level(frame, 0, point)
    height, width = frame.mask.shape
    return frame.mask[min(max(int64(y + 0.5), 0), height - 1), min(max(int64(x + 0.5), 0), width - 1)]


@kernel
def _try_alignment(frame, images, state, estimates, slot, start, affine):
    """Align a track from the point `start`, under the local `affine` motion, and keep the result if it is the best."""
    level = state.levels[slot]
    warp = multiply_affines(get_affine(state.warps, slot), invert_affine(affine))
    x, y = to_level(frame, level, start)
    origin = get_point(state.origins, slot)
    correlation, x, y, warp = align_template(get_level(images, level), state.templates[slot], origin, warp, x, y)
    point = from_level(frame, level, (x, y))
    if correlation > estimates.correlations[slot] and _is_in_window(state, slot, point) and _is_unmasked(frame, point):
        estimates.correlations[slot] = correlation
        set_row(estimates.points, slot, point)
        set_row(estimates.warps, slot, warp)


@kernel
def align_from_predictions(task_index, thread_index, frame, images, state, motion, estimates):
    min_distance = float32(_PRIOR_DISTANCE_PX) * get_pixel_size(frame)
    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    for slot in live_slots[task_index * TRACKS_PER_TASK : (task_index + 1) * TRACKS_PER_TASK]:
        start = get_point(estimates.starts, slot)
        set_row(estimates.points, slot, start)
        _try_alignment(frame, images, state, estimates, slot, start, get_affine(motion.affines, slot))
        # On a repeated pattern, matches can be a period off. A fit that continues the track's motion is preferred.
        prior = get_point(state.priors, slot)
        if compute_squared_distance(prior, get_point(estimates.points, slot)) > min_distance * min_distance:
            correlation = estimates.correlations[slot]
            min_correlation = max(correlation - float32(_PRIOR_MARGIN), float32(REFERENCE_CORRELATION))
            estimates.correlations[slot] = min_correlation
            _try_alignment(frame, images, state, estimates, slot, prior, IDENTITY)
            if estimates.correlations[slot] == min_correlation:
                estimates.correlations[slot] = correlation
            elif compute_squared_distance(start, get_point(estimates.points, slot)) > min_distance * min_distance:
                set_row(motion.affines, slot, IDENTITY)


@kernel
def align_from_neighbors(task_index, thread_index, frame, images, state, motion, references, count, estimates):
    """Retry weak alignments with the motion of their neighbors, and decide which tracks are found."""
    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    neighbors = allocate_stack(int32, NEIGHBOR_COUNT)
    starts = allocate_stack(float32, (_MAX_START_COUNT, 2))
    pixel_size = get_pixel_size(frame)
    for slot in live_slots[task_index * TRACKS_PER_TASK : (task_index + 1) * TRACKS_PER_TASK]:
        previous_point = get_point(state.features.keypoints, slot)
        affine = get_affine(motion.affines, slot)
        find_neighbors(references, count, previous_point, neighbors)
        set_row(starts, 0, get_point(estimates.starts, slot))
        start_count = 1
        for neighbor in neighbors:
            if estimates.correlations[slot] > _RETRY_CORRELATION or start_count == _MAX_START_COUNT:
                break
            if references.slots[neighbor] < 0:
                break
            start = transfer_point(references, neighbor, previous_point, affine)[0]
            is_new = True
            for index in range(start_count):
                squared_distance = compute_squared_distance(start, get_point(starts, index))
                is_new &= squared_distance > (_MIN_RETRY_DISTANCE_PX * pixel_size) ** 2
            if is_new:
                set_row(starts, start_count, start)
                start_count += 1
                _try_alignment(frame, images, state, estimates, slot, start, affine)

        slope = _NEIGHBOR_TOLERANCE_SLOPE + _PARALLAX_TOLERANCE_SLOPE * abs(compute_zoom(affine) - 1)
        agreeing_count = 0
        for neighbor in neighbors:
            if references.slots[neighbor] >= 0 and references.slots[neighbor] != slot:
                expected_point, distance = transfer_point(references, neighbor, previous_point, affine)
                tolerance = _NEIGHBOR_TOLERANCE_PX * pixel_size + slope * distance
                squared_error = compute_squared_distance(expected_point, get_point(estimates.points, slot))
                agreeing_count += squared_error < tolerance * tolerance
        squared_shift = compute_squared_distance(get_point(starts, 0), get_point(estimates.points, slot))
        is_on_match = estimates.is_matched[slot] and squared_shift < (KEYPOINT_RADIUS_PX * pixel_size) ** 2
        is_supported = is_on_match or agreeing_count >= _MIN_AGREEING_NEIGHBORS
        min_correlation = _MIN_CORRELATION if is_supported else _MIN_ISOLATED_CORRELATION
        estimates.is_found[slot] = estimates.correlations[slot] > min_correlation
