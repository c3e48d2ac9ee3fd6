"""Rejection of keypoints on sensor noise."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.constants import (
    NOISE_CONTRAST_FACTOR,
    NOISE_FLAT_CONTRAST,
    NOISE_LEVEL,
    NOISE_LOG_EPSILON,
    NOISE_MAX_CONTRAST,
    NOISE_MAX_CONTRAST_RATIO,
    NOISE_MIN_SAMPLE_COUNT,
    NOISE_SAMPLE_STRIDE,
)


def compute_signal_mask(levels: Sequence[Tensor]) -> Tensor:
    """Find the pixels on which a local maximum is not explained by sensor noise.

    Noise loses its contrast under downscaling much faster than a scene does. So a frame is dominated by noise if its
    contrast on level `NOISE_LEVEL` is low, both absolutely and relative to the detail that the last halving removed.
    In such a frame, a keypoint needs a contrast well above the mean.

    Args:
        levels: The result of `build_pyramid`.

    Returns:
        (H, W) bool, in the size of level 0. It is all True unless the frame is dominated by noise.
    """
    coarse = levels[NOISE_LEVEL]
    maximum, negated_minimum = F.max_pool2d(torch.stack([coarse, -coarse])[None], 3, 1, 1)[0]
    contrast = maximum + negated_minimum
    detail = (levels[NOISE_LEVEL - 1][::2, ::2] - coarse).abs()

    samples = torch.stack([contrast, detail])[:, ::NOISE_SAMPLE_STRIDE, ::NOISE_SAMPLE_STRIDE].flatten(1)
    weights = (samples[0] > NOISE_FLAT_CONTRAST).float()
    sample_count = weights.sum()
    log_means = ((samples + NOISE_LOG_EPSILON).log() * weights).sum(1) / sample_count.clamp(min=1)
    mean_contrast, mean_detail = log_means.exp()
    max_contrast = (NOISE_MAX_CONTRAST_RATIO * mean_detail).clamp(max=NOISE_MAX_CONTRAST)
    is_noise = (sample_count >= NOISE_MIN_SAMPLE_COUNT) & (mean_contrast < max_contrast)
    min_contrast = torch.where(is_noise, NOISE_CONTRAST_FACTOR * mean_contrast, -1)

    step = 1 << NOISE_LEVEL
    for axis, length in enumerate(levels[0].shape):
        nearest_indices = (torch.arange(length, device=coarse.device) + step // 2) // step
        contrast = contrast.index_select(axis, nearest_indices.clamp(max=coarse.shape[axis] - 1))
    return contrast > min_contrast
