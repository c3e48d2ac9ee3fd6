"""Patch sampling from an image pyramid. It is differentiable in the keypoints' positions, scales and angles."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from runtime.core.config import SamplingPattern
from runtime.core.constants import NOISE_LEVEL, PYRAMID_KERNEL
from train.ops.filters import blur_image
from train.ops.tensors import create_constant, gather_values


def build_pyramid(gray: Tensor, pattern: SamplingPattern) -> list[Tensor]:
    """Convert gray levels to intensities, and halve the resolution repeatedly.

    Args:
        gray: (..., H, W) integer gray levels in [0, 255].
        pattern: Gives the intensity table and the number of levels.

    Returns:
        `pattern.level_count` float32 images, or more to include `NOISE_LEVEL`. Pixel i of level n is centered on
        pixel i x 2^n of `gray`.
    """
    intensity_lut = create_constant(pattern.intensity_lut, gray.new_empty(0, dtype=torch.float32))
    levels = [gather_values(intensity_lut, gray.long())]
    for _ in range(1, max(pattern.level_count, NOISE_LEVEL + 1)):
        levels.append(blur_image(levels[-1], PYRAMID_KERNEL, stride=2))
    return levels


def sample_patches(
    levels: Sequence[Tensor], pattern: SamplingPattern, points: Tensor, scales: Tensor, angles: Tensor
) -> Tensor:
    """Sample `pattern` around each keypoint. Each doubling of the scale samples the next pyramid level.

    Args:
        levels: The result of `build_pyramid`. The edge pixels are replicated.
        pattern: The P sample positions, and the normalization.
        points: (N, 2) keypoint positions (x, y) in pixels of level 0.
        scales: (N,) factors by which the pattern is enlarged.
        angles: (N,) rotations of the pattern, in radians from x towards y.

    Returns:
        (N, P) patches.
    """
    dx, dy, sample_levels = create_constant(pattern.samples.T.copy(), points)
    octaves = sum((scales[:, None] >= 2**octave).long() for octave in range(1, pattern.octave_count))
    level_indices = (sample_levels.long() + octaves).clamp(min=0)
    level_factors = gather_values(create_constant([0.5**level for level in range(len(levels))], points), level_indices)
    cosines = (scales * angles.cos())[:, None]
    sines = (scales * angles.sin())[:, None]
    x = (points[:, :1] + cosines * dx - sines * dy) * level_factors
    y = (points[:, 1:] + sines * dx + cosines * dy) * level_factors
    patches = sample_bilinear(levels, x, y, level_indices)
    if pattern.variance_epsilon is None:
        return patches
    return normalize_patches(patches, pattern.variance_epsilon)


def sample_bilinear(images: Sequence[Tensor], x: Tensor, y: Tensor, image_indices: Tensor | None = None) -> Tensor:
    """Interpolate images bilinearly. The edge pixels are replicated.

    Args:
        images: (H, W) float images, whose sizes may differ.
        x: The x coordinates, of any shape. Pixel centers have integer coordinates.
        y: The y coordinates, of the same shape.
        image_indices: The image of each point, broadcastable to `x`. None samples `images[0]`.

    Returns:
        The values, in the shape of `x`.
    """
    if image_indices is None:
        image_indices = torch.zeros(1, dtype=torch.long, device=x.device)
    pixels = torch.cat([image.flatten() for image in images])
    image_starts = list(accumulate((image.numel() for image in images[:-1]), initial=0))
    starts = gather_values(create_constant(image_starts, image_indices), image_indices)
    heights = gather_values(create_constant([image.shape[0] for image in images], image_indices), image_indices)
    widths = gather_values(create_constant([image.shape[1] for image in images], image_indices), image_indices)
    left, right, weight_x = _find_neighbors(x, widths)
    top, bottom, weight_y = _find_neighbors(y, heights)

    def interpolate_row(row: Tensor) -> Tensor:
        row_starts = starts + row * widths
        left_values = gather_values(pixels, row_starts + left)
        right_values = gather_values(pixels, row_starts + right)
        return _interpolate_linear(left_values, right_values, weight_x)

    return _interpolate_linear(interpolate_row(top), interpolate_row(bottom), weight_y)


def _find_neighbors(coordinates: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pixel indices below and above each coordinate on an axis, and the weight of the one above."""
    last_indices = sizes - 1
    clamped = coordinates.relu().minimum(last_indices.to(coordinates.dtype))
    floor = clamped.floor()
    return floor.long(), (floor.long() + 1).minimum(last_indices), clamped - floor


def _interpolate_linear(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return start + (end - start) * weight


def normalize_patches(patches: Tensor, variance_epsilon: float) -> Tensor:
    """Standardize each patch.

    Args:
        patches: (N, P) intensities.
        variance_epsilon: Is added to the variance, so that the noise of a flat patch is not amplified.

    Returns:
        (N, P): (patch - mean) / sqrt(variance + `variance_epsilon`).
    """
    centered = patches - patches.mean(1, keepdim=True)
    return centered / ((centered * centered).mean(1, keepdim=True) + variance_epsilon).sqrt()


def create_grid_pattern(size: int, spacing: float, **options: float | None) -> SamplingPattern:
    """Create the pattern of a square patch, sampled from the level whose pixel size is nearest below `spacing`.

    Args:
        size: The number of samples along each side.
        spacing: The distance between samples, in frame pixels at scale 1.
        options: The other fields of `SamplingPattern`.

    Returns:
        A pattern of `size` x `size` samples in row-major order.
    """
    offsets = (np.arange(size) - (size - 1) / 2) * spacing
    x, y = np.meshgrid(offsets, offsets)
    level = np.floor(np.log2(1.1 * spacing))
    samples = np.stack([x, y, np.full_like(x, level)], -1)
    return SamplingPattern(samples.reshape(-1, 3).astype(np.float32), **options)  # type: ignore[arg-type]
