"""Estimation of the intensity range of an image that is not uint8, from a fixed sample of its pixels."""

import numpy as np

from runtime.core.constants import FENCE_SPREADS, NOISE_RANGE_RATIO, NOISE_SPREAD_RATIO, SAMPLE_GRID_SIDE, TAIL_DIVISOR


def estimate_intensity_range(luma: np.ndarray, mask: np.ndarray | None) -> tuple[float, float]:
    """Return the (low, high) values that map to 0 and 255, with low < high.

    Nodata values, dead pixels and hot objects below a tenth of the image do not affect it, and noise is not amplified.

    Args:
        luma: (H, W) array of any real dtype, finite wherever `mask` is True.
        mask: (H, W) bool array of the pixels to consider, or None for all.
    """
    values, differences = _sample_pixels(luma, mask)
    if not len(values):
        return 0.0, 1.0
    ordered = np.sort(values)
    minimum = float(ordered[0])
    maximum = float(ordered[-1])
    full_scale = 1.0 if maximum <= 1 else 255.0 if maximum <= 255 else 65535.0
    if minimum == maximum:
        return 0.0, full_scale

    # A nodata or saturation value is the minimum or the maximum, and may cover most of the image.
    core = ordered[np.searchsorted(ordered, minimum, "right") : np.searchsorted(ordered, maximum)]
    if not len(core):
        return minimum, maximum
    tail_count = len(core) // TAIL_DIVISOR
    lower_decile = float(core[tail_count])
    upper_decile = float(core[-1 - tail_count])
    spread = upper_decile - lower_decile

    core_differences = differences[(values > minimum) & (values < maximum)]
    noise = float(np.fmin(core_differences, spread).mean())
    if spread <= NOISE_SPREAD_RATIO * noise:
        # The core is a featureless background, so any content lies in the tails.
        return minimum, max(maximum, minimum + min(NOISE_RANGE_RATIO * noise, full_scale))
    first_index = np.searchsorted(ordered, lower_decile - FENCE_SPREADS * spread)
    end_index = np.searchsorted(ordered, upper_decile + FENCE_SPREADS * spread, "right")
    return float(ordered[first_index]), float(ordered[end_index - 1])


def _sample_pixels(luma: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the unmasked values at the centers of a grid's cells, and their distances to their right neighbors."""
    height, width = luma.shape
    centers = 2 * np.arange(SAMPLE_GRID_SIDE) + 1
    rows = (centers * height // (2 * SAMPLE_GRID_SIDE))[:, None]
    columns = centers * width // (2 * SAMPLE_GRID_SIDE)
    values = luma[rows, columns].astype(float)
    with np.errstate(invalid="ignore"):
        differences = np.abs(luma[rows, np.minimum(columns + 1, width - 1)] - values)
    if mask is None:
        return values.ravel(), differences.ravel()
    is_included = mask[rows, columns]
    return values[is_included], differences[is_included]
