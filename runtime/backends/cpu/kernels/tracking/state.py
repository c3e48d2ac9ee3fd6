"""The tracker's structs, and the layout of its state and its workspace."""

import math

from numpy import bool_, float32, int32, int64, uint8, uint16

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.consensus import (
    allocate_local_motion,
    get_consensus_workspace_size,
)
from runtime.backends.cpu.kernels.refinement import allocate_blurred_image
from runtime.backends.cpu.kernels.template_alignment import (
    TEMPLATE_SIZE,
)
from runtime.backends.cpu.kernels.tracking.grid import MIN_START_DISTANCE_PX, Grid

MAX_QUERY_COUNT = 256  # tracks that are matched by descriptor


# The elements of `_State.counters`.
TRACK_COUNT = 0
NEXT_ID = 1
QUERY_COUNT = 2
_COUNTER_COUNT = 3


@struct
class Tracker:
    """The options of a tracker, and its `state` of `get_state_size` bytes, which is all zeros at first."""

    state: MutableArray(uint8, None)
    max_track_count: int64
    descriptor_dim: int64
    max_missed_frames: int64


@struct
class KeypointArrays:
    """The per-keypoint fields of `Features`."""

    keypoints: MutableArray(float32, "N", 2)
    scores: MutableArray(float32, "N")
    descriptors: MutableArray(float32, "N", None)
    sizes: MutableArray(float32, "N")
    angles: MutableArray(float32, "N")


@struct
class TrackedFrame:
    """One frame, with its features in image pixels."""

    gray: Array(uint8, None, None)  # the downscaled frame
    mask: Array(bool_, None, None)  # of the same shape, or empty
    image_width: int64
    image_height: int64
    features: KeypointArrays


@struct
class TrackArrays:
    """The tracks that are visible in a frame, by ascending id. Each array has `max_track_count` rows."""

    features: KeypointArrays
    ids: MutableArray(int64, "N")
    ages: MutableArray(int64, "N")
    previous_rows: MutableArray(int64, "N")  # in the last output that had tracks, or -1
    correlations: MutableArray(float32, "N")  # of the template with the frame


@struct
class _State:
    """Tracks keep their slot in these arrays. Visible and missed tracks each take at most half of the slots."""

    counters: MutableArray(int64, None)
    slots: MutableArray(int32, None)  # a permutation: first those of the live tracks, by ascending id
    query_slots: MutableArray(int32, None)
    features: KeypointArrays  # a missed track's point is its prediction
    ids: MutableArray(int64, None)
    ages: MutableArray(int64, None)
    missed_counts: MutableArray(int64, None)
    output_rows: MutableArray(int64, None)
    is_detected: MutableArray(bool_, None)  # whether the descriptor is from the last frame that showed the track
    centers: MutableArray(float32, None, 2)  # of the search window
    radii: MutableArray(float32, None)
    velocities: MutableArray(float32, None, 2)  # when the track was last found; 0 for a new one
    priors: MutableArray(float32, None, 2)  # the guess, or else the position at that velocity
    levels: MutableArray(uint8, None)
    templates: MutableArray(uint16, None, TEMPLATE_SIZE, TEMPLATE_SIZE)
    cornernesses: MutableArray(float32, None)  # of the templates
    origins: MutableArray(float32, None, 2)  # the track's point in its template
    warps: MutableArray(float32, None, 4)  # row-major, from offsets in the frame to offsets in the template


@struct
class _Estimates:
    """The best alignment of each slot in this frame."""

    starts: MutableArray(float32, None, 2)  # the expected positions, in image pixels
    is_matched: MutableArray(bool_, None)  # whether the start is a keypoint that matches the track's descriptor
    points: MutableArray(float32, None, 2)
    warps: MutableArray(float32, None, 4)
    correlations: MutableArray(float32, None)
    is_found: MutableArray(bool_, None)


