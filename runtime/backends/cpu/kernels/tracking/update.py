"""The update of all tracks for one frame, which chains the other stages."""

from numpy import float32, int32, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    allocate_stack,
    entry_point,
    kernel,
)
from runtime.backends.cpu.kernels.matching_config import MatchingConfig
from runtime.backends.cpu.kernels.refinement import blur_frame, compute_zoom
from runtime.backends.cpu.kernels.template_alignment import (
    multiply_affines,
)
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.backends.cpu.kernels.tracking.alignment import (
    TRACKS_PER_TASK,
    align_from_neighbors,
    align_from_predictions,
)
from runtime.backends.cpu.kernels.tracking.grid import Grid, find_nearest_track, insert_track
from runtime.backends.cpu.kernels.tracking.levels import fill_padding, get_pixel_size, halve_image
from runtime.backends.cpu.kernels.tracking.new_tracks import start_tracks
from runtime.backends.cpu.kernels.tracking.points import FAR_PX, get_affine, get_point, invert_affine, set_row
from runtime.backends.cpu.kernels.tracking.prediction import predict_motion
from runtime.backends.cpu.kernels.tracking.references import MAX_REFERENCE_COUNT, References, select_references
from runtime.backends.cpu.kernels.tracking.renewal import is_renewal_due, renew_descriptors, renew_template
from runtime.backends.cpu.kernels.tracking.state import (
    NEXT_ID,
    TRACK_COUNT,
    TrackArrays,
    TrackedFrame,
    Tracker,
    allocate_workspace,
    copy_description,
    map_state,
)

_MIN_TRACK_DISTANCE_PX = 1.0  # of two closer tracks, the younger one ends


@kernel
def _advance_tracks(tracker, frame, images, state, motion, estimates, grid):
    """Move or end each live track, and return the number that are visible. Older tracks take precedence."""
    points = state.features.keypoints
    min_distance = float32(_MIN_TRACK_DISTANCE_PX) * get_pixel_size(frame)
    zoom = compute_zoom(motion.global_affine)
    visible_count = 0
    missed_count = 0
    for index in range(state.counters[TRACK_COUNT]):
        slot = state.slots[index]
        if estimates.is_found[slot]:
            point = get_point(estimates.points, slot)
            if visible_count == tracker.max_track_count or find_nearest_track(grid, points, point, min_distance) >= 0:
                continue
            warp = get_affine(estimates.warps, slot)
            velocity = (point[0] - points[slot, 0], point[1] - points[slot, 1])
            set_row(state.velocities, slot, velocity)
            set_row(points, slot, point)
            set_row(state.warps, slot, warp)
            insert_track(grid, slot, point)
            if is_renewal_due(frame, images, state, slot, estimates.correlations[slot], zoom):
                renew_template(frame, images, state, slot)
            state.ages[slot] += 1
            state.missed_counts[slot] = 0
            state.is_detected[slot] = False
            visible_count += 1
        else:
            if state.missed_counts[slot] >= tracker.max_missed_frames or missed_count == tracker.max_track_count:
                continue
            point = get_point(motion.positions, slot)
            if not abs(point[0]) + abs(point[1]) < FAR_PX:
                continue
            inverse_affine = invert_affine(get_affine(motion.affines, slot))
            set_row(points, slot, point)
            set_row(state.warps, slot, multiply_affines(get_affine(state.warps, slot), inverse_affine))
            state.missed_counts[slot] += 1
            missed_count += 1
        position = visible_count + missed_count - 1
        state.slots[index] = state.slots[position]
        state.slots[position] = slot
    state.counters[TRACK_COUNT] = visible_count + missed_count
    return visible_count


@kernel
def _write_tracks(state, correlations, output):
    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    count = 0
    for slot in live_slots:
        if state.missed_counts[slot] == 0:
            set_row(output.features.keypoints, count, get_point(state.features.keypoints, slot))
            copy_description(state.features, slot, output.features, count)
            output.ids[count] = state.ids[slot]
            output.ages[count] = state.ages[slot]
            output.previous_rows[count] = state.output_rows[slot]
            output.correlations[count] = correlations[slot] if state.ages[slot] else 1
            state.output_rows[slot] = count
            count += 1
    for slot in live_slots:
        if count > 0 and state.missed_counts[slot] > 0:
            state.output_rows[slot] = -1
    return count


@entry_point
def update_tracks(
    pool: ThreadPool,
    config: MatchingConfig,
    tracker: Tracker,
    frame: TrackedFrame,
    match_indices: Array(int64, None, 2),
    output: TrackArrays,
    workspace: MutableArray(uint8, None),
) -> int64:
    """Advance the tracks to `frame`, write those that are visible in it to `output`, and return their number.

    Args:
        match_indices: Rows of the last `select_queries`, and the keypoints of `frame` that they match.
    """
    state = map_state(tracker)
    if state.counters[NEXT_ID] == 0:
        for slot in range(len(state.slots)):
            state.slots[slot] = slot
    height, width = frame.gray.shape
    buffers = allocate_workspace(Arena(workspace, 0), tracker.max_track_count, height, width)
    images, estimates, frame_grid, motion, consensus_workspace, classes = buffers
    blur_frame(config, frame.gray, 1.0, images[0])
    halve_image(images[0], images[1])
    fill_padding(images[0])
    fill_padding(images[1])

    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    predict_motion(config, frame, match_indices, state, motion, consensus_workspace)
    for slot in live_slots:
        estimates.correlations[slot] = -1
        estimates.is_matched[slot] = False
        set_row(estimates.starts, slot, get_point(motion.positions, slot))
    for match in match_indices:
        slot = state.query_slots[match[0]]
        estimates.is_matched[slot] = True
        set_row(estimates.starts, slot, get_point(frame.features.keypoints, match[1]))
    task_count = (state.counters[TRACK_COUNT] + TRACKS_PER_TASK - 1) // TRACKS_PER_TASK
    parallel_for(pool, align_from_predictions, task_count, (frame, images, state, motion, estimates))

    references = References(
        previous_points=allocate_stack(float32, (2, MAX_REFERENCE_COUNT)),
        points=allocate_stack(float32, (MAX_REFERENCE_COUNT, 2)),
        slots=allocate_stack(int32, MAX_REFERENCE_COUNT),
    )
    reference_count = select_references(state, estimates, references)
    arguments = (frame, images, state, motion, references, reference_count, estimates)
    parallel_for(pool, align_from_neighbors, task_count, arguments)

    grid = Grid(frame_grid.first_slots, frame_grid.next_slots, frame_grid.cell_size * get_pixel_size(frame))
    grid.first_slots.fill(-1)
    visible_count = _advance_tracks(tracker, frame, images, state, motion, estimates, grid)
    renew_descriptors(frame, state, grid)
    free_count = tracker.max_track_count - visible_count
    start_tracks(frame, images, state, references, reference_count, grid, classes, free_count)
    return _write_tracks(state, estimates.correlations, output)
