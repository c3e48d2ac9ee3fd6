"""The host side of `kernels/retrieval/` and `kernels/compression.py`."""

from typing import Any

import numpy as np

from runtime.backends.cpu.keypoint_arrays import allocate_keypoint_arrays
from runtime.backends.cpu.loader import allocate_aligned, load_core
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.features import Features
from runtime.core.vocabulary import Vocabulary


class Retriever:
    """Encodes and searches global descriptors under one vocabulary. It is safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary, thread_count: int) -> None:
        core = load_core()
        self.vocabulary = vocabulary
        self.kernels = core.retrieval
        self._pool = ThreadPool(core, thread_count)
        self._vocabulary = self.kernels.Vocabulary(*vocabulary)

    def encode(self, features: Features) -> np.ndarray:
        """Return the (GLOBAL_DESCRIPTOR_SIZE,) uint8 global descriptor of `features`."""
        global_descriptor = allocate_aligned(self.kernels.GLOBAL_DESCRIPTOR_SIZE)
        self.kernels.encode_keyframe(
            global_descriptor=global_descriptor, workspace=self._allocate_workspace(0), **self._get_arguments(features)
        )
        return global_descriptor

    def search(self, global_descriptors: np.ndarray, features: Features, count: int, sector_count: int) -> np.ndarray:
        """Return at most `count` rows of `global_descriptors`, most similar to `features` first."""
        capacity = max(min(count, len(global_descriptors)), self.kernels.SHORTLIST_SIZE)
        rows = np.empty(capacity, np.int64)
        found_count = self.kernels.search_keyframes(
            keyframes=global_descriptors,
            sector_count=sector_count,
            rows=rows,
            scores=np.empty(capacity, np.float32),
            workspace=self._allocate_workspace(len(global_descriptors)),
            **self._get_arguments(features),
        )
        return rows[: min(count, found_count)]

    def _get_arguments(self, features: Features) -> dict[str, Any]:
        width, height = features.image_size
        return {
            "pool": self._pool.handle,
            "vocabulary": self._vocabulary,
            "keypoints": features.keypoints,
            "descriptors": features.descriptors,
            "image_width": width,
            "image_height": height,
        }

    def _allocate_workspace(self, keyframe_count: int) -> np.ndarray:
        dimension = self.vocabulary.centroids.shape[1]
        return allocate_aligned(self.kernels.get_workspace_size(self._pool.thread_count, dimension, keyframe_count))


def generate_vocabulary(dimension: int) -> Vocabulary:
    """Return the fixed pseudorandom vocabulary for descriptors of `dimension` elements."""
    kernels = load_core().retrieval
    centroids = np.empty((kernels.CENTROID_COUNT, dimension), np.int8)
    projection = np.empty((kernels.RESIDUAL_BIT_COUNT, dimension), np.int8)
    return Vocabulary(centroids, kernels.generate_vocabulary(centroids, projection), projection)


def get_record_size(dimension: int) -> int:
    """Return the size in bytes of one keypoint's record."""
    return load_core().compression.get_record_size(dimension)


def compress_features(features: Features) -> np.ndarray:
    """Return the (N, record size) uint8 records of `features`."""
    records = np.empty((len(features), get_record_size(features.descriptors.shape[1])), np.uint8)
    load_core().compression.compress_features(
        features.keypoints, features.scores, features.descriptors, features.sizes, features.angles, records
    )
    return records


def decompress_features(records: np.ndarray, dimension: int) -> dict[str, Any]:
    """Return the per-keypoint fields of `Features`, by name, from `records` of `get_record_size(dimension)` bytes."""
    arrays = allocate_keypoint_arrays(len(records), dimension)
    load_core().compression.decompress_features(records, **arrays)
    return arrays
