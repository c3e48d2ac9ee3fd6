"""Alignment of a track's stored template with a frame, by the inverse compositional Lucas-Kanade method.

It is invariant to gain and bias. Unlike `refinement`, which compares two frames, it warps a template that may be many
frames old into the pixel grid of the current one, and it updates that warp too.
"""

import math

import numpy as np
from numpy import float32, int32, int64, uint16, uint32

from runtime.backends.cpu.compiler import allocate_stack, inline_kernel, kernel, reinterpret
from runtime.backends.cpu.kernels.refinement import interpolate_pairs
from runtime.backends.cpu.kernels.vector import (
    bitcast,
    broadcast,
    convert,
    load,
    maximum,
    minimum,
    select,
    slice_lanes,
    store,
    sum_lanes,
)

TEMPLATE_SIZE = 32  # pixels
WINDOW_SIZE = 16  # pixels of the frame. The outermost have no weight, and serve the gradients

_WINDOW_SIGMA_PX = 5.0
_MAX_ITERATION_COUNT = 4
_CONVERGED_STEP_PX = 0.05
_MAX_STEP_PX = 2.0
_TRANSLATION_DAMPING = 1e-3  # keeps a point from sliding along an edge
_MIN_CORNERNESS = 0.015  # a template with less is an edge, along which its position is unknown
_WARP_DAMPING = 0.4
_MIN_WARP_CORRELATION = 0.8  # a worse fit does not update the warp
_MIN_GAIN_CORRELATION = 0.5  # bounds the estimate of the gain
_VARIANCE_EPSILON = 32.0**2  # a quarter of a gray level of a `BlurredImage`
_WINDOW_AREA = WINDOW_SIZE**2
_HALF_WINDOW = (WINDOW_SIZE - 1) / 2
_LANE_COUNT = 8

# The planes of a prepared window.
_WEIGHTS = 0
_VALUES = 1  # of the template, with a weighted mean of 0 and variance of 1
_GRADIENT_X = 2  # of those values, without the components that a change of gain or bias would explain
_GRADIENT_Y = 3
_SAMPLES = 4  # of the frame, at the last position
_PLANE_COUNT = 5

_OFFSETS = np.arange(WINDOW_SIZE, dtype=float32) - float32(_HALF_WINDOW)
_GAUSSIAN = (np.exp(-(_OFFSETS**2) / (2 * _WINDOW_SIGMA_PX**2)) * (np.abs(_OFFSETS) < _HALF_WINDOW)).astype(float32)


