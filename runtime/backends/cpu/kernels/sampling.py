"""Patches from the pyramid. `train.ops.patches.sample_patches` is the reference."""

import math

from numpy import float32, int16, int32, int64, uint16, uint32

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate,
    entry_point,
    inline_kernel,
    kernel,
    reinterpret,
    struct,
)
from runtime.backends.cpu.kernels.pyramid import Pyramid, divide_up, get_level_shape
from runtime.backends.cpu.kernels.selection.selector import Keypoints
from runtime.backends.cpu.kernels.vector import (
    bitcast,
    broadcast,
    convert,
    gather_pairs,
    load,
    maximum,
    minimum,
    multiply_add_pairs,
    store,
    sum_lanes,
)
from runtime.core.constants import NOISE_LEVEL

LANES = 8
FRACTION_BITS = 14  # of a fixed-point coordinate. Both interpolation weights fit int16
FIXED_ONE = 1 << FRACTION_BITS

# The rows of a sample table, which has one column per sample.
_DX = 0
_DY = 1
_LEVEL_SCALE = 2  # from frame pixels to the fixed-point coordinates of the sample's level
_MAX_X = 3
_MAX_Y = 4
_ORIGIN = 5  # the uint32 index in the atlas of pixel (0, 0) of the level
_TABLE_ROWS = 6

# The rows of a thread's buffer, which has one column per sample.
_PIXEL_INDEX = 0
_X_WEIGHTS = 1
_Y_FRACTION = 2
_VALUE = 3
BUFFER_ROWS = 4


@struct
class SamplingPattern:
    """As `runtime.core.config.SamplingPattern`."""

    samples: Array(float32, None, 3)
    max_scale: float32
    log_offset: float32  # 0 for none
    variance_epsilon: float32  # negative for none


@struct
class Transform:
    """A matrix that multiplies each sample's (dx, dy) before the keypoint's scale and rotation."""

    xx: float32
    xy: float32
    yx: float32
    yy: float32


@struct
class Sampler:
    """A pattern, laid out for one pyramid."""

    pattern: SamplingPattern
    pyramid: Pyramid
    tables: MutableArray(float32, None, None, _TABLE_ROWS, LANES)  # octave, sample // LANES, row, sample % LANES
    buffers: MutableArray(uint32, None, BUFFER_ROWS, None)  # one per thread


@inline_kernel
def _count_octaves(scale, max_count):
    count = 1
    while count < max_count and scale >= float32(1 << count):
        count += 1
    return count


@kernel
def count_pattern_levels(pattern):
    """Return the number of pyramid levels that sampling with `pattern` and the noise rule read."""
    max_level = -math.inf
    for index in range(len(pattern.samples)):
        max_level = max(max_level, pattern.samples[index, 2])
    return max(int64(max_level) + _count_octaves(pattern.max_scale, 32), NOISE_LEVEL + 1)


@kernel
def allocate_sampler(arena, pattern, pyramid, thread_count):
    """Return a `Sampler` that `write_sample_tables` has yet to initialize."""
    vector_count = divide_up(len(pattern.samples), LANES)
    tables = allocate(arena, float32, (_count_octaves(pattern.max_scale, 32), vector_count, _TABLE_ROWS, LANES))
    return Sampler(pattern, pyramid, tables, allocate(arena, uint32, (thread_count, BUFFER_ROWS, vector_count * LANES)))


