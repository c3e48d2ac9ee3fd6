"""Homographies applied to points."""

import numpy as np


def warp_points(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """Return the (N, 2) float32 images of `points` under a 3x3 `homography`."""
    homogeneous = points @ homography[:, :2].T + homography[:, 2]
    return (homogeneous[:, :2] / homogeneous[:, 2:]).astype(np.float32)


def get_resize_matrix(source_size: tuple[int, ...], target_size: tuple[int, ...]) -> np.ndarray:
    """Return the homography between the pixels of one image at two sizes, each (width, height)."""
    scale_x, scale_y = np.divide(target_size, source_size)
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def to_homogeneous(points: np.ndarray) -> np.ndarray:
    """Return (N, 2) `points` as (N, 3) float64, with z = 1."""
    return np.column_stack([points, np.ones(len(points))])


def to_unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` divided by their lengths along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def is_inside_image(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return whether each of (N, 2) `points` lies on a pixel of an image of `size`, (width, height)."""
    return ((points >= -0.5) & (points <= np.array(size) - 0.5)).all(1)
