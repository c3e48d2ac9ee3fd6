"""Orientation normalization of polar descriptors, for matchers that do not search over rotations."""

import numpy as np


def compute_sector_fft(descriptors: np.ndarray, sector_count: int) -> np.ndarray:
    """Return each channel's Fourier coefficients over the sectors, as (N, sector_count / 2 + 1, channels)."""
    count, dimension = descriptors.shape
    return np.fft.rfft(descriptors.reshape(count, sector_count, dimension // sector_count), axis=1)


def normalize_orientation(descriptors: np.ndarray, orientation_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rotate each descriptor by minus its own orientation, which may lie between sectors.

    Args:
        descriptors: (N, D) polar descriptors.
        orientation_weights: (channels,) complex. The phase of this linear combination of the channels' first harmonics
            is the orientation.

    Returns:
        The (N, D) float32 descriptors of unit length, and their (N,) orientations in radians.
    """
    sector_count = descriptors.shape[1] // len(orientation_weights)
    coefficients = compute_sector_fft(descriptors, sector_count)
    angles = -np.angle(np.einsum("nc,c->n", coefficients[:, 1], orientation_weights))
    frequencies = np.arange(coefficients.shape[1])
    coefficients *= np.exp(1j * angles[:, None] * frequencies)[:, :, None]
    rotated = np.fft.irfft(coefficients, sector_count, axis=1).reshape(descriptors.shape)
    return (rotated / np.linalg.norm(rotated, axis=1, keepdims=True)).astype(np.float32), angles