@entry_point
def write_sample_tables(sampler: Sampler) -> None:
    """Initialize `sampler` once its pyramid is built. Copies of the first sample fill the last vector."""
    samples = sampler.pattern.samples
    pyramid = sampler.pyramid
    for octave in range(len(sampler.tables)):
        for index in range(sampler.tables.shape[1] * LANES):
            sample = samples[index if index < len(samples) else 0]
            level = max(int64(sample[2]) + octave, 0)
            height, width = get_level_shape(pyramid, level)
            origin = pyramid.origins[level, 0] * pyramid.atlas.shape[1] + pyramid.origins[level, 1]
            table = sampler.tables[octave, index // LANES]
            lane = index % LANES
            table[_DX, lane] = sample[0]
            table[_DY, lane] = sample[1]
            table[_LEVEL_SCALE, lane] = float32(FIXED_ONE) / float32(1 << level)
            table[_MAX_X, lane] = (width - 1) * FIXED_ONE
            table[_MAX_Y, lane] = (height - 1) * FIXED_ONE
            table[_ORIGIN, lane] = uint32(origin).view(float32)


@inline_kernel
def _compute_coordinates(tables, vector, center, dx_factor, dy_factor, max_row):
    """Return fixed-point coordinates along one axis, clamped to the level. NaN becomes 0."""
    position = load(tables, (vector, _DX, 0), LANES) * dx_factor + center
    position += load(tables, (vector, _DY, 0), LANES) * dy_factor
    position *= load(tables, (vector, _LEVEL_SCALE, 0), LANES)
    return convert(minimum(maximum(position, 0), load(tables, (vector, max_row, 0), LANES)), uint32)


@inline_kernel
def _locate_samples(sampler, keypoints, index, transform, buffer):
    """Write the atlas index and the interpolation weights of each sample of keypoint `index` to `buffer`."""
    x = keypoints.points[index, 0]
    y = keypoints.points[index, 1]
    scale = keypoints.scales[index]
    cosine = scale
    sine = float32(0)
    if keypoints.angles[index] != 0:
        cosine = scale * math.cos(keypoints.angles[index])
        sine = scale * math.sin(keypoints.angles[index])
    xx = cosine * transform.xx - sine * transform.yx
    xy = cosine * transform.xy - sine * transform.yy
    yx = sine * transform.xx + cosine * transform.yx
    yy = sine * transform.xy + cosine * transform.yy

    vector_count = sampler.tables.shape[1]
    octave = _count_octaves(scale, len(sampler.tables)) - 1
    tables = reinterpret(sampler.tables[octave], float32, (vector_count, _TABLE_ROWS, LANES))  # constant strides
    stride = sampler.pyramid.atlas.shape[1]
    for vector in range(vector_count):
        fixed_x = _compute_coordinates(tables, vector, x, xx, xy, _MAX_X)
        fixed_y = _compute_coordinates(tables, vector, y, yx, yy, _MAX_Y)
        origins = bitcast(load(tables, (vector, _ORIGIN, 0), LANES), uint32)
        pixel_indices = origins + (fixed_y >> FRACTION_BITS) * stride + (fixed_x >> FRACTION_BITS)
        x_fractions = fixed_x & (FIXED_ONE - 1)
        y_fractions = convert(bitcast(fixed_y & (FIXED_ONE - 1), int32), float32) * (1 / FIXED_ONE)
        store(buffer, (_PIXEL_INDEX, vector * LANES), pixel_indices)
        store(buffer, (_X_WEIGHTS, vector * LANES), x_fractions << 16 | (FIXED_ONE - x_fractions))
        store(buffer, (_Y_FRACTION, vector * LANES), bitcast(y_fractions, uint32))


@inline_kernel
def _interpolate_samples(atlas, buffer):
    """Write the samples to `buffer`, in units of 1 / FIXED_ONE and less a baseline that keeps their variance precise.

    Returns:
        The baseline, and the sum and the sum of squares of the values.
    """
    upper_pixels = reinterpret(atlas, uint16, (atlas.size,))
    lower_pixels = upper_pixels[atlas.shape[1] :]
    pixel_indices = buffer[_PIXEL_INDEX]
    baseline = int32(upper_pixels[pixel_indices[0]] << FRACTION_BITS)
    totals = broadcast(float32(0), LANES)
    squares = broadcast(float32(0), LANES)
    for start in range(0, buffer.shape[1], LANES):
        x_weights = bitcast(load(buffer, (_X_WEIGHTS, start), LANES), int16)
        upper_pairs = gather_pairs(upper_pixels, pixel_indices, start, LANES)
        lower_pairs = gather_pairs(lower_pixels, pixel_indices, start, LANES)
        upper = multiply_add_pairs(bitcast(upper_pairs, int16), x_weights)
        lower = multiply_add_pairs(bitcast(lower_pairs, int16), x_weights)
        y_fractions = bitcast(load(buffer, (_Y_FRACTION, start), LANES), float32)
        values = convert(upper - baseline, float32) + convert(lower - upper, float32) * y_fractions
        store(buffer, (_VALUE, start), bitcast(values, uint32))
        totals += values
        squares += values * values
    return float32(baseline), sum_lanes(totals), sum_lanes(squares)


@entry_point
def sample_patches(
    sampler: Sampler,
    thread_index: int64,
    keypoints: Keypoints,
    indices: Array(uint32, None),
    transform: Transform,
    patches: MutableArray(float32, None, None),
) -> None:
    """Write the patch of keypoint indices[n] to patches[n]. Any point, scale and angle stays inside the pyramid."""
    buffer = sampler.buffers[thread_index]
    sample_count = len(sampler.pattern.samples)
    values = reinterpret(buffer[_VALUE], float32, (sample_count,))
    padding_count = float32(buffer.shape[1] - sample_count)
    step = sampler.pyramid.intensity_step / float32(FIXED_ONE)
    for row in range(len(indices)):
        _locate_samples(sampler, keypoints, indices[row], transform, buffer)
        baseline, total, square_total = _interpolate_samples(sampler.pyramid.atlas, buffer)
        mean = -baseline
        gain = step
        if sampler.pattern.variance_epsilon >= 0:
            mean = (total - padding_count * values[0]) / float32(sample_count)
            variance = (square_total - padding_count * values[0] * values[0]) / float32(sample_count) - mean * mean
            gain = step / math.sqrt(max(variance * step * step + sampler.pattern.variance_epsilon, float32(1e-12)))
        patch = patches[row]
        for index in range(sample_count):
            patch[index] = (values[index] - mean) * gain
