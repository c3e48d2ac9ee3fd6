"""The confidently aligned tracks of a frame, whose motion predicts that of their neighbors."""

import math

from numpy import float32, int32

from runtime.backends.cpu.compiler import (
    MutableArray,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.tracking.points import FAR_PX, get_point, set_row
from runtime.backends.cpu.kernels.tracking.state import TRACK_COUNT
from runtime.backends.cpu.kernels.vector import (
    bitcast,
    load,
    minimum,
    store,
)

REFERENCE_CORRELATION = 0.9  # a track above this is a reference for its neighbors

MAX_REFERENCE_COUNT = 1024
NEIGHBOR_COUNT = 8


@struct
class References:
    """Confidently aligned tracks, padded to whole vectors with distant points."""

    previous_points: MutableArray(float32, 2, None)
    points: MutableArray(float32, None, 2)
    slots: MutableArray(int32, None)


@kernel
def select_references(state, estimates, references):
    """Fill `references`, and return their padded number."""
    live_slots = state.slots[: state.counters[TRACK_COUNT]]
    confident_count = 0
    for slot in live_slots:
        confident_count += estimates.correlations[slot] > REFERENCE_CORRELATION
    references.previous_points.fill(FAR_PX)
    references.slots.fill(-1)
    count = 0
    rank = 0
    for slot in live_slots:
        if estimates.correlations[slot] > REFERENCE_CORRELATION:
            if rank * MAX_REFERENCE_COUNT >= count * confident_count:
                references.previous_points[0, count] = state.features.keypoints[slot, 0]
                references.previous_points[1, count] = state.features.keypoints[slot, 1]
                set_row(references.points, count, get_point(estimates.points, slot))
                references.slots[count] = slot
                count += 1
            rank += 1
    return (count + NEIGHBOR_COUNT - 1) // NEIGHBOR_COUNT * NEIGHBOR_COUNT


@inline_kernel
def find_neighbors(references, reference_count, point, neighbors):
    """Fill `neighbors` with the nearest reference to `point` in each residue class of the index, nearest first."""
    for lane in range(NEIGHBOR_COUNT):
        neighbors[lane] = lane
    indices = load(neighbors, 0, NEIGHBOR_COUNT)
    # The bits of a nonnegative float32 are ordered as its value, and the lowest of them hold the index.
    keys = indices | ((2**31 - 1) & -MAX_REFERENCE_COUNT)
    for block in range(reference_count // NEIGHBOR_COUNT):
        dx = load(references.previous_points, (0, block * NEIGHBOR_COUNT), NEIGHBOR_COUNT) - point[0]
        dy = load(references.previous_points, (1, block * NEIGHBOR_COUNT), NEIGHBOR_COUNT) - point[1]
        keys = minimum(keys, (bitcast(dx * dx + dy * dy, int32) & -MAX_REFERENCE_COUNT) | indices)
        indices += NEIGHBOR_COUNT
    store(neighbors, 0, keys)
    for count in range(1, NEIGHBOR_COUNT):
        for position in range(count, 0, -1):
            lower = min(neighbors[position - 1], neighbors[position])
            neighbors[position] = max(neighbors[position - 1], neighbors[position])
            neighbors[position - 1] = lower
    store(neighbors, 0, load(neighbors, 0, NEIGHBOR_COUNT) & (MAX_REFERENCE_COUNT - 1))


@inline_kernel
def transfer_point(references, neighbor, previous_point, affine):
    """Return where `previous_point` is if it moves with a reference, and its distance from that reference."""
    dx = previous_point[0] - references.previous_points[0, neighbor]
    dy = previous_point[1] - references.previous_points[1, neighbor]
    x = references.points[neighbor, 0] + affine[0] * dx + affine[1] * dy
    y = references.points[neighbor, 1] + affine[2] * dx + affine[3] * dy
    return (x, y), math.sqrt(dx * dx + dy * dy)
