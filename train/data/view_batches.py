"""Batches of whole view pairs, for the losses on dense score maps."""

from itertools import islice

import numpy as np

from train.data.batches import Sampler
from train.data.seeded_source import SeededSource, SlidingWindowCache
from train.data.view_pairs import AugmentationConfig, ViewPair

REUSE_COUNT = 3  # the mean number of batches in which a pair appears
WINDOW_BATCH_COUNT = 8  # the size of the cache, in batches


def create_view_batch_sampler(
    source: SeededSource, size: tuple[int, int], augmentation: AugmentationConfig, pair_count: int
) -> Sampler:
    """Create a sampler of batches in the layout of `train.dense`.

    Args:
        source: The data and the seed.
        size: The (width, height) of each view.
        augmentation: The distribution of the differences between views. It must have no occlusion.
        pair_count: P, the number of pairs per batch.

    Returns:
        A sampler of (2P, H, W) uint8 views, and the (2P, 3, 3) homography from each view to the other of its pair.
    """

    def generate_pair(index: int) -> ViewPair:
        return source.data.sample_view_pair(source.create_rng("views", index), size, augmentation)

    cache = SlidingWindowCache(generate_pair, WINDOW_BATCH_COUNT * pair_count)

    def sample_batch(batch_index: int) -> list[np.ndarray]:
        shuffled = cache.iterate_shuffled(
            source.create_rng("batch", batch_index), batch_index * pair_count // REUSE_COUNT
        )
        pairs = list(islice(shuffled, pair_count))
        views = np.stack([pair.image0 for pair in pairs] + [pair.image1 for pair in pairs])
        homographies = np.stack([pair.homography for pair in pairs])
        return [views, np.concatenate([homographies, np.linalg.inv(homographies)]).astype(np.float32)]

    return sample_batch
