"""Score maps from the outputs of a detector network. `train.ops.heads` is the reference."""

import math

from numpy import array, bool_, float32, int32, int64

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.selection.selector import ScoreMaps
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for
from runtime.core.constants import MAX_LOGIT, VOTE_BLUR_KERNEL

_BLUR_WEIGHTS = array(VOTE_BLUR_KERNEL, float32)
CHUNK_WIDTH = 256
MIN_LAYER_LOGIT = float32(-30)  # a lower weight has no effect in FP32, and its products could be denormal


@struct
class SoftmaxNmsHead:
    """As `runtime.core.config.SoftmaxNmsHead`."""

    scales: Array(float32, None)
    window_size: int64
    inverse_temperature: float32
    layer_inverse_temperature: float32


@inline_kernel(fastmath={"contract"})
def _compute_exp(value):
    """Return exp(`value`) for a float32 within MAX_LOGIT of 0. Unlike libm's function, this one is vectorized."""
    biased_exponent = int32(value * float32(1 / math.log(2)) + float32(127.5))
    exponent = float32(int32(biased_exponent - 127))
    reduced = value - exponent * float32(0.693359375) - exponent * float32(math.log(2) - 0.693359375)
    series = float32(1 / 720) * reduced + float32(1 / 120)
    series = (series * reduced + float32(1 / 24)) * reduced + float32(1 / 6)
    series = ((series * reduced + float32(1 / 2)) * reduced + float32(1)) * reduced + float32(1)
    return series * int32(biased_exponent << 23).view(float32)


@inline_kernel
def _compute_logit(response, inverse_temperature):
    logit = response * inverse_temperature
    logit = logit if logit > float32(-MAX_LOGIT) else float32(-MAX_LOGIT)
    return logit if logit < float32(MAX_LOGIT) else float32(MAX_LOGIT)


