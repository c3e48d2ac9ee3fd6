"""The estimate of the range of 16-bit values that maps to 0..255."""

from numpy import float64, int64, uint8, uint16

from runtime.backends.cpu.compiler import (
    allocate_stack,
    kernel,
)
from runtime.backends.cpu.kernels.conversion.pixels import compute_luma, exclude_pixels
from runtime.backends.cpu.kernels.conversion.views import get_row, get_words, needs_mask
from runtime.backends.cpu.kernels.sorting import sort_by_key
from runtime.core.constants import (
    FENCE_SPREADS,
    NOISE_RANGE_RATIO,
    NOISE_SPREAD_RATIO,
    SAMPLE_GRID_SIDE,
    TAIL_DIVISOR,
)

_SAMPLE_COUNT = SAMPLE_GRID_SIDE**2


@kernel
def _sample_luma(conversion, values, differences):
    """Write the allowed luma values of a fixed grid, and their distances to their right neighbors. Return the count."""
    image = conversion.image
    is_allowed = allocate_stack(uint8, (1,))
    count = 0
    for index in range(_SAMPLE_COUNT):
        y = (2 * (index // SAMPLE_GRID_SIDE) + 1) * image.height // (2 * SAMPLE_GRID_SIDE)
        x = (2 * (index % SAMPLE_GRID_SIDE) + 1) * image.width // (2 * SAMPLE_GRID_SIDE)
        words = get_words(get_row(image, y))
        values[count] = compute_luma(words, x, image.channel_count, conversion.is_rgb)
        neighbor = compute_luma(words, min(x + 1, image.width - 1), image.channel_count, conversion.is_rgb)
        differences[count] = abs(int64(neighbor) - int64(values[count]))
        is_allowed[0] = 1
        if needs_mask(conversion):
            exclude_pixels(conversion, y, x, is_allowed)
        count += is_allowed[0]
    return count


@kernel
def estimate_range(conversion):
    """Return the (low, high) of a 16-bit image, as `runtime.images.intensity.estimate_intensity_range` does."""
    values = allocate_stack(uint16, (_SAMPLE_COUNT,))
    differences = allocate_stack(uint16, (_SAMPLE_COUNT,))
    count = _sample_luma(conversion, values, differences)
    if count == 0:
        return 0.0, 1.0
    order = allocate_stack(uint16, (_SAMPLE_COUNT,))[:count]
    for index in range(count):
        order[index] = index
    sort_by_key(values, order, allocate_stack(uint16, (_SAMPLE_COUNT,))[:count])
    lowest = float64(values[order[0]])
    highest = float64(values[order[-1]])
    full_scale = 1.0 if highest <= 1 else 255.0 if highest <= 255 else 65535.0
    if lowest == highest:
        return 0.0, full_scale

    core_start = 0
    core_end = 0
    for index in range(count):
        core_start += values[index] == lowest
        core_end += values[index] < highest
    core = order[core_start:core_end]
    if len(core) == 0:
        return lowest, highest
    lower_decile = float64(values[core[len(core) // TAIL_DIVISOR]])
    upper_decile = float64(values[core[-1 - len(core) // TAIL_DIVISOR]])
    spread = upper_decile - lower_decile

    noise = 0.0
    for index in core:
        noise += min(float64(differences[index]), spread)
    noise /= len(core)
    if spread <= NOISE_SPREAD_RATIO * noise:
        return lowest, max(highest, lowest + min(NOISE_RANGE_RATIO * noise, full_scale))
    first = 0
    end = 0
    for index in range(count):
        first += values[index] < lower_decile - FENCE_SPREADS * spread
        end += values[index] <= upper_decile + FENCE_SPREADS * spread
    return float64(values[order[first]]), float64(values[order[end - 1]])
