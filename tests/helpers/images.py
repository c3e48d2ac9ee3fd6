"""Test images with known geometry, and cached matchers."""

from functools import cache

import cv2
import numpy as np
import skimage.data
from hypothesis import strategies as st

from runtime import Matcher, images, samples

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@cache
def get_matcher(model="fast", max_keypoints=1024, **options):
    return Matcher(model, "cpu", max_keypoints, **options)


def load_stereo_pair(size):
    return [
        cv2.resize(images.to_grey(path), size, interpolation=cv2.INTER_AREA) for path in (samples.LEFT, samples.RIGHT)
    ]


def load_small_pair():
    return load_stereo_pair((223, 151))


def make_hard_pair():
    """Return a noisy pair with too few distinctive matches for the verifier to be skipped."""
    left, right = load_stereo_pair((320, 216))
    noise = np.random.default_rng(0).normal(0, 45, right.shape)
    return [left, (cv2.GaussianBlur(right, (0, 0), 1.5) + noise).clip(0, 255).astype(np.uint8)]


def rotate_image(image, degrees, scale=1.0):
    """Return `image` rotated about its center, and the homography to the result."""
    height, width = image.shape[:2]
    homography = np.vstack([cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, scale), [0, 0, 1]])
    return cv2.warpPerspective(image, homography, (width, height), flags=cv2.INTER_CUBIC), homography


def add_noise(image, seed=0, sigma=2):
    noise = np.random.default_rng(seed).normal(0, sigma, image.shape)
    return (image + noise).clip(0, 255).round().astype(np.uint8)


@cache
def load_scenes(size=(640, 480)):
    """Return gray photos of unrelated scenes."""
    photos = [getattr(skimage.data, name)() for name in ("astronaut", "camera", "coffee", "chelsea", "coins", "rocket")]
    grays = [images.to_grey(source) for source in (samples.LEFT, *photos)]
    return [cv2.resize(gray, size, interpolation=cv2.INTER_AREA) for gray in grays]


def assert_same_features(actual, expected):
    assert len(actual) > 0
    np.testing.assert_array_equal(actual.keypoints, expected.keypoints)
    np.testing.assert_array_equal(actual.descriptors, expected.descriptors)
