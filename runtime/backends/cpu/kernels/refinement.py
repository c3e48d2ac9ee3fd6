"""Sub-pixel alignment of matches by the inverse compositional Lucas-Kanade method, invariant to gain and bias.

`train/ops/refinement.py` is the reference. Here, 8 matches occupy the lanes of a vector.
"""

import math

from numpy import bool_, float32, int32, int64, uint8, uint16, uint32

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.matching_config import MatchingConfig
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.backends.cpu.kernels.vector import (
    absolute,
    bitcast,
    broadcast,
    convert,
    gather_pairs,
    load,
    maximum,
    minimum,
    pack_bits,
    square_root,
    store,
)
from runtime.core.constants import (
    GAIN_DAMPING,
    MAX_BLUR_RADIUS_PX,
    MAX_REFINEMENT_PATCH_SIZE,
    MAX_ZOOM,
    PATCH_VARIANCE_EPSILON,
)

_LANE_COUNT = 8
_PIXELS_PER_STEP = 64  # of the blur
_UNITS_PER_GRAY_LEVEL = 128  # of a blurred image
_MAX_TAP_COUNT = 2 * MAX_BLUR_RADIUS_PX + 1
_RING_SIZE = 16  # rows; a power of two above _MAX_TAP_COUNT
_MAX_SAMPLE_COUNT = (MAX_REFINEMENT_PATCH_SIZE + 2) ** 2
_MAX_SAMPLE_LANE_COUNT = _MAX_SAMPLE_COUNT * _LANE_COUNT
_PARAMETER_COUNT = 8
_GAIN = 6  # the index of that parameter, whose derivative is the standardized template
_MATCHES_PER_TASK = 256


@struct
class BlurredImage:
    """A frame after `blur_frame`. Create it with `allocate_blurred_image`, which pads the arrays."""

    pixels: MutableArray(uint16, None)  # height + 1 rows of `stride` elements
    ring: MutableArray(uint16, None, None)  # the last rows of the horizontal pass
    padded_row: MutableArray(uint8, None)
    width: int64
    height: int64
    stride: int64


@struct
class Alignments:
    """Matches in frame pixels, before and after `align_patches`."""

    points0: MutableArray(float32, "M", 2)
    points1: MutableArray(float32, "M", 2)  # replaced where `is_valid`
    affines: MutableArray(float32, "M", 4)  # row-major: the derivative of the position in frame 1 by that in frame 0
    is_valid: MutableArray(bool_, "M")


