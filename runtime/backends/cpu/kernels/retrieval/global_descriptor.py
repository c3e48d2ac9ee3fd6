"""The layout of a keyframe's global descriptor."""

from numpy import int16, uint16, uint64

from runtime.backends.cpu.compiler import (
    Arena,
    allocate,
    inline_kernel,
)

# Saved indexes depend on these values and on `map_global_descriptor`.
CENTROID_COUNT = 512
SHIFT_COUNT = 8
RESIDUAL_BIT_COUNT = 64
MAX_ENCODED_KEYPOINTS = 1024  # the leading keypoints, which are the strongest
GLOBAL_DESCRIPTOR_SIZE = 64 + MAX_ENCODED_KEYPOINTS * (2 + 8 + 16 + 4)  # bytes
COORDINATE_RANGE = 10240  # a stored point is in 0..this along the longer side of its image

WORD_COUNT = CENTROID_COUNT * SHIFT_COUNT


@inline_kernel
def map_global_descriptor(buffer):
    """Return the fields of a global descriptor, as views of its GLOBAL_DESCRIPTOR_SIZE bytes."""
    arena = Arena(buffer, 0)
    counts = allocate(arena, uint16, (2,))  # of words, and of keypoints
    words = allocate(arena, uint16, (MAX_ENCODED_KEYPOINTS,))  # centroid x SHIFT_COUNT + shift, ascending
    residuals = allocate(arena, uint64, (MAX_ENCODED_KEYPOINTS,))  # per word
    signs = allocate(arena, uint64, (2, MAX_ENCODED_KEYPOINTS))  # per keypoint
    points = allocate(arena, int16, (MAX_ENCODED_KEYPOINTS, 2))
    return counts, words, residuals, signs, points
