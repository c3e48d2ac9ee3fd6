"""Patches around the corners that two views have in common, sampled by the runtime's own code."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from runtime.backends.cpu.loader import load_core
from runtime.backends.cpu.stages import NO_SELECTION, ExtractionStages
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.config import SamplingPattern, SelectionConfig
from runtime.core.keypoints import KeypointLimits, Keypoints
from train.data.seeded_source import SlidingWindowCache
from train.data.view_pairs import ViewPair

CORNER_SELECTION = SelectionConfig(threshold=0.05)
PIXELS_PER_CORNER = 200
MATCH_RADIUS_PX = 3.5  # times the keypoint's scale: corners closer than this correspond
OCTAVE_TOLERANCE = 0.75  # if their scales also agree to within this many octaves
SCENE_SPACING_PX = 5000  # is added to x for each view pair of a batch, so that different pairs have no neighbors

_DEFAULT_PATTERN = SamplingPattern(np.zeros((1, 3), np.float32))  # provides the default intensity table


class Correspondences(NamedTuple):
    """Matching patches. `residuals` and `jacobians` are in units of each keypoint's scale.

    Attributes:
        patches0: (N, P) from view 0.
        patches1: (N, P) from view 1.
        residuals: (N, 2) warped keypoints of view 0 minus the keypoints of view 1.
        jacobians: (N, 2, 2) of the warp from view 0 to view 1.
        positions_and_radii: (N, 3) x and y in view 1, and the distance within which a keypoint is no negative.
    """

    patches0: np.ndarray
    patches1: np.ndarray
    residuals: np.ndarray
    jacobians: np.ndarray
    positions_and_radii: np.ndarray


def detect_corners(
    gray: np.ndarray, selection: SelectionConfig = CORNER_SELECTION, pattern: SamplingPattern = _DEFAULT_PATTERN
) -> Keypoints:
    """Detect at most one corner per `PIXELS_PER_CORNER` pixels.

    Args:
        gray: (H, W) uint8.
        selection: The threshold and the pyramid levels.
        pattern: Provides the intensity table and the pyramid's depth.

    Returns:
        The corners by descending score.
    """
    stages = _get_stages(pattern, selection)
    stages.load_frame(gray, KeypointLimits(gray.size // PIXELS_PER_CORNER))
    stages.add_corner_peaks()
    return stages.select_keypoints()


def match_corners(pair: ViewPair, keypoints0: Keypoints, keypoints1: Keypoints) -> tuple[Keypoints, Keypoints]:
    """Find the keypoints that are mutual nearest neighbors under the true warp.

    Args:
        pair: The views.
        keypoints0: The keypoints of view 0.
        keypoints1: The keypoints of view 1.

    Returns:
        Two sets of equal length, in which equal rows correspond.
    """
    warped_points, is_visible = pair.warp_points(keypoints0.points)
    keypoints0 = keypoints0.take(is_visible)
    warped_points = warped_points[is_visible]
    if not len(warped_points) or not len(keypoints1.points):
        return keypoints0.take(slice(0)), keypoints1.take(slice(0))
    dx = warped_points[:, :1] - keypoints1.points[:, 0].copy()
    dy = warped_points[:, 1:] - keypoints1.points[:, 1].copy()
    squared_distances = (dx * dx + dy * dy) / keypoints1.scales**2
    if max(keypoints0.scales.max(), keypoints1.scales.max()) > 1:
        warped_scales = np.sqrt(np.abs(np.linalg.det(pair.compute_jacobians(keypoints0.points)))) * keypoints0.scales
        octave_errors = np.abs(np.log2(warped_scales)[:, None] - np.log2(keypoints1.scales))
        squared_distances[octave_errors > OCTAVE_TOLERANCE] = np.inf
    rows = np.arange(len(warped_points))
    nearest = squared_distances.argmin(1)
    is_match = (squared_distances.argmin(0)[nearest] == rows) & (squared_distances[rows, nearest] < MATCH_RADIUS_PX**2)
    return keypoints0.take(is_match), keypoints1.take(nearest[is_match])


def sample_patch_pairs(
    pair: ViewPair, keypoints0: Keypoints, keypoints1: Keypoints, pattern: SamplingPattern
) -> Correspondences:
    """Sample a patch around each keypoint.

    Args:
        pair: The views.
        keypoints0: N keypoints of view 0.
        keypoints1: The N corresponding keypoints of view 1.
        pattern: The sample positions.

    Returns:
        The patches and their geometry.
    """
    return Correspondences(
        patches0=_sample_patches(pair.image0, keypoints0, pattern),
        patches1=_sample_patches(pair.image1, keypoints1, pattern),
        residuals=(pair.warp_points(keypoints0.points)[0] - keypoints1.points) / keypoints1.scales[:, None],
        jacobians=pair.compute_jacobians(keypoints0.points) * (keypoints0.scales / keypoints1.scales)[:, None, None],
        positions_and_radii=np.c_[keypoints1.points, MATCH_RADIUS_PX * keypoints1.scales],
    )


def sample_batch(
    rng: Generator, cache: SlidingWindowCache[Correspondences], start: int, batch_size: int, min_pair_count: int
) -> Correspondences:
    """Draw correspondences from several view pairs.

    Args:
        rng: The random source.
        cache: The correspondences of each view pair.
        start: The start of the cache's window.
        batch_size: The number of correspondences.
        min_pair_count: The minimum number of view pairs that contribute.

    Returns:
        The batch. The positions of different view pairs are about `SCENE_SPACING_PX` apart or more.

    Raises:
        InputError: the window has fewer than `batch_size` correspondences.
    """
    max_rows_per_pair = math.ceil(batch_size / min_pair_count)
    subsets = []
    row_count = 0
    for correspondences in cache.iterate_shuffled(rng, start):
        rows = rng.permutation(len(correspondences.patches0))[: min(max_rows_per_pair, batch_size - row_count)]
        subsets.append(Correspondences(*(values[rows] for values in correspondences)))
        subsets[-1].positions_and_radii[:, 0] += SCENE_SPACING_PX * len(subsets)
        row_count += len(rows)
        if row_count == batch_size:
            break
    return Correspondences(*map(np.concatenate, zip(*subsets, strict=True)))


def _sample_patches(gray: np.ndarray, keypoints: Keypoints, pattern: SamplingPattern) -> np.ndarray:
    stages = _get_stages(pattern, NO_SELECTION)
    stages.load_frame(gray)
    return stages.sample_patches(keypoints)


@lru_cache(maxsize=8)
def _get_stages(pattern: SamplingPattern, selection: SelectionConfig) -> ExtractionStages:
    core = load_core()
    return ExtractionStages(core, ThreadPool(core, 1), pattern, selection)
