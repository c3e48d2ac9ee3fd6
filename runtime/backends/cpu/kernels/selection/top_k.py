"""Selection of the best peaks, optionally spread over a grid."""

from numpy import float32, int64, uint32, uint64

from runtime.backends.cpu.compiler import (
    entry_point,
    kernel,
    reinterpret,
)
from runtime.backends.cpu.kernels.selection.keys import (
    CUTOFF_BIN,
    count_key,
    decode_bin,
    decode_position,
    decode_score,
    encode_key,
    raise_cutoff,
)
from runtime.backends.cpu.kernels.selection.selector import Keypoints, Selector
from runtime.backends.cpu.kernels.sorting import sort_by_key
from runtime.core.constants import CELL_NORMALIZATION_EXPONENT


@kernel
def _spread_scores(selector, keys):
    """Divide each score by a power of the highest one in its cell and level, and apply the level's weight."""
    cell_size = uint32(selector.cell_size)
    maxima = selector.cell_maxima
    flat_maxima = reinterpret(maxima, float32, (maxima.size,))
    flat_maxima.fill(0)
    cell_indices = selector.sort_indices[0]
    for index in range(len(keys)):
        level, y, x = decode_position(keys[index])
        cell = (level * maxima.shape[1] + int64(uint32(y) // cell_size)) * maxima.shape[2]
        cell += int64(uint32(x) // cell_size)
        cell_indices[index] = cell
        flat_maxima[cell] = max(flat_maxima[cell], decode_score(keys[index]))
    for cell in range(len(flat_maxima)):
        weight = selector.config.level_weights[cell // (maxima.shape[1] * maxima.shape[2])]
        flat_maxima[cell] = weight / flat_maxima[cell] ** float32(CELL_NORMALIZATION_EXPONENT)
    for index in range(len(keys)):
        keys[index] = encode_key(decode_score(keys[index]) * flat_maxima[cell_indices[index]], uint32(keys[index]))


@entry_point
def select_keypoints(selector: Selector, keypoints: Keypoints) -> int64:
    """Write the best peaks to `keypoints`, which has `max_keypoints` rows, by descending score. Return their count."""
    keys = selector.keys[: selector.peak_count[0]]
    if selector.cell_size:
        _spread_scores(selector, keys)
    histogram = selector.histograms[0]
    histogram.fill(0)
    for key in keys:
        count_key(histogram, key)
    raise_cutoff(histogram, selector.max_keypoints)

    candidates = selector.sort_indices[0]
    candidate_count = 0
    for index in range(len(keys)):
        candidates[uint64(candidate_count)] = index
        candidate_count += int64(decode_bin(keys[index])) >= histogram[CUTOFF_BIN]
    ranked = selector.sort_indices[1][:candidate_count]
    for index in range(candidate_count):
        ranked[index] = candidates[index]
    sort_by_key(keys, ranked, selector.sort_indices[2][:candidate_count])

    count = min(candidate_count, selector.max_keypoints)
    for rank in range(count):
        attributes = selector.attributes[ranked[rank]]
        _, y, x = decode_position(keys[ranked[rank]])
        keypoints.points[rank, 0] = attributes[0]
        keypoints.points[rank, 1] = attributes[1]
        keypoints.scores[rank] = decode_score(keys[ranked[rank]])
        keypoints.scales[rank] = attributes[2]
        keypoints.angles[rank] = attributes[3]
        selector.pixels[rank, 0] = x
        selector.pixels[rank, 1] = y

    ranks = selector.sort_indices[2]
    for rank in range(candidate_count):
        ranks[ranked[rank]] = rank
    ordered_count = 0
    for index in range(candidate_count):
        selector.tile_order[uint64(ordered_count)] = ranks[candidates[index]]
        ordered_count += ranks[candidates[index]] < count
    return count
