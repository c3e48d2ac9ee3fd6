"""The training data, classified by the layout of each directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import cv2
from numpy.random import Generator

from runtime.errors import InputError
from runtime.evaluation.datasets import BrownPatches, PlanarPair, load_hpatches_pairs, load_registered_pairs
from runtime.images import list_images
from train.data.photos import PhotoCollection
from train.data.view_pairs import AugmentationConfig, ViewPair, sample_real_pair, sample_synthetic_pair

VALIDATION_STRIDE = 25  # one scene in this many is held out
REAL_PAIR_PROBABILITY = 0.5  # if there are both photos and real pairs

Item = TypeVar("Item")


@dataclass(frozen=True)
class TrainingData:
    """The images of one split.

    Attributes:
        photos: Single images.
        pair_sets: The real pairs of each directory. Directories are sampled uniformly, whatever their size.
        patch_sets: Brown patch sets.
    """

    photos: PhotoCollection
    pair_sets: list[list[PlanarPair]]
    patch_sets: list[BrownPatches]

    def sample_view_pair(self, rng: Generator, size: tuple[int, int], augmentation: AugmentationConfig) -> ViewPair:
        """Sample a real or a synthetic pair.

        Args:
            rng: The random source.
            size: The (width, height) of each view.
            augmentation: The distribution of the differences between the views.

        Returns:
            The views.
        """
        if self.pair_sets and (not self.photos.paths or rng.random() < REAL_PAIR_PROBABILITY):
            pairs = self.pair_sets[rng.integers(len(self.pair_sets))]
            return sample_real_pair(rng, pairs[rng.integers(len(pairs))], size, augmentation)
        return sample_synthetic_pair(rng, self.photos, size, augmentation)


def load_training_data(directories: Sequence[Path]) -> tuple[TrainingData, TrainingData]:
    """Index and split the data.

    Args:
        directories: Each holds photos, HPatches sequences, registered pairs or a Brown patch set.

    Returns:
        The training split and the validation split.

    Raises:
        InputError: a directory is empty or malformed, an image is unreadable, or there are only patch sets.
    """
    photo_paths = []
    pair_splits = []
    patch_sets = []
    for directory in directories:
        paths = _list_readable_images(directory)
        if BrownPatches.is_dataset_directory(directory):
            patch_sets.append(BrownPatches(directory))
        elif pairs := load_hpatches_pairs(directory) or load_registered_pairs(directory):
            pair_splits.append(_split_pairs(pairs))
        else:
            photo_paths += paths
    if not photo_paths and not pair_splits:
        raise InputError("--data has only patch sets, which train only the verifier; add photos or image pairs")
    training_paths, validation_paths = _split_items(photo_paths)
    return (
        TrainingData(PhotoCollection(training_paths), [pairs for pairs, _ in pair_splits], patch_sets),
        TrainingData(PhotoCollection(validation_paths), [pairs for _, pairs in pair_splits], []),
    )


def _list_readable_images(directory: Path) -> list[Path]:
    paths = list_images(directory, required=True)
    for path in paths:
        if not cv2.haveImageReader(str(path)):
            raise InputError(f"cannot read {path}: it is corrupt or not an image")
    return paths


def _split_pairs(pairs: list[PlanarPair]) -> tuple[list[PlanarPair], list[PlanarPair]]:
    """Split by scene: pairs with the same `path0` stay together."""
    training_paths, validation_paths = map(set, _split_items(sorted({pair.path0 for pair in pairs})))
    return (
        [pair for pair in pairs if pair.path0 in training_paths],
        [pair for pair in pairs if pair.path0 in validation_paths],
    )


def _split_items(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """Return the training and the validation items. A single item is in both."""
    training_items = [item for index, item in enumerate(items) if index % VALIDATION_STRIDE]
    return training_items or items, items[::VALIDATION_STRIDE]