@kernel
def allocate_blurred_image(arena, height, width):
    """Return an uninitialized `BlurredImage` from `arena`."""
    stride = (width // _PIXELS_PER_STEP + 1) * _PIXELS_PER_STEP
    return BlurredImage(
        pixels=allocate(arena, uint16, (height + 1) * stride),
        ring=allocate(arena, uint16, (_RING_SIZE, stride)),
        padded_row=allocate(arena, uint8, stride + _MAX_TAP_COUNT),
        width=width,
        height=height,
        stride=stride,
    )


@inline_kernel
def compute_zoom(affine):
    """Return the scale change of the row-major `affine`, within the refinement's limits. NaN gives 1."""
    zoom = math.sqrt(abs(affine[0] * affine[3] - affine[1] * affine[2]))
    return float32(1) if math.isnan(zoom) else float32(min(max(zoom, 1 / MAX_ZOOM), MAX_ZOOM))


@kernel
def _compute_taps(sigma, radius, total, taps):
    """Fill `taps` with 2 `radius` + 1 integer samples of a Gaussian, which add up to `total`."""
    weight_sum = 1.0
    for offset in range(1, radius + 1):
        weight_sum += 2 * math.exp(-offset * offset / (2 * sigma * sigma))
    center_tap = total
    for offset in range(1, radius + 1):
        tap = int64(total * math.exp(-offset * offset / (2 * sigma * sigma)) / weight_sum + 0.5)
        taps[radius - offset] = taps[radius + offset] = tap
        center_tap -= 2 * tap
    taps[radius] = center_tap


@inline_kernel
def _blur_row(source, taps, radius, image, ring_row):
    padded = image.padded_row
    interior = padded[radius:]
    for x in range(len(source)):
        interior[x] = source[x]
    for x in range(radius):
        padded[x] = source[0]
        interior[len(source) + x] = source[-1]
    for x in range(0, image.width, _PIXELS_PER_STEP):
        total = broadcast(uint16(0), _PIXELS_PER_STEP)
        for tap in range(2 * radius + 1):
            total += convert(load(padded, x + tap, _PIXELS_PER_STEP), uint16) * taps[tap]
        store(image.ring, (ring_row, x), total)


@entry_point
def blur_frame(config: MatchingConfig, frame: Array(uint8, None, None), zoom: float32, image: BlurredImage) -> None:
    """Fill `image` with `frame`, as sharp as the other frame, which shows the scene `zoom` times smaller."""
    sigma = config.refinement_blur_sigma_px * max(zoom, float32(1))
    radius = int64(min(3 * sigma, MAX_BLUR_RADIUS_PX)) if sigma > 0 else 0
    row_taps = allocate_stack(uint16, _MAX_TAP_COUNT)
    column_taps = allocate_stack(uint16, _MAX_TAP_COUNT)
    _compute_taps(sigma, radius, 2 * _UNITS_PER_GRAY_LEVEL, row_taps)
    _compute_taps(sigma, radius, 1 << 15, column_taps)

    height = image.height
    for y in range(-radius, height):
        if y + radius < height:
            _blur_row(frame[y + radius], row_taps, radius, image, (y + radius) % _RING_SIZE)
        if y < 0:
            continue
        for x in range(0, image.width, _PIXELS_PER_STEP):
            total = broadcast(uint16(0), _PIXELS_PER_STEP)
            for tap in range(2 * radius + 1):
                ring_row = min(max(y + tap - radius, 0), height - 1) % _RING_SIZE
                pixels = convert(load(image.ring, (ring_row, x), _PIXELS_PER_STEP), uint32)
                weights = convert(broadcast(column_taps[tap], _PIXELS_PER_STEP), uint32)
                total += convert((pixels * weights) >> 16, uint16)
            store(image.pixels, y * image.stride + x, total)


@inline_kernel
def interpolate_pairs(pixels, indices, start, lane_count, fractions):
    """Interpolate between the uint16 pixels[i] and pixels[i + 1], for `lane_count` of the `indices` i from `start`."""
    pairs = bitcast(gather_pairs(pixels, indices, start, lane_count), int32)
    left = convert(pairs & 0xFFFF, float32)
    return left + (convert(pairs >> 16, float32) - left) * fractions


@kernel
def _sample_patches(image, center, axes, size, patches):
    """Write `size` x `size` bilinear samples per lane to `patches`, relative to the first. The edges are replicated.

    `center` is (x, y), and the columns of the row-major `axes` are the steps between samples.
    """
    indices = allocate_stack(uint32, _MAX_SAMPLE_LANE_COUNT)
    y_fractions = allocate_stack(float32, (_MAX_SAMPLE_COUNT, _LANE_COUNT))
    first_step = float32(1 - size) / float32(2)
    sample = 0
    for row in range(size):
        x = center[0] + axes[0] * first_step + axes[1] * (first_step + float32(row))
        y = center[1] + axes[2] * first_step + axes[3] * (first_step + float32(row))
        for _ in range(size):
            clipped_x = minimum(maximum(x, 0), image.width - 1)
            clipped_y = minimum(maximum(y, 0), image.height - 1)
            left = convert(clipped_x, int32)
            top = convert(clipped_y, int32)
            store(indices, sample * _LANE_COUNT, bitcast(top * image.stride + left, uint32))
            store(patches, (sample, 0), clipped_x - convert(left, float32))
            store(y_fractions, (sample, 0), clipped_y - convert(top, float32))
            x += axes[0]
            y += axes[2]
            sample += 1

    pixels = image.pixels
    next_row = pixels[image.stride :]
    origin = interpolate_pairs(pixels, indices, 0, _LANE_COUNT, 0)
    for sample in range(size * size):
        x_fraction = load(patches, (sample, 0), _LANE_COUNT)
        upper = interpolate_pairs(pixels, indices, sample * _LANE_COUNT, _LANE_COUNT, x_fraction)
        lower = interpolate_pairs(next_row, indices, sample * _LANE_COUNT, _LANE_COUNT, x_fraction)
        store(patches, (sample, 0), upper - origin + (lower - upper) * load(y_fractions, (sample, 0), _LANE_COUNT))


@inline_kernel
def _compute_inverse_std(mean, mean_square):
    return 1 / square_root(maximum(mean_square - mean * mean, 0) + PATCH_VARIANCE_EPSILON * _UNITS_PER_GRAY_LEVEL**2)


@inline_kernel
def _load_element(matrix, row, column):
    return load(matrix, (row, column, 0), _LANE_COUNT)


@inline_kernel
def _compute_jacobian(padded, size, weights, jacobian):
    """Fill `jacobian[sample, parameter]` from `padded`, the template with a margin of one sample.

    The parameters are the shifts along x and y, the four elements of the affine, the gain and the bias.
    """
    mean = mean_square = broadcast(float32(0), _LANE_COUNT)
    for row in range(size):
        for column in range(size):
            value = load(padded, ((row + 1) * (size + 2) + column + 1, 0), _LANE_COUNT)
            weighted = value * weights[row * size + column]
            mean += weighted
            mean_square += weighted * value
    inverse_std = _compute_inverse_std(mean, mean_square)
    for row in range(size):
        y = float32(row) - float32(size - 1) / float32(2)
        for column in range(size):
            x = float32(column) - float32(size - 1) / float32(2)
            center = (row + 1) * (size + 2) + column + 1
            dx = load(padded, (center + 1, 0), _LANE_COUNT) - load(padded, (center - 1, 0), _LANE_COUNT)
            dy = load(padded, (center + size + 2, 0), _LANE_COUNT) - load(padded, (center - size - 2, 0), _LANE_COUNT)
            gx = dx * (0.5 * inverse_std)
            gy = dy * (0.5 * inverse_std)
            value = (load(padded, (center, 0), _LANE_COUNT) - mean) * inverse_std
            derivatives = (gx, gy, gx * x, gx * y, gy * x, gy * y, value, broadcast(float32(1), _LANE_COUNT))
            for parameter in range(_PARAMETER_COUNT):
                store(jacobian, (row * size + column, parameter, 0), derivatives[parameter])


@inline_kernel
def _compute_hessian(config, weights, jacobian, hessian):
    zero = broadcast(float32(0), _LANE_COUNT)
    for row in range(_PARAMETER_COUNT):
        sums = (zero, zero, zero, zero, zero, zero, zero, zero)
        for sample in range(len(weights)):
            weighted = _load_element(jacobian, sample, row) * weights[sample]
            sums = (
                sums[0] + weighted * _load_element(jacobian, sample, 0),
                sums[1] + weighted * _load_element(jacobian, sample, 1),
                sums[2] + weighted * _load_element(jacobian, sample, 2),
                sums[3] + weighted * _load_element(jacobian, sample, 3),
                sums[4] + weighted * _load_element(jacobian, sample, 4),
                sums[5] + weighted * _load_element(jacobian, sample, 5),
                sums[6] + weighted * _load_element(jacobian, sample, 6),
                sums[7] + weighted * _load_element(jacobian, sample, 7),
            )
        for column in range(_PARAMETER_COUNT):
            store(hessian, (row, column, 0), sums[column])
        damping = config.refinement_damping if row < 2 else config.refinement_affine_damping
        store(hessian, (row, row, 0), _load_element(hessian, row, row) + (damping if row < _GAIN else GAIN_DAMPING))


@inline_kernel
def _invert_in_place(matrix):
    """Invert a positive definite matrix per lane, by Gauss-Jordan elimination."""
    zero = broadcast(float32(0), _LANE_COUNT)
    for pivot in range(_PARAMETER_COUNT):
        inverse = 1 / _load_element(matrix, pivot, pivot)
        store(matrix, (pivot, pivot, 0), zero + 1)
        for column in range(_PARAMETER_COUNT):
            store(matrix, (pivot, column, 0), _load_element(matrix, pivot, column) * inverse)
        for row in range(_PARAMETER_COUNT):
            if row != pivot:
                factor = _load_element(matrix, row, pivot)
                store(matrix, (row, pivot, 0), zero)
                for column in range(_PARAMETER_COUNT):
                    reduced = _load_element(matrix, row, column) - factor * _load_element(matrix, pivot, column)
                    store(matrix, (row, column, 0), reduced)


@kernel
def _prepare_template(config, padded, weights, filters):
    """Fill `filters`, whose dot products with a standardized patch are its correlation and its shifts along x and y."""
    jacobian = allocate_stack(float32, (_MAX_SAMPLE_COUNT, _PARAMETER_COUNT, _LANE_COUNT))
    hessian = allocate_stack(float32, (_PARAMETER_COUNT, _PARAMETER_COUNT, _LANE_COUNT))
    _compute_jacobian(padded, config.refinement_patch_size, weights, jacobian)
    _compute_hessian(config, weights, jacobian, hessian)
    _invert_in_place(hessian)
    for sample in range(len(weights)):
        store(filters, (sample, 0, 0), _load_element(jacobian, sample, _GAIN) * weights[sample])
        for axis in range(2):
            total = broadcast(float32(0), _LANE_COUNT)
            for parameter in range(_PARAMETER_COUNT):
                total += _load_element(hessian, axis, parameter) * _load_element(jacobian, sample, parameter)
            store(filters, (sample, 1 + axis, 0), total * weights[sample])


@inline_kernel
def _apply_filters(patches, weights, filters):
    """Return the dot products of the standardized `patches` with the three `filters`, each of which has a sum of 0."""
    mean = mean_square = correlation = shift_x = shift_y = broadcast(float32(0), _LANE_COUNT)
    for sample in range(len(weights)):
        value = load(patches, (sample, 0), _LANE_COUNT)
        weighted = value * weights[sample]
        mean += weighted
        mean_square += weighted * value
        correlation += value * load(filters, (sample, 0, 0), _LANE_COUNT)
        shift_x += value * load(filters, (sample, 1, 0), _LANE_COUNT)
        shift_y += value * load(filters, (sample, 2, 0), _LANE_COUNT)
    inverse_std = _compute_inverse_std(mean, mean_square)
    return correlation * inverse_std, shift_x * inverse_std, shift_y * inverse_std


@inline_kernel
def _load_lanes(array, start, column):
    """Return `column` of the rows of `array` from `start`, repeating its last row."""
    lanes = allocate_stack(float32, _LANE_COUNT)
    for lane in range(_LANE_COUNT):
        lanes[lane] = array[min(start + lane, len(array) - 1), column]
    return load(lanes, 0, _LANE_COUNT)


@kernel
def _align_chunk(task_index, thread_index, config, image0, image1, weights, alignments):
    patches = allocate_stack(float32, (_MAX_SAMPLE_COUNT, _LANE_COUNT))
    filters = allocate_stack(float32, (_MAX_SAMPLE_COUNT, 3, _LANE_COUNT))
    aligned = allocate_stack(float32, (2, _LANE_COUNT))
    zero = broadcast(float32(0), _LANE_COUNT)
    size = config.refinement_patch_size
    stop = min((task_index + 1) * _MATCHES_PER_TASK, len(alignments.points0))
    for start in range(task_index * _MATCHES_PER_TASK, stop, _LANE_COUNT):
        ux = _load_lanes(alignments.affines, start, 0)
        uy = _load_lanes(alignments.affines, start, 1)
        vx = _load_lanes(alignments.affines, start, 2)
        vy = _load_lanes(alignments.affines, start, 3)
        zoom = maximum(square_root(absolute(ux * vy - uy * vx)), 1 / MAX_ZOOM)
        spacing = config.refinement_spacing_px / minimum(zoom, 1)
        center0 = (_load_lanes(alignments.points0, start, 0), _load_lanes(alignments.points0, start, 1))
        _sample_patches(image0, center0, (spacing, zero, zero, spacing), size + 2, patches)
        _prepare_template(config, patches, weights, filters)

        axes = (ux * spacing, uy * spacing, vx * spacing, vy * spacing)
        u = _load_lanes(alignments.points1, start, 0)
        v = _load_lanes(alignments.points1, start, 1)
        shift_x = shift_y = correlation = zero
        for _ in range(config.refinement_iteration_count):
            _sample_patches(image1, (u, v), axes, size, patches)
            correlation, step_x, step_y = _apply_filters(patches, weights, filters)
            shift_x += step_x
            shift_y += step_y
            u -= axes[0] * step_x + axes[1] * step_y
            v -= axes[2] * step_x + axes[3] * step_y

        is_inside = (u > 0) & (v > 0) & (u < image1.width - 1) & (v < image1.height - 1)
        is_near = square_root(shift_x * shift_x + shift_y * shift_y) < config.refinement_max_shift
        valid_bits = int64(pack_bits(is_inside & is_near & (correlation > config.refinement_min_correlation)))
        store(aligned, (0, 0), u)
        store(aligned, (1, 0), v)
        for lane in range(min(_LANE_COUNT, stop - start)):
            alignments.is_valid[start + lane] = (valid_bits >> lane) & 1
            if alignments.is_valid[start + lane]:
                alignments.points1[start + lane, 0] = aligned[0, lane]
                alignments.points1[start + lane, 1] = aligned[1, lane]


@entry_point
def align_patches(
    pool: ThreadPool, config: MatchingConfig, image0: BlurredImage, image1: BlurredImage, alignments: Alignments
) -> None:
    """Move each of `alignments.points1` so that the patch around it equals that around its point in `image0`."""
    size = config.refinement_patch_size
    weights = allocate_stack(float32, _MAX_SAMPLE_COUNT)[: size * size]
    weight_sum = float32(0)
    for row in range(size):
        for column in range(size):
            squared_distance = (row - (size - 1) / 2) ** 2 + (column - (size - 1) / 2) ** 2
            weights[row * size + column] = math.exp(-squared_distance / (2 * (size / 3) ** 2))
            weight_sum += weights[row * size + column]
    for sample in range(len(weights)):
        weights[sample] /= weight_sum
    task_count = (len(alignments.points0) + _MATCHES_PER_TASK - 1) // _MATCHES_PER_TASK
    parallel_for(pool, _align_chunk, task_count, (config, image0, image1, weights, alignments))
