"""The vocabulary that `rfmatch-export` fits."""

import numpy as np
import pytest

from export import vocabulary
from runtime import ModelError
from runtime.backends.cpu.retrieval import generate_vocabulary
from runtime.core.vocabulary import parse_vocabulary
from tests.helpers.images import get_matcher, load_scenes


def compute_mean_cosine(centroids, descriptors):
    """Return the mean cosine between a descriptor and its nearest word."""
    directions = centroids / np.linalg.norm(centroids.astype(float), axis=1, keepdims=True)
    words = np.concatenate([np.roll(directions, 16 * shift, axis=1) for shift in range(8)])
    return (descriptors @ words.T).max(1).mean()


def test_vocabulary_of_one_image_fits_another_scene():
    matcher = get_matcher(max_keypoints=128)
    scenes = load_scenes((320, 240))
    descriptors = vocabulary.collect_descriptors(matcher, scenes[:1])
    assert len(np.unique(descriptors, axis=0)) > 3000
    fitted = parse_vocabulary(vocabulary.fit_vocabulary(descriptors))

    held_out = matcher.extract(scenes[1]).descriptors
    baseline = compute_mean_cosine(generate_vocabulary(128).centroids, held_out)
    assert compute_mean_cosine(fitted.centroids, held_out) > baseline + 0.1
    norms = np.linalg.norm(fitted.centroids * fitted.centroid_scale, axis=1)
    assert 0.5 < np.median(norms) < 1


def test_few_short_descriptors_give_a_complete_vocabulary():
    fitted = parse_vocabulary(vocabulary.fit_vocabulary(np.eye(20, dtype=np.float32)))
    assert fitted.centroids.shape == (512, 20)
    assert fitted.projection.shape == (64, 20)
    assert fitted.centroids.any(1).all()


def test_no_descriptors_is_an_error():
    with pytest.raises(ModelError, match="no keypoints"):
        vocabulary.fit_vocabulary(np.empty((0, 128), np.float32))