@kernel
def _sum_powers_horizontally(y, thread_index, head, outputs, maps, row_sums):
    """Write the sums of exp(logit) over all layers and a horizontal window to row_sums[y]."""
    width = row_sums.shape[1]
    totals = maps.score[y]  # free until `_merge_layers` writes it
    totals.fill(0)
    for layer in range(len(head.scales)):
        responses = outputs[layer, y]
        for x in range(width):
            totals[x] += _compute_exp(_compute_logit(responses[x], head.inverse_temperature))
    row_sums[y].fill(0)
    for shift in range(-(head.window_size // 2), head.window_size // 2 + 1):
        source = totals[max(shift, 0) :]
        target = row_sums[y][max(-shift, 0) :]
        for x in range(width - abs(shift)):
            target[x] += source[x]


@kernel
def _merge_layers(y, thread_index, head, outputs, maps, row_sums):
    """Write row `y` of `maps`."""
    height, width = row_sums.shape
    layer_count = len(head.scales)
    radius = head.window_size // 2
    normalizers = allocate_stack(float32, (CHUNK_WIDTH,))
    peaks = allocate_stack(float32, (CHUNK_WIDTH,))
    weights = allocate_stack(float32, (CHUNK_WIDTH,))
    scores = allocate_stack(float32, (CHUNK_WIDTH,))
    scales = allocate_stack(float32, (CHUNK_WIDTH,))
    cosines = allocate_stack(float32, (CHUNK_WIDTH,))
    sines = allocate_stack(float32, (CHUNK_WIDTH,))
    for start in range(0, width, CHUNK_WIDTH):
        count = min(width - start, CHUNK_WIDTH)
        for sums in (normalizers, weights, scores, scales, cosines, sines):
            sums.fill(0)
        for row in range(max(y - radius, 0), min(y + radius + 1, height)):
            source = row_sums[row][start:]
            for x in range(count):
                normalizers[x] += source[x]
        peaks.fill(-MAX_LOGIT)
        for layer in range(layer_count):
            responses = outputs[layer, y][start:]
            for x in range(count):
                logit = _compute_logit(responses[x], head.inverse_temperature)
                peaks[x] = logit if logit > peaks[x] else peaks[x]
        for x in range(count):
            normalizers[x] = float32(1) / normalizers[x]
            peaks[x] = _compute_exp(peaks[x]) * normalizers[x]

        for layer in range(layer_count):
            responses = outputs[layer, y][start:]
            layer_cosines = outputs[layer_count + layer, y][start:]
            layer_sines = outputs[2 * layer_count + layer, y][start:]
            layer_scale = head.scales[layer]
            for x in range(count):
                sharpened = _compute_exp(_compute_logit(responses[x], head.inverse_temperature)) * normalizers[x]
                logit = _compute_logit(sharpened - peaks[x], head.layer_inverse_temperature)
                weight = _compute_exp(logit if logit > MIN_LAYER_LOGIT else MIN_LAYER_LOGIT)
                weights[x] += weight
                scores[x] += weight * sharpened
                scales[x] += weight * layer_scale
                cosines[x] += weight * layer_cosines[x]
                sines[x] += weight * layer_sines[x]
        for x in range(count):
            maps.score[y, start + x] = scores[x] / weights[x] * outputs[3 * layer_count, y, start + x]
            maps.scale[y, start + x] = scales[x] / weights[x]
            maps.angle[y, start + x] = math.atan2(sines[x], cosines[x])


@entry_point
def apply_softmax_nms(
    pool: ThreadPool,
    head: SoftmaxNmsHead,
    outputs: Array(float32, None, "height", "width"),
    scratch: MutableArray(float32, "height", "width"),
    maps: ScoreMaps,
) -> bool_:
    """Write the `maps` of a level from its 3N + 1 `outputs`. Return False, and write nothing, if the shapes differ."""
    if len(outputs) != 3 * len(head.scales) + 1 or not scratch.shape == maps.score.shape == maps.scale.shape:
        return False
    parallel_for(pool, _sum_powers_horizontally, len(scratch), (head, outputs, maps, scratch))
    parallel_for(pool, _merge_layers, len(scratch), (head, outputs, maps, scratch))
    return True


@kernel
def _blur_votes(votes, scratch):
    """Blur `votes` in place with VOTE_BLUR_KERNEL, replicating the border."""
    height, width = votes.shape
    radius = len(_BLUR_WEIGHTS) // 2
    for y in range(height):
        blurred = scratch[y]
        blurred.fill(0)
        for tap in range(len(_BLUR_WEIGHTS)):
            source = votes[min(max(y + tap - radius, 0), height - 1)]
            for x in range(width):
                blurred[x] += _BLUR_WEIGHTS[tap] * source[x]
    for y in range(height):
        votes[y].fill(0)
        for tap in range(len(_BLUR_WEIGHTS)):
            shift = tap - radius
            weight = _BLUR_WEIGHTS[tap]
            source = scratch[y][max(shift, 0) :]
            target = votes[y][max(-shift, 0) :]
            for x in range(width - abs(shift)):
                target[x] += weight * source[x]
            for distance in range(min(abs(shift), width)):
                x = distance if shift < 0 else width - 1 - distance
                votes[y, x] += weight * scratch[y, 0 if shift < 0 else width - 1]


@entry_point
def accumulate_votes(
    stride: int64,
    origin: float32,
    outputs: Array(float32, 3, None, None),
    scratch: MutableArray(float32, "height", "width"),
    score: MutableArray(float32, "height", "width"),
) -> None:
    """Write the `score` of a level: each window adds its weight bilinearly at the point that it predicts."""
    height, width = score.shape
    for y in range(height):
        score[y].fill(0)
    for row in range(outputs.shape[1]):
        for column in range(outputs.shape[2]):
            x = float32(column * stride) + origin + outputs[0, row, column]
            y = float32(row * stride) + origin + outputs[1, row, column]
            if not (-1 < x < width and -1 < y < height):
                continue
            left = math.floor(x)
            top = math.floor(y)
            for target_y in range(max(top, 0), min(top + 2, height)):
                for target_x in range(max(left, 0), min(left + 2, width)):
                    fraction = (1 - abs(target_x - x)) * (1 - abs(target_y - y))
                    score[target_y, target_x] += outputs[2, row, column] * fraction
    _blur_votes(score, scratch)
