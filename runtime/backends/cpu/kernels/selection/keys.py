"""The sort key of a peak, and the histogram of keys that bounds the score of the best peaks."""

from numpy import float32, int64, uint32, uint64

from runtime.backends.cpu.compiler import (
    inline_kernel,
)

# A key holds the complement of a positive score's bits, then the level, y and x. Ascending keys are in output order.
COORDINATE_BITS = 14
MAX_FRAME_SIDE = 1 << COORDINATE_BITS
MAX_LEVEL_COUNT = 1 << (32 - 2 * COORDINATE_BITS)

# A histogram counts scores by their exponent and the first three bits of their mantissa.
BIN_SHIFT = 20
BIN_COUNT = 1 << (31 - BIN_SHIFT)
CUTOFF_BIN = BIN_COUNT  # the indices of two more elements: the lowest bin that can hold a selected peak,
_COUNT_FROM_CUTOFF = BIN_COUNT + 1  # and the number of peaks from that bin on
HISTOGRAM_SIZE = BIN_COUNT + 16


@inline_kernel
def encode_key(score, position):
    return uint64(~float32(score).view(uint32)) << uint64(32) | uint64(position)


@inline_kernel
def decode_score(key):
    return uint32(~key >> uint64(32)).view(float32)


@inline_kernel
def decode_bin(key):
    return ~key >> uint64(32 + BIN_SHIFT) & uint64(BIN_COUNT - 1)


@inline_kernel
def decode_position(key):
    """Return the level of a peak, and its y and x in the frame."""
    position = int64(uint32(key))
    level = position >> (2 * COORDINATE_BITS)
    y = (position >> COORDINATE_BITS) & (MAX_FRAME_SIDE - 1)
    return level, y << level, (position & (MAX_FRAME_SIDE - 1)) << level


@inline_kernel
def raise_cutoff(histogram, max_keypoints):
    """Raise the cutoff while the higher bins alone hold `max_keypoints` peaks."""
    cutoff = histogram[CUTOFF_BIN]
    count = histogram[_COUNT_FROM_CUTOFF]
    while cutoff < BIN_COUNT - 1 and count - histogram[cutoff] >= max_keypoints:
        count -= histogram[cutoff]
        cutoff += 1
    histogram[CUTOFF_BIN] = cutoff
    histogram[_COUNT_FROM_CUTOFF] = count


@inline_kernel
def count_key(histogram, key):
    histogram[decode_bin(key)] += 1
    histogram[_COUNT_FROM_CUTOFF] += int64(decode_bin(key)) >= histogram[CUTOFF_BIN]