@kernel
def _allocate_state(arena, max_track_count, descriptor_dim):
    capacity = 2 * max_track_count
    return _State(
        counters=allocate(arena, int64, _COUNTER_COUNT),
        slots=allocate(arena, int32, capacity),
        query_slots=allocate(arena, int32, MAX_QUERY_COUNT),
        features=KeypointArrays(
            keypoints=allocate(arena, float32, (capacity, 2)),
            scores=allocate(arena, float32, capacity),
            descriptors=allocate(arena, float32, (capacity, descriptor_dim)),
            sizes=allocate(arena, float32, capacity),
            angles=allocate(arena, float32, capacity),
        ),
        ids=allocate(arena, int64, capacity),
        ages=allocate(arena, int64, capacity),
        missed_counts=allocate(arena, int64, capacity),
        output_rows=allocate(arena, int64, capacity),
        is_detected=allocate(arena, bool_, capacity),
        centers=allocate(arena, float32, (capacity, 2)),
        radii=allocate(arena, float32, capacity),
        velocities=allocate(arena, float32, (capacity, 2)),
        priors=allocate(arena, float32, (capacity, 2)),
        levels=allocate(arena, uint8, capacity),
        templates=allocate(arena, uint16, (capacity, TEMPLATE_SIZE, TEMPLATE_SIZE)),
        cornernesses=allocate(arena, float32, capacity),
        origins=allocate(arena, float32, (capacity, 2)),
        warps=allocate(arena, float32, (capacity, 4)),
    )


@kernel
def allocate_workspace(arena, max_track_count, height, width):
    capacity = 2 * max_track_count
    images = (allocate_blurred_image(arena, height, width), allocate_blurred_image(arena, height // 2, width // 2))
    estimates = _Estimates(
        starts=allocate(arena, float32, (capacity, 2)),
        is_matched=allocate(arena, bool_, capacity),
        points=allocate(arena, float32, (capacity, 2)),
        warps=allocate(arena, float32, (capacity, 4)),
        correlations=allocate(arena, float32, capacity),
        is_found=allocate(arena, bool_, capacity),
    )
    # The cells are as large as the distance of the first pass that starts tracks.
    cell_size = max(math.sqrt(height * width / max_track_count), 2 * MIN_START_DISTANCE_PX)
    first_slots = allocate(arena, int32, (int64(height / cell_size) + 1, int64(width / cell_size) + 1))
    grid = Grid(first_slots, allocate(arena, int32, capacity), float32(cell_size))
    motion = allocate_local_motion(arena, capacity)
    consensus_workspace = allocate(arena, uint8, get_consensus_workspace_size(max(capacity, MAX_QUERY_COUNT)))
    classes = allocate(arena, uint8, max_track_count)
    return images, estimates, grid, motion, consensus_workspace, classes


@entry_point
def get_state_size(max_track_count: int64, descriptor_dim: int64) -> int64:
    """Return the size in bytes of `Tracker.state`."""
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    _allocate_state(arena, max_track_count, descriptor_dim)
    return arena.size


@entry_point
def get_workspace_size(max_track_count: int64, height: int64, width: int64) -> int64:
    """Return the size in bytes of the workspace of `update_tracks`, for a downscaled frame of this shape."""
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    allocate_workspace(arena, max_track_count, height, width)
    return arena.size


@inline_kernel
def map_state(tracker):
    return _allocate_state(Arena(tracker.state, 0), tracker.max_track_count, tracker.descriptor_dim)


@kernel
def copy_description(source, source_row, target, target_row):
    """Copy all that `KeypointArrays` holds of a keypoint but its position."""
    target.scores[target_row] = source.scores[source_row]
    target.sizes[target_row] = source.sizes[source_row]
    target.angles[target_row] = source.angles[source_row]
    for index in range(min(source.descriptors.shape[1], target.descriptors.shape[1])):
        target.descriptors[target_row, index] = source.descriptors[source_row, index]