@kernel
def copy_template(image, x, y, template):
    """Copy the pixels of a `BlurredImage` around (`x`, `y`) to `template`, and return that point in the template."""
    left = int64(x) - (TEMPLATE_SIZE // 2 - 1)
    top = int64(y) - (TEMPLATE_SIZE // 2 - 1)
    for row in range(TEMPLATE_SIZE):
        start = min(max(top + row, 0), image.height - 1) * image.stride
        if left >= 0 and left + TEMPLATE_SIZE <= image.width:
            store(template, (row, 0), load(image.pixels, start + left, TEMPLATE_SIZE))
        else:
            for column in range(TEMPLATE_SIZE):
                template[row, column] = image.pixels[start + min(max(left + column, 0), image.width - 1)]
    return x - float32(left), y - float32(top)


@inline_kernel
def _load_row(window, plane, row):
    return load(window, (plane, row * WINDOW_SIZE), WINDOW_SIZE)


@inline_kernel
def _store_row(window, plane, row, values):
    store(window, (plane, row * WINDOW_SIZE), values)


@kernel
def _warp_template(template, origin, warp, window):
    """Fill the samples of `window` with `template` at `origin` + `warp` x the offset from the window's center."""
    pixels = reinterpret(template, uint16, TEMPLATE_SIZE * TEMPLATE_SIZE)
    indices = allocate_stack(uint32, _WINDOW_AREA)
    offsets = load(_OFFSETS, 0, WINDOW_SIZE)
    for row in range(WINDOW_SIZE):
        offset = _OFFSETS[row]
        x = minimum(maximum(offsets * warp[0] + (origin[0] + warp[1] * offset), 0), TEMPLATE_SIZE - 1.001)
        y = minimum(maximum(offsets * warp[2] + (origin[1] + warp[3] * offset), 0), TEMPLATE_SIZE - 1.001)
        left = convert(x, int32)
        top = convert(y, int32)
        store(indices, row * WINDOW_SIZE, bitcast(top * TEMPLATE_SIZE + left, uint32))
        _store_row(window, _GRADIENT_X, row, x - convert(left, float32))
        _store_row(window, _GRADIENT_Y, row, y - convert(top, float32))
    next_row = pixels[TEMPLATE_SIZE:]
    center = float32(template[TEMPLATE_SIZE // 2, TEMPLATE_SIZE // 2])  # subtracted for the precision of the variance
    for row in range(WINDOW_SIZE):
        x_fractions = _load_row(window, _GRADIENT_X, row)
        upper = interpolate_pairs(pixels, indices, row * WINDOW_SIZE, WINDOW_SIZE, x_fractions)
        lower = interpolate_pairs(next_row, indices, row * WINDOW_SIZE, WINDOW_SIZE, x_fractions)
        _store_row(window, _SAMPLES, row, upper - center + (lower - upper) * _load_row(window, _GRADIENT_Y, row))


@kernel
def _prepare_window(image, x, y, window):
    """Fill the other planes of `window` from its samples of the template, and return the Hessian (xx, xy, yy).

    Pixels that are outside `image` when the window is centered on (`x`, `y`) get no weight.
    """
    zero = broadcast(float32(0), WINDOW_SIZE)
    columns = load(_OFFSETS, 0, WINDOW_SIZE) + x
    column_weights = select(columns >= 1, load(_GAUSSIAN, 0, WINDOW_SIZE), zero)
    column_weights = select(columns <= image.width - 2, column_weights, zero)
    weight_sums = sums = squares = zero
    for row in range(1, WINDOW_SIZE - 1):
        is_inside = 1 <= y + _OFFSETS[row] <= image.height - 2
        weights = column_weights * (_GAUSSIAN[row] if is_inside else float32(0))
        samples = _load_row(window, _SAMPLES, row)
        _store_row(window, _WEIGHTS, row, weights)
        weight_sums += weights
        sums += weights * samples
        squares += weights * samples * samples
    weight_scale = float32(1) / max(sum_lanes(weight_sums), float32(1e-6))
    mean = sum_lanes(sums) * weight_scale
    variance = max(sum_lanes(squares) * weight_scale - mean * mean, float32(0))
    inverse_std = float32(1) / math.sqrt(variance + float32(_VARIANCE_EPSILON))

    x_sums = y_sums = x_products = y_products = zero
    for row in range(1, WINDOW_SIZE - 1):
        weights = _load_row(window, _WEIGHTS, row) * weight_scale
        values = (_load_row(window, _SAMPLES, row) - mean) * inverse_std
        left = load(window, (_SAMPLES, row * WINDOW_SIZE - 1), WINDOW_SIZE)
        right = load(window, (_SAMPLES, row * WINDOW_SIZE + 1), WINDOW_SIZE)
        gradient_x = (right - left) * (inverse_std / 2)
        gradient_y = (_load_row(window, _SAMPLES, row + 1) - _load_row(window, _SAMPLES, row - 1)) * (inverse_std / 2)
        _store_row(window, _WEIGHTS, row, weights)
        _store_row(window, _VALUES, row, values)
        _store_row(window, _GRADIENT_X, row, gradient_x)
        _store_row(window, _GRADIENT_Y, row, gradient_y)
        x_sums += weights * gradient_x
        y_sums += weights * gradient_y
        x_products += weights * gradient_x * values
        y_products += weights * gradient_y * values

    x_mean = sum_lanes(x_sums)
    y_mean = sum_lanes(y_sums)
    x_gain = sum_lanes(x_products)
    y_gain = sum_lanes(y_products)
    xx = xy = yy = zero
    for row in range(1, WINDOW_SIZE - 1):
        weights = _load_row(window, _WEIGHTS, row)
        values = _load_row(window, _VALUES, row)
        gradient_x = _load_row(window, _GRADIENT_X, row) - x_mean - values * x_gain
        gradient_y = _load_row(window, _GRADIENT_Y, row) - y_mean - values * y_gain
        _store_row(window, _GRADIENT_X, row, gradient_x)
        _store_row(window, _GRADIENT_Y, row, gradient_y)
        xx += weights * gradient_x * gradient_x
        xy += weights * gradient_x * gradient_y
        yy += weights * gradient_y * gradient_y
    return sum_lanes(xx), sum_lanes(xy), sum_lanes(yy)


@inline_kernel
def _interpolate_row(image, left, row, fraction, center):
    """Return WINDOW_SIZE samples of one row. Those outside `image` are arbitrary."""
    last_start = image.height * image.stride - WINDOW_SIZE - 1
    start = max(min(min(max(row, 0), image.height - 1) * image.stride + left, last_start), 0)
    samples = convert(convert(load(image.pixels, start, WINDOW_SIZE), int32), float32)
    next_samples = convert(convert(load(image.pixels, start + 1, WINDOW_SIZE), int32), float32)
    return samples - center + (next_samples - samples) * fraction


@inline_kernel
def _add_halves(vector):
    return slice_lanes(vector, 0, _LANE_COUNT, 1) + slice_lanes(vector, _LANE_COUNT, WINDOW_SIZE, 1)


@kernel
def _compare_window(image, x, y, window):
    """Sample `image` at (`x`, `y`). Return the correlation, the mean, the gain, and the residual x each gradient."""
    left = math.floor(x - float32(_HALF_WINDOW))
    top = math.floor(y - float32(_HALF_WINDOW))
    x_fraction = x - float32(_HALF_WINDOW) - float32(left)
    y_fraction = y - float32(_HALF_WINDOW) - float32(top)
    center = float32(image.pixels[int64(y) * image.stride + int64(x)])
    sums = squares = products = x_products = y_products = broadcast(float32(0), _LANE_COUNT)
    upper = _interpolate_row(image, left, top + 1, x_fraction, center)
    for row in range(1, WINDOW_SIZE - 1):
        lower = _interpolate_row(image, left, top + row + 1, x_fraction, center)
        samples = upper + (lower - upper) * y_fraction
        upper = lower
        _store_row(window, _SAMPLES, row, samples)
        weighted = samples * _load_row(window, _WEIGHTS, row)
        sums += _add_halves(weighted)
        squares += _add_halves(weighted * samples)
        products += _add_halves(weighted * _load_row(window, _VALUES, row))
        x_products += _add_halves(weighted * _load_row(window, _GRADIENT_X, row))
        y_products += _add_halves(weighted * _load_row(window, _GRADIENT_Y, row))
    mean = sum_lanes(sums)
    std = math.sqrt(max(sum_lanes(squares) - mean * mean, float32(0)) + float32(_VARIANCE_EPSILON))
    correlation = sum_lanes(products) / std
    gain = std * max(correlation, float32(_MIN_GAIN_CORRELATION))
    return correlation, mean, gain, sum_lanes(x_products) / gain, sum_lanes(y_products) / gain


@kernel
def _solve_affine_step(window, mean, gain, system):
    """Solve for the damped Gauss-Newton step (dxx, dxy, dx, dyx, dyy, dy), which is left in system[:, 6]."""
    offsets = load(_OFFSETS, 0, WINDOW_SIZE)
    zero = broadcast(float32(0), WINDOW_SIZE)
    for first in range(2):
        residual_sums = residual_moments = zero
        for row in range(1, WINDOW_SIZE - 1):
            residuals = (_load_row(window, _SAMPLES, row) - mean) * (1 / gain) - _load_row(window, _VALUES, row)
            terms = _load_row(window, _WEIGHTS, row) * _load_row(window, _GRADIENT_X + first, row) * residuals
            residual_sums += terms
            residual_moments += terms * _OFFSETS[row]
        system[3 * first, 6] = sum_lanes(residual_sums * offsets)
        system[3 * first + 1, 6] = sum_lanes(residual_moments)
        system[3 * first + 2, 6] = sum_lanes(residual_sums)
        for second in range(first, 2):
            sums = moments = second_moments = zero
            for row in range(1, WINDOW_SIZE - 1):
                gradients = _load_row(window, _GRADIENT_X + first, row) * _load_row(window, _GRADIENT_X + second, row)
                terms = _load_row(window, _WEIGHTS, row) * gradients
                sums += terms
                moments += terms * _OFFSETS[row]
                second_moments += terms * (_OFFSETS[row] * _OFFSETS[row])
            block = system[3 * first :, 3 * second :]
            block[0, 0] = sum_lanes(sums * offsets * offsets)
            block[0, 1] = block[1, 0] = sum_lanes(moments * offsets)
            block[0, 2] = block[2, 0] = sum_lanes(sums * offsets)
            block[1, 1] = sum_lanes(second_moments)
            block[1, 2] = block[2, 1] = sum_lanes(moments)
            block[2, 2] = sum_lanes(sums)
    for row in range(3):
        for column in range(3):
            system[3 + row, column] = system[column, 3 + row]
    for row in range(6):
        system[row, row] += float32(_TRANSLATION_DAMPING if row % 3 == 2 else _WARP_DAMPING)

    # Gauss-Jordan elimination needs no pivoting, because the matrix is positive definite.
    for pivot in range(6):
        pivot_row = load(system, (pivot, 0), _LANE_COUNT) * (float32(1) / system[pivot, pivot])
        for row in range(6):
            store(system, (row, 0), load(system, (row, 0), _LANE_COUNT) - pivot_row * system[row, pivot])
        store(system, (pivot, 0), pivot_row)


@inline_kernel
def multiply_affines(left, right):
    """Return the product of two row-major 2x2 matrices."""
    return (
        left[0] * right[0] + left[1] * right[2],
        left[0] * right[1] + left[1] * right[3],
        left[2] * right[0] + left[3] * right[2],
        left[2] * right[1] + left[3] * right[3],
    )


@inline_kernel
def is_inside_image(image, x, y, margin):
    """Return whether (`x`, `y`) is at least `margin` from the outermost pixels of `image`. NaN is not."""
    return margin <= x <= image.width - 1 - margin and margin <= y <= image.height - 1 - margin


@inline_kernel
def _compute_min_eigenvalue(xx, xy, yy):
    return float32(0.5) * (xx + yy - math.sqrt((xx - yy) * (xx - yy) + float32(4) * xy * xy))


@kernel
def measure_cornerness(image, x, y):
    """Return how well a template at (`x`, `y`) would fix its position: its Hessian's least eigenvalue, in 1 / px^2."""
    window = allocate_stack(float32, (_PLANE_COUNT, _WINDOW_AREA))
    center = float32(image.pixels[int64(y) * image.stride + int64(x)])
    left = math.floor(x - float32(_HALF_WINDOW) + float32(0.5))
    top = math.floor(y - float32(_HALF_WINDOW) + float32(0.5))
    for row in range(WINDOW_SIZE):
        _store_row(window, _SAMPLES, row, _interpolate_row(image, left, top + row, float32(0), center))
    xx, xy, yy = _prepare_window(image, x, y, window)
    return _compute_min_eigenvalue(xx, xy, yy)


@kernel
def align_template(image, template, origin, warp, x, y):
    """Find the point `origin` of `template` in a `BlurredImage`, starting at (`x`, `y`).

    `warp` is the row-major 2x2 map from offsets in the image to offsets in the template.

    Returns:
        The correlation, the new x and y, and the new warp. The correlation is -1 on an edge or outside the image.
    """
    if not is_inside_image(image, x, y, 1):
        return float32(-1), x, y, warp
    window = allocate_stack(float32, (_PLANE_COUNT, _WINDOW_AREA))
    _warp_template(template, origin, warp, window)
    xx, xy, yy = _prepare_window(image, x, y, window)
    if _compute_min_eigenvalue(xx, xy, yy) < _MIN_CORNERNESS:
        return float32(-1), x, y, warp
    xx += float32(_TRANSLATION_DAMPING)
    yy += float32(_TRANSLATION_DAMPING)
    inverse_determinant = float32(1) / (xx * yy - xy * xy)

    correlation = mean = gain = dx = dy = float32(0)
    for _ in range(_MAX_ITERATION_COUNT):
        x -= dx
        y -= dy
        if not is_inside_image(image, x, y, 1):
            return float32(-1), x, y, warp
        correlation, mean, gain, x_product, y_product = _compare_window(image, x, y, window)
        dx = (yy * x_product - xy * y_product) * inverse_determinant
        dy = (xx * y_product - xy * x_product) * inverse_determinant
        length = math.sqrt(dx * dx + dy * dy)
        if length < _CONVERGED_STEP_PX:
            break
        if length > _MAX_STEP_PX:
            dx *= float32(_MAX_STEP_PX) / length
            dy *= float32(_MAX_STEP_PX) / length

    if correlation > _MIN_WARP_CORRELATION:
        system = allocate_stack(float32, (6, _LANE_COUNT))
        system.fill(0)
        _solve_affine_step(window, mean, gain, system)
        dx = system[2, 6]
        dy = system[5, 6]
        step = (float32(1) + system[0, 6], system[1, 6], system[3, 6], float32(1) + system[4, 6])
        warp = multiply_affines(warp, step)
    if not is_inside_image(image, x - dx, y - dy, 1):
        return float32(-1), x, y, warp
    return correlation, x - dx, y - dy, warp
