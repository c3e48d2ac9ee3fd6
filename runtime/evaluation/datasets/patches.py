"""Pairs of 64x64 patches for FPR95, of which half match."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from runtime.errors import InputError
from runtime.evaluation.datasets.brown import PATCH_SIZE, BrownPatches
from runtime.evaluation.datasets.pairs import PlanarPair, load_registered_pairs
from runtime.images import to_grey

PATCHES_PER_IMAGE = 200


class PatchPairs(NamedTuple):
    """The labeled patch pairs of one category."""

    group: str
    patches0: np.ndarray  # (N, 64, 64) uint8
    patches1: np.ndarray
    is_match: np.ndarray  # (N,) bool


def load_patch_pairs(directory: Path) -> Iterator[PatchPairs]:
    """Yield the patch pairs of a Brown patch set, or of each category of registered pairs, in `directory`."""
    if BrownPatches.is_dataset_directory(directory):
        patches = BrownPatches(directory)
        indices0, indices1 = patches.load_test_pairs().T
        is_match = patches.point_ids[indices0] == patches.point_ids[indices1]
        yield PatchPairs(directory.resolve().name, patches[indices0], patches[indices1], is_match)
        return

    pairs_by_group = defaultdict(list)
    for pair in load_registered_pairs(directory):
        pairs_by_group[pair.group].append(pair)
    if not pairs_by_group:
        raise InputError(f"{directory} contains neither registered pairs (NAME_a, NAME_b) nor a Brown patch set")
    for group, pairs in pairs_by_group.items():
        anchors, positives = np.concatenate([_crop_patches(pair) for pair in pairs], axis=1)
        count = len(anchors)
        if count < 2:
            raise InputError(f"the images of {group} yield {count} patches: they are too small or have no texture")
        negative_indices = (np.arange(count) + np.random.default_rng(0).integers(1, count, count)) % count
        yield PatchPairs(
            group,
            patches0=np.concatenate([anchors, anchors]),
            patches1=np.concatenate([positives, positives[negative_indices]]),
            is_match=np.arange(2 * count) < count,
        )


def _crop_patches(pair: PlanarPair) -> np.ndarray:
    """Return (2, N, 64, 64) patches around the SIFT keypoints of image 0."""
    gray0 = to_grey(pair.path0)
    gray1 = to_grey(pair.path1)
    if gray0.shape != gray1.shape:
        raise InputError(f"{pair.path0} and {pair.path1} differ in size, so they are not registered")
    points = np.array([keypoint.pt for keypoint in cv2.SIFT.create().detect(gray0)]).reshape(-1, 2)
    origins = np.unique(np.rint(points).astype(int), axis=0) - PATCH_SIZE // 2
    is_inside = ((origins >= 0) & (origins + PATCH_SIZE <= gray0.shape[::-1])).all(1)
    origins = np.random.default_rng(0).permutation(origins[is_inside])[:PATCHES_PER_IMAGE]
    patches = [[gray[y : y + PATCH_SIZE, x : x + PATCH_SIZE] for x, y in origins] for gray in (gray0, gray1)]
    return np.array(patches, np.uint8).reshape(2, -1, PATCH_SIZE, PATCH_SIZE)
