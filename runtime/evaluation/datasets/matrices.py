"""3x3 matrices in text files."""

from pathlib import Path

import numpy as np

from runtime.core.text import parse_floats, read_table
from runtime.errors import InputError


def read_matrix(path: Path) -> np.ndarray:
    """Return the 3x3 matrix in `path`, such as a homography or a camera's intrinsics.

    Raises:
        InputError: the file is unreadable, or does not contain 9 finite numbers.
    """
    rows = read_table(path, is_header=_is_header)
    values = [value for line_number, fields in rows for value in parse_floats(fields, path, line_number)]
    if len(values) != 9:
        raise InputError(f"{path} contains {len(values)} numbers, expected the 9 of a 3x3 matrix")
    return np.reshape(values, (3, 3))


def read_homography(path: Path) -> np.ndarray:
    """Return `read_matrix(path)`, and raise an `InputError` if it is singular."""
    matrix = read_matrix(path)
    if np.linalg.matrix_rank(matrix) < 3:
        raise InputError(f"{path} is not a homography: the matrix is singular")
    return matrix


def _is_header(fields: list[str]) -> bool:
    return fields[0][0].isalpha() and fields[0].lower() not in ("nan", "inf")
