"""VGG-Det's examples: patches centered on corners that survive a change of illumination, and transforms of them."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from train.data.batches import Sampler
from train.data.correspondences import detect_corners, match_corners
from train.data.seeded_source import SeededSource, SlidingWindowCache
from train.data.view_pairs import AugmentationConfig, ViewPair

PATCH_SIZE = 32
MAX_SHIFT_PX = 5.0
MAX_SHEAR = 0.10
MAX_STRETCH = 0.15
IDENTITY_WARP = AugmentationConfig(
    max_rotation_degrees=0, log_zoom_std=0, log_anisotropy_std=0, occlusion_probability=0
)
MAX_REPROJECTION_ERROR_PX = 1.2  # between a corner's positions under the two illuminations
NMS_RADIUS_PX = 6.0  # a stronger corner within this distance would make the nearest feature ambiguous
MAX_PATCHES_PER_VIEW_PAIR = 16  # in one batch
WINDOW_SIZE = 200  # view pairs
BATCHES_PER_VIEW_PAIR = 4


class _StandardPoints(NamedTuple):
    pair: ViewPair
    points0: np.ndarray  # (N, 2)
    points1: np.ndarray


def create_standard_patch_sampler(
    source: SeededSource, view_size: tuple[int, int], batch_size: int, intensity_lut: np.ndarray
) -> Sampler:
    """Create a sampler of standard patches and their transforms.

    Args:
        source: The data and the seed.
        view_size: The (width, height) of the views from which patches are cropped.
        batch_size: N, the number of standard patches per batch.
        intensity_lut: The (256,) intensity of each gray level.

    Returns:
        A sampler of (N, 32, 32) standard patches, the same under another illumination and an affine transform, and the
        transforms' (N, 2, 2) matrices and (N, 2) shifts.
    """

    def mine_view_pair(index: int) -> _StandardPoints:
        pair = source.data.sample_view_pair(source.create_rng("standard", index), view_size, IDENTITY_WARP)
        return _mine_standard_points(pair)

    cache = SlidingWindowCache(mine_view_pair, max(WINDOW_SIZE, batch_size // 4))

    def sample_batch(batch_index: int) -> list[np.ndarray]:
        rng = source.create_rng("batch", batch_index)
        rotations = _sample_rotations(rng, batch_size)
        matrices = _sample_rotations(rng, batch_size) @ _sample_deformations(rng, batch_size)
        shifts = rng.uniform(-MAX_SHIFT_PX, MAX_SHIFT_PX, (batch_size, 2))
        standard_patches: list[np.ndarray] = []
        warped_patches = []
        for pair, points0, points1 in cache.iterate_shuffled(rng, batch_index // BATCHES_PER_VIEW_PAIR):
            count = len(standard_patches)
            indices = rng.permutation(len(points0))[: min(MAX_PATCHES_PER_VIEW_PAIR, batch_size - count)]
            for row, index in enumerate(indices, count):
                standard_patches.append(_warp_patch(pair.image0, points0[index], rotations[row], np.zeros(2)))
                warped_patches.append(
                    _warp_patch(pair.image1, points1[index], matrices[row] @ rotations[row], shifts[row])
                )
            if len(standard_patches) == batch_size:
                break
        patches = intensity_lut[np.array([standard_patches, warped_patches])]
        return [*patches, matrices.astype(np.float32), shifts.astype(np.float32)]

    return sample_batch


def _mine_standard_points(pair: ViewPair) -> _StandardPoints:
    """Find the isolated corners of view 0 that view 1 repeats."""
    corners = detect_corners(pair.image0)
    distances = np.linalg.norm(corners.points[:, None] - corners.points, axis=2)
    is_suppressed = np.tril(distances < NMS_RADIUS_PX, -1).any(1)
    keypoints0, keypoints1 = match_corners(pair, corners.take(~is_suppressed), detect_corners(pair.image1))
    warped_points = pair.warp_points(keypoints0.points)[0]
    is_repeatable = np.linalg.norm(warped_points - keypoints1.points, axis=1) < MAX_REPROJECTION_ERROR_PX
    return _StandardPoints(pair, keypoints0.points[is_repeatable], warped_points[is_repeatable])


def _warp_patch(gray: np.ndarray, point: np.ndarray, matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return the patch under the linear map `matrix` in which `point` is at the center plus `shift`."""
    affine = np.column_stack([matrix, (PATCH_SIZE - 1) / 2 + shift - matrix @ point])
    return cv2.warpAffine(gray, affine, (PATCH_SIZE, PATCH_SIZE), borderMode=cv2.BORDER_REPLICATE)


def _sample_rotations(rng: Generator, count: int) -> np.ndarray:
    angles = rng.uniform(0, 2 * np.pi, count)
    return np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]).transpose(2, 0, 1)


def _sample_deformations(rng: Generator, count: int) -> np.ndarray:
    return np.eye(2) + rng.uniform(-1, 1, (count, 2, 2)) * [[MAX_STRETCH, MAX_SHEAR], [MAX_SHEAR, MAX_STRETCH]]
