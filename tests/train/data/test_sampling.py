"""The geometry of generated examples, and the memory of the samplers."""

import tracemalloc

import numpy as np
import pytest

from runtime.evaluation.datasets import PlanarPair, load_hpatches_pairs
from runtime.images import to_grey
from tests.helpers.datasets import write_brown, write_sequence
from train.data import patch_pairs, view_pairs
from train.data.dataset import load_training_data
from train.data.seeded_source import SeededSource, SlidingWindowCache
from train.data.view_batches import create_view_batch_sampler
from train.data.view_pairs import AugmentationConfig, ViewPair


@pytest.fixture
def without_photometric_augmentation(monkeypatch):
    monkeypatch.setattr(view_pairs, "apply_photometric_augmentation", lambda rng, bgr, probability: to_grey(bgr))


def compute_pixel_correlation(pair):
    points0 = np.random.default_rng(0).integers(0, 90, (500, 2))
    points1, is_visible = pair.warp_points(points0.astype(np.float32))
    x0, y0 = points0[is_visible].T
    x1, y1 = np.rint(points1[is_visible]).astype(int).T
    return np.corrcoef(pair.image0[y0, x0], pair.image1[y1, x1])[0, 1]


@pytest.mark.usefixtures("without_photometric_augmentation")
@pytest.mark.parametrize("seed", range(4))
def test_view_pair_pixels_agree_with_homography(photo_directory, tmp_path, seed):
    rng = np.random.default_rng(seed)
    augmentation = AugmentationConfig(occlusion_probability=1, full_rotation_probability=0.5)
    photos = load_training_data([photo_directory])[0].photos
    real_pair = load_hpatches_pairs(write_sequence(tmp_path / "sequences"))[0]
    assert compute_pixel_correlation(view_pairs.sample_synthetic_pair(rng, photos, (120, 90), augmentation)) > 0.9
    assert compute_pixel_correlation(view_pairs.sample_real_pair(rng, real_pair, (120, 90), augmentation)) > 0.9


@pytest.mark.parametrize("probability", [0, 1])
def test_only_an_unaugmented_real_pair_keeps_its_pixels(photo_directory, probability):
    path = min(photo_directory.iterdir())
    augmentation = AugmentationConfig(unaugmented_probability=probability)
    real_pair = PlanarPair("scene", path, path, None)
    pair = view_pairs.sample_real_pair(np.random.default_rng(0), real_pair, (120, 90), augmentation)
    assert np.array_equal(pair.image0, pair.image1) == probability
    assert np.allclose(pair.homography, np.eye(3)) == probability


@pytest.mark.usefixtures("without_photometric_augmentation")
def test_view_batch_maps_each_view_to_its_pair(photo_directory):
    source = SeededSource(load_training_data([photo_directory])[0], (0, 0))
    views, homographies = create_view_batch_sampler(source, (120, 90), AugmentationConfig(occlusion_probability=0), 2)(
        0
    )
    for index in range(4):
        assert compute_pixel_correlation(ViewPair(views[index], views[index - 2], homographies[index])) > 0.9


def test_rng_streams_equal_those_of_format_1():
    actual = SeededSource(None, (3, 0, 1)).create_rng("views", 7).random()
    assert actual == np.random.default_rng([3, 0, 1, 118, 105, 101, 119, 115, 7]).random()


def test_cache_generates_each_example_of_its_window_once():
    generated = []
    cache = SlidingWindowCache(lambda index: generated.append(index) or index, 4)
    for start in 0, 0, 1, 3, 10:
        shuffled = cache.iterate_shuffled(np.random.default_rng(0), start)
        assert sorted(next(shuffled) for _ in range(4)) == list(range(start, start + 4))
    assert sorted(generated) == [*range(7), *range(10, 14)]


def test_memory_is_level_when_patch_sets_replace_most_batches(photo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(patch_pairs, "WINDOW_SIZE", 8)
    data = load_training_data([photo_directory, write_brown(tmp_path / "brown")])[0]
    sampler = patch_pairs.create_patch_pair_sampler(SeededSource(data, (0, 0)), 64, (96, 80), 8)
    sampler(0)
    tracemalloc.start()
    try:
        for batch_index in range(0, 1600, 16):
            sampler(batch_index)
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < 8 * 2**20  # the window holds at most 8 x 38 pairs of 4 KiB patches, beside decoded images
