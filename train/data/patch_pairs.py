"""AFD-Net's examples: pairs of matching patches, and a negative for each."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from runtime.evaluation.datasets import BrownPatches
from train.data.batches import Sampler
from train.data.correspondences import (
    MATCH_RADIUS_PX,
    SCENE_SPACING_PX,
    Correspondences,
    detect_corners,
    sample_batch,
)
from train.data.seeded_source import SeededSource, SlidingWindowCache
from train.data.view_pairs import AugmentationConfig

AUGMENTATION = AugmentationConfig(
    max_rotation_degrees=10,
    log_zoom_std=0.08,
    log_anisotropy_std=0.08,
    occlusion_probability=0.1,
    cross_spectral_probability=0.5,
    max_log_magnification=0.25,
    shadow_probability=0.15,
)
PATCH_PAIRS_PER_VIEW_PAIR = 64
MAX_PATCH_PAIRS_PER_SCENE = 24  # in one batch
REUSE_COUNT = 2  # the mean number of batches in which a patch pair appears
WINDOW_SIZE = 200  # view pairs
POSITION_STD_PX = 0.7
MIN_NEGATIVE_DISTANCE_PX = 12.0
PATCH_SET_PROBABILITY = 0.75


def create_patch_pair_sampler(
    source: SeededSource, patch_size: int, view_size: tuple[int, int], count: int, unaugmented_probability: float = 0
) -> Sampler:
    """Create a sampler of matching patches.

    Args:
        source: The data and the seed.
        patch_size: S, the side of a patch in pixels.
        view_size: The (width, height) of the views from which patches are cropped.
        count: N, the number of matching pairs per batch.
        unaugmented_probability: That a real pair keeps its own geometry and intensities.

    Returns:
        A sampler of (N, S, S) uint8 `patches0` and `patches1`, and for each of `patches0` the index of a random
        negative in `patches1`.
    """
    augmentation = replace(AUGMENTATION, unaugmented_probability=unaugmented_probability)

    def generate_correspondences(index: int) -> Correspondences:
        rng = source.create_rng("patch pairs", index)
        pair = source.data.sample_view_pair(rng, view_size, augmentation)
        corners = detect_corners(pair.image0).points.round()
        warped_points, is_visible = pair.warp_points(corners)
        rows = rng.permutation(np.flatnonzero(is_visible))[:PATCH_PAIRS_PER_VIEW_PAIR]
        points0 = corners[rows]
        points1 = (warped_points[rows] + rng.normal(0, POSITION_STD_PX, points0.shape)).round()
        return Correspondences(
            patches0=_crop_patches(pair.image0, points0, patch_size),
            patches1=_crop_patches(pair.image1, points1, patch_size),
            residuals=warped_points[rows] - points1,
            jacobians=pair.compute_jacobians(points0),
            positions_and_radii=np.c_[points1, np.full(len(rows), MATCH_RADIUS_PX)],
        )

    cache = SlidingWindowCache(generate_correspondences, max(WINDOW_SIZE, count // 4))
    patch_sets = source.data.patch_sets

    def sample_patch_batch(batch_index: int) -> list[np.ndarray]:
        rng = source.create_rng("batch", batch_index)
        if patch_sets and rng.random() < PATCH_SET_PROBABILITY:
            patches0, patches1, positions = _sample_patch_set(rng, patch_sets[rng.integers(len(patch_sets))], count)
        else:
            start = batch_index * count // (REUSE_COUNT * PATCH_PAIRS_PER_VIEW_PAIR)
            batch = sample_batch(rng, cache, start, count, max(count // MAX_PATCH_PAIRS_PER_SCENE, 4))
            patches0, patches1, _, _, positions = batch
        x, y = positions[:, :2].T.astype(np.float32, order="C")
        distances = np.sqrt(np.square(x[:, None] - x) + np.square(y[:, None] - y))
        is_negative = distances > MIN_NEGATIVE_DISTANCE_PX
        # Half of the negatives are from the same scene, whose patches are more similar.
        prefers_same_scene = rng.random((count, 1)) < 0.5
        priorities = rng.random(distances.shape, np.float32) + (prefers_same_scene & (distances < SCENE_SPACING_PX / 4))
        negative_indices = np.where(is_negative, priorities, -1).argmax(1)
        return [*_apply_dihedral_transform(rng, np.stack([patches0, patches1])), negative_indices]

    return sample_patch_batch


def _crop_patches(gray: np.ndarray, centers: np.ndarray, size: int) -> np.ndarray:
    """Return the (N, `size`, `size`) patches around the (N, 2) integer-valued `centers`, with replicated edges."""
    radius = size // 2
    padded = cv2.copyMakeBorder(gray, radius, radius, radius, radius, cv2.BORDER_REPLICATE)
    x, y = centers.clip(0, gray.shape[::-1]).astype(int).T
    return sliding_window_view(padded, (size, size))[y, x]


def _sample_patch_set(rng: Generator, patches: BrownPatches, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return matching patches, and positions that are equal only for equal 3D points, whose patches are adjacent."""
    indices = rng.choice(np.flatnonzero(np.diff(patches.point_ids) == 0), count)
    return patches[indices], patches[indices + 1], np.outer(patches.point_ids[indices], [SCENE_SPACING_PX, 0])


def _apply_dihedral_transform(rng: Generator, patches: np.ndarray) -> np.ndarray:
    """Apply one random multiple of 90 degrees and one random flip to all (..., S, S) `patches`."""
    rotated = np.rot90(patches, int(rng.integers(4)), (-2, -1))
    return np.ascontiguousarray(rotated[..., :: rng.choice([-1, 1]), :])
