"""Fits the visual vocabulary with which `runtime.KeyframeIndex` encodes a model's descriptors."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from runtime.backends.cpu.loader import load_core
from runtime.core.vocabulary import Vocabulary, serialize_vocabulary
from runtime.errors import ModelError
from runtime.matcher import Matcher

DESCRIPTOR_COUNT = 32_768
ITERATION_COUNT = 8
CHUNK_ROW_COUNT = 4096  # descriptors that are compared with all words at once
MIN_VIEW_COUNT = 32  # fewer images are augmented by random warps


def collect_descriptors(matcher: Matcher, images: Sequence[np.ndarray], seed: int = 0) -> np.ndarray:
    """Return at most DESCRIPTOR_COUNT descriptors of `images`, as the input of `fit_vocabulary`.

    Args:
        matcher: Runs the model.
        images: uint8 gray or BGR images of any size. A few suffice, and a few hundred of varied scenes are best.
        seed: Of the random warps and the sampling.

    Returns:
        (N, D) float32 descriptors, with the same number from each image that has enough.
    """
    rng = np.random.default_rng(seed)
    view_count = max(len(images), MIN_VIEW_COUNT)
    samples = []
    for view_index in range(view_count):
        image = images[view_index % len(images)]
        if view_index >= len(images):
            image = _warp_randomly(image, rng)
        descriptors = rng.permutation(matcher.extract(image).descriptors)
        samples.append(descriptors[: math.ceil(DESCRIPTOR_COUNT / view_count)])
    return np.concatenate(samples)[:DESCRIPTOR_COUNT]


def fit_vocabulary(descriptors: np.ndarray, seed: int = 0) -> bytes:
    """Fit a vocabulary by spherical k-means, in which each centroid is a word at each of its cyclic shifts.

    Args:
        descriptors: (N, D) float32 of unit length.
        seed: Of the initial centroids and the projection.

    Returns:
        The content of the bundle's `vocabulary.npz`.

    Raises:
        ModelError: `descriptors` is empty.
    """
    if not len(descriptors):
        raise ModelError("cannot fit a vocabulary: the model detects no keypoints in the images")
    constants = load_core().retrieval
    rng = np.random.default_rng(seed)
    dimension = descriptors.shape[1]
    offsets = np.arange(constants.SHIFT_COUNT) * dimension // constants.SHIFT_COUNT
    initial_rows = np.resize(rng.permutation(len(descriptors)), constants.CENTROID_COUNT)
    centroids = descriptors[initial_rows]
    for _ in range(ITERATION_COUNT):
        centroids = _update_centroids(descriptors, centroids, offsets)

    # Orthogonal rows give less correlated bits than independent ones.
    gaussian = rng.normal(size=(max(dimension, constants.RESIDUAL_BIT_COUNT),) * 2)
    projection = np.linalg.qr(gaussian)[0][: constants.RESIDUAL_BIT_COUNT, :dimension]
    return serialize_vocabulary(Vocabulary(*_quantize(centroids), _quantize(projection)[0]))


def _update_centroids(descriptors: np.ndarray, centroids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the mean of the unshifted descriptors of each centroid. One with no descriptor stays."""
    directions = centroids / np.linalg.norm(centroids, axis=1, keepdims=True).clip(min=1e-12)
    words = np.concatenate([np.roll(directions, offset, axis=1) for offset in offsets])
    chunks = np.array_split(descriptors, math.ceil(len(descriptors) / CHUNK_ROW_COUNT))
    assignments = np.concatenate([(chunk @ words.T).argmax(1) for chunk in chunks])
    shifts, centroid_indices = np.divmod(assignments, len(centroids))
    sums = np.zeros_like(centroids)
    for shift, offset in enumerate(offsets):
        np.add.at(sums, centroid_indices[shifts == shift], np.roll(descriptors[shifts == shift], -offset, axis=1))
    counts = np.bincount(centroid_indices, minlength=len(centroids))[:, None]
    return np.where(counts > 0, sums / counts.clip(min=1), centroids).astype(np.float32)


def _quantize(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `matrix` as int8, and the scale that restores it."""
    scale = max(float(np.abs(matrix).max()), 1e-12) / 127
    return np.ascontiguousarray(np.rint(matrix / scale), np.int8), scale


def _warp_randomly(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `image` under a random rotation, zoom, shear and reflection, with mirrored borders."""
    height, width = image.shape[:2]
    center = np.array([width, height]) / 2
    linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 2 ** rng.uniform(-0.7, 1))[:, :2]
    linear = linear @ [[rng.choice([-1, 1]), rng.uniform(-0.4, 0.4)], [0, 1]]
    matrix = np.c_[linear, center - linear @ center]
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)
