"""Validation of arguments. Each function raises an `InputError` that names the argument and its value."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from runtime.errors import Error, InputError


def validate_integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int in [`minimum`, `maximum`]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f"from {minimum} to the limit of {maximum}" if maximum < math.inf else f"of at least {minimum}"
        raise InputError(f"{name} must be an integer {bounds}, got {value!r}")
    return int(value)


def validate_positive(name: str, value: ArrayLike) -> float:
    """Return `value` as a finite float above zero."""
    number = validate_finite_array(name, value, float)
    if number.shape or number <= 0:
        raise InputError(f"{name} must be a positive number, got {value!r}")
    return float(number)


def validate_choice(name: str, value: object, choices: Sequence[str], error_class: type[Error] = InputError) -> None:
    """Raise `error_class` unless `value` is one of `choices`."""
    if value not in choices:
        raise error_class(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def validate_finite_array(
    name: str, values: ArrayLike, dtype: type = np.float32, allow_nan: bool = False
) -> np.ndarray:
    """Return a C-contiguous copy of `values`, which contains no infinity, and no NaN unless `allow_nan`."""
    try:
        with np.errstate(over="ignore"):
            array: np.ndarray = np.array(values, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numeric: {error}") from error
    is_valid = ~np.isinf(array) if allow_nan else np.isfinite(array)
    if not is_valid.all():
        raise InputError(f"{name} must be finite, got {array[~is_valid][0]}")
    return array


def validate_points(name: str, values: ArrayLike, allow_nan: bool = False) -> np.ndarray:
    """Return `values` as a new (N, 2) float32 array. OpenCV's (N, 1, 2) is accepted."""
    points = validate_finite_array(name, values, allow_nan=allow_nan)
    if points.size and points.shape[1:] not in ((2,), (1, 2)):
        raise InputError(f"{name} must have shape (N, 2), got {points.shape}")
    return points.reshape(-1, 2)


def validate_values(name: str, values: ArrayLike, count: int) -> np.ndarray:
    """Return `values` as a new finite float32 array of shape (`count`,)."""
    array = validate_finite_array(name, values)
    if array.shape != (count,):
        raise InputError(f"{name} must have shape ({count},), one per keypoint, got {array.shape}")
    return array
