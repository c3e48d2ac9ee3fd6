"""Selection of the keypoints on which new tracks start."""

from numpy import float32, int32

from runtime.backends.cpu.compiler import (
    allocate_stack,
    kernel,
)
from runtime.backends.cpu.kernels.template_alignment import (
    is_inside_image,
)
from runtime.backends.cpu.kernels.tracking.grid import MIN_START_DISTANCE_PX, find_nearest_track, insert_track
from runtime.backends.cpu.kernels.tracking.levels import (
    get_pixel_size,
    is_window_inside,
    measure_level_cornerness,
    to_level,
)
from runtime.backends.cpu.kernels.tracking.points import get_point, set_row
from runtime.backends.cpu.kernels.tracking.references import NEIGHBOR_COUNT, find_neighbors
from runtime.backends.cpu.kernels.tracking.renewal import renew_template
from runtime.backends.cpu.kernels.tracking.state import NEXT_ID, TRACK_COUNT, copy_description

_MIN_START_CORNERNESS = 0.03
_SHARP_CORNERNESS = 0.08  # a keypoint with less is tracked at half the resolution
_COVERAGE_DISTANCE = 2.5  # from any other track in the first pass, in sides of a square of the area per track
_SPREAD_DISTANCE = 0.3  # and in the second
_STAY_FRAME_COUNT = 24.0  # a keypoint is leaving if its motion takes it out of the image within this many frames

# The classes of keypoints as starts of tracks, by ascending preference.
_UNAVAILABLE = 0
_LEAVING = 1
_STAYING = 2  # as far as is known


@kernel
def _select_level(frame, images, point):
    """Return the pyramid level at which a track that starts at `point` is aligned, or -1 if it is on no corner."""
    best_level = -1
    for level in range(2):
        if is_window_inside(frame, images, level, point):
            cornerness = measure_level_cornerness(frame, images, level, point)
            if cornerness >= _SHARP_CORNERNESS:
                return level
            if cornerness >= _MIN_START_CORNERNESS:
                best_level = level
    return best_level


@kernel
def _is_staying(frame, images, references, reference_count, point):
    """Return whether `point` stays in view for _STAY_FRAME_COUNT frames, at the velocity of the nearest reference."""
    neighbors = allocate_stack(int32, NEIGHBOR_COUNT)
    find_neighbors(references, reference_count, point, neighbors)
    if references.slots[neighbors[0]] < 0:
        return True
    dx = references.points[neighbors[0], 0] - references.previous_points[0, neighbors[0]]
    dy = references.points[neighbors[0], 1] - references.previous_points[1, neighbors[0]]
    x, y = to_level(frame, 0, (point[0] + _STAY_FRAME_COUNT * dx, point[1] + _STAY_FRAME_COUNT * dy))
    return is_inside_image(images[0], x, y, 0)


@kernel
def _start_track(frame, images, state, row, level):
    """Start a track on the keypoint `row`, and return its slot."""
    slot = state.slots[state.counters[TRACK_COUNT]]
    set_row(state.features.keypoints, slot, get_point(frame.features.keypoints, row))
    copy_description(frame.features, row, state.features, slot)
    state.ids[slot] = state.counters[NEXT_ID]
    state.ages[slot] = 0
    state.missed_counts[slot] = 0
    state.output_rows[slot] = -1
    state.is_detected[slot] = True
    state.levels[slot] = level
    state.velocities[slot].fill(0)
    renew_template(frame, images, state, slot)
    state.counters[NEXT_ID] += 1
    state.counters[TRACK_COUNT] += 1
    return slot


@kernel
def start_tracks(frame, images, state, references, reference_count, grid, classes, max_count):
    """Start up to `max_count` tracks: to cover the image, then densely where they will stay in view, then anywhere."""
    keypoints = frame.features.keypoints[: len(classes)]
    min_distance = float32(MIN_START_DISTANCE_PX) * get_pixel_size(frame)
    last_count = state.counters[TRACK_COUNT] + max_count
    classes.fill(_STAYING)
    for pass_index in range(4):
        cell_count = _COVERAGE_DISTANCE if pass_index == 0 else _SPREAD_DISTANCE if pass_index == 1 else 0.0
        distance = max(grid.cell_size * float32(cell_count), min_distance)
        min_class = _STAYING if 1 <= pass_index <= 2 else _LEAVING
        for row in range(len(keypoints)):
            if state.counters[TRACK_COUNT] == last_count:
                return
            point = get_point(keypoints, row)
            if classes[row] < min_class or find_nearest_track(grid, state.features.keypoints, point, distance) >= 0:
                continue
            if min_class == _STAYING and not _is_staying(frame, images, references, reference_count, point):
                classes[row] = _LEAVING
                continue
            level = _select_level(frame, images, point)
            if level >= 0:
                insert_track(grid, _start_track(frame, images, state, row, level), point)
            classes[row] = _UNAVAILABLE
