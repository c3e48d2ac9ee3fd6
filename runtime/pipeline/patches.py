"""Validation of the patches that callers pass to the verifier."""

import numpy as np
from numpy.typing import ArrayLike

from runtime.core.validation import validate_finite_array
from runtime.errors import InputError


def preprocess_patches(name: str, patches: ArrayLike, patch_size: int) -> np.ndarray:
    """Return (N, patch_size, patch_size) `patches`, uint8 or floats in [0, 1], as float32 rows of gray levels."""
    values = validate_finite_array(name, patches)
    if values.shape[1:] != (patch_size, patch_size):
        raise InputError(f"{name} must have shape (N, {patch_size}, {patch_size}), got {values.shape}")
    values = values.reshape(-1, patch_size**2)
    if getattr(patches, "dtype", None) == np.uint8:
        return values
    if values.size and (values.min() < 0 or values.max() > 1):
        raise InputError(
            f"{name} must be uint8 or floats from 0 to 1, got values from {values.min()} to {values.max()}"
        )
    return values * np.float32(255)
