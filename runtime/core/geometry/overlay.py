"""Detection of matches on an overlay that both images share: a timestamp, a logo, a car's hood or a lens border.

An overlay and a fixed camera both give matches without motion. They differ in the rest of the image, where a fixed
camera's matches continue and an overlay's do not. No pixel is read, so features need no frame.
"""

from typing import NamedTuple

import numpy as np

STATIC_RADIUS_PX = 3.0  # up to REFERENCE_IMAGE_SIDE, and in proportion beyond it
REFERENCE_IMAGE_SIDE = 640
MIN_OVERLAY_MATCH_COUNT = 6
MIN_SCENE_COVERAGE = 0.25
MIN_CHANGED_SCENE_COVERAGE = 0.1  # static matches of dissimilar patches, as by day and night, are rarely an overlay
IDENTICAL_MIN_SIMILARITY = 0.7
SLIDING_TOLERANCE_PX = 12.0  # across the direction of sliding
MIN_PERIPHERAL_FRACTION = 0.7  # of the distance from the center to the border
GRID_SIZE = 12
CENTER_SIGMA = 0.225  # of the cells' weights, as a fraction of the image's side: overlays avoid the center
# The weight of a cell without a match, by the number of images that have a keypoint in it.
UNMATCHED_CELL_WEIGHTS = np.array([0.07, 0.3, 1.0])

_CELL_CENTERS = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE - 0.5
_CENTER_WEIGHTS = np.exp(-(_CELL_CENTERS[:, None] ** 2 + _CELL_CENTERS**2) / (2 * CENTER_SIGMA**2))


class KeypointLayout(NamedTuple):
    """All the keypoints of a pair of images, matched or not."""

    keypoints0: np.ndarray
    keypoints1: np.ndarray
    image_size0: tuple[int, int]
    image_size1: tuple[int, int]


def find_overlay_matches(
    points0: np.ndarray, points1: np.ndarray, scores: np.ndarray, layout: KeypointLayout
) -> np.ndarray:
    """Return which of the (M, 2) matched points, with cosines `scores`, lie on an overlay."""
    size = np.minimum(layout.image_size0, layout.image_size1)
    scale = max(size.max() / REFERENCE_IMAGE_SIDE, 1)
    is_overlay = np.zeros(len(points0), bool)

    is_static = np.linalg.norm(points1 - points0, axis=1) < STATIC_RADIUS_PX * scale
    if np.count_nonzero(is_static) >= MIN_OVERLAY_MATCH_COUNT:
        is_identical = np.median(scores[is_static]) > IDENTICAL_MIN_SIMILARITY
        min_coverage = MIN_SCENE_COVERAGE if is_identical else MIN_CHANGED_SCENE_COVERAGE
        if _compute_coverage(points0[is_static], layout, size) < min_coverage:
            # Parts of an overlay, such as repeated characters, also match each other.
            overlay_cells = _get_cell_indices(points0[is_static], size)
            is_overlay = np.isin(_get_cell_indices(points0, size), overlay_cells)
            is_overlay &= is_static | np.isin(_get_cell_indices(points1, size), overlay_cells)

    # Matches can slide along a line of text, a banner's edge or a lens border. That matters if they are the majority.
    coordinates = _compute_centered_coordinates(points0, size), _compute_centered_coordinates(points1, size)
    border_distances = (*size / 2, size.min() / 2)
    for coordinates0, coordinates1, border_distance in zip(*coordinates, border_distances, strict=True):
        is_sliding = ~is_overlay & (np.abs(coordinates1 - coordinates0) < SLIDING_TOLERANCE_PX * scale)
        is_peripheral = is_sliding & (np.abs(coordinates0) > MIN_PERIPHERAL_FRACTION * border_distance)
        is_majority = np.count_nonzero(is_peripheral) >= max(np.count_nonzero(~is_overlay) / 2, MIN_OVERLAY_MATCH_COUNT)
        if is_majority and _compute_coverage(points0[is_sliding], layout, size) < MIN_SCENE_COVERAGE:
            is_overlay |= is_peripheral
    return is_overlay


def _compute_centered_coordinates(points: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x, the y and the radius of `points` relative to the center of an image of `size`."""
    x, y = (points + 0.5 - size / 2).T
    return x, y, np.hypot(x, y)


def _compute_coverage(points: np.ndarray, layout: KeypointLayout, size: np.ndarray) -> float:
    """Return the weighted fraction of the image's textured cells that contain one of `points`."""
    image_counts = _compute_occupancy(layout.keypoints0, size) + _compute_occupancy(layout.keypoints1, size)
    is_matched = _compute_occupancy(points, size) > 0
    weights = _CENTER_WEIGHTS * np.where(is_matched, 1, UNMATCHED_CELL_WEIGHTS[image_counts])
    return float(weights[is_matched].sum() / weights.sum())


def _compute_occupancy(points: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return 1 for each cell of the grid over an image of `size` that contains one of `points`, else 0."""
    point_counts = np.bincount(_get_cell_indices(points, size), minlength=GRID_SIZE**2)
    return np.sign(point_counts).reshape(GRID_SIZE, GRID_SIZE)


def _get_cell_indices(points: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the flat index of each point's cell. A point outside the image belongs to the nearest cell."""
    columns, rows = ((points + 0.5) / size * GRID_SIZE).clip(0, GRID_SIZE - 1).astype(int).T
    return rows * GRID_SIZE + columns
