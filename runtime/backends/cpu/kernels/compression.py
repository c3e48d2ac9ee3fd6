"""The records in which a keyframe index stores features: one per keypoint, with a 4-bit descriptor.

A record holds x, y, score, size and angle as little-endian float32, then two descriptor elements per byte, low bits
first. An element is 7.5 + 7.5 x its value over the descriptor's largest magnitude, rounded.
"""

import math

from numpy import float32, int64, uint8

from runtime.backends.cpu.compiler import Array, MutableArray, entry_point, inline_kernel, reinterpret

_ATTRIBUTE_COUNT = 5
_HEADER_SIZE = 4 * _ATTRIBUTE_COUNT
_MAX_CODE = 15


@inline_kernel
def _encode_element(value, scale):
    code = value * scale + float32((_MAX_CODE + 1) / 2)
    return uint8(min(code, float32(_MAX_CODE)) if code > 0 else float32(0))


@entry_point
def get_record_size(dimension: int64) -> int64:
    """Return the size in bytes of the record of a keypoint whose descriptor has `dimension` elements."""
    return _HEADER_SIZE + (dimension + 7) // 8 * 4


@entry_point
def compress_features(
    keypoints: Array(float32, "N", 2),
    scores: Array(float32, "N"),
    descriptors: Array(float32, "N", None),
    sizes: Array(float32, "N"),
    angles: Array(float32, "N"),
    records: MutableArray(uint8, "N", None),
) -> None:
    """Write `records`, whose rows have `get_record_size` bytes."""
    dimension = descriptors.shape[1]
    records[:] = 0
    for row in range(len(records)):
        attributes = reinterpret(records[row], float32, (_ATTRIBUTE_COUNT,))
        attributes[0] = keypoints[row, 0]
        attributes[1] = keypoints[row, 1]
        attributes[2] = scores[row]
        attributes[3] = sizes[row]
        attributes[4] = angles[row]
        magnitude = float32(1e-12)
        for index in range(dimension):
            magnitude = max(magnitude, abs(descriptors[row, index]))
        scale = float32(_MAX_CODE / 2) / magnitude
        codes = records[row, _HEADER_SIZE:]
        for index in range(dimension):
            codes[index // 2] |= _encode_element(descriptors[row, index], scale) << (index % 2 * 4)


@entry_point
def decompress_features(
    records: Array(uint8, "N", None),
    keypoints: MutableArray(float32, "N", 2),
    scores: MutableArray(float32, "N"),
    descriptors: MutableArray(float32, "N", None),
    sizes: MutableArray(float32, "N"),
    angles: MutableArray(float32, "N"),
) -> None:
    """Write the features that `records` holds. The descriptors have unit length."""
    dimension = descriptors.shape[1]
    zero_code = float32(_MAX_CODE / 2)
    for row in range(len(records)):
        attributes = reinterpret(records[row], float32, (_ATTRIBUTE_COUNT,))
        keypoints[row, 0] = attributes[0]
        keypoints[row, 1] = attributes[1]
        scores[row] = attributes[2]
        sizes[row] = attributes[3]
        angles[row] = attributes[4]
        codes = records[row, _HEADER_SIZE:]
        descriptor = descriptors[row]
        for pair in range(dimension // 2):
            descriptor[2 * pair] = float32(codes[pair] & _MAX_CODE) - zero_code
            descriptor[2 * pair + 1] = float32(codes[pair] >> 4) - zero_code
        if dimension % 2:
            descriptor[dimension - 1] = float32(codes[dimension // 2] & _MAX_CODE) - zero_code
        squared_norm = float32(0)
        for index in range(dimension):
            squared_norm += descriptor[index] * descriptor[index]
        scale = float32(1) / math.sqrt(squared_norm)
        for index in range(dimension):
            descriptor[index] *= scale
